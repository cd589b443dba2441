"""Random grammars, and their scores by listing every tree in float64."""

import math
import random
from collections import defaultdict
from functools import cache

import torch
from torch.distributions import MultivariateNormal

from treeproj_fast import kernels

SLOTS = {
    "binary": ("parent", "left", "right"),
    "unary": ("parent", "child"),
    "lexical": ("parent",),
    "root": ("child",),
}
WORDS = ["a", "b", "c"]


def close(found, expected, tolerance=1e-4):
    found, expected = (torch.as_tensor(x).detach().cpu().double() for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-4)


def rng(seed):
    return torch.Generator().manual_seed(seed)


def on_cpu():
    return kernels.use_backend(kernels.INSTRUCTION_SETS[-1])


def random_rules(seed, components=3, dimensions=2, diagonal=True, full=False):
    """S reaches T through both A and B, and A is a tag as well as a phrase."""
    rng = random.Random(seed)
    shapes = [("root", "ROOT", ["S"]), ("root", "ROOT", [rng.choice("ABT")])]
    shapes += [("unary", a, [b]) for a, b in ["SA", "SB", "AT", "BT", rng.choice(["AS", "BU"])]]
    pairs = [(a, b, c) for a in "SAB" for b in "SABTU" for c in "SABTU"]
    chosen = {("S", "S", "T"), ("A", "T", "T"), *rng.sample(pairs, 3)}
    shapes += [("binary", a, [b, c]) for a, b, c in sorted(chosen)]
    shapes += [("lexical", "T", [word]) for word in WORDS]
    shapes += [("lexical", tag, [rng.choice(WORDS)]) for tag in "UA"]
    rng.shuffle(shapes)

    def gaussian():
        sigmas = [rng.uniform(-1.3, -0.5) for _ in range(dimensions if diagonal else 1)]
        own = {"mu": [rng.uniform(-0.5, 0.5) for _ in range(dimensions)], "log_sigma": sigmas}
        shears = range(full * dimensions * (dimensions - 1) // 2)
        return own | (
            {"shear": [rng.uniform(-1.6, 1.6) / dimensions for _ in shears]} if full else {}
        )

    def component(kind):
        return {"log_weight": rng.uniform(-1, 1)} | {slot: gaussian() for slot in SLOTS[kind]}

    return [
        {
            "type": kind,
            "lhs": lhs,
            "rhs": rhs,
            "components": [component(kind) for _ in range(rng.randint(1, components))],
        }
        for kind, lhs, rhs in shapes
    ]


def numbers(rules):
    """Every number of a rule list, in a fixed order."""
    found = []
    for rule in rules:
        for component in rule["components"]:
            found.append(component["log_weight"])
            for slot in SLOTS[rule["type"]]:
                found += [*component[slot]["mu"], *component[slot]["log_sigma"]]
                found += component[slot].get("shear", [])
    return torch.tensor(found, dtype=torch.float64)


def derivations(shapes, words):
    """Every tree, as (rule number, start, end, *children), from (type, lhs, rhs) shapes."""

    @cache
    def under(symbol, start, end, unaries):
        found = []
        for at, (kind, lhs, rhs) in enumerate(shapes):
            if lhs != symbol:
                continue
            if kind == "lexical" and start == end and rhs[0] == words[start]:
                found.append((at, start, end))
            elif kind == "root" or (kind == "unary" and unaries):
                below = under(rhs[0], start, end, unaries - (kind == "unary"))
                found += [(at, start, end, child) for child in below]
            elif kind == "binary":
                found += [
                    (at, start, end, left, right)
                    for split in range(start, end)
                    for left in under(rhs[0], start, split, 2)
                    for right in under(rhs[1], split + 1, end, 2)
                ]
        return found

    return under("ROOT", 0, len(words) - 1, 2)


def nodes(tree):
    return [tree, *(node for child in tree[3:] for node in nodes(child))]


def bracketed(shapes, tree):
    kind, lhs, rhs = shapes[tree[0]]
    inner = rhs[0] if kind == "lexical" else " ".join(bracketed(shapes, c) for c in tree[3:])
    return inner if kind == "root" else f"({lhs} {inner})"


def factors(shapes, tree):
    """What max-rule multiplies: anchored rules, with a span's unary chain as one."""
    chain = []
    while shapes[tree[0]][0] == "unary":
        chain.append(tree[0])
        tree = tree[3]
    own = [(*tree[:3], tree[3][2] if len(tree) > 3 else None)]
    own += [(tuple(chain), *tree[1:3])] if chain else []
    return own + [factor for child in tree[3:] for factor in factors(shapes, child)]


def max_rule_scores(shapes, trees, log_weights):
    """Each tree's text, with its log product of posteriors."""
    posteriors = defaultdict(float)
    for tree, share in zip(trees, log_weights.softmax(0).tolist()):
        for factor in factors(shapes, tree):
            posteriors[factor] += share
    return {
        bracketed(shapes, tree): sum(math.log(posteriors[f]) for f in factors(shapes, tree))
        for tree in trees
    }


def sheared(spread, size, power=1):
    """A A^T, as docs/grammars.md defines it, from rows of log sigmas and then any shears."""
    lower = torch.eye(size, dtype=torch.float64).repeat(len(spread), 1, 1)
    places = [(i, j) for i in range(size) for j in range(i)]
    for (i, j), shear in zip(places, spread[:, size:].T):
        lower[:, i, j] = shear
    factor = torch.diag_embed((power * spread[:, :size]).exp().expand(-1, size)) @ lower
    return factor @ factor.mT


def on_a_grid(mean, reach, points, **matrix):
    """Densities over a square grid, as [Gaussians, points]; the points; and the area of each."""
    line = torch.linspace(-reach, reach, points, dtype=torch.float64)
    grid = torch.cartesian_prod(line, line)
    densities = MultivariateNormal(mean, **matrix).log_prob(grid[:, None]).exp().T
    return densities, grid, (2 * reach / (points - 1)) ** 2


class Enumeration:
    """``values`` is ``numbers(rules)``, and takes the gradients."""

    def __init__(self, rules):
        self.shapes = [(rule["type"], rule["lhs"], tuple(rule["rhs"])) for rule in rules]
        self.values = numbers(rules).requires_grad_()
        first = rules[0]["components"][0][SLOTS[rules[0]["type"]][0]]
        self._sizes = [len(first["mu"]), len(first["log_sigma"]) + len(first.get("shear", []))]
        self._mixtures, at = [], 0
        for rule in rules:
            size = 1 + len(SLOTS[rule["type"]]) * sum(self._sizes)
            count = len(rule["components"])
            self._mixtures.append(self.values[at : (at := at + count * size)].view(count, size))
        self._overlap, self._weights = cache(self._overlap), cache(self._weights)

    def _gaussians(self, rule, slot):
        start = 1 + slot * sum(self._sizes)
        return self._mixtures[rule][:, start : start + sum(self._sizes)].split(self._sizes, 1)

    def _overlap(self, rule, slot, child):
        (mean, spread), (other, its) = self._gaussians(rule, slot), self._gaussians(child, 0)
        size = mean.shape[1]
        both = sheared(spread, size)[:, None] + sheared(its, size)
        return MultivariateNormal(mean[:, None], both).log_prob(other).exp()

    def _weights(self, tree):
        weights = self._mixtures[tree[0]][:, 0].exp()
        for slot, child in enumerate(tree[3:], self.shapes[tree[0]][0] != "root"):
            weights = weights * (self._overlap(tree[0], slot, child[0]) @ self._weights(child))
        return weights

    def trees(self, words):
        """Every tree of the sentence, and their log weights."""
        trees = derivations(self.shapes, words)
        return trees, torch.stack([self._weights(tree).sum() for tree in trees]).log()


class Integration(Enumeration):
    """In two dimensions, with each integral a sum over a grid."""

    def _density(self, rule, slot):
        mean, spread = self._gaussians(rule, slot)
        return on_a_grid(mean, 4, 101, covariance_matrix=sheared(spread, 2))

    def _overlap(self, rule, slot, child, moment=lambda grid: 1):
        (above, grid, area), (below, *_) = self._density(rule, slot), self._density(child, 0)
        return above * moment(grid) @ below.T * area

    def posterior_mean(self, tree, node):
        """Of the vector of a node of the tree."""

        def weight(own, moment):
            weights = self._mixtures[own[0]][:, 0].exp()
            for slot, child in enumerate(own[3:], self.shapes[own[0]][0] != "root"):
                chosen = [moment] if child is node else []
                overlap = Integration._overlap(self, own[0], slot, child[0], *chosen)
                weights = weights * (overlap @ weight(child, moment))
            return weights

        totals = [weight(tree, lambda grid, at=at: grid[:, at]).sum() for at in range(2)]
        return torch.stack(totals) / self._weights(tree).sum()
