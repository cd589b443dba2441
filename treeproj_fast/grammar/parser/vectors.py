"""Where each node of a given tree lies in its symbol's latent space."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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
        covariance = covariances.matrix(spread, mean.shape[1]).double()
        return Slot(unit * mean.double(), unit**2 * covariance)

    def meet(self, other: "Slot") -> tuple[Tensor, Tensor]:
        """For each pair, the log of the integral of their product, and that product's mean."""
        gaps, spreads = other.mean - self.mean[:, None], self.covariance[:, None] + other.covariance
        pulls = torch.linalg.solve(spreads, gaps[..., None])
        costs = (gaps * pulls[..., 0]).sum(2) + (2 * torch.pi * spreads).logdet()
        return -costs / 2, self.mean[:, None] + (self.covariance[:, None] @ pulls)[..., 0]


class Mixture(NamedTuple):
    log_weight: Tensor  # [K]
    parent: Slot
    children: list[Slot]


def rule_mixture(member: MixtureGrammar, rule: int) -> Mixture:
    own, rules = member.gaussians, member.gaussians.rules
    rows = list(rules.rows_of(rule))
    sides = [list(rules.columns_of(rule, side)) for side in range(len(rules.rules[rule].children))]
    return Mixture(
        (own.prior[rows] + own.log_weight[rows]).detach().cpu().double(),
        Slot.of(own.parent_mean[rows], own.parent_log_sigma[rows], own.unit),
        [Slot.of(own.child_mean.T[at], own.child_log_sigma.T[at], own.unit) for at in sides],
    )


def word_mixtures(member: MixtureGrammar, tokens: Tokens, symbols: Sequence[int]) -> list[Mixture]:
    """Of each token, under the tag that is given for it."""
    tags = torch.searchsorted(member.gaussians.rules.tag_symbols, torch.tensor(symbols))
    return [
        Mixture(weight.detach().cpu().double(), Slot.of(mean, spread, member.gaussians.unit), [])
        for weight, mean, spread in zip(*member.lexicon(tokens, torch.arange(len(tags)), tags))
    ]


def posterior_means(member: MixtureGrammar, tokens: Tokens, nodes: Nodes) -> Tensor:
    """[nodes, d]: each node's expected vector, given one sentence and this whole tree."""
    rules = member.gaussians.rules
    numbers = {rule[:2]: at for at, rule in enumerate(rules.rules)}
    words = word_mixtures(member, tokens, [symbol for symbol, _, _, is_tag in nodes if is_tag])
    meetings: dict[int, tuple[Tensor, Tensor]] = {}
    done: list[tuple[int, Slot, Tensor]] = []  # subtrees whose parent is still to come

    def over_children(parent: int, end: int) -> tuple[Slot, Tensor]:
        below = [done.pop()]
        if nodes[below[0][0]][2] < end:
            below.append(done.pop())
        own = rule_mixture(member, numbers[parent, tuple(nodes[at][0] for at, *_ in below)])
        weights = own.log_weight
        for slot, (at, child, inside) in zip(own.children, below):
            overlaps, means = slot.meet(child)
            meetings[at] = overlaps.requires_grad_(), means
            weights = weights + (overlaps + inside).logsumexp(1)
        return own.parent, weights

    with torch.enable_grad():
        for at, (symbol, start, end, is_tag) in reversed(list(enumerate(nodes))):
            word = words[start].parent, words[start].log_weight
            done.append((at, *(word if is_tag else over_children(symbol, end))))
        total = over_children(rules.root, nodes[0][2])[1].logsumexp(0)
        overlaps, means = zip(*(meetings[at] for at in range(len(nodes))))
        # The gradient by a log overlap is the posterior of its pair of components.
        shares = torch.autograd.grad(total, overlaps)
    return torch.stack([(a[..., None] * b).sum((0, 1)) for a, b in zip(shares, means)]).float()
