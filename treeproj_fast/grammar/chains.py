"""The latent taggers: weights for starts, transitions, emissions and ends, as a lattice reads them.

Transitions are [tags + 1, tags + 1], and the last tag is the boundary, which has no latent vector:
its row holds the starts and its column the ends.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from treeproj_fast.grammar.lexicon import CountedLexicon, MixtureLexicon, SubtypeLexicon
from treeproj_fast.grammar.passes import Potentials
from treeproj_fast.grammar.rules import BLOCK
from treeproj_fast.grammar.subtypes import SubtypeWeights
from treeproj_fast.grammar.vocabulary import Tokens

SCATTER = 0.6


def natural(log_weight: Tensor | float, mean: Tensor, log_sigma: Tensor) -> Tensor:
    """Weighted Gaussians as c, h, p, h, p, ...: see ``csrc/grammar/lattice/chains.h``."""
    log_sigma = log_sigma.expand_as(mean)
    precision = (-2 * log_sigma).exp()
    pull = precision * mean
    constant = log_weight - (0.5 * pull * mean + log_sigma).sum(-1)
    return torch.cat([constant[..., None], torch.stack([pull, precision], -1).flatten(-2)], -1)


class MixtureChain(nn.Module):
    """One GM-LVeG tagger. It starts as the HMM with these ``transitions``, but for its means."""

    prior: Tensor

    def __init__(
        self, transitions: Tensor, lexicon: MixtureLexicon, components: int, diagonal: bool
    ) -> None:
        super().__init__()
        self.lexicon, dimensions = lexicon, lexicon.dimensions
        shape = (*transitions.shape, components)
        self.register_buffer("prior", (transitions / components).log()[..., None], persistent=False)
        self.log_weight = nn.Parameter(torch.zeros(shape))
        # Over the first tag's vector, and over the second's.
        self.mean = nn.Parameter(SCATTER * torch.randn(2, *shape, dimensions))
        self.log_sigma = nn.Parameter(torch.zeros(2, *shape, dimensions if diagonal else 1))

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        """Emissions are scaled by (2π√3)^d, so that three standard Gaussians overlap by 1."""
        log_weight, dimensions = self.prior + self.log_weight, self.lexicon.dimensions
        components = log_weight.shape[-1]
        padding = -components % BLOCK
        leaving = natural(log_weight, self.mean[0], self.log_sigma[0]).transpose(-1, -2)
        if padding:
            absent = leaving.new_zeros(leaving.shape[2], 1)
            absent[0], absent[2::2] = -torch.inf, 1.0
            leaving = torch.cat([leaving, absent.expand(*leaving.shape[:3], padding)], -1)
        weight, mean, log_sigma = self.lexicon(tokens, places, tags)
        parts = (
            functional.pad(log_weight[-1].exp(), (0, padding)),
            natural(0.0, self.mean[1], self.log_sigma[1]),
            leaving,
            natural(weight + dimensions / 2 * math.log(3), mean, log_sigma),
        )
        arguments = {
            "tags": len(log_weight),
            "components": components,
            "dimensions": dimensions,
            "spherical": self.log_sigma.shape[-1] == 1,
            "lexical_components": self.lexicon.components,
        }
        return Potentials("mixture_lattice", torch.cat([p.flatten() for p in parts]), arguments)


class SubtypeChain(nn.Module):
    """One LVG tagger. With one subtype it is an HMM."""

    def __init__(
        self, transitions: Tensor, lexicon: SubtypeLexicon | CountedLexicon, subtypes: int
    ) -> None:
        super().__init__()
        self.lexicon, self.tags, self.subtypes = lexicon, len(transitions), subtypes
        parents = torch.arange(self.tags).repeat_interleave(self.tags)
        rows = torch.full_like(parents, subtypes)
        self.weights = SubtypeWeights(transitions.flatten(), parents, rows, self.tags - 1, subtypes)

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        weights = self.weights().exp().view(self.tags, self.tags, self.subtypes, -1).transpose(2, 3)
        weights = functional.pad(weights, (0, -self.subtypes % BLOCK))
        parts = weights[-1, :, 0], weights, self.lexicon(tokens, places, tags).exp()
        arguments = {"tags": self.tags, "components": self.subtypes}
        return Potentials("subtype_lattice", torch.cat([p.flatten() for p in parts]), arguments)
