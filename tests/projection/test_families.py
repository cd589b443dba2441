"""Today's language models run natively and equal the definition, also after a long prefix."""

import pytest
import torch

import treeproj_fast as tp
from tests.projection import any_model, catalogue, tiny
from treeproj_fast.kernels import halves
from treeproj_fast.models.packed.steps import Steps

WINDOW = {"sliding_window": 5}
SLIDING = ["sliding_attention", "full_attention"] * 2
FAMILIES = [
    ("llama", {}),
    ("qwen3", {}),
    ("qwen3_moe", {}),
    ("qwen2_moe", {}),
    ("qwen3_next", {}),
    ("qwen3_5_text", {}),
    ("qwen3_5_moe_text", {}),
    ("qwen4_text", {"indexer_budget": 64}),
    ("qwen4_moe_text", {"indexer_budget": 64}),
    ("gemma2", {**WINDOW, "attention": "eager", "attn_logit_softcapping": 0.1}),
    ("gemma3_text", {**WINDOW, "layer_types": SLIDING}),
    ("gemma3_text", {**WINDOW, "layer_types": SLIDING, "use_bidirectional_attention": True}),
    ("gemma4_text", {**WINDOW, "layer_types": SLIDING, "num_kv_shared_layers": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "enable_moe_block": True}),
    ("olmo2", {}),
    ("olmo3", WINDOW),
    ("phi3", WINDOW),
    ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
    ("granite", {"residual_multiplier": 0.4, "attention_multiplier": 0.2}),
    ("granitemoe", {"residual_multiplier": 0.4}),
    ("mixtral", WINDOW),
    ("ministral", WINDOW),
    ("gpt_oss", WINDOW),
    ("lfm2", {}),
    ("modernbert", {"local_attention": 6, "mlp_bias": True}),
]
LONG_PREFIX = range(20, 31)


@pytest.mark.parametrize(("model_type", "options"), FAMILIES)
def test_charts_equal_the_definition(default_device, model_type, options):
    model = catalogue.build(model_type, **options)
    states = any_model.forward(catalogue.build(model_type, **options))
    model.to(default_device)

    def on_host(ids, visible, *where):
        return states(ids.cpu(), visible.cpu(), *where)

    for prefix, threshold, layer in [
        ((3,), 0, -1),
        ((3,), 2, -1),
        (LONG_PREFIX, 1, -1),
        (LONG_PREFIX, 2, 2),
    ]:
        projector = tp.Projector(model, tiny.toy_tokenizer(prefix))
        tiny.assert_charts_equal_definition(
            projector, on_host, tiny.SENTENCES[:3], threshold, layer
        )
        assert projector.route.name == "native", projector.route


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_in_halves_give_the_same_charts(default_device, monkeypatch, dtype):
    if not halves.pays_on(default_device):
        pytest.skip("needs a data-centre GPU")
    model = tiny.hugging_face("qwen3", num_key_value_heads=2, head_dim=8).to(default_device, dtype)
    projector = tp.Projector(model, tiny.toy_tokenizer())
    expected = projector.charts(tiny.SENTENCES)
    monkeypatch.setattr(halves, "LEAST_ROWS", 0)
    monkeypatch.setattr(halves, "LEAST_MULTIPLY_ADDS", 0)
    torch.testing.assert_close(projector.charts(tiny.SENTENCES), expected, atol=1e-6, rtol=0)
    assert projector.route.name == "native"


def test_a_shared_prefix_is_computed_once_for_all_groups(monkeypatch):
    rows, enter = [], Steps.enter

    def counting(self, index, state, layout):
        rows.extend([len(state)] * (index == 0))
        return enter(self, index, state, layout)

    monkeypatch.setattr(Steps, "enter", counting)
    tokenizer = tiny.toy_tokenizer(range(5, 95))
    model = tiny.hugging_face("llama", num_key_value_heads=2)
    tp.Projector(model, tokenizer, memory_budget=1 << 18).charts(tiny.SENTENCES)
    assert len(rows) > 3 and [count for count in rows if count >= 90] == [90]
