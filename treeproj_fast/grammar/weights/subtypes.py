"""Latent variable grammars: each symbol has finitely many subtypes. One gives a PCFG or an HMM."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.weights.member import (
    Layout,
    Member,
    Potentials,
    Rates,
    once_per_change,
    peaks_by_token,
)
from treeproj_fast.grammar.words.lexicon import CountedLexicon, SubtypeLexicon
from treeproj_fast.grammar.words.vocabulary import Tokens, Vocabulary


class SubtypeWeights(nn.Module):
    """Log weights ``prior + log_weight``: a row for each rule and choice of its children's
    subtypes, and a column for each subtype of the parent. It starts near the rules' ``weights``.
    """

    prior: Tensor
    row_rules: Tensor
    parents: Tensor
    is_start: Tensor

    def __init__(
        self, weights: Tensor, parents: Tensor, rows: Tensor, start: int, subtypes: int
    ) -> None:
        """Rule r has ``rows[r]`` rows. The symbol ``start`` has no subtypes but its first."""
        super().__init__()
        row_rules = torch.repeat_interleave(rows)
        self.register_buffer("row_rules", row_rules, persistent=False)
        self.register_buffer("parents", parents[row_rules], persistent=False)
        self.register_buffer("is_start", parents == start, persistent=False)
        self.register_buffer("prior", (weights / rows).log()[row_rules, None], persistent=False)
        self.log_weight = nn.Parameter(0.5 * torch.randn(len(row_rules), subtypes) * (subtypes > 1))

    @once_per_change
    def forward(self) -> Tensor:
        """The weights themselves, not their logarithms."""
        return (self.prior + self.log_weight).exp_()

    @torch.no_grad()
    def maximise(self, smoothing: float) -> None:
        """The M-step. The gradient holds the expected counts. Smoothing draws a parent's
        subtypes towards their mean, the more so in rare rules."""
        assert self.log_weight.grad is not None
        counts = self.log_weight.grad + 1e-12
        totals = counts.new_zeros(int(self.parents.max()) + 1, counts.shape[1])
        totals.index_add_(0, self.parents, counts)
        shares = counts / totals[self.parents]
        mean = counts.sum(1) / totals.sum(1)[self.parents]
        seen = counts.new_zeros(len(self.is_start)).index_add_(0, self.row_rules, counts.sum(1))
        pull = (smoothing * (0.05 + 2 / (4 + seen))).clamp_max(1) * ~self.is_start
        shares = shares.lerp(mean[:, None], pull[self.row_rules, None])
        self.log_weight.copy_(shares.log() - self.prior)


class SubtypeGrammar(Member):
    rates: ClassVar[Rates] = {"log_weight": (0.1, 0.5)}

    def __init__(self, pcfg: Pcfg, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()
        rules, subtypes = pcfg.rules, settings.subtypes
        self.lexicon = _new_lexicon(vocabulary, settings)
        rows = torch.tensor([subtypes ** len(rule.children) for rule in rules.rules])
        self.layout, parents = Layout.of_subtypes(rules, subtypes), rules.rule_table[:, 0].long()
        self.weights = SubtypeWeights(pcfg.weights, parents, rows, rules.root, subtypes)

    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        lexical, rules = self.lexicon(tokens, places, tags), self.weights()
        offsets = peaks_by_token(lexical, places := places.to(rules.device), tokens)
        return Potentials.of_subtypes(rules, (lexical - offsets[places, None]).exp(), offsets)

    def scale_rules(self, log_factors: Tensor) -> None:
        own = self.weights
        own.log_weight.detach().add_(log_factors.to(own.prior.device)[own.row_rules, None])


class SubtypeChain(Member):
    rates: ClassVar[Rates] = {"log_weight": (0.05, 0.5)}

    def __init__(self, transitions: Tensor, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()
        self.lexicon = _new_lexicon(vocabulary, settings)
        self.tags, self.subtypes = tags, subtypes = len(transitions), settings.subtypes
        parents = torch.arange(tags).repeat_interleave(tags)
        rows = torch.full_like(parents, subtypes)
        self.weights = SubtypeWeights(transitions.flatten(), parents, rows, tags - 1, subtypes)

    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        weights = self.weights().view(self.tags, self.tags, self.subtypes, -1).mT
        parts = weights[-1, :, 0], weights, self.lexicon(tokens, places, tags).exp()
        arguments = {"tags": self.tags, "components": self.subtypes}
        arguments |= {"lexical_components": 1, "size": self.subtypes}
        return Potentials.of_chain("subtype_lattice", parts, arguments)


def _new_lexicon(vocabulary: Vocabulary, settings: Settings) -> nn.Module:
    if settings.kind.generative:
        return CountedLexicon(vocabulary, settings.subtypes)
    return SubtypeLexicon(vocabulary, settings, settings.subtypes)
