"""Recall for each gold label and by span length, with intervals."""

__lazy_modules__ = ["numpy"]

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treeproj_fast.trees.spans import Bracket
from treeproj_fast.trees.statistics import Bootstrap, Difference, Estimate

type Recalled = Sequence[tuple[Bracket, bool]]
"""A sentence's gold brackets, each with whether the test tree has it."""

_LENGTHS = {"1": 1, "2": 2, "3": 3, "4": 4, "5": 5, "6-10": 6, "11-20": 11, "21+": 21}
_NAMES, _SHORTEST = list(_LENGTHS), list(_LENGTHS.values())
_SENTENCES_AT_ONCE = 512  # tables are sentences by labels, and a treebank may have thousands


class Recall(NamedTuple):
    """How many gold brackets there are of one kind, and the percentage that was found."""

    gold: int
    recall: Estimate
    against: Estimate | None = None
    difference: Difference | None = None


class Breakdown(NamedTuple):
    by_label: dict[str, Recall]
    """The most frequent label first."""
    by_length: dict[str, Recall]


def breakdown(
    test: Iterable[Recalled],
    against: Iterable[Recalled] | None = None,
    *,
    labelled: bool = False,
    seed: int = 0,
) -> Breakdown:
    """Unless ``labelled``, a span with several labels counts once towards its length."""
    bootstrap = Bootstrap(seed)
    totals = Counter[tuple[str, str]]()
    sentences = zip(test) if against is None else zip(test, against, strict=True)
    for batch in itertools.batched(sentences, _SENTENCES_AT_ONCE):
        terms = {}
        for system, recalled in enumerate(zip(*batch)):
            for kind, (found, gold) in _tally(recalled, labelled):
                terms[system, kind] = 100 * found, gold
                totals[kind] += 0 if system else int(gold.sum())
        if terms:
            bootstrap.add(terms)

    def row(kind: tuple[str, str]) -> Recall:
        own = Recall(totals[kind], bootstrap.estimate((0, kind)))
        if against is None:
            return own
        difference = bootstrap.difference((0, kind), (1, kind))
        return own._replace(against=bootstrap.estimate((1, kind)), difference=difference)

    labels = sorted((kind for kind in totals if kind[0] == "label"), key=lambda k: (-totals[k], k))
    lengths = [("length", name) for name in _NAMES if ("length", name) in totals]
    return Breakdown(*({kind[1]: row(kind) for kind in kinds} for kinds in (labels, lengths)))


def _tally(
    sentences: Sequence[Recalled], labelled: bool
) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """For each label and length, ``[2, sentence]`` counts of found and of gold brackets."""
    # Each entry is a sentence's number, doubled, plus 1 if the bracket was found.
    labels, lengths = defaultdict(list), defaultdict(list)
    for at, recalled in enumerate(sentences):
        last = None
        for (label, start, end), found in recalled:
            labels[label].append(2 * at + found)
            if labelled or (start, end) != last:
                lengths[bisect.bisect(_SHORTEST, end - start + 1) - 1].append(2 * at + found)
            last = start, end
    kinds = {("label", label): entries for label, entries in labels.items()}
    kinds |= {("length", _NAMES[index]): entries for index, entries in lengths.items()}
    for kind, entries in kinds.items():
        missed, hits = np.bincount(entries, minlength=2 * len(sentences)).reshape(-1, 2).T
        yield kind, np.stack([hits, missed + hits])
