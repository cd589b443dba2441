"""Given the same costs, lazy, pruned and two-precision search decode as the full chart does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.enumeration import all_trees, greedy_tree, phrases, tree_cost
from treeproj_fast import chart
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.measure import maskable
from treeproj_fast.projection.plan import Group
from treeproj_fast.projection.scores import tree_scores
from treeproj_fast.projection.search import Search

NOISE = 0.05


class KnownError:
    def bound(self, group, spans, rough, measure):
        return torch.full_like(rough, 1.001 * NOISE)


def case(lengths, seed, levels, device, layers=2):
    sentences = [
        Tokenized(("w",) * n, tuple(range(seed, seed + n)), tuple(range(n + 1))) for n in lengths
    ]
    group = Group(sentences, False, device)
    generator = torch.Generator().manual_seed(seed)
    costs = torch.rand(layers, len(lengths), max(lengths), max(lengths), generator=generator)
    costs = (costs * levels).floor() / 8 if levels else costs
    noise = NOISE * (2 * torch.rand(costs.shape, generator=generator) - 1)
    costs = (costs * torch.from_numpy(maskable(group))).to(device)
    asked = []

    def measure(spans, rough):
        asked.extend((*span, rough) for span in zip(*spans))
        return (costs + rough * noise.to(device)).clamp_min(0)[(slice(None), *spans)]

    return group, costs, measure, asked


def check_search(device, lengths, seed, levels, need, decoder, rough, wave_rows):
    group, costs, measure, asked = case(lengths, seed, levels, device)
    search = Search(group, 2, measure, KnownError() if rough else None, wave_rows)
    decode = getattr(chart, decoder)
    for found, full in zip(search.charts(need, decoder), costs):
        expected = decode(full, lengths)
        nodes = decode(found, lengths).nodes
        assert nodes.equal(expected.nodes)
        if need == "scored tree" and not rough:
            for kind in ("split", "sampled", "relative"):
                scores = [tree_scores(kind, group, table, nodes, 0) for table in (found, full)]
                assert scores[0].equal(scores[1])
    assert len(asked) == len(set(asked))


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(1, 14), min_size=1, max_size=4),
    seed=st.integers(0, 9999),
    levels=st.sampled_from([0, 1, 2, 4]),
    need=st.sampled_from(["tree", "scored tree", "chart and tree"]),
    decoder=st.sampled_from(["greedy", "greedy", "cky"]),
    rough=st.booleans(),
    wave_rows=st.sampled_from([0, 5, 40]),
)
def test_search_equals_decoding_the_full_chart(
    device, lengths, seed, levels, need, decoder, rough, wave_rows
):
    check_search(device, lengths, seed, levels, need, decoder, rough, wave_rows)


def test_device_bodies(gpu):
    check_search(gpu, [5, 1, 2, 4, 3], 0, 3, "tree", "greedy", rough=True, wave_rows=0)


def test_the_less_is_asked_the_fewer_spans_are_computed():
    counts = []
    for need in ("chart", "scored tree", "tree"):
        group, _, measure, asked = case([30] * 8, 0, 0, torch.device("cpu"), layers=1)
        Search(group, 1, measure).charts(need, "greedy")
        counts.append(len(asked))
    assert counts[0] == 8 * (30 * 31 // 2 - 1)
    assert counts[0] > 2 * counts[1] > 2.2 * counts[2]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(0, 999))
def test_scores_equal_their_definitions(lengths, seed):
    group, costs, _, _ = case(lengths, seed, 0, torch.device("cpu"), layers=1)
    nodes = chart.greedy(costs[0], lengths).nodes
    split, uniform = (tree_scores(kind, group, costs[0], nodes, 0) for kind in ("split", "uniform"))
    for b, (n, table) in enumerate(zip(lengths, costs[0].numpy())):
        tree = greedy_tree(table, 0, n - 1)
        by_node = [[table[i, k] + table[k + 1, j] for k in range(i, j)] for i, j in phrases(tree)]
        assert split[b] == pytest.approx(sum(np.mean(c) - min(c) for c in by_node), abs=1e-5)
        mean = np.mean([tree_cost(other, table) for other in all_trees(0, n - 1)])
        assert uniform[b] == pytest.approx(mean - tree_cost(tree, table), abs=1e-5)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 999), st.booleans())
def test_the_relative_score_equals_its_definition_at_any_scale(lengths, seed, with_zeros):
    group, costs, _, _ = case(lengths, seed, 1.2 * with_zeros, torch.device("cpu"), layers=1)
    nodes = chart.greedy(costs[0], lengths).nodes
    found = tree_scores("relative", group, costs[0], nodes, 0)
    torch.testing.assert_close(tree_scores("relative", group, costs[0] / 1e4, nodes, 0), found)
    for score, n, table in zip(found, lengths, costs[0].numpy()):
        wide = [(i, j) for i, j in phrases(greedy_tree(table, 0, n - 1)) if j > i + 1]
        by_node = [[table[i, k] + table[k + 1, j] for k in range(i, j)] for i, j in wide]
        gains = [1 - min(c) / np.mean(c) if any(c) else 0 for c in by_node]
        assert score == pytest.approx(np.mean(gains or [0]), abs=1e-5)


def test_the_sampled_score_averages_to_the_split_score():
    group, costs, _, _ = case([9, 4], 0, 0, torch.device("cpu"), layers=1)
    nodes = chart.greedy(costs[0], [9, 4]).nodes
    draws = torch.stack([tree_scores("sampled", group, costs[0], nodes, s) for s in range(600)])
    error = (draws.mean(0) - tree_scores("split", group, costs[0], nodes, 0)).abs()
    assert (error < 4 * draws.std(0) / 600**0.5).all()
