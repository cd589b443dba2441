"""The first seam: what a latent grammar gives to inference."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor, run_sums
from treeproj_fast.grammar.rules.ruleset import BLOCK, RuleSet
from treeproj_fast.grammar.words.vocabulary import Tokens

type Rates = Mapping[str, tuple[float, float]]


class Potentials(NamedTuple):
    """A member's weights for one batch, in the form that a kernel of ``csrc/grammar`` reads."""

    kernel: str
    table: Tensor  # carries the gradient
    arguments: Mapping[str, Any]  # the kernel's other fields
    # Log weights that every analysis has and the table leaves out: by token, and once a sentence.
    offsets: Tensor | None = None
    sentence_offset: Tensor | float = 0.0

    @staticmethod
    def of_subtypes(rules: Tensor, words: Tensor, offsets: Tensor | None = None) -> "Potentials":
        """A parser's weights, with a column for each subtype of the parent. ``rules`` has a row for
        each rule and choice of its children's subtypes, ``words`` one for each (token, tag)."""
        arguments = {"rule_rows": len(rules), "subtypes": rules.shape[1]}
        table = functional.pad(torch.cat([rules, words]), (0, -rules.shape[1] % BLOCK))
        return Potentials("subtype_forest", table.flatten(), arguments, offsets)

    @staticmethod
    def of_chain(kernel: str, parts: Sequence[Tensor], fields: Mapping[str, int]) -> "Potentials":
        """A tagger's weights, in the ``parts`` that ``csrc/grammar/lattice/meeting.h`` lists."""
        flat = [*(part.flatten() for part in parts), parts[0].new_zeros(kernels.PADDING)]
        return Potentials(kernel, torch.cat(flat), fields)

    def left_out(self, lengths: Sequence[int]) -> Tensor:
        offsets = self.table.new_zeros(sum(lengths)) if self.offsets is None else self.offsets
        return run_sums(offsets, lengths) + self.sentence_offset


class Layout(NamedTuple):
    """What a parser must know of its members before it lays out a batch."""

    rule_table: Tensor  # the ``Rule`` records of ``csrc/grammar/tables.h``
    lexical_components: int
    mixtures: bool  # the table holds Gram matrices, which exact charts and component pruning need

    @staticmethod
    def of_subtypes(rules: RuleSet, subtypes: int) -> "Layout":
        """For ``Potentials.of_subtypes``."""
        table = torch.zeros_like(rules.rule_table)
        table[:, 0], table[:, 1] = rules.rule_table[:, 0], subtypes
        table[:, 2] = offset_tensor([subtypes ** len(rule.children) for rule in rules.rules])[:-1]
        return Layout(table, subtypes, mixtures=False)


class Member(nn.Module, ABC):
    """One latent grammar of a product. A member of a parser also has a ``layout``."""

    layout: Layout
    rates: ClassVar[Rates] = {}
    """Learning rate, and decay an epoch, for the parameters whose names contain a key."""

    @abstractmethod
    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        """The rules' weights, and those of each token ``places[i]`` under ``tags[i]``."""

    def scale_rules(self, log_factors: Tensor) -> None:
        """For a member of a parser: multiply each rule's weights."""
        raise NotImplementedError


def once_per_change[Owner: nn.Module, Tables](
    build: Callable[[Owner], Tables],
) -> Callable[[Owner], Tables]:
    """For a method that reads only its module's own weights, not those of its submodules.

    With gradients off, its result is kept until they change. They are compared by content, since
    an edit through ``.data`` changes no version counter.
    """
    kept: WeakKeyDictionary[Owner, tuple[list[Tensor], Tables]] = WeakKeyDictionary()

    @functools.wraps(build)
    def cached(owner: Owner) -> Tables:
        if torch.is_grad_enabled():
            return build(owner)
        own = *owner.parameters(recurse=False), *owner.buffers(recurse=False)
        weights, known = [tensor for tensor in own if tensor.is_floating_point()], kept.get(owner)
        if not known or not all(
            a.device == b.device and a.equal(b) for a, b in zip(known[0], weights)
        ):
            known = kept[owner] = [tensor.clone() for tensor in weights], build(owner)
        return known[1]

    return cached


def peaks_by_token(log_weights: Tensor, places: Tensor, tokens: Tokens) -> Tensor:
    """[tokens]: the greatest of [pairs, components] log weights, for ``Potentials.offsets``."""
    peaks = log_weights.new_zeros(len(tokens.scores))
    return peaks.scatter_reduce_(
        0, places, log_weights.detach().amax(1), "amax", include_self=False
    )
