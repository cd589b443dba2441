"""A model's folder under two writers, and with a damaged checkpoint."""

import shutil
from dataclasses import replace

import pytest
import torch

from tests.grammar import toy
from tests.grammar.test_version1 import KILLED, STORED
from treeproj_fast.grammar import Grammar, Settings, Tagger, train_grammar, train_tagger
from treeproj_fast.trees import read_trees

TREES = toy.treebank(8)
SMALL = Settings(members=1, components=2, dimensions=2, epochs=2, embedding=4)
TASKS = pytest.mark.parametrize(
    ("train", "data", "kind"),
    [(train_grammar, TREES, Grammar), (train_tagger, toy.tagged(TREES), Tagger)],
    ids=["grammar", "tagger"],
)


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@TASKS
def test_a_second_writer_is_refused_and_the_first_keeps_its_model(train, data, kind, tmp_path):
    other, out, refusals = train(data, None, replace(SMALL, seed=1)), tmp_path / "new", []

    def intrude(line):
        if not line.startswith("epoch"):
            return
        for write in (lambda: train(data, out=out, overwrite=True), lambda: other.save(out)):
            with pytest.raises(ValueError, match="another training or save is writing") as refusal:
                write()
            refusals.append(refusal)

    first = train(data, None, SMALL, out=out, report=intrude)
    assert len(refusals) == 4
    with pytest.raises(ValueError, match="already holds a model"):
        train(data, None, SMALL, out=out)
    assert_same(kind.load(out), first)


@TASKS
def test_a_damaged_checkpoint_is_named_and_never_used(train, data, kind, tmp_path):
    def kill(line):
        if line.startswith("epoch"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, None, SMALL, out=tmp_path, report=kill)
    path = tmp_path / "checkpoint.safetensors"
    whole = path.read_bytes()
    places = [0, 40, whole.index(b"fingerprint") + 20, len(whole) // 2, len(whole) - 400]
    zeroed = [whole[:at] + bytes(400) + whole[at + 400 :] for at in places]
    for damaged in [*zeroed, b"", whole[:100], whole[:-1]]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"checkpoint.safetensors is damaged.*--overwrite"):
            train(data, None, SMALL, out=tmp_path)
        assert path.read_bytes() == damaged
    train(data, None, SMALL, out=tmp_path, overwrite=True)
    assert_same(kind.load(tmp_path), train(data, None, SMALL))


def test_a_truncated_version_1_checkpoint_is_named(tmp_path):
    folder = shutil.copytree(STORED / "grammar-killed", tmp_path / "run")
    path, trees = folder / "checkpoint.safetensors", read_trees(STORED / "train.mrg")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        train_grammar(trees, trees[:2], KILLED, out=folder)
