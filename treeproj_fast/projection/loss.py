"""The "split" score of a tree as a weighted sum of SCI, which is what a loss differentiates."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from treeproj_fast.models.tokens import SentenceError, Tokenized
from treeproj_fast.trees import Tree
from treeproj_fast.trees.spans import Span


def loss_terms(
    sentences: Sequence[Tokenized], trees: Iterable[Tree]
) -> tuple[list[list[Span]], np.ndarray]:
    """The spans that the loss reads in each sentence, and all their weights in it."""
    if not sentences:
        raise ValueError("a loss needs at least one sentence")
    given = [] if isinstance(trees, Tree) else list(trees)
    if isinstance(trees, Tree) or not all(isinstance(tree, Tree) for tree in given):
        raise TypeError("trees must be a list with a Tree for each sentence")
    if len(given) != len(sentences):
        raise ValueError(f"got {len(given)} trees for {len(sentences)} sentences")
    spans, weights = [], []
    for index, (sentence, tree) in enumerate(zip(sentences, given)):
        if len(tree) != len(sentence.words):
            reason = f"it has {len(sentence.words)} words, and its tree has {len(tree)}"
            raise SentenceError(index, sentence.words, reason)
        chart, leaves = _split_weights(sentence, tree), sentence.leaves
        spans.append([(leaves[i][0], leaves[j][1]) for i, j in np.argwhere(chart).tolist()])
        weights.append(chart[chart != 0])
    return spans, np.concatenate(weights) / -len(sentences)


def _split_weights(sentence: Tokenized, tree: Tree) -> np.ndarray:
    """``[first leaf, last leaf]``: each span's weight in the score of the right-binarised tree."""
    ends = defaultdict(list)
    for start, end in filter(None, sentence.leaf_spans(tree.spans())):
        ends[start].append(end)
    leaves = len(sentence.bounds) - 1
    weights, pending = np.zeros((leaves, leaves)), [(0, leaves - 1)]
    while pending:
        start, end = pending.pop()
        if end - start < 2:  # its only split is also the mean
            continue
        split = max((inner for inner in ends[start] if inner < end), default=start)
        shares = 1 / (end - start) - (np.arange(start, end) == split)
        weights[start, start:end] += shares
        weights[start + 1 : end + 1, end] += shares
        pending += [(start, split), (split + 1, end)]
    return weights
