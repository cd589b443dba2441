"""The unit of work that every executor runs: one checkpoint, and the shards that it lacks."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treeproj_fast.projection.options import Setting
from treeproj_fast.sweep.config import SweepConfig
from treeproj_fast.sweep.corpora import Corpus
from treeproj_fast.sweep.planning import Model, Plan
from treeproj_fast.sweep.store import Store


class Piece(NamedTuple):
    """One shard to write."""

    corpus: Corpus
    block: int
    settings: list[Setting]


@dataclass(frozen=True)
class Task:
    config: SweepConfig
    model: Model
    pieces: list[Piece]

    def path_of(self, piece: Piece) -> Path:
        key = self.model.shard_key(piece.corpus, piece.block)
        return Store(self.config.folder).shard(key, piece.settings)

    def unwritten(self) -> list[Piece]:
        """The others were written by a worker that then died or was queued again."""
        return [piece for piece in self.pieces if not self.path_of(piece).exists()]

    @property
    def sentences(self) -> int:
        return sum(piece.corpus.size_of(piece.block) for piece in self.pieces)


def make_tasks(plan: Plan, missing: dict[str, list[Setting]]) -> list[Task]:
    tasks = []
    for model in plan.readable:
        if model.source.place.deleted:
            continue
        keys = {model.shard_key(*block): block for block in plan.blocks()}
        if pieces := [Piece(*block, missing[key]) for key, block in keys.items() if key in missing]:
            tasks.append(Task(plan.config, model, pieces))
    return tasks


def shared_out(tasks: list[Task], workers: int) -> list[Task]:
    """A checkpoint is divided only to occupy workers that would otherwise have nothing to do."""
    parts = max(workers // len(tasks), 1)
    return [
        Task(task.config, task.model, task.pieces[first::parts])
        for task in tasks
        for first in range(min(parts, len(task.pieces)))
    ]
