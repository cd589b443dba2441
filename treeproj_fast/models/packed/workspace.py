"""Packed rows, their working memory, and the operations that treat each row alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.blocks import IDENTITY, Linear, Map, Norm, Own
from treeproj_fast.models.live import LiveModel, first_tensor

_NO_NORM = Norm(None, None, 0, centred=False)


class Layout(NamedTuple):
    """The segments of a chunk, as ``csrc/spans/segments.h`` reads them."""

    table: Tensor
    positions: Tensor
    """Of the rows that the table reads."""
    longest: int
    rows: int
    """The rows to compute: all, or in the last block only the bodies."""
    all_rows: int
    origins: Tensor | None = None
    """The group's row that each row to compute started from, unless they are the group's rows."""
    from_group: bool = False
    """Whether the table reads the group's rows, as the first masked block does."""

    @property
    def with_specials(self) -> bool:
        return self.rows == self.all_rows

    @property
    def read_rows(self) -> Tensor | None:
        """The row that the table reads for each row to compute, if it is another."""
        return self.origins if self.from_group else None


class Buffers:
    """Working memory reused from chunk to chunk: fresh pages cost more than filling them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        held = self._held.get((name, dtype))
        if held is None or held.shape[0] < rows * width:
            size = (rows + rows // 8 + 64) * width  # later chunks vary, and products round up
            held = self._held[name, dtype] = torch.empty(size, dtype=dtype, device=self._device)
        return held.as_strided((rows, width), (width, 1))


class Workspace:
    def __init__(self, live: LiveModel, products: Products, buffers: Buffers) -> None:
        self._live, self.products, self.take = live, products, buffers.take

    def project(
        self, maps: Sequence[Map], x: Tensor, name: str, first_rows: int | None = None
    ) -> list[Tensor]:
        """Each map of ``x``; the first of ``first_rows`` alone. With their biases."""
        return self._apply(maps, x, name, first_rows, biased=True)

    def project_unbiased(
        self, maps: Sequence[Map], x: Tensor, name: str
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The same, and the biases that the next kernel is to add."""
        biases = [part.bias if isinstance(part, Linear) else None for part in maps]
        return self._apply(maps, x, name, None, biased=False), biases

    def own(self, part: Own, x: Tensor) -> Any:
        """What the model's own code gives for the rows, as one sentence."""
        with self._live.part(part.module).running(self.products):
            return part.function(x[None])

    def own_rows(self, part: Own, x: Tensor) -> Tensor:
        return first_tensor(self.own(part, x)).reshape(len(x), -1).float().contiguous()

    def norm(self, norm: Norm | None, state: Tensor) -> Tensor:
        if norm is None:
            return state
        normed = self.take("normed", *state.shape)
        add_norm(norm, state, normed=normed)
        return normed

    def head(self, parts: Sequence[Norm | Own], state: Tensor) -> Tensor:
        """What follows the last block."""
        for part in parts:
            state = self.own_rows(part, state) if isinstance(part, Own) else self.norm(part, state)
        return state

    def _apply(
        self, maps: Sequence[Map], x: Tensor, name: str, first_rows: int | None, biased: bool
    ) -> list[Tensor]:
        factor, found = None, []
        for index, part in enumerate(maps):
            rows = x.shape[0] if index or first_rows is None else first_rows
            if isinstance(part, Own):
                found.append(self.own_rows(part, x[:rows]))
                continue
            factor = self.products.factor(x, part.weight) if factor is None else factor
            out = self.take(f"{name} {index}", rows, part.width)
            read = factor if rows == x.shape[0] else factor[:rows]
            found.append(self.products(read, part.weight, part.bias if biased else None, out))
        return found


def add_norm(norm: Norm | None, update: Tensor, weight: float = 1, **arguments: Any) -> None:
    kernels.run(
        "add_norm", update=update, weight=weight, **(norm or _NO_NORM)._asdict(), **arguments
    )


def shape_heads(
    vectors: Tensor, norm: Norm | None = None, function: int = IDENTITY, **arguments: Tensor | None
) -> None:
    """``csrc/spans/heads.h``, on ``[row, head, channel]`` vectors."""
    if norm is not None:
        gain = vectors.new_ones(vectors.shape[2]) if norm.gain is None else norm.gain
        arguments["gain"] = gain.expand(vectors.shape[1:])
    epsilon = 0 if norm is None else norm.epsilon
    kernels.run("heads", vectors=vectors, epsilon=epsilon, function=function, **arguments)
