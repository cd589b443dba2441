"""What commit 998bd9a stored still opens, and gives what that commit gave (``outputs.json``).

Any change to the word features, the smoothing or the networks needs a new version.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.grammar import toy
from treeproj_fast.grammar import Grammar, Pruning, Settings, Tagger, train_grammar, train_tagger
from treeproj_fast.trees import read_trees

STORED = Path(__file__).parent / "version1"
OUTPUTS = json.loads((STORED / "outputs.json").read_text("utf-8"))
TEXT = ["Zoë put 3-D x on THE Bagers", "she knew a bigish nuler on the dog"]
KILLED = Settings(members=1, components=2, dimensions=2, subtypes=2, epochs=2, batch=4, embedding=2)


def check(model, name):
    if isinstance(model, Tagger):
        loss = model.loss(TEXT, [["NN"] * len(line.split()) for line in TEXT])
        assert [model.tag(TEXT), pytest.approx(float(loss.detach()), abs=1e-3)] == OUTPUTS[name]
        return
    text = ["a b b", "b a a b"] if name == "grammar-listed" else TEXT
    parses = model.decode(text, pruning=Pruning()) + model.decode(text, pruning=None)
    assert [[str(p.tree), pytest.approx(p.score, abs=1e-3)] for p in parses] == OUTPUTS[name]


@pytest.mark.parametrize("name", [name for name in OUTPUTS if not name.endswith("killed")])
def test_a_model_gives_the_same_output(name):
    check((Tagger if name.startswith("tagger") else Grammar).load(STORED / name), name)


@pytest.mark.parametrize("name", ["grammar-killed", "tagger-killed"])
def test_a_killed_run_resumes_to_the_same_model(name, tmp_path):
    data, train, lines = read_trees(STORED / "train.mrg"), train_grammar, []
    if name.startswith("tagger"):
        data, train = toy.tagged(data), train_tagger
    folder = shutil.copytree(STORED / name, tmp_path / name)
    check(train(data, data[:2], KILLED, out=folder, report=lines.append, device="cpu"), name)
    assert "resuming after epoch 1" in lines
