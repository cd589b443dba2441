"""The one training loop: Adam or EM, the best epoch by a dev score, and resuming after a kill."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Protocol

import safetensors
import torch
from torch import Tensor, nn
from tqdm import tqdm

from treeproj_fast.formats import DRAFTS, atomic_file
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.settings import Settings

CHECKPOINT = "checkpoint.safetensors"
EM_STEPS_AN_EPOCH = 10
_EM_BATCH = 2048
_WARM_UP = 30
# Where the gold analysis has no rival, loss and gradient are rounding error. Adam would scale that
# up to whole steps, all in one direction, until the weights overflow.
_ROUNDING = 1e-4

Report = Callable[[str], object]


class Epoch(NamedTuple):
    loss: float  # a sentence and member
    dev_score: float | None
    seconds: float  # of CPU time, without the dev score


class Task(Protocol):
    """A training set, prepared for a model."""

    score_name: str

    def __len__(self) -> int: ...

    def losses(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """Each member's summed loss on these sentences."""

    def dev_score(self) -> float | None:
        """Higher is better. None without a dev set."""


class Run:
    """A folder in which a model is being trained. With no folder, nothing is written."""

    def __init__(
        self,
        folder: storage.Folder | None,
        settings: Settings,
        data: Iterable[object],
        overwrite: bool,
    ) -> None:
        digest = hashlib.sha256(json.dumps(asdict(settings)).encode())
        for item in data:
            digest.update(ascii(item).encode())
        self.fingerprint = digest.hexdigest()
        self.path = None if folder is None else Path(folder, CHECKPOINT)
        self.saved: tuple[dict[str, Tensor], list[Epoch]] | None = None
        if self.path is None:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            self.saved = self._read(self.path)
            if not self.saved and not overwrite:
                raise ValueError(
                    f"{folder} holds an unfinished run on other data or settings; "
                    "repeat that run's command to resume it, or pass --overwrite"
                )
        elif self.path.with_name(storage.DESCRIPTION).exists() and not overwrite:
            raise ValueError(f"{folder} already holds a model; pass --overwrite to replace it")

    def _read(self, path: Path) -> tuple[dict[str, Tensor], list[Epoch]] | None:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("fingerprint") != self.fingerprint:
                    return None
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError:
            return None
        return tensors, [Epoch(*epoch) for epoch in json.loads(metadata["history"])]

    def write(self, tensors: dict[str, Tensor], history: list[Epoch]) -> None:
        if self.path:
            metadata = {
                "version": str(storage.VERSION),
                "fingerprint": self.fingerprint,
                "history": json.dumps(history),
            }
            with atomic_file(self.path) as draft:
                draft.write_bytes(storage.pack(tensors, metadata))

    def finish(self, save: Callable[[Path], None]) -> None:
        if self.path:
            save(self.path.parent)
            for file in (self.path, *self.path.parent.glob(DRAFTS.replace("*", "*.safetensors.*"))):
                file.unlink(missing_ok=True)


def batch_size(sentences: int) -> int:
    """About 200 updates an epoch, within what is efficient."""
    return min(32, max(4, round(sentences / 200)))


def fit(
    members: nn.Module,
    task: Task,
    settings: Settings,
    rates: dict[str, tuple[float, float]],
    run: Run,
    report: Report | None,
) -> list[Epoch]:
    """Train, and leave ``members`` at the best epoch. ``rates`` gives the learning rate and the
    decay an epoch for parameters whose names contain a key; the first match counts."""
    assert settings.epochs and settings.batch
    learner = (
        _Em(members, task, settings)
        if settings.is_generative
        else _Adam(members, task, settings, rates)
    )
    history: list[Epoch] = []
    best: dict[str, Tensor] = {}
    if run.saved:
        tensors, history = run.saved
        members.load_state_dict(_part(tensors, "now."))
        learner.restore(_part(tensors, "learner."))
        best = _part(tensors, "best.")
        if report:
            report(f"resuming after epoch {len(history)}")
    for epoch in range(len(history), settings.epochs):
        started = time.process_time()
        name = f"epoch {epoch + 1}/{settings.epochs}"
        total = len(task) * (EM_STEPS_AN_EPOCH if settings.is_generative else 1)
        bar = tqdm(
            desc=name, total=total, unit="sentence", leave=False, disable=None if report else True
        )
        with seeded(settings.seed * 1_000_003 + epoch + 1), bar, torch.enable_grad():
            members.train()
            loss = learner.run_epoch(epoch, bar.update)
        seconds = time.process_time() - started
        members.eval()
        score = task.dev_score()
        now = members.state_dict()
        if score is None or all(score >= (earlier.dev_score or 0.0) for earlier in history):
            best = {key: value.clone() for key, value in now.items()}
        history.append(Epoch(loss, score, seconds))
        parts = {"now.": now, "best.": best, "learner.": learner.state()}
        run.write({a + b: value for a, part in parts.items() for b, value in part.items()}, history)
        if report:
            dev = "" if score is None else f", dev {task.score_name} {score:.2f}"
            report(f"{name}: loss {loss:.3f}{dev}, {seconds:.1f} CPU-seconds")
    if report and learner.skipped:
        report(f"skipped {learner.skipped} updates whose gradient was not finite")
    members.load_state_dict(best)
    members.eval()
    return history


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it torch's generators start from ``seed``; the caller's are put back afterwards."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


class _Adam:
    """AdamW with a warm-up and a linear fall to zero, which averages out the last updates."""

    def __init__(
        self,
        members: nn.Module,
        task: Task,
        settings: Settings,
        rates: dict[str, tuple[float, float]],
    ) -> None:
        assert settings.epochs and settings.batch
        self.members, self.task, self.batch = members, task, settings.batch
        self.skipped = 0
        self.epoch_steps = math.ceil(len(task) / self.batch)
        self.steps = settings.epochs * self.epoch_steps
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in members.named_parameters():
            groups.setdefault(next(key for key in rates if key in name), []).append(parameter)
        # The decay stands for a prior, so more data must not mean more of it.
        decay = settings.decay / max(self.epoch_steps, 200)
        self.optimiser = torch.optim.AdamW(
            [
                {
                    "params": parameters,
                    "peak": rates[key][0] * settings.rate,
                    "weight_decay": rates[key][1] / rates[key][0] * decay,
                }
                for key, parameters in groups.items()
            ],
            betas=(0.9, 0.99),
            eps=_ROUNDING,
            fused=True,
        )

    def run_epoch(self, epoch: int, advance: Callable[[int], object]) -> float:
        total, count = 0.0, 0
        batches = torch.randperm(len(self.task)).split(self.batch)
        for step, indices in enumerate(batches, epoch * self.epoch_steps):
            pace = min((step + 1) / min(_WARM_UP, self.steps / 4), 1, 1.5 * (1 - step / self.steps))
            for group in self.optimiser.param_groups:
                group["lr"] = group["peak"] * pace
            for member, loss in zip(self.members.children(), self.task.losses(indices.tolist())):
                if not loss.abs() < _ROUNDING:
                    loss.backward()
                sums = [p.grad.sum() for p in member.parameters() if p.grad is not None]
                if torch.stack([loss.detach(), *sums]).sum().isfinite():
                    total, count = total + float(loss.detach()), count + len(indices)
                else:  # a tree's weight left float32's range; weight decay will bring it back
                    member.zero_grad()
                    self.skipped += 1
            self.optimiser.step()
            self.optimiser.zero_grad()
            advance(len(indices))
        if 2 * count < len(self.task) * len(list(self.members.children())):
            raise ValueError("training diverged; try a lower rate or more decay")
        return total / count

    def state(self) -> dict[str, Tensor]:
        states = self.optimiser.state_dict()["state"]
        return {
            f"{at}.{key}": value for at, state in states.items() for key, value in state.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = {}
        for name, value in tensors.items():
            at, key = name.split(".")
            states.setdefault(int(at), {})[key] = value
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": states})


class _Em:
    """The gradient of a log likelihood by log weights is the E-step's expected counts."""

    def __init__(self, members: nn.Module, task: Task, settings: Settings) -> None:
        self.members, self.task = members, task
        self.skipped = 0
        self.smoothing = settings.decay
        self.steps = EM_STEPS_AN_EPOCH if settings.subtypes > 1 else 1

    def run_epoch(self, epoch: int, advance: Callable[[int], object]) -> float:
        for _ in range(self.steps):
            total, count = 0.0, 0
            for indices in torch.arange(len(self.task)).split(_EM_BATCH):
                for loss in self.task.losses(indices.tolist()):
                    (-loss).backward()
                    total, count = total + float(loss.detach()), count + len(indices)
                advance(len(indices))
            for module in self.members.modules():
                if maximise := getattr(module, "maximise", None):
                    maximise(self.smoothing)
            self.members.zero_grad()
        return total / count

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """The parameters are all the state there is."""
