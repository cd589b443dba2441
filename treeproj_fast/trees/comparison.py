"""A bracket score with its intervals, and paired tests against other trees of its sentences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treeproj_fast.trees.parseval import MEASURES, Convention, Counts, bracket_terms
from treeproj_fast.trees.statistics import Bootstrap, Difference, Estimate, Terms


class Rival(NamedTuple):
    f1: Estimate
    difference: Difference
    """The test trees' F1 less this one."""


class Comparison(NamedTuple):
    precision: Estimate
    recall: Estimate
    f1: Estimate
    rivals: dict[str, Rival]


def compare(
    counts: Sequence[Counts],
    rivals: Mapping[str, Sequence[Counts]] | None = None,
    convention: str | Convention = "t_parseval",
    seed: int = 0,
) -> Comparison:
    """From each sentence's counts. Of the convention only the level matters: EVALB's is corpus."""
    rivals = rivals or {}
    terms: dict[str | tuple[str], Terms] = {
        measure: bracket_terms(counts, convention, measure) for measure in MEASURES
    }
    for name, own in rivals.items():
        if len(own) != len(counts):
            raise ValueError(f"{name} has counts for {len(own)} sentences, not {len(counts)}")
        terms[name,] = bracket_terms(own, convention)
    bootstrap = Bootstrap(seed).add(terms)
    precision, recall, f1 = map(bootstrap.estimate, MEASURES)
    tested = {
        name: Rival(bootstrap.estimate((name,)), bootstrap.difference("f1", (name,)))
        for name in rivals
    }
    return Comparison(precision, recall, f1, tested)
