"""Watching and changing the calls that a model's forward pass makes to its blocks."""

import functools
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from treeproj_fast.models.hooks import StopPass, stopped_at, watching
from treeproj_fast.models.live import LiveModel, first_tensor
from treeproj_fast.models.stored import replaced


@dataclass
class Call:
    """One call of a block, with its arguments flattened. States are always ``[B, T, d]``."""

    block: nn.Module
    leaves: list[Any]
    structure: Any
    states_at: int
    output: Tensor | None = None
    returns_tensor: bool = False
    streams: int = 0
    """If the block's own states have several streams, which lie side by side here."""

    @classmethod
    def of(cls, block: nn.Module, args: Any, kwargs: Any) -> "Call | None":
        leaves, structure = tree_flatten((args, kwargs))
        for at, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
                continue
            if leaf.dim() == 3 or (leaf.dim() == 4 and at == 0):
                streams = leaf.shape[_stream_axis(block)] if leaf.dim() == 4 else 0
                leaves[at] = _as_ours(block, leaf).clone()  # a block may work in place
                return cls(block, leaves, structure, at, streams=streams)
        return None

    @property
    def states(self) -> Tensor:
        return self.leaves[self.states_at]

    def as_its_own(self, states: Tensor) -> Tensor:
        """States in the block's own layout."""
        if self.streams:
            return states.unflatten(2, (self.streams, -1)).movedim(2, _stream_axis(self.block))
        return _as_ours(self.block, states)

    def arguments(self, leaves: list[Any] | None = None) -> tuple[Any, Any]:
        leaves = list(leaves or self.leaves)
        leaves[self.states_at] = self.as_its_own(leaves[self.states_at])
        return tree_unflatten(leaves, self.structure)

    def repeat(self, leaves: list[Any]) -> Tensor:
        """Call the block again with other arguments."""
        args, kwargs = self.arguments(leaves)
        return _as_ours(self.block, first_tensor(self.block(*args, **kwargs)))


def _stream_axis(block: nn.Module) -> int:
    return 0 if hasattr(block, "altup") else 2


def _as_ours(block: nn.Module, states: Tensor) -> Tensor:
    if states.dim() == 4:
        return states.movedim(_stream_axis(block), 2).flatten(2)
    time_first = isinstance(block, nn.TransformerEncoderLayer) and not block.self_attn.batch_first
    return states.transpose(0, 1) if time_first else states


def trace(
    live: LiveModel,
    blocks: Sequence[nn.Module],
    ids: Tensor,
    keep: Tensor,
    edit: Callable[[int, Call], None] | None = None,
    *,
    finish: Callable[[int, Tensor], Tensor] | None = None,
    kept: Container[int] | None = None,
) -> tuple[list[Call], Tensor]:
    """The block calls of a forward pass, and its output.

    ``edit`` may change a call's leaves, and ``finish`` returns the states to go on with. With
    ``kept``, only those blocks' calls hold on to their states and output.
    """
    calls: list[Call] = []

    def before(block: nn.Module, args: Any, kwargs: Any) -> Any:
        call = Call.of(block, args, kwargs)
        assert call is not None
        calls.append(call)
        if edit is None:
            return None
        edit(len(calls) - 1, call)
        return call.arguments()

    def after(block: nn.Module, args: Any, output: Any) -> Any:
        index, call = len(calls) - 1, calls[-1]
        states = _as_ours(block, first_tensor(output))
        finished = states if finish is None else finish(index, states)
        if kept is None or index in kept:
            call.output = finished.clone()
        else:
            call.leaves[call.states_at] = None
        call.returns_tensor = isinstance(output, Tensor)
        if finished is states:
            return None
        finished = call.as_its_own(finished)
        return finished if call.returns_tensor else (finished, *output[1:])

    with watching(blocks, before, after):
        return calls, live.forward(ids, keep)


def first_call(live: LiveModel, block: nn.Module, ids: Tensor, keep: Tensor) -> Call:
    """Run the model's own embedding, and stop as it calls its first block."""
    with stopped_at(block, before=Call.of) as found:
        live.forward(ids, keep)
    return found[0]


def skim(live: LiveModel, blocks: Sequence[nn.Module], ids: Tensor, keep: Tensor) -> list[Call]:
    """The calls of blocks that return a bare tensor, running none. Only the first has states."""
    calls: list[Call] = []

    def skip(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        call = Call.of(block, args, kwargs)
        assert call is not None
        calls.append(call)
        if len(calls) == len(blocks):
            raise StopPass
        return call.states[:, :1]

    with ExitStack() as stack, suppress(StopPass):
        for block in dict.fromkeys(blocks):
            stack.enter_context(replaced(block, "forward", functools.partial(skip, block)))
        live.forward(ids, keep)
    return calls
