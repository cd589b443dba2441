"""The spans of sentences that lie end to end, ordered by their first token, then their last."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treeproj_fast.batching import Ints, ranges, starts_of


class SpanOdds(NamedTuple):
    """A network's belief in each labelled span, and how far it is trusted."""

    odds: Tensor  # [spans, symbols] log odds
    weight: float  # times the odds: a node's log potential in the grammar
    trust: float  # and in the coarse pass


def spans_from(lengths: Ints) -> Ints:
    """How many spans start at each token."""
    return lengths.repeat(lengths) - ranges(0 * lengths, lengths)


def span_ends(lengths: Ints) -> tuple[Ints, Ints]:
    """Each span's first token, and its last."""
    counts = spans_from(lengths)
    tokens = np.arange(len(counts))
    return tokens.repeat(counts), ranges(tokens, counts)


def span_numbers(lengths: Sequence[int], tokens: Tensor, extents: Tensor) -> Tensor:
    return torch.from_numpy(starts_of(spans_from(np.array(lengths))))[tokens] + extents


def span_loss(odds: Tensor, spans: Tensor, symbols: Tensor) -> Tensor:
    """Each (span, symbol) on its own, where only ``symbols[i]`` over ``spans[i]`` is right."""
    gold = torch.zeros(odds.shape).index_put_((spans, symbols), torch.ones(()))
    return F.binary_cross_entropy_with_logits(odds, gold.to(odds), reduction="sum")
