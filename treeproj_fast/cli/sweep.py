"""``treeproj sweep``: checkpoints x corpora x thresholds x layers."""

__lazy_modules__ = ["treeproj_fast"]

import sys
from typing import Annotated

import typer

from treeproj_fast import sweep as sweeps

FAILURES_STATUS = 3
_FAILURES_SHOWN = 5


def sweep(
    config: Annotated[str, typer.Argument(metavar="CONFIG.toml", help="See docs/sweeps.md.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its size, and stop.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(help="Processes on this machine. Default: one a GPU, or one.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Run as Slurm jobs, set by the config's [slurm].")
    ] = False,
) -> None:
    """Score many checkpoints. A rerun does only what is missing.

    The exit status is 3 if a checkpoint or a sentence failed and the rest was done.
    """

    checked = sweeps.SweepConfig.read(config)
    if dry_run:
        print(sweeps.plan(checked))
        return
    try:
        result = sweeps.sweep(
            checked, scheduler=scheduler, on_slurm=slurm, workers=workers, progress=True
        )
    except KeyboardInterrupt:
        print("interrupted; the same command carries on from here", file=sys.stderr)
        raise typer.Exit(130) from None

    for notice in result.notices:
        print(notice, file=sys.stderr)
    aside = f", {result.set_aside} moved to set-aside/" if result.set_aside else ""
    print(f"{result.computed} shards computed, {result.reused} reused{aside}", file=sys.stderr)
    print(result.folder / "summary.csv")
    if count := len(result.failures):
        for row in result.failures.slice(0, _FAILURES_SHOWN).to_pylist():
            where = f", {row['corpus']}, line {row['line']}" if row["corpus"] else ""
            print(f"failed: {row['model']}{where}: {row['cause']}", file=sys.stderr)
        print(f"{count} failed; see {result.folder / 'failures.csv'}", file=sys.stderr)
        raise typer.Exit(FAILURES_STATUS)
