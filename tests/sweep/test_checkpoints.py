import json

import pytest
import torch
from safetensors.torch import load_file

from tests.projection.tiny import SENTENCES, randomised
from tests.shared_data import GOLDEN
from treeproj_fast import PaperEncoder, Projector, SentenceError
from treeproj_fast.models import checkpoints
from treeproj_fast.models.checkpoints import WordTokenizer, load_checkpoint, save_checkpoint
from treeproj_fast.studies.transformer import Seq2Seq

TOKENIZER = WordTokenizer.from_sentences(SENTENCES)


@pytest.fixture
def model():
    return randomised(PaperEncoder(len(TOKENIZER.vocabulary), 2, 16, 2, 32, causal=True))


def test_a_saved_folder_projects_like_the_live_model(model, tmp_path):
    state = model.state_dict() | {"output_map.weight": model.input_embedding.weight}
    moments = {"moment": torch.arange(3.0)}
    options = {"heads": 2, "causal": True, "extra": {"step": 7}, "trainer_tensors": moments}
    folder = save_checkpoint(tmp_path / "a" / "b", state, TOKENIZER.vocabulary, **options)
    expected = Projector(model, TOKENIZER).project(SENTENCES)
    assert Projector.from_pretrained(folder, device="cpu").project(SENTENCES) == expected
    assert load_checkpoint(folder).extra == {"step": 7}
    assert load_checkpoint(folder).state.keys() == state.keys()
    assert checkpoints.load_trainer_tensors(folder)["moment"].tolist() == [0, 1, 2]


def test_tokens_are_numbered_as_the_authors_number_them():
    tokenizer = WordTokenizer.from_sentences(["b well-worn", "A b."])
    assert tokenizer.vocabulary == ("<pad>", "-", ".", "A", "b", "well", "worn")
    assert tokenizer("A well-worn") == [8, 3, 5, 1, 6, 7]
    assert WordTokenizer(["<pad>", "<unk>", "a"], False)("a z <pad>", False) == [2, 1, 1]


def test_an_unknown_word_is_named(model):
    good, bad = Projector(model, TOKENIZER).tokenize(["the kettle", "the zebra"])
    assert good.words == ("the", "kettle")
    assert isinstance(bad, SentenceError) and "'zebra'" in bad.reason


def test_a_failed_save_leaves_the_earlier_checkpoint(model, tmp_path):
    def save(folder, **extra):
        save_checkpoint(folder, model.state_dict(), TOKENIZER, heads=2, extra=extra)

    save(tmp_path / "last", step=1)
    save(tmp_path / "last", step=2)
    with pytest.raises(TypeError):
        save(tmp_path / "last", step=object())
    assert load_checkpoint(tmp_path / "last").extra == {"step": 2}
    with pytest.raises(ValueError, match="not a checkpoint"):
        save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["last"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"heads": 0}, ">= 1.*heads"),
        ({"heads": 3}, "3 heads"),
        ({"vocabulary": ["a"]}, "this one has 1"),
        ({"vocabulary": 3}, "checkpoint.json is damaged.*vocabulary"),
    ],
)
def test_a_wrong_description_is_refused(model, tmp_path, change, message):
    path = save_checkpoint(tmp_path / "c", model.state_dict(), TOKENIZER, heads=2)
    description = path / "checkpoint.json"
    description.write_text(
        json.dumps(json.loads(description.read_text()) | change | {"checksum": None})
    )
    with pytest.raises(ValueError, match=message):
        Projector.from_pretrained(path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_state_dicts_load_and_their_code_is_not_run(model, tmp_path):
    path = tmp_path / "checkpoint_1000.pickle"
    torch.save(model.state_dict(), path)
    loaded = checkpoints.load_state_dict(path, TOKENIZER, heads=2, causal=True).encoder()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="no vocabulary"):
        Projector.from_pretrained(path)
    torch.save({"weight": Payload(tmp_path / "ran")}, path)
    with pytest.raises(ValueError, match="more than tensors"):
        checkpoints.load_state_dict(path, TOKENIZER)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["encoder", "causal"])
def test_the_keys_decide_the_mask_and_the_heads_are_required(name, tmp_path):
    path, recorded = (
        GOLDEN / f"{name}.safetensors",
        json.loads((GOLDEN / f"{name}.json").read_text()),
    )
    state, heads = load_file(path), recorded["heads"]
    words = WordTokenizer(list(map(str, range(len(state["input_embedding.weight"]) - 2))))
    models = [
        PaperEncoder.from_state_dict(state, heads),
        checkpoints.load_state_dict(path, words, heads=heads).encoder(),
        load_checkpoint(save_checkpoint(tmp_path / "c", state, words, heads=heads)).encoder(),
    ]
    assert {layer.causal for model in models for layer in model.layers} == {recorded["causal"]}
    for read in PaperEncoder.from_state_dict, Seq2Seq.from_state_dict:
        with pytest.raises(ValueError, match=r"give heads.*8 whatever --n_heads.*transformers-hg"):
            read(state)
    with pytest.raises(ValueError, match="give heads"):
        checkpoints.load_state_dict(path, words)


def test_what_the_keys_leave_open_or_add_is_refused(model):
    with pytest.raises(ValueError, match="give causal"):
        PaperEncoder.from_state_dict(model.state_dict(), 2)
    gated = model.state_dict() | {"trafo.encoder.layers.0.self_attn.gate": torch.ones(2)}
    with pytest.raises(ValueError, match=r"has no .*gate"):
        PaperEncoder.from_state_dict(gated, 2, causal=False)


def test_zeroed_weights_are_refused_by_name(model, tmp_path):
    path = (
        save_checkpoint(tmp_path / "c", model.state_dict(), TOKENIZER, heads=2)
        / "weights.safetensors"
    )
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ValueError, match=r"weights.safetensors is damaged"):
        Projector.from_pretrained(path.parent)
