"""The authors' conventions: trees as nested tuples, charts as dicts of similarities."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from treeproj_fast.projection.projector import Projector
from treeproj_fast.trees import Tree

type Nested = str | tuple[Nested, Nested]
type Chart = dict[tuple[int, int], float]
type IsLeaf = Callable[[list[str], int, int], bool]
type IsInvalid = Callable[[list[str], int, int, int], bool]


def nest(
    words: Sequence[str],
    split_of: Callable[[int, int], int | None],
    finished: Callable[[int, int, int], object] = lambda start, split, end: None,
) -> Nested:
    """A split of None makes a leaf of the joined words. ``finished`` is called in post-order."""

    def build(start: int, end: int) -> Nested:
        split = None if start == end else split_of(start, end)
        if split is None:
            return " ".join(words[start : end + 1])
        children = build(start, split), build(split + 1, end)
        finished(start, split, end)
        return children

    if not words:
        raise ValueError("the sentence is empty")
    return build(0, len(words) - 1)


def splits_of(tree: Tree) -> Callable[[int, int], int]:
    """In pre-order, a node's left child comes next unless it is a single word."""
    spans = [(start, end) for _, start, end in tree.brackets]
    splits = {
        (start, end): following[1] if following[0] == start else start
        for (start, end), following in zip(spans, [*spans[1:], (-1, -1)])
    }
    return lambda start, end: splits[start, end]


def split_value(chart: Chart, start: int, split: int, end: int) -> float:
    return chart[start, split] + chart[split + 1, end]


def decode(
    chart: Chart,
    words: list[str],
    normalize: bool,
    is_leaf_fn: IsLeaf | None,
    is_invalid_fn: IsInvalid | None,
) -> tuple[Nested, float]:
    """Algorithm 1 on a dict. The callbacks are asked only at the nodes visited, so it is Python."""
    score = 0.0

    def best_split(start: int, end: int) -> int | None:
        if is_leaf_fn is not None and is_leaf_fn(words, start, end):
            return None
        splits = [
            k
            for k in range(start, end)
            if not (is_invalid_fn and is_invalid_fn(words, start, k, end))
        ]
        if not splits:
            span = " ".join(words[start : end + 1])
            raise ValueError(f"is_invalid_fn rules out every split of {span!r}")
        return max(splits, key=lambda split: split_value(chart, start, split, end))

    def add_score(start: int, split: int, end: int) -> None:
        nonlocal score
        score += split_value(chart, start, split, end)
        if normalize:
            score -= split_value(chart, start, _draw_split(start, end), end)

    return nest(words, best_split, add_score), score


def project(
    model: Any,
    tokenizer: Any,
    input_str: str,
    threshold: int,
    layer: int,
    *,
    sim_fn: str,
    normalize: bool,
    is_leaf_fn: IsLeaf | None,
    is_invalid_fn: IsInvalid | None,
    with_chart: bool,
) -> tuple[Chart, Nested, float]:
    """Without ``with_chart`` only the tree is meaningful, and far fewer spans are computed."""
    if sim_fn not in ("cosine", "euclidean"):
        raise ValueError(f"sim_fn must be 'cosine' or 'euclidean', not {sim_fn!r}")
    projector, words = Projector(model, tokenizer), input_str.split()
    if not (with_chart or is_leaf_fn or is_invalid_fn):
        (tree,) = projector.parse([words], threshold, layer=layer, distance=sim_fn)
        # The draws are made all the same, so that a seeded script goes on as it did.
        draw = lambda start, split, end: normalize and _draw_split(start, end)  # noqa: E731
        return {}, nest(words, splits_of(tree), draw), 0.0
    distances = projector.charts([words], threshold, layer=layer, distance=sim_fn)[0].tolist()
    top = 1.0 if sim_fn == "cosine" else 0.0
    chart = {(start, end): top - distances[start][end] for start, end in by_width(len(words))}
    return chart, *decode(chart, words, normalize, is_leaf_fn, is_invalid_fn)


def by_width(words: int) -> list[tuple[int, int]]:
    return [(start, start + extent) for extent in range(words) for start in range(words - extent)]


def _draw_split(start: int, end: int) -> int:
    return random.choice(range(start, end))
