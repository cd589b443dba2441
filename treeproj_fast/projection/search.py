"""Fills as much of a group's charts as the answer needs."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import chart, kernels
from treeproj_fast.projection.measure import Spans, maskable
from treeproj_fast.projection.plan import Group

type Need = Literal["chart", "chart and tree", "scored tree", "tree"]
type Measure = Callable[[Spans, bool], Tensor]
"""The ``[layer, span]`` distances of some spans, in bf16 if the flag is set."""

# Stands for a span that was never computed: it loses every split, and two of them sum finitely.
_RULED_OUT = 1e30
_CALIBRATION_SPANS = 64
_ERROR_MARGIN = 1.5


class RoundingError:
    """A bound on what bf16 products change in a distance, from a sample measured both ways."""

    def __init__(self, distance: str) -> None:
        self._cosine = distance == "cosine"
        self._factor: Tensor | None = None

    def bound(self, group: Group, spans: Spans, rough: Tensor, measure: Measure) -> Tensor:
        if self._cosine:  # d = |u - v|^2 / 2 moves by |u - v| times the error of v
            scale = rough.sqrt() + 0.25 * rough.sqrt().mean(1, keepdim=True) + 1e-6
        else:
            scale = group.upload(np.sqrt(spans.tokens(group).count, dtype=np.float32))
            scale = scale.expand_as(rough)
        factor = self._factor
        if factor is None:
            count = len(spans.start)
            sample = np.unique(np.linspace(0, count - 1, _CALIBRATION_SPANS).astype(np.int64))
            picked = group.upload(sample)
            errors = (measure(spans.take(sample), False) - rough[:, picked]).abs()
            factor = _ERROR_MARGIN * (errors / scale[:, picked]).amax(1, keepdim=True)
            if count >= _CALIBRATION_SPANS:
                self._factor = factor
        return factor * scale


class Search:
    """Each span's SCI at each layer is known to lie between ``lower`` and ``upper``.

    With ``rounding``, spans are first computed in bf16, and again in float32 where a choice of
    split hangs on the difference. ``wave_rows`` is the fixed cost of a wave, in rows.
    """

    def __init__(
        self,
        group: Group,
        layers: int,
        measure: Measure,
        rounding: RoundingError | None = None,
        wave_rows: int = 0,
    ) -> None:
        self._group, self._measure = group, measure
        self._rounding, self._wave_rows = rounding, wave_rows
        self._unknown = maskable(group)
        self._lengths = group.upload(group.words)
        shape = (layers, *self._unknown.shape)
        self._values = torch.zeros(shape, dtype=torch.float32, device=group.device)
        self._lower = self._values.clone()
        self._upper = self._values.masked_fill(group.upload(self._unknown), torch.inf)

    def charts(self, need: Need, decoder: str) -> Tensor:
        """``[layer, sentence, start, end]`` costs that decode as the whole float32 charts do."""
        # The root's splits need all of a causal model's passes.
        if need in ("chart", "chart and tree") or decoder == "cky" or self._group.causal:
            self._learn(self._unknown)
        if need != "chart" and (self._rounding or self._unknown.any()):
            while (wanted := self._cky_wants() if decoder == "cky" else self._wants(need)).any():
                self._learn(wanted)
        return self._values.masked_fill(self._group.upload(self._unknown), _RULED_OUT)

    def _learn(self, wanted: np.ndarray) -> None:
        fresh = wanted & self._unknown
        if self._rounding is None:
            self._record(fresh, None)
        else:
            again = wanted & ~self._unknown
            self._record(fresh, self._rounding)
            self._record(again, None)
        self._unknown &= ~fresh

    def _record(self, wanted: np.ndarray, rounding: RoundingError | None) -> None:
        spans = Spans(*np.nonzero(wanted))
        if not len(spans.start):
            return
        found = lower = upper = self._measure(spans, rounding is not None)
        if rounding is not None:
            error = rounding.bound(self._group, spans, found, self._measure)
            lower, upper = (found - error).clamp_min(0), found + error
        cells = self._group.upload(np.flatnonzero(wanted))
        for table, entries in ((self._values, found), (self._lower, lower), (self._upper, upper)):
            table.view(len(table), -1).index_copy_(1, cells, entries)

    def _wants(self, need: Need) -> np.ndarray:
        """The next wave of greedy decoding. A small wave is topped up with likely needs."""
        prune, breadth = need == "tree", 1
        while True:
            wanted, nodes = self._frontier(prune, breadth)
            rows = self._rows(wanted)
            if rows == 0 or rows >= 4 * self._wave_rows:
                return wanted
            if breadth == 1:
                rest = self._unknown & _under_open_nodes(nodes, wanted.shape)
                if self._rows(rest) <= rows + 3 * self._wave_rows:
                    return wanted | rest
            if not prune or breadth >= 8:
                return wanted
            breadth *= 2

    def _frontier(self, prune: bool, breadth: int) -> tuple[np.ndarray, Tensor]:
        layers, batch, n, _ = self._values.shape
        wanted = self._values.new_zeros((batch, n, n), dtype=torch.bool)
        nodes = self._values.new_empty((layers, batch, n - 1, 3), dtype=torch.int32)
        for layer in range(layers):
            kernels.run(
                "frontier",
                costs=self._lower[layer],
                upper=self._upper[layer],
                lengths=self._lengths,
                prune=prune,
                breadth=breadth,
                nodes=nodes[layer],
                wanted=wanted,
            )
        return wanted.cpu().numpy(), nodes

    def _cky_wants(self) -> np.ndarray:
        """The inexact spans of the tree that is best when each span gets its lower bound.

        Once that tree is exact, no other can beat it.
        """
        wanted = np.zeros_like(self._unknown)
        for lower, upper in zip(self._lower, self._upper):
            nodes = chart.cky(lower, self._lengths).nodes.cpu().numpy()
            sentence, slot = np.nonzero(nodes[..., 0] >= 0)
            start, _, end = nodes[sentence, slot].T
            inexact = (lower < upper).cpu().numpy()
            wanted[sentence, start, end] |= inexact[sentence, start, end]
            wanted |= inexact & np.eye(inexact.shape[1], dtype=bool)
        return wanted

    def _rows(self, wanted: np.ndarray) -> int:
        return Spans(*np.nonzero(wanted)).rows(self._group)


def _under_open_nodes(nodes: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    inside = np.zeros(shape, bool)
    table = nodes.cpu().numpy()
    is_open = (table[..., 0] >= 0) & (table[..., 1] < 0)
    for sentence, (start, _, end) in zip(np.nonzero(is_open)[1], table[is_open].tolist()):
        inside[sentence, start : end + 1, start : end + 1] |= end > start + 1
    return inside
