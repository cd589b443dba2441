"""``treeproj grammar``: train a constituency parser, and parse with it."""

__lazy_modules__ = [
    "treeproj_fast.formats",
    "treeproj_fast.grammar",
    "treeproj_fast.grammar.parser.given",
]

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.cli import training
from treeproj_fast.cli.streaming import Input
from treeproj_fast.formats import write_bytes
from treeproj_fast.grammar import Analysis, Grammar, Parse, grammar_page, train_grammar
from treeproj_fast.grammar.parser.given import GivenError
from treeproj_fast.grammar.settings import Pruning, Settings
from treeproj_fast.trees import Sentence, file_format, located
from treeproj_fast.trees.labels import OUTER_LABELS, category
from treeproj_fast.trees.reading import SentenceWithRows
from treeproj_fast.trees.source import place
from treeproj_fast.trees.spans import NO_LABEL

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Constituency parsing.")

_LARGEST_WINDOW = 512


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
    skip_bad: shared.SkipBad = False,
    function_tags: Annotated[
        bool, typer.Option("--function-tags", help="Learn labels such as NP-SBJ.")
    ] = False,
) -> None:
    """Learn a grammar from a treebank."""

    def read(path: str) -> list[Sentence]:
        sentences = shared.read_input(path, encoding, "trees", skip_long, skip_bad, function_tags)
        if not sentences:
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
        float, typer.Option(help="Keep the anchored rules with this coarse posterior.")
    ] = Pruning.threshold,
    k_best: Annotated[
        int | None, typer.Option(help="Keep only the constituents of this many best parses.")
    ] = None,
    component_cutoff: Annotated[
        float, typer.Option(help="Drop Gaussians lighter than this share of the heaviest.")
    ] = Pruning.components,
    exact: training.Exact = False,
    use_tags: Annotated[bool, typer.Option("--use-tags", help="Keep the input's tags.")] = False,
    use_brackets: Annotated[
        bool, typer.Option("--use-brackets", help="Keep the input's brackets; X is any label.")
    ] = False,
    top: Annotated[int, typer.Option(metavar="K", help="With --json: this many parses.")] = 1,
    precision: training.Precision = "fp32",
    as_json: shared.Json = False,
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
    skip_bad: shared.SkipBad = False,
    keep_lines: shared.KeepLines = False,
    raw: shared.Raw = False,
    language: shared.Language = None,
) -> None:
    """Write each sentence's tree on stdout."""
    pruning = Pruning(threshold, k_best, component_cutoff)
    if exact and (pruning != Pruning() or top > 1 or use_brackets):
        raise ValueError(
            "--exact prunes nothing, and takes no pruning option, --top or --use-brackets"
        )
    if top != 1 and not as_json:
        raise ValueError("--top needs --json, since plain output has one tree a line")
    source = Input(file, encoding, format, skip_long, skip_bad, keep_lines, raw, language)
    kind = file_format(file, format)
    if (use_tags and kind not in ("trees", "conllu")) or (use_brackets and kind != "trees"):
        raise ValueError(f"{file} is read as {kind}, which has no tags or brackets; pass --format")

    @functools.cache  # at the first sentence, so that a fault in the file costs no wait
    def grammar() -> "Grammar":
        with shared.starting_up():
            return Grammar.load(folder, device, precision)

    run = _Run(source, grammar, None if exact else pruning, use_tags, use_brackets, top, as_json)
    count = source.answer(
        run.parse,
        _LARGEST_WINDOW,
        whole_hyphens=lambda: grammar().whole_hyphens,
        with_rows=True,
        function_tags=True,
    )
    training.report(f"{count} sentences" + (f", {run.flat} without a parse" if run.flat else ""))


@app.command()
def show(
    folder: training.ModelFolder,
    out: Annotated[Path, typer.Option("--out", metavar="PAGE", help="The .html file to write.")],
    sentences: Annotated[
        list[str] | None,
        typer.Option("--sentence", metavar="TEXT", help="Words to parse and place; repeatable."),
    ] = None,
) -> None:
    """Draw what a GM-LVeG's latent vectors learnt, on one page."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must end in .html, not {out.name!r}")
    with shared.starting_up():
        grammar = Grammar.load(folder, "cpu")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, grammar_page(grammar, sentences or ()))
    training.report(f"wrote {out}")


@dataclass
class _Run:
    source: Input
    grammar: "Callable[[], Grammar]"
    pruning: Pruning | None
    use_tags: bool
    use_brackets: bool
    top: int
    as_json: bool
    flat: int = 0

    def parse(self, window: list[Sentence]) -> list[str | None]:
        limit = self.grammar().word_limit(self.pruning)
        for sentence in window:
            if (count := len(sentence.words)) > limit:
                reason = f"the sentence has {count} words; with no pruning the limit is {limit}"
                self.source.too_long(sentence, reason)
        usable = [sentence for sentence in window if len(sentence.words) <= limit]
        try:
            found = self.grammar().analyse(
                [sentence.words for sentence in usable],
                self.top,
                posteriors=self.as_json and self.pruning is not None,
                pruning=self.pruning,
                tags=list(map(self._tags, usable)) if self.use_tags else None,
                brackets=list(map(self._brackets, usable)) if self.use_brackets else None,
            )
        except GivenError as error:
            raise self.source.error(usable[error.index], error.reason) from None
        lines = map(self._line, usable, found)
        return [next(lines) if len(sentence.words) <= limit else None for sentence in window]

    @functools.cached_property
    def _labels(self) -> set[str]:
        return {symbol.label for symbol in self.grammar().rules.symbols}

    def _tags(self, sentence: Sentence) -> list[str | None]:
        """Of CoNLL-U, from the column whose tags the grammar knows better."""
        if not isinstance(sentence, SentenceWithRows):
            if not (sentence.tree and sentence.tree.tags):
                raise self.source.error(sentence, "the tree has no tags")
            return list(sentence.tree.tags)
        names = [name for name in ("xpos", "upos") if name in sentence.rows.columns]
        columns = [own for own in map(sentence.rows.column, names) if set(own) != {"_"}]
        if not columns:
            raise self.source.error(sentence, "the sentence has no tags")
        best = max(columns, key=lambda tags: sum(tag in self._labels for tag in tags))
        return [None if tag == "_" else tag for tag in best]

    def _brackets(self, sentence: Sentence) -> list[tuple[str | None, int, int]]:
        assert sentence.tree
        return [
            (
                None if label == NO_LABEL else label if label in self._labels else category(label),
                i,
                j,
            )
            for label, i, j in sentence.tree.brackets
            if label not in OUTER_LABELS and (label, j - i + 1) != (NO_LABEL, len(sentence.words))
        ]

    def _line(self, sentence: Sentence, found: "Analysis") -> str:
        best = found.parses[0]
        if best.last_resort:
            self.flat += 1
            message = "the grammar has no parse; wrote a flat last-resort tree"
            training.report(located(self.source.path, sentence.line, message))
        if not self.as_json:
            return str(best.tree.rooted())
        parses = list(map(_record, found.parses))
        record = {"words": best.tree.words} | parses[0] | self.source.place(sentence)
        record |= {"last_resort": best.last_resort, "parses": parses}
        if self.pruning:
            record["brackets"] = [each for each in found.brackets if each[0] not in OUTER_LABELS]
        return json.dumps(record, ensure_ascii=False)


def _record(parse: "Parse") -> dict[str, Any]:
    score = parse.score if math.isfinite(parse.score) else None
    return {"tree": str(parse.tree.rooted()), "score": score}
