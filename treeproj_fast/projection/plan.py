"""Sentences in groups, and masked passes in chunks, as arrays on the host."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treeproj_fast.batching import Ints
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.options import Setting

# A causal model computes a longer prefix once, for all the sentences that share it.
_SHORT_PREFIX = 8


def long_prefix(sentence: Tokenized, causal: bool) -> tuple[int, ...]:
    start = sentence.bounds[0]
    return sentence.ids[:start] if causal and start > _SHORT_PREFIX else ()


class Group:
    """Sentences that share a contextual pass. A sentence's body is its tokens that words own."""

    def __init__(self, sentences: Sequence[Tokenized], causal: bool, device: torch.device) -> None:
        self.sentences, self.causal, self.device = sentences, causal, device
        self.words = np.array([len(sentence.bounds) - 1 for sentence in sentences])
        """The leaves of each tree: words, or groups of them that share a token."""
        ids = [sentence.ids for sentence in sentences]
        self.lengths = np.array(list(map(len, ids)))
        bounds = _padded([sentence.bounds for sentence in sentences], self.words + 1)
        self.prefix = bounds[:, 0]
        self.bounds = bounds - self.prefix[:, None]
        """``[sentence, word]``: where each word starts in the body."""
        self.body = self.bounds[np.arange(len(ids)), self.words]
        self.tokens = self.prefix + self.body if causal else self.lengths
        """Those that a word can see: in a causal model, none that follow the last word."""
        self.specials = self.tokens - self.body
        prefix, *others = {long_prefix(sentence, causal) for sentence in sentences}
        self.shared = 0 if others else len(prefix)
        """How many of the special tokens are a long prefix that all the sentences have."""
        self.ids = self.upload(_padded(ids, self.lengths))
        self.keep = self.upload(np.arange(self.lengths.max()) < self.lengths[:, None])

    def __len__(self) -> int:
        return len(self.sentences)

    def upload(self, array: NDArray) -> Tensor:
        if self.device.type == "cpu":
            return torch.from_numpy(array)
        # From pinned memory, so that the host does not wait for the stream.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)


class Segments(NamedTuple):
    """Masked passes, each over ``count`` body tokens from ``first``, and the special tokens."""

    sentence: Ints
    first: Ints
    count: Ints  # type: ignore[assignment]

    def take(self, which: slice | Ints) -> "Segments":
        return Segments(self.sentence[which], self.first[which], self.count[which])


class Readout(NamedTuple):
    """The states of some segments at a layer. They are valid until the next readout is drawn."""

    segments: slice
    layer: int
    states: Tensor
    first_row: Ints
    """The row of each segment's first body token."""


class Passes(Protocol):
    """A group's contextual pass, from which its masked passes start."""

    group: Group
    contextual: dict[int, Tensor]
    """``[rows, d]`` states at each layer."""
    first_row: Ints
    """The row of each sentence's first body token."""

    def arrange(self, threshold: int, segments: Segments) -> tuple[Ints, Ints]:
        """Which segments to run, in order, and the place there that stands for each segment."""

    def run(
        self, threshold: int, layers: Sequence[int], segments: Segments, rough: bool
    ) -> Iterator[Readout]:
        """With ``rough``, matrix products are in bf16."""


def layers_by_threshold(settings: Sequence[Setting]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for threshold, layer in settings:
        found.setdefault(threshold, []).append(layer)
    return found


def distinct_layers(settings: Sequence[Setting]) -> list[int]:
    return list(dict.fromkeys(layer for _, layer in settings))


def scrambled(values: NDArray) -> NDArray[np.uint64]:
    """SplitMix64's output function: a well-mixed 64-bit hash of each value."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _padded(rows: Sequence[Sequence[int]], lengths: Ints) -> Ints:
    table = np.zeros((len(rows), lengths.max()), np.int64)
    table[np.arange(lengths.max()) < lengths[:, None]] = list(itertools.chain.from_iterable(rows))
    return table
