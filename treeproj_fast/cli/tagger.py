"""``treeproj tagger``: train a part-of-speech tagger, and tag with it."""

__lazy_modules__ = ["treeproj_fast.grammar"]

import sys
from typing import Annotated

import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.cli import training
from treeproj_fast.grammar import Tagger, train_tagger
from treeproj_fast.grammar.settings import TAG_THRESHOLD, Settings
from treeproj_fast.trees import ConlluSentence, file_format, located, read_conllu

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Part-of-speech tagging.")

_COLUMNS = ("upos", "xpos")
_WINDOW = 4096  # sentences tagged between writes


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
) -> None:
    """Learn a tagger from tagged sentences."""
    if (column := column.lower()) not in _COLUMNS:
        raise ValueError(f"--column must be upos or xpos, not {column!r}")
    sentences = _read_tagged(file, encoding, format, column, skip_long)
    held_out = _read_tagged(dev, encoding, format, column, skip_long) if dev else None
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
    device: training.Device = None,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
) -> None:
    """Write the sentences as CoNLL-U on stdout. Of a CoNLL-U file, only the tags change."""
    if file_format(file, format) == "conllu":
        with shared.starting_up():
            sentences = read_conllu(file, encoding)
    else:
        given = shared.read_input(file, encoding, format, skip_long)
        sentences = [ConlluSentence.from_words(words, line) for words, line, _ in given]

    with shared.starting_up():
        tagger = Tagger.load(folder, device, precision)
    for start in range(0, len(sentences), _WINDOW):
        window = sentences[start : start + _WINDOW]
        found = tagger.tag([sentence.words for sentence in window], 0.0 if exact else threshold)
        tagged = [sentence.with_column(tagger.column, own) for sentence, own in zip(window, found)]
        sys.stdout.write("".join(map(str, tagged)))
        sys.stdout.flush()
    training.report(f"{len(sentences)} sentences")


def _read_tagged(
    path: str, encoding: str, format: str | None, column: str, skip_long: bool
) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    kind, tagged = file_format(path, format), []
    if kind == "text":
        raise ValueError(f"{path} would be read as plain text, which has no tags; pass --format")
    if kind == "trees":
        for words, line, tree in shared.read_input(path, encoding, kind, skip_long):
            if tree is None or tree.tags is None:
                raise ValueError(located(path, line, "the tree has no tags"))
            tagged.append((words, tree.tags))
    else:
        for sentence in read_conllu(path, encoding):
            tags = tuple(tag.strip() for tag in sentence.column(column))
            for row, tag in zip(sentence.word_rows, tags):
                if tag in ("_", ""):
                    line = sentence.line + row - sentence.word_rows[0]
                    fault = f"the {column.upper()} column has no tag; --column chooses the column"
                    raise ValueError(located(path, line, fault))
            tagged.append((sentence.words, tags))
    if not tagged:
        raise ValueError(f"{path} holds no sentence")
    return tagged
