"""Where tasks run: in this process, in one process a device, on Dask or through submitit.

Each executor yields every task, as it ends, with its checkpoint's fault or None.
"""

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress

from treeproj_fast.sweep.config import SweepConfig
from treeproj_fast.sweep.extras import needs_extra
from treeproj_fast.sweep.tasks import Task, shared_out

Ended = Generator[tuple[Task, str | None], None, None]
Executor = Callable[[list[Task], Callable[[int], object]], Ended]

_DIED = "its worker died, perhaps for lack of memory"


def _run(task: Task, device: str | None = None) -> str | None:
    from treeproj_fast.sweep.worker import run_task

    return run_task(task, device)


def on_this_machine(config: SweepConfig, workers: int | None) -> Executor:
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")

    def execute(tasks: list[Task], progress: Callable[[int], object]) -> Ended:
        import torch

        from treeproj_fast.sweep.worker import run_task

        devices = local_devices(config.device, workers)
        tasks = shared_out(tasks, len(devices))
        if len(devices) > 1 and len(tasks) > 1:
            threads = max(torch.get_num_threads() // len(devices), 1)
            yield from _in_processes(tasks, devices, threads)
        else:
            yield from ((task, run_task(task, devices[0], progress)) for task in tasks)

    return execute


def local_devices(device: str | None, workers: int | None) -> list[str]:
    """The device of each worker. By default there is one worker a GPU, or one on the CPU."""
    import torch

    from treeproj_fast import kernels

    chosen = kernels.resolve_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [devices[index % len(devices)] for index in range(workers or len(devices))]


class _Process:
    """A pool of one, so that a crash costs one task and no other."""

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        self.pool: ProcessPoolExecutor | None = None
        self.pid: int | None = None
        self.stopped = False

    def run(self, task: Task) -> str | None:
        try:
            if self.pool is None:
                self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self.pid = self.pool.submit(_start_process).result()
            if self.stopped:
                return None
            return self.pool.submit(_run_in_process, task, self.device, self.threads).result()
        except BrokenProcessPool:
            self.pool = self.pid = None
            return _DIED

    def kill(self) -> None:
        self.stopped = True
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


def _start_process() -> int:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=end_with_parent, daemon=True).start()
    return os.getpid()


def _run_in_process(task: Task, device: str, threads: int) -> str | None:
    import torch

    torch.set_num_threads(threads)
    if device != "cpu":
        torch.cuda.set_device(device)
    return _run(task, device)


def _in_processes(tasks: list[Task], devices: list[str], threads: int) -> Ended:
    processes = [_Process(device, threads) for device in devices]
    idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
    for process in processes:
        idle.put(process)

    def run(task: Task) -> tuple[Task, str | None]:
        process = idle.get()
        try:
            return task, process.run(task)
        finally:
            idle.put(process)

    waiters = ThreadPoolExecutor(len(processes))
    try:
        for future in as_completed([waiters.submit(run, task) for task in tasks]):
            yield future.result()
    finally:
        waiters.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
        waiters.shutdown()
        for process in processes:
            if process.pool:
                process.pool.shutdown()


def on_dask(address: str) -> Executor:
    with needs_extra("dask"):
        import distributed

    def execute(tasks: list[Task], progress: Callable[[int], object]) -> Ended:
        # Closing the client cancels whatever has not started.
        with distributed.Client(address, set_as_default=False) as client:
            tasks = shared_out(tasks, len(client.nthreads()))
            futures = dict(zip(client.map(_run, tasks, pure=False), tasks))
            for future in distributed.as_completed(futures, loop=client.loop):
                try:
                    yield futures[future], future.result()
                except distributed.KilledWorker:
                    yield futures[future], _DIED
                except distributed.CancelledError as error:
                    raise OSError(f"the scheduler at {address} dropped the sweep") from error

    return execute


def on_slurm(config: SweepConfig) -> Executor:
    with needs_extra("slurm"):
        from treeproj_fast.sweep.slurm import Cluster

    return Cluster(config).execute
