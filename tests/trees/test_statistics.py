import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tests.grammar import toy
from treeproj_fast.trees import (
    Bootstrap,
    Summary,
    Tree,
    baseline,
    baseline_scores,
    bracket_counts,
    bracket_score,
    compare,
    mean_terms,
)


def means(seed=0, **samples):
    return Bootstrap(seed).add({name: mean_terms(values) for name, values in samples.items()})


def test_a_ratio_gets_the_interval_of_scipys_bootstrap():
    rng = np.random.default_rng(0)
    below = rng.integers(1, 40, 300)
    above = rng.binomial(below, rng.random(300))
    found = Bootstrap().add({"ratio": (above, below)}).estimate("ratio")
    expected = stats.bootstrap(
        (above, below),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        rng=rng,
    ).confidence_interval
    assert found.value == above.sum() / below.sum()
    assert found[1:] == pytest.approx(tuple(expected), abs=0.05 * (expected.high - expected.low))


def test_intervals_cover_the_truth_and_the_test_holds_its_level():
    samples = np.random.default_rng(0).normal(size=(1000, 60))
    bootstrap = Bootstrap().add({at: mean_terms(values) for at, values in enumerate(samples)})
    covered = [low < 0 < high for _, low, high in map(bootstrap.estimate, range(1000))]
    rejected = [bootstrap.difference(at, at - 1).p < 0.05 for at in range(1, 1000)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.02)


def test_pairing_finds_a_gap_that_the_separate_intervals_hide():
    rng = np.random.default_rng(1)
    first = rng.normal(size=200)
    second = first + rng.normal(0.01, 0.1, 200)
    bootstrap = means(first=first, second=second)
    found, expected = bootstrap.difference("first", "second"), stats.ttest_rel(first, second)
    assert found.p == pytest.approx(expected.pvalue, abs=0.03)
    assert found[1:3] == pytest.approx(tuple(expected.confidence_interval()), abs=0.002)
    assert found.high - found.low < 0.2 * np.ptp(bootstrap.estimate("first"))


def test_results_depend_on_the_seed_and_not_on_how_sentences_arrive():
    values = np.random.default_rng(0).random(700)
    streamed = Bootstrap()
    for part in np.split(values, [1, 130, 130, 512]):
        streamed.add({"x": mean_terms(part)})
    assert streamed.estimate("x") == pytest.approx(means(x=values).estimate("x"), rel=1e-12)
    assert streamed.estimate("x").low != pytest.approx(means(-1, x=values).estimate("x").low)


def test_too_few_sentences_prove_nothing():
    one = means(x=[2.0], y=[1.0])
    assert math.isnan(one.estimate("x").low)
    assert (str(one.estimate("x")), str(one.difference("x", "y"))) == ("2", "+1, p = 1.000")
    assert means(x=[2, 3, 4], y=[0, 0, 0]).difference("x", "y").p == 0.25
    assert means(x=range(50), y=range(50)).difference("x", "y") == (0, 0, 0, 1)
    assert Bootstrap().add({"x": ([0, 0], [0, 0])}).estimate("x").value == 0


def projections(gold, kind, score_kind="split"):
    rng = random.Random(5)
    return [
        SimpleNamespace(tree=baseline(kind, t.words, rng), score=len(t), score_kind=score_kind)
        for t in gold
    ]


def test_a_summary_holds_the_scorers_figures_however_it_is_fed():
    gold = toy.treebank(200)
    model, control = projections(gold, "right"), projections(gold, "random")
    whole, streamed = Summary(model, gold, control), Summary()
    for part in (slice(7), slice(7, 7), slice(7, None)):
        streamed.add(model[part], gold[part], control[part])
    assert str(streamed) == str(whole)
    assert whole.estimate("t_score").value == pytest.approx(np.mean(list(map(len, gold))))
    for name in ("t_parseval", "sentence"):
        expected = baseline_scores(gold, name)
        expected["control"] = bracket_score(gold, [each.tree for each in control], name)
        for system, score in expected.items():
            assert whole.estimate(name, system).value == pytest.approx(score.f1)
            assert whole.difference(name, system).value == pytest.approx(
                expected["right"].f1 - score.f1
            )
        counts = bracket_counts(gold, [each.tree for each in model], name)
        assert whole.estimate(name) == pytest.approx(compare(counts, convention=name).f1)
        assert whole.difference(name, "right").p == 1


def test_a_summary_refuses_what_does_not_belong_together():
    gold = toy.treebank(4)
    model = projections(gold, "right")
    summary = Summary(model, gold)
    for arguments, message in [
        ((model,), "for all the sentences or for none"),
        ((projections(gold, "right", "relative"), gold), "one kind of score"),
        ((model[:1], [Tree.from_string("(X other words)")]), "sentence 5: word 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            summary.add(*arguments)
    assert str(summary) == str(Summary(model, gold))
    with pytest.raises(ValueError, match="no t_score of control"):
        summary.difference("t_score")
    short = [Tree.from_string("(X a b)")]
    assert "no sentence has a bracket" in str(Summary(projections(short, "left"), short))
