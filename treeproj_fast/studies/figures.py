"""Plots of the studies' results."""

import io
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from treeproj_fast.studies.generalisation import PREDICTORS
from treeproj_fast.studies.rows import Row, grouped
from treeproj_fast.sweep.outputs import Outputs

_TITLES = {
    "in_domain": "In-domain accuracy",
    "generalisation": "Generalisation accuracy",
    "t_score": "t_score",
    "t_parseval": "t_parseval",
    "probe_f1": "Probe F1",
}


def plot_dynamics(points: Sequence[Row], path: Path) -> None:
    """A panel a measure, and a line a group of runs, with a band from its least to its most."""
    points = [point for point in points if point["step"] is not None]
    measures = [name for name in _TITLES if any(name in point for point in points)]
    if not measures:
        return
    figure = Figure((2.6 * len(measures), 3.1), layout="constrained")
    legend = {}
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures):
        for index, group in enumerate(grouped(points, "group")):
            known = sorted((p for p in group if measure in p), key=lambda point: point["step"])
            if not (steps := grouped(known, "step")):
                continue
            at = [rows[0]["step"] for rows in steps]
            values = [[row[measure] for row in rows] for rows in steps]
            name, colour = Path(group[0]["group"]).name or "run", f"C{index % 10}"
            style = "--" if name.startswith("masked") else ".-"
            (legend[name],) = axes.plot(at, list(map(fmean, values)), style, color=colour)
            low, high = list(map(min, values)), list(map(max, values))
            axes.fill_between(at, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=_TITLES[measure], xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    labels = [name.removesuffix("-seed*").replace("$", r"\$") for name in legend]
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=6, frameon=False)
    _save(figure, path)


def plot_findings(perturbation: Sequence[Row], points: Sequence[Row], path: Path) -> None:
    """Inside over outside changes by encoder, then generalisation against each predictor."""
    figure = Figure((13, 3.1), layout="constrained")
    bars, *scatters = figure.subplots(1, 1 + len(PREDICTORS))
    for shift, prefix, label in ((-0.2, "", "projected trees"), (0.2, "random_", "random trees")):
        ratios = [row[f"{prefix}inside"] / (row[f"{prefix}outside"] or 1) for row in perturbation]
        bars.bar([at + shift for at in range(len(ratios))], ratios, 0.4, label=label)
    bars.set_xticks(range(len(perturbation)), [row["run"].split("-")[1] for row in perturbation])
    bars.axhline(1, color="black", linewidth=0.8)
    bars.set(title="Change: inside / outside", ylim=(0, 1.4 * bars.get_ylim()[1]))
    bars.legend(frameon=False, loc="upper left")
    trained = [point for point in points if point["step"]]
    for axes, predictor in zip(scatters, PREDICTORS):
        x, y, step = ([p[key] for p in trained] for key in (predictor, "generalisation", "step"))
        dots = axes.scatter(x, y, c=step, s=16)
        axes.set(xlabel=_TITLES[predictor], ylabel=_TITLES["generalisation"])
        axes.xaxis.set_major_locator(MaxNLocator(4))
    figure.colorbar(dots, label="step")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=80)
    Outputs(path.parent).write({path.name: picture.getvalue()})
