"""Options and input handling that several commands share."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from treeproj_fast.trees import MAX_WORDS, Sentence, read_sentences
from treeproj_fast.trees.source import Skip

InputFile = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="Text (a sentence a line), trees (.mrg, .trees, .ptb, .psd) or .conllu; - is stdin.",
    ),
]
Encoding = Annotated[str, typer.Option("--encoding", help="Encoding of the input files.")]
Format = Annotated[
    str | None,
    typer.Option("--format", help="text, trees, conllu or characters. Default: by suffix."),
]
SkipLong = Annotated[
    bool,
    typer.Option("--skip-long", help=f"Skip and list sentences of over {MAX_WORDS} words."),
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Skip and list broken trees.")]
KeepLines = Annotated[
    bool, typer.Option("--keep-lines", help="Write an empty line for each blank or skipped one.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Split running text into sentences and words.")]
Language = Annotated[str | None, typer.Option(metavar="CODE", help="For --raw. Default: en.")]
Json = Annotated[bool, typer.Option("--json", help="Write JSON.")]


@contextmanager
def starting_up() -> Iterator[None]:
    """What imports and inputs make lasts until the exit, so the collector need never scan it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # Extensions that nanobind built report whatever is still frozen at the exit as leaked.
        atexit.register(gc.unfreeze)
        gc.enable()


def report_skip(message: str) -> None:
    print(f"skipped {message}", file=sys.stderr)


def skips(*wanted: bool) -> list[Skip]:
    return [report_skip if each else None for each in wanted]


def read_input(
    path: str,
    encoding: str = "utf-8",
    format: str | None = None,
    skip_long: bool = False,
    skip_bad: bool = False,
    function_tags: bool = False,
) -> list[Sentence]:
    """Read a command's FILE as its options of these names ask."""
    on_skip, on_bad = skips(skip_long, skip_bad)
    with starting_up():
        return read_sentences(
            path,
            encoding,
            format=format,
            on_skip=on_skip,
            on_bad=on_bad,
            function_tags=function_tags,
        )
