"""The second seam: what a parser or a tagger asks of a batch of candidate analyses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.grammar.weights.member import Potentials
from treeproj_fast.grammar.words.vocabulary import Tokens

NODES_PER_WORD = 6
_GRADIENT_FLOATS = 1 << 28


class Best(NamedTuple):
    """A sentence's parse and its log product of posteriors. With no parse, it has no nodes."""

    nodes: Sequence[Sequence[int]] = ()  # (symbol, start, end, is_tag) in pre-order
    score: float = -torch.inf


class Inference[Found](ABC):
    """``count`` sets of analyses: one for each sentence, or two, of which the first is gold.

    A member must weigh each of the ``tokens`` at ``places[i]`` under ``tags[i]``.
    """

    tokens: Tokens
    places: Tensor
    tags: Tensor
    lengths: list[int]
    count: int
    biases: Tensor | None = None  # the log potentials of spans, in the order that its kernels read

    @abstractmethod
    def inside(self, potentials: Potentials) -> Tensor:
        """Each set's log Z, less what the potentials leave out."""

    @abstractmethod
    def gradient(self, potentials: Potentials, weights: Tensor) -> tuple[Tensor, Tensor]:
        """``inside``, and the gradient of ``weights @ inside`` by the table."""

    @abstractmethod
    def decode(self, members: Iterable[Potentials]) -> Found:
        """Each sentence's analysis with the greatest product of posteriors, over all members."""

    def weighted(self, potentials: Potentials) -> Potentials:
        """A member's potentials with those of the sentences' spans, if they have any."""
        if self.biases is None:
            return potentials
        return potentials._replace(table=torch.cat([potentials.table, self.biases]))

    def log_inside(self, potentials: Potentials) -> Tensor:
        """[sentences] log Z, differentiable."""
        inside = _Inside.apply(potentials.table, self, potentials)
        return inside + potentials.left_out(self.lengths)

    def loss(self, potentials: Potentials) -> Tensor:
        """The summed log Z of the second sets, if any, less that of the gold ones."""
        weights, gold = potentials.table.new_ones(self.count), len(self.lengths)
        weights[:gold] = -1
        if torch.is_grad_enabled() and potentials.table.requires_grad:
            loss = _WeightedInside.apply(potentials.table, self, potentials, weights)
        else:
            loss = weights @ self.inside(potentials)
        return loss if self.count > gold else loss - potentials.left_out(self.lengths).sum()


class Graphs[Found](Inference[Found]):
    """Forests or lattices, whose passes are one kernel. ``tables`` are its fields for them."""

    tables: dict[str, Tensor]
    edges: int
    device: torch.device

    @abstractmethod
    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, Any]]:
        """The floats that the largest graph needs, and the kernel's other fields."""

    def inside(self, potentials: Potentials, **outputs: Tensor) -> Tensor:
        table, (floats, fields) = potentials.table.detach(), self.workspace(potentials)
        log_inside = table.new_empty(self.count)
        shards = len(outputs["table_gradient"]) if "weights" in outputs else self._shards()
        workspace = table.new_empty(shards, floats + -floats % kernels.PADDING)
        outputs |= {"table": table, "workspace": workspace, "log_inside": log_inside}
        kernels.run(potentials.kernel, **self.tables, **potentials.arguments, **fields, **outputs)
        return log_inside

    def gradient(self, potentials: Potentials, weights: Tensor) -> tuple[Tensor, Tensor]:
        # A copy for each shard, summed afterwards, keeps the order of every sum fixed.
        copies = min(self._shards(), max(_GRADIENT_FLOATS // len(potentials.table), 1))
        gradient = weights.new_zeros(copies, len(potentials.table))
        log_inside = self.inside(potentials, weights=weights, table_gradient=gradient)
        return log_inside, gradient[0] if copies == 1 else gradient.sum(0)

    def posteriors(self, members: Iterable[Potentials]) -> tuple[Tensor, list[Tensor]]:
        """The edges' log posteriors, summed over the members, and each member's ``inside``."""
        scores = torch.zeros(self.edges, device=self.device)
        return scores, [self.inside(potentials, edge_scores=scores) for potentials in members]

    def _shards(self) -> int:
        on_gpu = self.device.type == "cuda"
        return self.count if on_gpu else min(self.count, torch.get_num_threads())


def run_decoder(
    kernel: str, lengths: Sequence[int], insides: list[Tensor], /, **arguments: Tensor
) -> list[Best]:
    """A sentence to which a member gives no weight has no posteriors, and so no parse."""
    scores, finite = torch.empty_like(insides[0]), torch.stack(insides).isfinite().all(0).tolist()
    counts = torch.empty_like(scores, dtype=torch.int32)
    nodes = counts.new_empty(sum(lengths) * NODES_PER_WORD, 4)
    kernels.run(kernel, **arguments, nodes=nodes, counts=counts, scores=scores)
    each = nodes.cpu().split([length * NODES_PER_WORD for length in lengths])
    return [
        Best(own[:count].tolist(), score) if is_finite else Best()
        for own, count, score, is_finite in zip(each, counts.tolist(), scores.tolist(), finite)
    ]


class _Inside(torch.autograd.Function):
    """The backward pass runs the inside pass again: keeping it would hold megabytes a sentence."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, inference: Inference, potentials: Potentials) -> Tensor:
        ctx.inference, ctx.kernel, ctx.arguments = (
            inference,
            potentials.kernel,
            potentials.arguments,
        )
        ctx.save_for_backward(table)
        return inference.inside(potentials)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        potentials = Potentials(ctx.kernel, ctx.saved_tensors[0], ctx.arguments)
        return ctx.inference.gradient(potentials, weights.contiguous())[1], None, None


class _WeightedInside(torch.autograd.Function):
    """The outside pass follows each sentence's inside pass at once, while that is in cache."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, inference: Inference, potentials: Potentials, weights: Tensor
    ) -> Tensor:
        log_inside, gradient = inference.gradient(potentials, weights)
        ctx.save_for_backward(gradient)
        return weights @ log_inside

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        unchanged = outer.is_cpu and float(outer) == 1.0  # saves a pass over a large table
        return gradient if unchanged else gradient * outer, None, None, None
