"""The blocks of Llama and of the families that grew from it, which share its attribute names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treeproj_fast.models import parts
from treeproj_fast.models.blocks import (
    IDENTITY,
    Attention,
    Block,
    DeltaNet,
    FeedForward,
    GatedConvolution,
    Local,
    Mixer,
    Own,
    Slot,
    Sublayer,
)
from treeproj_fast.models.parts import linear, norm

# The working memory of a mixture of experts, in widths of the state. Real ones take 27 to 33.
_EXPERTS_MEMORY = 40
_PRE_NORMS = ("input_layernorm", "", "post_attention_layernorm", "")
_SANDWICH_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


def _attention(module: Any, layout: dict[str, Any] | None = None, **others: Any) -> Attention:
    if layout is None:
        layout = parts.separate(module.q_proj, module.k_proj, module.v_proj, module.head_dim)
    usual: dict[str, Any] = {
        "norms": tuple(norm(getattr(module, f"{kind}_norm", None)) for kind in "qkv"),
        "rotary": bool(getattr(module, "use_rope", True)),
    }
    output = linear(getattr(module, "o_proj", None) or module.out_proj)
    return Attention(**layout, scale=module.scaling, output=output, **usual | others)


def _gated(mlp: Any, width: int) -> FeedForward | Own:
    if hasattr(mlp, "up_proj"):
        return parts.feed_forward(mlp.gate_proj, mlp.up_proj, mlp.down_proj, function=mlp.act_fn)
    return Own(mlp, mlp, _EXPERTS_MEMORY * width)


def _wired(
    block: Any, mixer: Mixer, names: tuple[str, ...] = _PRE_NORMS, local: Any = None
) -> Block:
    """``names`` are those of the norms before and after the mixer, then around the rest."""
    norms = [norm(getattr(block, name, None)) for name in names]
    weight = getattr(block, "residual_multiplier", 1)
    local = local or _gated(block.mlp, mixer.output.width)
    return Block(
        Sublayer(mixer, norms[0], norms[1], weight=weight),
        (Sublayer(local, norms[2], norms[3], weight=weight),),
    )


def _llama(block: Any) -> Block:
    return _wired(block, _attention(block.self_attn))


def _granite_moe(block: Any) -> Block:
    attention = _attention(block.self_attn)
    return _wired(block, attention, local=_gated(block.block_sparse_moe, attention.output.width))


def _phi3(block: Any) -> Block:
    attention, mlp = block.self_attn, block.mlp
    sharing = attention.num_key_value_groups
    layout = parts.fused(linear(attention.qkv_proj), attention.head_dim, sharing=sharing)
    local = parts.feed_forward(
        mlp.gate_up_proj, mlp.down_proj, function=mlp.activation_fn, fused=True
    )
    return _wired(block, _attention(attention, layout), local=local)


def _gpt_oss(block: Any) -> Block:
    sinks = parts.vector(block.self_attn.sinks)
    return _wired(block, _attention(block.self_attn, sinks=sinks, repeats_angles=False))


def _sandwich(block: Any) -> Block:
    """OLMo has only the norms that come after."""
    return _wired(block, _attention(block.self_attn), _SANDWICH_NORMS)


def _gemma2(block: Any) -> Block:
    attention = block.self_attn
    capped = attention.config._attn_implementation != "sdpa"  # which has no cap
    cap = (capped and attention.attn_logit_softcapping) or 0
    return _wired(block, _attention(attention, cap=cap), _SANDWICH_NORMS)


def _gemma4(block: Any) -> Block:
    module = block.self_attn
    size, lender = module.head_dim, None
    if module.is_kv_shared_layer:
        config = module.config
        kinds = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        lender = max(index for index, kind in enumerate(kinds) if kind == module.layer_type)
    layers = (
        [module.q_proj] if lender is not None else [module.q_proj, module.k_proj, module.v_proj]
    )
    projections = tuple(linear(layer) for layer in layers if layer is not None)
    heads = projections[0].width // size
    layout = {
        "projections": projections,
        # With no projection of their own, the values are the keys before their norm.
        "slots": tuple(Slot(min(i, len(projections) - 1), 0, size) for i in range(len(layers))),
        "heads": heads,
        "key_heads": heads // module.num_key_value_groups,
        "head_size": size,
    }
    found = _wired(block, _attention(module, layout, lender=lender), _SANDWICH_NORMS)
    local: list[Local] = list(found.local)
    if block.enable_moe_block:
        both = Own(functools.partial(_gemma4_experts, block), block, _EXPERTS_MEMORY * found.width)
        local = [Sublayer(both, after=local[0].after)]
    if block.hidden_size_per_layer_input:
        layers = [block.per_layer_input_gate, block.per_layer_projection]
        reader = parts.feed_forward(*layers, function=block.act_fn, side_input=True)
        local.append(Sublayer(reader, after=norm(block.post_per_layer_input_norm)))
    return Block(found.mixer, tuple(local), output_scale=parts.vector(block.layer_scalar))


def _gemma4_experts(block: Any, states: Tensor) -> Tensor:
    rows = states.flatten(0, -2)
    _, shares, chosen = block.router(rows)
    sparse = block.experts(block.pre_feedforward_layernorm_2(rows), chosen, shares)
    dense = block.mlp(block.pre_feedforward_layernorm(rows))
    return block.post_feedforward_layernorm_1(dense) + block.post_feedforward_layernorm_2(sparse)


def _qwen_mixer(block: Any) -> Mixer:
    if hasattr(block, "linear_attn"):
        return _delta_net(block.linear_attn)
    module, size = block.self_attn, block.self_attn.head_dim
    layout = parts.separate(module.q_proj, module.k_proj, module.v_proj, size)
    layout["heads"] //= 2  # each query is followed by its gate
    layout["slots"] = (Slot(0, 0, 2 * size), *layout["slots"][1:])
    dense = module.indexer.token_budget if hasattr(module, "indexer") else torch.inf
    return _attention(module, layout, gate=Slot(0, size, 2 * size), dense_up_to=dense)


def _delta_net(module: Any) -> DeltaNet:
    def interleaved(*projected: Tensor) -> list[Tensor]:
        found = module.fix_query_key_value_ordering(*(part[None] for part in projected))
        rows = [part[0].flatten(1) for part in found]
        return [torch.cat(rows[:3], 1), *rows[3:]]

    is_fused = hasattr(module, "in_proj_qkvz")
    names = ("qkvz", "ba") if is_fused else ("qkv", "z", "b", "a")
    gated_norm = norm(module.norm)
    assert gated_norm is not None
    return DeltaNet(
        projections=tuple(linear(getattr(module, f"in_proj_{name}")) for name in names),
        unpack=interleaved if is_fused else lambda *projected: projected,
        convolution=parts.convolution(module.conv1d, parts.activation(module.activation)),
        key_heads=module.num_k_heads,
        key_size=module.head_k_dim,
        heads=module.num_v_heads,
        head_size=module.head_v_dim,
        decay_rate=parts.weights(module.A_log).float().exp(),
        step_bias=parts.weights(module.dt_bias).float(),
        norm=gated_norm,
        gate_activation=parts.activation(getattr(module.norm, "activation", "silu")),
        output=linear(module.out_proj),
    )


def _qwen3_5(block: Any) -> Block:
    return _wired(block, _qwen_mixer(block))


def _qwen4(block: Any) -> Block:
    def with_streams(sublayer: Any, module: Any) -> Any:
        streams = Own(module, module, 6 * module.hc_count * module.hidden_size)
        return dataclasses.replace(sublayer, streams=streams)

    found = _qwen3_5(block)
    return Block(
        with_streams(found.mixer, block.attn_hyper_connection),
        (with_streams(found.local[0], block.mlp_hyper_connection),),
    )


def _lfm2(block: Any) -> Block:
    mixer: Mixer
    if block.is_attention_layer:
        module = block.self_attn
        mixer = _attention(module, norms=(norm(module.q_layernorm), norm(module.k_layernorm), None))
    else:
        mixer = GatedConvolution(
            projections=(linear(block.conv.in_proj),),
            convolution=parts.convolution(block.conv.conv, IDENTITY),
            output=linear(block.conv.out_proj),
        )
    mlp = block.feed_forward
    local = parts.feed_forward(mlp.w1, mlp.w3, mlp.w2, function="silu")
    return _wired(block, mixer, ("operator_norm", "", "ffn_norm", ""), local)


_BY_PREFIX: dict[Callable[[Any], Block], str] = {
    _llama: "Llama Mistral Ministral Mixtral Qwen2 Qwen2Moe Qwen3 Qwen3Moe SmolLM3 Granite Gemma",
    _granite_moe: "GraniteMoe",
    _phi3: "Phi3",
    _gpt_oss: "GptOss",
    _sandwich: "Olmo2 Olmo3 Gemma3",
    _gemma2: "Gemma2",
    _gemma4: "Gemma4Text Gemma4UnifiedText",
    _qwen3_5: "Qwen3Next Qwen3_5 Qwen3_5Moe",
    _qwen4: "Qwen4Text Qwen4MoeText",
    _lfm2: "Lfm2",
}
DECODERS = {
    f"{prefix}DecoderLayer": family
    for family, prefixes in _BY_PREFIX.items()
    for prefix in prefixes.split()
}
