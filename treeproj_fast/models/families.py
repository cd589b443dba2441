"""Maps the blocks of known architectures to their description."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from treeproj_fast.models import parts
from treeproj_fast.models.blocks import (
    Attention,
    Block,
    Description,
    FeedForward,
    Linear,
    Norm,
    Own,
    Slot,
    Sublayer,
)
from treeproj_fast.models.decoders import DECODERS
from treeproj_fast.models.parts import NotNativeError, feed_forward, fused, linear, norm, separate

_PAPER_PARTS = {"self_attn", "linear1", "linear2", "norm1", "norm2"}


def describe(blocks: Sequence[nn.Module], head: Sequence[nn.Module]) -> Description:
    described = [_block(block) for block in blocks]
    return Description(described, [part for part in map(_head_part, head) if part is not None])


def _head_part(module: nn.Module) -> Norm | Own | None:
    try:
        return norm(module)
    except NotNativeError:
        return Own(module, module, 0)


def _block(block: nn.Module) -> Block:
    name = type(block).__name__
    if name in _FAMILIES and parts.is_stock(block):
        for module in block.modules():
            parts.require_stock(module)
        return _FAMILIES[name](block)
    if block._modules.keys() >= _PAPER_PARTS and hasattr(block.self_attn, "data_to_kv"):
        return _paper(block)
    raise NotNativeError(f"{name} is not a block that the kernels know")


def _post_norm(attention: Attention, first: Any, local: FeedForward, second: Any) -> Block:
    return Block(Sublayer(attention, merged=norm(first)), (Sublayer(local, merged=norm(second)),))


def _pre_norm(
    attention: Attention, first: Any, local: FeedForward, second: Any, parallel: bool = False
) -> Block:
    return Block(Sublayer(attention, norm(first)), (Sublayer(local, norm(second)),), parallel)


def _scaled(layout: dict[str, Any], output: Any, **others: Any) -> Attention:
    usual = {"scale": layout["head_size"] ** -0.5}
    return Attention(**layout | usual | others, output=linear(output))


def _bert(block: Any) -> Block:
    own, merge = block.attention.self, block.attention.output
    inner, outer = block.intermediate, block.output
    attention = _scaled(
        separate(own.query, own.key, own.value, own.attention_head_size), merge.dense
    )
    local = feed_forward(inner.dense, outer.dense, function=inner.intermediate_act_fn)
    return _post_norm(attention, merge.LayerNorm, local, outer.LayerNorm)


def _distilbert(block: Any) -> Block:
    own, ffn = block.attention, block.ffn
    layout = separate(own.q_lin, own.k_lin, own.v_lin, own.attention_head_size)
    attention = _scaled(layout, own.out_lin)
    local = feed_forward(ffn.lin1, ffn.lin2, function=ffn.activation)
    return _post_norm(attention, block.sa_layer_norm, local, block.output_layer_norm)


def _modernbert(block: Any) -> Block:
    own, mlp = block.attn, block.mlp
    attention = _scaled(fused(linear(own.Wqkv), own.head_dim), own.Wo, rotary=True)
    local = feed_forward(mlp.Wi, mlp.Wo, function=mlp.act, fused=True)
    return _pre_norm(attention, block.attn_norm, local, block.mlp_norm)


def _bart(block: Any) -> Block:
    own = block.self_attn
    attention = _scaled(separate(own.q_proj, own.k_proj, own.v_proj, own.head_dim), own.out_proj)
    local = feed_forward(block.fc1, block.fc2, function=block.activation_fn)
    return _post_norm(attention, block.self_attn_layer_norm, local, block.final_layer_norm)


def _t5(block: Any) -> Block:
    first, last = block.layer[0], block.layer[-1]
    own, dense = first.SelfAttention, last.DenseReluDense
    bias = own.compute_bias if own.has_relative_attention_bias else None
    layout = separate(own.q, own.k, own.v, own.key_value_proj_dim)
    attention = _scaled(layout, own.o, scale=1.0, relative_bias=bias)
    ups = (dense.wi_0, dense.wi_1) if hasattr(dense, "wi_1") else (dense.wi,)
    local = feed_forward(*ups, dense.wo, function=dense.act)
    return _pre_norm(attention, first.layer_norm, local, last.layer_norm)


def _gpt2(block: Any) -> Block:
    own, mlp = block.attn, block.mlp
    scale = own.head_dim**-0.5 if own.scale_attn_weights else 1.0
    if own.scale_attn_by_inverse_layer_idx:
        scale /= own.layer_idx + 1
    attention = _scaled(fused(linear(own.c_attn), own.head_dim), own.c_proj, scale=scale)
    local = feed_forward(mlp.c_fc, mlp.c_proj, function=mlp.act)
    return _pre_norm(attention, block.ln_1, local, block.ln_2)


def _neox(block: Any) -> Block:
    own, mlp, size = block.attention, block.mlp, block.attention.head_size
    by_head = tuple(Slot(0, index * size, 3 * size) for index in range(3))
    attention = _scaled(
        fused(linear(own.query_key_value), size), own.dense, slots=by_head, rotary=True
    )
    local = feed_forward(mlp.dense_h_to_4h, mlp.dense_4h_to_h, function=mlp.act)
    second = block.post_attention_layernorm
    return _pre_norm(attention, block.input_layernorm, local, second, block.use_parallel_residual)


def _torch(block: Any) -> Block:
    own = block.self_attn
    projection = Linear(parts.weights(own.in_proj_weight), parts.vector(own.in_proj_bias))
    attention = _scaled(fused(projection, own.head_dim), own.out_proj)
    local = feed_forward(block.linear1, block.linear2, function=block.activation)
    wiring = _pre_norm if block.norm_first else _post_norm
    return wiring(attention, block.norm1, local, block.norm2)


def _paper(block: Any) -> Block:
    """The authors' layer is known by its attribute names: users hold their own copies of it."""
    own = block.self_attn
    query, key_value = linear(own.data_to_q), linear(own.data_to_kv)
    size = query.width // own.n_heads
    layout = {
        "projections": (query, key_value),
        "slots": (Slot(0, 0, size), Slot(1, 0, 2 * size), Slot(1, size, 2 * size)),
        "heads": own.n_heads,
        "key_heads": own.n_heads,
        "head_size": size,
    }
    function = getattr(block, "activation", torch.relu)
    local = feed_forward(block.linear1, block.linear2, function=function)
    # A further weight could be zero now, and so escape the check against encoder_only.
    known = [own.data_to_q, own.data_to_kv, own.multi_head_merge]
    known += [block.linear1, block.linear2, block.norm1, block.norm2]
    if sum(len(list(part.parameters())) for part in known) != len(list(block.parameters())):
        raise NotNativeError(f"{type(block).__name__} has weights beyond the paper's layer")
    return _post_norm(_scaled(layout, own.multi_head_merge), block.norm1, local, block.norm2)


_FAMILIES: dict[str, Callable[[Any], Block]] = {
    **dict.fromkeys(["BertLayer", "RobertaLayer", "XLMRobertaLayer"], _bert),
    **dict.fromkeys(["CamembertLayer", "ElectraLayer"], _bert),
    "TransformerBlock": _distilbert,
    "ModernBertEncoderLayer": _modernbert,
    "BartEncoderLayer": _bart,
    **dict.fromkeys(["T5Block", "MT5Block"], _t5),
    "GPT2Block": _gpt2,
    "GPTNeoXLayer": _neox,
    "TransformerEncoderLayer": _torch,
    **DECODERS,
}
