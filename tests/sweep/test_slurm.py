"""submitit's Slurm path, with scripts in place of Slurm's commands and jobs run in this process."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from treeproj_fast.sweep import sources, sweep, worker

submission = pytest.importorskip("submitit.core.submission")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

COMMANDS = {
    "srun": "",
    "sbatch": "echo Submitted batch job 7",
    "sacct": 'echo "JobID|State|NodeList"; echo "7|$(cat state)|node"',
    "scontrol": "echo $* >> calls",
    "scancel": "echo cancel $* >> calls",
}


@pytest.fixture
def on_slurm(keys, monkeypatch):
    """Runs the sweep as one job, which passes through ``states`` and runs in each RUNNING."""
    import submitit

    from treeproj_fast.sweep import slurm

    Path("bin").mkdir()
    for name, text in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    Path("calls").touch()
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    for name, value in {"EXECUTOR": "slurm", "FOLDER": ""}.items():
        monkeypatch.setenv(f"SUBMITIT_{name}", value)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    monkeypatch.setattr(slurm._Watcher, "update_if_long_enough", update_at_once)

    def run(states):
        def next_state(seconds):
            Path("state").write_text(state := states.pop(0))
            if state == "RUNNING":
                with suppress(SystemExit):
                    submission.process_job(Path("out/jobs").absolute())

        monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=next_state))
        # With a limit of a minute, submitit takes every signal for a timeout.
        options = {"models": "runs/seed1/*", "slurm": {"jobs": 1, "timeout_min": 1}}
        return sweep(**keys | options, on_slurm=True)

    handlers = {s: signal.getsignal(s) for s in (signal.SIGUSR2, signal.SIGTERM, signal.SIGCONT)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def update_at_once(watcher, mode):
    if mode != "cache":
        watcher.update()


def test_a_job_is_requeued_for_as_long_as_it_gets_further(on_slurm, monkeypatch):
    loads, load, write = [], sources.Source.load, worker.write_table

    def write_and_time_out(path, table, **notes):
        write(path, table, **notes)
        if notes:
            signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setattr(worker, "write_table", write_and_time_out)
    monkeypatch.setattr(sources.Source, "load", lambda *given: loads.append(1) or load(*given))
    result = on_slurm(["RUNNING"] * 7)
    assert result.computed == 6 and not len(result.failures) and len(loads) == 6
    assert Path("calls").read_text() == "requeue 7\n" * 6


def test_a_job_that_gets_nowhere_blames_the_time_limit(on_slurm, monkeypatch):
    monkeypatch.setattr(sources.Source, "load", lambda *_: signal.raise_signal(signal.SIGUSR2))
    causes = on_slurm(["RUNNING"] * 3).failures["cause"].to_pylist()
    assert len(causes) == 3 and all("raise timeout_min" in cause for cause in causes)


def test_only_a_state_that_is_final_ends_the_wait(on_slurm):
    waiting = ["PENDING", "CONFIGURING", "SUSPENDED", "REQUEUE_HOLD", "RESIZING", "STOPPED"]
    causes = on_slurm([*waiting, "OUT_OF_MEMORY"]).failures["cause"].to_pylist()
    assert len(causes) == 3 and all("ended as OUT_OF_MEMORY" in cause for cause in causes)
    assert on_slurm([*waiting, "RUNNING"]).computed == 6
