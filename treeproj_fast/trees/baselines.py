"""Binary trees that ignore what the words are."""

import functools
import random
from collections.abc import Callable, Sequence

from treeproj_fast.trees.spans import Span
from treeproj_fast.trees.tree import Tree

type _Split = Callable[[int, int], int]
"""Gives the last word of the left child of span (i, j)."""

_FIXED: dict[str, _Split] = {
    "left": lambda i, j: j - 1,
    "right": lambda i, j: i,
    "balanced": lambda i, j: (i + j) // 2,
}
BASELINES = (*_FIXED, "random")


def baseline(kind: str, words: Sequence[str], seed: int | random.Random = 0) -> Tree:
    """The ``left``, ``right``, ``balanced`` or ``random`` tree over ``words``.

    ``random`` draws each node's split uniformly. Pass one ``random.Random`` as the seed to draw
    independent trees for many sentences.
    """
    if kind not in BASELINES:
        raise ValueError(f"unknown baseline {kind!r}; choose from {', '.join(BASELINES)}")
    if isinstance(words, str):
        words = words.split()
    if not words:
        raise ValueError("a tree needs at least one word")
    rng = seed if isinstance(seed, random.Random) else random.Random(seed)
    return Tree.from_spans(words, baseline_spans(kind, len(words), rng))


def baseline_spans(kind: str, words: int, rng: random.Random) -> tuple[Span, ...]:
    """The baseline's spans of two words or more, in pre-order."""
    return _spans(rng.randrange, words) if kind == "random" else _fixed_spans(kind, words)


@functools.lru_cache(maxsize=512)
def _fixed_spans(kind: str, words: int) -> tuple[Span, ...]:
    return _spans(_FIXED[kind], words)


def _spans(choose: _Split, words: int) -> tuple[Span, ...]:
    spans, pending = [], [(0, words - 1)]
    while pending:
        start, end = span = pending.pop()
        if start < end:
            spans.append(span)
            split = choose(start, end)
            pending += (split + 1, end), (start, split)
    return tuple(spans)
