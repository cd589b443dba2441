"""A group's contextual pass on the native route, and the masked passes that start from it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.batching import Ints, filled_slices
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.families import describe
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.packed.sites import Site, read_sites
from treeproj_fast.models.packed.steps import Entry, Steps
from treeproj_fast.models.packed.workspace import Buffers, Workspace
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.native import fold
from treeproj_fast.projection.native.chunks import Chunk, Packing
from treeproj_fast.projection.plan import Group, Readout, Segments, scrambled


class NativeRunner:
    """Lasts one call, as do the weights that it derives from the live ones."""

    def __init__(self, live: LiveModel, anatomy: Anatomy, budget: Budget) -> None:
        self.live, self.anatomy = live, anatomy
        self.modules = anatomy.block_modules(live)
        self.blocks, self.head = describe(self.modules, anatomy.head_modules(live))
        self.floats_per_row = max(block.floats_per_row for block in self.blocks)
        self._floats_entered = max(block.floats_entered for block in self.blocks)
        self._side_floats = sum(
            sublayer.maps[0].width
            for block in self.blocks
            for sublayer in block.local
            if getattr(sublayer.branch, "side_input", False)
        )
        self.folds: dict[int, fold.Fold] = {}
        self._prefix: tuple[list[Tensor], list[tuple[Tensor, ...]]] = [], []
        self.use(budget)

    def use(self, budget: Budget) -> None:
        self.budget, self.products, self.uncached = budget, budget.products(), budget.uncached()
        self._buffers = Buffers(self.live.device)

    def floats_kept(self, thresholds: int, layers: int, tokens: int, shared: int) -> int:
        # Working rows, a fold's base, and the entries and outputs that are kept.
        kept = thresholds * self._floats_entered + layers * self.anatomy.width
        embedded = 3 * self.anatomy.width + 4 * self._side_floats + tokens // 2  # with the masks
        return (tokens - shared) * (2 * self.floats_per_row + kept) + tokens * embedded

    def start(
        self, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> "NativePasses":
        return NativePasses(self, group, thresholds, layers)

    def steps(self, products: Products, sites: Sequence[Site]) -> Steps:
        return Steps(Workspace(self.live, products, self._buffers), self.blocks, sites)

    def after_prefix(self, packing: Packing, embedded: Tensor, sites: list[Site]) -> list[Site]:
        """The sites with their memory of the shared prefix, which serves later groups too."""
        count = packing.group.shared
        state = embedded[0, :count].float().contiguous()
        # Some rotary tables depend on the length of the sentences.
        tables = dict.fromkeys(site.rotary[1] for site in sites if site.rotary is not None)
        inputs = [state.clone(), *(table[:count] for table in tables)]
        known, memories = self._prefix
        if len(memories) != len(sites) or not all(map(torch.equal, known, inputs)):
            self._prefix = [], []
            steps = self.steps(self.uncached, [site.at(0, slice(count)) for site in sites])
            layout, memories = packing.prefix(), []
            for index in range(len(sites)):
                entry = steps.enter(index, state, layout)
                memories.append(steps.remember(index, entry, layout))
                state = steps.finish(index, entry, layout)
            self._prefix = inputs, memories
        return [site._replace(prefix=memory) for site, memory in zip(sites, memories)]


class NativePasses:
    def __init__(
        self, runner: NativeRunner, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> None:
        self.group, self._runner = group, runner
        self._packing = packing = Packing(group)
        self.first_row = packing.first_body
        count = self._last_block(layers) + 1
        parts = runner.live, runner.anatomy, runner.modules[:count], runner.blocks[:count]
        embedded, sites = read_sites(*parts, group.ids, group.keep, group.lengths)
        if group.shared:
            sites = runner.after_prefix(packing, embedded, sites)
        tokens = group.upload(packing.owners), packing.positions
        self._sites = [site.at(*tokens) for site in sites]
        state = embedded[tokens].float()
        del embedded, sites
        self._token_keys = self._hash_tokens(state) if 0 in thresholds else None

        self._entries: dict[int, Entry] = {}
        self._bases: dict[int, Tensor] = {}
        self.contextual: dict[int, Tensor] = {}
        steps, layout = runner.steps(runner.uncached, self._sites), packing.whole()
        for index in range(count):
            entry = steps.enter(index, state, layout)
            if index in thresholds:
                self._entries[index] = entry.clone()
            state = steps.finish(index, entry, layout)
            for layer, states in self._outputs(steps, index, layers, state):
                self.contextual[layer] = states.clone()
        self._lent = steps.lent

    def arrange(self, threshold: int, segments: Segments) -> tuple[Ints, Ints]:
        order = np.arange(len(segments.first))
        if threshold > 0 or self._token_keys is None:
            return order, order
        # With no unmasked block, a pass depends only on its own tokens and their positions.
        first = self.first_row[segments.sentence] + segments.first
        special = self._packing.first_special[segments.sentence]
        specials = self._packing.specials[segments.sentence]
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
        steps = runner.steps(runner.products[rough], self._sites)
        sizes = segments.count + self._packing.specials[segments.sentence]
        last = self._last_block(layers)
        folded = None if rough else self._fold_for(threshold, sizes)
        for part in filled_slices(sizes, runner.budget.chunk_rows(runner.floats_per_row)):
            chunk = Chunk(self._packing, segments.take(part))
            for lender, vectors in self._lent.items():
                if lender <= threshold:  # no mask has touched its keys and values
                    steps.lent[lender] = tuple(each[chunk.origins] for each in vectors)
            state = self._first_block(steps, threshold, chunk, folded, threshold < last)
            layouts = {}
            for index in range(threshold, last + 1):
                if index > threshold:
                    if (more := index < last) not in layouts:
                        layouts[more] = chunk.layout(from_group=False, with_specials=more)
                    layout = layouts[more]
                    state = steps.finish(index, steps.enter(index, state, layout), layout)
                for layer, states in self._outputs(steps, index, layers, state[: chunk.body_rows]):
                    yield Readout(part, layer, states, chunk.target_body)

    def _first_block(
        self, steps: Steps, index: int, chunk: Chunk, folded: fold.Fold | None, more: bool
    ) -> Tensor:
        """Its entry is the contextual pass's own."""
        mixer, entry = self._runner.blocks[index].mixer.branch, self._entries[index]
        heads = 0 if folded is None else mixer.heads
        layout = chunk.layout(from_group=True, with_specials=more, heads=heads)
        if folded is not None:
            runs, queries = chunk.runs(), chunk.queries(more)
            tokens = runs[:, 3].sum() + len(runs) * self.group.specials.max()
            if fold.rows_saved(mixer, queries, chunk.sizes).sum() > tokens / fold.EFFICIENCY:
                pairs = int(queries @ chunk.sizes)
                return folded.finish(steps, index, entry, self._bases[index], layout, runs, pairs)
        return steps.finish(index, entry, layout)

    def _fold_for(self, index: int, sizes: Ints) -> fold.Fold | None:
        """The folded block, if these segments repay what is still to be built of it."""
        runner, block = self._runner, self._runner.blocks[index]
        if index not in self._bases:
            if self.group.device.type != "cpu" or self.group.shared:
                return None
            if not fold.can_fold(block, runner.budget.folded_weights):
                return None
            cost = 3 * len(self._packing.owners)
            cost += 0 if index in runner.folds else fold.setup_rows(block.mixer.branch)
            if fold.rows_saved(block.mixer.branch, sizes, sizes).clip(0).sum() < cost:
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
            state = steps.work.head(self._runner.head, state)
            yield -1, state

    def _hash_tokens(self, embedded: Tensor) -> np.ndarray:
        """Running sums of a 64-bit hash of each token's embedding and position."""
        factors = scrambled(np.arange(embedded.shape[1])).view(np.int64) | 1
        hashed = (embedded.view(torch.int32) * self.group.upload(factors)).sum(1).cpu().numpy()
        keys = scrambled(scrambled(hashed) + self._packing.host_positions.astype(np.uint64))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(keys)])
