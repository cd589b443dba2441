"""``treeproj eval``: bracket scores of one file of trees against another."""

import json
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from treeproj_fast import trees
from treeproj_fast.cli.options import Encoding, Json, SkipBad, SkipLong, report_skip, starting_up
from treeproj_fast.cli.tagged import checked_column, read_tagged, tagging_report
from treeproj_fast.trees.comparison import Comparison, compare
from treeproj_fast.trees.evalb_params import get_params
from treeproj_fast.trees.pairing import check_counts, check_files, read_parses, shared_sentences
from treeproj_fast.trees.parseval import MEASURES, Reference, get_convention
from treeproj_fast.trees.recall import Breakdown, breakdown
from treeproj_fast.trees.source import place
from treeproj_fast.trees.summary import REPORTED_CONVENTIONS
from treeproj_fast.trees.tables import aligned

type _Report = tuple[dict[str, Any], list[str]]
"""The same findings for JSON and as lines of text."""


def evaluate(
    gold: Annotated[str, typer.Argument(metavar="GOLD", help="Reference trees.")],
    test: Annotated[str, typer.Argument(metavar="TEST", help="Trees to score; - is stdin.")],
    against: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Other trees of the same sentences, for a paired test."),
    ] = None,
    by_label: Annotated[
        bool, typer.Option("--by-label", help="Add recall by gold label and by span length.")
    ] = False,
    convention: Annotated[
        str | None,
        typer.Option(help="t_parseval, corpus or sentence. Default: the first and the last."),
    ] = None,
    level: Annotated[str | None, typer.Option(help="corpus or sentence.")] = None,
    root: Annotated[bool | None, typer.Option(help="Count the whole sentence's span.")] = None,
    punctuation: Annotated[bool | None, typer.Option(help="Keep punctuation.")] = None,
    binarise: Annotated[bool | None, typer.Option(help="Right-binarise the gold trees.")] = None,
    baselines: Annotated[
        bool | None, typer.Option(help="Score the four baselines too. Default: unless --params.")
    ] = None,
    params: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Score as EVALB does: a .prm file, or 'collins'."),
    ] = None,
    keep_all: Annotated[
        bool,
        typer.Option("--keep-all", help="With --params: delete by the gold tags, leave none out."),
    ] = False,
    tags: Annotated[
        bool, typer.Option("--tags", help="Score the tags of CoNLL-U files or of trees.")
    ] = False,
    column: Annotated[str, typer.Option(help="With --tags: upos or xpos.")] = "upos",
    format: Annotated[
        str | None,
        typer.Option(help="With --tags: trees or conllu. Default: by suffix, or GOLD's."),
    ] = None,
    function_tags: Annotated[
        bool, typer.Option("--function-tags", help="Labels such as NP-SBJ are compared whole.")
    ] = False,
    seed: Annotated[int, typer.Option(help="For the intervals and the random baseline.")] = 0,
    skip_long: SkipLong = False,
    skip_bad: SkipBad = False,
    encoding: Encoding = "utf-8",
    as_json: Json = False,
) -> None:
    """Score bracketed trees against reference trees, with 95% intervals."""
    switches = {"level": level, "root": root, "punctuation": punctuation, "binarise": binarise}
    changes: dict = {name: value for name, value in switches.items() if value is not None}
    if params is not None and (convention or changes or baselines):
        raise ValueError("--params sets the whole convention: drop the unlabelled options")
    if params is None and keep_all:
        raise ValueError("--keep-all needs --params")
    paths = [gold, test] if against is None else [gold, test, against]
    broken: list[str] = []

    def note_broken(message: str) -> None:
        report_skip(message)
        broken.append(message)

    on_skip, on_bad = report_skip if skip_long else None, note_broken if skip_bad else None

    def read(path: str) -> list[trees.Sentence]:
        with starting_up():
            if tags:
                kind = trees.file_format(path, format)
                kind = trees.file_format(gold, format) if kind == "text" else kind
                return read_tagged(path, encoding, kind, checked_column(column), on_skip, on_bad)
            options: dict[str, Any] = {"on_skip": on_skip, "on_bad": on_bad}
            return trees.read_sentences(
                path, encoding, format="trees", function_tags=function_tags, **options
            )

    if tags and (params or convention or changes or baselines):
        raise ValueError("--tags scores no brackets: drop the options for those")
    files = [read(gold)]
    if params is None or skip_bad:
        files += map(read, paths[1:])
        files = shared_sentences(files, len(broken)) if broken else files
    references, gold_trees = files[0], _trees(files[0])
    if tags:
        record, lines, by_tag = tagging_report(files, paths, by_label, seed)
        if by_label:
            _add_breakdown(Breakdown(by_tag, {}), record, lines)
    elif params is None:
        names = [convention or "t_parseval"] if convention or changes else REPORTED_CONVENTIONS
        conventions = [replace(get_convention(name), **changes) for name in names]
        for found, path in zip(files[1:], paths[1:]):
            check_files(references, found, gold, path)
            check_counts(len(references), len(found))
        with starting_up():
            tested = list(map(_trees, files[1:]))
            record, lines = _unlabelled_reports(
                gold_trees, tested, conventions, baselines is not False, by_label, seed
            )
    else:
        settings, scores = get_params(params, encoding), []
        for at, path in enumerate(paths[1:], 1):
            with starting_up():
                given = path, references, gold, encoding, on_skip, function_tags
                found = files[at] if skip_bad else read_parses(*given)
                places = [place(path, sentence.line) for sentence in found]
                parses = [sentence.tree for sentence in found]
                score = trees.evalb(gold_trees, parses, settings, keep_all=keep_all, places=places)
            scores.append(score)
            for where, row in zip(places, score.rows):
                if row.status != "valid":
                    print(f"left out {where}: {row.reason}", file=sys.stderr)
        record, lines = _labelled_report(scores, by_label, seed)
    print(json.dumps(_plain(record)) if as_json else "\n".join(lines))


def _trees(sentences: list[trees.Sentence]) -> list[trees.Tree]:
    return [sentence.tree for sentence in sentences if sentence.tree]


def _unlabelled_reports(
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
            _add_breakdown(breakdown(*recalled, seed=seed), own, text)
        if record:
            record.setdefault("also", {})[convention.name] = own
            lines += ["", *text]
        else:
            record, lines = own, text
    return record, lines


def _labelled_report(scores: list[trees.EvalbScore], by_label: bool, seed: int) -> _Report:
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
        _add_breakdown(breakdown(*recalled, labelled=True, seed=seed), record, lines)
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


def _add_breakdown(found: Breakdown, record: dict[str, Any], lines: list[str]) -> None:
    record |= found._asdict()
    for heading, table in zip(("label", "words"), found):
        rows = [
            [name, str(gold), *(f"{figure:.2f}" for figure in figures if figure is not None)]
            for name, (gold, *figures) in table.items()
        ]
        if rows:
            titles = [heading, "gold", "recall", "against", "test - against"][: len(rows[0])]
            lines += ["", *aligned([titles, *rows])]


def _plain(value: Any) -> Any:
    """Named tuples as objects without their absent fields, and NaN, which JSON lacks, as null."""
    if hasattr(value, "_asdict"):
        value = {name: field for name, field in value._asdict().items() if field is not None}
    if isinstance(value, dict):
        return {name: _plain(field) for name, field in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value
