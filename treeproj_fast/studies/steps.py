"""Two ways to make a run's updates: a batch at a time, or replayed as CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from treeproj_fast.kernels import matmul
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.projector import Projector
from treeproj_fast.resuming import seed_from, seeded
from treeproj_fast.studies.optimising import PADDING, Optimiser, learning_rate
from treeproj_fast.studies.presets import Recipe
from treeproj_fast.studies.transformer import Learner, Pair, cross_entropy, padded_pairs
from treeproj_fast.studies.unpadded import LEAST_WEIGHTS, Unpadded

Shape = tuple[int, int]
"""The padded widths of a batch's sources and targets."""

# cuDNN's attention compiles a plan for each shape, which takes longer than it saves.
_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Steps:
    """Pads each batch as it comes."""

    def __init__(
        self, model: Learner, optimiser: Optimiser, recipe: Recipe, pairs: Sequence[Pair]
    ) -> None:
        self.model, self.optimiser, self.recipe, self.pairs = model, optimiser, recipe, pairs
        self.device, self._projector = model.device, Projector(model.encoder, tokenizer=None)
        rough = recipe.precision == "bf16" and matmul.bf16_pays(self.device)
        # Cached casts of the weights would go stale inside a graph.
        self.autocast = torch.autocast(
            self.device.type, torch.bfloat16, rough, cache_enabled=self.device.type == "cpu"
        )

    def run(self, batches: Sequence[list[int]], first: int) -> Tensor:
        """Make the updates numbered from ``first``, and return their mean loss on the task."""
        losses = []
        for step, batch in enumerate(batches, first):
            with seeded(seed_from(self.recipe.seed, step), self.device), self.autocast:
                loss = self._loss(*padded_pairs([self.pairs[at] for at in batch], self.device))
            losses.append(loss.detach())
            if self.recipe.tree_loss:
                loss = loss + self.recipe.tree_loss * self._tree_loss(batch)
            self.optimiser.update(loss, step)
        return torch.stack(losses).mean()

    def _loss(self, *sides: Tensor) -> Tensor:
        real = (side != PADDING for side in sides)
        pays = self.device.type == "cpu" and self.recipe.width * self.recipe.hidden >= LEAST_WEIGHTS
        with Unpadded(*real) if pays else nullcontext():
            return cross_entropy(*self.model.predict(*sides))

    def _tree_loss(self, batch: list[int]) -> Tensor:
        sources = (tuple(self.pairs[index][0]) for index in batch)
        # A word is one token, between the start and the end.
        sentences = [Tokenized(("",) * (len(s) - 2), s, tuple(range(1, len(s)))) for s in sources]
        return self._projector.loss(sentences)


class ReplayedSteps(Steps):
    """Never waits for the GPU: the data lies there, and an update is one graph launch.

    A graph has fixed shapes and addresses. So batches are padded to a few shapes, and what changes
    between steps is copied into ``_rows`` and ``_rate``.
    """

    def __init__(
        self, model: Learner, optimiser: Optimiser, recipe: Recipe, pairs: Sequence[Pair]
    ) -> None:
        super().__init__(model, optimiser, recipe, pairs)
        # The last row fills an epoch's short batch. It has no word, and so no loss.
        filler: Pair = [model.encoder.encoder_sos, model.encoder.encoder_eos], []
        self._sides = [
            F.pad(side, (0, padded_width(side.shape[1]) - side.shape[1]), value=PADDING)
            for side in padded_pairs([*pairs, filler], self.device)
        ]
        self._widths = torch.tensor([[*map(len, pair)] for pair in [*pairs, filler]])
        self._rows = torch.zeros(recipe.batch, dtype=torch.long, device=self.device)
        self._rate, self._total = (torch.zeros((), device=self.device) for _ in range(2))
        self._graphs = Graphs(self.device)
        self._replays: dict[Shape, Callable[[], None]] = {}

    def run(self, batches: Sequence[list[int]], first: int) -> Tensor:
        filler, size = len(self.pairs), self.recipe.batch
        rows = torch.tensor([batch + [filler] * (size - len(batch)) for batch in batches])
        widths = self._widths[rows].amax(1).tolist()
        steps = range(first, first + len(batches))
        rates = torch.tensor([learning_rate(self.recipe, s) for s in steps], device=self.device)
        self._total.zero_()
        for step, batch, rate, (source, target) in zip(steps, rows.to(self.device), rates, widths):
            self._rows.copy_(batch)
            self._rate.copy_(rate)
            reads_targets = self.recipe.objective == "seq2seq"
            shape = padded_width(source), reads_targets * padded_width(target)
            with seeded(seed_from(self.recipe.seed, step), self.device):
                if shape in self._replays:
                    self._replays[shape]()
                else:
                    update = functools.partial(self._update, shape)
                    self._replays[shape] = self._graphs.run_and_record(update)
        return self._total / len(batches)

    def _update(self, shape: Shape) -> None:
        ids, targets = (side[:, :width][self._rows] for side, width in zip(self._sides, shape))
        with self.autocast, sdpa_kernel(_ATTENTION):
            loss = self.model.padded_loss(ids, targets)
        self.optimiser.descend(loss, self._rate)
        self._total += loss.detach()


def padded_width(width: int) -> int:
    """Multiples of 8 up to 64, and then four widths to each doubling."""
    unit = max(8, 1 << (width - 1).bit_length() >> 3)
    return -(-width // unit) * unit


class Graphs:
    """CUDA graphs that share their memory, so what one allocates lasts only while it runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run_and_record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Do ``work`` once, and return what does it again."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            # Recording runs nothing. The real run before it sets up Adam's moments and cuBLAS.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()
            torch.cuda.current_stream().wait_stream(self._stream)
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="relaxed"):
                work()
        return graph.replay
