"""A small network that reads a sentence, and gives the odds of each symbol over each span.

It learns apart from the latent grammars, which then make other mistakes than it does. The odds have
two factors: that the span is in the tree at all, which is one dot product, and that it then has
the symbol, which is learnt from gold spans alone.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treeproj_fast.batching import starts_of
from treeproj_fast.grammar.weights.member import Rates
from treeproj_fast.grammar.words.layers import BiLstm
from treeproj_fast.grammar.words.lexicon import WordEncoder, dropped
from treeproj_fast.grammar.words.spans import SpanOdds, span_ends, span_loss
from treeproj_fast.grammar.words.vocabulary import Tokens, Vocabulary

WEIGHT, TRUST = 0.2, 0.4
_WIDTH_CLASSES = 16
_RARITY = -4.0  # the log odds that a span of the tree has some given symbol, before training
_HOPELESS, _FADE = -12.0, 2.0  # under these log odds a span's symbols are not told apart
_CERTAIN = 20.0


class SpanModel(nn.Module):
    rates: ClassVar[Rates] = {"embeddings": (0.02, 0.24), "": (0.006, 0.07)}

    def __init__(self, vocabulary: Vocabulary, symbols: int, embedding: int) -> None:
        super().__init__()
        self._size = size = max(3 * embedding // 2, 16)
        self.words = WordEncoder(vocabulary, embedding, dropout=(0.2, 0.15))
        self.reader = BiLstm(2 * embedding, width := max(4 * embedding, 32))
        # For each end: its own odds, a factor of the dot product, and a term for the symbols.
        self.opening, self.closing = (nn.Linear(width, 1 + 2 * size) for _ in range(2))
        self.pairing = nn.Parameter(torch.zeros(size, size))
        self.width_odds = nn.Parameter(torch.zeros(_WIDTH_CLASSES))
        self.width_terms = nn.Parameter(torch.zeros(_WIDTH_CLASSES, size))
        self.symbols = nn.Linear(size, symbols)
        self.of_word = nn.Linear(2 * embedding, symbols)
        nn.init.constant_(self.symbols.bias, _RARITY)

    def forward(self, tokens: Tokens) -> SpanOdds:
        brackets, symbols_over = self._read(tokens)
        hopeful = (brackets > _HOPELESS).nonzero()[:, 0]
        own = brackets.index_select(0, hopeful)[:, None]
        shown = ((own - _HOPELESS) / _FADE).clamp_max(1)
        symbols = (_RARITY + shown * (symbols_over(hopeful) - _RARITY)).clamp_max(_CERTAIN)
        own = own.clamp_max(_CERTAIN)
        both = own + symbols - (1 + own.exp() + symbols.exp()).log()
        rest = brackets + _RARITY - F.softplus(brackets.new_tensor(_RARITY))
        odds = rest[:, None].repeat(1, both.shape[1]).index_copy_(0, hopeful, both)
        return SpanOdds(odds, WEIGHT, TRUST)

    def loss(self, tokens: Tokens, spans: Tensor, symbols: Tensor) -> Tensor:
        """The gold trees have ``symbols[i]`` over ``spans[i]``."""
        brackets, symbols_over = self._read(tokens)
        in_tree, rows = spans.unique(return_inverse=True)
        found = symbols_over(in_tree.to(brackets.device))
        return span_loss(brackets[:, None], in_tree, 0 * in_tree) + span_loss(found, rows, symbols)

    def _read(self, tokens: Tokens) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The log odds that each span is in the tree; and, for some spans, those of each symbol."""
        words, lengths = self.words(tokens), np.array(tokens.lengths)

        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(words.device)

        onward, backward = dropped(self, self.reader(words, lengths), 0.2).chunk(2, 1)
        starts = starts_of(lengths)
        before = onward.roll(1, 0).index_fill(0, on_device(starts), 0)
        after = backward.roll(-1, 0).index_fill(0, on_device(starts + lengths - 1), 0)
        sizes = [1, self._size, self._size]
        opens, left, first_terms = self.opening(torch.cat([before, backward], 1)).split(sizes, 1)
        closes, right, last_terms = self.closing(torch.cat([onward, after], 1)).split(sizes, 1)
        one = torch.ones_like(opens)
        left = torch.cat([F.leaky_relu(left, 0.1) @ self.pairing, opens, one], 1)
        right = torch.cat([F.leaky_relu(right, 0.1), one, closes], 1)
        pairs = zip(left.split(tokens.lengths), right.split(tokens.lengths))
        squares = torch.cat([(a @ b.T).flatten() for a, b in pairs])

        firsts, lasts = span_ends(lengths)
        rows = starts_of(lengths.repeat(lengths)) - starts.repeat(lengths)
        classes = (2 * np.log2(lasts - firsts + 1)).astype(np.int64).clip(max=_WIDTH_CLASSES - 1)
        first, last, width = map(on_device, (firsts, lasts, classes))
        brackets = squares.index_select(0, on_device(rows[firsts] + lasts))
        brackets = brackets + (3 * self.width_odds - 2).index_select(0, width)
        is_word = first == last

        def symbols_over(spans: Tensor) -> Tensor:
            own = first[spans]
            terms = first_terms.index_select(0, own) + last_terms.index_select(0, last[spans])
            found = self.symbols((terms + self.width_terms.index_select(0, width[spans])).relu())
            return found.addcmul(self.of_word(words).index_select(0, own), is_word[spans, None])

        return brackets.masked_fill(is_word, _CERTAIN), symbols_over
