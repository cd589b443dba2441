"""What ``treeproj eval`` says of brackets, for JSON and as text."""

import math
import random
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from treeproj_fast import trees
from treeproj_fast.trees.comparison import Comparison, compare
from treeproj_fast.trees.parseval import MEASURES, Reference
from treeproj_fast.trees.recall import Breakdown, breakdown
from treeproj_fast.trees.tables import aligned

type _Report = tuple[dict[str, Any], list[str]]
"""The same findings for JSON and as lines of text."""


def unlabelled_reports(
    gold: list[trees.Tree],
    files: list[list[trees.Tree]],
    conventions: list[trees.Convention],
    baselines: bool,
    by_label: bool,
    seed: int,
) -> _Report:
    """The first convention's findings, and under ``also`` those of the others."""
    record: dict[str, Any] = {}
    lines: list[str] = []
    for convention in conventions:
        references = [Reference(tree, convention) for tree in gold]
        counts, *others = [list(map(Reference.counts, references, own)) for own in files]
        if record and not any(row.gold for row in counts):
            lines += ["", f"{convention}: no sentence has a bracket to score"]
            continue
        score = trees.BracketScore.of(counts, convention)
        rivals, rng = dict(zip(["against"], others)), random.Random(seed)
        for kind in trees.BASELINES if baselines else ():
            rivals[kind] = [each.baseline_counts(kind, rng) for each in references]
        found = compare(counts, rivals, convention, seed)
        own = asdict(score) | {"convention": {"name": convention.name, **asdict(convention)}}
        if baselines:
            own["baselines"] = {kind: found.rivals[kind].f1.value for kind in trees.BASELINES}
        own |= {"intervals": _intervals(found), "rivals": found.rivals}
        text = [str(score), *_interval_lines(found), *_rival_lines(found, convention.name)]
        if by_label:
            recalled = [map(Reference.recalled, references, own) for own in files]
            add_breakdown(breakdown(*recalled, seed=seed), own, text)
        if record:
            record.setdefault("also", {})[convention.name] = own
            lines += ["", *text]
        else:
            record, lines = own, text
    return record, lines


def labelled_report(scores: list[trees.EvalbScore], by_label: bool, seed: int) -> _Report:
    score = scores[0]
    found = compare([row.counts for row in score.rows], seed=seed)
    record = {"convention": score.convention, "cutoff": score.cutoff, "all": asdict(score.all)}
    record |= {"short": asdict(score.short), "intervals": _intervals(found)}
    lines = [str(score), "", *_interval_lines(found)]
    # A paired test is of the sentences that both files have a score for.
    pairs = zip(*(each.rows for each in scores))
    valid = [rows for rows in pairs if all(row.status == "valid" for row in rows)]
    files = [[rows[file] for rows in valid] for file in range(len(scores))]
    if len(scores) > 1:
        if not valid:
            raise ValueError("no sentence is scored in both files; --keep-all scores every one")
        ours, theirs = ([row.counts for row in rows] for rows in files)
        paired = compare(ours, {"against": theirs}, seed=seed)
        record |= {"rivals": paired.rivals, "paired_sentences": len(valid)}
        lines += _rival_lines(paired, f"the {len(valid)} sentences scored in both")
    if by_label:
        recalled = [[row.recalled for row in rows] for rows in files]
        add_breakdown(breakdown(*recalled, labelled=True, seed=seed), record, lines)
    return record, lines


def _intervals(found: Comparison) -> dict[str, tuple[float, float]]:
    return {measure: getattr(found, measure)[1:] for measure in MEASURES}


def _ends(estimate: trees.Estimate) -> str:
    return "" if math.isnan(estimate.low) else f"[{estimate.low:.2f}, {estimate.high:.2f}]"


def _interval_lines(found: Comparison) -> Iterator[str]:
    named = {"F1": found.f1, "precision": found.precision, "recall": found.recall}
    listed = ", ".join(f"{name} {_ends(each)}" for name, each in named.items() if _ends(each))
    yield f"95% intervals: {listed or 'none, with under two sentences'}"


def _rival_lines(found: Comparison, scope: str) -> list[str]:
    return aligned(
        [
            f"{name}{' baseline' * (name in trees.BASELINES)}: F1 {f1.value:.2f} ({scope})",
            _ends(f1),
            f"test - {name}",
            f"{difference:.2f}",
        ]
        for name, (f1, difference) in found.rivals.items()
    )


def add_breakdown(found: Breakdown, record: dict[str, Any], lines: list[str]) -> None:
    record |= found._asdict()
    for heading, table in zip(("label", "words"), found):
        rows = [
            [name, str(gold), *(f"{figure:.2f}" for figure in figures if figure is not None)]
            for name, (gold, *figures) in table.items()
        ]
        if rows:
            titles = [heading, "gold", "recall", "against", "test - against"][: len(rows[0])]
            lines += ["", *aligned([titles, *rows])]


def plain(value: Any) -> Any:
    """Named tuples as objects without their absent fields, and NaN, which JSON lacks, as null."""
    if hasattr(value, "_asdict"):
        value = {name: field for name, field in value._asdict().items() if field is not None}
    if isinstance(value, dict):
        return {name: plain(field) for name, field in value.items()}
    if isinstance(value, tuple):
        return list(map(plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value
