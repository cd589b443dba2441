"""All the paper's experiments on one data set, in one folder that a second call resumes."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from treeproj_fast.formats import DamagedError, Format, write_bytes
from treeproj_fast.models.checkpoints import WEIGHTS
from treeproj_fast.projection.projector import Projector
from treeproj_fast.studies import figures, measures
from treeproj_fast.studies.assumption import NoRecurringSpansError
from treeproj_fast.studies.conventions import baseline_table
from treeproj_fast.studies.dynamics import dynamics, trends
from treeproj_fast.studies.generalisation import generalise
from treeproj_fast.studies.presets import Preset, Recipe
from treeproj_fast.studies.rows import Row, sample
from treeproj_fast.studies.tasks import Task
from treeproj_fast.studies.training import ACCURACIES, train
from treeproj_fast.sweep.digests import content_digest, digest
from treeproj_fast.sweep.outputs import Outputs

RESULTS = Format("treeproj_fast.study", 1, dict[str, Any])
_NOT_PROBED = ("drop_inputs", "pooled", "tree_loss")  # fields of a recipe that a probe ignores
_PROBE = Format("treeproj_fast.probe", 1, dict[str, Any])

type Results = dict[str, list[Row]]


def run_all(
    task: Task,
    preset: Preset,
    out: str | Path,
    *,
    device: str | None = None,
    report: Callable[[str, Row], None] = lambda name, row: None,
) -> Results:
    """Train the preset's runs, study them, and write ``results.json`` and two figures.

    ``report`` is given a run's name and a row of results as each piece ends.
    """
    study = _Study(task, preset, Path(out), device, report)
    for recipe in preset.recipes():
        folder = study.folder(recipe)
        train(task, recipe, folder, device=device, report=functools.partial(report, recipe.name))
    return study.run()


class _Study:
    def __init__(
        self,
        task: Task,
        preset: Preset,
        out: Path,
        device: str | None,
        report: Callable[[str, Row], None],
    ) -> None:
        self.task, self.preset, self.out = task, preset, out
        self.device, self.report = device, report
        self.gold = sample(task.trees, preset.sentences)
        self.gold_file = out / "gold.trees"
        self.gold_text = "".join(f"{tree}\n" for tree in self.gold)
        if self.gold_file.exists() and self.gold_file.read_text("utf-8") != self.gold_text:
            raise ValueError(f"{self.gold_file} holds other trees; choose another folder")
        with suppress(FileNotFoundError, DamagedError):
            RESULTS.read(out / "results.json")  # a later release's is refused
        Outputs(out).require_free(["results.json", "dynamics.png", "findings.png"])

    def folder(self, recipe: Recipe) -> Path:
        return self.out / "runs" / recipe.name

    def run(self) -> Results:
        preset, recipes = self.preset, self.preset.recipes()
        write_bytes(self.gold_file, self.gold_text.encode())
        points = self._dynamics(recipes)
        by_run = {r.name: [point for point in points if point["run"] == r.name] for r in recipes}
        tasked = [recipe for recipe in recipes if recipe.objective == "seq2seq"]
        seeded = [p for r in tasked if r.depth == preset.seeded_depth for p in by_run[r.name]]
        results: Results = {
            "dynamics": points,
            "accuracy": [_part(run[-1], "run", "step", *ACCURACIES) for run in by_run.values()],
            "trends": trends(points),
            "generalisation": generalise(seeded),
        }
        for name in ("probe", "perturbation", "assumption", "baselines"):
            results[name] = []
        for recipe in tasked:
            if recipe.seed == preset.recipe.seed:
                for name, rows in self._experiments(recipe, by_run[recipe.name]).items():
                    results[name] += rows
        results["probe_trends"] = trends(results["probe"], measures.PROBE_MEASURES)
        stored = {"task": self.task.name, "preset": dataclasses.asdict(preset), "results": results}
        Outputs(self.out).write({"results.json": RESULTS.encode(stored, indent=1)})
        probed = [_part(row, "group", "step", "probe_f1") for row in results["probe"]]
        figures.plot_dynamics(points + probed, self.out / "dynamics.png")
        figures.plot_findings(results["perturbation"], seeded, self.out / "findings.png")
        return results

    def _dynamics(self, recipes: list[Recipe]) -> list[Row]:
        """A sweep a depth, since the depth decides the thresholds."""
        points = []
        for depth in sorted({recipe.depth for recipe in recipes}):
            runs = [self.folder(recipe) for recipe in recipes if recipe.depth == depth]
            points += dynamics(
                runs, self.gold_file, self.out / "sweeps" / f"depth{depth}", device=self.device
            )
        for point in points:  # the same wherever the folder lies
            folder = Path(point["model"])
            point["model"] = folder.relative_to(self.out).as_posix()
            point["run"] = folder.parent.name
            point["group"] = folder.parent.name.rpartition("-seed")[0]
        order = [recipe.name for recipe in recipes]
        return sorted(points, key=lambda point: (order.index(point["run"]), point["step"]))

    def _experiments(self, recipe: Recipe, points: list[Row]) -> Results:
        points = [point for point in points if (self.out / point["model"] / WEIGHTS).exists()]
        preset, threshold, run = self.preset, points[-1]["threshold"], {"run": recipe.name}
        gaps = max(preset.probed - 1, 1)
        spaced = sorted({round((len(points) - 1) * (1 - at / gaps)) for at in range(preset.probed)})
        probed = [self._probe(points[at]) for at in spaced]
        projector = self._open(points[-1])
        perturbed = sample(self.gold, preset.perturbed)
        scores = baseline_table(self.gold, projector.parse(self.gold, threshold))
        try:
            assumption = [run | measures.assumption_row(projector, self.gold, threshold)]
        except NoRecurringSpansError:
            assumption = []
        return {
            "probe": probed,
            "perturbation": [run | measures.perturbation_row(projector, perturbed, threshold)],
            "assumption": assumption,
            "baselines": [run | {"convention": name} | row for name, row in scores.items()],
        }

    def _probe(self, point: Row) -> Row:
        """Kept on disk under a digest of all that it depends on: a probe takes long to train."""
        threshold, recipe = point["threshold"], self.preset.probe
        files = content_digest([self.out / point["model"] / WEIGHTS, self.gold_file])
        read = ", ".join(f"{k}={v!r}" for k, v in vars(recipe).items() if k not in _NOT_PROBED)
        path = self.out / "probes" / f"{digest(1, files, threshold, f'Recipe({read})')}.json"
        try:
            row = _PROBE.read(path, format=_PROBE.name, version=1)
        except (FileNotFoundError, DamagedError):
            row = measures.probe_row(self._open(point), self.gold, threshold, recipe)
            _PROBE.write(path, row)
            self.report(point["run"], {"step": point["step"]} | row)
        return _part(point, "group", "run", "step") | _part(
            row, "threshold", *measures.PROBE_MEASURES
        )

    def _open(self, point: Row) -> Projector:
        return Projector.from_pretrained(self.out / point["model"], device=self.device)


def _part(row: Row, *keys: str) -> dict[str, Any]:
    return {key: row[key] for key in keys}
