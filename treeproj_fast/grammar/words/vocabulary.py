"""What the training words say about any word: its features, and a smoothed guess at its tag."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count, cycle, groupby, islice, repeat
from operator import getitem, itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.grammar.words.spans import SpanOdds
from treeproj_fast.grammar.words.spelling import Speller

type Words = Sequence[str]
type Sentences = Iterable[str | Words]

RARE = 10
"""Words seen at most this often stand for the unseen ones."""

_DIGITS = re.compile(r"\d")
# The columns of features_of(), and how many tokens each step of the back-off is worth.
WORD, _LOWER, ENDING = 0, 1, 4
_BACK_OFF = ((2, 2.0), (3, 4.0), (4, 4.0), (5, 4.0), (6, 4.0))
FEATURES = 13


class _Shapes(dict[int, str]):
    def __missing__(self, code: int) -> str:
        letter = chr(code)
        kind = unicodedata.category(letter)[0]
        shape = "A" if letter.isupper() else {"L": "a", "M": "a", "N": "0"}.get(kind, letter)
        return self.setdefault(code, shape)


_SHAPES = _Shapes()


def features_of(word: str) -> tuple[str, ...]:
    """The word, then ever finer classes that contain it, then its shape and affixes."""
    if word.isascii() and word.isalpha() and word[1:].islower():  # most words, and much quicker
        lower = word.lower()
        kind, shape = ("a", "a") if word == lower else ("A", "Aa")
    else:
        word = unicodedata.normalize("NFC", word)
        lower, letters = word.lower(), word.translate(_SHAPES)
        kind = "A" if letters[0] == "A" else "a" if "a" in letters else "_"
        if "0" in letters:
            kind, lower = kind + "0", _DIGITS.sub("0", lower)
        shape = "".join(map(itemgetter(0), islice(groupby(letters), 6)))
    two, three, before = lower[-2:], lower[-3:], kind + " "
    return (
        word,
        lower,
        kind + "-" if "-" in word else kind,
        before + lower[-1],
        before + two,
        before + three,
        before + lower[-4:],
        shape,
        two,
        three,
        lower[:2],
        lower[:3],
        lower[:5],
    )


def words_of(sentences: Sentences, limit: float = math.inf) -> list[Words]:
    """Strings are split on white space."""
    if isinstance(sentences, str):
        raise ValueError("give a list of sentences, not one string")
    result: list[Words] = []
    for at, item in enumerate(sentences):
        result.append(words := item.split() if isinstance(item, str) else item)
        if not words or (words is item and "" in words):
            raise ValueError(f"sentence {at} is empty, or has an empty word")
        if len(words) > limit:
            raise ValueError(f"sentence {at} has {len(words)} words; the limit is {limit}")
    return result


def _distinct[Item](items: list[Item]) -> tuple[list[Item], Tensor]:
    """The different items, and each item's place among them."""
    places: dict[Item, int] = defaultdict(count().__next__)
    numbers = _numbers(map(places.__getitem__, items))
    return list(places), numbers


def _numbers(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))


class Reading(NamedTuple):
    """What an encoder makes of some sentences. It is on the model's device, and differentiable."""

    vectors: Tensor  # [tokens, d]
    tags: Tensor  # [tokens, tags] log probabilities
    scores: Tensor  # the same, as ``Tokens.scores``


class Tokens(NamedTuple):
    """Sentences laid end to end."""

    features: Tensor  # [tokens, features]
    scores: Tensor  # [tokens, tags] log weight of the word given each tag
    lengths: list[int]
    reading: Reading | None = None
    spans: SpanOdds | None = None
    allowed: Tensor | None = None  # [tokens, tags], if the caller gave tags

    @property
    def candidate_scores(self) -> Tensor:
        """``scores``, with -inf for the tags that are not ``allowed``."""
        allowed = self.allowed
        return self.scores if allowed is None else self.scores.masked_fill(~allowed, -torch.inf)

    def split(self) -> list["Tokens"]:
        pieces = zip(self.features.split(self.lengths), self.scores.split(self.lengths))
        return [Tokens(features, scores, [len(scores)]) for features, scores in pieces]


class Corpus(NamedTuple):
    """Sentences as rows of two tables: a row for each token would not fit, with many tags."""

    features: Tensor
    scores: Tensor
    sentences: Sequence[Tensor]

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.sentences))

    def batch(self, indices: Iterable[int]) -> Tokens:
        chosen = [self.sentences[at] for at in indices]
        rows = torch.cat(chosen)
        return Tokens(self.features[rows], self.scores[rows], list(map(len, chosen)))


class Vocabulary:
    """Counts of (word, tag), and all that follows from them. Feature 0 is any unseen one."""

    def __init__(self, words: Words, counts: Tensor, tags: int) -> None:
        """``counts`` has rows of (word, tag, count)."""
        self.words, self.counts, self.tags = list(words), counts, tags
        self._word_numbers = {word: number for number, word in enumerate(self.words)}
        fresh = count(1).__next__
        columns: list[dict[str, int]] = [defaultdict(fresh) for _ in range(FEATURES)]
        names = chain.from_iterable(map(features_of, self.words))
        self._features = _numbers(map(getitem, cycle(columns), names)).view(-1, FEATURES)
        self._columns, size = list(map(dict, columns)), fresh()

        table = torch.zeros(len(self.words), tags)
        table.index_put_((counts[:, 0], counts[:, 1]), counts[:, 2].float(), accumulate=True)
        totals = table.sum(1)
        self.respelled = Speller(dict(zip(self.words, totals.tolist())))
        self._is_rare = totals <= RARE
        rare = table * self._is_rare[:, None]
        self._by_feature = torch.zeros(size, tags)
        for column in (WORD, _LOWER, *(column for column, _ in _BACK_OFF)):
            source = table if column in (WORD, _LOWER) else rare
            self._by_feature.index_add_(0, self._features[:, column], source)
        self.tag_shares = (table.sum(0) + 0.1) / (table.sum(0) + 0.1).sum()
        self._unseen = (rare.sum(0) + 0.1) / (rare.sum(0) + 0.1).sum()

        # A feature seen once gets no embedding: in training it must look as it will in new text.
        seen = torch.zeros(size)
        seen.index_add_(0, self._features.flatten(), totals.repeat_interleave(FEATURES))
        embedded = seen > 1
        self._embedding = embedded.cumsum(0) * embedded
        self.embedding_counts = torch.cat([torch.ones(1), seen[embedded]])
        self._known = self._embedding[self._features], self._scores(self._features)

    @classmethod
    def count(
        cls, sentences: Sequence[Words], tagging: Sequence[Sequence[int]], tags: int
    ) -> "Vocabulary":
        numbers: dict[str, int] = {}
        pairs = Counter(zip(chain.from_iterable(sentences), chain.from_iterable(tagging)))
        rows = [(numbers.setdefault(w, len(numbers)), tag, n) for (w, tag), n in pairs.items()]
        return cls(list(numbers), torch.tensor(rows), tags)

    def encode(self, sentences: Sequence[Words]) -> Tokens:
        types, of_token = self.encode_types(sentences)
        lengths = [len(sentence) for sentence in sentences]
        return Tokens(types.features[of_token], types.scores[of_token], lengths)

    def corpus(self, sentences: Sequence[Words], tagging: Sequence[Sequence[int]]) -> Corpus:
        """The training sentences. Each token's own count is left out, so that rare words are as
        uncertain in training as they will be in new text."""
        pairs = zip(chain.from_iterable(sentences), chain.from_iterable(tagging))
        distinct, of_token = _distinct(list(pairs))
        words, tags = zip(*distinct)
        known = _numbers(map(self._word_numbers.__getitem__, words))
        features, own = self._features[known], torch.eye(self.tags)[list(tags)]
        scores = self._scores(features, own, own * self._is_rare[known, None])
        return Corpus(self._embedding[features], scores, of_token.split(list(map(len, sentences))))

    def encode_types(self, sentences: Sequence[Words]) -> tuple[Tokens, Tensor]:
        """Each different word once, and which of them each token is."""
        words, of_token = _distinct(list(chain.from_iterable(sentences)))
        known = _numbers(map(self._word_numbers.get, words, repeat(-1)))
        unknown = (known < 0).nonzero()[:, 0]
        names = chain.from_iterable(features_of(words[at]) for at in unknown.tolist())
        new = _numbers(map(dict.get, cycle(self._columns), names, repeat(0))).view(-1, FEATURES)
        features, scores = (table.index_select(0, known.clamp_min(0)) for table in self._known)
        features[unknown], scores[unknown] = self._embedding.take(new), self._scores(new)
        return Tokens(features, scores, [len(words)]), of_token

    @property
    def whole_hyphens(self) -> bool:
        """Whether the treebank writes *well-known* as one word."""
        totals = torch.bincount(self.counts[:, 0], self.counts[:, 2]).tolist()
        inside = sum(n for word, n in zip(self.words, totals) if "-" in word.strip("-"))
        return inside >= sum(n for word, n in zip(self.words, totals) if word == "-")

    def classes(self) -> Tensor:
        """A number from 1 for the embeddings of frequent words and of endings; 0 for the rest."""
        words, endings = self._embedding[self._features[:, [WORD, ENDING]]].T
        is_class = torch.zeros(len(self.embedding_counts), dtype=torch.bool)
        is_class[words[self.embedding_counts[words] > 3]] = is_class[endings] = True
        is_class[0] = False
        return is_class.cumsum(0) * is_class

    def _scores(
        self, features: Tensor, own: Tensor | int = 0, own_rare: Tensor | int = 0
    ) -> Tensor:
        """log P(tag | word) / P(tag), which is log P(word | tag) up to a constant of the word."""

        def refined(belief: Tensor, counts: Tensor, strength: float) -> Tensor:
            return (counts + strength * belief) / (counts.sum(1, keepdim=True) + strength)

        def counted(column: int) -> Tensor:
            return self._by_feature.index_select(0, features[:, column])

        belief = self._unseen
        for column, strength in _BACK_OFF:
            belief = refined(belief, counted(column) - own_rare, strength)
        exact = counted(WORD)
        belief = refined(belief, counted(_LOWER) - exact, 2.0)
        return (refined(belief, exact - own, 0.7) / self.tag_shares).log()
