"""``Tagger``: an HMM that prunes, and latent chains that decide."""

import pkgutil
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import filled_slices, offsets_of
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.inference.lattice import Lattices
from treeproj_fast.grammar.product import Product
from treeproj_fast.grammar.settings import TAG_THRESHOLD, Settings, Task, require_precision
from treeproj_fast.grammar.tagger.classes import MOST_APART, tag_classes
from treeproj_fast.grammar.tagger.hmm import prune_tags
from treeproj_fast.grammar.words.context import new_context
from treeproj_fast.grammar.words.vocabulary import Sentences, Tokens, Vocabulary, words_of
from treeproj_fast.resuming import seeded

_BATCH_CELLS = 3_200_000  # tokens by tags
_CONTEXT_TOKENS = 8000
_EXACT_BATCH_EDGES = 4_000_000


class Tagging(NamedTuple):
    tags: list[str]
    posteriors: list[float]


class _Description(storage.Description):
    task: ClassVar[Task] = "tagger"
    column: str
    tags: tuple[str, ...]
    words: list[str]


class Tagger(Product):
    """Get one from ``train_tagger`` or ``Tagger.load``. ``column`` is the CoNLL-U column that its
    tags belong in."""

    task = "tagger"

    def __init__(
        self,
        tags: Sequence[str],
        transitions: Tensor,
        vocabulary: Vocabulary,
        settings: Settings,
        column: str = "upos",
        encoder: Any = None,
    ) -> None:
        """``encoder`` is the recipe of a stored one."""
        new_member, count = pkgutil.resolve_name(settings.kind.tagger or ""), settings.members or 1
        classes = tag_classes(tags, vocabulary.tag_shares, transitions)
        shared = classes.transitions if classes else transitions
        with seeded(settings.seed):
            members = [new_member(shared, vocabulary, settings) for _ in range(count)]
            context = new_context(settings, vocabulary, 0, encoder)
        super().__init__(members, settings, context)
        self.tags, self.transitions = tuple(tags), transitions
        self.vocabulary, self.column, self._classes = vocabulary, column, classes

    def stored(self) -> tuple[storage.Description, dict[str, Tensor]]:
        own = self.column, self.tags, self.vocabulary.words
        tensors = {"transitions": self.transitions, "word_counts": self.vocabulary.counts}
        told = _Description(*own, **self.told())
        return told, tensors | self.state_dict()

    @classmethod
    def load(
        cls,
        folder: storage.Folder,
        device: str | torch.device | None = None,
        precision: str = "fp32",
    ) -> "Tagger":
        """``precision`` is as for ``Grammar.load``."""

        def build(told: _Description, tensors: dict[str, Tensor]) -> Tagger:
            words = Vocabulary(told.words, tensors.pop("word_counts"), len(told.tags))
            settings = told.settings.completed(cls.task)
            parts = told.tags, tensors.pop("transitions"), words
            tagger = cls(*parts, settings, told.column, told.encoder)
            tagger.load_state_dict(tensors)
            tagger.history = told.history
            return tagger

        require_precision(precision)
        target = kernels.resolve_device(device)
        return storage.read(folder, _Description, build).use_precision(precision).to(target)

    @torch.no_grad()
    def tag(self, sentences: Sentences, threshold: float = TAG_THRESHOLD) -> list[list[str]]:
        """The tags with the greatest product of tag and transition posteriors, among those whose
        HMM posterior is above ``threshold``. With 0 it is exact."""
        result: list[list[str]] = []
        for lattices in self._lattices_for(sentences, threshold):
            result += _split(
                self._names(lattices.decode(self.potentials(lattices))), lattices.lengths
            )
        return result

    @torch.no_grad()
    def decode(self, sentences: Sentences, threshold: float = TAG_THRESHOLD) -> list[Tagging]:
        """The tags of ``tag``, with their posteriors."""
        result: list[Tagging] = []
        for lattices in self._lattices_for(sentences, threshold):
            tags, posteriors = lattices.decode_with_posteriors(self.potentials(lattices))
            parts = (_split(own, lattices.lengths) for own in (self._names(tags), posteriors))
            result += map(Tagging, *parts)
        return result

    def loss(
        self, sentences: Sentences, tags: Sequence[Sequence[str]], threshold: float = 0.0
    ) -> Tensor:
        """The summed -log P(tags | words), differentiable. A product gives its members' mean."""
        words, numbers = words_of(sentences), {tag: at for at, tag in enumerate(self.tags)}
        if [len(sentence) for sentence in words] != [len(own) for own in tags]:
            raise ValueError("each word needs one tag")
        if unknown := {tag for own in tags for tag in own} - set(numbers):
            raise ValueError(f"the tagger has no tag {min(unknown)!r}")
        gold = torch.tensor([numbers[tag] for own in tags for tag in own])
        words = list(map(self.vocabulary.respelled, words))
        tokens = self.in_context(self.vocabulary.encode(words), words)
        losses = self.lattice_losses(tokens, gold, threshold)
        return torch.stack(list(losses)).mean()

    def lattice_losses(
        self, tokens: Tokens, gold: Tensor, threshold: float | None
    ) -> Iterator[Tensor]:
        """For each member, the summed log Z (given a ``threshold``) less that of ``gold``."""
        words, lengths = torch.arange(len(gold)), tokens.lengths
        kept = [gold[:, None] == torch.arange(len(self.tags))]
        if threshold is not None:
            kept += [
                kept[0] | prune_tags(self.transitions, tokens.scores, words, lengths, threshold)
            ]
        return self.losses(self._lattices(tokens, words, lengths, kept))

    def _lattices_for(self, sentences: Sentences, threshold: float) -> Iterator[Lattices]:
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
        if self._classes and not threshold:
            raise ValueError(f"exact tagging is for up to {MOST_APART} tags; give a threshold")
        words = list(map(self.vocabulary.respelled, words_of(sentences)))
        lengths, tags = list(map(len, words)), len(self.tags)
        budget = (
            _BATCH_CELLS // max(tags, 64) if threshold > 1e-6 else _EXACT_BATCH_EDGES // tags**2
        )
        for part in filled_slices(
            lengths, min(budget, _CONTEXT_TOKENS) if self.context else budget
        ):
            if self.context:
                types = self.in_context(self.vocabulary.encode(words[part]), words[part])
                of_token = torch.arange(len(types.scores))
            else:  # the repeats of a word are alike
                types, of_token = self.vocabulary.encode_types(words[part])
            kept = prune_tags(self.transitions, types.scores, of_token, lengths[part], threshold)
            yield self._lattices(types, of_token, lengths[part], [kept])

    def _lattices(
        self, tokens: Tokens, words: Tensor, lengths: list[int], kept: list[Tensor]
    ) -> Lattices:
        if not self._classes:
            return Lattices(tokens, words, lengths, kept, self.device)
        shares, reading = self._classes.log_shares, tokens.reading
        reading = reading and reading._replace(scores=reading.scores + shares.to(self.device))
        tokens = tokens._replace(scores=tokens.scores + shares, reading=reading)
        return Lattices(tokens, words, lengths, kept, self.device, self._classes.of_tag)

    def _names(self, tags: np.ndarray) -> np.ndarray:
        return np.array(self.tags, dtype=object)[tags]

    @staticmethod
    def small_case(device: torch.device) -> list[Tensor]:
        vocabulary = Vocabulary(["a", "b"], torch.tensor([[0, 0, 3], [0, 1, 2], [1, 1, 4]]), 2)
        settings = Settings(members=1, components=2, dimensions=2, embedding=4)
        tagger = Tagger("XY", torch.full((3, 3), 1 / 3), vocabulary, settings).to(device)
        return [tagger.loss(["a b a a b", "b", "a b"], ["XYYXY", "Y", "XY"]).detach()]


def _split(values: np.ndarray, lengths: list[int]) -> list[list[Any]]:
    flat = values.tolist()
    return [flat[start:end] for start, end in pairwise(offsets_of(lengths).tolist())]
