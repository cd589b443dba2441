"""A model's anatomy, remembered from call to call because finding it takes several passes."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from treeproj_fast.models.anatomy import Anatomy, study
from treeproj_fast.models.definition import require_tight_mask
from treeproj_fast.models.live import (
    LiveModel,
    NotFiniteError,
    UnsupportedModelError,
    holding_models,
)

_KNOWN: "weakref.WeakKeyDictionary[Any, tuple[list[Any], Anatomy]]" = weakref.WeakKeyDictionary()


def examine(live: LiveModel, top_id: int, *, anew: bool = False) -> Anatomy:
    """``top_id`` is a token id that the model is known to take.

    What is remembered is a guess, which each projection tests against the model's forward pass.
    """
    with holding_models():
        live.refresh()
        outline = _outline(live)
        is_key = isinstance(live.model, Hashable) and hasattr(live.model, "__weakref__")
        key = live.model if is_key else live
        if not anew and key in _KNOWN and _KNOWN[key][0] == outline:
            return _KNOWN[key][1]
        _KNOWN.pop(key, None)
        try:
            with live.running():
                anatomy = study(live, top_id)
                require_tight_mask(live, anatomy, top_id)
        except (UnsupportedModelError, NotFiniteError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reason = f"its forward pass fails on a few token ids ({type(error).__name__}: {error})"
            raise UnsupportedModelError(reason) from error
        if anatomy.contextual:  # else the probes have shown little, and training may change that
            _KNOWN[key] = outline, anatomy
        return anatomy


def _outline(live: LiveModel) -> list[Any]:
    """The modules and the configuration: a change to either may change the depth or direction."""
    config = getattr(live.model, "config", None)
    settings = vars(config).values() if hasattr(config, "to_dict") else ()
    plain = [value for value in settings if isinstance(value, int | float | str | None)]
    return [*map(id, live.modules), *plain]
