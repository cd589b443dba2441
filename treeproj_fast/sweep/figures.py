"""The report's figures. ``rows`` are rows of the summary for one corpus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter

from treeproj_fast.sweep.selection import MEASURES
from treeproj_fast.sweep.summary import BASELINE_PREFIXES, ENDS
from treeproj_fast.trees import BASELINES, Tree

Rows = list[dict[str, Any]]

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a word may hold a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "treeproj",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MOST_IN_A_LEGEND = 12


def grouped(rows: Iterable[dict[str, Any]], *names: str) -> dict[Any, Rows]:
    found = defaultdict(list)
    for row in rows:
        found[tuple(row[name] for name in names) if names[1:] else row[names[0]]].append(row)
    return dict(found)


def layer_name(layer: int) -> str:
    return "final" if layer == -1 else str(layer)


def layer_order(layer: int) -> float:
    return np.inf if layer == -1 else layer


def curves(lines: dict[str, Rows]) -> Figure:
    """A band is one standard deviation across runs or, for a single run, its bootstrap interval."""
    everything = [row for rows in lines.values() for row in rows]
    figure, panels = _panels(everything, 3.3)
    for measure, axes in panels.items():
        for label, rows in lines.items():
            steps = sorted(grouped(rows, "step").items())
            middle, low, high = zip(*(_spread(at_step, measure) for _, at_step in steps))
            x = [step for step, _ in steps]
            (line,) = axes.plot(x, middle, marker="o" if len(x) < 30 else None, markersize=3)
            line.set_label(" " + _label(label))  # a label that starts with _ would be hidden
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
        _baselines(axes, measure, everything, horizontal=True)
        later = sorted({row["step"] for row in everything} - {0})
        if later and later[-1] > 2000 * later[0]:
            axes.set_xscale("symlog", linthresh=later[0])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel="training step", ylabel=_title(measure, everything))
    handles = panels["t_score"].get_lines()
    if len(handles) <= _MOST_IN_A_LEGEND:
        columns = max(min(90 // max(len(str(h.get_label())) + 6 for h in handles), 6), 1)
        figure.legend(handles=handles, loc="outside upper center", ncols=columns)
    return figure


def comparison(models: dict[str, Rows]) -> Figure:
    """Models side by side, with the same intervals as ``curves``."""
    everything = [row for rows in models.values() for row in rows]
    figure, panels = _panels(everything, 1.5 + 0.3 * len(models))
    for measure, axes in panels.items():
        middle, low, high = zip(*(_spread(rows, measure) for rows in models.values()))
        axes.hlines(range(len(models)), low, high)
        axes.plot(middle, range(len(models)), "o")
        labels = map(_label, models) if measure == "t_score" else [""] * len(models)
        axes.set_yticks(range(len(models)), list(labels))
        axes.set(xlabel=_title(measure, everything), ylim=(len(models) - 0.5, -0.5))
        _baselines(axes, measure, everything, horizontal=False)
    return figure


def heat_maps(rows: Rows) -> Figure:
    """The mean over ``rows`` at each threshold and layer."""
    thresholds = sorted({row["threshold"] for row in rows})
    layers = sorted({row["layer"] for row in rows}, key=layer_order)
    figure, panels = _panels(rows, 1.1 + 0.36 * len(thresholds))
    for measure, axes in panels.items():
        grid = np.full((len(thresholds), len(layers)), np.nan)
        for (threshold, layer), cell in grouped(rows, "threshold", "layer").items():
            grid[thresholds.index(threshold), layers.index(layer)] = _spread(cell, measure)[0]
        image = axes.imshow(grid, aspect="auto", cmap="viridis", interpolation="none")
        for (y, x), value in np.ndenumerate(grid):
            if not np.isnan(value) and len(layers) <= 8:
                colour = "black" if value > (np.nanmin(grid) + np.nanmax(grid)) / 2 else "white"
                axes.text(x, y, f"{value:.3g}", color=colour, ha="center", va="center", size=8)
        axes.set_xticks(range(len(layers)), list(map(layer_name, layers)))
        axes.set_yticks(range(len(thresholds)), list(map(str, thresholds)))
        axes.set(xlabel="layer read", ylabel="threshold", title=_title(measure, rows))
        figure.colorbar(image)
    return figure


def chart(sci: Sequence[Sequence[float]], tree: Tree) -> Figure:
    """The SCI of every span, with the tree's spans outlined."""
    side = min(2.2 + 0.2 * len(tree), 12)
    figure = Figure((side + 0.8, side), layout="constrained")
    axes = figure.subplots()
    values = np.where(np.tri(len(tree), k=-1, dtype=bool), np.nan, np.array(sci, float))
    image = axes.imshow(values, cmap="Blues", interpolation="none")
    for start, end in tree.spans():
        axes.add_patch(Rectangle((end - 0.5, start - 0.5), 1, 1, fill=False, color="C1", lw=2))
    words = [_label(word, 20) for word in tree.words]
    axes.set_xticks(range(len(tree)), words, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(tree)), words)
    axes.set(xlabel="last word", ylabel="first word")
    figure.colorbar(image, label="SCI (lower is more invariant)", shrink=0.8)
    return figure


def scatter(rows: Rows, accuracy: str, values: dict[str, float]) -> Figure:
    rows = [row for row in rows if row["model"] in values]
    figure, panels = _panels(rows, 3.0)
    for measure, axes in panels.items():
        for run in grouped(rows, "run").values():
            axes.plot([r[measure] for r in run], [values[r["model"]] for r in run], "o", ms=4)
        axes.set(xlabel=_title(measure, rows), ylabel=_label(accuracy))
    return figure


def _panels(rows: Rows, height: float) -> tuple[Figure, dict[str, Axes]]:
    measures = [measure for measure in MEASURES if rows[0][measure] is not None]
    figure = Figure((2.6 + 3.5 * len(measures), height), layout="constrained")
    return figure, dict(zip(measures, figure.subplots(1, len(measures), squeeze=False)[0]))


def _spread(rows: Rows, measure: str) -> tuple[float, float, float]:
    if len(rows) == 1:
        value, low, high = (rows[0][measure + end] for end in ENDS)
        return (value, value, value) if low is None else (value, low, high)
    values = [row[measure] for row in rows]
    mean, deviation = fmean(values), stdev(values)
    return mean, mean - deviation, mean + deviation


def _baselines(axes: Axes, measure: str, rows: Rows, horizontal: bool) -> None:
    if not (prefix := BASELINE_PREFIXES.get(measure)):
        return
    draw = axes.axhline if horizontal else axes.axvline
    lines = [
        draw(fmean(r[prefix + kind] for r in rows), color="0.45", lw=0.9, ls=dash, label=kind)
        for kind, dash in zip(BASELINES, ["-", "--", "-.", ":"])
    ]
    if axes is axes.figure.axes[-1]:
        axes.legend(handles=lines, title="baselines", loc="upper left", bbox_to_anchor=(1, 1))


def _title(measure: str, rows: Rows) -> str:
    return f"t_score ({rows[0]['score_kind']})" if measure == "t_score" else f"{measure} (F1)"


def _label(text: str, longest: int = 60) -> str:
    """XML cannot hold control characters."""
    text = "".join(c if c.isprintable() else "\ufffd" for c in text)
    return text if len(text) <= longest else "…" + text[1 - longest :]
