"""Projects a tiny random checkpoint of every text model type of the installed transformers.

    python -m tests.model_survey              # all of them; rewrites the table in docs/models.md
    python -m tests.model_survey qwen3 bart   # these alone; writes nothing

Each must equal the definition or be refused. Anything else is a fault, and no table is written.
"""

import collections
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers

import treeproj_fast as tp
from tests.projection import any_model, catalogue, tiny
from treeproj_fast.projection.routes import ROUTES

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- survey -->\n).*(?=<!-- /survey -->)", re.DOTALL)
REFUSED, NOT_BUILT = "refused", "not built"
# Their numbers of tokens and of spans are no other size in any of the models.
_SENTENCES = ["the owl sang", "Noor gave the map to the pilot and smiled"]
_SETTINGS = [(0, -1), (1, 2), (2, -1), (3, -1)]


class Verdict(NamedTuple):
    outcome: str
    """A route, ``REFUSED`` or ``NOT_BUILT``."""
    reason: str


def examine(model_type):
    """Save the model, load it as a user would, and hold its charts against the definition."""
    if model_type in catalogue.UNBUILT:
        return Verdict(NOT_BUILT, catalogue.UNBUILT[model_type])
    try:
        model = catalogue.build_with_head(model_type)
    except ImportError as error:
        return Verdict(NOT_BUILT, f"it needs {re.search(r'the \S+ library', str(error))[0]}")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        try:
            loaded = tp.Projector.from_pretrained(folder, device="cpu").model
            projector = tp.Projector(loaded, tiny.toy_tokenizer())
            projector.charts(_SENTENCES)
        except tp.UnsupportedModelError as error:
            return Verdict(REFUSED, str(error))
        states = any_model.forward(model)
        for threshold, layer in _SETTINGS:
            tiny.assert_charts_equal_definition(projector, states, _SENTENCES, threshold, layer)
        in_memory = tp.Projector(model, tiny.toy_tokenizer())
        tiny.assert_charts_equal_definition(in_memory, states, _SENTENCES[:1], threshold=1)
        return Verdict(*projector.route)


def table(verdicts):
    groups = collections.defaultdict(list)
    for model_type, (outcome, reason) in verdicts.items():
        groups[outcome, "" if outcome in ROUTES else reason].append(model_type)
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    built = len(verdicts) - counts[NOT_BUILT]
    working = built - counts[REFUSED]
    lines = [
        f"Of the {len(verdicts)} text model types of transformers {transformers.__version__}, "
        f"{built} can be built, and {working} of those ({working / built:.0%}) work.",
        "",
        "| Outcome | Model types |",
        "|---|---|",
    ]
    order = [*ROUTES, REFUSED, NOT_BUILT]
    for outcome, reason in sorted(groups, key=lambda key: (order.index(key[0]), key[1])):
        types = groups[outcome, reason]
        label = f"{outcome.capitalize()}: {reason}" if reason else f"`{outcome}` ({len(types)})"
        lines.append(f"| {label} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def _tokenizer():
    """Only so that the folder loads: some types replace a saved tokenizer's class by their own."""
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate("abcde")}, "a")
    return transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(words))


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    verdicts, faults = {}, []
    for model_type in model_types or catalogue.MODEL_TYPES:
        try:
            verdicts[model_type] = examine(model_type)
            print(model_type, *verdicts[model_type], sep=": ", flush=True)
        except Exception:
            faults.append(model_type)
            print(f"{model_type}: FAULT\n{traceback.format_exc(limit=-3)}", flush=True)
    if faults:
        sys.exit(f"{len(faults)} faults: {' '.join(faults)}")
    if not model_types:
        page, found = TABLE.subn(lambda _: table(verdicts), PAGE.read_text())
        if not found:
            sys.exit(f"{PAGE} has no markers for the table")
        PAGE.write_text(page)


if __name__ == "__main__":
    main(sys.argv[1:])
