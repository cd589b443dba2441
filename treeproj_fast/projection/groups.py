"""Sorts a call's sentences into groups that fit the budget, and starts each group's passes."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from treeproj_fast.batching import within_memory
from treeproj_fast.models.live import NotFiniteError
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.options import Setting
from treeproj_fast.projection.plan import (
    Group,
    Passes,
    distinct_layers,
    layers_by_threshold,
    long_prefix,
)
from treeproj_fast.projection.routes import Opened

# The charts, their bounds and the scores' temporaries, in floats a cell.
_FLOATS_PER_CELL = 20
_SMALLEST_BUDGET = 1 << 20


class NotFiniteSentenceError(Exception):
    """The group's sentence at ``index`` has states that are not finite, or that sum to zero."""

    def __init__(self, index: int) -> None:
        self.index = index


def for_each_group(
    opened: Opened,
    sentences: Sequence[Tokenized],
    settings: Sequence[Setting],
    work: Callable[[list[int], Passes], None],
    name: Callable[[int, str], Exception],
) -> None:
    """Calls ``work(indices, passes)``, again with fewer sentences if memory runs out.

    ``name(index, reason)`` is the error for a sentence that cannot be projected.
    """
    runner, causal = opened.runner, opened.runner.anatomy.causal
    thresholds, layers = list(layers_by_threshold(settings)), distinct_layers(settings)

    def cohort(index: int) -> tuple[int, tuple[int, ...]]:
        sentence = sentences[index]
        return 0 if opened.pads_safely else len(sentence.ids), long_prefix(sentence, causal)

    # Longest first, so a lack of memory shows at once. Like beginnings end up in one group.
    keys = [(cohort(i), len(s.ids), s.ids) for i, s in enumerate(sentences)]
    order = sorted(range(len(sentences)), key=keys.__getitem__, reverse=True)
    done = 0

    def next_group() -> list[int]:
        kind, tokens, _ = keys[order[done]]
        shared = len(kind[1])
        floats = runner.floats_kept(len(thresholds), len(layers), tokens, shared)
        floats += _FLOATS_PER_CELL * len(layers) * (tokens - shared) ** 2
        size = runner.budget.group_size(floats, tokens - shared, seek_repeats=0 in thresholds)
        return list(itertools.takewhile(lambda i: keys[i][0] == kind, order[done : done + size]))

    def attempt(total: int) -> None:
        nonlocal done
        if total != runner.budget.total:
            runner.use(Budget(total, runner.budget.device))
        while done < len(order):
            indices = next_group()
            members = [sentences[index] for index in indices]
            try:
                passes = opened.passes
                if passes is None or passes.group.sentences != members:
                    group = Group(members, causal, runner.live.device)
                    passes = runner.start(group, thresholds, layers)
                _require_finite(passes)
                work(indices, passes)
            except NotFiniteSentenceError as error:
                reason = f"{NotFiniteError()}, or they sum to zero"
                raise name(indices[error.index], reason) from None
            done += len(indices)
            del passes  # before the next group's are made

    within_memory(attempt, runner.budget.total, _SMALLEST_BUDGET)


def _require_finite(passes: Passes) -> None:
    for states in passes.contextual.values():
        if not states.sum().isfinite():
            bad_before = np.append(0, (~states.isfinite()).any(1).cumsum(0).cpu().numpy())
            bad = bad_before[passes.first_row + passes.group.body] > bad_before[passes.first_row]
            if bad.any():
                raise NotFiniteSentenceError(int(bad.argmax()))
