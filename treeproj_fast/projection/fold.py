"""The first masked block with its output projection and first feed-forward matrix folded.

With y the state after attention, the hidden layer is f(W (gain * (y - mean y)) / sigma + b'). Up to
1 / sigma that is linear in y, and y is linear in the heads' value vectors, which no mask has
touched yet. So both matrices apply once a token, and a row is a weighted sum over its own span.
"""

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import Ints
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.blocks import Block
from treeproj_fast.projection.steps import Entry, Layout, Steps, activate, heads_of

TILE = 32
# The kernel's rate over that of the library's matrix product.
EFFICIENCY = 0.75


def can_fold(block: Block, room: int) -> bool:
    widths = [len(linear.weight) for linear in (block.output, *block.ups)]
    size = 4 * sum(widths) * block.heads * block.head_size
    return block.wiring != "parallel" and not any(w % TILE for w in widths) and 2 * size <= room


def rows_saved(block: Block, queries: Ints, keys: Ints) -> np.ndarray:
    """What folding saves on each segment, in rows of the two products."""
    return queries * (1 - keys / (block.head_size * EFFICIENCY))


def setup_rows(block: Block) -> int:
    """What building a ``Fold`` costs, in the same unit."""
    return 2 * block.heads * block.head_size


class Fold:
    def __init__(self, block: Block, products: Products) -> None:
        self._block, self._products = block, products
        columns = self._with_hidden(block.output.weight.float().t())
        tiled = columns.view(block.heads, block.head_size, -1, TILE)
        self._matrix = tiled.permute(2, 0, 1, 3).contiguous()
        shift = block.inner_norm.shift
        self._biases = [
            up.bias if shift is None else products(shift[None], *up)[0] for up in block.ups
        ]

    def base(self, entry: Entry) -> Tensor:
        """Each token's part of the two products that does not come through attention."""
        bias = self._block.output.bias
        return self._with_hidden(entry.residual if bias is None else entry.residual + bias)

    def finish(
        self, steps: Steps, entry: Entry, base: Tensor, layout: Layout, runs: Ints, pairs: int
    ) -> Tensor:
        """The block's output. ``runs`` is as in ``fold.h``, and ``pairs`` counts (query, key)."""
        block = self._block
        weights = steps.buffers.take("weights", 1, pairs * block.heads)[0]
        steps.attend(block, entry, layout, weights=weights)
        out = steps.buffers.take("hidden 0", layout.rows, base.shape[1])
        kernels.run(
            "fold",
            value=heads_of(block, entry.projected)[2],
            matrix=self._matrix,
            base=base,
            weights=weights,
            segments=layout.table,
            runs=torch.from_numpy(runs),
            longest=int(runs[:, 3].max()) + int(layout.table[:, 1].max()),
            with_specials=layout.with_specials,
            out=out,
        )
        summed, *parts = out.split([len(linear.weight) for linear in (block.output, *block.ups)], 1)
        scale = steps.buffers.take("scale", 1, layout.rows)[0]
        state, _ = steps.after_attention(block, summed, inverse_scale=scale)
        return steps.leave(block, activate(block, parts, self._biases, scale), state)

    def _with_hidden(self, rows: Tensor) -> Tensor:
        norm = self._block.inner_norm
        inner = rows - rows.mean(1, keepdim=True) if norm.centred else rows
        inner = (inner if norm.gain is None else inner * norm.gain).contiguous()
        return torch.cat([rows, *(self._products(inner, up.weight) for up in self._block.ups)], 1)
