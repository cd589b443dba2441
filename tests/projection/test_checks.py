"""Each call is checked against the model as it is then, whatever came before."""

import copy
import dataclasses

import pytest
import torch

import treeproj_fast as tp
from tests.projection import catalogue, tiny
from tests.projection.test_live_models import TOKENIZER, Contract, check, paper_encoder
from treeproj_fast.kernels import agreement
from treeproj_fast.projection.native.passes import NativePasses


@pytest.mark.parametrize("model_type", ["umt5", "qwen3_5_text"])
def test_reading_the_route_first_changes_nothing(model_type):
    model = catalogue.build(model_type)
    expected = tp.Projector(copy.deepcopy(model), TOKENIZER).charts(["a b c d e"], 1)
    projector = tp.Projector(model, TOKENIZER)
    assert projector.route.name
    torch.testing.assert_close(projector.charts(["a b c d e"], 1), expected, atol=0, rtol=0)


def test_a_window_set_after_a_call_is_honoured():
    options = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 4}
    model = tiny.hugging_face("qwen2", num_key_value_heads=2, **options)
    projector = check(model, "native")
    before = projector.charts(tiny.SENTENCES)[-1]
    model.config.layer_types[:] = ["sliding_attention"] * 4
    model.has_sliding_layers = True
    states = tiny.hugging_face_forward(model)
    tiny.assert_charts_equal_definition(projector, states, tiny.SENTENCES, 2)
    assert (projector.charts(tiny.SENTENCES)[-1] - before).abs().max() > 1e-2


@pytest.mark.parametrize("sentences", [tiny.SENTENCES, tiny.SENTENCES[2:3]])
def test_a_patched_attention_function_is_honoured(monkeypatch, sentences):
    from transformers.models.bert import modeling_bert

    model = tiny.hugging_face("bert", attention="eager")
    projector, stock = check(model, "native"), modeling_bert.eager_attention_forward

    def sharper(module, query, *rest, **options):
        return stock(module, 3 * query, *rest, **options)

    monkeypatch.setattr(modeling_bert, "eager_attention_forward", sharper)
    tiny.assert_charts_equal_definition(projector, tiny.hugging_face_forward(model), sentences, 2)
    assert projector.route.name == "gathered"


def test_a_mask_that_stops_taking_effect_is_refused(monkeypatch):
    from transformers.models.bert import modeling_bert

    model = tiny.hugging_face("bert", attention="eager")
    projector, stock = check(model, "native"), modeling_bert.eager_attention_forward

    def unmasked(module, query, key, value, mask, **options):
        return stock(module, query, key, value, None, **options)

    monkeypatch.setattr(modeling_bert, "eager_attention_forward", unmasked)
    with pytest.raises(tp.UnsupportedModelError, match="does not take effect"):
        projector.charts(tiny.SENTENCES)


@pytest.mark.parametrize("causal", [False, True])
def test_a_change_of_direction_is_honoured(causal):
    model = paper_encoder()
    for layer in model.layers:
        layer.causal = not causal
    projector = check(model, "native", tiny.contract_forward(model))
    for layer in model.layers:
        layer.causal = causal
    check(model, "native", tiny.contract_forward(model), projector)


def test_a_repeated_word_does_not_hide_a_change(monkeypatch):
    from transformers.models.llama import modeling_llama

    model = tiny.hugging_face("llama", attention="eager", num_key_value_heads=2)
    stock = modeling_llama.eager_attention_forward

    def sharper(module, query, *rest, **options):
        return stock(module, 3 * query, *rest, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    projector = tp.Projector(model, tiny.toy_tokenizer(prefix=(), suffix=()))
    sentences = ["a " * 9, "a b c d e"]
    tiny.assert_charts_equal_definition(projector, tiny.hugging_face_forward(model), sentences, 2)


def test_an_activated_lora_is_honoured():
    peft = pytest.importorskip("peft")
    import transformers

    base = tiny.hugging_face("llama", num_key_value_heads=2)
    model = tiny.randomised(transformers.LlamaForCausalLM(base.config))
    plain = tp.Projector(model, TOKENIZER).charts(tiny.SENTENCES[2:])
    invocation = TOKENIZER("the slow", add_special_tokens=False)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["v_proj", "up_proj"],
        alora_invocation_tokens=invocation,
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(model, config).eval()

    class Wrapper(torch.nn.Module):
        config = model.config

        def forward(self, ids, attention_mask, **options):
            found = self.adapted(
                input_ids=ids, attention_mask=attention_mask, output_hidden_states=True
            )
            return (found.hidden_states[-1],)

    wrapper = Wrapper()
    wrapper.adapted = adapted
    projector = check(adapted, "whole", tiny.hugging_face_forward(wrapper))
    invoked, other = projector.charts(tiny.SENTENCES[2:])
    assert (invoked - plain[0]).abs().max() > 1e-3
    torch.testing.assert_close(other, plain[1], atol=1e-6, rtol=0)


@pytest.mark.parametrize("hooked", [False, True])
def test_longrope_gives_each_sentence_the_tables_of_its_own_length(hooked):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [8.0] * 4,
        "original_max_position_embeddings": 10,
    }
    model = tiny.hugging_face("llama", num_key_value_heads=2, rope_parameters=rope)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    # The third sentence passes the limit only by its last special token.
    check(model, "whole" if hooked else "native")


def test_blocks_may_return_an_object():
    @dataclasses.dataclass
    class Gated:
        states: torch.Tensor
        gates: torch.Tensor | None = None

    class Layer(type(paper_encoder().layers[0])):
        def forward(self, states, hidden_keys=None):
            return Gated(0.5 * super().forward(states, hidden_keys) + 0.5 * states)

    encoder = paper_encoder()
    for layer in encoder.layers:
        layer.__class__ = Layer

    def encoder_only(ids, mask, layer_id=-1):
        states = encoder.input_embedding(ids) + encoder.pos.pe[:, : ids.shape[1]]
        for index, layer in enumerate(encoder.layers[: layer_id + 1 or None]):
            states = layer(states, mask[index] if isinstance(mask, list) else mask).states
        return states

    model = Contract(encoder, opaque=False)
    model.encoder_only = encoder_only
    projector = check(model, "gathered", tiny.contract_forward(model))
    tree = tp.TreeProjection(model, TOKENIZER)("the kettle sang", 1)
    assert (tree == (("the", "kettle"), "sang")) == (
        (0, 1) in projector.parse(["the kettle sang"], 1)[0].spans()
    )


def test_any_failure_of_a_fast_route_means_the_next(monkeypatch):
    def broken(*_):
        raise KeyError("no such part")

    monkeypatch.setattr(NativePasses, "run", broken)
    projector = check(tiny.hugging_face("bert"), "gathered")
    assert "not native: it fails (KeyError: 'no such part')" in projector.route.reason


def test_the_gpu_check_reads_either_way_of_setting_tf32(monkeypatch):
    monkeypatch.setattr(agreement, "_checked", set())
    monkeypatch.setattr(agreement.kernels, "gpu_obstacle", lambda index: "")

    def small_case(device):
        return [torch.tensor(1.01 if device.type == "cuda" else 1.0)]

    with torch.backends.flags(fp32_precision="tf32"):
        agreement.require_agreement("rounded", torch.device("cuda"), small_case)
    with torch.backends.flags(fp32_precision="ieee"), pytest.raises(RuntimeError, match="differ"):
        agreement.require_agreement("exact", torch.device("cuda"), small_case)
