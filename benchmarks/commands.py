"""Whole commands, start-up included, beside the same work done in a running Python."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import Report, duration, seconds

START_UP = 0.3
"""The seconds that a command may take on one sentence, beyond its unavoidable imports."""


class Run(NamedTuple):
    printed: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run(*command: object, **environment: str) -> Run:
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        start, options = time.perf_counter(), {"env": os.environ | environment, "stderr": log}
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as child:
            printed = child.stdout.read().decode() if child.stdout else ""
            _, status, used = os.wait4(child.pid, 0)
        log.seek(0)
        assert status == 0, log.read()[-2000:]
    spent = time.perf_counter() - start
    return Run(printed, spent, used.ru_utime + used.ru_stime, 1024 * used.ru_maxrss)


def treeproj(*arguments: object, **environment: str) -> Run:
    return run(sys.executable, "-m", "treeproj_fast", *arguments, **environment)


def text_file(folder: Path, sentences: Sequence[Sequence[str]]) -> Path:
    file = folder / f"{len(sentences)}.txt"
    file.write_text("".join(" ".join(words) + "\n" for words in sentences), "utf-8")
    return file


def time_start_up(report: Report, folder: Path, command: Sequence[object], imports: str) -> None:
    """``command`` ends with the model. The best of three, taken in turn."""
    file = text_file(folder, [["the", "old", "man", "sold", "the", "boat"]])
    treeproj(*command, file)  # fetches the model; after that the hub is not asked, or timed
    times = [
        (
            treeproj(*command, file, HF_HUB_OFFLINE="1").seconds,
            run(sys.executable, "-c", imports).seconds,
        )
        for _ in range(3)
    ]
    ours, theirs = map(min, zip(*times))
    work, met = f"`treeproj {_name(command)}`, one sentence", ours < theirs + START_UP
    report.costs[work] = ours
    report.figure(
        work, duration(ours), f"within {START_UP} s", met, f"`{imports}`", duration(theirs)
    )


def time_command(
    timed: Callable[..., tuple[float, Any]],
    report: Report,
    folder: Path,
    command: Sequence[object],
    corpus: str,
    sentences: Sequence[Sequence[str]],
    in_python: Callable[[Any], object],
    ending: str = "\n",
) -> None:
    """``command`` ends with the model, is given a file, and prints ``ending`` once a sentence."""
    file = text_file(folder, sentences)
    ours, done = timed(lambda: treeproj(*command, file))
    assert done.printed.count(ending) == len(sentences)
    work = f"`treeproj {_name(command)}`, {len(sentences):,} {corpus} sentences"
    report.speed(work, ours, "a running Python", seconds(lambda: in_python(sentences)))


def _name(command: Sequence[object]) -> str:
    return " ".join(map(str, command[:-1]))
