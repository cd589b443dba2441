import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treeproj_fast import batching

SIZES = st.lists(st.integers(1, 20), max_size=30)


def test_offsets_and_ranges():
    assert batching.offsets_of([2, 0, 3]).tolist() == [0, 2, 2, 5]
    assert batching.offsets_of([]).tolist() == [0]
    assert batching.starts_of(np.full(3, 2**30, np.int32)).tolist() == [0, 2**30, 2**31]
    assert batching.ranges(np.array([7, 1, 4]), np.array([2, 0, 3])).tolist() == [7, 8, 4, 5, 6]


def check_slices(sizes, slices, fits):
    assert [size for part in slices for size in sizes[part]] == sizes
    for part in slices:
        assert len(sizes[part]) == 1 or fits(sizes[part])
        assert part.stop == len(sizes) or not fits(sizes[part.start : part.stop + 1])


@given(SIZES, st.integers(0, 60))
def test_filled_slices_are_as_long_as_fits(sizes, limit):
    check_slices(sizes, list(batching.filled_slices(sizes, limit)), lambda own: sum(own) <= limit)


@given(SIZES, st.integers(20, 90))
def test_padded_slices_are_as_long_as_fits(sizes, limit):
    sizes.sort(reverse=True)
    slices = list(batching.padded_slices(sizes, lambda longest: limit - longest))
    check_slices(sizes, slices, lambda own: len(own) * max(own) <= limit - max(own))


def test_padded_slices_can_be_trimmed():
    slices = batching.padded_slices([5, 5, 2, 2, 2], lambda _: 99, lambda own: sum(own == own[0]))
    assert list(slices) == [slice(0, 2), slice(2, 5)]


def test_the_budget_is_halved_and_a_failed_attempt_is_freed():
    budgets, held = [], []

    def attempt(budget):
        assert all(reference() is None for reference in held)
        budgets.append(budget)
        held.append(weakref.ref(tensor := torch.zeros(budget)))
        if budget > 20:
            raise torch.OutOfMemoryError
        return len(tensor)

    assert batching.within_memory(attempt, 100, 10) == 12
    assert budgets == [100, 50, 25, 12]
    with pytest.raises(torch.OutOfMemoryError):
        batching.within_memory(attempt, 100, 30)
