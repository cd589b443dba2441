"""Picks, in each call, the fastest route that agrees with the model's own forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.examining import examine
from treeproj_fast.models.live import (
    LiveModel,
    NotFiniteError,
    UnsupportedModelError,
    holding_models,
)
from treeproj_fast.models.parts import NotNativeError
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.general import GeneralRunner
from treeproj_fast.projection.native.passes import NativeRunner
from treeproj_fast.projection.options import Setting
from treeproj_fast.projection.plan import Passes
from treeproj_fast.projection.witness import Witness, probe_for

type Runner = NativeRunner | GeneralRunner

ROUTES = {
    "native": "our kernels run the blocks",
    "gathered": "the model's own blocks run on each span's tokens",
    "masked": "the model's own blocks run on the whole sentence, under a mask",
    "whole": "the model's whole forward pass runs for each span",
}
_DIFFERS = "the states differ from the model's own forward pass"


class Route(NamedTuple):
    name: str
    reason: str
    """What the route does, and why each faster one was not taken."""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Opened(NamedTuple):
    """A route that has been checked for one call's sentences and settings."""

    route: Route
    runner: Runner
    pads_safely: bool
    """If not, only sentences of one length may share a pass."""
    passes: Passes | None
    """Those of the check. They serve again if the call has no other sentence."""


class ModelChangedError(Exception):
    """The anatomy was out of date. ``examine`` now gives the right one, so start again."""


def open_route(
    live: LiveModel,
    anatomy: Anatomy,
    sentences: Sequence[Tokenized],
    settings: Sequence[Setting],
    budget: Budget,
    *,
    native: bool = True,
) -> Opened:
    """No verdict is kept: the model may have been changed in any way since the last call."""
    shortest = min(len(sentence.ids) for sentence in sentences)
    probe = probe_for(sentences)

    def require_same_anatomy() -> None:
        top = live.vocabulary - 1 if live.vocabulary else max(max(s.ids) for s in sentences)
        if examine(live, top, anew=True) != anatomy:
            raise ModelChangedError

    def witness_for(probe: Tokenized) -> Witness:
        try:
            return Witness(live, anatomy, probe, shortest, settings)
        except (NotFiniteError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            require_same_anatomy()
            reason = f"the model's own forward pass fails on {len(probe.ids)} tokens: {error}"
            raise UnsupportedModelError(reason) from error

    with holding_models(), torch.no_grad():
        witness = witness_for(probe)
        ruled_out = _obstacles(live, anatomy) | (
            {} if native else {"native": "it has no gradients"}
        )
        doubted = not witness.is_as_expected
        for name in ROUTES:
            if name in ruled_out:
                continue
            if name == "whole":
                runner: Runner = GeneralRunner(name, live, anatomy, budget)
                passes = None
                break
            try:
                runner = (
                    NativeRunner(live, anatomy, budget)
                    if name == "native"
                    else GeneralRunner(name, live, anatomy, budget)
                )
                passes = _checked(runner, witness)
                # Rounding can tip a token to another expert, which is no fault of the route.
                if passes is not None or (
                    _has_experts(live) and _checked(runner, witness_for(probe_for(sentences, 1)))
                ):
                    break
                ruled_out[name], doubted = _DIFFERS, True
            except NotNativeError as error:
                ruled_out[name] = str(error)
            except (torch.OutOfMemoryError, ModelChangedError):
                raise
            except Exception as error:
                ruled_out[name], doubted = f"it fails ({type(error).__name__}: {error})", True
        if doubted or name in ("masked", "whole"):  # these would follow a mask that leaks
            require_same_anatomy()
    faster = list(ROUTES)[: list(ROUTES).index(name)]
    reason = "; ".join([ROUTES[name], *(f"not {other}: {ruled_out[other]}" for other in faster)])
    return Opened(Route(name, reason), runner, witness.pads_safely, passes)


def _checked(runner: Runner, witness: Witness) -> Passes | None:
    passes = runner.start(witness.group, list(witness.layers_at), witness.layers)
    return passes if witness.agrees_with(passes) else None


def _has_experts(live: LiveModel) -> bool:
    return any("experts" in module._modules for module in live.modules)


def _obstacles(live: LiveModel, anatomy: Anatomy) -> dict[str, str]:
    if not anatomy.blocks:
        return dict.fromkeys(list(ROUTES)[:3], "only encoder_only is known of the model")
    if live.is_steered():
        return dict.fromkeys(list(ROUTES)[:3], "the adapter's wrapper steers each forward pass")
    found = {"masked": "recurrent blocks have no mask"} if anatomy.recurrent else {}
    if anatomy.axes is None:
        found = dict.fromkeys(
            ["gathered", "masked"], "the blocks' arguments cannot be split by token"
        )
    if intercepted := live.intercepted():
        names = {module: name for name, module in live.root.named_modules()}
        blocks = set(anatomy.block_modules(live))
        around = [m for m in intercepted if m not in blocks and not blocks.isdisjoint(m.modules())]
        where = names[(around or intercepted)[0]] or "the model"
        reason = f"{where} has a hook or a replaced forward"
        found |= dict.fromkeys(list(ROUTES)[: 3 if around else 2], reason)
    return found
