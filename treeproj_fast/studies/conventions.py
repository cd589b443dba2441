"""Bracket F1 as the paper's table 3 scores each data set. Imports no torch."""

import random
from collections import Counter
from collections.abc import Sequence

from treeproj_fast.studies.pcfgset import BINARY, OPERATIONS
from treeproj_fast.trees import Counts, Tree, baseline, bracket_score
from treeproj_fast.trees.spans import Span

CONVENTIONS = {
    "spans": "t_parseval",
    "strings": "the authors' on M-PCFGSET: constituents as strings, with lists as leaves",
    "strings-best": "as strings, against the better of (op (x y)) and ((op x) y)",
}


def conventions_for(gold: Sequence[Tree]) -> list[str]:
    """Those that apply: the string conventions are defined on M-PCFGSET alone."""
    is_pcfgset = all(tree.words[0] in OPERATIONS for tree in gold)
    return list(CONVENTIONS) if is_pcfgset else ["spans"]


def f1(gold: Sequence[Tree], test: Sequence[Tree], convention: str = "spans") -> float:
    """Corpus-level F1, from 0 to 100."""
    if convention not in CONVENTIONS:
        raise ValueError(f"unknown convention {convention!r}; choose from {', '.join(CONVENTIONS)}")
    if convention not in conventions_for(gold):
        raise ValueError(f"the convention {convention} scores M-PCFGSET expressions only")
    by_spans = bracket_score(gold, test)  # which also checks that the words agree
    if convention == "spans":
        return by_spans.f1
    counts = []
    for reference, tree in zip(gold, test):
        words, spans = reference.words, reference.right_binarised().spans()
        readings = [spans] if convention == "strings" else [_curried(words, spans), spans]
        found = _strings(words, tree.spans())
        compared = [_compare(_strings(words, reading), found) for reading in readings]
        counts.append(max(compared, key=lambda count: count.matched))
    return Counts.total(counts).f1


def baseline_table(
    gold: Sequence[Tree], projected: Sequence[Tree] | None = None, seed: int = 0
) -> dict[str, dict[str, float]]:
    """Table 3: under each convention that applies, the F1 of each kind of tree."""
    rng = random.Random(seed)
    kinds = {} if projected is None else {"projection": projected}
    for kind in ("random", "left", "right"):
        kinds[kind] = [baseline(kind, tree.words, rng) for tree in gold]
    return {
        convention: {kind: f1(gold, trees, convention) for kind, trees in kinds.items()}
        for convention in conventions_for(gold)
    }


def _strings(words: Sequence[str], spans: set[Span]) -> Counter[str]:
    pieces = (words[first : last + 1] for first, last in spans)
    return Counter(" ".join(piece) for piece in pieces if any(w in OPERATIONS for w in piece))


def _compare(gold: Counter[str], test: Counter[str]) -> Counts:
    # A string that recurs matches once, and only if both trees hold it equally often.
    matched = sum(count == gold[text] for text, count in test.items())
    return Counts(matched, gold.total(), test.total())


def _curried(words: Sequence[str], spans: set[Span]) -> set[Span]:
    """``(op (x y))`` as ``((op x) y)``."""
    curried = set(spans)
    for first, last in spans:
        if words[first] in BINARY:
            ends = [end for start, end in spans if start == first + 1 and end < last]
            curried.discard((first + 1, last))
            curried.add((first, max(ends, default=first + 1)))
    return curried
