"""Kills, full disks, rival sweeps, and workers in other processes."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.sweep.inputs import write_config, write_model
from treeproj_fast import formats
from treeproj_fast.sweep import sweep

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture(autouse=True)
def children_find_the_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def assert_same(found, expected):
    """Another process may use other threads, which round differently."""
    assert found.failures == expected.failures
    for ours, theirs in (
        (found.sentences(), expected.sentences()),
        (found.summary, expected.summary),
    ):
        assert ours.to_pylist() == [pytest.approx(row, abs=1e-5) for row in theirs.to_pylist()]


def shards():
    return len(list(Path("out/sentences").glob("*.parquet")))


def wait_for(condition):
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def long_keys(keys):
    return keys | {"shard_size": 4}


def test_a_rerun_from_any_moment_gives_the_clean_table(keys, monkeypatch):
    """The folder is copied as a kill would leave it: before each rename, when drafts lie about."""
    keys["models"] = "runs/seed1/checkpoint-[15]*00"
    sweep(**keys | {"thresholds": [0, 2]})
    write_model(Path("runs/seed1/checkpoint-500"), 99)
    keys["models"] = ["runs/seed1/checkpoint-500", "runs/seed1/checkpoint-1000"]
    moments, replace = [], Path.replace

    def copying(self, target):
        moments.append(shutil.copytree("out", f"moment{len(moments)}"))
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        finished = sweep(**keys)
    assert_same(finished, sweep(**keys | {"out": "clean"}))
    assert len(moments) > 15
    for moment in moments:
        again = sweep(**keys | {"out": moment})
        assert again.sentences() == finished.sentences() and again.summary == finished.summary
        assert not list(Path(moment).rglob(formats.DRAFTS))


def test_a_disk_that_fills_at_any_write_stops_the_sweep_and_loses_nothing(keys, monkeypatch):
    keys["models"] = "runs/seed1/checkpoint-500"
    clean = sweep(**keys | {"out": "clean"})
    for room in range(10):
        writes = itertools.count()

        def flush(file, writes=writes, room=room):
            if next(writes) >= room:
                os.truncate(file, 10)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch, pytest.raises(OSError, match=f"space.*full{room}"):
            patch.setattr(formats, "_flush", flush)
            sweep(**keys | {"out": f"full{room}"})
        again = sweep(**keys | {"out": f"full{room}"})
        assert again.sentences() == clean.sentences() and again.summary == clean.summary


def test_a_rival_is_refused_and_signals_lose_nothing(long_keys):
    config = write_config(Path("sweep.toml"), long_keys)
    command = [sys.executable, "-m", "treeproj_fast", "sweep", config]
    default = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    for sent, status in (signal.SIGKILL, -9), (signal.SIGINT, 130):
        with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=default) as process:
            try:
                wait_for(lambda enough=shards() + 2: shards() >= enough or process.poll())  # noqa: B008
                process.send_signal(signal.SIGSTOP)
                with pytest.raises(ValueError, match="another sweep is running"):
                    sweep(config)
            finally:
                process.send_signal(sent)
                process.send_signal(signal.SIGCONT)
            assert b"Traceback" not in process.stderr.read()
        assert process.returncode == status
    result = sweep(config)
    assert result.reused >= 4 and result.computed
    assert_same(result, sweep(**long_keys | {"out": "clean"}))


def test_a_local_worker_s_death_costs_one_checkpoint(long_keys):
    def kill_both():
        wait_for(lambda: shards() >= 2)
        for child in multiprocessing.active_children():
            child.kill()

    killer = threading.Thread(target=kill_both)
    killer.start()
    result = sweep(**long_keys, workers=2)
    killer.join()
    assert 1 <= len(result.failures) <= 2 and "died" in result.failures["cause"][0].as_py()
    assert len(result.summary) == 2 * (6 - len(result.failures))
    assert not multiprocessing.active_children()
    assert_same(sweep(**long_keys), sweep(**long_keys | {"out": "clean"}))


def test_dask_with_a_worker_killed_midway(long_keys, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
    options += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path}"]
    with (
        distributed.LocalCluster(n_workers=0, protocol="tcp", **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *options]
        workers = [subprocess.Popen(command, cwd="runs") for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=900)
            running = pool.submit(sweep, scheduler=address, **long_keys)
            wait_for(lambda: shards() >= 3 or running.done())
            workers[0].kill()
            assert shards() < 30
            result = running.result()
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert_same(result, sweep(**long_keys | {"out": "clean"}))


def test_submitit_s_local_executor(keys):
    pytest.importorskip("submitit")
    Path("runs/seed1/checkpoint-500/checkpoint.json").write_text("{")
    result = sweep(**keys, on_slurm=True, slurm={"cluster": "local", "jobs": 2})
    assert len(list(Path("out/jobs").glob("*_result.pkl"))) == 2 and len(result.failures) == 1
    assert_same(result, sweep(**keys | {"out": "clean"}))
