"""Components that are learnt: what splitting, merging and packing keep, and what they find."""

import pytest
import torch

from tests.grammar import oracle, toy
from tests.grammar.oracle import close
from treeproj_fast.grammar import Grammar, Pruning, Settings, train_grammar, train_tagger
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.weights import sizing

TEXT = ["a b c", "b", "c a a b"]


def with_copies(seed, full):
    """Each rule's first component three times over, which is a single Gaussian."""
    rules = oracle.random_rules(seed, full=full)
    for rule in rules:
        if rule["type"] != "lexical":
            rule["components"] = rule["components"][:1] * 3 + rule["components"][1:2]
    return rules


@pytest.mark.parametrize(("seed", "full"), [(0, False), (1, True)])
def test_copies_merge_and_nothing_changes_the_weights(seed, full, default_device, monkeypatch):
    rules = with_copies(seed, full)
    grammar = Grammar.from_rules(rules).to(default_device)
    member, expected = grammar.members[0], grammar.log_inside(TEXT)
    room, uses = sizing.sizes_of(member.gaussians), torch.full_like(member.gaussians.prior, 1000)
    sizing.resize(member.gaussians, uses, split=False)
    assert torch.equal(sizing.sizes_of(member.gaussians), room - 2)
    close(grammar.log_inside(TEXT), expected)

    monkeypatch.setattr(sizing, "_NUDGE", 1e-7)
    sizing.resize(member.gaussians, uses, split=True)
    sizes = sizing.sizes_of(member.gaussians)
    assert torch.equal(sizes, 2 * (room - 2))
    close(grammar.log_inside(TEXT), expected)

    smaller = grammar.rules.with_components(sizes.tolist())
    member.adopt(sizing.packed(member.gaussians, smaller))
    grammar.use(Pcfg(smaller, grammar.pcfg.weights))
    assert member.gaussians.prior.isfinite().all()
    close(grammar.log_inside(TEXT), expected)


def test_a_component_that_is_hardly_used_is_not_worth_its_penalty():
    gaussians = Grammar.from_rules(oracle.random_rules(0, 8)).members[0].gaussians
    sizing.resize(gaussians, torch.full_like(gaussians.prior, 0.01), split=True)
    assert sizing.sizes_of(gaussians).unique().tolist() == [1]


@pytest.mark.parametrize("members", [1, 2])
def test_a_grammar_learns_its_components_and_is_saved_with_them(members, tmp_path):
    train, test = toy.treebank(120), toy.treebank(20, seed=1)
    chosen = Settings(components="auto", members=members, dimensions=4, span_model=False, batch=8)
    grammar, words = train_grammar(train, test, chosen, out=tmp_path), [t.words for t in test]
    assert len(set(grammar.rules.rule_table[:, 1].tolist())) > 1
    assert all(own.gaussians.rules is grammar.rules for own in grammar.members)
    loaded = Grammar.load(tmp_path)
    for pruning in (Pruning(), None):
        assert loaded.parse(words, pruning=pruning) == test
    assert loaded.decode(words) == grammar.decode(words)


def test_only_a_gaussian_parser_learns_its_components():
    with pytest.raises(ValueError, match="only for a GM-LVeG parser"):
        train_tagger(toy.tagged(toy.treebank(2)), None, Settings(components="auto"))
    with pytest.raises(ValueError, match="only for a GM-LVeG parser"):
        train_grammar(toy.treebank(2), None, Settings("lvg-d", components="auto"))
    with pytest.raises(ValueError, match="a number or auto, not 'many'"):
        Settings(components="many")
