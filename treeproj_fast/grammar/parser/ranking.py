"""Several parses of a sentence, parses with required brackets, and each bracket's posterior."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from treeproj_fast.grammar.inference.forest import Forests
from treeproj_fast.grammar.inference.interface import Best
from treeproj_fast.grammar.parser import kbest
from treeproj_fast.grammar.parser.given import Required
from treeproj_fast.grammar.rules.ruleset import Kind, RuleSet, anchor_key, anchor_of
from treeproj_fast.grammar.weights.member import Potentials

_BONUS = 1e6  # more than any tree's log posteriors can cost it


class Scored(NamedTuple):
    """A sentence's anchors, with their posteriors."""

    keys: np.ndarray
    scores: np.ndarray  # logarithms, summed over the members
    shares: np.ndarray  # the members' mean
    best: Best


class Ranked(NamedTuple):
    """A sentence's parses, the best first, and the posterior of each node of that one."""

    parses: Sequence[Best] = ()
    posteriors: Sequence[float] = ()


def scored(forests: Forests, members: Iterable[Potentials]) -> list[Scored]:
    """``forests`` must name their edges."""
    each = [forests.posteriors([member]) for member in members]
    scores = torch.stack([own for own, _ in each])
    summed = scores.sum(0)
    best = forests.best(summed, [inside for _, (inside,) in each])
    keys = forests.edge_anchors()
    sums, means = (t.cpu().split(list(map(len, keys))) for t in (summed, scores.exp().mean(0)))
    found = []
    for key, score, share, own in zip(keys, sums, means, best):
        kept = (key >= 0) & bool(own.nodes)
        found.append(Scored(key[kept].numpy(), score[kept].numpy(), share[kept].numpy(), own))
    return found


def without_parts(rules: RuleSet, keys: np.ndarray, required: Sequence[Required]) -> np.ndarray:
    """Less the anchors that would make a required span a mere part of a longer phrase."""
    if not required:
        return keys
    start, end, step, _ = anchor_of(keys)
    is_part = np.array([symbol.role == "part" for symbol in rules.symbols])
    spans = [anchor_key(i, j, 0) for _, i, j in required]
    parents = rules.step_table.numpy()[step, 0]
    return keys[~(is_part[parents] & np.isin(anchor_key(start, end, 0), spans))]


def best_parses(
    rules: RuleSet,
    anchors: Scored,
    required: Sequence[Required],
    count: int,
    floor: float = -np.inf,
) -> list[kbest.Derivation]:
    """Up to ``count`` that have all the ``required`` brackets, the best first.

    Anchors that score under ``floor`` are used only if there is no parse without them.
    """
    start, end, step, _ = anchor_of(anchors.keys)
    parent, kind, left, middle = rules.step_table.numpy()[step, :4].T
    is_unary, bonus = (kind == Kind.UNARY) | (kind == Kind.CHAIN), np.zeros(len(step))
    for symbol, i, j in required:
        if symbol is None:
            builds = is_unary if i == j else kind == Kind.BINARY
        else:  # a span that has the symbol twice earns the bonus once
            builds = (parent == symbol) & ~(is_unary & (left == symbol))
            builds |= (kind == Kind.CHAIN) & (middle == symbol)
        bonus += _BONUS * (builds & (start == i) & (end == j))
    whole = _BONUS * len(required)
    for kept in (anchors.scores > floor, np.full(len(step), True))[: 1 + (floor > -np.inf)]:
        found = kbest.k_best(rules, anchors.keys[kept], (anchors.scores + bonus)[kept], count)
        if found := [each for each in found if not required or each.score > whole - _BONUS / 2]:
            return [each._replace(score=each.score - whole) for each in found]
    return []


def ranked(rules: RuleSet, anchors: Scored, parses: Sequence[Best]) -> Ranked:
    if not parses or not parses[0].nodes:
        return Ranked()
    start, end, step, _ = anchor_of(anchors.keys)
    parent, kind, _, middle = rules.step_table.numpy()[step, :4].astype(np.int64).T
    chains = kind == Kind.CHAIN
    built = np.concatenate([anchor_key(start, end, parent), anchor_key(start, end, middle)[chains]])
    nodes, places = np.unique(built, return_inverse=True)
    totals = np.bincount(places, np.concatenate([anchors.shares, anchors.shares[chains]]))
    symbols, starts, ends, _ = np.array(parses[0].nodes).T
    found = totals[np.searchsorted(nodes, anchor_key(starts, ends, symbols))]
    return Ranked(parses, found.clip(max=1).tolist())
