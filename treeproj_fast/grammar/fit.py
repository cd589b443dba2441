"""The one training loop: Adam or EM, the best epoch by a dev score, and resuming after a kill."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from treeproj_fast import kernels
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.product import Product
from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.weights.member import Rates
from treeproj_fast.grammar.words import context
from treeproj_fast.resuming import optimiser_state, repeatable, restore_optimiser, seeded

EM_STEPS_AN_EPOCH = 10
_EM_BATCH = 2048
_WARM_UP = 30
# In fine-tuning each word leaves a megabyte of holes in the heap, and half as much on the way back.
_WORDS_UNTRIMMED = 1000
_POOLED_BATCHES = 8  # sorted by length together, for a network that pads them
# Where the gold analysis has no rival, loss and gradient are rounding error. Adam would scale that
# up to whole steps, all in one direction, until the weights overflow.
_ROUNDING = 1e-4
_LEXICON_RATES = {"embeddings": (0.02, 0.2), "lexicon": (0.002, 0.02)}
_OTHER_RATES = {"": (0.002, 0.02)}

type Report = Callable[[str], object]


class Lesson(NamedTuple):
    """Modules that learn from the same batches, and each one's summed loss on some sentences."""

    modules: Sequence[nn.Module]
    losses: Callable[[Sequence[int]], Iterator[Tensor]]
    rates: Rates
    pads: bool  # so its batches are of like lengths


class TrainingSet(ABC):
    """Sentences, prepared for a model."""

    score_name: str
    lengths: list[int]

    def side_lessons(self) -> dict[str, Lesson]:
        """For the parts of the model that learn apart from its members."""
        return {}

    def before_epoch(self, epoch: int) -> None:  # noqa: B027
        """Where a model may change its shape. A resumed run must come to the same."""

    def finish(self) -> None:  # noqa: B027
        """Called once, with the model at its best epoch."""

    @abstractmethod
    def losses(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """Each member's summed loss on these sentences; with an encoder, the whole model's."""

    @abstractmethod
    def dev_score(self) -> float | None:
        """Higher is better. None without a dev set."""


def fit(
    stages: Sequence[tuple[Product, TrainingSet]],
    data: Iterable[object],
    out: storage.Folder | None,
    overwrite: bool,
    report: Report | None,
) -> None:
    """Train each model in turn, and save the last in ``out``, where it is also checkpointed.

    The others are parts of it that are quick to train again. ``data`` tells this run from others.
    """
    model = stages[-1][0]
    folder = storage.reserved(Path(out)) if out is not None else nullcontext()
    with folder, repeatable(model.device):
        checkpoint = None if out is None else storage.Checkpoint(Path(out), model.settings, data)
        resumed, model.history = checkpoint.read(overwrite) if checkpoint else ({}, [])
        for part in stages[:-1]:
            _run_epochs(*part, {}, None, report)
        model.use_precision(model.settings.precision)
        _run_epochs(*stages[-1], resumed, checkpoint, report)
        stages[-1][1].finish()
        model.use_precision("fp32")
        if checkpoint:
            storage.write(checkpoint.path.parent, *model.stored())
            checkpoint.remove()


def _run_epochs(
    model: Product,
    sentences: TrainingSet,
    resumed: dict[str, Tensor],
    checkpoint: storage.Checkpoint | None,
    report: Report | None,
) -> None:
    """Go on from ``model.history``, and leave the members at the best epoch."""
    members, settings, history = _parts(model), model.settings, model.history
    assert settings.epochs
    learners = _learners(model, sentences)
    optimisers = {name: own.optimiser for name, own in learners.items() if own.optimiser}
    best: dict[str, Tensor] = {}
    if resumed and checkpoint:
        best = _part(checkpoint.mapped(), "best.")
        members.load_state_dict(members.state_dict() | _part(resumed, "now."))
        for name, optimiser in optimisers.items():
            restore_optimiser(optimiser, _part(resumed, name))
        resumed.clear()  # an encoder's weights are large
        if report:
            report(f"resuming after epoch {len(history)}")
    for epoch in range(len(history), settings.epochs):
        started = time.process_time()
        name = f"epoch {epoch + 1}/{settings.epochs}"
        total = len(sentences.lengths) * sum(own.passes for own in learners.values())
        bar = tqdm(
            desc=name, total=total, unit="sentence", leave=False, disable=None if report else True
        )
        with seeded(settings.seed * 1_000_003 + epoch + 1), bar, torch.enable_grad():
            sentences.before_epoch(epoch)
            members.train()
            loss, *_ = [own.run_epoch(epoch, bar.update) for own in learners.values()]
        seconds = time.process_time() - started
        members.eval()
        fixed = {name for name, weight in members.named_parameters() if not weight.requires_grad}
        now = {key: value for key, value in members.state_dict().items() if key not in fixed}
        score = sentences.dev_score()
        if score is None or all(score >= (earlier["dev_score"] or 0.0) for earlier in history):
            best.clear()
            best = {key: value.clone() for key, value in now.items()}
        history.append({"loss": loss, "dev_score": score, "seconds": seconds})
        if checkpoint:
            states = {key: optimiser_state(own) for key, own in optimisers.items()}
            checkpoint.write(_joined({"now.": now, "best.": best, **states}), history)
            best = _part(checkpoint.mapped(), "best.")
        if report:
            dev = "" if score is None else f", dev {sentences.score_name} {score:.2f}"
            report(f"{name}: loss {loss:.3f}{dev}, {seconds:.1f} CPU-seconds")
    if report and (skipped := sum(own.skipped for own in learners.values())):
        report(f"skipped {skipped} updates whose gradient was not finite")
    members.load_state_dict(members.state_dict() | best)


def _learners(model: Product, sentences: TrainingSet) -> "dict[str, _Adam | _Em]":
    """By the prefix of their state in a checkpoint, the members' first."""
    settings, lengths = model.settings, sentences.lengths
    rates = {**context.RATES, **_LEXICON_RATES, **model.members[0].rates, **_OTHER_RATES}
    modules: Sequence[nn.Module] = [model] if model.context else model.members
    lesson = Lesson(modules, sentences.losses, rates, pads=model.context is not None)
    main = _Em(model, sentences) if settings.kind.generative else _Adam(lesson, lengths, settings)
    others = sentences.side_lessons().items()
    return {"learner.": main, **{f"{name}.": _Adam(own, lengths, settings) for name, own in others}}


def _parts(model: Product) -> nn.Module:
    return nn.ModuleList([*model.members, *filter(None, [model.context, model.span_model])])


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def _joined(parts: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    return {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}


class _Adam:
    """AdamW with a warm-up and a linear fall to zero, which averages out the last updates."""

    def __init__(self, lesson: Lesson, lengths: list[int], settings: Settings) -> None:
        self.lesson, self.lengths, rates = lesson, lengths, lesson.rates
        assert settings.epochs and settings.batch
        self.batch, self.passes, self.skipped = settings.batch, 1, 0
        self._trims, self._untrimmed = bool(settings.encoder) and not settings.freeze, 0
        self.epoch_steps = math.ceil(len(lengths) / self.batch)
        self.steps = settings.epochs * self.epoch_steps
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in nn.ModuleList(lesson.modules).named_parameters():
            if parameter.requires_grad:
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
        for step, indices in enumerate(self._batches(), epoch * self.epoch_steps):
            self._make_room(words := sum(self.lengths[at] for at in indices.tolist()))
            pace = min((step + 1) / min(_WARM_UP, self.steps / 4), 1, 1.5 * (1 - step / self.steps))
            for group in self.optimiser.param_groups:
                group["lr"] = group["peak"] * pace
            for member, loss in zip(self.lesson.modules, self.lesson.losses(indices.tolist())):
                self._make_room(words // 2)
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
        self._make_room(_WORDS_UNTRIMMED)  # for the dev set and the checkpoint
        if 2 * count < len(self.lengths) * len(self.lesson.modules):
            raise ValueError("training diverged; try a lower rate or more decay")
        return total / count

    def _make_room(self, words: int) -> None:
        self._untrimmed += words
        if self._trims and self._untrimmed > _WORDS_UNTRIMMED:
            kernels.trim_heap()
            self._untrimmed = words

    def _batches(self) -> Sequence[Tensor]:
        lengths = torch.tensor(self.lengths)
        order = torch.randperm(len(lengths))
        if not self.lesson.pads:
            return order.split(self.batch)
        pools = order.split(_POOLED_BATCHES * self.batch)
        batches = torch.cat([pool[lengths[pool].argsort()] for pool in pools]).split(self.batch)
        return [batches[at] for at in torch.randperm(len(batches))]


class _Em:
    """The gradient of a log likelihood by log weights is the E-step's expected counts. Each module
    with parameters has the M-step, as ``maximise(smoothing)``."""

    optimiser, skipped = None, 0

    def __init__(self, model: Product, sentences: TrainingSet) -> None:
        self.model, self.sentences = model, sentences
        self.passes = EM_STEPS_AN_EPOCH if model.settings.subtypes > 1 else 1

    def run_epoch(self, epoch: int, advance: Callable[[int], object]) -> float:
        for _ in range(self.passes):
            total, count = 0.0, 0
            for indices in itertools.batched(range(len(self.sentences.lengths)), _EM_BATCH):
                for loss in self.sentences.losses(indices):
                    (-loss).backward()
                    total, count = total + float(loss.detach()), count + len(indices)
                advance(len(indices))
            for module in nn.ModuleList(self.model.members).modules():
                if maximise := getattr(module, "maximise", None):
                    maximise(self.model.settings.decay)
            self.model.zero_grad()
        return total / count
