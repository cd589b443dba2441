"""Training, storing and loading parsers and taggers."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.grammar import toy
from treeproj_fast.grammar import Grammar, Pruning, Settings, Tagger, train_grammar, train_tagger
from treeproj_fast.grammar import fit as loop
from treeproj_fast.grammar.settings import models_for
from treeproj_fast.grammar.tagger.training import accuracy
from treeproj_fast.trees import Tree

TRAIN, TEST = toy.treebank(80), toy.treebank(20, seed=1)
WORDS = [tree.words for tree in TEST]
QUICK = Settings(members=2, epochs=3, batch=8, subtypes=4, dimensions=4, embedding=16)


@pytest.fixture(scope="module")
def grammar():
    return train_grammar(TRAIN, TEST, QUICK)


@pytest.mark.parametrize("model", models_for("grammar"))
def test_each_parser_learns_and_survives_saving(model, tmp_path):
    trained = train_grammar(TRAIN, None, replace(QUICK, model=model), out=tmp_path)
    parses = trained.decode(WORDS)
    right = sum(parse.tree == tree for parse, tree in zip(parses, TEST))
    assert 5 < right < 15 if model == "pcfg" else right == len(TEST)
    assert Grammar.load(tmp_path).decode(WORDS) == parses
    assert sorted(file.suffix for file in tmp_path.glob("[!.]*")) == [".json", ".safetensors"]


@pytest.mark.parametrize("model", models_for("tagger"))
def test_each_tagger_learns_and_survives_saving(model, tmp_path):
    trained = train_tagger(toy.tagged(TRAIN), None, replace(QUICK, model=model), out=tmp_path)
    assert accuracy([tree.tags for tree in TEST], trained.tag(WORDS)) == (100, 100)
    loaded = Tagger.load(tmp_path)
    assert loaded.loss(WORDS, [t.tags for t in TEST]) == trained.loss(WORDS, [t.tags for t in TEST])


def test_words_that_have_one_tag_do_not_drive_the_weights_away():
    tagger = train_tagger(toy.tagged(toy.treebank(1000, clauses=4)), None, Settings(epochs=3))
    assert tagger.members[0].log_weight.abs().max() < 0.5
    assert accuracy([tree.tags for tree in TEST], tagger.tag(WORDS)) == (100, 100)


@pytest.mark.parametrize("train", [train_grammar, train_tagger])
def test_em_never_lowers_the_likelihood(train, monkeypatch):
    monkeypatch.setattr(loop, "EM_STEPS_AN_EPOCH", 1)
    data = TRAIN if train is train_grammar else toy.tagged(TRAIN)
    model = train(data, None, Settings("lvg-g", subtypes=3, epochs=25, decay=0.0, span_model=False))
    # The random start is not a distribution, so its score is no likelihood.
    losses = [epoch["loss"] for epoch in model.history[1:]]
    assert all(later <= earlier + 1e-4 for earlier, later in pairwise(losses))
    assert losses[-1] < losses[0] - 0.3


def test_every_pruning_agrees_with_the_exact_parse(grammar):
    exact = grammar.decode(WORDS, pruning=None)
    for pruning in (Pruning(), Pruning(k_best=20), Pruning(components=1e-3)):
        assert grammar.parse(WORDS, pruning=pruning) == [parse.tree for parse in exact]
    unpruned = grammar.decode(WORDS[:3], pruning=Pruning(0.0))
    assert [p.score for p in unpruned] == pytest.approx([p.score for p in exact[:3]], abs=1e-4)


def test_a_parse_depends_on_neither_its_batch_nor_other_threads(grammar):
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda words: grammar.decode([words])[0], WORDS))
    for one, together in zip(alone, grammar.decode(WORDS)):
        assert one.tree == together.tree
        assert one.score == pytest.approx(together.score, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"model": "lvg-g"}, {"model": "cvg"}, {"components": "auto", "epochs": 5}]
)
def test_a_killed_run_resumes_to_the_same_model(options, tmp_path):
    settings = replace(QUICK, members=1, **options)

    def kill(line):
        if line.startswith("epoch 2/") and "F1" in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_grammar(TRAIN[:30], TEST[:5], settings, out=tmp_path, report=kill)
    with pytest.raises(ValueError, match="unfinished run on other data or settings"):
        train_grammar(TRAIN[:29], TEST[:5], settings, out=tmp_path)
    lines = []
    resumed = train_grammar(TRAIN[:30], TEST[:5], settings, out=tmp_path, report=lines.append)
    assert "resuming after epoch 2" in lines
    whole = train_grammar(TRAIN[:30], TEST[:5], settings)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_best_epoch_is_kept_and_the_callers_random_state_is_left_alone(monkeypatch):
    states, scores = [], iter([50.0, 70.0, 60.0])

    def dev_score(task):
        states.append({k: v.clone() for k, v in task.tagger.state_dict().items()})
        return next(scores)

    monkeypatch.setattr("treeproj_fast.grammar.tagger.training._TaggedText.dev_score", dev_score)
    before = torch.get_rng_state()
    tagger = train_tagger(toy.tagged(TRAIN[:16]), None, QUICK)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(tagger.state_dict(), states[1], rtol=0, atol=0)
    assert not torch.equal(states[1]["members.0.mean"], states[2]["members.0.mean"])


def test_unlabelled_projections_train_a_grammar():
    trees = [
        Tree.from_spans(t.words, sorted(t.spans(), key=lambda s: (s[0], -s[1]))) for t in TRAIN
    ]
    trained = train_grammar([*trees, Tree.from_spans(["yes"], [])], None, replace(QUICK, epochs=8))
    parses = trained.parse([*WORDS, ["no"]])
    assert all(tree.tags is None for tree in parses) and str(parses[-1]) == "(X no)"
    assert sum(a.spans() == b.spans() for a, b in zip(parses, TEST)) >= 15


def test_labels_are_only_labels():
    """A tag may look like a binarisation's symbol, or share its name with a phrase."""
    tree = Tree.from_string("(S (@ @ann) (X (X 你好) (@S ü) (X -LRB-)) (@S (@ 1) (@ 2)))")
    assert train_grammar([tree] * 8, None, QUICK).parse([tree.words]) == [tree]


def test_a_tree_with_three_unaries_is_counted_and_left_out():
    deep = Tree.from_string("(S (A (B (C (NN x)))) (VBD y))")
    with pytest.warns(UserWarning, match="left out 1 of 5 trees .* tree 5"):
        trained = train_grammar([*TRAIN[:4], deep], None, Settings("pcfg"))
    assert trained.log_score([TRAIN[0], deep]).isfinite().tolist() == [True, False]
    with pytest.raises(ValueError, match="no tree to train on"):
        train_grammar([deep])


def test_a_model_is_replaced_only_on_request_and_other_files_stay(grammar, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    grammar.save(tmp_path)
    with pytest.raises(ValueError, match="already holds a model"):
        train_grammar(TRAIN, None, Settings("pcfg"), out=tmp_path)
    train_grammar(TRAIN, None, Settings("pcfg"), out=tmp_path, overwrite=True)
    assert Grammar.load(tmp_path).settings.model == "pcfg"
    assert len(list(tmp_path.glob("[!.]*"))) == 3 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4, from a later release"),
        ({"format": "treeproj-tagger"}, "holds a treeproj-tagger"),
        ({"weights": "../model.json"}, "is damaged"),
        ({"rules": [[0, [99], 1]]}, "cannot load"),
        ({"words": []}, "is damaged"),
        ({"words": [3]}, "is damaged"),
        ({"settings": {"model": "gm-lveg-d"}}, "is damaged"),
        ({"symbols": None}, "is damaged"),
    ],
)
def test_a_damaged_description_is_an_error(grammar, tmp_path, change, message):
    grammar.save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change | {"checksum": None}))
    with pytest.raises(ValueError, match=message):
        Grammar.load(tmp_path)


def test_truncated_weights_are_an_error(grammar, tmp_path):
    grammar.save(tmp_path)
    (weights,) = tmp_path.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ValueError, match="is damaged"):
        Grammar.load(tmp_path)


@pytest.mark.parametrize(
    ("sentences", "message"),
    [
        ("a b", "list of sentences"),
        (["a", " "], "sentence 1 is empty"),
        (["a " * 513], "513 words"),
    ],
)
def test_bad_sentences_are_refused(grammar, sentences, message):
    with pytest.raises(ValueError, match=message):
        grammar.parse(sentences)
    assert grammar.parse([]) == [] == grammar.parse([], pruning=None)
