"""Answering a file's sentences as they arrive, in memory that does not grow with their number."""

__lazy_modules__ = ["tqdm"]

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tqdm

from treeproj_fast.cli.options import report_skip
from treeproj_fast.trees import Sentence, located, within_limits
from treeproj_fast.trees.reading import iter_sentences
from treeproj_fast.trees.source import source_name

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

    def answer(self, work: Work, largest_window: int) -> int:
        """Prints ``work``'s output in input order, and returns how many sentences had any."""
        window: list[Sentence] = []
        size, answered = min(_FIRST_WINDOW, largest_window), 0

        def flush() -> None:
            nonlocal answered
            if not window:
                return
            lines = [line for line in work(window) if line is not None]
            with bar.external_write_mode():
                sys.stdout.write("".join([line + "\n" for line in lines]))
                sys.stdout.flush()
            answered += len(lines)
            bar.update(len(window))
            window.clear()

        on_skip = report_skip if self.skip_long else None
        with tqdm.tqdm(unit=" sentences", disable=None, leave=False) as bar:
            for sentence in iter_sentences(self.path, self.encoding, self.format, flush):
                if within_limits(sentence, self.path, on_skip):
                    window.append(sentence)
                if len(window) == size:
                    flush()
                    size = min(_GROWTH * size, largest_window)
            flush()
        if not answered:
            raise ValueError(f"{source_name(self.path)} holds no sentence that can be used")
        return answered

    def error(self, sentence: Sentence, reason: str) -> ValueError:
        return ValueError(located(self.path, sentence.line, reason))

    def too_long(self, sentence: Sentence, reason: str) -> None:
        """Raises, unless such sentences are to be skipped."""
        if not self.skip_long:
            raise self.error(sentence, f"{reason}; --skip-long skips such sentences")
        report_skip(located(self.path, sentence.line, reason))
