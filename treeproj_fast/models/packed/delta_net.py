"""A gated delta network over packed rows, with the same three steps as attention."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.models.blocks import DeltaNet, Norm
from treeproj_fast.models.packed.convolution import convolve, history
from treeproj_fast.models.packed.sites import Site
from treeproj_fast.models.packed.workspace import Layout, Workspace, shape_heads

# Added to the squared length of each query and key as they are scaled to length 1.
_EPSILON = 1e-6


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    retention: Tensor
    strength: Tensor


def prepare(work: Workspace, mixer: DeltaNet, site: Site, source: Tensor, layout: Layout) -> Inputs:
    x, gate, strength, step = mixer.unpack(*work.project(mixer.projections, source, "projection"))
    retention = (F.softplus(step + mixer.step_bias) * -mixer.decay_rate).exp()
    return Inputs(x, gate.unflatten(1, (mixer.heads, -1)), retention, strength.sigmoid())


def mix(work: Workspace, mixer: DeltaNet, site: Site, given: Inputs, layout: Layout) -> Tensor:
    out = _recur(work, mixer, site, given, layout)[: layout.rows]
    gate = given.gate if layout.from_group else given.gate[: layout.rows]
    shape_heads(out, mixer.norm, mixer.gate_activation, gate=gate, gate_rows=layout.read_rows)
    return out.flatten(1)


def remember(work: Workspace, mixer: DeltaNet, given: Inputs, layout: Layout) -> tuple[Tensor, ...]:
    state = given.x.new_empty(mixer.heads, mixer.key_size, mixer.head_size)
    _recur(work, mixer, Site(causal=True), given, layout, last=state)
    return history(mixer.convolution, given.x), state


def _recur(
    work: Workspace,
    mixer: DeltaNet,
    site: Site,
    given: Inputs,
    layout: Layout,
    last: Tensor | None = None,
) -> Tensor:
    rows, size = layout.all_rows, mixer.key_size
    convolved = convolve(work, mixer.convolution, site, given.x, layout._replace(rows=rows))
    keys = mixer.key_heads * size
    query, key = convolved[:, : 2 * keys].unflatten(1, (2, -1, size)).unbind(1)
    # A unit vector is an RMS norm over the root of the size. Queries are scaled by that again.
    for vectors, gain in ((query, 1 / size), (key, size**-0.5)):
        shape_heads(vectors, Norm(key.new_full((size,), gain), None, _EPSILON / size, False))
    out = work.take("mixed", rows, mixer.heads * mixer.head_size).view(rows, mixer.heads, -1)
    kernels.run(
        "delta_rule",
        query=query,
        key=key,
        value=convolved[:, 2 * keys :].unflatten(1, (mixer.heads, -1)),
        retention=given.retention,
        strength=given.strength,
        initial=site.prefix[1] if site.prefix else None,
        last=last,
        segments=layout.table,
        out=out,
    )
    return out
