"""The caller's model behind one calling convention, left as it was found."""

import copy
import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treeproj_fast.kernels.matmul import Products, route
from treeproj_fast.models import stored
from treeproj_fast.models.float32 import HALF, Float32Mode
from treeproj_fast.models.hooks import is_intercepted, stopped_at

MAX_TOKENS = 2048

# Running a model switches its mode and adds hooks for a moment, and projectors may share a model.
_RUNNING = threading.RLock()


class UnsupportedModelError(ValueError):
    """The T-shaped mask cannot be applied to this model."""


class NotFiniteError(ValueError):
    """A probe of the model gave NaN or infinity."""

    def __str__(self) -> str:
        return "the model's states are not finite (NaN or infinity)"


class LiveModel:
    """A Hugging Face model, a ``Stack``, or an object with the authors' ``encoder_only``."""

    def __init__(self, model: Any) -> None:
        self.has_contract = hasattr(model, "encoder_only")
        self._adapted: Any = None
        self.model: Any = model if self.has_contract else self._transformer_of(model)
        self.refresh()

    def refresh(self) -> None:
        """Read what may have changed since the last call: modules, dtypes and device."""
        self.root: nn.Module = self.model
        if not isinstance(self.model, nn.Module):
            held = {k: v for k, v in _attributes(self.model).items() if isinstance(v, nn.Module)}
            self.root = nn.ModuleDict({f"held_{name}": module for name, module in held.items()})
        self.modules = list(self.root.modules())
        parameters = [p for m in self.modules for p in m._parameters.values() if p is not None]
        self.device = stored.input_device(self.modules)
        self._upcast = any(parameter.dtype in HALF for parameter in parameters)
        self._delicate = list(filter(stored.needs_care, self.modules))
        # Any mode also keeps nn.TransformerEncoder off its path through nested tensors.
        self._fused = any(isinstance(m, nn.TransformerEncoderLayer) for m in self.modules)
        tables = [m.num_embeddings for m in self.modules if isinstance(m, nn.Embedding)]
        self.vocabulary: int | None = None
        if tables and not self.has_contract and hasattr(self.model, "config"):
            self.vocabulary = getattr(self.model.config, "vocab_size", None)
        elif isinstance(getattr(self.model, "input_embedding", None), nn.Embedding):
            self.vocabulary = self.model.input_embedding.num_embeddings

    @property
    def max_tokens(self) -> int:
        positions = getattr(getattr(self.model, "config", None), "max_position_embeddings", None)
        table = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            positions = table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from there
        sinusoids = getattr(getattr(self.model, "pos", None), "pe", None)
        if isinstance(sinusoids, Tensor):
            positions = max(sinusoids.shape[:-1])
        return min(positions, MAX_TOKENS) if positions and positions > 0 else MAX_TOKENS

    def part(self, module: nn.Module) -> "LiveModel":
        """For ``running`` one submodule, at no cost for the others."""
        found = copy.copy(self)
        found.modules = list(module.modules())
        found._delicate = list(filter(stored.needs_care, found.modules))
        return found

    def intercepted(self) -> list[nn.Module]:
        """The modules whose calls go through a user's hook or a forward set on the instance."""
        return list(filter(is_intercepted, self.modules))

    def is_steered(self) -> bool:
        """Whether an adapter's wrapper sets hooks for each call, as an activated LoRA does."""
        if self._adapted is None:
            return False
        usual, ids = self.intercepted(), torch.ones((1, 1), dtype=torch.long, device=self.device)
        with torch.no_grad(), stopped_at(self.model, before=lambda *_: self.intercepted()) as found:
            self._adapted(input_ids=ids, attention_mask=ids)
        return found != [usual]

    @contextmanager
    def running(
        self, products: Products | None = None, *, gradients: bool = False, few_rows: bool = False
    ) -> Iterator[None]:
        """Evaluation mode and float32 arithmetic, undone afterwards.

        With ``gradients``, the ``products`` must be differentiable. With ``few_rows`` they gain on
        torch's own even where they take the same route for many.
        """
        with _RUNNING, torch.set_grad_enabled(gradients), ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(stored.as_stored(self._delicate))
            is_plain = products and not (self._upcast or products.bf16 or few_rows)
            if is_plain and route(self.device) == "blas":
                products = None
            if self._upcast or products or self._fused:
                stack.enter_context(Float32Mode(self._upcast, products))
            training = [module for module in self.modules if module.training]
            try:
                for module in training:
                    vars(module)["training"] = False
                yield
            finally:
                for module in training:
                    vars(module)["training"] = True

    def is_finite_on(self, ids: Sequence[int]) -> bool:
        batch = torch.tensor([ids], device=self.device)
        with self.running():
            return bool(self.forward(batch, batch >= 0).isfinite().all())

    def forward(self, ids: Tensor, keep: Tensor) -> Tensor:
        """The final ``[B, T, d]`` states; ``keep`` is False at the keys that are hidden."""
        if self.has_contract:
            return self.model.encoder_only(ids, ~keep, layer_id=-1)
        config: Any = getattr(self.model, "config", None)
        if hasattr(config, "get_text_config"):  # a model that also takes images keeps it there
            config = config if hasattr(config, "use_cache") else config.get_text_config()
        options = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        if self._adapted is None:
            return first_tensor(self.model(ids, attention_mask=keep.long(), **options))
        with stopped_at(self.model, after=first_tensor) as found:  # before the task's head
            self._adapted(input_ids=ids, attention_mask=keep.long(), **options)
        return found[0]

    def _transformer_of(self, model: Any) -> nn.Module:
        """The part of a wrapped or task-specific model that maps token ids to states."""
        if not isinstance(model, nn.Module):
            raise UnsupportedModelError(
                f"a {type(model).__name__} is neither a torch module nor has encoder_only; "
                "for a hub name or a folder use Projector.from_pretrained"
            )
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return self._transformer_of(model.module)
        if "_orig_mod" in model._modules:  # torch.compile
            return self._transformer_of(model._orig_mod)
        model_: Any = model
        if hasattr(model, "get_base_model") and hasattr(model, "active_peft_config"):
            if model_.active_peft_config.is_prompt_learning:
                raise UnsupportedModelError("prompt-learning adapters add tokens that no word owns")
            if model_.active_peft_config.peft_type == "XLORA":
                raise UnsupportedModelError("X-LoRA runs the blocks twice for each input")
            self._adapted = model_
            return self._transformer_of(model_.get_base_model())
        if hasattr(model, "config") and hasattr(model, "base_model"):
            if getattr(model_.config, "is_encoder_decoder", False):
                return model_.get_encoder()
            base = model_.base_model
            if base is model and model_.can_generate():  # its head would pass for its states
                inner = (model._modules.get(name) for name in ("language_model", "model"))
                return self._transformer_of(next(filter(None, inner), None))
            return base
        parameters = inspect.signature(model.forward).parameters
        if "attention_mask" not in parameters:
            raise UnsupportedModelError(
                f"{type(model).__name__} has neither encoder_only nor forward(ids, attention_mask);"
                " pass its embedding and its blocks as treeproj_fast.Stack(embed, blocks)"
            )
        return model


def first_tensor(output: Any) -> Tensor:
    """The states in what a block or a model returns: a tensor, a tuple, or an object."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Sequence):
        return output[0]
    fields = output.values() if isinstance(output, Mapping) else _attributes(output).values()
    for field in fields:
        if isinstance(field, Tensor):
            return field
    raise UnsupportedModelError(f"it returns a {type(output).__name__} that holds no states")


def holding_models() -> threading.RLock:
    """Held while reading a model's structure, so that no other thread's hooks are on it."""
    return _RUNNING


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})
