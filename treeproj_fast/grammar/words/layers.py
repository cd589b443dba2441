"""Layers over sentences that lie end to end, in the forms that are quick on a CPU."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from treeproj_fast.batching import Ints, starts_of
from treeproj_fast.models.linear_gradients import DifferentiableProducts

_SHORT = 24  # sentences up to this length are padded alike


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return DifferentiableProducts(rows.device)(rows, self.weight, self.bias)


class BiLstm(nn.Module):
    """Each direction reads padded sentences: a packed sequence takes torch twice as long."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.onward, self.backward = (nn.LSTM(inputs, outputs // 2) for _ in range(2))

    def train(self, mode: bool = True) -> Self:
        return super().train()  # it has no dropout, and in eval mode cuDNN gives no gradient

    def forward(self, rows: Tensor, lengths: Ints) -> Tensor:
        starts, left, batches = starts_of(lengths), np.argsort(-lengths, kind="stable"), []
        while len(left):
            longest = lengths[left[0]]
            count = len(left) if longest <= _SHORT else (2 * lengths[left] > longest).sum()
            batches.append(left[:count])
            left = left[count:]
        halves = []
        for lstm, sign, first in (
            (self.onward, 1, starts),
            (self.backward, -1, starts + lengths - 1),
        ):
            places, found, done = np.empty(len(rows), np.int64), [], 0
            for batch in batches:
                steps = np.arange(lengths[batch[0]])[:, None]
                tokens = first[batch] + sign * np.minimum(steps, lengths[batch] - 1)
                real = steps < lengths[batch]
                places[tokens[real]], done = done + np.flatnonzero(real), done + real.size
                found.append(lstm(_taken(rows, tokens))[0].flatten(0, 1))
            halves.append(_taken(torch.cat(found), places))
        return torch.cat(halves, 1)


def _taken(rows: Tensor, index: Ints) -> Tensor:
    return torch.embedding(rows, torch.from_numpy(index).to(rows.device))
