"""``treeproj grammar``: train a constituency parser, and parse with it."""

__lazy_modules__ = ["tqdm", "treeproj_fast.grammar"]

import json
import math
from typing import Annotated

import typer
from tqdm import tqdm

from treeproj_fast.cli import options as shared
from treeproj_fast.cli import training
from treeproj_fast.grammar import Grammar, train_grammar
from treeproj_fast.grammar.settings import Pruning, Settings
from treeproj_fast.trees import Sentence, located
from treeproj_fast.trees.source import place

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Constituency parsing.")

_WINDOW = 256  # sentences parsed between writes


@app.command()
@training.with_settings("grammar")
def train(
    settings: Settings,
    file: Annotated[str, typer.Argument(metavar="TRAIN", help="Bracketed trees.")],
    out: training.Out,
    dev: training.Dev = None,
    overwrite: training.Overwrite = False,
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_long: shared.SkipLong = False,
) -> None:
    """Learn a grammar from a treebank."""

    def read(path: str) -> list[Sentence]:
        if not (sentences := shared.read_input(path, encoding, "trees", skip_long)):
            raise ValueError(f"{path} holds no tree")
        return sentences

    sentences, held_out = read(file), read(dev) if dev else []
    train_grammar(
        [sentence.tree for sentence in sentences if sentence.tree],
        [sentence.tree for sentence in held_out if sentence.tree],
        settings,
        out=out,
        overwrite=overwrite,
        device=device,
        report=training.report,
        places=[place(file, sentence.line) for sentence in sentences],
    )
    training.report(f"saved the grammar in {out}")


@app.command()
def parse(
    folder: training.ModelFolder,
    file: shared.InputFile,
    threshold: Annotated[
        float, typer.Option(help="Keep the anchored rules with this PCFG posterior.")
    ] = Pruning.threshold,
    k_best: Annotated[
        int | None, typer.Option(help="Keep only the rules of the PCFG's best parses.")
    ] = None,
    component_cutoff: Annotated[
        float, typer.Option(help="Drop Gaussians lighter than this share of the heaviest.")
    ] = Pruning.components,
    exact: training.Exact = False,
    precision: training.Precision = "fp32",
    as_json: shared.Json = False,
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
) -> None:
    """Write each sentence's tree on stdout."""
    pruning = Pruning(threshold, k_best, component_cutoff)
    if exact and pruning != Pruning():
        raise ValueError("--exact prunes nothing, so it takes no pruning option")
    sentences = shared.read_input(file, encoding, format, skip_long)

    with shared.starting_up():
        grammar = Grammar.load(folder, device, precision)
    chosen = None if exact else pruning
    sentences = _within(grammar.word_limit(chosen), sentences, file, skip_long)
    flat = 0
    with tqdm(total=len(sentences), unit="sentence", disable=None, leave=False) as bar:
        for start in range(0, len(sentences), _WINDOW):
            window = sentences[start : start + _WINDOW]
            parses = grammar.decode([sentence.words for sentence in window], pruning=chosen)
            with bar.external_write_mode():
                for sentence, (tree, score, last_resort) in zip(window, parses):
                    text = f"(ROOT {tree})"
                    if as_json:
                        record = {"words": tree.words, "tree": text, "line": sentence.line}
                        record |= {"score": score if math.isfinite(score) else None}
                        text = json.dumps(record | {"last_resort": last_resort}, ensure_ascii=False)
                    print(text)
                    if last_resort:
                        flat += 1
                        message = "the grammar has no parse; wrote a flat last-resort tree"
                        training.report(located(file, sentence.line, message))
                print(end="", flush=True)
            bar.update(len(window))
    training.report(f"{len(sentences)} sentences" + (f", {flat} without a parse" if flat else ""))


def _within(limit: int, sentences: list[Sentence], file: str, skip_long: bool) -> list[Sentence]:
    for words, line, _ in sentences:
        if len(words) > limit:
            fault = f"the sentence has {len(words)} words; with no pruning the limit is {limit}"
            if not skip_long:
                raise ValueError(located(file, line, fault))
            shared.report_skip(located(file, line, fault))
    return [sentence for sentence in sentences if len(sentence.words) <= limit]
