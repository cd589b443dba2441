"""How often a call launches work on the simulated GPU, and how often the host waits for it."""

import functools
import itertools

import pytest

import treeproj_fast as tp
from tests.grammar import toy
from tests.simulated_gpu import EVENTS
from treeproj_fast.grammar import Settings, train_grammar, train_tagger
from treeproj_fast.projection.engine import Engine
from treeproj_fast.projection.search import Search

pytestmark = pytest.mark.skipif(
    "not config.pluginmanager.has_plugin('tests.simulated_gpu')", reason="needs that plugin"
)

TREES = toy.treebank(12, clauses=2)
QUICK = Settings(epochs=1, batch=12, dimensions=2, embedding=4)


def counted(call, *arguments):
    call(*arguments)  # the first use checks the device, and builds tables
    EVENTS.clear()
    call(*arguments)
    return EVENTS["launches"], EVENTS["waits"]


def sentences(count, length):
    words = [word for tree in TREES for word in tree.words]
    return [words[at : at + length] for at in range(count)]


@pytest.fixture(scope="module")
def grammar():
    return train_grammar(TREES, None, QUICK, device="cpu").cuda()


def test_cuda_counts_of_exact_parsing(grammar):
    parse, words = functools.partial(grammar.decode, pruning=None), max(TREES, key=len).words
    (few, waits), (many, _), (long, later_waits) = (
        counted(parse, [words[:length]] * count) for length, count in ((7, 2), (7, 30), (11, 2))
    )
    assert few <= 450 and many - few <= 28 and long - few <= 4 * 24  # one a sentence, 24 a width
    assert waits == later_waits <= 13


def test_cuda_counts_of_pruned_parsing(grammar):
    for count in (1, 60):
        launches, waits = counted(grammar.decode, [t.words for t in TREES * 5][:count])
        assert launches <= 150 + count and waits <= 13


def test_cuda_counts_of_tagging():
    tagger = train_tagger(toy.tagged(TREES), None, QUICK, device="cpu").cuda()
    launches, waits = counted(tagger.tag, sentences(1, 3))
    assert launches <= 40 and waits <= 5
    assert counted(tagger.tag, sentences(30, 20)) == (launches, waits)


def test_cuda_counts_of_a_wave_of_spans(monkeypatch):
    wants, totals = Search._wants, []

    def counting(*arguments):
        totals.append(EVENTS.copy())
        return wants(*arguments)

    monkeypatch.setattr(Search, "_wants", counting)
    monkeypatch.setattr(Engine, "_wave_rows", 0)
    model = tp.PaperEncoder(40, depth=2, width=16, heads=2, hidden=16).cuda()
    tp.Projector(model, lambda text, **_: list(map(len, text.split()))).project(sentences(5, 12), 1)
    waves = [after - before for before, after in itertools.pairwise(totals)]
    assert len(waves) > 3 and all(wave["waits"] == 1 and wave["launches"] <= 16 for wave in waves)
