"""``treeproj study``: the experiments of the tree-projection paper."""

__lazy_modules__ = [
    "treeproj_fast.models.tokens",
    "treeproj_fast.projection.projector",
    "treeproj_fast.studies",
    "treeproj_fast.studies.conventions",
    "treeproj_fast.studies.everything",
    "treeproj_fast.studies.figures",
    "treeproj_fast.studies.measures",
    "treeproj_fast.studies.series",
    "treeproj_fast.studies.tasks",
    "treeproj_fast.sweep.outputs",
]

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.models.tokens import SentenceError
from treeproj_fast.projection.projector import Projector
from treeproj_fast.studies import dynamics as over_training
from treeproj_fast.studies import generalisation, measures, training
from treeproj_fast.studies.conventions import baseline_table
from treeproj_fast.studies.everything import run_all
from treeproj_fast.studies.figures import plot_dynamics
from treeproj_fast.studies.measures import assumption_row, perturbation_row
from treeproj_fast.studies.presets import PRESETS, Recipe, get_preset, require_positive
from treeproj_fast.studies.rows import Row, table
from treeproj_fast.studies.rows import sample as sampled
from treeproj_fast.studies.series import each_model
from treeproj_fast.studies.tasks import load_task, write_task
from treeproj_fast.sweep.outputs import Outputs
from treeproj_fast.trees import Sentence, Tree, located

app = typer.Typer(
    help="The tree-projection paper's experiments.", no_args_is_help=True, rich_markup_mode=None
)


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


Dataset = Annotated[str, typer.Argument(metavar="DATASET", help="cogs, m-pcfgset or geoquery.")]
Data = Annotated[Path, _option("The folder that holds the data set's folder.", "--data")]
Out = Annotated[Path, _option("The folder to write to, or to resume in.", "--out")]
PresetName = Annotated[str, _option(f"One of {', '.join(PRESETS)}.", "--preset")]
Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL...", help="Hub names, checkpoints, runs or globs; or a sweep's .toml."
    ),
]
Gold = Annotated[Path, typer.Argument(metavar="GOLD", help="A file of bracketed trees.")]
Threshold = Annotated[int | None, _option("The first masked block. Default: half the depth.")]
Thresholds = Annotated[
    list[int] | None, _option("Repeat for several. Default: 0 to half the depth.", "--threshold")
]
Sample = Annotated[int | None, _option("Use at most this many sentences.", "--sample")]
Seed = Annotated[int, _option("For everything random.", "--seed")]
Device = Annotated[str | None, _option("Default: the GPU if there is one.", "--device")]
Count = Annotated[int | None, _option("Default: the preset's.")]
Rate = Annotated[float | None, _option("The peak learning rate. Default: the preset's.")]


@app.command("data")
def export(dataset: Dataset, data: Data, out: Out) -> None:
    """Write a data set's train.tsv, val.tsv, gen.tsv and gold.trees, as the studies use them."""
    write_task(load_task(dataset, data), out)


@app.command()
def train(
    dataset: Dataset,
    data: Data,
    out: Out,
    preset: PresetName = "small",
    objective: Annotated[str, _option("seq2seq or masked.")] = "seq2seq",
    depth: Annotated[int, _option("Of the encoder.")] = 2,
    steps: Count = None,
    every: Annotated[int | None, _option("Steps between checkpoints.")] = None,
    warmup: Count = None,
    rate: Rate = None,
    evaluated: Annotated[int | None, _option("Examples of a split that are scored.")] = None,
    precision: Annotated[str, _option("fp32, or bf16 where the device has it.")] = "fp32",
    drop_inputs: Annotated[bool | None, _option("Dropout on the embeddings too.")] = None,
    pooled: Annotated[int | None, _option("Batches sorted by length together.")] = None,
    tree_loss: Annotated[
        float, typer.Option(metavar="WEIGHT", help="Add this much of minus the tree score.")
    ] = 0.0,
    seed: Seed = 0,
    device: Device = None,
    as_json: shared.Json = False,
) -> None:
    """Train one transformer, with checkpoints in OUT/step-N. Run it again to resume."""
    recipe = _changed(
        get_preset(preset, dataset).at_depth(depth),
        objective=objective,
        steps=steps,
        every=every,
        warmup=warmup,
        rate=rate,
        evaluated=evaluated,
        precision=precision,
        drop_inputs=drop_inputs,
        pooled=pooled,
        tree_loss=tree_loss,
        seed=seed,
    )

    task, report = load_task(dataset, data), functools.partial(_report, recipe.name)
    _show({"history": training.train(task, recipe, out, device=device, report=report)}, as_json)


@app.command()
def dynamics(
    models: Models,
    gold: Gold,
    out: Out,
    thresholds: Thresholds = None,
    per_checkpoint: Annotated[bool, _option("Tune the threshold at each checkpoint.")] = False,
    sample: Sample = None,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    as_json: shared.Json = False,
) -> None:
    """t_score and t_parseval over training, plotted in OUT/dynamics.png."""
    Outputs(out).require_free(["dynamics.png"])
    options: dict[str, Any] = {"sample": sample, "encoding": encoding, "device": device}
    options["skip_bad"] = skip_bad
    points = over_training.dynamics(
        models, gold, out, thresholds, per_checkpoint=per_checkpoint, **options
    )
    plot_dynamics(points, out / "dynamics.png")
    _show({"dynamics": points, "trends": over_training.trends(points)}, as_json)


@app.command()
def generalise(
    models: Models,
    gold: Gold,
    out: Out,
    accuracies: Annotated[
        Path | None,
        _option("CSV: model, in_domain, generalisation. Checkpoints of `train` need none."),
    ] = None,
    thresholds: Thresholds = None,
    sample: Sample = None,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    as_json: shared.Json = False,
) -> None:
    """Correlate generalisation with in-domain accuracy, t_score and t_parseval."""
    points = over_training.dynamics(
        models,
        gold,
        out,
        thresholds,
        sample=sample,
        encoding=encoding,
        skip_bad=skip_bad,
        device=device,
    )
    if accuracies:
        points = generalisation.with_accuracies(points, accuracies, encoding)
    _show({"generalisation": generalisation.generalise(points)}, as_json)


@app.command()
def probe(
    models: Models,
    gold: Gold,
    preset: PresetName = "small",
    steps: Count = None,
    threshold: Threshold = None,
    sample: Sample = 5000,
    seed: Seed = 0,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    as_json: shared.Json = False,
) -> None:
    """Train a probe on each model, and set its held-out F1 beside the projection's."""
    recipe = _changed(get_preset(preset, "cogs").probe, steps=steps, seed=seed)
    sentences = _read(gold, sample, seed, encoding, "trees", skip_bad)

    measure = functools.partial(measures.probe_row, recipe=recipe)
    rows = _each(models, gold, sentences, threshold, device, measure)
    _show({"probe": rows, "trends": over_training.trends(rows, measures.PROBE_MEASURES)}, as_json)


@app.command()
def perturb(
    models: Models,
    file: shared.InputFile,
    threshold: Threshold = None,
    variance: Annotated[float, _option("Of the noise.")] = 0.01,
    sample: Sample = 500,
    seed: Seed = 0,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    format: shared.Format = None,
    as_json: shared.Json = False,
) -> None:
    """Compare noise inside a word's constituent with noise as far away outside it."""
    sentences = _read(file, sample, seed, encoding, format, skip_bad)

    measure = functools.partial(perturbation_row, variance=variance, seed=seed)
    _show({"perturbation": _each(models, file, sentences, threshold, device, measure)}, as_json)


@app.command()
def assumption(
    models: Models,
    file: shared.InputFile,
    threshold: Threshold = None,
    spans: Annotated[int, _option("How many recurring spans to sample.")] = 500,
    contexts: Annotated[int, _option("Sentences in which a span must recur.")] = 3,
    sample: Sample = 5000,
    seed: Seed = 0,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    format: shared.Format = None,
    as_json: shared.Json = False,
) -> None:
    """Check Assumption 1, and give the bound of Theorem 1."""
    sentences = _read(file, sample, seed, encoding, format, skip_bad)

    measure = functools.partial(assumption_row, spans=spans, contexts=contexts, seed=seed)
    _show({"assumption": _each(models, file, sentences, threshold, device, measure)}, as_json)


@app.command()
def baselines(
    gold: Gold,
    model: Annotated[str | None, _option("Score this model's projections too.")] = None,
    threshold: Threshold = None,
    seed: Seed = 0,
    device: Device = None,
    encoding: shared.Encoding = "utf-8",
    skip_bad: shared.SkipBad = False,
    as_json: shared.Json = False,
) -> None:
    """Table 3: projections against random, left- and right-branching trees."""
    sentences = _read(gold, None, seed, encoding, "trees", skip_bad)
    trees = [sentence.tree for sentence in sentences if sentence.tree is not None]
    projected: list[Tree] | None = None
    if model:
        projector = Projector.from_pretrained(model, device=device)
        _require_tokens(projector, gold, sentences)
        projected = projector.parse(trees, threshold)
    scores = baseline_table(trees, projected, seed)
    _show({"baselines": [{"convention": name} | row for name, row in scores.items()]}, as_json)


@app.command("all")
def everything(
    dataset: Dataset,
    data: Data,
    out: Out,
    preset: PresetName = "small",
    seeds: Annotated[
        int | None, _option("Runs of the middle depth. Default: the preset's.")
    ] = None,
    device: Device = None,
    as_json: shared.Json = False,
) -> None:
    """Train every run of a preset and do every experiment. Run it again to resume."""
    chosen = get_preset(preset, dataset)
    chosen = chosen if seeds is None else replace(chosen, seeds=seeds)

    results = run_all(load_task(dataset, data), chosen, out, device=device, report=_report)
    by_checkpoint = () if as_json else ("dynamics", "probe")
    _show({name: rows for name, rows in results.items() if name not in by_checkpoint}, as_json)


def _changed(recipe: Recipe, **fields: Any) -> Recipe:
    """A run of another length keeps the warm-up's share of it."""
    given = {name: value for name, value in fields.items() if value is not None}
    warmup = recipe.warmup * given.get("steps", recipe.steps) // recipe.steps
    return replace(recipe, **{"warmup": warmup} | given)


def _read(
    file: str | Path,
    count: int | None,
    seed: int,
    encoding: str,
    format: str | None,
    skip_bad: bool,
) -> list[Sentence]:
    sentences = shared.read_input(str(file), encoding, format, skip_bad=skip_bad)
    if not sentences:
        raise ValueError(f"{file} holds no sentence")
    if count is None:
        return sentences
    require_positive(sample=count)
    return sampled(sentences, count, seed)


def _require_tokens(projector: "Projector", file: str | Path, sentences: list[Sentence]) -> None:
    for sentence, tokens in zip(sentences, projector.tokenize(_given(sentences))):
        if isinstance(tokens, SentenceError):
            raise ValueError(located(file, sentence.line, tokens.reason))


def _given(sentences: list[Sentence]) -> list[Any]:
    return [sentence.tree or sentence.words for sentence in sentences]


def _each(
    models: list[str],
    file: str | Path,
    sentences: list[Sentence],
    threshold: int | None,
    device: str | None,
    measure: Callable[["Projector", list[Any], int], Row],
) -> list[Row]:
    rows = []
    for source, projector in each_model(models, device):
        _require_tokens(projector, file, sentences)
        first_masked = projector.depth // 2 if threshold is None else threshold
        row = measure(projector, _given(sentences), first_masked)
        _report(source.name, row)
        rows.append({"run": source.run, "step": source.step} | row)
    return rows


def _report(name: str, row: Row) -> None:
    cells = (f"{key} {value:.6g}" for key, value in row.items() if value is not None)
    print(f"{name}: {', '.join(cells)}", file=sys.stderr, flush=True)


def _show(results: dict[str, list[Row]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, ensure_ascii=False))
    else:
        print(*(f"{name}\n{table(rows)}" for name, rows in results.items() if rows), sep="\n\n")
