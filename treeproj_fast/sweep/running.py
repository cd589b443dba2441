"""A sweep from its config to its tables."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from tqdm import tqdm

from treeproj_fast.sweep import executors
from treeproj_fast.sweep.config import ConfigLike, as_config
from treeproj_fast.sweep.corpora import stage
from treeproj_fast.sweep.planning import Model, Plan, make_plan
from treeproj_fast.sweep.store import Store, Survey
from treeproj_fast.sweep.summary import SENTENCES, SUMMARY, summarise
from treeproj_fast.sweep.tables import read_table, with_columns
from treeproj_fast.sweep.tasks import Task, make_tasks

_NAMED = 3


@dataclass(frozen=True)
class SweepResult:
    """``summary`` and ``failures`` are Arrow tables: try ``.to_pylist()`` or ``.to_pandas()``."""

    folder: Path
    summary: pa.Table
    failures: pa.Table
    computed: int = 0
    """Shards that this call wrote."""
    reused: int = 0
    set_aside: int = 0
    notices: tuple[str, ...] = ()
    """What was found damaged, deleted, edited or out of date, and what was done about it."""

    def sentences(self) -> pa.Table:
        """Every row of every shard, in memory, sorted by model, corpus, setting and index."""
        paths = Store(self.folder).sentences.glob("*.parquet")
        tables = (with_columns(read_table(path)[0], SENTENCES) for path in paths)
        table = pa.concat_tables([SENTENCES.empty_table(), *tables])
        order = "run", "step", "model", "corpus", "threshold", "layer", "index"
        return table.sort_by([(name, "ascending") for name in order])


def sweep(
    config: ConfigLike = None,
    /,
    *,
    scheduler: str | None = None,
    on_slurm: bool = False,
    workers: int | None = None,
    progress: bool = False,
    **keys: Any,
) -> SweepResult:
    """Compute what the sweep's folder lacks, and write its tables.

    ``config`` is a TOML file's path or a ``SweepConfig``. ``keys`` override the file's keys, or
    stand in for a file. A checkpoint or sentence that fails is listed in ``failures``.
    """
    config = as_config(config, keys)
    if bool(scheduler) + on_slurm + (workers is not None) > 1:
        raise ValueError("choose one of a Dask scheduler, Slurm and a number of local workers")
    if scheduler:
        execute = executors.on_dask(scheduler)
    elif on_slurm:
        execute = executors.on_slurm(config)
    else:
        execute = executors.on_this_machine(config, workers)
    plan = make_plan(config, dry=False, progress=progress)
    store, wanted = plan.store, plan.wanted()
    manifest = plan.manifest()
    with store.claimed(manifest):
        while plan.unstaged:
            stage(*plan.unstaged.popitem())
        pa.default_memory_pool().release_unused()
        before = after = store.tidy(wanted)
        faults = {}
        if tasks := make_tasks(plan, before.missing):
            faults = _run_all(execute, tasks, progress)
            after = store.tidy(wanted)
        summary, failures, examples = summarise(plan, after, faults)
        models = msgspec.to_builtins(manifest.models)
        store.finish(summary, failures, options=manifest.options, examples=examples, models=models)
    computed = len(before.missing) - len(after.missing)
    reused = sum(map(len, before.good.values()))
    notices = *store.notices, *_about_deleted(plan, after)
    return SweepResult(
        store.folder, summary, failures, computed, reused, len(before.stale), notices
    )


def load_results(folder: str | os.PathLike[str]) -> SweepResult:
    """The tables of a sweep that has ended."""
    store = Store(Path(folder))
    if not store.read_manifest():
        raise ValueError(f"{folder} is not a sweep's folder")
    if not store.summary.exists():
        raise ValueError(f"the sweep in {folder} has not finished; run it again to finish it")
    summary = with_columns(read_table(store.summary)[0], SUMMARY)
    return SweepResult(store.folder, summary, read_table(store.failures)[0])


def _about_deleted(plan: Plan, survey: Survey) -> Iterator[str]:
    if deleted := [model for model in plan.models if model.source.place.deleted]:
        yield f"results are kept for deleted checkpoints: {_some(deleted)}"
    blocks = list(plan.blocks())
    if lacking := [m for m in deleted if any(m.shard_key(*b) in survey.missing for b in blocks)]:
        yield f"rows that cannot be computed now are missing for: {_some(lacking)}"


def _some(models: list[Model]) -> str:
    more = f" and {len(models) - _NAMED} more" if len(models) > _NAMED else ""
    return ", ".join(model.source.name for model in models[:_NAMED]) + more


def _run_all(execute: executors.Executor, tasks: list[Task], progress: bool) -> dict[str, str]:
    faults, done = {}, 0
    total = sum(task.sentences for task in tasks)
    bar = tqdm(total=total, unit="sentence", disable=None if progress else True, leave=False)
    with bar, closing(execute(tasks, bar.update)) as ended:
        for task, fault in ended:
            done += task.sentences
            bar.update(done - bar.n)
            if fault:
                faults[task.model.source.name] = fault
    return faults
