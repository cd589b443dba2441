"""Runs a model's own code in float32, on the fast matrix route, without touching its weights."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.stored import is_plain, restored

HALF = (torch.float16, torch.bfloat16)

# These compute nothing, so one expert's weights can be picked before any is widened.
_SELECTING = {
    *("__getitem__", "chunk", "contiguous", "detach", "expand", "permute", "reshape", "split"),
    *("t", "transpose", "unbind", "unsqueeze", "view"),
    *("__len__", "data_ptr", "dim", "is_floating_point", "numel", "size", "stride"),
}
_ASSIGNING = {"__set__", "__setitem__", "__iadd__", "__imul__"}


class Float32Mode(TorchFunctionMode):
    """With ``upcast``, each half-precision operand and dtype is widened as it is used."""

    def __init__(self, upcast: bool, products: Products | None) -> None:
        super().__init__()
        self._upcast, self._products = upcast, products

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func is torch.nn.functional.linear and not kwargs:
            return self._linear(*args)
        if name == "_grouped_mm" and args[0].dim() == 2 and args[1].dim() == 3:
            found = self._grouped(*args, **kwargs)
            if found is not None:
                return found
        if not self._upcast or name in _SELECTING:
            return func(*args, **kwargs)
        if name == "__get__":  # shape, dtype and the like
            found = func(*args, **kwargs)
            return _widened(found) if isinstance(found, torch.dtype) else found
        if func is torch.nn.functional.embedding:  # widen the rows, not the table
            return _widened(func(*args, **kwargs))
        # A widened copy would lose what is written to it.
        kept = int(name in _ASSIGNING or (name.endswith("_") and not name.endswith("__")))
        return func(*args[:kept], *tree_map(_widened, args[kept:]), **tree_map(_widened, kwargs))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, products = restored(weight), self._products
        x = _widened(x) if self._upcast else x
        suits = x.dtype == torch.float32 and weight.dim() == 2 and is_plain(weight)
        if products is None or not suits or x.device != products.device or not x.numel():
            return torch.nn.functional.linear(x, _widened(weight), _widened(bias))
        rows = products(x.reshape(-1, x.shape[-1]), weight, bias)
        return rows.view(*x.shape[:-1], rows.shape[-1])

    def _grouped(
        self, x: Tensor, weights: Tensor, offs: Tensor | None = None, **others: Any
    ) -> Tensor | None:
        """A mixture's products, one expert at a time."""
        if offs is None or any(value is not None for value in others.values()):
            return None
        bounds = [0, *offs.tolist()]
        parts = [
            self._linear(x[start:end], weights[expert].t())
            for expert, (start, end) in enumerate(itertools.pairwise(bounds))
            if end > start
        ]
        return torch.cat([*parts, _widened(x).new_zeros(len(x) - bounds[-1], weights.shape[2])])


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
