"""Fills as much of a group's charts as the answer needs."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import chart, kernels
from treeproj_fast.batching import Ints
from treeproj_fast.projection.measure import Spans, maskable
from treeproj_fast.projection.plan import Group

type Need = Literal["chart", "chart and tree", "scored tree", "tree"]
type Measure = Callable[[Spans, bool], Tensor]
"""The ``[layer, span]`` distances of some spans, in bf16 if the flag is set."""

# Stands for a span that was never computed: it loses every split, and two of them sum finitely.
_RULED_OUT = 1e30
_CALIBRATION_SPANS = 64
# The turns of csrc/charts/frontier.h.
_LAST_TURN, _NEVER = 8, 255
# Times the mean error. A choice hangs on four spans, whose errors seldom all point one way.
_ERROR_MARGIN = 2.0


class RoundingError:
    """What bf16 products are likely to change in a distance, from a sample measured both ways."""

    def __init__(self, distance: str, matters: bool) -> None:
        """It ``matters`` only to a choice of trees."""
        self._cosine = distance == "cosine"
        self._factor: Tensor | float | None = None if matters else 0.0

    def bound(self, group: Group, spans: Spans, rough: Tensor, measure: Measure) -> Tensor:
        # The errors of a span's tokens are independent, so their sum's grows with this.
        scale = group.upload(np.sqrt(spans.tokens(group).count, dtype=np.float32)).expand_as(rough)
        if self._cosine:  # d = |u - v|^2 / 2 moves by |u - v| times the error of the unit vector v
            scale = (rough.sqrt() + 0.25 * rough.sqrt().mean(1, keepdim=True) + 1e-6) / scale
        factor = self._factor
        if factor is None:
            count = len(spans.start)
            sample = np.unique(np.linspace(0, count - 1, _CALIBRATION_SPANS).astype(np.int64))
            picked = group.upload(sample)
            errors = (measure(spans.take(sample), False) - rough[:, picked]).abs()
            factor = _ERROR_MARGIN * (errors / scale[:, picked]).mean(1, keepdim=True)
            if count >= _CALIBRATION_SPANS:
                self._factor = factor
        return factor * scale


class Search:
    """Each span's SCI at each layer is taken to lie between ``lower`` and ``upper``.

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
        unknown = maskable(group)
        self._shape, self._unknown = unknown.shape, unknown.ravel()
        self._inexact = self._unknown.copy()
        self._lengths = group.upload(group.words)
        self._values = torch.zeros(layers, *self._shape, dtype=torch.float32, device=group.device)
        self._lower = self._values.clone()
        self._upper = self._values.masked_fill(group.upload(unknown), torch.inf)

    def charts(self, need: Need, decoder: str) -> Tensor:
        """``[layer, sentence, start, end]`` costs that decode as the whole float32 charts do."""
        # The root's splits need all of a causal model's passes.
        if need in ("chart", "chart and tree") or decoder == "cky" or self._group.causal:
            self._learn(np.flatnonzero(self._unknown))
        if need != "chart" and self._inexact.any():
            while len(cells := self._cky_wants() if decoder == "cky" else self._wants(need)):
                self._learn(cells)
        unknown = self._group.upload(self._unknown.reshape(self._shape))
        return self._values.masked_fill(unknown, _RULED_OUT)

    def _learn(self, cells: Ints) -> None:
        if self._rounding is not None:
            fresh = self._unknown[cells]
            self._record(cells[fresh], self._rounding)
            cells = cells[~fresh]
        self._record(cells, None)

    def _record(self, cells: Ints, rounding: RoundingError | None) -> None:
        if not len(cells):
            return
        spans = self._spans(cells)
        found = lower = upper = self._measure(spans, rounding is not None)
        if rounding is not None:
            error = rounding.bound(self._group, spans, found, self._measure)
            lower, upper = (found - error).clamp_min(0), found + error
        self._unknown[cells], self._inexact[cells] = False, rounding is not None
        at = self._group.upload(cells)
        for table, entries in ((self._values, found), (self._lower, lower), (self._upper, upper)):
            table.view(len(table), -1).index_copy_(1, at, entries)

    def _wants(self, need: Need) -> Ints:
        """The next wave of greedy decoding. A small wave is topped up with likely needs."""
        turns = self._turns(prune=need == "tree")

        def until(turn: int) -> Ints:
            cells = np.flatnonzero(turns <= turn)
            return cells[self._inexact[cells]]  # so that the search ends even if a cost is NaN

        cells = until(0)
        rows = self._rows(cells)
        if rows == 0 or rows >= 4 * self._wave_rows:
            return cells
        if self._rows(rest := until(_LAST_TURN)) <= rows + 3 * self._wave_rows:
            return rest
        for turn in (1, 3, 7) if need == "tree" else ():
            if self._rows(cells := until(turn)) >= 4 * self._wave_rows:
                break
        return cells

    def _turns(self, prune: bool) -> np.ndarray:
        """The only point in a wave at which the host waits for the device."""
        batch, n, _ = self._shape
        turns = self._values.new_full(self._shape, _NEVER, dtype=torch.uint8)
        nodes = self._values.new_empty((batch, n - 1, 3), dtype=torch.int32)
        for lower, upper in zip(self._lower, self._upper):
            bounds = {"costs": lower, "upper": upper, "lengths": self._lengths}
            kernels.run("frontier", **bounds, prune=prune, nodes=nodes, turns=turns)
        return turns.cpu().numpy().ravel()

    def _cky_wants(self) -> Ints:
        """The inexact spans of the tree that is best when each span gets its lower bound.

        Once that tree is exact, no other can beat it.
        """
        wanted = np.eye(self._shape[1], dtype=bool)[None].repeat(self._shape[0], 0)
        for lower in self._lower:
            nodes = chart.cky(lower.nan_to_num(0, 0, 0), self._group.words.tolist()).nodes
            table = nodes.cpu().numpy()
            sentence, slot = np.nonzero(table[..., 0] >= 0)
            start, _, end = table[sentence, slot].T
            wanted[sentence, start, end] = True
        return np.flatnonzero(wanted.ravel() & self._inexact)

    def _spans(self, cells: Ints) -> Spans:
        return Spans(*np.unravel_index(cells, self._shape))

    def _rows(self, cells: Ints) -> int:
        return self._spans(cells).rows(self._group)
