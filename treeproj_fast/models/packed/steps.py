"""One transformer block over packed rows: torch's matrix products between our kernels."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.models.blocks import (
    Attention,
    Block,
    DeltaNet,
    FeedForward,
    GatedConvolution,
    Local,
    Own,
    Sublayer,
)
from treeproj_fast.models.packed import attention, convolution, delta_net
from treeproj_fast.models.packed.sites import Site
from treeproj_fast.models.packed.workspace import Layout, Workspace, add_norm, shape_heads

# Each has `prepare` (the work that ignores the mask), `mix`, and `remember` (a shared prefix).
_MIXERS: dict[type, ModuleType] = {
    Attention: attention,
    GatedConvolution: convolution,
    DeltaNet: delta_net,
}


class Entry(NamedTuple):
    """All of a block's work that comes before tokens are mixed, and so ignores the mask."""

    residual: Tensor
    prepared: Any
    """The mixer's own tuple of tensors."""
    shares: Tensor | None
    """Each stream's share of the mixer's output."""

    def clone(self) -> "Entry":
        residual, shares, *prepared = (
            part if part is None else part.clone()
            for part in (self.residual, self.shares, *self.prepared)
        )
        assert residual is not None
        return Entry(residual, self.prepared._make(prepared), shares)


class Steps:
    """Takes one set of rows through the blocks. Each overwrites the buffer "state"."""

    def __init__(self, work: Workspace, blocks: Sequence[Block], sites: Sequence[Site]) -> None:
        self.work, self.blocks, self.sites = work, blocks, sites
        self._lenders = {getattr(block.mixer.branch, "lender", None) for block in blocks}
        self.lent: dict[int, tuple[Tensor, ...]] = {}
        """The keys and values of the blocks that later ones borrow from."""

    def enter(self, index: int, state: Tensor, layout: Layout) -> Entry:
        block, site = self.blocks[index], self.sites[index]
        mixer = block.mixer.branch
        source, shares = self._read(block.mixer, state)
        lender = getattr(mixer, "lender", None)
        lent = () if lender is None else (self.lent[lender],)
        prepared = _MIXERS[type(mixer)].prepare(self.work, mixer, site, source, layout, *lent)
        if index in self._lenders:
            self.lent[index] = prepared.key.clone(), prepared.value.clone()
        state = state[: layout.rows]
        if block.parallel:
            state = self.run_local(index, state, None, layout)
        return Entry(state, prepared, shares if shares is None else shares[: layout.rows])

    def finish(self, index: int, entry: Entry, layout: Layout) -> Tensor:
        """The block's output."""
        block, site = self.blocks[index], self.sites[index]
        mixer = block.mixer.branch
        mixed = _MIXERS[type(mixer)].mix(self.work, mixer, site, entry.prepared, layout)
        (update,), (bias,) = self.work.project_unbiased([mixer.output], mixed, "update")
        following = None if block.parallel else block.local[0]
        state, source = self.join(
            block.mixer, update, bias, entry.residual, entry.shares, following, layout.read_rows
        )
        return state if block.parallel else self.run_local(index, state, source, layout)

    def remember(self, index: int, entry: Entry, layout: Layout) -> tuple[Tensor, ...]:
        """What later tokens need of these rows, which are one segment."""
        mixer = self.blocks[index].mixer.branch
        return _MIXERS[type(mixer)].remember(self.work, mixer, entry.prepared, layout)

    def run_local(self, index: int, state: Tensor, source: Tensor | None, layout: Layout) -> Tensor:
        """The sublayers that follow the mixer. ``source`` is the first one's input, if known."""
        block, work = self.blocks[index], self.work
        for sublayer, following in zip(block.local, [*block.local[1:], None]):
            branch, shares = sublayer.branch, None
            if source is None:
                source, shares = self._read(sublayer, state)
            if isinstance(branch, Own):
                update, bias = work.own_rows(branch, source), None
            else:
                hidden = activate(branch, *work.project_unbiased(branch.projections, source, "up"))
                if branch.side_input:
                    side = self.sites[index].side_input
                    assert side is not None
                    shape_heads(hidden[:, None], gate=side[:, None], gate_rows=layout.origins)
                (update,), (bias,) = work.project_unbiased([branch.output], hidden, "update")
            state, source = self.join(sublayer, update, bias, state, shares, following)
        return state if block.output_scale is None else state.mul_(block.output_scale)

    def join(
        self,
        sublayer: Sublayer[Any],
        update: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        shares: Tensor | None = None,
        following: Local | None = None,
        rows: Tensor | None = None,
        inverse_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The new state and, if it comes at no cost, the input of the following sublayer.

        ``rows`` picks each row's residual and shares from those of a shared entry.
        """
        if sublayer.after is not None:
            add_norm(sublayer.after, update, bias=bias, normed=update)
            bias = None
        if shares is not None:
            update = update if bias is None else update + bias
            update = (
                update[:, None] * (shares if rows is None else shares[rows])[..., None]
            ).flatten(1)
            bias = None
        state = self.work.take("state", *update.shape)
        terms = {"bias": bias, "residual": residual, "residual_rows": rows}
        terms["inverse_scale"] = inverse_scale
        if sublayer.merged is not None:
            add_norm(sublayer.merged, update, sublayer.weight, normed=state, **terms)
            return state, None
        norm = None if following is None else following.before
        source = None if norm is None else self.work.take("normed", *update.shape)
        add_norm(norm, update, sublayer.weight, sum=state, normed=source, **terms)
        return state, source

    def _read(self, sublayer: Sublayer[Any], state: Tensor) -> tuple[Tensor, Tensor | None]:
        if sublayer.streams is None:
            return self.work.norm(sublayer.before, state), None
        source, _, shares = self.work.own(sublayer.streams, state)
        return source[0], shares[0]


def activate(
    branch: FeedForward,
    parts: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    scale: Tensor | None = None,
) -> Tensor:
    """The hidden layer, in place of the first part."""
    if branch.fused:
        parts, biases = (
            parts[0].chunk(2, 1),
            (None, None) if biases[0] is None else biases[0].chunk(2),
        )
    gate = {"linear": parts[1], "linear_bias": biases[1]} if len(parts) > 1 else {}
    kernels.run(
        "activate", hidden=parts[0], bias=biases[0], scale=scale, function=branch.activation, **gate
    )
    return parts[0]
