"""Training the paper's transformer, with checkpoints that a projector or a sweep opens."""

import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.formats import DamagedError, locked
from treeproj_fast.models import checkpoints
from treeproj_fast.models.checkpoints import WordTokenizer
from treeproj_fast.models.paper import PaperEncoder
from treeproj_fast.resuming import optimiser_state, restore_optimiser, seed_from, seeded
from treeproj_fast.studies.decoder import PaperDecoder
from treeproj_fast.studies.optimising import Optimiser, training_batches
from treeproj_fast.studies.presets import Recipe
from treeproj_fast.studies.rows import Row, sample
from treeproj_fast.studies.steps import ReplayedSteps, Steps
from treeproj_fast.studies.tasks import MAX_TARGET, Example, Task
from treeproj_fast.studies.transformer import (
    Learner,
    MaskedModel,
    Pair,
    Seq2Seq,
    evaluation_batches,
)

ACCURACIES = ("in_domain", "generalisation")
_POSITIONS = MAX_TARGET + 24
_Snapshot = tuple[list[Row], dict[str, Tensor], dict[str, Tensor]]
"""The history, the weights and the optimiser's state."""


def tokenizers(task: Task) -> tuple[WordTokenizer, WordTokenizer]:
    """Of sources and of targets, over all splits, as the authors build them."""
    sources, targets = zip(*task.examples)
    sides = [*sources, *(tree.words for tree in task.trees)], targets
    source, target = (WordTokenizer.from_sentences(map(" ".join, side), False) for side in sides)
    return source, target


def encode(examples: Sequence[Example], source: WordTokenizer, target: WordTokenizer) -> list[Pair]:
    return [(source(" ".join(e.source)), target(" ".join(e.target))[1:]) for e in examples]


def run_checkpoints(run: str | Path) -> list[Path]:
    """A run's checkpoint folders, by step."""
    found = [path for path in Path(run).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(filter(checkpoints.is_checkpoint, found), key=lambda path: int(path.name[5:]))


def history(run: str | Path) -> list[Row]:
    """``step``, ``loss``, ``in_domain``, ``generalisation`` and ``cpu_seconds`` by checkpoint."""
    return _latest(run, run_checkpoints(run)).extra["history"]


def _latest(run: str | Path, found: list[Path]) -> checkpoints.Checkpoint:
    if not found or "history" not in (last := checkpoints.load_checkpoint(found[-1])).extra:
        raise ValueError(f"{run} is not a folder that `treeproj study train` wrote")
    return last


def train(
    task: Task,
    recipe: Recipe,
    out: str | Path,
    *,
    device: str | torch.device | None = None,
    report: Callable[[Row], None] | None = None,
) -> list[Row]:
    """Train into ``out``, from its last checkpoint if it has one, and return the history.

    ``report`` is given each new checkpoint's record. The untrained model is step 0.
    """
    trainer = _Trainer(task, recipe, Path(out), kernels.resolve_device(device))
    with locked(Path(out, ".lock"), f"another process is training in {out}"), torch.enable_grad():
        return trainer.run(report or (lambda record: None))


class _Trainer:
    def __init__(self, task: Task, recipe: Recipe, out: Path, device: torch.device) -> None:
        self.recipe, self.out, self.device = recipe, out, device
        self.source, self.target = tokenizers(task)
        self.pairs = encode(task.train, self.source, self.target)
        held_out = {
            name: encode(sample(split, recipe.evaluated), self.source, self.target)
            for name, split in zip(ACCURACIES, (task.val, task.gen))
        }
        data = repr((self.source.vocabulary, self.target.vocabulary, self.pairs, held_out))
        self.held_out = {name: evaluation_batches(held_out[name], device) for name in held_out}
        self.settings = dataclasses.asdict(recipe) | {
            "task": task.name,
            "data": hashlib.sha256(data.encode()).hexdigest()[:16],
        }
        with seeded(seed_from(recipe.seed, "weights"), torch.device("cpu")):
            self.model = self._build().to(device)
        self.optimiser = Optimiser(self.model, recipe)
        self.history: list[Row] = []
        self.clock = time.process_time()

    def _build(self) -> Learner:
        recipe = self.recipe
        shape = recipe.width, recipe.heads, recipe.hidden
        options: dict[str, Any] = {"positions": _POSITIONS, "dropout": recipe.dropout}
        options["input_dropout"] = recipe.dropout * recipe.drop_inputs
        encoder = PaperEncoder(len(self.source.vocabulary), recipe.depth, *shape, **options)
        if recipe.objective == "masked":
            return MaskedModel(encoder)
        words = len(self.target.vocabulary)
        return Seq2Seq(encoder, PaperDecoder(words, recipe.decoder_depth, *shape, **options))

    def run(self, report: Callable[[Row], None]) -> list[Row]:
        recipe, on_gpu = self.recipe, self.device.type == "cuda"
        if folders := run_checkpoints(self.out):
            self._resume(folders)
        else:
            report(self._save(*self._snapshot(0, None)))
        done = self.history[-1]["step"]
        reads_targets = recipe.objective == "seq2seq"
        lengths = [len(source) + reads_targets * len(target) for source, target in self.pairs]
        endless = training_batches(lengths, recipe.batch, recipe.seed, recipe.pooled)
        batches = itertools.islice(endless, done, recipe.steps)
        # The spans of a tree loss differ from step to step, so no graph can hold them.
        kind = ReplayedSteps if on_gpu and not recipe.tree_loss else Steps
        steps = kind(self.model, self.optimiser, recipe, self.pairs)
        saving: Future[Row] | None = None
        with ThreadPoolExecutor(1) as writer:
            for stretch in itertools.batched(batches, recipe.every):
                loss = steps.run(stretch, done + 1)
                if saving:
                    report(saving.result())
                done += len(stretch)
                if not loss.isfinite():
                    raise ValueError(f"training diverged before step {done}; lower the rate")
                snapshot = self._snapshot(done, loss.item())
                if on_gpu and done < recipe.steps:  # the GPU trains on while the disk is written
                    saving = writer.submit(self._save, *snapshot)
                else:
                    report(self._save(*snapshot))
        return self.history

    def _resume(self, folders: list[Path]) -> None:
        try:
            self._restore(folders)
        except DamagedError as error:
            before = folders[-2:-1]
            if not any(f.name == "step-0" or (f / checkpoints.TRAINER).exists() for f in before):
                raise
            self._restore(before)
            logging.getLogger(__name__).warning("%s; training again from %s", error, before[0])

    def _restore(self, folders: list[Path]) -> None:
        last, folder = _latest(self.out, folders), folders[-1]
        stored = dataclasses.asdict(Recipe()) | last.extra["settings"]  # version 1 has fewer
        for name, value in self.settings.items():
            if (earlier := stored.get(name)) != value:
                raise ValueError(
                    f"{self.out} holds a run with {name} {earlier}, not {value}; "
                    "choose another folder"
                )
        self.history = last.extra["history"]
        moments = checkpoints.load_trainer_tensors(folder)
        if not moments and 0 < self.history[-1]["step"] < self.recipe.steps:
            raise ValueError(f"{folder} has no optimiser state, so the run cannot go on from it")
        self.model.load_paper_state(last.state)
        restore_optimiser(self.optimiser.adam, moments)
        self.clock -= self.history[-1]["cpu_seconds"]

    def _snapshot(self, step: int, loss: float | None) -> _Snapshot:
        record: Row = {"step": step, "loss": loss}
        record |= {name: self.model.accuracy(split) for name, split in self.held_out.items()}
        record["cpu_seconds"] = round(time.process_time() - self.clock, 1)
        self.history = [*self.history, record]
        moments = optimiser_state(self.optimiser.adam) if step < self.recipe.steps else {}
        weights, moments = (
            {name: tensor.cpu() for name, tensor in tensors.items()}
            for tensors in (self.model.paper_state(), moments)
        )
        return self.history, weights, moments

    def _save(
        self, history: list[Row], weights: dict[str, Tensor], moments: dict[str, Tensor]
    ) -> Row:
        step = history[-1]["step"]
        checkpoints.save_checkpoint(
            self.out / f"step-{step}",
            weights,
            self.source,
            heads=self.recipe.heads,
            extra={
                "settings": self.settings,
                "target_vocabulary": self.target.vocabulary,
                "history": history,
            },
            trainer_tensors=moments,
        )
        # The moments are twice the weights. The last two are kept, in case one is damaged.
        for folder in run_checkpoints(self.out)[: -2 if step < self.recipe.steps else None]:
            (folder / checkpoints.TRAINER).unlink(missing_ok=True)
        return history[-1]
