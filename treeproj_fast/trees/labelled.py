"""Labelled bracket scores as EVALB (Sekine and Collins) computes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

from treeproj_fast.trees.evalb_params import EvalbParams, Pairs, get_params
from treeproj_fast.trees.labels import OUTER_LABELS
from treeproj_fast.trees.pairing import check_counts, word_difference
from treeproj_fast.trees.parseval import NO_COUNTS, Counts, percent
from treeproj_fast.trees.source import Source
from treeproj_fast.trees.spans import Bracket, kept_brackets
from treeproj_fast.trees.tree import Tree


@dataclass(frozen=True)
class SentenceScore:
    """One row of EVALB's report. ``reason`` says why a sentence is not ``"valid"``."""

    length: int
    status: Literal["valid", "error", "skipped"] = "valid"
    reason: str = ""
    counts: Counts = NO_COUNTS
    crossing: int = 0
    words: int = 0
    correct_tags: int = 0
    recalled: tuple[tuple[Bracket, bool], ...] = field(default=(), repr=False)
    """Each gold bracket, under its own label, and whether the test tree has it."""


@dataclass(frozen=True)
class EvalbSummary:
    """One block of EVALB's summary. Percentages, from 0 to 100, are over the valid sentences."""

    sentences: int
    errors: int
    skipped: int
    valid: int
    recall: float
    precision: float
    f1: float
    exact_match: float
    average_crossing: float
    no_crossing: float
    two_or_less_crossing: float
    tagging_accuracy: float

    @classmethod
    def of(cls, rows: Sequence[SentenceScore]) -> "EvalbSummary":
        valid = [row for row in rows if row.status == "valid"]
        total = Counts.total(row.counts for row in valid)
        return cls(
            sentences=len(rows),
            errors=sum(row.status == "error" for row in rows),
            skipped=sum(row.status == "skipped" for row in rows),
            valid=len(valid),
            recall=total.recall,
            precision=total.precision,
            f1=total.f1,
            exact_match=percent(sum(len(set(row.counts)) == 1 for row in valid), len(valid)),
            average_crossing=sum(row.crossing for row in valid) / max(len(valid), 1),
            no_crossing=percent(sum(row.crossing == 0 for row in valid), len(valid)),
            two_or_less_crossing=percent(sum(row.crossing <= 2 for row in valid), len(valid)),
            tagging_accuracy=percent(
                sum(row.correct_tags for row in valid), sum(row.words for row in valid)
            ),
        )


_CAPTIONS = {
    "sentences": "Sentences",
    "errors": "Left out: errors",
    "skipped": "Left out: skipped",
    "valid": "Scored",
    "recall": "Recall",
    "precision": "Precision",
    "f1": "F1",
    "exact_match": "Exact match",
    "average_crossing": "Average crossing",
    "no_crossing": "No crossing",
    "two_or_less_crossing": "2 or less crossing",
    "tagging_accuracy": "Tagging accuracy",
}


@dataclass(frozen=True, repr=False)
class EvalbScore:
    """Summaries of ``all`` sentences and of the ``short`` ones, up to ``cutoff`` words."""

    all: EvalbSummary
    short: EvalbSummary
    cutoff: int
    convention: str
    rows: tuple[SentenceScore, ...]

    def __repr__(self) -> str:
        lines = [self.convention, f"{'':<20}{'all':>9}{f'len<={self.cutoff}':>10}"]
        for name, caption in _CAPTIONS.items():
            first, second = getattr(self.all, name), getattr(self.short, name)
            kind = "d" if isinstance(first, int) else ".2f"
            lines.append(f"{caption:<20}{first:>9{kind}}{second:>10{kind}}")
        return "\n".join(lines)


def evalb(
    gold: Sequence[Tree],
    test: Sequence[Tree | None],
    params: Source | EvalbParams = "collins",
    *,
    keep_all: bool = False,
    places: Sequence[str] | None = None,
) -> EvalbScore:
    """Score ``test`` against ``gold`` under ``"collins"`` or an EVALB parameter file.

    EVALB deletes punctuation by each tree's own tags, and leaves out a sentence where they
    disagree or that has no parse (None). ``keep_all`` deletes by the gold tags and scores every
    sentence. ``places`` is what messages call the sentences.
    """
    settings = get_params(params)
    check_counts(len(gold), len(test))
    scorer = _Scorer(settings, keep_all)
    rows, mismatches = [], []
    for index, (gold_tree, test_tree) in enumerate(zip(gold, test)):
        row, words_differ = scorer.score(gold_tree, test_tree)
        rows.append(row)
        if words_differ:
            place = places[index] if places else f"sentence {index + 1}"
            mismatches.append(f"{place}: {row.reason}")
            if keep_all or len(mismatches) > settings.max_errors:
                raise ValueError(mismatches[0])
    convention = (
        f"EVALB with {settings.name} ({'labelled' if settings.labelled else 'unlabelled'}, "
        f"corpus level, words deleted by {'the gold' if keep_all else 'their own'} tags)"
    )
    short = [row for row in rows if row.length <= settings.cutoff]
    return EvalbScore(
        EvalbSummary.of(rows), EvalbSummary.of(short), settings.cutoff, convention, tuple(rows)
    )


def _representatives(pairs: Pairs) -> dict[str, str]:
    """Map the members of each class of equal strings to one of them."""
    chosen: dict[str, str] = {}
    for first, second in pairs:
        new, old = chosen.setdefault(first, first), chosen.setdefault(second, second)
        chosen = {member: new if value == old else value for member, value in chosen.items()}
    return chosen


class _Scorer:
    def __init__(self, params: EvalbParams, keep_all: bool) -> None:
        self.params = params
        self.keep_all = keep_all
        self.deleted = frozenset(params.delete_labels)
        self.same_label = _representatives(params.equal_labels)
        self.same_word = _representatives(params.equal_words)

    def score(self, gold: Tree, test: Tree | None) -> tuple[SentenceScore, bool]:
        """The sentence's row, and whether the trees are of different sentences."""
        uncounted = self.params.delete_labels_for_length
        length = len(gold) - sum(tag in uncounted for tag in gold.tags or ())
        gold_kept = self._kept(gold)
        if test is None:
            if not self.keep_all:
                return SentenceScore(length, "skipped", "no parse"), False
            test = Tree.unchecked(gold.words, (), None)
        difference = word_difference(gold.words, test.words, self.same_word)
        if self.keep_all or not (gold.tags and test.tags):
            if difference:
                return SentenceScore(length, "error", difference), True
            test_kept = gold_kept
        else:
            test_kept = self._kept(test)
            if not any(test_kept) and not difference:
                return SentenceScore(length, "skipped", "all its words are deleted"), False
            if sum(gold_kept) != sum(test_kept) and not difference:
                self._restore_quotes(gold, test, gold_kept, test_kept)
            gold_words = list(compress(gold.words, gold_kept))
            test_words = list(compress(test.words, test_kept))
            if word_difference(gold_words, test_words, self.same_word):
                reason = difference or "gold and test tags delete different words"
                return SentenceScore(length, "error", reason), difference is not None
        gold_labelled = self._brackets(gold, gold_kept)
        gold_brackets = self._as_compared(gold_labelled)
        test_brackets = self._as_compared(self._brackets(test, test_kept))
        recalled, unmatched = [], Counter(test_brackets)
        for bracket, compared in zip(gold_labelled, gold_brackets):
            recalled.append((bracket, unmatched[compared] > 0))
            unmatched[compared] -= 1
        matched = sum(found for _, found in recalled)
        tag_pairs = zip(self._tags(gold, gold_kept), self._tags(test, test_kept))
        row = SentenceScore(
            length,
            counts=Counts(matched, len(gold_brackets), len(test_brackets)),
            crossing=_crossing(gold_brackets, test_brackets),
            words=sum(gold_kept),
            correct_tags=sum(first == second for first, second in tag_pairs),
            recalled=tuple(recalled),
        )
        return row, False

    def _restore_quotes(
        self, gold: Tree, test: Tree, gold_kept: list[bool], test_kept: list[bool]
    ) -> None:
        """A quote that only one of the trees deletes is kept, if both give it a QUOTE_LABEL."""
        for at, (word, *tags) in enumerate(zip(gold.words, gold.tags or (), test.tags or ())):
            if word in ("'", '"', "/") and all(tag in self.params.quote_labels for tag in tags):
                gold_kept[at] = test_kept[at] = gold_kept[at] or test_kept[at]

    def _kept(self, tree: Tree) -> list[bool]:
        return [tag not in self.deleted for tag in tree.tags or [None] * len(tree)]

    def _tags(self, tree: Tree, kept: list[bool]) -> list[str]:
        return [self.same_label.get(tag, tag) for tag in compress(tree.tags or (), kept)]

    def _brackets(self, tree: Tree, kept: list[bool]) -> list[Bracket]:
        return [
            (self.same_label.get(label, label), start, end)
            for label, start, end in kept_brackets(tree.brackets, kept)
            if label not in self.deleted and label not in OUTER_LABELS
        ]

    def _as_compared(self, brackets: list[Bracket]) -> list[Bracket]:
        return brackets if self.params.labelled else [("", i, j) for _, i, j in brackets]


def _crossing(gold: list[Bracket], test: list[Bracket]) -> int:
    """How many test brackets cross a gold one."""
    spans = {(start, end) for _, start, end in gold}
    return sum(
        any(i < start <= j < end or start < i <= end < j for i, j in spans)
        for _, start, end in test
        if (start, end) not in spans
    )
