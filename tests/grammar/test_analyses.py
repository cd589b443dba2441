"""Top parses, posteriors, given tags and brackets, and the bound on a forest."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.grammar import oracle, toy
from tests.grammar.oracle import close
from treeproj_fast.grammar import Grammar, Pruning, Settings, train_grammar
from treeproj_fast.grammar.parser.candidates import prune
from treeproj_fast.trees import Tree

EVERYTHING = Pruning(0.0)
PUT = "she put the bader on a kiper"


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_top_parses_and_posteriors_against_enumeration(default_device, seed):
    rules, words = oracle.random_rules(seed, 2), random.Random(seed).choices(oracle.WORDS, k=3)
    listed, grammar = oracle.Enumeration(rules), Grammar.from_rules(rules).to(default_device)
    trees, weights = listed.trees(words)
    (found,) = grammar.analyse([words], 6, pruning=EVERYTHING, binarised=True)
    expected = sorted(oracle.max_rule_scores(listed.shapes, trees, weights).values(), reverse=True)
    close(torch.tensor([parse.score for parse in found.parses]), torch.tensor(expected[:6]))
    posteriors = Counter()
    for tree, share in zip(trees, weights.softmax(0).tolist()):
        for node in oracle.nodes(tree)[1:]:
            posteriors[listed.shapes[node[0]][1], *node[1:3]] += share
    assert found.brackets
    for *bracket, posterior in found.brackets:
        assert posterior == pytest.approx(min(posteriors[tuple(bracket)], 1), abs=1e-4)


@pytest.fixture(scope="module", params=["gm-lveg-s", "cvg"])
def grammar(request):
    trees = [*toy.treebank(60), Tree.from_string("(S (NP (DT the) (JJ bader)) (VP (VBD kiper)))")]
    return train_grammar(trees, None, Settings(request.param, members=2, epochs=2, batch=8))


def test_the_first_of_the_top_parses_is_the_parse(grammar):
    (found,), (best,) = grammar.analyse([PUT], 3), grammar.decode([PUT])
    assert found.parses[0].tree == best.tree and len({parse.tree for parse in found.parses}) > 1
    assert found.parses[0].score == pytest.approx(best.score, abs=1e-4)
    assert [bracket[:3] for bracket in found.brackets] == list(best.tree.brackets)


def test_given_tags_are_kept(grammar):
    for pruning in (Pruning(), None):
        given = [[None, "JJ", "VBD"], None]
        forced, free = grammar.decode(["the bader kiper", PUT], tags=given, pruning=pruning)
        assert forced.tree.tags == ("DT", "JJ", "VBD") and not forced.last_resort
        assert free.tree == grammar.parse([PUT], pruning=pruning)[0]
    (flat,) = grammar.decode(["she put"], tags=[["DT", "DT"]])
    assert flat.last_resort and flat.tree.tags == ("DT", "DT")


@pytest.mark.parametrize("bracket", [(2, 6), ("NP", 2, 6), (None, 2, 6)])
def test_a_required_bracket_is_in_every_parse(grammar, bracket):
    assert (2, 6) not in grammar.parse([PUT])[0].spans()
    (found,) = grammar.analyse([PUT], 3, brackets=[[bracket]])
    for parse in found.parses:
        assert ("NP", 2, 6) in parse.tree.brackets and not parse.last_resort
        assert abs(parse.score) < 1000


def test_a_part_of_a_phrase_is_no_bracket_and_a_last_resort_has_them_all(grammar):
    (parse,) = grammar.decode([PUT], brackets=[[(1, 3)]])
    assert (1, 3) in parse.tree.spans()
    (parse,) = grammar.decode([PUT], brackets=[[("PP", 0, 0), ("PP", 0, 1)]])
    assert parse.last_resort and parse.tree.brackets == (("S", 0, 6), ("PP", 0, 1), ("PP", 0, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": [["DT"]]}, "sentence 0: 1 tags for 7 words"),
        ({"tags": [["Q"] * 7]}, "no tag 'Q'"),
        ({"brackets": [[("Q", 0, 1)]]}, "no phrase 'Q'"),
        ({"brackets": [[(0, 2), (2, 3)]]}, "cross"),
        ({"brackets": [[(0, 7)]]}, "not within"),
        ({"brackets": [[(0, 1)]], "pruning": None}, "exact mode"),
    ],
)
def test_what_cannot_be_given_is_named(grammar, options, message):
    with pytest.raises(ValueError, match=message):
        grammar.decode([PUT], **options)


@pytest.mark.parametrize("limit", [1, 8, 60])
def test_a_forest_of_very_many_even_trees_is_bounded_and_holds_one(device, limit):
    texts = ["(A (A (N a)) (A (N a)))", "(A (A (A (N a)) (A (N a))) (A (N a)))", "(A (N a) (N a))"]
    grammar = train_grammar(list(map(Tree.from_string, texts)), None, Settings("pcfg"))
    tokens = grammar.encode([["a"] * 60])
    (free,), (bounded,) = (
        prune(grammar.pcfg, tokens, Pruning(limit=n), device) for n in (None, limit)
    )
    assert len(bounded) <= 60 * (limit + 4) < len(free)
    assert not grammar.decode([["a"] * 60], pruning=Pruning(limit=limit))[0].last_resort
