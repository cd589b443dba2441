"""The choices that define a projection, and their checks. Imports no torch."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

type Distance = str | Callable[[Tensor, Tensor], Tensor]
"""A name, or a function from ``[spans, d]`` contextual and context-free vectors to ``[spans]``."""

CHOICES = {
    "distance": ("cosine", "euclidean"),
    "decoder": ("greedy", "cky"),
    "score": ("split", "sampled", "uniform", "relative"),
    "precision": ("fp32", "bf16"),
}


def require_choice(option: str, value: Any) -> None:
    if value not in CHOICES[option]:
        raise ValueError(f"{option} must be one of {', '.join(CHOICES[option])}, not {value!r}")


@dataclass(frozen=True)
class Options:
    distance: Distance = "cosine"
    decoder: str = "greedy"
    score: str = "split"
    seed: int = 0

    def __post_init__(self) -> None:
        if not callable(self.distance):
            require_choice("distance", self.distance)
        for option in ("decoder", "score"):
            require_choice(option, getattr(self, option))
        require_whole("seed", self.seed)


class Setting(NamedTuple):
    threshold: int
    layer: int


def resolve_settings(
    depth: int, thresholds: Iterable[int | None], layers: Iterable[int]
) -> list[Setting]:
    """Each threshold (None is half the depth) with each layer that it affects."""
    firsts = [
        depth // 2 if value is None else require_whole("threshold", value) for value in thresholds
    ]
    read = [require_whole("layer", value) for value in layers]
    if not firsts or not read:
        raise ValueError("at least one threshold and one layer are needed")
    model = f"the model has {depth} blocks"
    for threshold in firsts:
        if not 0 <= threshold < depth:
            raise ValueError(f"threshold must be from 0 to {depth - 1} ({model}), not {threshold}")
    for layer in read:
        if not -1 <= layer < depth:
            raise ValueError(f"layer must be -1 or from 0 to {depth - 1} ({model}), not {layer}")
    pairs = [Setting(t, layer) for t in firsts for layer in read if layer == -1 or layer >= t]
    if not pairs:
        raise ValueError(
            f"layer {max(read)} lies below threshold {min(firsts)}, where no span is masked yet"
        )
    return list(dict.fromkeys(pairs))


def require_whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)
