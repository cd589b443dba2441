"""Matrix products under autograd, by the fast route in both directions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treeproj_fast.kernels.matmul import Products, route

# oneDNN compiles and keeps a kernel for each shape, so sums over rows are padded to few lengths.
_ROW_STEP = 64


class DifferentiableProducts(Products):
    """A half-precision weight is saved for the backward pass as it is stored, not widened."""

    def __init__(self, device: torch.device, *, bf16: bool = False) -> None:
        super().__init__(device, bf16=bf16)
        self._plain = Products(device, bf16=bf16)

    def __call__(
        self, x: Any, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return _Linear.apply(self._plain, x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, products: Products, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _, for_x, for_weight, _ = ctx.needs_input_grad
        ctx.products = products
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        # Not a view of padded rows, which autograd would let no module change in place.
        return products(x, weight, bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, for_x, for_weight, for_bias = ctx.needs_input_grad
        x, weight = ctx.saved_tensors
        with torch.autocast(gradient.device.type, enabled=False):
            return (
                None,
                ctx.products(gradient, weight.t()) if for_x else None,
                ctx.products(_by_column(gradient), _by_column(x)) if for_weight else None,
                gradient.sum(0) if for_bias else None,
            )


def _by_column(rows: Tensor) -> Tensor:
    if rows.is_cpu and route(rows.device) == "blas":
        return rows.t()
    return F.pad(rows, (0, 0, 0, -len(rows) % _ROW_STEP)).t()
