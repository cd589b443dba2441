"""Loading a pretrained model and its tokenizer."""

__lazy_modules__ = ["transformers"]

from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import nn

from treeproj_fast.models.checkpoints import WEIGHTS, is_checkpoint, load_checkpoint
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.paper import encoder_depth

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
# The keywords that say where to find the files, which the configuration and tokenizer need too.
_HUB_OPTIONS = {
    "cache_dir",
    "force_download",
    "gguf_file",
    "local_files_only",
    "subfolder",
    "token",
}


def load_pretrained(
    name: str | Path,
    device: torch.device,
    revision: str | None = None,
    tokenizer_from: tuple[str, str | None] | None = None,
    **loading: Any,
) -> tuple[nn.Module, Any]:
    """The model of a hub name or folder, without its task head, and its tokenizer.

    Weights keep the checkpoint's dtype. ``loading`` goes to transformers' ``from_pretrained``, and
    a ``device_map`` in it overrides ``device``. ``tokenizer_from`` is the name and revision of
    another Hugging Face tokenizer to use. Code that a checkpoint ships is never run.
    """
    loading = {key: value for key, value in loading.items() if value is not None}
    if loading.pop("trust_remote_code", False):
        raise ValueError(
            "from_pretrained never runs code that a checkpoint ships; load such a model yourself "
            "and pass it to Projector(model, tokenizer)"
        )
    if "dtype" in loading:
        loading["dtype"] = named_dtype(loading["dtype"])
    if is_checkpoint(name):
        dtype = loading.pop("dtype", "auto")
        if loading:
            raise ValueError(f"{', '.join(loading)}: only for Hugging Face models, not for {name}")
        checkpoint = load_checkpoint(name)
        encoder = checkpoint.encoder().to(device, None if dtype == "auto" else dtype)
        return encoder, checkpoint.tokenizer
    if Path(name).is_file():
        raise ValueError(
            f"{name} is a file, not a model's folder; a bare state dict holds no vocabulary, so "
            "give one in a sweep's config or to models.checkpoints.load_state_dict"
        )
    return _load_hugging_face(name, device, revision, tokenizer_from or (name, revision), loading)


def stored_depth(name: str | Path, revision: str | None = None) -> int:
    """The number of blocks, without loading them."""
    if is_checkpoint(name):
        with safetensors.safe_open(Path(name) / WEIGHTS, "pt") as weights:
            return encoder_depth(weights.keys())
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        raise ValueError(f"{name} holds no model: it has neither config.json nor checkpoint.json")

    config = transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=False
    )
    return (
        config if hasattr(config, "num_hidden_layers") else config.get_text_config()
    ).num_hidden_layers


def _load_hugging_face(
    name: str | Path,
    device: torch.device,
    revision: str | None,
    tokenizer_from: tuple[str | Path, str | None],
    loading: dict[str, Any],
) -> tuple[nn.Module, Any]:
    options = {key: value for key, value in loading.items() if key in _HUB_OPTIONS}
    options |= {"revision": revision, "trust_remote_code": False}
    verbosity = transformers.logging.get_verbosity()
    showed_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()  # unused task heads are reported at length
    if Path(name).is_dir():  # nothing to download, and a sweep loads thousands
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        model = _load_text_model(name, config, {"dtype": "auto"} | loading | options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_from[0], **options | {"revision": tokenizer_from[1]}
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
        if showed_bars:
            transformers.logging.enable_progress_bar()

    # With no tokenizer files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(
            f"{tokenizer_from[0]} holds no tokenizer; save one there with save_pretrained, "
            "or name one with a sweep's tokenizer key"
        )
    placed = "device_map" in loading or getattr(model, "is_quantized", False)
    return model if placed else model.to(device), tokenizer


def _load_text_model(name: str | Path, config: Any, options: dict[str, Any]) -> nn.Module:
    """The smallest class that the checkpoint fills: an encoder, a base model, or the saved one."""
    autos: Any = transformers.AutoModelForTextEncoding, transformers.AutoModel
    loaders = [auto for auto in autos if type(config) in auto._model_mapping]
    saved = (getattr(transformers, kind, None) for kind in config.architectures or ())
    problem: Exception = ValueError(f"transformers has no text model for {name}")
    for loader in [*loaders, *filter(None, saved)]:
        try:
            model, report = loader.from_pretrained(name, **options, output_loading_info=True)
        except (ValueError, RuntimeError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            problem = error
            continue
        used = {id(weight) for weight in LiveModel(model).root.parameters()}
        weights = dict(model.named_parameters(remove_duplicate=False))
        missing = sorted(
            key
            for key in report["missing_keys"]
            if id(weights.get(key)) in used and weights[key].requires_grad and "pooler" not in key
        )
        if not missing:
            return model
        problem = ValueError(
            f"{name} lacks {len(missing)} of its model's weights, such as {missing[0]}"
        )
        del model, weights
    raise problem


def named_dtype(given: Any) -> Any:
    if given == "auto" or given in _DTYPES.values():
        return given
    if given not in _DTYPES:
        raise ValueError(f"dtype must be auto or one of {', '.join(_DTYPES)}, not {given!r}")
    return _DTYPES[given]
