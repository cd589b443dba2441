"""The contextual and context-free vectors of chosen spans."""

import operator
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from treeproj_fast.batching import Ints
from treeproj_fast.models.tokens import SentenceError, Tokenized
from treeproj_fast.projection.groups import for_each_group
from treeproj_fast.projection.measure import Spans, pooled_vectors
from treeproj_fast.projection.options import Setting
from treeproj_fast.projection.plan import Passes
from treeproj_fast.projection.routes import Opened


def checked_spans(
    sentences: Sequence[Tokenized], spans: Sequence[Iterable[tuple[int, int]]]
) -> list[Ints]:
    """Each sentence's spans of words as spans of leaves, ``[spans, 2]``."""
    if len(spans) != len(sentences):
        raise ValueError(f"got {len(spans)} lists of spans for {len(sentences)} sentences")
    tables = []
    for index, (sentence, given) in enumerate(zip(sentences, spans)):
        pairs = [(operator.index(start), operator.index(end)) for start, end in given]
        in_leaves = sentence.leaf_spans(pairs)
        if None in in_leaves:
            start, end = span = pairs[in_leaves.index(None)]
            reason = f"it has no span {span}; spans are inclusive, and count from 0"
            if 0 <= start <= end < len(sentence.words):
                reason = f"the span {span} cuts a token; tokens join the words {sentence.groups}"
            raise SentenceError(index, sentence.words, reason)
        tables.append(np.array(in_leaves, np.int64).reshape(-1, 2))
    return tables


def distinct_spans(tables: Sequence[Ints]) -> tuple[Spans, Ints]:
    """The spans of a group's sentences in order, and the place there of each one given."""
    owners = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    rows = np.column_stack([owners, np.concatenate(tables)])
    distinct, place = np.unique(rows, axis=0, return_inverse=True)
    return Spans(*distinct.T), place.reshape(-1)


def span_vectors(
    opened: Opened, sentences: Sequence[Tokenized], tables: Sequence[Ints], setting: Setting
) -> list[tuple[Tensor, Tensor]]:
    """Each sentence's contextual and context-free vectors, both ``[spans, d]``."""
    found: dict[int, tuple[Tensor, Tensor]] = {}

    def work(indices: list[int], passes: Passes) -> None:
        own = [tables[index] for index in indices]
        spans, place = distinct_spans(own)
        states = passes.contextual[setting.layer]
        both = states.new_empty(2, len(spans.start), states.shape[1])
        for _, which, *vectors in pooled_vectors(passes, setting.threshold, [setting.layer], spans):
            both[0, which], both[1, which] = vectors
        parts = both[:, passes.group.upload(place)].split(list(map(len, own)), dim=1)
        found.update({index: (part[0], part[1]) for index, part in zip(indices, parts)})

    def name(index: int, reason: str) -> SentenceError:
        return SentenceError(index, sentences[index].words, reason)

    for_each_group(opened, sentences, [setting], work, name)
    return [found[index] for index in range(len(sentences))]
