"""Answering a file's sentences as they arrive, in memory that does not grow with their number."""

__lazy_modules__ = ["tqdm"]

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tqdm

from treeproj_fast.cli.options import report_skip, skips
from treeproj_fast.trees import Sentence, Text, file_format, located, within_limits
from treeproj_fast.trees.raw import Splitter
from treeproj_fast.trees.reading import SentenceWithRows, sentences_in
from treeproj_fast.trees.source import iter_lines, source_name

# Windows grow, so that the first answers come soon and the later ones share their work.
_FIRST_WINDOW, _GROWTH = 8, 4

type Work = Callable[[list[Sentence]], Sequence[str | None]]
"""Gives each sentence's output, or None for one that it skips."""


@dataclass(frozen=True)
class Input:
    """A command's FILE, and the options that say how to read it."""

    path: str
    encoding: str
    format: str | None
    skip_long: bool
    skip_bad: bool
    keep_lines: bool
    raw: bool
    language: str | None

    def __post_init__(self) -> None:
        if self.language and not self.raw:
            raise ValueError("--language says how --raw splits text, so it needs --raw")
        if file_format(self.path, self.format) != "text" and self.raw:
            raise ValueError("--raw is for running text; for such a file, pass --format text too")

    def answer(
        self,
        work: Work,
        largest_window: int,
        *,
        whole_hyphens: Callable[[], bool] = lambda: True,
        with_rows: bool = False,
        writes_rows: bool = False,
        function_tags: bool = False,
    ) -> int:
        """Prints ``work``'s output in input order, and returns how many sentences had any.

        ``with_rows`` keeps each CoNLL-U sentence's lines. ``writes_rows`` if the output is those.
        """
        window: list[Sentence] = []
        size, answered = min(_FIRST_WINDOW, largest_window), 0

        def flush() -> None:
            nonlocal answered
            usable = [sentence for sentence in window if sentence.words]
            answers, pieces = iter(work(usable) if usable else ()), []
            for sentence in window:
                if sentence.words and (line := next(answers)) is not None:
                    pieces.append(line + "\n")
                    answered += 1
                elif writes_rows and isinstance(sentence, SentenceWithRows):
                    pieces += [line + "\n" for line in sentence.rows.lines]
                elif self.keep_lines and not isinstance(sentence, SentenceWithRows):
                    pieces.append("\n")
            with bar.external_write_mode():
                sys.stdout.write("".join(pieces))
                sys.stdout.flush()
            bar.update(len(usable))
            window.clear()

        on_skip, on_bad = skips(self.skip_long, self.skip_bad)
        lines = iter_lines(self.path, self.encoding, flush)
        sentences: Iterator[Sentence]
        if self.raw:
            splitter = Splitter(self.language or "en", whole_hyphens(), by_line=self.keep_lines)
            sentences = (Sentence(text or (), line) for line, text in splitter.sentences(lines))
        else:
            sentences = sentences_in(
                lines, self.path, self.format, on_bad, function_tags, with_rows
            )
        with tqdm.tqdm(unit=" sentences", disable=None, leave=False) as bar:
            for sentence in sentences:
                is_copied = writes_rows and isinstance(sentence, SentenceWithRows)
                fits = is_copied or within_limits(sentence, self.path, on_skip)
                window.append(sentence if fits else Sentence((), sentence.line))
                if len(window) == size:
                    flush()
                    size = min(_GROWTH * size, largest_window)
            flush()
        if not answered:
            raise ValueError(f"{source_name(self.path)} holds no sentence that can be used")
        return answered

    def place(self, sentence: Sentence) -> dict[str, Any]:
        """Where the sentence is in the file, as fields of its JSON record."""
        if self.raw and isinstance(words := sentence.words, Text):
            return {"line": sentence.line, "text": words.text, "offsets": words.source_offsets}
        return {"line": sentence.line}

    def error(self, sentence: Sentence, reason: str) -> ValueError:
        return ValueError(located(self.path, sentence.line, reason))

    def too_long(self, sentence: Sentence, reason: str) -> None:
        """Raises, unless such sentences are to be skipped."""
        if not self.skip_long:
            raise self.error(sentence, f"{reason}; --skip-long skips such sentences")
        report_skip(located(self.path, sentence.line, reason))
