"""Ragged offsets, batches filled to a budget, and a smaller budget when memory runs out."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Ints = NDArray[np.int64]
type Sizes = Sequence[int] | NDArray[np.integer]


def offsets_of(sizes: Sizes) -> Ints:
    """Where each of some runs that lie end to end starts, and then where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def starts_of(sizes: Sizes) -> Ints:
    return offsets_of(sizes)[:-1]


def offset_tensor(sizes: Sizes | Tensor) -> Tensor:
    """``offsets_of``, as a kernel takes it."""
    return torch.from_numpy(offsets_of(np.asarray(sizes)))


def run_sums(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """The sum of each run of ``values``."""
    runs = torch.repeat_interleave(torch.tensor(sizes)).to(values.device)
    return values.new_zeros(len(sizes)).index_add(0, runs, values)


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """Each ``arange(first, first + count)``, end to end."""
    return np.repeat(firsts - starts_of(counts), counts) + np.arange(counts.sum())


def filled_slices(sizes: Sizes, limit: int) -> Iterator[slice]:
    """Consecutive slices whose summed size is as near ``limit`` as fits, or that are one entry."""
    offsets, start = offsets_of(sizes), 0
    while start < len(sizes):
        stop = int(np.searchsorted(offsets, int(offsets[start]) + limit, side="right")) - 1
        yield slice(start, start := max(stop, start + 1))


def padded_slices(
    sizes: Sizes, limit: Callable[[int], int], trim: Callable[[Ints], int] = len
) -> Iterator[slice]:
    """Consecutive slices that fit ``limit(longest)`` when padded to their longest entry, or that
    are one entry. ``sizes`` are positive and do not increase. ``trim`` is given the sizes that
    fit, and says how many of them to take."""
    sizes, start = np.asarray(sizes, np.int64), 0
    while start < len(sizes):
        longest = int(sizes[start])
        fitting = sizes[start : start + max(limit(longest) // longest, 1)]
        yield slice(start, start := start + trim(fitting))


def within_memory[Result](attempt: Callable[[int], Result], budget: int, smallest: int) -> Result:
    """``attempt(budget)``, tried again with half as much after each out-of-memory error, until
    the budget is ``smallest`` or less. An attempt should go on from where the last one stopped."""
    while True:
        try:
            return attempt(budget)
        except torch.OutOfMemoryError:
            if budget <= smallest:
                raise
        # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
        budget //= 2
