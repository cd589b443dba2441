"""A padded batch's matrix products on a CPU: over its real rows alone, and by the fast route."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treeproj_fast.kernels import matmul
from treeproj_fast.models.linear_gradients import DifferentiableProducts

# With smaller weights, or less padding, moving the rows costs more than it saves.
LEAST_WEIGHTS, _MOST_REAL = 1 << 16, 0.9


class Unpadded(TorchFunctionMode):
    """Each of ``masks`` is ``[batch, width]``, and False at padding. There a linear layer gives 0,
    so the model must let no padded place affect a real one."""

    def __init__(self, *masks: Tensor) -> None:
        super().__init__()
        real: dict[torch.Size, Tensor] = {}
        for mask in masks:  # sides of one shape cannot be told apart
            real[mask.shape] = mask | real.get(mask.shape, mask)
        self._rows = {
            shape: mask.flatten().nonzero()[:, 0]
            for shape, mask in real.items()
            if mask.float().mean() < _MOST_REAL
        }
        cpu = torch.device("cpu")
        is_faster = matmul.route(cpu) == "onednn" and not torch.is_autocast_enabled("cpu")
        self._linear: Callable[..., Tensor] = DifferentiableProducts(cpu) if is_faster else F.linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.linear or kwargs or args[1].numel() < LEAST_WEIGHTS:
            return func(*args, **kwargs or {})
        x, *weights = args
        rows, real = x.flatten(0, -2), self._rows.get(x.shape[:-1])
        if real is None:
            return self._linear(rows, *weights).unflatten(0, x.shape[:-1])
        found = self._linear(rows.index_select(0, real), *weights)
        whole = found.new_zeros(len(rows), found.shape[1]).index_copy_(0, real, found)
        return whole.unflatten(0, x.shape[:-1])
