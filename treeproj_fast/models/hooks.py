"""Our own passing hooks on a model's modules, and how to tell that it has a user's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from treeproj_fast.models.stored import only_moves


class StopPass(BaseException):
    """Ends a forward pass early. No handler in the model should catch it."""


@contextmanager
def watching(
    modules: Sequence[nn.Module],
    before: Callable[..., Any] | None = None,
    after: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Hooks that act in this thread alone, outside any hooks that the user has set."""
    thread = threading.get_ident()

    def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: hook(*given) if threading.get_ident() == thread else None

    handles = []
    try:
        for module in dict.fromkeys(modules):
            if before:
                hook = in_this_thread(before)
                handles.append(
                    module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                )
            if after:
                handles.append(module.register_forward_hook(in_this_thread(after)))
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def stopped_at(
    module: nn.Module,
    *,
    before: Callable[[nn.Module, Any, Any], Any] | None = None,
    after: Callable[[Any], Any] | None = None,
) -> Iterator[list[Any]]:
    """Ends the block as ``module`` is called, or as it returns. The list then holds
    ``before(module, args, kwargs)`` or ``after(output)``."""
    found: list[Any] = []

    def stop(*given: Any) -> None:
        found.append(before(*given) if before else after and after(given[-1]))
        raise StopPass

    with watching([module], before and stop, after and stop), suppress(StopPass):
        yield found


def is_intercepted(module: nn.Module) -> bool:
    """Whether its calls go through a user's hook, or a forward that was set on the instance."""
    registry = nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return True
    if "forward" in vars(module) and not only_moves(module):
        return True
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return bool(hooks) and not all(map(_only_records, hooks))


def _only_records(hook: Any) -> bool:
    # transformers leaves its own on a model once output_hidden_states has been used. For gradient
    # checkpointing, it and peft add one that only marks the embeddings as needing gradients.
    home, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", "")
    if home.startswith(("transformers.", "peft.")) and name.startswith("make_inputs_require_grad"):
        return True
    return home in ("transformers.utils.output_capturing", __name__)
