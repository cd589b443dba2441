"""The seam between weights and inference: a new member, and tables that outlive a batch."""

import pytest
import torch
from torch import nn

from tests.grammar import toy
from treeproj_fast import kernels
from treeproj_fast.grammar import Grammar, Pruning, Settings, train_grammar, train_tagger
from treeproj_fast.grammar.settings import MODELS, Model
from treeproj_fast.grammar.weights.member import Layout, Member, Potentials
from treeproj_fast.resuming import repeatable

TRAIN, TEST = toy.treebank(60), toy.treebank(10, seed=1)
WORDS = [tree.words for tree in TEST]
SMALL = {"members": 1, "epochs": 1, "batch": 30, "subtypes": 2, "dimensions": 2, "embedding": 4}


def test_a_new_member_trains_and_parses_with_no_other_change(monkeypatch, tmp_path):
    class Weighted(Member):
        """One learnt weight a rule, which starts at 1 and knows nothing of the counts."""

        rates = {"log_weight": (0.3, 0.0)}  # noqa: RUF012

        def __init__(self, pcfg, vocabulary, settings):
            super().__init__()
            self.layout = Layout.of_subtypes(pcfg.rules, 1)
            self.log_weight = nn.Parameter(torch.zeros(len(pcfg.rules.rules)))

        def potentials(self, tokens, places, tags):
            words = tokens.scores[places, tags].to(self.log_weight.device)
            return Potentials.of_subtypes(self.log_weight.exp()[:, None], words.exp()[:, None])

    monkeypatch.setitem(globals(), "Weighted", Weighted)
    monkeypatch.setitem(MODELS, "weighted", Model(f"{__name__}:Weighted", None))
    train, test = ([t for t in trees if "put" in t.words] for trees in (TRAIN, TEST))
    rare = next(tree for tree in TRAIN if "knew" in tree.words)
    trained = train_grammar([*train, rare], None, Settings("weighted", members=2), out=tmp_path)
    assert trained.history[-1]["loss"] < trained.history[0]["loss"]
    loaded = Grammar.load(tmp_path)
    for pruning in (Pruning(), None):
        assert loaded.parse([tree.words for tree in test], pruning=pruning) == test
    assert loaded.loss(test) < 0.2 * len(test)  # log 2 a sentence before training


def test_the_rules_overlaps_are_built_once_for_each_change(monkeypatch):
    grammar = train_grammar(TRAIN, None, Settings(**SMALL))
    gaussians, run, built = grammar.members[0].gaussians, kernels.run, []

    def record(name, **arguments):
        built.append(name == "overlaps" and len(arguments["log_weight"]) == len(gaussians.prior))
        run(name, **arguments)

    monkeypatch.setattr(kernels, "run", record)
    for pruning in (Pruning(), None, Pruning()):
        grammar.decode(WORDS, pruning=pruning)
    assert sum(built) == 1
    gaussians.child_mean.data[0] += 0.5
    grammar.decode(WORDS), grammar.decode(WORDS)
    assert sum(built) == 2


@pytest.mark.parametrize("model", ["gm-lveg-d", "lvg-g"])
@pytest.mark.parametrize("task", ["grammar", "tagger"])
def test_an_edit_through_data_shows_in_the_next_call(task, model):
    settings, tags = Settings(model, **SMALL), [tree.tags[::-1] for tree in TEST]
    if task == "grammar":
        trained, arguments = train_grammar(TRAIN, None, settings), (TEST,)
    else:
        trained, arguments = train_tagger(toy.tagged(TRAIN), None, settings), (WORDS, tags)
    generator = torch.Generator().manual_seed(0)
    for parameter in trained.parameters():
        with torch.no_grad():
            trained.loss(*arguments)
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator).to(parameter)
            kept = trained.loss(*arguments)
        torch.testing.assert_close(kept, trained.loss(*arguments).detach(), atol=5e-4, rtol=0)


@pytest.mark.parametrize("model", ["gm-lveg-s", "lvg-d"])
def test_gradients_are_the_same_to_the_last_bit(default_device, model):
    settings, trees = Settings(model, **SMALL), TRAIN[:8]
    grammar = train_grammar(trees, None, settings, device=default_device)
    tagger = train_tagger(toy.tagged(trees), None, settings, device=default_device)

    def gradients():
        with repeatable(default_device):
            loss = grammar.loss(trees, Pruning()) + tagger.loss(
                ["she knew"] * 3, [["NN", "DT"]] * 3, 0.01
            )
            return torch.autograd.grad(loss, [*grammar.parameters(), *tagger.parameters()])

    torch.testing.assert_close(gradients(), gradients(), atol=0, rtol=0)
