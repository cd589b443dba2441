"""What the report says. It reads only the sweep's folder: no model, corpus or torch."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
import pyarrow as pa

from treeproj_fast.document import Document
from treeproj_fast.sweep import figures
from treeproj_fast.sweep.accuracies import Accuracies, read_accuracies
from treeproj_fast.sweep.figures import Rows, grouped, layer_name, layer_order
from treeproj_fast.sweep.running import load_results
from treeproj_fast.sweep.selection import MEASURES, Correlation, correlations
from treeproj_fast.sweep.store import Store
from treeproj_fast.sweep.summary import BASELINE_PREFIXES, ENDS
from treeproj_fast.sweep.tables import Notes, as_csv, read_notes
from treeproj_fast.trees import BASELINES, CONVENTIONS, Tree

_ROWS_SHOWN = 20
_BANDS = (
    "Intervals are one standard deviation across runs or, for a single run, "
    "the 95% bootstrap interval over sentences."
)


class Report(NamedTuple):
    page: Path
    correlations: list[Correlation]
    choice: Correlation | None
    """The predictor that ranks the target accuracy best; ``chosen`` is its checkpoint."""
    left_out: list[str]
    """What the table of accuracies holds that was not used."""


def report(
    folder: str | os.PathLike[str],
    accuracies: str | Path | None = None,
    *,
    target: str | None = None,
    encoding: str = "utf-8",
    figure_format: str = "svg",
    max_groups: int = 8,
) -> Report:
    """Write ``report.html`` and ``figures/`` in a sweep's folder.

    ``target`` is the column of ``accuracies`` to choose a checkpoint for, by default the last.
    The first ``max_groups`` groups of runs get figures of their own.
    """
    result = load_results(folder)
    store, notes = Store(result.folder), read_notes(Store(result.folder).summary)
    rows = [row for row in result.summary.to_pylist() if row["sentences"]]
    if not rows:
        raise ValueError(f"the sweep in {folder} has no results; its failures.csv says why")
    if target and not accuracies:
        raise ValueError("a target is a column of a table of accuracies, and none was given")
    table = read_accuracies(accuracies, rows, encoding) if accuracies else Accuracies({}, [])
    if target and target not in table.columns:
        raise ValueError(f"{accuracies} has no column {target!r}, only {', '.join(table.columns)}")
    found, choice = correlations(rows, table.columns), None

    title = f"Tree projections: {store.folder.resolve().name}"
    page = Document(title, figure_format)
    files = {}
    _opening(page, rows, notes["options"], len(result.failures))
    with matplotlib.rc_context(figures.STYLE):
        if table.columns:
            choice = _accuracies(page, rows, table, found, target or list(table.columns)[-1])
            records = [correlation._asdict() for correlation in found]
            files["correlations.csv"] = as_csv(pa.Table.from_pylist(records))
        for corpus, own in grouped(rows, "corpus").items():
            groups = grouped(own, "group")
            _corpus(page, corpus, groups)
            for name, group in list(groups.items())[:max_groups]:
                _group(page, f"{corpus} {name}", group)
                _example(page, f"{corpus} {name}", _at_end(_at_best(group))[0], store, notes)
            if len(groups) > max_groups:
                page.paragraph(f"--max-groups {len(groups)} draws the other groups too.")
    if len(result.failures):
        page.heading("Failures", 2)
        shown = result.failures.slice(0, _ROWS_SHOWN).to_pylist()
        page.table(result.failures.column_names, [list(row.values()) for row in shown])
        page.paragraph(f"failures.csv lists all {len(result.failures):,}.")
    if as_csv(load_results(folder).summary) != as_csv(result.summary):
        raise ValueError(f"the sweep in {folder} changed meanwhile; run the report again")
    store.outputs.write(files | page.files("report.html"))
    return Report(store.folder / "report.html", found, choice, table.left_out)


def choice_in_words(choice: Correlation) -> str:
    return (
        f"Choose {choice.chosen}. It has the highest {_predictor(choice)}, which best predicts "
        f"{choice.accuracy} (Spearman {choice.spearman:.2f} over {choice.checkpoints} "
        f"checkpoints). Its {choice.accuracy} is {choice.chosen_accuracy:.4g}; the highest of "
        f"any is {choice.best_accuracy:.4g}."
    )


def _opening(page: Document, rows: Rows, options: dict[str, Any], failures: int) -> None:
    models, runs = len(grouped(rows, "model")), len(grouped(rows, "run"))
    page.paragraph(
        f"Checkpoints: {models:,}. Runs: {runs:,}. Failures: {failures:,}. "
        f"t_score is the mean {options['score']} score of {options['decoder']} trees, under "
        f"{options['distance']} distance in {options['precision']}; higher is more tree-like. "
        f"Bracket F1 is {CONVENTIONS['t_parseval']}, and {CONVENTIONS['sentence']}. "
        "summary.csv holds every figure."
    )


def _at_end(rows: Rows) -> Rows:
    """The rows of each run's last checkpoint."""
    last = {run: max(r["step"] or 0 for r in own) for run, own in grouped(rows, "run").items()}
    return [row for row in rows if (row["step"] or 0) == last[row["run"]]]


def _at_best(rows: Rows) -> Rows:
    """The rows at the setting whose runs end with the best t_parseval, or else at a middle one.

    t_score cannot choose: it falls with the threshold whatever the trees are like.
    """
    ends = grouped(_at_end(rows), "threshold", "layer")
    if rows[0]["t_parseval"] is not None:
        best = max(ends, key=lambda setting: fmean(row["t_parseval"] for row in ends[setting]))
    else:
        top = max((layer for _, layer in ends), key=layer_order)
        settings = sorted(setting for setting in ends if setting[1] == top)
        best = settings[len(settings) // 2]
    return grouped(rows, "threshold", "layer")[best]


def _setting(row: dict[str, Any]) -> str:
    return f"threshold {row['threshold']}, layer {layer_name(row['layer'])}"


def _over_training(rows: Rows) -> Rows:
    """The rows that have a step, if there are two steps or more."""
    stepped = [row for row in rows if row["step"] is not None]
    return stepped if len(grouped(stepped, "step")) > 1 else []


def _figure(row: dict[str, Any], name: str) -> str:
    value, low, high = (row[name + end] for end in ENDS)
    return f"{value:.4g}" + ("" if low is None else f" ({low:.4g} to {high:.4g})")


def _beside_its_control(row: dict[str, Any], measures: list[str]) -> Iterator[list[Any]]:
    yield [row["model"], _setting(row), row["sentences"], *(_figure(row, m) for m in measures)]
    if row["control_t_score"] is not None:
        yield ["its untrained control", "", "", *(_figure(row, f"control_{m}") for m in measures)]
        gains = (f"{_figure(row, f'{m}_gain')}, p = {row[f'{m}_gain_p']:.2g}" for m in measures)
        yield ["the model less its control", "", "", *gains]


def _corpus(page: Document, corpus: str, groups: dict[str, Rows]) -> None:
    best = {name: _at_best(rows) for name, rows in groups.items()}
    ends = [row for rows in best.values() for row in _at_end(rows)]
    measures = [measure for measure in MEASURES if ends[0][measure] is not None]
    page.heading(corpus, 2)
    how = "the setting with its group's best t_parseval" if measures[1:] else "a middle threshold"
    page.paragraph(f"Each run's last checkpoint, at {how}, with 95% intervals.")
    page.table(
        ["checkpoint", "setting", "sentences", *measures],
        [line for row in ends for line in _beside_its_control(row, measures)]
        + [
            [f"{kind} baseline", "", ends[0]["sentences"], ""]
            + [_figure(ends[0], BASELINE_PREFIXES[m] + kind) for m in measures[1:]]
            for kind in (BASELINES if measures[1:] else ())
        ],
    )
    lines = {name: own for name, rows in best.items() if (own := _over_training(rows))}
    if len(lines) > 1:
        page.figure(f"Each group. {_BANDS}", {f"training {corpus}": figures.curves(lines)})
    if len(best) > max(len(lines), 1):
        picture = figures.comparison({name: _at_end(rows) for name, rows in best.items()})
        page.figure(f"Each group's last checkpoints. {_BANDS}", {f"models {corpus}": picture})


def _group(page: Document, name: str, rows: Rows) -> None:
    page.heading(rows[0]["group"], 3)
    runs, layer = len(grouped(rows, "run")), _at_best(rows)[0]["layer"]
    mean = f", as the mean of {runs} runs" if runs > 1 else ""
    if stepped := _over_training(grouped(rows, "layer")[layer]):
        lines = {f"threshold {t}": own for t, own in sorted(grouped(stepped, "threshold").items())}
        caption = f"Over training, at layer {layer_name(layer)}{mean}. {_BANDS}"
        page.figure(caption, {f"training {name}": figures.curves(lines)})
    if len(grouped(rows, "threshold", "layer")) > 1:
        caption = f"Each setting at the last checkpoint{mean}. No layer below a threshold is read."
        page.figure(caption, {f"settings {name}": figures.heat_maps(_at_end(rows))})


def _example(page: Document, name: str, row: dict[str, Any], store: Store, notes: Notes) -> None:
    for shard in notes["examples"][row["model"]][row["corpus"]]:
        example = read_notes(store.sentences / shard).get("example")
        for threshold, layer, text, sci in example["charts"] if example else ():
            if (threshold, layer) == (row["threshold"], row["layer"]):
                tree = Tree.from_string(text)
                caption = (
                    f"“{' '.join(tree.words)}” under {row['model']}, {_setting(row)}. "
                    "The tree's spans are outlined in the chart."
                )
                drawn = figures.chart(sci, tree)
                page.figure(caption, {f"chart {name}": drawn, f"tree {name}": tree.svg()})
                return


def _predictor(found: Correlation) -> str:
    if found.corpus is None:
        return found.predictor
    return f"{found.predictor} on {found.corpus} at {_setting(found._asdict())}"


def _accuracies(
    page: Document, rows: Rows, table: Accuracies, found: list[Correlation], target: str
) -> Correlation | None:
    ranked = [each for each in found if each.accuracy == target]
    choice = ranked[0] if ranked and (ranked[0].spearman or 0) > 0 else None
    page.heading(f"Which checkpoint, for {target}", 2)
    nothing = f"No measure rises with {target} over three checkpoints or more, so none can choose."
    page.paragraph(choice_in_words(choice) if choice else nothing, key=True)
    shown = [c for place, c in enumerate(ranked) if place < _ROWS_SHOWN // 2 or c.corpus is None]
    page.table(
        ["predictor", "Spearman", "p", "checkpoints", "ranks highest", f"its {target}"],
        [
            [_predictor(c), c.spearman, c.p_value, c.checkpoints, c.chosen, c.chosen_accuracy]
            for c in shown
        ],
    )
    page.paragraph(
        "Checkpoints of one run are not independent, and the predictors are ranked on these same "
        "accuracies, so p is optimistic. correlations.csv lists every pair."
    )
    if best := next((each for each in ranked if each.corpus), None):
        own = grouped(rows, "corpus", "threshold", "layer")[best.corpus, best.threshold, best.layer]
        caption = f"{best.corpus} at {_setting(own[0])}. A point is a checkpoint, a colour a run."
        page.figure(caption, {"accuracy": figures.scatter(own, target, table.columns[target])})
    if table.left_out:
        page.table(
            [f"not used: {len(table.left_out)}"], [[m] for m in table.left_out[:_ROWS_SHOWN]]
        )
    return choice
