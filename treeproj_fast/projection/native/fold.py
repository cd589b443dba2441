"""The first masked block with its output projection and first feed-forward matrix folded.

With y the state after attention, the hidden layer is f(W (gain * (y - mean y)) / sigma + b'). Up to
1 / sigma that is linear in y, and y is linear in the heads' value vectors, which no mask has
touched yet. So both matrices apply once a token, and a row is a weighted sum over its own span.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import Ints
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.blocks import Attention, Block, FeedForward, Linear, Norm
from treeproj_fast.models.packed.attention import attend
from treeproj_fast.models.packed.steps import Entry, Steps, activate
from treeproj_fast.models.packed.workspace import Layout

TILE = 32
# The kernel's rate over that of the library's matrix product.
EFFICIENCY = 0.75


def can_fold(block: Block, room: int) -> bool:
    first, second = block.mixer, block.local[0]
    mixer, local = first.branch, second.branch
    if not isinstance(mixer, Attention) or not isinstance(local, FeedForward):
        return False
    maps = [mixer.output, *local.projections]
    is_linear = not (mixer.gate or first.after or first.streams or first.weight != 1)
    is_simple = len(block.local) == 1 and not block.parallel and block.output_scale is None
    return (
        is_linear
        and (first.merged or second.before) is not None
        and is_simple
        and all(isinstance(part, Linear) and part.width % TILE == 0 for part in maps)
        and 8 * sum(part.width for part in maps) * mixer.heads * mixer.head_size <= room
    )


def rows_saved(mixer: Attention, queries: Ints, keys: Ints) -> np.ndarray:
    """What folding saves on each segment, in rows of the two products."""
    return queries * (1 - keys / (mixer.head_size * EFFICIENCY))


def setup_rows(mixer: Attention) -> int:
    """What building a ``Fold`` costs, in the same unit."""
    return 2 * mixer.heads * mixer.head_size


class Fold:
    def __init__(self, block: Block, products: Products) -> None:
        self._block, self._products = block, products
        self._mixer: Attention = block.mixer.branch
        self._local = cast(FeedForward, block.local[0].branch)
        self._output = cast(Linear, self._mixer.output)
        self._ups = cast(tuple[Linear, ...], self._local.projections)
        self._norm = cast(Norm, block.mixer.merged or block.local[0].before)
        columns = self._with_hidden(self._output.weight.float().t())
        tiled = columns.view(self._mixer.heads, self._mixer.head_size, -1, TILE)
        self._matrix = tiled.permute(2, 0, 1, 3).contiguous()
        shift = self._norm.shift
        self._biases = [
            up.bias if shift is None else products(shift[None], *up)[0] for up in self._ups
        ]

    def base(self, entry: Entry) -> Tensor:
        """Each token's part of the two products that does not come through attention."""
        bias = self._output.bias
        return self._with_hidden(entry.residual if bias is None else entry.residual + bias)

    def finish(
        self,
        steps: Steps,
        index: int,
        entry: Entry,
        base: Tensor,
        layout: Layout,
        runs: Ints,
        pairs: int,
    ) -> Tensor:
        """The block's output. ``runs`` is as in ``fold.h``, and ``pairs`` counts (query, key)."""
        work, first, (second,) = steps.work, self._block.mixer, self._block.local
        weights = work.take("weights", 1, pairs * self._mixer.heads)[0]
        attend(self._mixer, steps.sites[index], entry.prepared, layout, weights=weights)
        out = work.take("up 0", layout.rows, base.shape[1])
        kernels.run(
            "fold",
            value=entry.prepared.value,
            matrix=self._matrix,
            base=base,
            weights=weights,
            segments=layout.table,
            runs=torch.from_numpy(runs),
            longest=int(runs[:, 3].max()) + int(layout.table[:, 1].max()),
            with_specials=layout.with_specials,
            out=out,
        )
        summed, *parts = out.split([part.width for part in (self._output, *self._ups)], 1)
        scale = work.take("scale", 1, layout.rows)[0]
        state, _ = steps.join(first, summed, None, None, following=second, inverse_scale=scale)
        hidden = activate(self._local, parts, self._biases, scale)
        (update,), (bias,) = work.project_unbiased([self._local.output], hidden, "update")
        return steps.join(second, update, bias, state)[0]

    def _with_hidden(self, rows: Tensor) -> Tensor:
        inner = rows - rows.mean(1, keepdim=True) if self._norm.centred else rows
        inner = (inner if self._norm.gain is None else inner * self._norm.gain).contiguous()
        return torch.cat([rows, *(self._products(inner, up.weight) for up in self._ups)], 1)
