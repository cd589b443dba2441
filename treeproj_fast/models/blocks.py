"""The one description of a transformer block, by its parts, that the native kernels run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def identity(x: Tensor) -> Tensor:
    return x


# In the order of Function in csrc/spans/functions.h.
ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    F.relu,
    F.gelu,
    lambda x: F.gelu(x, approximate="tanh"),
    F.silu,
    torch.sigmoid,
    identity,
)
SIGMOID, IDENTITY = ACTIVATIONS.index(torch.sigmoid), ACTIVATIONS.index(identity)


class Linear(NamedTuple):
    weight: Tensor
    """``[out, in]``, in the model's own dtype and memory."""
    bias: Tensor | None

    @property
    def width(self) -> int:
        return len(self.weight)


class Own(NamedTuple):
    """A part that acts on each token alone and is left to the model's own code."""

    function: Callable[[Tensor], Any]
    module: nn.Module
    """Holds all that the function uses."""
    width: int
    """Of the output if it is a linear layer; else the floats that it needs for a row."""


type Map = Linear | Own


class Norm(NamedTuple):
    gain: Tensor | None
    shift: Tensor | None
    epsilon: float
    centred: bool
    """Layer norm, or RMS norm."""


class Slot(NamedTuple):
    """Where some heads lie in the output of one of a mixer's projections."""

    projection: int
    offset: int
    head_stride: int


@dataclass(frozen=True, kw_only=True)
class Attention:
    projections: tuple[Map, ...]
    slots: tuple[Slot, ...]
    """Of the queries, the keys and the values; with a ``lender``, of the queries alone."""
    heads: int
    key_heads: int
    head_size: int
    scale: float
    output: Map
    norms: tuple[Norm | None, ...] = (None, None, None)
    """By slot: an RMS norm over each head or, if its gain is that long, over all of them."""
    rotary: bool = False
    repeats_angles: bool = True
    """Whether the model's rotary tables hold each angle twice."""
    cap: float = 0
    sinks: Tensor | None = None
    gate: Slot | None = None
    """Its sigmoid multiplies the heads' outputs."""
    lender: int | None = None
    """The earlier block whose keys and values it reads."""
    relative_bias: Callable[[int, int], Tensor] | None = None
    """T5's ``[1, heads, queries, keys]`` table, which the later blocks share."""
    dense_up_to: float = torch.inf
    """Past this many tokens it attends to a selection of them."""


class Convolution(NamedTuple):
    """Causal, and of each channel alone."""

    taps: Tensor
    """``[tap, channel]``."""
    bias: Tensor | None
    activation: int


@dataclass(frozen=True, kw_only=True)
class GatedConvolution:
    """``c * convolution(b * x)``, where b, c and x are the thirds of one projection."""

    projections: tuple[Map]
    convolution: Convolution
    output: Map


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The recurrence of ``csrc/spans/delta_rule.h``, after a convolution."""

    projections: tuple[Map, ...]
    unpack: Callable[..., Sequence[Tensor]]
    """From the projections: queries, keys and values side by side, then the logits of the gate,
    the strength and the step."""
    convolution: Convolution
    key_heads: int
    key_size: int
    heads: int
    head_size: int
    decay_rate: Tensor
    step_bias: Tensor
    norm: Norm
    gate_activation: int
    output: Map


type Mixer = Attention | GatedConvolution | DeltaNet


@dataclass(frozen=True)
class FeedForward:
    projections: tuple[Map, ...]
    """With a second, the hidden layer is ``activation(first(x)) * second(x)``."""
    activation: int
    output: Map
    fused: bool = False
    """Whether the first and the second are the halves of one projection."""
    side_input: bool = False
    """Whether the hidden layer is multiplied by an input that the model gives each block."""


@dataclass(frozen=True)
class Sublayer[Branch: Mixer | FeedForward | Own]:
    """``merged(x + weight * after(branch(before(x))))``, where any norm may be absent."""

    branch: Branch
    before: Norm | None = None
    after: Norm | None = None
    merged: Norm | None = None
    weight: float = 1
    streams: Own | None = None
    """In place of the norms, for a state of several streams: gives the branch's input, the state,
    and each stream's share of the branch's output."""

    @property
    def maps(self) -> list[Map]:
        branch = self.branch
        own: list[Any] = (
            [branch] if isinstance(branch, Own) else [*branch.projections, branch.output]
        )
        return own if self.streams is None else [*own, self.streams]


type Local = Sublayer[FeedForward] | Sublayer[Own]
"""A sublayer that acts on each token alone."""


@dataclass(frozen=True)
class Block:
    mixer: Sublayer[Any]
    """The one sublayer that mixes tokens. It comes first."""
    local: tuple[Local, ...]
    parallel: bool = False
    """Whether the local sublayers read the block's input, and not the mixer's result."""
    output_scale: Tensor | None = None

    @property
    def width(self) -> int:
        return self.mixer.branch.output.width

    @property
    def floats_entered(self) -> int:
        """What a row holds as it comes to the mixer."""
        return sum(part.width for part in self.mixer.maps)

    @property
    def floats_per_row(self) -> int:
        """Working memory: the output of each product, and a few copies of the state."""
        local = sum(part.width for sublayer in self.local for part in sublayer.maps)
        convolved = 1 if isinstance(self.mixer.branch, Attention) else 2
        return convolved * self.floats_entered + local + 4 * self.width


class Description(NamedTuple):
    blocks: list[Block]
    head: list[Norm | Own]
