"""Charts equal the definition on every kind of model, by the route expected."""

import pytest

import treeproj_fast as tp
from tests.projection import tiny

GROUPED = {"num_key_value_heads": 2}
T5 = {
    "d_kv": 8,
    "d_ff": 64,
    "relative_attention_max_distance": 12,
    "relative_attention_num_buckets": 8,
}
DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
GEMMA = {**GROUPED, "head_dim": 8}

ARCHITECTURES = [
    ("bert", "native", {}),
    ("bert", "native", {"attention": "eager", "hidden_act": "relu"}),
    ("bert", "native", {"is_decoder": True}),
    ("bert", "gathered", {"hidden_act": "mish"}),
    ("roberta", "native", {}),
    ("xlm-roberta", "native", {}),
    ("camembert", "native", {}),
    ("electra", "native", {"embedding_size": 16}),
    ("distilbert", "native", {"hidden_dim": 64}),
    ("bart", "native", {"encoder_ffn_dim": 64, "decoder_layers": 1, "decoder_attention_heads": 4}),
    ("t5", "native", T5),
    ("mt5", "native", T5),
    ("gpt2", "native", {}),
    ("gpt2", "native", {"scale_attn_by_inverse_layer_idx": True, "attention": "eager"}),
    ("gpt_neox", "native", {}),
    ("gpt_neox", "native", {"use_parallel_residual": False}),
    ("llama", "native", GROUPED),
    ("llama", "native", {"head_dim": 32, "attention_bias": True, "mlp_bias": True, **GROUPED}),
    ("qwen2", "native", GROUPED),
    ("mistral", "native", GROUPED),
    ("mistral", "native", {**GROUPED, "sliding_window": 12}),
    ("modernbert", "native", {"local_attention": 6, "cls_token_id": 3, "sep_token_id": 4}),
    ("deberta", "masked", DISENTANGLED),
    ("deberta-v2", "masked", {**DISENTANGLED, "position_buckets": 8}),
    ("albert", "gathered", {"embedding_size": 16}),
    ("mpnet", "gathered", {}),
    (
        "mbart",
        "gathered",
        {"encoder_ffn_dim": 64, "decoder_layers": 1, "decoder_attention_heads": 4},
    ),
    ("roformer", "gathered", {"embedding_size": 32}),
    ("gemma", "native", GEMMA),
    ("gemma2", "native", {**GEMMA, "sliding_window": 5}),
    ("gemma3_text", "native", {**GEMMA, "sliding_window": 5}),
    ("qwen3", "native", GEMMA),
    ("opt", "gathered", {"ffn_dim": 64, "word_embed_proj_dim": 16}),
    ("phi", "gathered", {}),
    ("olmo2", "native", GROUPED),
    ("gptj", "gathered", {"rotary_dim": 4}),
    ("falcon", "gathered", {}),
    ("mixtral", "native", {**GROUPED, "num_local_experts": 3}),
    ("umt5", "masked", T5),
    ("gpt_neo", "masked", {"attention_types": [[["global", "local"], 2]], "window_size": 12}),
    ("bloom", "whole", {}),
]


@pytest.mark.parametrize(("model_type", "route", "options"), ARCHITECTURES)
def test_charts_equal_the_definition(default_device, model_type, route, options):
    model = tiny.hugging_face(model_type, **options).to(default_device)
    projector = tp.Projector(model, tiny.toy_tokenizer())
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    states = tiny.hugging_face_forward(encoder)
    for threshold, layer in [(0, -1), (2, -1), (1, 2), (3, 3)]:
        tiny.assert_charts_equal_definition(projector, states, tiny.SENTENCES, threshold, layer)
    assert projector.route.name == route, projector.route


def test_a_model_that_mixes_tokens_by_neither_attention_nor_recurrence_is_refused():
    with pytest.raises(tp.UnsupportedModelError, match="mask"):
        tp.Projector(tiny.hugging_face("fnet"), tiny.toy_tokenizer()).charts(tiny.SENTENCES)
