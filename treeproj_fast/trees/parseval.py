"""Unlabelled bracket scores, under conventions that every score names."""

__lazy_modules__ = ["numpy", "numpy.typing"]

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from treeproj_fast.trees.baselines import BASELINES, baseline_spans
from treeproj_fast.trees.labels import is_all_punctuation, is_punctuation
from treeproj_fast.trees.pairing import check_counts, check_trees
from treeproj_fast.trees.spans import NO_LABEL, Bracket, Span, kept_brackets
from treeproj_fast.trees.statistics import Terms
from treeproj_fast.trees.tree import Tree

MEASURES = ("precision", "recall", "f1")


@dataclass(frozen=True)
class Convention:
    """What an unlabelled score counts. The defaults are ``t_parseval``."""

    level: str = "corpus"  # pool the counts, or ("sentence") average the sentences' scores
    root: bool = True  # count the span of the whole sentence
    punctuation: bool = True  # keep punctuation
    binarise: bool = True  # right-binarise the gold trees

    def __post_init__(self) -> None:
        if self.level not in ("corpus", "sentence"):
            raise ValueError(f"unknown level {self.level!r}; choose from corpus, sentence")

    @property
    def name(self) -> str:
        return next((name for name, known in CONVENTIONS.items() if known == self), "custom")

    def __str__(self) -> str:
        return (
            f"{self.name} (unlabelled, {self.level} level, "
            f"root {'counted' if self.root else 'not counted'}, "
            f"punctuation {'kept' if self.punctuation else 'dropped'}, "
            f"gold {'right-binarised' if self.binarise else 'as given'})"
        )


CONVENTIONS = {
    "t_parseval": Convention(),
    "corpus": Convention("corpus", root=False, punctuation=False, binarise=False),
    "sentence": Convention("sentence", root=False, punctuation=False, binarise=False),
}


def get_convention(convention: str | Convention) -> Convention:
    if isinstance(convention, Convention):
        return convention
    if convention not in CONVENTIONS:
        raise ValueError(f"unknown convention {convention!r}; choose from {', '.join(CONVENTIONS)}")
    return CONVENTIONS[convention]


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


class Counts(NamedTuple):
    """Brackets in both trees, in the gold tree and in the test tree."""

    matched: int
    gold: int
    test: int

    @classmethod
    def total(cls, counts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(NO_COUNTS, *counts)))

    @property
    def precision(self) -> float:
        return percent(self.matched, self.test)

    @property
    def recall(self) -> float:
        return percent(self.matched, self.gold)

    @property
    def f1(self) -> float:
        return percent(2 * self.matched, self.gold + self.test)


NO_COUNTS = Counts(0, 0, 0)


@dataclass(frozen=True)
class BracketScore:
    """Precision, recall and F1 from 0 to 100, over ``sentences`` scored sentences."""

    precision: float
    recall: float
    f1: float
    convention: Convention
    sentences: int

    @classmethod
    def of(cls, counts: Sequence[Counts], convention: Convention) -> "BracketScore":
        scored = len(counts) if convention.level == "corpus" else sum(c.gold > 0 for c in counts)
        if not scored:
            raise ValueError("no sentence of three words or more has a gold bracket to score")
        table = np.array(counts)
        terms = np.array([bracket_terms(table, convention, name) for name in MEASURES])
        sums = terms.sum(2).tolist()
        precision, recall, f1 = (above / below if below else 0.0 for above, below in sums)
        return cls(precision, recall, f1, convention, scored)

    def __str__(self) -> str:
        return (
            f"F1 {self.f1:.2f}, precision {self.precision:.2f}, recall {self.recall:.2f} "
            f"on {self.sentences} sentences; {self.convention}"
        )


class Reference:
    """A gold tree as a convention sees it, to score any number of trees against."""

    def __init__(self, tree: Tree, convention: str | Convention = "t_parseval") -> None:
        self._convention = convention = get_convention(convention)
        self._kept = None if convention.punctuation else _not_punctuation(tree)
        if self._kept is not None:
            words = tuple(compress(tree.words, self._kept))
            tree = Tree.unchecked(words, tuple(kept_brackets(tree.brackets, self._kept)), None)
        self._length = len(tree)
        self._brackets = (tree.right_binarised() if convention.binarise else tree).brackets
        self._spans = self._scored(self._brackets)

    def counts(self, test: Tree) -> Counts:
        return self._compare(self._test_spans(test))

    def baseline_counts(self, kind: str, rng: random.Random) -> Counts:
        spans = baseline_spans(kind, self._length, rng)
        return self._compare(spans if self._convention.root else spans[1:])

    def recalled(self, test: Tree) -> list[tuple[Bracket, bool]]:
        """Each gold bracket that is scored, and whether ``test`` has its span."""
        found = self._test_spans(test)
        return [(b, b[1:] in found) for b in dict.fromkeys(self._brackets) if b[1:] in self._spans]

    def _test_spans(self, test: Tree) -> set[Span]:
        kept = self._kept
        return self._scored(test.brackets if kept is None else kept_brackets(test.brackets, kept))

    def _scored(self, brackets: Iterable[Bracket]) -> set[Span]:
        spans = {(start, end) for _, start, end in brackets if end > start}
        if not self._convention.root:
            spans.discard((0, self._length - 1))
        return spans

    def _compare(self, test: Collection[Span]) -> Counts:
        # All trees over one or two words agree, so their perfect scores would only inflate a mean.
        if self._convention.level == "sentence" and self._length < 3:
            return NO_COUNTS
        return Counts(len(self._spans.intersection(test)), len(self._spans), len(test))


def bracket_counts(
    gold: Sequence[Tree], test: Sequence[Tree], convention: str | Convention = "t_parseval"
) -> list[Counts]:
    """Each sentence's ``(matched, gold, test)``. One that the convention leaves out has zeros."""
    convention = get_convention(convention)
    check_trees(gold, test)
    return [Reference(expected, convention).counts(found) for expected, found in zip(gold, test)]


def baseline_counts(
    gold: Sequence[Tree], convention: str | Convention = "t_parseval", seed: int = 0
) -> dict[str, list[Counts]]:
    """``bracket_counts`` of each baseline, built over the scored words."""
    convention, rng = get_convention(convention), random.Random(seed)
    check_counts(len(gold), len(gold))
    references = [Reference(tree, convention) for tree in gold]
    return {kind: [each.baseline_counts(kind, rng) for each in references] for kind in BASELINES}


def bracket_terms(
    counts: ArrayLike, convention: str | Convention = "t_parseval", measure: str = "f1"
) -> Terms:
    """For a ``Bootstrap``: ``"f1"``, ``"precision"`` or ``"recall"`` from rows of counts."""
    matched, gold, test = np.asarray(counts, np.float64).reshape(-1, 3).T
    whole = {"f1": (gold + test) / 2, "precision": test, "recall": gold}[measure]
    if get_convention(convention).level == "corpus":
        return 100 * matched, whole
    return 100 * matched / np.where(whole > 0, whole, 1), gold > 0


def bracket_score(
    gold: Sequence[Tree], test: Sequence[Tree], convention: str | Convention = "t_parseval"
) -> BracketScore:
    """Unlabelled PARSEVAL of ``test`` against ``gold``, over spans of two words or more."""
    convention = get_convention(convention)
    return BracketScore.of(bracket_counts(gold, test, convention), convention)


def baseline_scores(
    gold: Sequence[Tree], convention: str | Convention = "t_parseval", seed: int = 0
) -> dict[str, BracketScore]:
    """The left, right, balanced and random baselines' scores, built over the scored words."""
    convention = get_convention(convention)
    counts = baseline_counts(gold, convention, seed)
    return {kind: BracketScore.of(rows, convention) for kind, rows in counts.items()}


def _not_punctuation(tree: Tree) -> list[bool]:
    if tree.tags and set(tree.tags) != {NO_LABEL}:
        return [not is_punctuation(word, tag) for word, tag in zip(tree.words, tree.tags)]
    return [not is_all_punctuation(word) for word in tree.words]
