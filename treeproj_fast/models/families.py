"""Maps the blocks of known architectures to their description, without copying a weight."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treeproj_fast.models.blocks import ACTIVATIONS, Block, Description, Linear, Norm, Slot
from treeproj_fast.models.stored import is_plain

_LIBRARIES = ("torch.nn.", "transformers.")
_PAPER_PARTS = {"self_attn", "linear1", "linear2", "norm1", "norm2"}


class NotNativeError(Exception):
    """Why the native kernels cannot stand in for a model's own code."""


def describe(blocks: Sequence[nn.Module], head: Sequence[nn.Module]) -> Description:
    final = [_norm(module) for module in head if type(module) not in (nn.Dropout, nn.Identity)]
    return Description([_block(block) for block in blocks], final)


def _block(block: nn.Module) -> Block:
    name = type(block).__name__
    if name in _FAMILIES and _is_stock(block):
        for module in block.modules():
            _require_stock(module)
        return _FAMILIES[name](block)
    if block._modules.keys() >= _PAPER_PARTS and hasattr(block.self_attn, "data_to_kv"):
        return _paper(block)
    raise NotNativeError(f"{name} is not a block that the kernels know")


def _is_stock(module: nn.Module) -> bool:
    origins = type(module).__module__, type(module).forward.__module__
    return all(origin.startswith(_LIBRARIES) for origin in origins)


def _require_stock(module: nn.Module) -> None:
    if not _is_stock(module) or hasattr(module, "parametrizations"):
        kind = type(module)
        raise NotNativeError(f"a block holds a custom module, {kind.__module__}.{kind.__name__}")


def _vector(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().float()


def _linear(module: Any) -> Linear:
    _require_stock(module)
    if not is_plain(module.weight):
        raise NotNativeError("its weights are quantised or offloaded")
    weight = module.weight.detach()
    if type(module).__name__ not in ("Linear", "NonDynamicallyQuantizableLinear", "Conv1D"):
        raise NotNativeError(f"{type(module).__name__} is not a plain linear layer")
    return Linear(weight if isinstance(module, nn.Linear) else weight.t(), _vector(module.bias))


def _norm(module: Any) -> Norm:
    _require_stock(module)
    if isinstance(module, nn.LayerNorm):
        return Norm(_vector(module.weight), _vector(module.bias), module.eps, centred=True)
    if hasattr(module, "variance_epsilon"):
        return Norm(_vector(module.weight), None, module.variance_epsilon, centred=False)
    raise NotNativeError(f"{type(module).__name__} is not a norm that the kernels know")


def _activation(function: Callable[[Tensor], Tensor]) -> int:
    if isinstance(function, nn.Module) and function._parameters:
        raise NotNativeError("the activation function has weights")
    index = _identify(function)
    if index is None:
        raise NotNativeError(f"{function} is not an activation that the kernels know")
    return index


@functools.lru_cache(maxsize=256)
def _identify(function: Callable[[Tensor], Tensor]) -> int | None:
    """Activations go by many names, so they are told by their values."""
    x = torch.tensor([-30.0, -3.0, -2.0, -0.5, 0.5, 2.5, 30.0], device="cpu")
    found = function(x.clone())
    matches = (torch.allclose(found, known(x), atol=2e-6, rtol=1e-6) for known in ACTIVATIONS)
    return next((index for index, match in enumerate(matches) if match), None)


def _separate(query: Any, key: Any, value: Any, head_size: int) -> dict[str, Any]:
    projections = _linear(query), _linear(key), _linear(value)
    return {
        "projections": projections,
        "slots": tuple(Slot(index, 0, head_size) for index in range(3)),
        "heads": len(projections[0].weight) // head_size,
        "key_heads": len(projections[1].weight) // head_size,
        "head_size": head_size,
    }


def _fused(projection: Linear, head_size: int, *, by_head: bool) -> dict[str, Any]:
    """One product for Q, K and V, laid out one after another or alternating ``by_head``."""
    heads = len(projection.weight) // (3 * head_size)
    step, stride = (head_size, 3 * head_size) if by_head else (heads * head_size, head_size)
    return {
        "projections": (projection,),
        "slots": tuple(Slot(0, index * step, stride) for index in range(3)),
        "heads": heads,
        "key_heads": heads,
        "head_size": head_size,
    }


def _feed_forward(up: Any, function: Any, down: Any, norm: Any) -> dict[str, Any]:
    return {
        "up": _linear(up),
        "activation": _activation(function),
        "down": _linear(down),
        "feed_forward_norm": _norm(norm),
    }


def _bert(block: Any) -> Block:
    attention, merge = block.attention.self, block.attention.output
    inner, outer = block.intermediate, block.output
    size = attention.attention_head_size
    return Block(
        "post",
        **_separate(attention.query, attention.key, attention.value, size),
        scale=size**-0.5,
        output=_linear(merge.dense),
        attention_norm=_norm(merge.LayerNorm),
        **_feed_forward(inner.dense, inner.intermediate_act_fn, outer.dense, outer.LayerNorm),
    )


def _distilbert(block: Any) -> Block:
    attention, ffn = block.attention, block.ffn
    size = attention.attention_head_size
    return Block(
        "post",
        **_separate(attention.q_lin, attention.k_lin, attention.v_lin, size),
        scale=size**-0.5,
        output=_linear(attention.out_lin),
        attention_norm=_norm(block.sa_layer_norm),
        **_feed_forward(ffn.lin1, ffn.activation, ffn.lin2, block.output_layer_norm),
    )


def _bart(block: Any) -> Block:
    attention = block.self_attn
    return Block(
        "post",
        **_separate(attention.q_proj, attention.k_proj, attention.v_proj, attention.head_dim),
        scale=attention.scaling,
        output=_linear(attention.out_proj),
        attention_norm=_norm(block.self_attn_layer_norm),
        **_feed_forward(block.fc1, block.activation_fn, block.fc2, block.final_layer_norm),
    )


def _t5(block: Any) -> Block:
    first, last = block.layer[0], block.layer[-1]
    attention, dense = first.SelfAttention, last.DenseReluDense
    gated = hasattr(dense, "wi_1")
    return Block(
        "pre",
        **_separate(attention.q, attention.k, attention.v, attention.key_value_proj_dim),
        scale=1.0,
        output=_linear(attention.o),
        attention_norm=_norm(first.layer_norm),
        **_feed_forward(dense.wi_0 if gated else dense.wi, dense.act, dense.wo, last.layer_norm),
        gated_up=_linear(dense.wi_1) if gated else None,
        relative_bias=attention.compute_bias if attention.has_relative_attention_bias else None,
    )


def _gpt2(block: Any) -> Block:
    attention, mlp = block.attn, block.mlp
    scale = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    if attention.scale_attn_by_inverse_layer_idx:
        scale /= attention.layer_idx + 1
    return Block(
        "pre",
        **_fused(_linear(attention.c_attn), attention.head_dim, by_head=False),
        scale=scale,
        output=_linear(attention.c_proj),
        attention_norm=_norm(block.ln_1),
        **_feed_forward(mlp.c_fc, mlp.act, mlp.c_proj, block.ln_2),
    )


def _neox(block: Any) -> Block:
    attention, mlp = block.attention, block.mlp
    norm = block.post_attention_layernorm
    return Block(
        "parallel" if block.use_parallel_residual else "pre",
        **_fused(_linear(attention.query_key_value), attention.head_size, by_head=True),
        scale=attention.scaling,
        output=_linear(attention.dense),
        attention_norm=_norm(block.input_layernorm),
        **_feed_forward(mlp.dense_h_to_4h, mlp.act, mlp.dense_4h_to_h, norm),
    )


def _llama(block: Any) -> Block:
    attention, mlp = block.self_attn, block.mlp
    return Block(
        "pre",
        **_separate(attention.q_proj, attention.k_proj, attention.v_proj, attention.head_dim),
        scale=attention.scaling,
        output=_linear(attention.o_proj),
        attention_norm=_norm(block.input_layernorm),
        **_feed_forward(mlp.gate_proj, mlp.act_fn, mlp.down_proj, block.post_attention_layernorm),
        gated_up=_linear(mlp.up_proj),
    )


def _torch(block: Any) -> Block:
    attention = block.self_attn
    projection = Linear(attention.in_proj_weight.detach(), _vector(attention.in_proj_bias))
    return Block(
        "pre" if block.norm_first else "post",
        **_fused(projection, attention.head_dim, by_head=False),
        scale=attention.head_dim**-0.5,
        output=_linear(attention.out_proj),
        attention_norm=_norm(block.norm1),
        **_feed_forward(block.linear1, block.activation, block.linear2, block.norm2),
    )


def _paper(block: Any) -> Block:
    """The authors' layer is known by its attribute names: users hold their own copies of it."""
    attention = block.self_attn
    query, key_value = _linear(attention.data_to_q), _linear(attention.data_to_kv)
    size = len(query.weight) // attention.n_heads
    described = Block(
        "post",
        projections=(query, key_value),
        slots=(Slot(0, 0, size), Slot(1, 0, 2 * size), Slot(1, size, 2 * size)),
        heads=attention.n_heads,
        key_heads=attention.n_heads,
        head_size=size,
        scale=size**-0.5,
        output=_linear(attention.multi_head_merge),
        attention_norm=_norm(block.norm1),
        **_feed_forward(
            block.linear1, getattr(block, "activation", torch.relu), block.linear2, block.norm2
        ),
    )
    # A further weight could be zero now, and so escape the check against encoder_only.
    parts = [*described.linears, described.attention_norm[:2], described.feed_forward_norm[:2]]
    if sum(t is not None for part in parts for t in part) != len(list(block.parameters())):
        raise NotNativeError(f"{type(block).__name__} has weights beyond the paper's layer")
    return described


_FAMILIES: dict[str, Callable[[Any], Block]] = {
    **dict.fromkeys(["BertLayer", "RobertaLayer", "XLMRobertaLayer"], _bert),
    **dict.fromkeys(["CamembertLayer", "ElectraLayer"], _bert),
    "TransformerBlock": _distilbert,
    "BartEncoderLayer": _bart,
    **dict.fromkeys(["T5Block", "MT5Block"], _t5),
    "GPT2Block": _gpt2,
    "GPTNeoXLayer": _neox,
    **dict.fromkeys(["LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer"], _llama),
    "TransformerEncoderLayer": _torch,
}
