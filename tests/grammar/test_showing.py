"""Posterior vectors against numerical integration, and the page that shows a grammar."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch

from tests.grammar import oracle, toy
from tests.grammar.oracle import close
from treeproj_fast.grammar import Grammar, Pruning, Settings, grammar_page, train_grammar
from treeproj_fast.grammar.showing.atlas import Atlas
from treeproj_fast.trees import Tree

HOSTILE = "<script>alert(1)</script>&amp;\"'"


@pytest.mark.parametrize("pruning", [Pruning(0.0), None])
@pytest.mark.parametrize("options", [{"diagonal": False}, {}, {"full": True}], ids=str)
def test_vectors_are_the_posterior_means(options, pruning, default_device):
    rules, words = oracle.random_rules(3, **options), ["a", "c", "b"]
    grammar, listed = Grammar.from_rules(rules).to(default_device), oracle.Integration(rules)
    (parse,) = grammar.decode([words], vectors=True, pruning=pruning)
    trees = oracle.derivations(listed.shapes, words)
    (tree,) = [own for own in trees if oracle.bracketed(listed.shapes, own) == str(parse.tree)]
    nodes = oracle.nodes(tree)[1:]
    assert parse.nodes == [(listed.shapes[node[0]][1], *node[1:3]) for node in nodes]
    close(parse.vectors[:, 0], torch.stack([listed.posterior_mean(tree, node) for node in nodes]))


@pytest.fixture(scope="module")
def grammar():
    odd = Tree(["she", HOSTILE], [("S", 0, 1), ("<i>", 1, 1)], ["PRP", "</text>"])
    chosen = Settings(members=2, dimensions=4, batch=8, span_model=False)
    return train_grammar([*toy.treebank(100), odd], None, chosen)


def test_a_last_resort_has_no_vectors_and_parts_show_only_if_asked(grammar):
    sentence = "she put the cat on the mat"
    plain, flat = grammar.decode([sentence, "x"], vectors=True)
    assert flat.last_resort and flat.vectors.shape == (0, 2, 4)
    assert plain[:3] == grammar.decode([sentence])[0]
    assert len(plain.nodes) == len(plain.tree.brackets) + 7 == len(plain.vectors)
    (parts,) = grammar.decode([sentence], vectors=True, binarised=True)
    assert set(parts.nodes) - set(plain.nodes) == {("@VP", 1, 3)}


def test_the_verbs_that_differ_lie_in_different_regions(grammar):
    atlas = Atlas(grammar)
    regions = atlas.spaces[atlas.names.index("VBD")].regions
    preferred = {region.contents[0]: region.contexts for region in regions}
    assert preferred == {"put": ["@VP → _ NP"], "knew": ["VP → _ NP"]}
    assert atlas.uses[atlas.names.index("VP")] == pytest.approx(100 / 101)


def test_symbols_are_alike_by_their_contexts():
    texts = ["(S (A a) (X x))", "(S (B b) (X x))", "(S (B b) (Y y))", "(S (X x) (C c))"]
    chosen = Settings(epochs=1, span_model=False)
    atlas = Atlas(train_grammar(list(map(Tree.from_string, texts)), None, chosen))
    assert atlas.alike(atlas.names.index("A")) == [
        (atlas.names.index("B"), pytest.approx(0.5**0.5))
    ]
    assert atlas.alike(atlas.names.index("C")) == []


class Page(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text, self.addresses = set(), "", []
        self.feed(page.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_words_stay_text(grammar):
    page = Page(grammar_page(grammar, [f"she {HOSTILE}", "x"]))
    assert not page.tags & {"script", "i", "text"} and page.text.count(HOSTILE) >= 3
    assert all(re.match("#|data:image/svg", address) for address in page.addresses)
    pictures = [base64.b64decode(a.split(",")[1]) for a in page.addresses if a[0] != "#"]
    texts = [node.text for picture in pictures for node in ElementTree.fromstring(picture).iter()]
    assert {HOSTILE, "</text>·1", "put", "knew"} <= set(texts)
    assert "no parse for this sentence" in page.text


@pytest.mark.parametrize("dimensions", [1, 3])
def test_a_listed_grammar_is_shown_and_an_lvg_is_refused(dimensions):
    listed = Grammar.from_rules(oracle.random_rules(0, dimensions=dimensions))
    assert "S → " in Page(grammar_page(listed, ["a b c"])).text
    with pytest.raises(ValueError, match="only a GM-LVeG has latent vectors"):
        grammar_page(train_grammar(toy.treebank(3), None, Settings("pcfg")))
