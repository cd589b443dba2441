"""Reads a model's linear layers, norms and activations as parts of a block, copying no weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treeproj_fast.models.blocks import (
    ACTIVATIONS,
    Convolution,
    FeedForward,
    Linear,
    Map,
    Norm,
    Own,
    Slot,
)
from treeproj_fast.models.stored import is_plain

_LIBRARIES = ("torch.nn.", "transformers.")
# Their layers stand in for linear ones, and so act on each token alone.
_LINEAR_LIBRARIES = ("peft.", "bitsandbytes.", "torchao.")
_PLAIN_LINEARS = ("Linear", "NonDynamicallyQuantizableLinear", "Conv1D")
# These RMS norms store their gain less 1.
_ZERO_CENTRED = ("GemmaRMS", "Gemma2", "Gemma3RMS", "Qwen3Next", "Qwen3_5", "Qwen4")


class NotNativeError(Exception):
    """Why the native kernels cannot stand in for a model's own code."""


def is_stock(module: nn.Module, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    origins = type(module).__module__, type(module).forward.__module__
    return all(origin.startswith(libraries) for origin in origins)


def require_stock(module: nn.Module) -> None:
    if (
        not is_stock(module, _LIBRARIES + _LINEAR_LIBRARIES)
        or "parametrizations" in module._modules
    ):
        kind = type(module)
        raise NotNativeError(f"a block holds a custom module, {kind.__module__}.{kind.__name__}")


def vector(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else weights(tensor).float()


def weights(tensor: Tensor) -> Tensor:
    if not is_plain(tensor):
        raise NotNativeError("its weights are offloaded, or of a kind that the kernels cannot read")
    return tensor.detach()


def linear(module: Any) -> Map:
    require_stock(module)
    if type(module).__name__ in _PLAIN_LINEARS and is_stock(module) and is_plain(module.weight):
        weight = module.weight.detach()
        return Linear(weight if isinstance(module, nn.Linear) else weight.t(), vector(module.bias))
    if not hasattr(module, "out_features"):
        raise NotNativeError(f"{type(module).__name__} is not a linear layer")
    return Own(module, module, module.out_features)


def norm(module: Any) -> Norm | None:
    """None for no module, or one that does nothing."""
    if module is None or type(module) in (nn.Identity, nn.Dropout):
        return None
    require_stock(module)
    if isinstance(module, nn.LayerNorm):
        return Norm(vector(module.weight), vector(module.bias), module.eps, centred=True)
    name = type(module).__name__
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if epsilon is None or not name.endswith(("RMSNorm", "RMSNormGated", "T5LayerNorm")):
        raise NotNativeError(f"{name} is not a norm that the kernels know")
    gain = vector(module.weight if getattr(module, "with_scale", True) else None)
    if gain is not None and name.startswith(_ZERO_CENTRED) and not name.endswith("Gated"):
        gain = gain + 1
    return Norm(gain, None, epsilon, centred=False)


def activation(function: Callable[[Tensor], Tensor] | str) -> int:
    if isinstance(function, nn.Module) and function._parameters:
        raise NotNativeError("the activation function has weights")
    index = _identify(function)
    if index is None:
        raise NotNativeError(f"{function} is not an activation that the kernels know")
    return index


@functools.lru_cache(maxsize=256)
def _identify(function: Callable[[Tensor], Tensor] | str) -> int | None:
    """Activations go by many names, so they are told by their values."""
    if isinstance(function, str):
        from transformers.activations import ACT2FN  # loaded by now: only its models use names

        return _identify(ACT2FN[function])
    x = torch.tensor([-30.0, -3.0, -2.0, -0.5, 0.5, 2.5, 30.0], device="cpu")
    found = function(x.clone())
    matches = (torch.allclose(found, known(x), atol=2e-6, rtol=1e-6) for known in ACTIVATIONS)
    return next((index for index, match in enumerate(matches) if match), None)


def feed_forward(*layers: Any, function: Any, **options: bool) -> FeedForward:
    """``layers`` are those into the hidden layer, then the one out of it."""
    *projections, output = map(linear, layers)
    return FeedForward(tuple(projections), activation(function), output, **options)


def convolution(module: Any, function: int) -> Convolution:
    if type(module) is not nn.Conv1d:
        raise NotNativeError(f"{type(module).__name__} is not a plain convolution")
    taps = weights(module.weight)[:, 0].t().float().contiguous()
    return Convolution(taps, vector(module.bias), function)


def separate(query: Any, key: Any, value: Any, head_size: int) -> dict[str, Any]:
    """The layout of an ``Attention`` with a projection each for queries, keys and values."""
    projections = linear(query), linear(key), linear(value)
    return {
        "projections": projections,
        "slots": tuple(Slot(index, 0, head_size) for index in range(3)),
        "heads": projections[0].width // head_size,
        "key_heads": projections[1].width // head_size,
        "head_size": head_size,
    }


def fused(projection: Map, head_size: int, *, sharing: int = 1) -> dict[str, Any]:
    """One projection gives all the queries, ``sharing`` for each key, then keys, then values."""
    key_heads = projection.width // ((sharing + 2) * head_size)
    offsets = 0, sharing * key_heads, (sharing + 1) * key_heads
    return {
        "projections": (projection,),
        "slots": tuple(Slot(0, offset * head_size, head_size) for offset in offsets),
        "heads": sharing * key_heads,
        "key_heads": key_heads,
        "head_size": head_size,
    }
