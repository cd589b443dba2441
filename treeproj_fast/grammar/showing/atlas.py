"""What lies where in each symbol's latent space, and which symbols are alike."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treeproj_fast.grammar.parser.grammar import Grammar
from treeproj_fast.grammar.parser.vectors import Mixture, Slot, rule_mixtures, word_mixtures
from treeproj_fast.grammar.weights.gaussians import NEUTRAL_SIGMA, MixtureGrammar
from treeproj_fast.grammar.weights.listed import ListedGrammar

REGIONS = 4
_WORDS_A_TAG = 80
_DEPTH = 60  # of the trees over which rules are counted


class Point(NamedTuple):
    """A component of a word, or of a rule that rewrites the symbol."""

    name: str
    uses: float
    vector: Tensor


class Context(NamedTuple):
    """A rule's child slot."""

    name: str
    uses: float
    log_weight: Tensor
    slot: Slot


class Region(NamedTuple):
    share: float  # of the symbol's uses
    contents: list[str]  # the most used first
    contexts: list[str]  # those that prefer it most first


class Space:
    """A symbol's points, in regions found by k-means. Rare ones count for more than their share."""

    def __init__(self, points: Sequence[Point], contexts: Sequence[Context]) -> None:
        self.points, self.contexts = sorted(points, key=lambda point: -point.uses), contexts
        vectors = torch.stack([point.vector for point in self.points])
        uses = torch.tensor([point.uses for point in self.points], dtype=torch.float64)
        weights = uses.sqrt() / uses.sqrt().sum()
        self.centres = _k_means(vectors, weights)
        shares = torch.bincount(self.nearest(vectors), uses, len(self.centres)) / uses.sum()
        shares, order = shares.sort(descending=True, stable=True)
        self.centres, shares = self.centres[order[shares > 0]], shares[shares > 0]
        self.labels = self.nearest(vectors).tolist()
        self.regions = list(
            map(Region, shares.tolist(), self._contents(), self._preferring(shares))
        )
        centred = vectors - weights @ vectors
        _, sizes, axes = torch.linalg.svd(weights.sqrt()[:, None] * centred, full_matrices=False)
        self.plane = torch.nn.functional.pad(centred @ axes[:2].T, (0, 2 - len(axes[:2])))
        self.shown = float((sizes[:2].square().sum() / sizes.square().sum()).nan_to_num(1.0))

    def nearest(self, vectors: Tensor) -> Tensor:
        return torch.cdist(vectors.double(), self.centres).argmin(1)

    def _contents(self) -> list[list[str]]:
        totals = [defaultdict[str, float](float) for _ in self.centres]
        for point, label in zip(self.points, self.labels):
            totals[label][point.name] += point.uses
        return [sorted(own, key=own.__getitem__, reverse=True) for own in totals]

    def _preferring(self, shares: Tensor) -> list[list[str]]:
        count, size = self.centres.shape
        spread = NEUTRAL_SIGMA**2 * torch.eye(size, dtype=torch.float64).expand(count, -1, -1)
        gains: list[list[tuple[float, str]]] = [[] for _ in range(count)]
        for name, uses, log_weight, slot in self.contexts:
            overlaps = slot.take((slice(None), None)).meet(Slot(self.centres, spread))[0]
            totals = (overlaps + log_weight[:, None]).logsumexp(0)
            preferred = (totals + shares.log()).softmax(0) - shares
            for own, gain in zip(gains, preferred.tolist()):
                own += [(gain * uses**0.5, name)] * (gain > 0.01)
        return [[name for _, name in sorted(own, reverse=True)] for own in gains]


def _k_means(vectors: Tensor, weights: Tensor) -> Tensor:
    """It starts from the first vector, and then from each that would gain the most."""
    centres = vectors[:1]
    for _ in range(REGIONS - 1):
        gains = weights * (vectors[:, None] - centres).square().sum(2).amin(1)
        if gains.max() > 0:
            centres = torch.cat([centres, vectors[gains.argmax(), None]])
    for _ in range(20):
        nearest = torch.cdist(vectors, centres).argmin(1)
        members = weights * (nearest == nearest.unique()[:, None])
        centres = members @ vectors / members.sum(1, keepdim=True)
    return centres


class Atlas:
    """Of a GM-LVeG's first member. Symbols are by number, the most used first."""

    def __init__(self, grammar: Grammar) -> None:
        member, rules = grammar.gaussian_members()[0], grammar.rules
        self.names = ["@" * (role == "part") + (label or "word") for label, role in rules.symbols]
        self.uses, rule_uses = _expected_counts(grammar)
        points, contexts = defaultdict[int, list[Point]](list), defaultdict[int, list](list)
        self._accepted: dict[int, dict[tuple, float]] = defaultdict(lambda: defaultdict(float))
        for at, ((parent, children, _), uses) in enumerate(zip(rules.rules, rule_uses)):
            mixture = rule_mixtures(member, [at])
            points[parent] += _points(self._text(children), uses, mixture)
            for side, (child, slot) in enumerate(zip(children, mixture.children)):
                others = (*children[:side], None, *children[side + 1 :])
                name = f"{self.names[parent]} → {self._text(others)}"
                contexts[child].append(Context(name, uses, mixture.log_weight, slot))
                self._accepted[child][parent, others] += uses
        for symbol, word, share, mixture in _words(grammar, member):
            points[symbol] += _points(word, share * self.uses[symbol], mixture)
        ranked = sorted(range(rules.root), key=lambda symbol: -self.uses[symbol])
        self.spaces = {
            symbol: Space(used, contexts[symbol])
            for symbol in ranked
            if (used := [point for point in points[symbol] if point.uses > 0])
        }

    def alike(self, symbol: int) -> list[tuple[int, float]]:
        """The others, by the Bhattacharyya coefficient of the contexts that accept them."""
        own, found = self._accepted[symbol], []
        for other in self.spaces.keys() - {symbol}:
            theirs = self._accepted[other]
            if shared := sum((own[key] * theirs[key]) ** 0.5 for key in own if key in theirs):
                found.append((other, shared / (sum(own.values()) * sum(theirs.values())) ** 0.5))
        return sorted(found, key=lambda pair: -pair[1])

    def _text(self, symbols: Sequence[int | None]) -> str:
        return " ".join("_" if symbol is None else self.names[symbol] for symbol in symbols)


def _points(name: str, uses: float, mixture: Mixture) -> list[Point]:
    shares = mixture.log_weight.softmax(0).tolist()
    return [Point(name, uses * share, mean) for share, mean in zip(shares, mixture.parent.mean)]


def _expected_counts(grammar: Grammar) -> tuple[list[float], list[float]]:
    """How often a sentence of the plain PCFG has each symbol, and each rule."""
    rules, weights = grammar.rules, grammar.pcfg.weights.double()
    parents, size = rules.rule_table[:, 0].long(), len(rules.symbols)
    shares = weights / torch.bincount(parents, weights)[parents]
    offspring = torch.zeros(size, size, dtype=torch.float64)
    for (parent, children, _), share in zip(rules.rules, shares.tolist()):
        for child in children:
            offspring[parent, child] += share
    counts = level = torch.eye(size, dtype=torch.float64)[rules.root]
    for _ in range(_DEPTH):
        counts = counts + (level := level @ offspring)
    return counts.tolist(), (counts[parents] * shares).tolist()


def _words(grammar: Grammar, member: MixtureGrammar) -> list[tuple[int, str, float, Mixture]]:
    """Each tag's commonest words, with their shares of it."""
    counts = defaultdict[int, Counter[str]](Counter)
    if grammar.vocabulary:
        for word, tag, count in grammar.vocabulary.counts.tolist():
            counts[grammar.rules.tags[tag]][grammar.vocabulary.words[word]] = count
    elif isinstance(member, ListedGrammar):
        for word, number in member.lexicon.words.items():
            for tag in (member.lexicon.entries[number] >= 0).nonzero()[:, 0].tolist():
                counts[grammar.rules.tags[tag]][word] = 1
    found = []
    for symbol, own in counts.items():
        common = own.most_common(_WORDS_A_TAG)
        tokens = grammar.encode([[word] for word, _ in common])
        weights, slots, _ = word_mixtures(member, tokens, [symbol] * len(common))
        mixtures = [Mixture(each, slots.take(at), []) for at, each in enumerate(weights)]
        found += [(symbol, w, n / own.total(), each) for (w, n), each in zip(common, mixtures)]
    return found
