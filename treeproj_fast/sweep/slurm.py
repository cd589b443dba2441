"""Tasks as a Slurm job array, through submitit."""

import sys
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError
from submitit.slurm.slurm import SlurmInfoWatcher

from treeproj_fast.sweep.config import SweepConfig
from treeproj_fast.sweep.tasks import Task, shared_out

_DEFAULTS = {"name": "treeproj", "timeout_min": 240, "jobs": 64, "cluster": "slurm"}
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "REVOKED", "TIMEOUT"),
)
_STALLS = 3


class _Watcher(SlurmInfoWatcher):
    """submitit's own takes any state that it does not know, such as SUSPENDED, for the end."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).upper().startswith(_ENDED)


class _Stalled(BaseException):
    """Raised by a signal handler, anywhere in a task: it must not pass for a checkpoint's fault."""


@dataclass
class _Job:
    """A job that Slurm pre-empts or times out is queued again for as long as it gets further."""

    tasks: list[Task]
    faults: list[str | None] = field(default_factory=list)
    """Of the tasks that have ended."""
    left: int = 0
    stalls: int = 0

    def __call__(self) -> list[str | None] | OSError:
        try:
            self.left = self._shards_left()
            from treeproj_fast.sweep.worker import run_task

            for task in self.tasks[len(self.faults) :]:
                self.faults.append(run_task(task))
        except OSError as error:
            return error
        except _Stalled:
            cause = (
                f"Slurm stopped its job {_STALLS} times in a row before a shard was written; "
                "raise timeout_min or lower shard_size"
            )
            self.faults += [cause] * (len(self.tasks) - len(self.faults))
        return self.faults

    def checkpoint(self) -> object:
        self.stalls = 0 if self._shards_left() < self.left else self.stalls + 1
        if self.stalls == _STALLS:
            raise _Stalled
        return submitit.helpers.DelayedSubmission(self)

    def _shards_left(self) -> int:
        return sum(len(task.unwritten()) for task in self.tasks[len(self.faults) :])


class Cluster:
    def __init__(self, config: SweepConfig) -> None:
        parameters = _DEFAULTS | dict(config.slurm)
        most, name = parameters.pop("jobs"), str(parameters.pop("cluster"))
        if not isinstance(most, int) or most < 1:
            raise ValueError(f"slurm: jobs must be a positive whole number, not {most!r}")
        self._most = most
        endless = {"slurm_max_num_timeout": sys.maxsize, "local_max_num_timeout": sys.maxsize}
        try:
            self._executor = submitit.AutoExecutor(config.folder / "jobs", name, **endless)
            self._executor.update_parameters(**parameters)
        except (AssertionError, NameError, RuntimeError, ValueError) as error:
            raise ValueError(f"slurm: {' '.join(str(error).split())}") from None

    def execute(
        self, tasks: list[Task], progress: Callable[[int], object]
    ) -> Generator[tuple[Task, str | None]]:
        tasks = shared_out(tasks, self._most)
        batches = [tasks[first :: self._most] for first in range(min(self._most, len(tasks)))]
        try:
            running = list(zip(self._executor.submit_array(list(map(_Job, batches))), batches))
        except FailedJobError as error:
            raise ValueError(f"slurm: the jobs were refused: {error}") from None
        watcher = _Watcher()
        for job, _ in running:
            if isinstance(job, submitit.SlurmJob):
                job.watcher = watcher
                watcher.register_job(job.job_id)
        try:
            while running:
                time.sleep(0.5)
                for job, batch in [pair for pair in running if pair[0].done()]:
                    running.remove((job, batch))
                    try:
                        faults = job.result()
                    except UncompletedJobError as error:
                        how = (
                            "failed"
                            if isinstance(error, FailedJobError)
                            else f"ended as {job.state}"
                        )
                        faults = [f"its job {how}; see {job.paths.stderr}"] * len(batch)
                    if isinstance(faults, OSError):
                        raise faults
                    yield from zip(batch, faults)
        finally:
            for job, _ in running:
                job.cancel(check=False)
