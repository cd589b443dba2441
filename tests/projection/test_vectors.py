"""The vectors behind SCI, and distances of the user's own."""

import pytest
import torch

import treeproj_fast as tp
from tests.projection import tiny
from tests.projection.test_projector import corpus, paper

SPANS = [[(0, 0)], [], [(2, 4), (0, 6), (0, 3), (2, 4), (6, 6)], [(3, 5), (3, 3), (1, 11)]]


@pytest.mark.parametrize(("threshold", "layer"), [(0, -1), (2, -1), (1, 2)])
@pytest.mark.parametrize("model_type", ["bert", "llama", "albert"])
def test_vectors_equal_the_definition(device, model_type, threshold, layer):
    model = tiny.hugging_face(model_type).to(device)
    projector, states = tp.Projector(model, tiny.toy_tokenizer()), tiny.hugging_face_forward(model)
    found = projector.vectors(tiny.SENTENCES, SPANS, threshold, layer=layer)
    for tokens, spans, vectors in zip(
        projector.tokenize(tiny.SENTENCES), SPANS, found, strict=True
    ):
        assert [each.shape for each in vectors] == [(len(spans), 32)] * 2
        ids, bounds = torch.tensor([tokens.ids], device=device), tokens.bounds
        for (i, j), *pair in zip(spans, *vectors):
            visible = ids >= 0
            everything = states(ids, visible, threshold, layer)
            visible[0, bounds[0] : bounds[i]] = visible[0, bounds[j + 1] : bounds[-1]] = False
            both = everything, states(ids, visible, threshold, layer)
            expected = [each[0, bounds[i] : bounds[j + 1]].sum(0) for each in both]
            torch.testing.assert_close(pair, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("span", [(1, 0), (0, 2), (-1, 1)])
def test_a_span_outside_the_sentence_is_named(span):
    with pytest.raises(tp.SentenceError, match=r"sentence 1 .*no span .*inclusive"):
        paper().vectors(["a b c", "a b"], [[(0, 2)], [span]])


def test_each_sentence_needs_its_list_of_spans():
    assert paper().vectors([], []) == []
    with pytest.raises(ValueError, match="1 lists of spans for 2 sentences"):
        paper().vectors(["a b", "c d"], [[(0, 1)]])


@pytest.mark.parametrize("causal", [False, True])
def test_a_distance_may_be_a_function_of_the_two_vectors(device, causal):
    def overshoot(contextual, free):
        return (free - contextual).relu().sum(1)

    projector, sentences = paper(device, causal=causal), corpus(12)
    spans = [torch.triu_indices(len(words), len(words)).T.tolist() for words in sentences]
    charts = projector.charts(sentences, distance=overshoot)
    for chart, own, vectors in zip(charts, spans, projector.vectors(sentences, spans), strict=True):
        found = torch.stack([chart[i, j] for i, j in own])
        torch.testing.assert_close(found, overshoot(*vectors), atol=1e-3, rtol=1e-4)
    trees = [set(tp.chart.greedy(chart[None]).spans()[0]) for chart in charts]
    assert [tree.spans() for tree in projector.parse(sentences, distance=overshoot)] == trees
    results = projector.project(sentences, distance=lambda a, b: (a - b).norm(dim=1))
    expected = projector.project(sentences, distance="euclidean")
    assert [r.score for r in results] == pytest.approx([r.score for r in expected], abs=1e-3)


@pytest.mark.parametrize(
    ("distance", "message"),
    [
        (lambda a, b: (a - b).norm(), r"to \[spans\], and gave \[\]"),
        (lambda a, b: -torch.cosine_similarity(a, b), "numbers from 0 up"),
        (lambda a, b: a[:, 0] * torch.nan, "numbers from 0 up, and gave nan"),
    ],
)
def test_a_function_that_is_no_distance_is_refused(distance, message):
    with pytest.raises(ValueError, match=message):
        paper().parse(tiny.SENTENCES, distance=distance)
