"""From spans of words to their SCI: which passes to run, then pooling and distance."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import Ints, ranges, starts_of
from treeproj_fast.projection.plan import Group, Passes, Readout, Segments

# 1 - cos can fall this far below 0.
_ROUNDING = 1e-5

on_spans = ContextVar[Callable[[int], object]]("on_spans", default=bool)
"""Is told how many spans each chunk had, which shows progress within one long sentence."""


class Spans(NamedTuple):
    """Inclusive spans of words, ordered by sentence, start and end."""

    sentence: Ints
    start: Ints
    end: Ints

    def take(self, which: np.ndarray) -> "Spans":
        return Spans(self.sentence[which], self.start[which], self.end[which])

    def tokens(self, group: Group) -> Segments:
        first = group.bounds[self.sentence, self.start]
        return Segments(self.sentence, first, group.bounds[self.sentence, self.end + 1] - first)

    def segments(self, group: Group) -> tuple[Segments, Ints]:
        """The masked passes that are needed, and the one that serves each span."""
        if not group.causal:
            return self.tokens(group), np.arange(len(self.start))
        # Spans that share a start are prefixes of the longest one's pass.
        last = np.diff(self.sentence * group.words.max() + self.start, append=-1) != 0
        return self.take(last).tokens(group), np.cumsum(last) - last

    def rows(self, group: Group) -> int:
        return int((self.tokens(group).count + group.specials[self.sentence]).sum())


def maskable(group: Group) -> np.ndarray:
    """``[sentence, start, end]``: the spans whose mask hides something that they would see."""
    index = np.arange(group.words.max())
    words = group.words[:, None, None]
    found = (index[:, None] <= index) & (index < words)
    found[:, 0] &= False if group.causal else index < words[:, 0] - 1
    return found


def measure(
    passes: Passes,
    threshold: int,
    layers: Sequence[int],
    distance: str | Callable[[Tensor, Tensor], Tensor],
    spans: Spans,
    rough: bool = False,
) -> Tensor:
    """``[layer, span]`` distances."""
    group = passes.group
    found = torch.empty(len(layers), len(spans.start), dtype=torch.float32, device=group.device)
    if not isinstance(distance, str):
        for layer, which, *vectors in pooled_vectors(passes, threshold, layers, spans):
            found[layers.index(layer), which] = custom_distances(distance, *vectors).float()
        return found
    for readout, table in _readouts(passes, threshold, layers, spans, rough):
        kernels.run(
            "distance",
            context_free=readout.states,
            contextual=passes.contextual[readout.layer],
            spans=group.upload(table),
            cosine=distance == "cosine",
            out=found[layers.index(readout.layer)],
        )
    return found


def custom_distances(
    distance: Callable[[Tensor, Tensor], Tensor], contextual: Tensor, free: Tensor
) -> Tensor:
    """Decoding rules spans out on the ground that no distance is negative."""
    found = distance(contextual, free)
    if not isinstance(found, Tensor) or found.shape != (len(free),):
        got = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise ValueError(f"distance must map two [spans, d] tensors to [spans], and gave {got}")
    if len(found) and not found.min() >= -_ROUNDING and (contextual + free).isfinite().all():
        raise ValueError(f"distance must give numbers from 0 up, and gave {found.min().item():.3g}")
    return found.clamp_min(0)


def pooled_vectors(
    passes: Passes, threshold: int, layers: Sequence[int], spans: Spans, rough: bool = False
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """A layer, some places in ``spans``, and their contextual and context-free vectors there."""
    upload = passes.group.upload

    def summed(states: Tensor, firsts: Ints, counts: Ints) -> Tensor:
        rows, starts = upload(ranges(firsts, counts)), upload(starts_of(counts))
        return torch.nn.functional.embedding_bag(rows, states, starts, mode="sum")

    for readout, table in _readouts(passes, threshold, layers, spans, rough):
        free_row, contextual_row, counts, which = table.T
        contextual = summed(passes.contextual[readout.layer], contextual_row, counts)
        free = summed(readout.states, free_row, counts)
        yield readout.layer, upload(which.copy()), contextual, free


def _readouts(
    passes: Passes, threshold: int, layers: Sequence[int], spans: Spans, rough: bool
) -> Iterator[tuple[Readout, Ints]]:
    """Each readout of the spans' passes, with its spans as ``csrc/spans/distance.h`` reads them."""
    if not len(spans.start):
        return
    group = passes.group
    pooled = spans.tokens(group)
    segments, serving = spans.segments(group)
    order, place = passes.arrange(threshold, segments)
    serving = place[serving]
    by_segment = np.argsort(serving, kind="stable")
    serving = serving[by_segment]
    contextual_row = passes.first_row[spans.sentence] + pooled.first

    for readout in passes.run(threshold, layers, segments.take(order), rough):
        low, high = np.searchsorted(serving, [readout.segments.start, readout.segments.stop])
        which = by_segment[low:high]
        first_row = readout.first_row[serving[low:high] - readout.segments.start]
        yield readout, np.stack([first_row, contextual_row[which], pooled.count[which], which], 1)
        on_spans.get()(len(which))
