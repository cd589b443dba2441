"""Trained models that several benchmarks share, and timing in CPU-seconds."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.commands import treeproj
from benchmarks.report import synchronised
from tests.shared_data import DATA


class Trained(NamedTuple):
    """The costs are those of the whole command."""

    folder: Path
    cpu_seconds: float
    gigabytes: float


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def model_folder(name: str) -> Path:
    return Path(os.environ.get("TREEPROJ_MODELS") or _scratch().name, name)


def trained(name: str, kind: Any, train: Callable[[Path], object]) -> Any:
    if not (model_folder(name) / "model.json").exists():
        train(model_folder(name))
    return kind.load(model_folder(name))


def trained_by_command(
    name: str, task: str, pattern: str, *options: object, **environment: str
) -> Trained:
    """``pattern`` finds the training and the dev set in the data folder."""
    folder = model_folder(name)
    if not (costs := folder / "costs.json").exists():
        train, dev = (next(DATA.glob(pattern.format(part))) for part in ("train", "dev"))
        done = treeproj(
            task, "train", train, "--dev", dev, "--out", folder, *options, **environment
        )
        costs.write_text(json.dumps([done.cpu_seconds, done.peak_bytes / 1e9]))
    return Trained(folder, *json.loads(costs.read_text()))


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def cpu_seconds(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The best of ``repeats`` runs, and the result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = synchronised(work)()
        times.append(time.process_time() - start)
    return min(times), result
