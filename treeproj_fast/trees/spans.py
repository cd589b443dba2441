"""Spans and brackets, which count words from 0 and include both ends."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

type Span = tuple[int, int]
type Bracket = tuple[str, int, int]

NO_LABEL = "X"


def kept_brackets(brackets: Iterable[Bracket], kept: Sequence[bool]) -> list[Bracket]:
    """The brackets, renumbered, that still hold a word once those not ``kept`` are gone."""
    before = list(accumulate(kept, initial=0))
    return [
        (label, before[start], before[end + 1] - 1)
        for label, start, end in brackets
        if before[start] < before[end + 1]
    ]
