"""The control: the same architecture with fresh weights."""

import copy

import pytest
import torch
from torch import nn

import treeproj_fast as tp
from tests.projection import tiny

SIZES = {"depth": 2, "width": 32, "heads": 2, "hidden": 48, "positions": 40, "causal": True}


def stack():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    return tp.Stack(tiny.Embedding(), [layer, copy.deepcopy(layer)], nn.LayerNorm(32))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.out = tiny.hugging_face("bert"), nn.LayerNorm(32)

    def forward(self, ids, attention_mask):
        return self.out(self.inner(ids, attention_mask)[0])


BUILDERS = {
    "bert": lambda: tiny.hugging_face("bert"),
    "llama in bf16": lambda: tiny.hugging_face("llama").bfloat16(),
    "t5": lambda: tiny.hugging_face("t5", d_kv=8, d_ff=64),
    "paper": lambda: tp.PaperEncoder(tiny.VOCABULARY, **SIZES),
    "stack": stack,
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_control_depends_on_the_seed_and_on_no_trained_weight(device, kind):
    models = [tiny.randomised(BUILDERS[kind](), seed).to(device).train() for seed in (0, 1)]
    first, second = (tp.Projector(model, tiny.toy_tokenizer()) for model in models)
    weights, state = copy.deepcopy(models[0].state_dict()), torch.get_rng_state()
    control = first.untrained(3)
    assert torch.equal(torch.get_rng_state(), state) and models[0].training
    torch.testing.assert_close(models[0].state_dict(), weights, atol=0, rtol=0)
    assert {(p.dtype, p.device) for p in control.model.parameters()} == {
        (p.dtype, p.device) for p in models[0].parameters()
    }

    def chart(projector):
        return projector.charts(tiny.SENTENCES[-1:])[0]

    assert torch.equal(chart(control), chart(second.untrained(3)))
    assert not torch.equal(chart(control), chart(first.untrained(4)))
    assert not torch.equal(chart(control), chart(first))


def test_the_weights_are_those_that_the_constructor_draws():
    bert = tiny.hugging_face("bert")
    for model, build in [
        (bert, lambda: type(bert)(bert.config)),
        (tiny.randomised(BUILDERS["paper"]()), BUILDERS["paper"]),
    ]:
        projector = tp.Projector(model, tiny.toy_tokenizer(), memory_budget=10**7, add_bos=False)
        control = projector.untrained(5)
        torch.manual_seed(5)
        expected = tp.Projector(build(), projector.tokenizer).charts(tiny.SENTENCES)
        torch.testing.assert_close(control.charts(tiny.SENTENCES), expected, atol=1e-7, rtol=0)
        assert (control.memory_budget, control.add_bos) == (10**7, False)


def test_an_adapted_or_offloaded_model_has_the_plain_models_control():
    peft, accelerate = pytest.importorskip("peft"), pytest.importorskip("accelerate")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    plain, *others = (
        tp.Projector(change(tiny.hugging_face("llama")), tiny.toy_tokenizer()).untrained().model
        for change in (
            lambda model: model,
            lambda model: peft.get_peft_model(model, lora),
            lambda model: accelerate.cpu_offload(model, torch.device("cpu")),
        )
    )
    for other in others:
        torch.testing.assert_close(other.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_weights_that_cannot_be_drawn_again_are_never_kept():
    model = stack()
    model.embed.scale = nn.Parameter(torch.ones(1))
    with pytest.raises(tp.UnsupportedModelError, match=r"no reset_parameters .* embed\.scale"):
        tp.Projector(model, tiny.toy_tokenizer()).untrained()
    closure = tp.Stack(lambda ids: model.embed(ids), model.blocks)
    with pytest.raises(tp.UnsupportedModelError, match="through a function"):
        tp.Projector(closure, tiny.toy_tokenizer()).untrained()
