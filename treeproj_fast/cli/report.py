"""``treeproj report``: a sweep's page and figures."""

__lazy_modules__ = ["treeproj_fast.sweep", "treeproj_fast.sweep.page"]

import sys
from typing import Annotated

import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.sweep import report as write_report
from treeproj_fast.sweep.page import choice_in_words


def report(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A sweep's out.")],
    accuracies: Annotated[
        str | None,
        typer.Option(metavar="CSV", help="Accuracies by model, or by step and run or seed."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The accuracy to choose a checkpoint for. Default: the last.")
    ] = None,
    encoding: shared.Encoding = "utf-8",
    figure_format: Annotated[str, typer.Option(help="Of the files: svg, pdf or png.")] = "svg",
    max_groups: Annotated[
        int, typer.Option(min=0, help="Groups of runs that get figures of their own.")
    ] = 8,
) -> None:
    """Write DIR/report.html, one self-contained page, and DIR/figures/."""

    written = write_report(
        folder,
        accuracies,
        target=target,
        encoding=encoding,
        figure_format=figure_format,
        max_groups=max_groups,
    )
    for message in written.left_out:
        shared.report_skip(message)
    if written.choice:
        print(choice_in_words(written.choice), file=sys.stderr)
    print(written.page)
