"""What each option costs beside the plain call, on few sentences and on many."""

import functools
import importlib.util

import pytest

import treeproj_fast as tp
from benchmarks.report import seconds
from benchmarks.test_grammar import default_grammar
from tests.shared_data import needs_data
from treeproj_fast.grammar import Pruning, grammar_page
from treeproj_fast.trees import split_text

pytestmark = needs_data

CONTEXT = "What follows was printed in a newspaper, some time in the autumn of that year."


def as_text(words):
    ends = [len(" ".join(words[: at + 1])) for at in range(len(words))]
    return tp.Text(" ".join(words), [(end - len(w), end) for w, end in zip(words, ends)])


def tree_spans(trees):
    return [sorted(tree.spans()) for tree in trees]


def summary(own, trees):
    found = tp.Summary()
    found.add(own.project(trees), trees)
    assert str(found)
    return trees


# The model, and a call that gives one result for each gold tree.
PROJECTIONS = {
    "`Text`": ("minilm", lambda own, trees: own.project([as_text(t.words) for t in trees])),
    '`score="relative"`': ("minilm", lambda own, trees: own.project(trees, score="relative")),
    "a `Summary` with intervals": ("minilm", summary),
    "an `untrained` control": ("minilm", lambda own, trees: own.untrained().project(trees)),
    "`vectors` of gold spans": ("minilm", lambda own, trees: own.vectors(trees, tree_spans(trees))),
    "`sci` of gold spans": ("minilm", lambda own, trees: own.sci(trees, tree_spans(trees))),
    "`context`": ("smollm2", lambda own, trees: own.project(trees, context=CONTEXT)),
    "`chat`": ("smollm2", lambda own, trees: own.project(trees, chat=True)),
}
PARSES = {
    "posteriors": lambda own, words, _: own.analyse(words),
    "`top=10`": lambda own, words, _: own.analyse(words, 10),
    "given tags": lambda own, words, trees: own.decode(words, tags=[t.tags for t in trees]),
    "given brackets": lambda own, words, trees: own.decode(words, brackets=tree_spans(trees)),
    "`k_best=200`": lambda own, words, _: own.decode(words, pruning=Pruning(k_best=200)),
    "`vectors=True`": lambda own, words, _: own.decode(words, vectors=True),
}


@pytest.fixture(scope="module")
def plain_projection(workloads):
    projector = functools.cache(workloads.projector)

    @functools.cache
    def plain(name, count):
        trees = workloads.news_trees(count)
        projector(name).project(trees[:1])
        return projector(name), trees, seconds(lambda: projector(name).project(trees))

    return plain


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("feature", PROJECTIONS)
def test_projection(timed, report, workloads, plain_projection, feature, count):
    if not workloads.pretrained:
        pytest.skip("needs pretrained models")
    name, call = PROJECTIONS[feature]
    projector, trees, theirs = plain_projection(name, count)
    ours, found = timed(lambda: call(projector, trees))
    assert len(found) == count
    title = {"minilm": "MiniLM", "smollm2": "SmolLM2-135M"}[name]
    report.speed(f"{title}: {feature}, {_sentences(count)}", ours, "`project`", theirs)


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("feature", PARSES)
def test_parser(timed, report, workloads, feature, count):
    grammar, trees = default_grammar(), workloads.news_trees(count)
    words, rounds = [tree.words for tree in trees], 5 if count == 1 else 1
    theirs = seconds(lambda: grammar.decode(words), rounds + 1)
    ours, found = timed(lambda: PARSES[feature](grammar, words, trees), rounds)
    assert len(found) == count
    report.speed(f"The parser: {feature}, {_sentences(count)}", ours, "`decode`", theirs)


@pytest.mark.skipif(not importlib.util.find_spec("spacy"), reason="needs spacy")
@pytest.mark.parametrize("count", [1, 200])
def test_raw_text(timed, report, workloads, count):
    grammar, sentences = default_grammar(), workloads.news(count)
    text = " ".join(map(" ".join, sentences))
    ours, found = timed(lambda: grammar.decode(split_text(text)), 2)
    assert 0.7 * count <= len(found) <= 1 + 1.3 * count
    theirs = seconds(lambda: grammar.decode(sentences), 2)
    report.speed(f"The parser: raw text, {_sentences(count)}", ours, "`decode`", theirs)


def test_the_page(timed, report, workloads):
    grammar = default_grammar()
    ours, page = timed(lambda: grammar_page(grammar, workloads.news(1)))
    assert page.count(b"<img") > 50
    report.rate("`grammar_page`, pages a second", 1 / ours)


def _sentences(count):
    return f"{count} sentences" if count > 1 else "one sentence"
