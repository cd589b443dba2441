"""The span model: what it adds to a grammar, and that pruned and exact parsing are one model."""

import pytest
import torch

from tests.grammar import toy
from tests.grammar.oracle import close
from tests.grammar.test_context import told_by_the_last_word
from treeproj_fast.grammar import Grammar, Pruning, Settings, train_grammar, train_tagger
from treeproj_fast.grammar.rules.treebank import binarise, rules_in
from treeproj_fast.trees import evalb

TRAIN, TEST = toy.treebank(60, clauses=2), toy.treebank(6, seed=1, clauses=2)
WORDS = [tree.words for tree in TEST]
SMALL = {"epochs": 3, "batch": 6, "dimensions": 3, "embedding": 16}


@pytest.fixture(scope="module")
def grammar():
    return train_grammar(TRAIN, None, Settings(**SMALL), device="cpu")


@pytest.mark.parametrize("span_model", [True, False])
def test_it_learns_what_no_rule_can_see(span_model, tmp_path):
    chosen = Settings("lvg-d", subtypes=1, span_model=span_model, batch=3, epochs=25, embedding=16)
    train_grammar(told_by_the_last_word(30, 0), None, chosen, out=tmp_path)
    test = told_by_the_last_word(10, 1)
    for pruning in (Pruning(), None):
        parses = Grammar.load(tmp_path).parse([tree.words for tree in test], pruning=pruning)
        assert (evalb(test, parses).all.exact_match == 100) == span_model


def test_the_members_learn_the_same_without_it(grammar):
    alone = train_grammar(
        TRAIN, None, Settings(span_model=False, pcfg_weight=0, **SMALL), device="cpu"
    )
    states = (each.members[0].state_dict() for each in (grammar, alone))
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["gm-lveg-s", "lvg-d"])
def test_without_it_the_pcfg_is_a_factor(model):
    plain, leaning = (
        train_grammar(
            TRAIN[:12], None, Settings(model, span_model=False, subtypes=2, **own, **SMALL)
        )
        for own in ({"pcfg_weight": 0}, {})
    )
    number = plain.transcriber.number
    weights = dict(zip((rule[:2] for rule in plain.rules.rules), plain.pcfg.weights.log()))
    used = [(number(a), tuple(map(number, rest))) for a, *rest in rules_in(binarise(TRAIN[0]))]
    gain = leaning.log_score(TRAIN[:1]) - plain.log_score(TRAIN[:1])
    close(gain[0], sum(0.2 * (weights[rule] + 2.5) for rule in used), 1e-3)


def test_charts_and_forests_give_the_same_loss_and_gradients(grammar, default_device, tmp_path):
    grammar.save(tmp_path)
    own, found = Grammar.load(tmp_path, default_device), []
    for pruning in (None, Pruning(0.0)):
        loss = own.loss(TEST[:3], pruning)
        found.append([loss, *torch.autograd.grad(loss, list(own.parameters()))])
    for exact, unpruned in zip(*found):
        close(exact, unpruned, 1e-3)
    assert all(gradient.any() for gradient in found[0][-4:])


def test_a_sentences_odds_do_not_depend_on_its_batch(grammar):
    sentences = [["she"], *WORDS, ["on"] * 70]
    with torch.no_grad():
        alone = [grammar.encode([words]).spans.odds for words in sentences]
        close(grammar.encode(sentences).spans.odds, torch.cat(alone))


def test_it_is_refused_where_it_has_no_place():
    for chosen in (Settings("cvg", span_model=True), Settings(encoder="any", span_model=True)):
        with pytest.raises(ValueError, match="a span model is for"):
            train_grammar(TRAIN, None, chosen)
    with pytest.raises(ValueError, match="a span model is for"):
        train_tagger(toy.tagged(TRAIN), None, Settings(span_model=True))
