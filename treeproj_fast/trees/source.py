"""Text files as lines, and errors that say where in them a fault lies."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

type Source = str | os.PathLike[str]
type Skip = Callable[[str], object] | None
"""If given, is told of a fault in place of an error, and the faulty part is left out."""

_CHUNK_BYTES = 1 << 18


def source_name(path: Source) -> str:
    """What messages call this file."""
    return "stdin" if os.fspath(path) == "-" else os.fspath(path)


def place(path: Source, line: int) -> str:
    return f"{source_name(path)}, line {line}"


def located(path: Source, line: int, message: str) -> str:
    """A message with its file and line in front."""
    return f"{place(path, line)}: {message}"


def raise_or_skip(message: str, skip: Skip) -> None:
    if skip is None:
        raise ValueError(message) from None
    skip(message)


def read_lines(path: Source, encoding: str = "utf-8") -> list[str]:
    """A file's lines, without line ends or byte-order marks. ``-`` is stdin; ``.gz`` is gzip."""
    return list(iter_lines(path, encoding))


def iter_lines(
    path: Source, encoding: str = "utf-8", before_wait: Callable[[], object] | None = None
) -> Iterator[str]:
    """``read_lines``, as they arrive.

    ``before_wait`` is called before each read of a pipe or a terminal, which may have to wait.
    """
    try:
        "".encode(encoding)  # which, unlike the look-up, refuses codecs such as base64
        characters = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    count, unfinished = 0, ""
    for chunk in _chunks(os.fspath(path), before_wait):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line = count + error.object.count(b"\n", 0, error.start) + 1
            fault = f"not {encoding} text; name its encoding with --encoding (cp1252, utf-16, ...)"
            raise ValueError(located(path, line, fault)) from None
        # Not splitlines(), which also breaks at form feeds and U+2028, where editors do not.
        *lines, unfinished = (unfinished + text).split("\n")
        count += len(lines)
        yield from [line.removeprefix("\ufeff") for line in lines]
    if unfinished:
        yield unfinished.removeprefix("\ufeff")


def _chunks(name: str, before_wait: Callable[[], object] | None) -> Iterator[bytes]:
    """Whatever bytes are ready each time, and at the end none."""
    with ExitStack() as stack:
        file: Any = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        may_wait, chunk = not file.seekable(), None
        if name.lower().endswith(".gz"):
            file = stack.enter_context(gzip.open(file))
        while chunk != b"":
            if may_wait and before_wait:
                before_wait()
            try:
                chunk = file.read1(_CHUNK_BYTES)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ValueError(f"{name}: not a whole gzip file ({error})") from None
            yield chunk
