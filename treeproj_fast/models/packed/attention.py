"""Attention over packed rows: what comes before the mask, the mixing, and a shared prefix."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.models.blocks import SIGMOID, Attention, Linear, Slot
from treeproj_fast.models.packed.sites import Site
from treeproj_fast.models.packed.workspace import Layout, Workspace, shape_heads

_TILE = 32  # of csrc/spans/prefix_attention.h


class Heads(NamedTuple):
    """Each is ``[row, head, channel]``, but the logit."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None
    outside_logit: Tensor | None = None
    outside_value: Tensor | None = None


def prepare(
    work: Workspace,
    mixer: Attention,
    site: Site,
    source: Tensor,
    layout: Layout,
    lent: tuple[Tensor, ...] = (),
) -> Heads:
    """``lent`` are the keys and values of the mixer's lender."""
    has_keys = any(slot.projection == 0 for slot in mixer.slots[1:])
    queries = source.shape[0] if has_keys else layout.rows
    linears = [part for part in mixer.projections if isinstance(part, Linear)]
    is_shaped = mixer.rotary or any(mixer.norms) or site.prefix
    if work.products.bf16 and len(linears) == len(mixer.projections) and not is_shaped:
        source = source.bfloat16()
        projected = [
            work.products.in_bf16(source if index else source[:queries], *linear)
            for index, linear in enumerate(linears)
        ]
    else:
        projected = work.project(mixer.projections, source, "projection", queries)

    def heads_at(slot: Slot, count: int) -> Tensor:
        rows = projected[slot.projection]
        shape, strides = (
            (rows.shape[0], count, mixer.head_size),
            (rows.stride(0), slot.head_stride, 1),
        )
        return rows.as_strided(shape, strides, rows.storage_offset() + slot.offset)

    found = list(map(heads_at, mixer.slots, (mixer.heads, mixer.key_heads, mixer.key_heads)))
    if len(set(mixer.slots)) < len(mixer.slots):
        found[2] = found[2].clone()
    for vectors, norm, rotary in zip(found, mixer.norms, (site.rotary, site.rotary, None)):
        if norm is not None and norm.gain is not None and len(norm.gain) > mixer.head_size:
            shape_heads(vectors.view(len(vectors), 1, -1), norm)
            norm = None
        if rotary is not None:
            at = layout.positions[: vectors.shape[0]]
            shape_heads(vectors, norm, positions=at, cosines=rotary[0], sines=rotary[1])
        elif norm is not None:
            shape_heads(vectors, norm)
    query, key, value = *found, *lent
    heads = Heads(query, key, value, mixer.gate and heads_at(mixer.gate, mixer.heads))
    if site.prefix:
        return _with_prefix(work, mixer, site, heads, layout.positions[: len(query)])
    if mixer.sinks is not None:
        return heads._replace(outside_logit=mixer.sinks.expand(len(query), -1))
    return heads


def mix(work: Workspace, mixer: Attention, site: Site, heads: Heads, layout: Layout) -> Tensor:
    mixed = work.take("mixed", layout.rows, mixer.heads * mixer.head_size, heads.query.dtype)
    out = mixed.view(layout.rows, mixer.heads, -1)
    attend(mixer, site, heads, layout, out=out)
    if heads.gate is not None:
        gate = heads.gate if layout.from_group else heads.gate[: layout.rows]
        shape_heads(out, function=SIGMOID, gate=gate, gate_rows=layout.read_rows)
    return mixed


def attend(mixer: Attention, site: Site, heads: Heads, layout: Layout, **output: Tensor) -> None:
    kernels.run(
        "attention" if heads.query.dtype == torch.float32 else "attention_bf16",
        query=heads.query,
        key=heads.key,
        value=heads.value,
        segments=layout.table,
        longest=layout.longest,
        scale=mixer.scale,
        cap=mixer.cap,
        window=site.window,
        causal=site.causal,
        with_specials=layout.with_specials,
        bias=site.bias,
        positions=layout.positions,
        outside_logit=heads.outside_logit,
        outside_value=heads.outside_value,
        **output,
    )


def remember(work: Workspace, mixer: Attention, heads: Heads, layout: Layout) -> tuple[Tensor, ...]:
    return packed(heads.key, heads.value)


def packed(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """In the tiles of ``csrc/spans/prefix_attention.h``."""

    def in_tiles(vectors: Tensor) -> Tensor:
        padded = F.pad(vectors, (0, -vectors.shape[2] % _TILE))
        return padded.unflatten(2, (-1, _TILE)).transpose(1, 2).contiguous()

    return in_tiles(key.permute(1, 2, 0)), in_tiles(value.transpose(0, 1))


def _with_prefix(
    work: Workspace, mixer: Attention, site: Site, heads: Heads, positions: Tensor
) -> Heads:
    rows = len(heads.query)
    logit = work.take("outside logit", rows, mixer.heads)
    value = work.take("outside value", rows, mixer.heads * mixer.head_size).view(heads.query.shape)
    kernels.run(
        "prefix_attention",
        query=heads.query,
        key=site.prefix[0],
        value=site.prefix[1],
        positions=positions,
        scale=mixer.scale,
        cap=mixer.cap,
        window=site.window,
        sinks=mixer.sinks,
        out=value,
        log_mass=logit,
    )
    return heads._replace(outside_logit=logit, outside_value=value)
