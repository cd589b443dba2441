"""The general routes, which run the model's own code. Each gives up savings to assume less.

``gathered``  Blocks from the threshold up are called on a span's tokens and the special tokens
              alone. Their other arguments (masks, rotary tables, biases) are gathered to match.
``masked``    They are called on the whole sentence, with the other keys masked.
``whole``     The whole forward pass is run for each span: the definition itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.batching import Ints, padded_slices
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.anatomy import Anatomy, with_masks_built
from treeproj_fast.models.definition import masked_states
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.tracing import trace
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.plan import Group, Readout, Segments

# A batch takes in shorter segments until this share of its rows, plus its own cost, is padding.
_PADDING = 0.03
_BATCH_ROWS = 48


class GeneralRunner:
    def __init__(self, route: str, live: LiveModel, anatomy: Anatomy, budget: Budget) -> None:
        self.route, self.live, self.anatomy = route, live, anatomy
        self.use(budget)

    def use(self, budget: Budget) -> None:
        self.budget, self.products = budget, budget.products()

    def floats_per_row(self, longest: int) -> int:
        """An estimate: a block's temporaries and its attention scores."""
        return 24 * self.anatomy.width + 32 * longest

    def floats_kept(self, thresholds: int, layers: int, tokens: int, shared: int) -> int:
        kept = 2 * (thresholds + layers) * self.anatomy.width
        return tokens * (self.floats_per_row(tokens) + kept)

    def rows(self, group: Group, segments: Segments) -> Ints:
        """The tokens that each segment's pass runs on."""
        if self.route == "gathered":
            return segments.count + group.specials[segments.sentence]
        return self.tokens(group)[segments.sentence]

    def tokens(self, group: Group) -> Ints:
        # The whole pass may depend on the sentence's length, so it gets every token.
        return group.lengths if self.route == "whole" else group.tokens

    def running(self, rough: bool | None = None) -> AbstractContextManager[None]:
        """For masked passes, which are ``rough`` or not, or else for a contextual pass."""
        once = rough is None
        return self.live.running(Products(self.live.device) if once else self.products[bool(rough)])

    def start(
        self, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> "GeneralPasses":
        return GeneralPasses(self, group, thresholds, layers)


class GeneralPasses:
    def __init__(
        self, runner: GeneralRunner, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> None:
        self.group, self._runner = group, runner
        live, anatomy = runner.live, runner.anatomy
        self.first_row = np.arange(len(group)) * group.ids.shape[1] + group.prefix
        # A checkpointed pass must be batched alike when it is repeated, so the budget stays.
        self._tokens, self._budget = runner.tokens(group), runner.budget
        with runner.running():
            if runner.route == "whole":
                states = masked_states(live, anatomy, group.ids, group.keep, group.keep, 0, layers)
            else:
                inputs = anatomy.block_modules(live), *with_masks_built(group.ids, group.keep)
                self._calls, final = trace(live, *inputs, kept={*thresholds, *layers})
                outputs: list[Any] = [*(call.output for call in self._calls), final]
                states = {layer: outputs[layer][: len(group)].to(live.device) for layer in layers}
        self.contextual = {
            layer: _rows(found.masked_fill(~group.keep[..., None], 0))
            for layer, found in states.items()
        }

    def arrange(self, threshold: int, segments: Segments) -> tuple[Ints, Ints]:
        order = np.argsort(-self._runner.rows(self.group, segments), kind="stable")
        return order, np.argsort(order)

    def run(
        self, threshold: int, layers: Sequence[int], segments: Segments, rough: bool
    ) -> Iterator[Readout]:
        runner, group = self._runner, self.group
        for part in self._batches(runner.rows(group, segments)):
            batch = segments.take(part)
            columns, visible, first_column = self._columns(batch)
            sentence, seen = group.upload(batch.sentence), group.upload(visible)
            with runner.running(rough):
                if runner.route == "whole":
                    width = columns.shape[1]
                    inputs = group.ids[sentence, :width], group.keep[sentence, :width], seen
                    states = masked_states(runner.live, runner.anatomy, *inputs, threshold, layers)
                else:
                    states = self._repeat(threshold, layers, sentence, group.upload(columns), seen)
            first_row = np.arange(len(columns)) * columns.shape[1] + first_column
            for layer, found in states.items():
                yield Readout(part, layer, _rows(found.to(group.device)), first_row)

    def _batches(self, sizes: Ints) -> Iterator[slice]:
        runner = self._runner

        def trim(fitting: Ints) -> int:
            padding = np.cumsum(fitting[0] - fitting)
            if runner.anatomy.recurrent and not self.group.causal:  # a convolution would read it
                return int((padding == 0).sum())
            if self.group.device.type != "cpu":  # a GPU prefers padding to small batches
                return len(fitting)
            allowed = _BATCH_ROWS + _PADDING * np.cumsum(fitting)
            return int(np.flatnonzero(padding <= allowed)[-1]) + 1

        def rows(longest: int) -> int:
            return self._budget.chunk_rows(runner.floats_per_row(longest))

        return padded_slices(sizes, rows, trim)

    def _columns(self, batch: Segments) -> tuple[Ints, np.ndarray, Ints]:
        """Each row's token in its sentence, whether it is seen, and where the bodies start."""
        group = self.group
        prefix, body, tokens = (
            array[batch.sentence, None] for array in (group.prefix, group.body, self._tokens)
        )
        first, count = batch.first[:, None], batch.count[:, None]
        slots = np.arange(self._runner.rows(group, batch).max())[None].repeat(len(first), 0)
        if self._runner.route == "gathered":
            skipped = np.where(slots < prefix + count, first, body - count)
            columns = slots + np.where(slots < prefix, 0, skipped)
            return np.minimum(columns, tokens - 1), columns < tokens, prefix[:, 0]
        outside = (slots < prefix + first) | (slots >= prefix + first + count)
        visible = (slots < tokens) & ~(outside & (slots >= prefix) & (slots < prefix + body))
        return slots, visible, (prefix + first)[:, 0]

    def _repeat(
        self, threshold: int, layers: Sequence[int], sentence: Tensor, columns: Tensor, seen: Tensor
    ) -> dict[int, Tensor]:
        """Repeat the traced calls from the threshold up, on the chosen tokens."""
        live, anatomy = self._runner.live, self._runner.anatomy
        entering = self._calls[threshold].states.to(live.device)
        # Not by indexing, whose gradient is summed in an order that varies from run to run.
        state = torch.embedding(
            entering.flatten(0, 1), sentence[:, None] * entering.shape[1] + columns
        )
        gathered: dict[int, Tensor] = {}
        alike = self._runner.route == "masked"
        states = {}
        for index in range(threshold, anatomy.depth if -1 in layers else max(layers) + 1):
            call = self._calls[index]
            leaves = list(call.leaves)
            anatomy.gather_tokens(index, leaves, sentence, columns, alike=alike, done=gathered)
            anatomy.hide_keys(index, leaves, seen)
            if alike:  # hidden tokens that see no key turn NaN
                state = state.masked_fill(~seen[..., None].to(state.device) & state.isnan(), 0)
            leaves[call.states_at] = state
            state = call.repeat(leaves)
            if index in layers:
                states[index] = state.clone()
        if -1 in layers:
            state = call.as_its_own(state) if call.streams else state
            for module in anatomy.head_modules(live):
                state = module(state)
            states[-1] = state
        return states


def _rows(states: Tensor) -> Tensor:
    return states.float().contiguous().flatten(0, 1)
