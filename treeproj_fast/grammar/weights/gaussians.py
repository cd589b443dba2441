"""GM-LVeGs: each symbol has a latent vector, and each rule a mixture of Gaussians over them."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import RuleSet
from treeproj_fast.grammar.settings import Covariance, Settings
from treeproj_fast.grammar.weights import covariances
from treeproj_fast.grammar.weights.member import (
    Layout,
    Member,
    Potentials,
    Rates,
    once_per_change,
    peaks_by_token,
)
from treeproj_fast.grammar.words.lexicon import MixtureLexicon, Mixtures
from treeproj_fast.grammar.words.vocabulary import Tokens, Vocabulary

NEUTRAL_SIGMA = (4 * math.pi) ** -0.5
"""Two Gaussians with this σ and one mean have an overlap of 1."""

SCATTER = 0.6
MAX_TABLE = 2**31 - 1


class _RulePart(NamedTuple):
    """The part of the overlap table that no sentence changes, and what the rest is built from."""

    table: Tensor
    panels: Tensor
    row_weights: Tensor
    columns: tuple[Tensor, Tensor]  # means and variances
    binary: Tensor  # the log weight taken out of each binary rule
    root: Tensor  # and out of each root rule


class GaussianRules(nn.Module):
    """A weight and a parent Gaussian for each row of the overlap table; one for each column.

    A log weight is ``prior + log_weight``, a mean ``unit * mean``, a σ ``unit * exp(log_sigma)``.
    With ``NEUTRAL_SIGMA`` as the unit, parameters of zero are then the PCFG in ``prior``.
    """

    prior: Tensor

    def __init__(
        self, rules: RuleSet, dimensions: int, covariance: Covariance, unit: float
    ) -> None:
        super().__init__()
        self.rules, self.unit = rules, unit
        self.dimensions, self.covariance = dimensions, covariance
        rows, columns = sum(rules.row_counts), int(rules.widths.sum())
        sigmas = covariances.spread_size(covariance, dimensions)
        self.register_buffer("prior", torch.zeros(rows))
        self.log_weight = nn.Parameter(torch.zeros(rows))
        self.parent_mean = nn.Parameter(torch.zeros(rows, dimensions))
        self.parent_log_sigma = nn.Parameter(torch.zeros(rows, sigmas))
        self.child_mean = nn.Parameter(torch.zeros(dimensions, columns))
        self.child_log_sigma = nn.Parameter(torch.zeros(sigmas, columns))

    def forward(self, tokens: Tokens, places: Tensor, tags: Tensor, words: Mixtures) -> Potentials:
        """The rules' panels, then a lexical panel for each symbol. ``tags`` ascends.

        Every tree has a root rule, a lexical rule a word, and one binary rule fewer. So the
        heaviest of each kind can be scaled to 1, which keeps the table within float32.
        """
        above, places = self._rule_part(), places.to(self.prior.device)
        rows = self._moments(words.mean.flatten(0, 1), words.log_sigma.flatten(0, 1))
        sizes = words.log_weight + self._log_norms(words.log_sigma)
        offsets = peaks_by_token(sizes, places, tokens)
        log_weight = (words.log_weight - offsets[places, None]).flatten()
        counts = torch.bincount(self.rules.tag_symbols[tags], minlength=len(self.rules.symbols))
        gaussians = log_weight, *rows, *above.columns
        table, panels = self._overlaps(above.table, counts * sizes.shape[1], *gaussians)
        arguments = {"panels": above.panels, "row_weights": above.row_weights}
        arguments |= {"lexical_panels": panels, "lexical_weights": log_weight.detach().exp()}
        left_out = offsets + above.binary, above.root - above.binary
        return Potentials("mixture_forest", table, arguments, *left_out)

    @once_per_change
    def _rule_part(self) -> _RulePart:
        rules, device = self.rules, self.prior.device
        is_binary = (rules.row_children == 2).to(device)
        is_root = (rules.row_symbols == rules.root).to(device)
        root_columns = torch.arange(self.child_mean.shape[1], device=device)
        root_columns = root_columns >= int(rules.first_columns[-1])

        # The root symbol has no vector: its rows and its column overlap by exactly 1.
        is_sigma = torch.arange(len(self.child_log_sigma), device=device) < self.dimensions
        neutral = math.log(NEUTRAL_SIGMA / self.unit) * is_sigma
        spreads = torch.where(is_root[:, None], neutral, self.parent_log_sigma)
        rows = self._moments(self.parent_mean.masked_fill(is_root[:, None], 0), spreads)
        means, variances = self._moments(
            self.child_mean.masked_fill(root_columns, 0).T,
            torch.where(root_columns, neutral[:, None], self.child_log_sigma).T,
        )
        columns = means.T.contiguous(), variances.T.contiguous()
        log_weight = self.prior + self.log_weight
        sizes = log_weight.detach() + self._log_norms(spreads)
        binary, root = (
            sizes.masked_fill(~own, -torch.inf).amax().nan_to_num(neginf=0.0)
            for own in (is_binary, is_root)
        )
        log_weight = log_weight - (binary * is_binary + root * is_root)
        counts = torch.tensor(rules.row_counts)
        table, panels = self._overlaps(self.prior[:0], counts, log_weight, *rows, *columns)
        return _RulePart(table, panels, log_weight.detach().exp(), columns, binary, root)

    def _overlaps(self, before: Tensor, rows: Tensor, *gaussians: Tensor) -> tuple[Tensor, Tensor]:
        """The table ``before``, then a panel of ``rows[symbol]`` rows for each symbol."""
        widths, first_columns = self.rules.widths, self.rules.first_columns
        offsets = len(before) + offset_tensor(rows * widths)
        if offsets[-1] + kernels.PADDING > MAX_TABLE:
            raise ValueError("the grammar has too many components for its number of rules")
        fields = [offsets[:-1], offset_tensor(rows)[:-1], rows, first_columns, widths]
        panels = torch.stack(fields, 1).to(before.device, torch.int32)
        return _Overlaps.apply(panels, int(offsets[-1]), before, *gaussians), panels

    def _moments(self, mean: Tensor, log_sigma: Tensor) -> tuple[Tensor, Tensor]:
        return self.unit * mean, self.unit**2 * covariances.variances(log_sigma, self.dimensions)

    def _log_norms(self, log_sigma: Tensor) -> Tensor:
        """The log of each Gaussian's overlap with itself."""
        volumes = covariances.log_volume(log_sigma.detach(), self.dimensions)
        return self.dimensions * math.log(NEUTRAL_SIGMA / self.unit) - volumes


class MixtureGrammar(Member):
    """``lexicon`` gives ``Mixtures`` with this many components."""

    rates: ClassVar[Rates] = {
        "log_weight": (0.03, 0.8),
        "log_sigma": (0.01, 0.25),
        "mean": (0.05, 1.3),
    }

    def __init__(self, gaussians: GaussianRules, lexicon: nn.Module, components: int) -> None:
        super().__init__()
        self.gaussians, self.lexicon = gaussians, lexicon
        self.layout = Layout(gaussians.rules.rule_table, components, mixtures=True)

    def scale_rules(self, log_factors: Tensor) -> None:
        prior = self.gaussians.prior
        prior += log_factors[self.gaussians.rules.row_rules].to(prior.device)

    def adopt(self, gaussians: GaussianRules) -> None:
        self.gaussians = gaussians
        self.layout = self.layout._replace(rule_table=gaussians.rules.rule_table)

    @classmethod
    def near(cls, pcfg: Pcfg, vocabulary: Vocabulary, settings: Settings) -> "MixtureGrammar":
        """Start as the PCFG, but for means scattered at random."""
        rules, lexicon = pcfg.rules, MixtureLexicon(vocabulary, settings)
        gaussians = GaussianRules(
            rules, lexicon.dimensions, settings.kind.covariance, NEUTRAL_SIGMA
        )
        nn.init.normal_(gaussians.parent_mean, std=SCATTER)
        nn.init.normal_(gaussians.child_mean, std=SCATTER)
        shares = pcfg.weights / rules.rule_table[:, 1]
        lost_to_scatter = lexicon.dimensions / 2 * math.log(1 + SCATTER**2)
        gaussians.prior.copy_(shares.log()[rules.row_rules] + lost_to_scatter)
        return cls(gaussians, lexicon, lexicon.components)

    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        return self.gaussians(tokens, places, tags, self.lexicon(tokens, places, tags))


class MixtureChain(Member):
    """A tagger that starts as the HMM with these ``transitions``, but for its means."""

    prior: Tensor
    rates: ClassVar[Rates] = {
        "log_weight": (0.03, 0.3),
        "log_sigma": (0.01, 0.25),
        "mean": (0.05, 0.5),
    }

    def __init__(self, transitions: Tensor, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()
        assert isinstance(settings.components, int)
        self.lexicon = MixtureLexicon(vocabulary, settings)
        shape, dimensions = (*transitions.shape, settings.components), self.lexicon.dimensions
        self.register_buffer("prior", (transitions / shape[2]).log()[..., None], persistent=False)
        self.log_weight = nn.Parameter(torch.zeros(shape))
        # Over the first tag's vector, and over the second's.
        self.mean = nn.Parameter(SCATTER * torch.randn(2, *shape, dimensions))
        self.log_sigma = nn.Parameter(torch.zeros(2, *shape, self.lexicon.sigmas))

    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        """Emissions are scaled by (2π√3)^d, so that three standard Gaussians overlap by 1."""
        weight, mean, log_sigma = self.lexicon(tokens, places, tags)
        emissions = _natural(weight + self.lexicon.dimensions / 2 * math.log(3), mean, log_sigma)
        arguments = dict(zip(("tags", "components", "dimensions"), self.mean.shape[2:]))
        arguments |= {"lexical_components": weight.shape[1], "size": emissions.shape[-1]}
        is_full = self.lexicon.sigmas > self.lexicon.dimensions
        kernel = "full_mixture_lattice" if is_full else "mixture_lattice"
        return Potentials.of_chain(kernel, [*self._transitions(), emissions], arguments)

    @once_per_change
    def _transitions(self) -> tuple[Tensor, ...]:
        log_weight = self.prior + self.log_weight
        leaving = _natural(log_weight, self.mean[0], self.log_sigma[0]).mT.contiguous()
        return log_weight[-1].exp(), leaving, _natural(0.0, self.mean[1], self.log_sigma[1])


def _natural(log_weight: Tensor | float, mean: Tensor, log_sigma: Tensor) -> Tensor:
    """Weighted Gaussians as c, p and h: see ``csrc/grammar/lattice/chains.h``.

    Of a full one, it is the precision that is sheared, which spares inverting it.
    """
    if log_sigma.shape[-1] > (dimensions := mean.shape[-1]):
        matrices = covariances.matrix(log_sigma, dimensions, power=-1)
        precision = covariances.lower_triangle(matrices)
        pull = (matrices * mean[..., None, :]).sum(-1)
    else:
        pull = (precision := (-2 * log_sigma).exp()) * mean
    size = 0.5 * (pull * mean).sum(-1) + covariances.log_volume(log_sigma, dimensions)
    return torch.cat([(log_weight - size)[..., None], precision, pull], -1)


class _Overlaps(torch.autograd.Function):
    _INPUTS = ("log_weight", "row_mean", "row_variance", "column_mean", "column_variance")

    @staticmethod
    def forward(ctx: Any, panels: Tensor, size: int, before: Tensor, *inputs: Tensor) -> Tensor:
        table = before.new_empty(size + kernels.PADDING)
        table[: len(before)], table[size:] = before, 0  # a forest reads whole blocks
        kernels.run("overlaps", panels=panels, **dict(zip(_Overlaps._INPUTS, inputs)), table=table)
        ctx.before = len(before)
        ctx.save_for_backward(panels, table, *inputs)
        return table

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, table_gradient: Tensor) -> tuple[Tensor | None, ...]:
        panels, table, *inputs = ctx.saved_tensors
        gradients = [torch.zeros_like(value) for value in inputs]
        kernels.run(
            "overlap_gradients",
            **dict(zip(_Overlaps._INPUTS, inputs)),
            **{f"{name}_gradient": value for name, value in zip(_Overlaps._INPUTS, gradients)},
            panels=panels,
            table=table,
            table_gradient=table_gradient.contiguous(),
        )
        return None, None, table_gradient[: ctx.before], *gradients
