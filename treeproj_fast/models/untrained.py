"""A model's architecture with fresh weights: the control for what training did."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from treeproj_fast.models.live import LiveModel, UnsupportedModelError, holding_models
from treeproj_fast.models.paper import PaperEncoder

_ADVICE = "build an untrained model yourself, and give it a Projector of its own"


def untrained_copy(live: LiveModel, seed: int) -> Any:
    """Weights are drawn on the CPU, so that a seed gives the same ones for every device."""
    with holding_models(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        live.refresh()
        torch.default_generator.manual_seed(seed)
        rebuilt = {id(module): _rebuilt(module) for module in _buildable(live.root)}
        fresh = rebuilt[id(live.model)] if id(live.model) in rebuilt else _reset(live, rebuilt)
    _place(LiveModel(fresh).root, live)
    if id(live.model) not in rebuilt:
        _require_own_weights(LiveModel(fresh))
    return fresh


def _buildable(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts whose constructors we know how to call."""
    if type(module) is PaperEncoder or hasattr(module, "_from_config"):
        yield module
    else:
        for child in module.children():
            yield from _buildable(child)


def _rebuilt(model: Any) -> nn.Module:
    if type(model) is not PaperEncoder:
        return model._from_config(copy.deepcopy(model.config), dtype=model.dtype).eval()
    layer: Any = model.layers[0]
    hidden, width = layer.linear1.weight.shape
    sizes = model.encoder_eos, len(model.layers), width, layer.self_attn.n_heads, hidden
    positions = model.pos.get_buffer("pe").shape[1]
    fresh = PaperEncoder(*sizes, positions=positions, causal=layer.causal, dropout=layer.dropout)
    return fresh.to(model.input_embedding.weight.dtype).eval()


def _reset(live: LiveModel, rebuilt: dict[int, nn.Module]) -> Any:
    """A copy whose other modules have each set their own weights, children first, as when built."""
    blanks = {
        id(weight): nn.Parameter(
            torch.full(weight.shape, torch.nan, dtype=weight.dtype), weight.requires_grad
        )
        for weight in live.root.parameters()
        if weight.is_floating_point()
    }
    fresh = copy.deepcopy(live.model, dict[int, Any](blanks) | rebuilt)
    root = LiveModel(fresh).root
    done = {module for part in rebuilt.values() for module in part.modules()}

    def reset(module: nn.Module) -> None:
        method = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        if method and module not in done:
            method()

    with torch.no_grad():
        root.apply(reset)
    for name, weight in root.named_parameters():
        if weight.isnan().any() or not weight.is_floating_point():
            raise UnsupportedModelError(
                f"no reset_parameters method sets {name}; add one to its module, or {_ADVICE}"
            )
    return fresh


def _place(fresh: nn.Module, live: LiveModel) -> None:
    config = getattr(live.model, "config", None)
    is_spread = any(weight.device != live.device for weight in live.root.parameters())
    if live.device.type != "cpu" and (is_spread or hasattr(config, "quantization_config")):
        import accelerate

        # It may not fit beside the model, so it goes where there is room.
        whole = list(getattr(fresh, "_no_split_modules", None) or ())
        places = accelerate.infer_auto_device_map(fresh, no_split_module_classes=whole)
        accelerate.dispatch_model(fresh, places)
    else:
        fresh.to(live.device)


def _require_own_weights(fresh: LiveModel) -> None:
    """A function that the model holds is not copied, and may reach the trained weights."""
    own = set(map(id, fresh.root.parameters()))

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, function: Callable, types: Iterable, args: Any = (), kwargs: Any = None
        ) -> Tensor:
            for given in tree_leaves((args, kwargs)):
                if isinstance(given, nn.Parameter) and id(given) not in own:
                    raise UnsupportedModelError(
                        "it reaches some weights through a function, not as modules of its own, "
                        f"so they cannot be replaced; {_ADVICE}"
                    )
            return function(*args, **kwargs or {})

    ids = torch.ones((1, 2), dtype=torch.long, device=fresh.device)
    with fresh.running(), Watch():
        fresh.forward(ids, ids > 0)
