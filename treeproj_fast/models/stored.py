"""Weights that are not plain tensors where the model runs: quantised, offloaded or spread out."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_sparse


def restored(weight: Tensor) -> Tensor:
    """In float32, a weight that torchao has quantised, unless its inputs are quantised too."""
    if not is_plain(weight) and getattr(weight, "act_quant_kwargs", True) is None:
        held: Any = weight
        if getattr(held, "act_pre_scale", None) is None and hasattr(held, "dequantize"):
            return held.dequantize(torch.float32)
    return weight


def is_bitsandbytes(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__module__.startswith("bitsandbytes.") and issubclass(kind, nn.Linear)


def only_moves(module: nn.Module) -> bool:
    """Whether the module's replaced forward is accelerate's, which moves tensors and no more."""
    inner = getattr(vars(module).get("_old_forward"), "__func__", None)
    return (
        inner is type(module).forward
        and getattr(vars(module)["forward"], "func", inner).__module__ == "accelerate.hooks"
        and all(type(hook).__module__ == "accelerate.hooks" for hook in _movers(module))
    )


def input_device(modules: Sequence[nn.Module]) -> torch.device:
    """Where the first module with weights runs."""
    for module in modules:
        for hook in _movers(module):
            if getattr(hook, "execution_device", None) is not None:
                return torch.empty(0, device=hook.execution_device).device
        for parameter in module._parameters.values():
            if parameter is not None:
                return parameter.device
    return torch.device("cpu")


def needs_care(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module) or is_bitsandbytes(module)


@contextmanager
def as_stored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """For modules that ``needs_care``: they compute in float32, and keep their weights as stored.

    bitsandbytes would round the inputs, pick outliers across the batch and repack the weights.
    accelerate would store the widened copies of those that it moves.
    """
    with ExitStack() as stack:
        for module in modules:
            for hook in _movers(module):
                for name in ("pre_forward", "post_forward"):
                    stack.enter_context(replaced(hook, name, _unwidened(getattr(hook, name))))
            if is_bitsandbytes(module) and ("forward" not in vars(module) or only_moves(module)):
                name = "_old_forward" if "forward" in vars(module) else "forward"
                stack.enter_context(replaced(module, name, functools.partial(_dense, module)))
        yield


@contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Calls from this thread go to ``method``."""
    thread, usual, held = threading.get_ident(), getattr(owner, name), vars(owner).get(name)

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (method if threading.get_ident() == thread else usual)(*args, **kwargs)

    vars(owner)[name] = chosen
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update({} if held is None else {name: held})


def _movers(module: nn.Module) -> Sequence[Any]:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else getattr(hook, "hooks", [hook])


def _unwidened(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def _dense(module: Any, x: Tensor) -> Tensor:
    weight = _unwidened(_dequantised)(module)
    return torch.nn.functional.linear(x.float(), weight, module.bias)


def _dequantised(module: Any) -> Tensor:
    from bitsandbytes import functional  # optional, and loaded by now

    weight = module.weight
    if hasattr(module, "state"):
        scales = module.state.SCB if weight.SCB is None else weight.SCB
        if scales is None:
            return weight.data
        return functional.int8_vectorwise_dequant(weight.data, scales)
    data, state = weight.data, copy.copy(getattr(weight, "quant_state", module.quant_state))
    if getattr(state, "packing_format_for_cpu", False):
        state.original_nested = False
        data, state = functional._convert_weight_packed_for_cpu_inverse(data, state)
        state.absmax = state.absmax.T.reshape(-1).float()
    state.dtype = torch.float32
    return functional.dequantize_4bit(data, state)
