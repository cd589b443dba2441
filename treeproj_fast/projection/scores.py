"""The tree scores. Each sets the tree's cost against a baseline's, and higher is more tree-like."""

import functools
import math
import zlib

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.projection.plan import Group, scrambled


def tree_scores(kind: str, group: Group, charts: Tensor, nodes: Tensor, seed: int) -> Tensor:
    """``[B]`` scores of the trees in ``nodes``. Only "uniform" reads spans off their nodes."""
    start, split, end = nodes.long().clamp_min(0).unbind(2)
    charts = charts.double()
    sentence = torch.arange(len(charts), device=charts.device)[:, None]
    is_node = nodes[..., 0] >= 0
    last = charts.shape[1] - 1

    def cost(at: Tensor) -> Tensor:
        return charts[sentence, start, at] + charts[sentence, (at + 1).clamp_max(last), end]

    chosen = cost(split)
    if kind == "uniform":
        chances = np.stack([_span_chances(n, last + 1) for n in group.words.tolist()])
        index = torch.arange(last + 1, device=charts.device)
        by_span = group.upload(chances)[:, (index - index[:, None]).clamp_min(0)].triu()
        # The whole sentence is in every tree and has no cost.
        return (charts * by_span).sum((1, 2)) - chosen.where(is_node, 0).sum(1)
    if kind == "sampled":
        draws = group.upload(_draws(group, seed, last))
        baseline = cost(start + (draws * (end - start)).long())
    else:
        at = torch.arange(last, device=charts.device)
        left, right = charts[sentence, start][..., :-1], charts.mT[sentence, end][..., 1:]
        inside = (at >= start[..., None]) & (at < end[..., None])
        baseline = (left + right).where(inside, 0).sum(2) / (end - start)
    if kind == "relative":
        has_choice = is_node & (end - start > 1)
        gains = (1 - chosen / baseline).where(has_choice & (baseline != 0), 0)
        return gains.sum(1) / has_choice.sum(1).clamp_min(1)
    return (baseline - chosen).where(is_node, 0).sum(1)


@functools.lru_cache(maxsize=1024)
def _span_chances(words: int, padded: int) -> np.ndarray:
    """By width - 1, the chance that a uniformly drawn binary tree holds a given span."""
    catalan = [math.comb(2 * m, m) // (m + 1) for m in range(words)]
    chances = [catalan[m] * catalan[words - 1 - m] / catalan[-1] for m in range(words)]
    return np.array(chances + [0.0] * (padded - words))


def _draws(group: Group, seed: int, count: int) -> np.ndarray:
    """Uniform numbers that depend on the seed and the sentence's tokens, not on its neighbours."""
    texts = [zlib.crc32(np.array(s.ids, "<i8").tobytes()) for s in group.sentences]
    keys = scrambled(scrambled(np.array([seed % 2**64], np.uint64)) + np.array(texts, np.uint64))
    return (scrambled(keys[:, None] + np.arange(count, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53
