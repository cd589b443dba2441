"""``treeproj eval``: bracket scores of one file of trees against another."""

import json
import sys
from dataclasses import replace
from typing import Annotated, Any

import typer

from treeproj_fast import trees
from treeproj_fast.cli.bracket_reports import (
    add_breakdown,
    labelled_report,
    plain,
    unlabelled_reports,
)
from treeproj_fast.cli.options import Encoding, Json, SkipBad, SkipLong, report_skip, starting_up
from treeproj_fast.cli.tagged import checked_column, read_tagged, tagging_report
from treeproj_fast.trees.evalb_params import get_params
from treeproj_fast.trees.pairing import check_counts, check_files, read_parses, shared_sentences
from treeproj_fast.trees.parseval import get_convention
from treeproj_fast.trees.recall import Breakdown
from treeproj_fast.trees.source import place
from treeproj_fast.trees.summary import REPORTED_CONVENTIONS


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
    if params is None:
        files += map(read, paths[1:])
    else:
        with starting_up():
            outputs = [
                read_parses(at, encoding, on_skip, on_bad, function_tags) for at in paths[1:]
            ]
        for output, path in zip(outputs, paths[1:]):
            files.append(output.found if broken else output.one_for_each(files[0], gold, path))
    files = shared_sentences(files, len(broken)) if broken else files
    references, gold_trees = files[0], _trees(files[0])
    if tags:
        record, lines, by_tag = tagging_report(files, paths, by_label, seed)
        if by_label:
            add_breakdown(Breakdown(by_tag, {}), record, lines)
    elif params is None:
        names = [convention or "t_parseval"] if convention or changes else REPORTED_CONVENTIONS
        conventions = [replace(get_convention(name), **changes) for name in names]
        for found, path in zip(files[1:], paths[1:]):
            check_files(references, found, gold, path)
            check_counts(len(references), len(found))
        with starting_up():
            tested = list(map(_trees, files[1:]))
            record, lines = unlabelled_reports(
                gold_trees, tested, conventions, baselines is not False, by_label, seed
            )
    else:
        settings, scores = get_params(params, encoding), []
        for found, path in zip(files[1:], paths[1:]):
            with starting_up():
                places = [place(path, sentence.line) for sentence in found]
                parses = [sentence.tree for sentence in found]
                score = trees.evalb(gold_trees, parses, settings, keep_all=keep_all, places=places)
            scores.append(score)
            for where, row in zip(places, score.rows):
                if row.status != "valid":
                    print(f"left out {where}: {row.reason}", file=sys.stderr)
        record, lines = labelled_report(scores, by_label, seed)
    print(json.dumps(plain(record)) if as_json else "\n".join(lines))


def _trees(sentences: list[trees.Sentence]) -> list[trees.Tree]:
    return [sentence.tree for sentence in sentences if sentence.tree]
