"""A gated short convolution over packed rows, with the same three steps as attention."""

from typing import NamedTuple

from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.models.blocks import Convolution, GatedConvolution
from treeproj_fast.models.packed.sites import Site
from treeproj_fast.models.packed.workspace import Layout, Workspace, shape_heads


class Gated(NamedTuple):
    x: Tensor
    gate: Tensor


def prepare(
    work: Workspace, mixer: GatedConvolution, site: Site, source: Tensor, layout: Layout
) -> Gated:
    before, after, x = work.project(mixer.projections, source, "projection")[0].chunk(3, 1)
    shape_heads(x[:, None], gate=before[:, None])
    return Gated(x, after)


def mix(
    work: Workspace, mixer: GatedConvolution, site: Site, given: Gated, layout: Layout
) -> Tensor:
    mixed = convolve(work, mixer.convolution, site, given.x, layout)
    gate = given.gate if layout.from_group else given.gate[: layout.rows]
    shape_heads(mixed[:, None], gate=gate[:, None], gate_rows=layout.read_rows)
    return mixed


def remember(
    work: Workspace, mixer: GatedConvolution, given: Gated, layout: Layout
) -> tuple[Tensor, ...]:
    return (history(mixer.convolution, given.x),)


def history(convolution: Convolution, x: Tensor) -> Tensor:
    return x[-len(convolution.taps) :].clone()


def convolve(
    work: Workspace, convolution: Convolution, site: Site, x: Tensor, layout: Layout
) -> Tensor:
    out = work.take("convolved", layout.rows, x.shape[1])
    kernels.run(
        "convolve",
        x=x,
        taps=convolution.taps,
        bias=convolution.bias,
        history=site.prefix[0] if site.prefix else None,
        segments=layout.table,
        with_specials=layout.with_specials,
        function=convolution.activation,
        out=out,
    )
    return out
