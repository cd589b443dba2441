"""Learning how many components each rule has, by splitting and merging them between epochs.

A rule has a fixed room while it trains. A place that is not in use has a ``prior`` of -inf, so a
checkpoint has the same shapes at every epoch. ``packed`` removes those places at the end.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from treeproj_fast.grammar.rules.ruleset import RuleSet
from treeproj_fast.grammar.weights.gaussians import GaussianRules

# The log likelihood that a component must be worth, or it is merged with another. It is low until
# the last merge, so that young components have time to move apart.
_PENALTY, _PENALTY_WHILE_GROWING = 30.0, 3.0
_SPLIT_USES = 4.0  # in the gold trees
_NUDGE = 0.3


class _Mixtures(NamedTuple):
    """Each is [rules, room]."""

    prior: Tensor
    log_weight: Tensor
    shapes: Tensor  # and then every slot's mean, and every slot's spread


def start_small(gaussians: GaussianRules) -> None:
    """Two components a rule, or one where that is its room."""
    own = _read(gaussians)
    total, sizes = own.prior.logsumexp(1, keepdim=True), sizes_of(gaussians).clamp_max(2)[:, None]
    unused = torch.arange(own.prior.shape[1]) >= sizes
    _write(gaussians, own._replace(prior=(total - sizes.log()).where(~unused, -torch.inf)))


def resize(gaussians: GaussianRules, uses: Tensor, split: bool) -> None:
    """``uses`` is each row's expected count in the gold trees."""
    own, (rows, *_, has_room) = _read(gaussians), _places(gaussians.rules)
    uses = (uses.cpu()[rows].clamp_min(0) + 1e-6) * own.prior.isfinite()
    for _ in range(1, rows.shape[1]):
        _merge_cheapest(own, uses, _PENALTY_WHILE_GROWING if split else _PENALTY)
    if split:
        _split(own, uses, has_room, means=3 * gaussians.dimensions)
    _write(gaussians, own)


def sizes_of(gaussians: GaussianRules) -> Tensor:
    """The components that each rule has in use."""
    return _read(gaussians).prior.isfinite().sum(1)


def packed(gaussians: GaussianRules, rules: RuleSet) -> GaussianRules:
    """The same weight functions, for rules that have less room but enough."""
    own = _read(gaussians)
    used_first = own.prior.isinf().int().argsort(dim=1, stable=True)
    chosen = torch.arange(len(used_first))[:, None], used_first[:, : rules.rule_table[:, 1].max()]
    smaller = GaussianRules(rules, gaussians.dimensions, gaussians.covariance, gaussians.unit)
    _write(smaller, _Mixtures(*(part[chosen] for part in own)))
    return smaller.to(gaussians.prior.device).train(gaussians.training)


def _merge_cheapest(own: _Mixtures, uses: Tensor, penalty: float) -> None:
    """Ward's criterion is the log likelihood that two unit Gaussians lose when they are merged."""
    first, second = uses[:, :, None], uses[:, None]
    costs = first * second / (first + second) * torch.cdist(own.shapes, own.shapes).square() / 2
    costs = costs.where((first * second).triu(1) > 0, torch.inf)
    cost, pair = costs.flatten(1).min(1)
    rules = (cost < penalty).nonzero()[:, 0]
    kept, gone = ((rules, at) for at in torch.unravel_index(pair[rules], costs.shape[1:]))
    weight = (own.prior + own.log_weight)[kept].logaddexp((own.prior + own.log_weight)[gone])
    share = uses[gone] / (uses[kept] + uses[gone])
    own.shapes[kept] = own.shapes[kept].lerp(own.shapes[gone], share[:, None])
    own.prior[kept] = own.prior[kept].logaddexp(own.prior[gone])
    own.log_weight[kept] = weight - own.prior[kept]
    uses[kept] += uses[gone]
    own.prior[gone], uses[gone] = -torch.inf, 0


def _split(own: _Mixtures, uses: Tensor, has_room: Tensor, means: int) -> None:
    """The most used components of each rule take its free places."""
    ranked, heaviest = uses.sort(dim=1, descending=True, stable=True)
    is_free, free = (has_room & own.prior.isinf()).int().sort(dim=1, descending=True, stable=True)
    rules, ranks = ((ranked >= _SPLIT_USES) & is_free.bool()).nonzero().T
    old, new = (rules, heaviest[rules, ranks]), (rules, free[rules, ranks])
    own.prior[old] -= torch.tensor(2.0).log()
    for part in own:
        part[new] = part[old]
    nudge = torch.zeros_like(own.shapes[old])
    nudge[:, :means].normal_(std=_NUDGE)
    own.shapes[old] += nudge
    own.shapes[new] -= nudge


def _places(rules: RuleSet) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """[rules, room]: each component's row, left and right column, and whether it exists.

    A rule with one child has that one on both sides.
    """
    starts = [
        [own.start for own in (rules.rows_of(at), *(rules.columns_of(at, side) for side in sides))]
        for at, rule in enumerate(rules.rules)
        for sides in [(0, len(rule.children) - 1)]
    ]
    sizes = rules.rule_table[:, 1, None]
    numbers = torch.arange(int(sizes.max()))
    rows, left, right = torch.tensor(starts).T[..., None] + numbers.minimum(sizes - 1)
    return rows, left, right, numbers < sizes


def _slots(gaussians: GaussianRules) -> list[tuple[Tensor, Tensor]]:
    """What makes up ``shapes``: each table of parameters, and a component's places in it."""
    rows, left, right, _ = _places(gaussians.rules)
    means = gaussians.parent_mean, gaussians.child_mean.T, gaussians.child_mean.T
    spreads = gaussians.parent_log_sigma, gaussians.child_log_sigma.T, gaussians.child_log_sigma.T
    return list(zip(map(Tensor.detach, (*means, *spreads)), (rows, left, right) * 2))


def _read(gaussians: GaussianRules) -> _Mixtures:
    rows, *_, exists = _places(gaussians.rules)
    prior = gaussians.prior.cpu()[rows].where(exists, -torch.inf)
    shapes = torch.cat([table.cpu()[places] for table, places in _slots(gaussians)], 2)
    return _Mixtures(prior, gaussians.log_weight.detach().cpu()[rows], shapes)


def _write(gaussians: GaussianRules, own: _Mixtures) -> None:
    (rows, *_, exists), slots = _places(gaussians.rules), _slots(gaussians)
    parts = own.shapes.split([table.shape[1] for table, _ in slots], 2)
    slots += [(gaussians.prior, rows), (gaussians.log_weight.detach(), rows)]
    for (table, places), values in zip(slots, (*parts, own.prior, own.log_weight)):
        table[places[exists].to(table.device)] = values[exists].to(table.device)
