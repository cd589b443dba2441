from dataclasses import replace

import filelock
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import treeproj_fast as tp
from tests.shared_data import GOLDEN
from treeproj_fast.kernels import matmul
from treeproj_fast.models.checkpoints import load_checkpoint
from treeproj_fast.studies.optimising import learning_rate, training_batches
from treeproj_fast.studies.presets import Recipe
from treeproj_fast.studies.tasks import load_task
from treeproj_fast.studies.training import encode, history, run_checkpoints, tokenizers, train
from treeproj_fast.studies.transformer import MASK, MaskedModel, Seq2Seq

TINY = Recipe(
    decoder_depth=1, width=32, heads=4, hidden=32, steps=9, every=3, batch=16, rate=1e-2, warmup=2
)


@pytest.fixture(scope="module")
def task(toy_data):
    return load_task("cogs", toy_data)


def _as_torch(layer):
    """The same weights in torch's own decoder layer."""
    twin = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True).eval()
    state = {key: value for key, value in layer.state_dict().items() if "attn" not in key}
    for name in ("self_attn", "multihead_attn"):
        ours = getattr(layer, name)
        key, value = ours.data_to_kv.weight.view(4, 2, 8, 32).transpose(0, 1).flatten(1, 2)
        state[f"{name}.in_proj_weight"] = torch.cat([ours.data_to_q.weight, key, value])
        state[f"{name}.out_proj.weight"] = ours.multi_head_merge.weight
        state[f"{name}.in_proj_bias"] = torch.zeros(96)
        state[f"{name}.out_proj.bias"] = torch.zeros(32)
    twin.load_state_dict(state)
    return twin


def test_the_authors_decoder_loads_and_agrees_with_torchs():
    state = load_file(GOLDEN / "encoder.safetensors")
    model = Seq2Seq.from_state_dict(state, heads=4)
    assert model.paper_state().keys() == state.keys() - {"int_seq"}
    generator = torch.Generator().manual_seed(0)
    memory = torch.randn(2, 5, 32, generator=generator)
    ids = torch.randint(8, (2, 6), generator=generator)
    keep = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    states = state["output_embedding.weight"][ids] * 32**0.5 + state["pos.pe"][:, :6]
    for layer in model.decoder.trafo["decoder"]["layers"]:
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        states = _as_torch(layer)(states, memory, future, memory_key_padding_mask=~keep)
    expected = states @ state["output_embedding.weight"].T + state["output_map.bias"]
    torch.testing.assert_close(model.decoder(ids, memory, keep), expected)
    cache = {}
    stepwise = [model.decoder(part, memory, keep, cache) for part in ids.split([1, 3, 2], 1)]
    torch.testing.assert_close(torch.cat(stepwise, 1), expected)


def test_a_run_learns_and_its_accuracy_is_that_of_greedy_decoding(task, tmp_path):
    records = train(task, replace(TINY, steps=120, every=30, dropout=0), tmp_path)
    assert records == history(tmp_path)
    assert records[0]["in_domain"] == 0 and records[-1]["in_domain"] >= 60
    pairs = encode(task.val, *tokenizers(task))
    for record, folder in zip(records, run_checkpoints(tmp_path), strict=True):
        model, right = Seq2Seq.from_state_dict(load_checkpoint(folder).state, heads=4), 0
        for source, target in pairs:
            keep = torch.ones(1, len(source), dtype=torch.bool)
            memory = model.encoder.encoder_only(torch.tensor([source]), ~keep)
            written = [model.decoder.boundary]
            for _ in target:
                written.append(
                    int(model.decoder(torch.tensor([written]), memory, keep)[0, -1].argmax())
                )
            right += written[1:] == target
        assert record["in_domain"] == pytest.approx(100 * right / len(pairs))
    projector = tp.Projector.from_pretrained(tmp_path / "step-120")
    assert len(projector.parse(task.trees)) == 20 and projector.route.name == "native"


@pytest.mark.parametrize("objective", ["seq2seq", "masked"])
def test_an_interrupted_run_resumes_to_the_same_weights(task, tmp_path, objective):
    def interrupt(record):
        if record["step"] in (0, 6):
            raise KeyboardInterrupt

    recipe, before = replace(TINY, objective=objective), torch.get_rng_state()
    whole = train(task, recipe, tmp_path / "whole")
    assert torch.equal(torch.get_rng_state(), before)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(task, recipe, tmp_path / "parts", report=interrupt)
    parts = train(task, recipe, tmp_path / "parts")
    assert [record["loss"] for record in parts] == [record["loss"] for record in whole]
    one, other = (load_checkpoint(tmp_path / run / "step-9").state for run in ("whole", "parts"))
    assert all(torch.equal(one[key], other[key]) for key in one)
    assert train(task, recipe, tmp_path / "parts", report=pytest.fail) == parts
    assert train(task, replace(recipe, seed=1), tmp_path / "other")[-1]["loss"] != whole[-1]["loss"]


@pytest.mark.parametrize("name", ["weights.safetensors", "trainer.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_checkpoint_is_named_and_trained_again(task, tmp_path, caplog, name, cut):
    def interrupt(record):
        if record["step"] == 6:
            raise KeyboardInterrupt

    def damage(path):
        data = path.read_bytes()
        path.write_bytes(data[:-40] if cut else data[:-80] + bytes(40) + data[-40:])

    train(task, TINY, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(task, TINY, tmp_path / "parts", report=interrupt)
    damage(tmp_path / "parts/step-6" / name)
    assert [r["step"] for r in train(task, TINY, tmp_path / "parts")] == [0, 3, 6, 9]
    assert f"step-6/{name} is damaged" in caplog.text
    for step in 6, 9:
        one, other = (
            load_checkpoint(tmp_path / run / f"step-{step}") for run in ("whole", "parts")
        )
        torch.testing.assert_close(one.state, other.state, atol=0, rtol=0)
    assert not list(tmp_path.rglob("trainer.safetensors"))
    damage(tmp_path / "parts/step-9/weights.safetensors")
    with pytest.raises(ValueError, match=r"step-9/weights.safetensors is damaged"):
        train(task, TINY, tmp_path / "parts")


def test_bf16_training_follows_float32_and_keeps_float32_weights(task, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "bf16_pays", lambda device: True)
    recipe = replace(TINY, dropout=0)
    full, rough = (
        train(task, replace(recipe, precision=name), tmp_path / name, device="cpu")[-1]["loss"]
        for name in ("fp32", "bf16")
    )
    assert rough != full and rough == pytest.approx(full, rel=0.05)
    state = load_checkpoint(tmp_path / "bf16" / "step-9").state
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}


def test_a_folder_serves_one_run(task, tmp_path):
    train(task, TINY, tmp_path)
    with pytest.raises(ValueError, match="depth 2, not 4"):
        train(task, replace(TINY, depth=4), tmp_path)
    with pytest.raises(ValueError, match="holds a run with data"):
        train(replace(task, train=task.train[1:]), TINY, tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="another process"):
        train(task, TINY, tmp_path)


def test_masking_hides_15_percent_of_the_words_and_no_special_token():
    model, given = MaskedModel(tp.PaperEncoder(9, 1, 8, 2, 8, positions=12)), []
    model.encoder.input_embedding.register_forward_pre_hook(lambda _, ids: given.append(ids[0]))
    torch.manual_seed(0)
    _, targets = model([([10, *range(1, 9), 9], [])] * 1000)
    masked = given[0] == MASK
    assert not masked[:, [0, -1]].any() and masked.sum() / 8000 == pytest.approx(0.15, abs=0.015)
    assert torch.equal(targets[:, 0], masked.nonzero()[:, 1])


def test_an_epoch_holds_each_example_once():
    batches = training_batches([index % 7 for index in range(100)], 3, seed=0)
    assert sorted(index for _ in range(34) for index in next(batches)) == list(range(100))


def test_the_papers_schedule():
    rates = [learning_rate(Recipe(), step) for step in (2500, 5000, 52_501)]
    assert rates == pytest.approx([5e-5, 1e-4, 5e-5])


@pytest.mark.parametrize(
    "field",
    [
        {"steps": 0},
        {"width": 100},
        {"objective": "lm"},
        {"rate": float("nan")},
        {"precision": "fp8"},
    ],
)
def test_a_bad_recipe_is_refused(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        Recipe(**field)


def test_a_tree_loss_raises_the_tree_score(task, tmp_path):
    scores = []
    for weight in (0.0, 3.0):
        train(task, replace(TINY, tree_loss=weight), tmp_path / str(weight), device="cpu")
        projector = tp.Projector.from_pretrained(tmp_path / str(weight) / "step-9", device="cpu")
        scores.append(tp.t_score(projector.project(task.trees)))
    assert scores[1] > 1.5 * scores[0]
