"""Where each node of a given tree lies in its symbol's latent space."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.batching import ranges, starts_of
from treeproj_fast.grammar.weights import covariances
from treeproj_fast.grammar.weights.gaussians import MixtureGrammar
from treeproj_fast.grammar.words.vocabulary import Tokens

type Nodes = Sequence[Sequence[int]]
"""(symbol, start, end, is_tag) in pre-order."""


class Slot(NamedTuple):
    """The Gaussians that a rule's components put over one symbol, in float64 on the CPU."""

    mean: Tensor  # [K, d]
    covariance: Tensor  # [K, d, d]

    @staticmethod
    def of(mean: Tensor, spread: Tensor, unit: float) -> "Slot":
        mean, spread = mean.detach().cpu(), spread.detach().cpu()
        covariance = covariances.matrix(spread, mean.shape[-1]).double()
        return Slot(unit * mean.double(), unit**2 * covariance)

    def take(self, index: Any) -> "Slot":
        return Slot(self.mean[index], self.covariance[index])

    def meet(self, other: "Slot") -> tuple[Tensor, Tensor]:
        """The log of the integral of each product, and its mean. Leading axes broadcast."""
        gaps, spreads = other.mean - self.mean, self.covariance + other.covariance
        factors = torch.linalg.cholesky(spreads)
        pulls = torch.cholesky_solve(gaps[..., None], factors)
        volumes = (2 * torch.pi * factors.diagonal(0, -2, -1) ** 2).log()
        costs = (gaps * pulls[..., 0] + volumes).sum(-1)
        return -costs / 2, self.mean + (self.covariance @ pulls)[..., 0]


class Mixture(NamedTuple):
    log_weight: Tensor  # [K]
    parent: Slot
    children: list[Slot]


def rule_mixtures(member: MixtureGrammar, numbers: Sequence[int]) -> Mixture:
    """The rules' components end to end. ``children`` has their slots, rule by rule."""
    own, rules = member.gaussians, member.gaussians.rules
    rows = torch.tensor([row for rule in numbers for row in rules.rows_of(rule)])
    sides = [(rule, side) for rule in numbers for side in range(len(rules.rules[rule].children))]
    columns = [rules.columns_of(*side) for side in sides]
    at = torch.tensor(list(itertools.chain(*columns)))
    slots = Slot.of(own.child_mean.T[at], own.child_log_sigma.T[at], own.unit)
    return Mixture(
        (own.prior[rows] + own.log_weight[rows]).detach().cpu().double(),
        Slot.of(own.parent_mean[rows], own.parent_log_sigma[rows], own.unit),
        list(map(Slot, *(part.split(list(map(len, columns))) for part in slots))),
    )


def word_mixtures(member: MixtureGrammar, tokens: Tokens, symbols: Sequence[int]) -> Mixture:
    """Of each token, under the tag that is given for it, along a first axis."""
    tags = torch.searchsorted(member.gaussians.rules.tag_symbols, torch.tensor(symbols))
    weight, mean, spread = member.lexicon(tokens, torch.arange(len(tags)), tags)
    return Mixture(weight.detach().cpu().double(), Slot.of(mean, spread, member.gaussians.unit), [])


def posterior_means(member: MixtureGrammar, tokens: Tokens, nodes: Nodes) -> Tensor:
    """[nodes, d]: each node's expected vector, given one sentence and this whole tree."""
    rules = member.gaussians.rules
    nodes = [(rules.root, *nodes[0][1:3], False), *nodes]
    below = _children(nodes)
    tags = [at for at, node in enumerate(nodes) if node[3]]
    used = [rules.numbers[nodes[a][0], tuple(nodes[b][0] for b in own)] for a, own in below.items()]
    phrases = rule_mixtures(member, used)
    words = word_mixtures(member, tokens, [nodes[at][0] for at in tags])

    sizes = [rules.rules[rule].components for rule in used] + [len(words.log_weight.T)] * len(tags)
    starts = dict(zip([*below, *tags], starts_of(sizes)))
    weights = np.concatenate([phrases.log_weight, words.log_weight.flatten()])
    inside = dict(zip(starts, np.split(weights, np.cumsum(sizes))))
    gaussians = Slot(*(torch.cat([a, b.flatten(0, 1)]) for a, b in zip(phrases[1], words[1])))
    edges = [(parent, child) for parent, own in below.items() for child in own]
    # Each component of an edge's slot meets each of its child's, all edges at once.
    tall, wide = (np.array([len(inside[at]) for at in side]) for side in zip(*edges))
    slots = Slot(*map(torch.cat, zip(*phrases.children)))
    rows = np.arange(tall.sum()).repeat(wide.repeat(tall))
    columns = ranges(np.repeat([starts[child] for _, child in edges], tall), wide.repeat(tall))
    overlaps, means = slots.take(rows).meet(gaussians.take(columns))

    shares = np.split(overlaps.numpy(), np.cumsum(tall * wide)[:-1])
    for at, (parent, child) in reversed(list(enumerate(edges))):
        joint = shares[at].reshape(tall[at], -1) + inside[child]
        message = np.logaddexp.reduce(joint, 1)
        inside[parent], shares[at] = inside[parent] + message, np.exp(joint - message[:, None])
    posteriors = {0: np.exp(inside[0] - np.logaddexp.reduce(inside[0]))}
    for at, (parent, child) in enumerate(edges):
        shares[at] = shares[at] * posteriors[parent][:, None]
        posteriors[child] = shares[at].sum(0)
    weighted = np.concatenate(shares, axis=None)[:, None] * means.numpy()
    found = np.add.reduceat(weighted, starts_of(tall * wide))
    return torch.from_numpy(found[np.argsort([child for _, child in edges])]).float()


def _children(nodes: Nodes) -> dict[int, list[int]]:
    """Of each node that is no tag, in pre-order."""
    below: dict[int, list[int]] = {}
    unfinished: list[int] = []
    for at, (_, _, end, is_tag) in enumerate(nodes):
        if unfinished:
            below[unfinished[-1]].append(at)
            if end == nodes[unfinished[-1]][2]:
                unfinished.pop()
        if not is_tag:
            below[at] = []
            unfinished.append(at)
    return below
