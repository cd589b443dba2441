"""``treeproj tagger``: train a part-of-speech tagger, and tag with it."""

__lazy_modules__ = ["treeproj_fast.grammar"]

import functools
import json
from typing import Annotated

import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.cli import training
from treeproj_fast.cli.streaming import Input
from treeproj_fast.cli.tagged import checked_column, read_tagged, tags_of
from treeproj_fast.grammar import Tagger, train_tagger
from treeproj_fast.grammar.settings import TAG_THRESHOLD, Settings
from treeproj_fast.trees import ConlluSentence, Sentence
from treeproj_fast.trees.reading import SentenceWithRows

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Part-of-speech tagging.")

_LARGEST_WINDOW = 4096


@app.command()
@training.with_settings("tagger")
def train(
    settings: Settings,
    file: Annotated[str, typer.Argument(metavar="TRAIN", help="CoNLL-U, or bracketed trees.")],
    out: training.Out,
    dev: training.Dev = None,
    column: Annotated[
        str, typer.Option(help="The tags to learn and write: upos or xpos.")
    ] = "upos",
    overwrite: training.Overwrite = False,
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
    skip_bad: shared.SkipBad = False,
) -> None:
    """Learn a tagger from tagged sentences."""
    column = checked_column(column)

    def read(path: str) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        with shared.starting_up():
            found = read_tagged(path, encoding, format, column, *shared.skips(skip_long, skip_bad))
        return list(zip([sentence.words for sentence in found], tags_of(found)))

    sentences, held_out = read(file), read(dev) if dev else None
    train_tagger(
        sentences,
        held_out,
        settings,
        column=column,
        out=out,
        overwrite=overwrite,
        device=device,
        report=training.report,
    )
    training.report(f"saved the tagger in {out}")


@app.command()
def tag(
    folder: training.ModelFolder,
    file: shared.InputFile,
    threshold: Annotated[
        float, typer.Option(help="Keep the tags with this HMM posterior.")
    ] = TAG_THRESHOLD,
    exact: training.Exact = False,
    precision: training.Precision = "fp32",
    as_json: Annotated[
        bool, typer.Option("--json", help="Write JSON, with each tag's posterior.")
    ] = False,
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
    skip_bad: shared.SkipBad = False,
    keep_lines: shared.KeepLines = False,
    raw: shared.Raw = False,
    language: shared.Language = None,
) -> None:
    """Write the sentences as CoNLL-U on stdout. Of a CoNLL-U file, only the tags change."""
    source = Input(file, encoding, format, skip_long, skip_bad, keep_lines, raw, language)
    threshold = 0.0 if exact else threshold

    @functools.cache  # at the first sentence, so that a fault in the file costs no wait
    def tagger() -> "Tagger":
        with shared.starting_up():
            return Tagger.load(folder, device, precision)

    def rows(sentence: Sentence, tags: list[str]) -> str:
        if isinstance(sentence, SentenceWithRows):
            own = sentence.rows
        else:
            own = ConlluSentence.from_words(sentence.words if raw else tuple(sentence.words))
        try:
            return "\n".join(own.with_column(tagger().column, tags).lines)
        except ValueError as error:
            raise source.error(sentence, str(error)) from None

    def work(window: list[Sentence]) -> list[str]:
        words = [sentence.words for sentence in window]
        if not as_json:
            return list(map(rows, window, tagger().tag(words, threshold)))
        return [
            json.dumps(
                {"words": own.words, **found._asdict(), **source.place(own)}, ensure_ascii=False
            )
            for own, found in zip(window, tagger().decode(words, threshold))
        ]

    count = source.answer(
        work,
        _LARGEST_WINDOW,
        whole_hyphens=lambda: tagger().vocabulary.whole_hyphens,
        with_rows=True,
        writes_rows=not as_json,
    )
    training.report(f"{count} sentences")
