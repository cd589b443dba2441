"""Section 5: t_score and t_parseval over training, at the threshold that t_parseval prefers."""

import functools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from treeproj_fast import sweep
from treeproj_fast.formats import DamagedError
from treeproj_fast.studies.rows import Row, grouped
from treeproj_fast.studies.series import Models, Name, sweep_config
from treeproj_fast.studies.statistics import spearman
from treeproj_fast.studies.training import ACCURACIES, history

MEASURES = ("t_score", "t_parseval")


def dynamics(
    models: Models,
    gold: Name,
    out: Name,
    thresholds: Sequence[int] | None = None,
    *,
    per_checkpoint: bool = False,
    sample: int | None = None,
    encoding: str = "utf-8",
    skip_bad: bool = False,
    device: str | None = None,
) -> list[Row]:
    """A row a checkpoint, from a sweep in ``out`` over the treebank ``gold``.

    Thresholds are by default 0 to half the depth. Scores at different thresholds do not compare,
    so runs that differ only in their seed share the one with the best mean t_parseval, unless
    ``per_checkpoint``. Checkpoints of ``train`` bring their accuracies.
    """
    configure = functools.partial(
        sweep_config,
        models,
        corpora=[Path(gold).absolute()],
        format="trees",
        out=Path(out).absolute(),
        layers=[-1],
        sample=sample,
        encoding=encoding,
        skip_bad=skip_bad,
        device=device,
    )
    planned = sweep.plan(configure())
    if not thresholds:
        depths = {model.files.depth for model in planned.readable} or {0}
        if len(depths) > 1:
            raise ValueError(f"the models have depths {sorted(depths)}; name the thresholds")
        thresholds = range(depths.pop() // 2 + 1)
    result = sweep.sweep(configure(thresholds=thresholds), progress=True)
    for failure in result.failures.to_pylist():
        where = f"{gold}, line {failure['line']}: " if failure["line"] else ""
        raise ValueError(f"{failure['model']}: {where}{failure['cause']}")
    accuracies = _accuracies({m.source.name: Path(m.source.place.where) for m in planned.models})
    points = []
    for rows in grouped(result.summary.to_pylist(), "model" if per_checkpoint else "group"):
        tuned = max(grouped(rows, "threshold"), key=lambda at: fmean(r["t_parseval"] for r in at))
        for row in tuned:
            kept = ("model", "group", "run", "step", "threshold", *MEASURES)
            points.append({key: row[key] for key in kept} | accuracies.get(row["model"], {}))
    return points


def trends(points: Sequence[Row], measures: Sequence[str] = MEASURES) -> list[Row]:
    """By run and measure: its first and last value, and its Spearman correlation with the step."""
    rows = []
    for run in grouped([point for point in points if point["step"] is not None], "run"):
        run.sort(key=lambda point: point["step"])
        for measure in measures:
            values = [point[measure] for point in run]
            rho, p, _ = spearman([point["step"] for point in run], values)
            row = {"run": run[0]["run"], "threshold": run[-1]["threshold"], "measure": measure}
            rows.append(row | {"first": values[0], "last": values[-1], "rho": rho, "p": p})
    return rows


def _accuracies(folders: dict[str, Path]) -> dict[str, Row]:
    found = {}
    for run in {folder.parent for folder in folders.values()}:
        try:
            records = history(run)
        except DamagedError:
            raise
        except ValueError:  # another trainer's checkpoints
            continue
        for record in records:
            found[run / f"step-{record['step']}"] = {name: record[name] for name in ACCURACIES}
    return {name: found[folder] for name, folder in folders.items() if folder in found}
