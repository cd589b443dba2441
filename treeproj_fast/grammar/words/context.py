"""What a sentence says about its words and spans, read once for all of a product's members."""

__lazy_modules__ = ["treeproj_fast.models.word_states"]

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treeproj_fast.batching import Ints, starts_of
from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.words.layers import BiLstm, Linear
from treeproj_fast.grammar.words.spans import SpanOdds, span_ends
from treeproj_fast.grammar.words.vocabulary import Reading, Tokens, Vocabulary, Words
from treeproj_fast.models.word_states import Recipe, WordStates

WIDTH = 512
"""Of a word's vector in context."""
RATES = {"pretrained": (8e-5, 1e-4), "reader": (1.5e-3, 0.02), "_scorer": (2e-3, 0.02)}
_SPAN_WIDTH = 192
_CACHED_SPANS, _MOST_SPANS = 1024, 1 << 18
_RARITY = -6.0  # the log odds that a span has some given symbol, before training
# Pruning scales the scores, since they are surer than they are right. Training is quicker with
# fewer rivals, and always has the gold tree.
_TRUST, _TRUST_IN_TRAINING = 0.18, 0.25


class Context(nn.Module):
    """A pretrained encoder, a BiLSTM over its words, and scorers of tags and of labelled spans."""

    log_shares: Tensor

    def __init__(
        self, encoder: "WordStates", vocabulary: Vocabulary, symbols: int, settings: Settings
    ) -> None:
        """A tagger has no ``symbols``."""
        super().__init__()
        self.encoder, self.frozen = encoder, settings.freeze
        self.cache: StateCache | None = None
        if settings.freeze:
            encoder.requires_grad_(False)
        self.register_buffer("log_shares", vocabulary.tag_shares.log(), persistent=False)
        self.dropout = nn.Dropout(0.3 if settings.freeze else 0.15)
        widths = [encoder.width, WIDTH][: 2 if settings.freeze else 1]
        self.reader = nn.ModuleList([BiLstm(width, WIDTH) for width in widths])
        self.reader_skip = Linear(encoder.width, WIDTH)
        self.tag_scorer = Linear(WIDTH, vocabulary.tags)
        self.span_scorer = SpanScorer(symbols) if symbols else None

    def train(self, mode: bool = True) -> "Context":
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def forward(self, tokens: Tokens, sentences: Sequence[Words]) -> Tokens:
        """``tokens`` with their reading."""
        states = self.cache(self.encoder, sentences) if self.cache else self.encoder(sentences)
        vectors = states = self.dropout(states)
        for depth, layer in enumerate(self.reader):
            vectors = layer(self.dropout(vectors) if depth else vectors, np.array(tokens.lengths))
        vectors = self.dropout(vectors + 0.3 * self.reader_skip(states))
        counted = tokens.scores.to(states.device) + self.log_shares
        tags = (self.tag_scorer(vectors) + 0.5 * counted).log_softmax(1)
        scores, spans = tags - self.log_shares, None
        if self.span_scorer:
            odds = self.span_scorer(vectors, np.array(tokens.lengths))
            spans = SpanOdds(odds, 1.0, _TRUST_IN_TRAINING if odds.requires_grad else _TRUST)
        reading = Reading(vectors, tags, scores)
        return tokens._replace(scores=scores.detach().cpu(), reading=reading, spans=spans)


def new_context(
    settings: Settings, vocabulary: Vocabulary, symbols: int, recipe: Any = None
) -> Context | None:
    """Over the encoder that ``settings`` names or, to load weights into, a stored one."""
    if not settings.encoder:
        return None
    if recipe is None:
        encoder = WordStates.from_pretrained(settings.encoder)
    else:
        encoder = WordStates.from_recipe(Recipe(*recipe))
    return Context(encoder, vocabulary, symbols, settings)


class SpanScorer(nn.Module):
    """The log odds of each symbol over each span, from the words on either side of its two ends."""

    def __init__(self, symbols: int) -> None:
        super().__init__()
        # As the first word, the last, the one before and the one after; twice, for a product.
        self.ends = Linear(WIDTH, 4 * _SPAN_WIDTH)
        self.factors = Linear(WIDTH, 2 * _SPAN_WIDTH)
        self.outside = nn.Parameter(torch.zeros(2, _SPAN_WIDTH))
        self.norm, self.output = nn.LayerNorm(_SPAN_WIDTH), Linear(_SPAN_WIDTH, symbols)
        nn.init.constant_(self.output.bias, _RARITY)

    def forward(self, vectors: Tensor, lengths: Ints) -> Tensor:
        """``[span, symbol]``, in the order of ``words/spans.py``."""
        device, firsts = vectors.device, starts_of(lengths)
        first, last, before, after = self.ends(vectors).chunk(4, 1)
        opens, closes = (
            torch.zeros(len(vectors), 1, dtype=torch.bool).index_fill_(
                0, torch.from_numpy(at), True
            )
            for at in (firsts, firsts + lengths - 1)
        )
        first = first + torch.where(opens.to(device), self.outside[0], before.roll(1, 0))
        last = last + torch.where(closes.to(device), self.outside[1], after.roll(-1, 0))
        left, right = self.factors(vectors).chunk(2, 1)
        sides = torch.cat([first, left], 1), torch.cat([last, right], 1)
        ends = (torch.from_numpy(at).to(device) for at in span_ends(lengths))
        # Under autograd, each part would have a gradient as large as all the words.
        parts, at_once = (
            [],
            _CACHED_SPANS if vectors.is_cpu and not first.requires_grad else _MOST_SPANS,
        )
        for chunk in zip(*(at.split(at_once) for at in ends)):
            (a, b), (c, d) = (
                side.index_select(0, at).chunk(2, 1) for side, at in zip(sides, chunk)
            )
            parts.append(self.output(self.norm(torch.addcmul(a + c, b, d)).relu()))
        return torch.cat(parts)


def tag_loss(reading: Reading, tags: Tensor) -> Tensor:
    return F.nll_loss(reading.tags, tags.to(reading.tags.device), reduction="sum")


class StateCache:
    """While it is entered, a frozen encoder reads each sentence once, into float16."""

    def __init__(self, context: Context | None, sentences: Sequence[Words]) -> None:
        """``sentences`` will be asked for a few at a time, and are read in large batches."""
        self._context, self._expected = context, list(sentences)
        self._kept: dict[tuple[str, ...], Tensor] = {}

    def __enter__(self) -> None:
        if self._context and self._context.frozen:
            self._context.cache = self

    def __exit__(self, *_: object) -> None:
        if self._context:
            self._context.cache = None

    def __call__(self, encoder: "WordStates", sentences: Sequence[Words]) -> Tensor:
        wanted = dict.fromkeys(map(tuple, [*self._expected, *sentences]))
        self._expected = []
        for some in itertools.batched([each for each in wanted if each not in self._kept], 1024):
            self._kept |= zip(some, encoder(some).half().cpu().split(list(map(len, some))))
        device = next(encoder.parameters()).device
        return torch.cat([self._kept[tuple(words)] for words in sentences]).to(device).float()
