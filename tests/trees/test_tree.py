import graphlib
import pickle
from xml.etree import ElementTree

import nltk
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.test_imports import PACKAGE, imported_names
from tests.trees.strategies import WORDS, nltk_spans, seeded, tagged_trees
from treeproj_fast.trees import MAX_DEPTH, MAX_WORDS, Tree, baseline, evalb, plain_words


@seeded
@given(tagged_trees)
def test_nltk_and_text_round_trips(reference):
    tree = Tree.from_nltk(reference)
    assert tree.to_nltk() == reference
    assert tree.spans() == nltk_spans(reference)
    assert Tree.from_string(str(tree)) == tree == Tree(tree.words, tree.brackets, tree.tags)
    assert plain_words(nltk.Tree.fromstring(str(tree)).leaves()) == reference.leaves()
    assert pickle.loads(pickle.dumps(tree)) == tree


@seeded
@given(st.lists(WORDS, min_size=1, max_size=9), st.integers())
def test_untagged_binary_trees_read_back(words, seed):
    tree = baseline("random", words, seed)
    assert Tree.from_string(str(tree)) == tree
    assert plain_words(nltk.Tree.fromstring(str(tree)).leaves()) == words


@seeded
@given(tagged_trees)
def test_right_binarisation_equals_nltks(reference):
    tree = Tree.from_nltk(reference).right_binarised()
    reference.chomsky_normal_form(factor="right")
    assert tree.spans() == nltk_spans(reference)
    assert Tree(tree.words, tree.brackets, tree.tags) == tree


def test_written_form():
    assert str(Tree.from_spans(["the", "cat", "sat"], [(0, 2), (0, 1)])) == "(X (X the cat) sat)"
    assert str(Tree.from_spans(["word"], [])) == "(X word)"
    assert str(Tree.from_spans(["f(x)", "10 000"], [(0, 1)])) == "(X f-LRB-x-RRB- 10_000)"


def test_plain_words():
    words = ["-LCB-", "``", "3\\/4", "''", "f-LRB-x-RRB-", "'s"]
    assert plain_words(words) == ["{", '"', "3/4", '"', "f(x)", "'s"]


@pytest.mark.parametrize(
    "brackets",
    [
        [],
        [("S", 0, 1)],
        [("S", 0, 2), ("A", 0, 1), ("B", 1, 2)],
        [("S", 0, 2), ("A", 2, 2), ("B", 0, 1)],
        [("S", 0, 2), ("A", 3, 3)],
    ],
)
def test_brackets_that_are_no_tree_are_refused(brackets):
    with pytest.raises(ValueError, match="bracket"):
        Tree("abc", brackets)


def test_text_drawing():
    assert Tree.from_string("(S (NP 我们 a) sat)").draw().split("\n") == [
        "      S",
        "   ┌──┴───┐",
        "   NP     │",
        " ┌─┴──┐   │",
        "我们  a  sat",
    ]


@seeded
@given(tagged_trees)
def test_drawings_show_every_word_and_label_as_text(reference):
    tree = Tree.from_nltk(reference)
    expected = sorted([*tree.words, *tree.tags, *(label for label, _, _ in tree.brackets)])
    image = ElementTree.fromstring(tree._repr_svg_())
    assert sorted(node.text for node in image if node.tag.endswith("text")) == expected
    assert sorted(tree.draw().translate(dict.fromkeys(map(ord, "─│┌┐┬┴┼"))).split()) == expected


def test_an_svg_is_well_formed_whatever_its_words():
    tree = Tree.from_spans(["".join(map(chr, range(0x10001))), "a\ufffeb"], [(0, 1)])
    assert "a\ufffdb" in [node.text for node in ElementTree.fromstring(tree.svg().encode())]


def test_no_module_of_trees_imports_itself_through_others():
    imports = {
        f"treeproj_fast.trees.{path.stem}": {n.rpartition(".")[0] for n in imported_names(path)}
        for path in (PACKAGE / "trees").glob("*.py")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("treeproj_fast.trees.drawing") < order.index("treeproj_fast.trees.tree")


def test_nothing_recurses_at_the_limits():
    tree = baseline("left", ["w"] * MAX_WORDS)
    chain = (("S", 0, MAX_WORDS - 1),) * (MAX_DEPTH - len(tree.brackets))
    tree = Tree(tree.words, chain + tree.brackets)
    assert Tree.from_string(str(tree)) == Tree.from_nltk(tree.to_nltk()) == tree.right_binarised()
    assert tree.draw().count("\n") == 2 * MAX_DEPTH
    assert tree.svg().count("<text") == MAX_DEPTH + MAX_WORDS
    assert evalb([tree], [tree]).all.f1 == 100
