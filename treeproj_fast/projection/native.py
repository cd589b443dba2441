"""The native route: only a span's own tokens and the special tokens, as packed rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.batching import Ints, filled_slices, ranges, starts_of
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.families import describe
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.tracing import Call, first_call
from treeproj_fast.projection import fold
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.plan import Group, Readout, Segments, scrambled
from treeproj_fast.projection.steps import Buffers, Entry, Layout, Positions, Steps


class NativeRunner:
    """Lasts one call, as do the weights that it derives from the live ones."""

    def __init__(self, live: LiveModel, anatomy: Anatomy, budget: Budget) -> None:
        self.live, self.anatomy = live, anatomy
        modules = anatomy.block_modules(live)
        self.first_module = modules[0]
        self.blocks, self.final_norms = describe(modules, anatomy.head_modules(live))
        self.floats_per_row = max(block.floats_per_row for block in self.blocks)
        self.uncached = Products(live.device)
        self.folds: dict[int, fold.Fold] = {}
        self._width = anatomy.width
        self.use(budget)

    def use(self, budget: Budget) -> None:
        self.budget, self.products = budget, budget.products()
        self.buffers = Buffers(self.live.device)

    def floats_kept(self, thresholds: int, layers: int, tokens: int, shared: int) -> int:
        # Working rows, a fold's base, and the entries and outputs that are kept.
        return tokens * (2 * self.floats_per_row + (4 * thresholds + layers) * self._width)

    def start(
        self, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> "NativePasses":
        return NativePasses(self, group, thresholds, layers)


class NativePasses:
    """The group's tokens are packed as all the bodies, then all the special tokens."""

    def __init__(
        self, runner: NativeRunner, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> None:
        self.group, self._runner = group, runner
        self.first_row = starts_of(group.body)
        self._first_special = group.body.sum() + starts_of(group.specials)
        sentences = np.arange(len(group))
        special = ranges(np.zeros_like(sentences), group.specials)
        owner = np.repeat(sentences, group.specials)
        special += np.where(special < group.prefix[owner], 0, group.body[owner])
        self._token_positions = np.concatenate([ranges(group.prefix, group.body), special])
        self._positions = group.upload(self._token_positions)

        with runner.live.running():
            call = first_call(runner.live, runner.first_module, group.ids, group.keep)
            self._position_tables = self._read_positions(call)
        owners = group.upload(np.concatenate([np.repeat(sentences, group.body), owner]))
        state = call.states[owners, self._positions].float()
        self._token_keys = self._hash_tokens(state) if 0 in thresholds else None

        self._entries: dict[int, Entry] = {}
        self._bases: dict[int, Tensor] = {}
        self.contextual: dict[int, Tensor] = {}
        whole = Segments(sentences, np.zeros_like(sentences), group.body)
        layout = _Chunk(self, whole).layout(from_group=True, with_specials=True)
        steps = Steps(runner.uncached, runner.buffers, self._position_tables)
        for index in range(self._last_block(layers) + 1):
            entry = steps.enter(runner.blocks[index], state, layout)
            if index in thresholds:
                self._entries[index] = entry.clone()
            state = steps.finish(runner.blocks[index], entry, layout)
            for layer, states in self._outputs(steps, index, layers, state):
                self.contextual[layer] = states.clone()

    def arrange(self, threshold: int, segments: Segments) -> tuple[Ints, Ints]:
        order = np.arange(len(segments.first))
        if threshold > 0 or self._token_keys is None:
            return order, order
        # With no unmasked block, a pass depends only on its own tokens and their positions.
        first = self.first_row[segments.sentence] + segments.first
        special = self._first_special[segments.sentence]
        specials = self.group.specials[segments.sentence]
        sums = self._token_keys
        keys = sums[first + segments.count] - sums[first]
        keys += scrambled(sums[special + specials] - sums[special])
        _, examples, kinds = np.unique(keys, return_index=True, return_inverse=True)
        distinct = np.sort(examples)
        return distinct, np.searchsorted(distinct, examples)[kinds]

    def run(
        self, threshold: int, layers: Sequence[int], segments: Segments, rough: bool
    ) -> Iterator[Readout]:
        runner = self._runner
        steps = Steps(runner.products[rough], runner.buffers, self._position_tables)
        sizes = segments.count + self.group.specials[segments.sentence]
        last = self._last_block(layers)
        folded = None if rough else self._fold_for(threshold, sizes)
        for part in filled_slices(sizes, runner.budget.chunk_rows(runner.floats_per_row)):
            chunk = _Chunk(self, segments.take(part))
            state = self._first_block(steps, threshold, chunk, folded, threshold < last)
            layouts = {}
            for index in range(threshold, last + 1):
                if index > threshold:
                    block, more = runner.blocks[index], index < last
                    if more not in layouts:
                        layouts[more] = chunk.layout(from_group=False, with_specials=more)
                    entry = steps.enter(block, state, layouts[more])
                    state = steps.finish(block, entry, layouts[more])
                for layer, states in self._outputs(steps, index, layers, state[: chunk.body_rows]):
                    yield Readout(part, layer, states, chunk.target_body)

    def _first_block(
        self, steps: Steps, index: int, chunk: "_Chunk", folded: fold.Fold | None, more: bool
    ) -> Tensor:
        """Queries, keys and values are the contextual pass's own."""
        block, entry = self._runner.blocks[index], self._entries[index]
        layout = chunk.layout(from_group=True, with_specials=more, heads=block.heads)
        if folded is not None:
            runs, queries = chunk.runs(), chunk.queries(more)
            tokens = runs[:, 3].sum() + len(runs) * self.group.specials.max()
            if fold.rows_saved(block, queries, chunk.sizes).sum() > tokens / fold.EFFICIENCY:
                pairs = int(queries @ chunk.sizes)
                return folded.finish(steps, entry, self._bases[index], layout, runs, pairs)
        return steps.finish(block, entry, layout, self.group.upload(chunk.sources[: layout.rows]))

    def _fold_for(self, index: int, sizes: Ints) -> fold.Fold | None:
        """The folded block, if these segments repay what is still to be built of it."""
        runner = self._runner
        block = runner.blocks[index]
        if index not in self._bases:
            cost = 3 * len(self._token_positions)
            cost += 0 if index in runner.folds else fold.setup_rows(block)
            if (
                self.group.device.type != "cpu"
                or fold.rows_saved(block, sizes, sizes).clip(0).sum() < cost
                or not fold.can_fold(block, runner.budget.folded_weights)
            ):
                return None
            if index not in runner.folds:
                runner.folds = {index: fold.Fold(block, runner.uncached)}
            self._bases = {index: runner.folds[index].base(self._entries[index])}
        return runner.folds[index]

    def _last_block(self, layers: Sequence[int]) -> int:
        return len(self._runner.blocks) - 1 if -1 in layers else max(layers)

    def _outputs(
        self, steps: Steps, index: int, layers: Sequence[int], state: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        if index in layers:
            yield index, state
        if index == len(self._runner.blocks) - 1 and -1 in layers:
            for norm in self._runner.final_norms:
                state = steps.norm(norm, state)
            yield -1, state

    def _read_positions(self, call: Call) -> Positions:
        """The tables are the model's own, so every kind of rotary scaling carries over."""
        rotary = bias = None
        if (pair := call.arguments()[1].get("position_embeddings")) is not None:
            cosines, sines = (table[0, :, : table.shape[-1] // 2].float() for table in pair)
            rotary = cosines, sines
        if (relative_bias := self._runner.blocks[0].relative_bias) is not None:
            tokens = call.states.shape[1]
            table = relative_bias(tokens, tokens)[0].float()
            bias = torch.cat([table[:, 1:, 0].flip(1), table[:, 0]], 1).contiguous()
        return Positions(self.group.causal, rotary, bias)

    def _hash_tokens(self, embedded: Tensor) -> np.ndarray:
        """Running sums of a 64-bit hash of each token's embedding and position."""
        factors = scrambled(np.arange(embedded.shape[1])).view(np.int64) | 1
        hashed = (embedded.view(torch.int32) * self.group.upload(factors)).sum(1).cpu().numpy()
        keys = scrambled(scrambled(hashed) + self._token_positions.astype(np.uint64))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(keys)])


class _Chunk:
    """Segments that go through the blocks together."""

    def __init__(self, passes: NativePasses, segments: Segments) -> None:
        self._passes, self._segments = passes, segments
        self._specials = passes.group.specials[segments.sentence]
        self.sizes = segments.count + self._specials
        self.body_rows = int(segments.count.sum())
        self.target_body = starts_of(segments.count)
        self._targets = self.target_body, self.body_rows + starts_of(self._specials)
        self._sources = (
            passes.first_row[segments.sentence] + segments.first,
            passes._first_special[segments.sentence],
        )
        self.sources = ranges(
            np.concatenate(self._sources), np.concatenate([segments.count, self._specials])
        )
        """The group's row that each of the chunk's rows starts from."""

    def queries(self, with_specials: bool) -> Ints:
        return self.sizes if with_specials else self._segments.count

    def layout(self, *, from_group: bool, with_specials: bool, heads: int = 0) -> Layout:
        passes, queries = self._passes, self.queries(with_specials)
        read = self._sources if from_group else self._targets
        weights = starts_of(queries * self.sizes * heads)
        table = np.stack([self._segments.count, self._specials, *read, *self._targets, weights], 1)
        upload = passes.group.upload
        return Layout(
            upload(table),
            passes._positions if from_group else upload(passes._token_positions[self.sources]),
            int(self.sizes.max()),
            int(queries.sum()),
            with_specials,
        )

    def runs(self) -> Ints:
        """The consecutive segments of each sentence, as ``csrc/spans/fold.h`` reads them."""
        firsts = np.flatnonzero(np.diff(self._segments.sentence, prepend=-1))
        lowest = np.minimum.reduceat(self._sources[0], firsts)
        ends = np.maximum.reduceat(self._sources[0] + self._segments.count, firsts)
        return np.stack([firsts, np.diff(firsts, append=len(self.sizes)), lowest, ends - lowest], 1)
