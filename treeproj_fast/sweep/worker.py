"""Runs a task, wherever it has landed."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from treeproj_fast import kernels
from treeproj_fast.formats import DamagedError
from treeproj_fast.models.checkpoints import WordTokenizer
from treeproj_fast.models.tokens import SentenceError, Tokenized, tokenize
from treeproj_fast.projection.engine import Outcome
from treeproj_fast.projection.options import Options
from treeproj_fast.projection.projector import Projection, Projector, word_chart
from treeproj_fast.sweep.corpora import EXAMPLE_WORDS, Block, sentence_f1
from treeproj_fast.sweep.digests import digest, stamp
from treeproj_fast.sweep.sources import describe
from treeproj_fast.sweep.store import Store
from treeproj_fast.sweep.summary import SENTENCES
from treeproj_fast.sweep.tables import Notes, read_table, write_table
from treeproj_fast.sweep.tasks import Piece, Task
from treeproj_fast.trees import Reference, Tree

# oneDNN and torch each keep a compiled kernel for the last 1,024 shapes of a product. Rounded row
# counts bound that, but a long sweep meets more of them than a short one, and would still grow.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")

Progress = Callable[[int], object] | None

_TOKENS = pa.schema(
    [
        ("ids", pa.list_(pa.int64())),
        ("bounds", pa.list_(pa.int32())),
        ("groups", pa.list_(pa.list_(pa.int32()))),
        ("context_tokens", pa.int32()),
        ("fault", pa.string()),
    ]
)


class _CheckpointError(Exception):
    pass


@contextmanager
def _blaming_the_checkpoint() -> Iterator[None]:
    """Writes stay outside: a full disk must stop the sweep, not fail each checkpoint in turn."""
    try:
        yield
    except Exception as error:
        raise _CheckpointError(describe(error)) from error


def run_task(task: Task, device: str | None = None, progress: Progress = None) -> str | None:
    """Write the task's shards. Returns why its checkpoint failed, if it did."""
    store = Store(task.config.folder)
    if not store.manifest.exists():
        raise ValueError(f"a worker cannot see {store.folder}; all must share that folder")
    try:
        if task.unwritten():
            _write_shards(task, store, device or task.config.device, progress)
    except _CheckpointError as error:
        return str(error)
    return None


def _write_shards(task: Task, store: Store, device: str | None, progress: Progress) -> None:
    config, model, source = task.config, task.model, task.model.source
    resolved = kernels.resolve_device(device)
    with _blaming_the_checkpoint():
        projector = Projector(
            *source.load(resolved),
            precision=config.precision,
            memory_budget=config.memory_budget,
            add_bos=config.add_bos,
        )
        if model.files.stamp != (source.place.commit or stamp(source.place.files())):
            raise ValueError("its files changed after the sweep began")
        tokenizer_key = _tokenizer_key(projector.tokenizer) or model.key
        projectors = (
            [projector, projector.untrained(config.seed)] if config.control else [projector]
        )
    around = config.context, config.chat
    for piece in task.unwritten():
        block = piece.corpus.read(piece.block)
        name = digest(tokenizer_key, piece.corpus.key, piece.block, around, _TOKENS.names)
        tokens = _tokens(
            projector.tokenizer, block, *around, store.cache / f"tokens-{name}.parquet"
        )
        with _blaming_the_checkpoint():
            table, notes = _shard(task, piece, block, tokens, projectors, progress)
        write_table(task.path_of(piece), table, **notes)


def _tokenizer_key(tokenizer: Any) -> str | None:
    if isinstance(tokenizer, WordTokenizer):
        return digest(tokenizer.vocabulary, tokenizer.split_punctuation)
    if hasattr(tokenizer, "backend_tokenizer"):
        special = sorted(tokenizer.all_special_ids), tokenizer.unk_token_id, tokenizer.chat_template
        return digest(type(tokenizer).__name__, tokenizer.backend_tokenizer.to_str(), special)
    return None


def _tokens(
    tokenizer: Any, block: Block, context: str, chat: bool, cached: Path
) -> list[Tokenized | str]:
    """Each sentence's tokens or fault, kept for every checkpoint with an equal tokenizer."""
    with suppress(FileNotFoundError, DamagedError):
        columns = read_table(cached)[0].to_pydict().values()
        words = [s.words if isinstance(s, Tree) else tuple(s) for s in block.sentences]
        return [
            fault or Tokenized(each, tuple(ids), tuple(bounds), tuple(map(tuple, groups)), count)
            for each, ids, bounds, groups, count, fault in zip(words, *columns)
        ]
    with _blaming_the_checkpoint():
        found = tokenize(tokenizer, block.sentences, context, chat)
    rows = [{"fault": s.reason} if isinstance(s, SentenceError) else s._asdict() for s in found]
    write_table(cached, pa.Table.from_pylist(rows, _TOKENS))
    return [s.reason if isinstance(s, SentenceError) else s for s in found]


def _shard(
    task: Task,
    piece: Piece,
    block: Block,
    tokens: list[Tokenized | str],
    projectors: list[Projector],
    progress: Progress,
) -> tuple[pa.Table, Notes]:
    """``projectors`` are the model and its control, if any."""
    config, source, projector = task.config, task.model.source, projectors[0]
    faults = {at: fault for at, fault in enumerate(tokens) if isinstance(fault, str)}
    given = {at: each for at, each in enumerate(tokens) if isinstance(each, Tokenized)}
    for at, checked in zip(list(given), projector.tokenize(given.values())):
        if isinstance(checked, SentenceError):
            faults[at] = checked.reason
            del given[at]

    options = Options(config.distance, config.decoder, config.score, config.seed)
    thresholds, layers = (list(dict.fromkeys(values)) for values in zip(*piece.settings))
    done: list[int] = []
    results = {setting: [list[Projection]() for _ in projectors] for setting in piece.settings}
    pending = [list(given)]
    while pending:
        if not (batch := pending.pop()):
            continue
        try:
            sentences = [given[at] for at in batch]
            grids = [
                each.grid(sentences, thresholds, layers, progress=report, **vars(options))
                for each, report in zip(projectors, (progress, None))
            ]
        except SentenceError as error:  # halving keeps many such from taking quadratic time
            faults[batch.pop(error.index)] = error.reason
            pending += batch[len(batch) // 2 :], batch[: len(batch) // 2]
            continue
        done += batch
        for setting, systems in results.items():
            for found, grid in zip(systems, grids):
                found += grid[setting]

    same = {"model": source.name, "run": source.run, "step": source.step}
    same |= {"corpus": piece.corpus.name, "score_kind": config.score}
    gold = [block.sentences[at] for at in done if piece.corpus.has_gold]
    references = [(Reference(tree), Reference(tree, "sentence")) for tree in gold]
    table = pa.concat_tables(
        _rows(same | setting._asdict(), block, done, references, systems)
        for setting, systems in results.items()
    )
    notes: Notes = {"settings": piece.settings}
    notes["failures"] = [(block.indices[at], block.lines[at], faults[at]) for at in sorted(faults)]
    if done and piece.block == piece.corpus.example_block:
        row = min(range(len(done)), key=lambda r: abs(len(given[done[r]].words) - EXAMPLE_WORDS))
        example = given[done[row]]
        _, charts = projector.compute([example], thresholds, layers, options, chart=True)
        notes["example"] = {
            "index": block.indices[done[row]],
            "words": example.words,
            "charts": [
                (*setting, str(found[row].tree), _drawn(example, charts[setting][0]))
                for setting, (found, *_) in results.items()
            ],
        }
    return table, notes


def _drawn(example: Tokenized, outcome: Outcome) -> list[list[float | None]]:
    chart = word_chart(example, outcome).tolist()
    return [[cell if math.isfinite(cell) else None for cell in row] for row in chart]


def _rows(
    same: dict[str, Any],
    block: Block,
    done: list[int],
    references: list[tuple[Reference, Reference]],
    systems: list[list[Projection]],
) -> pa.Table:
    columns: dict[str, Any] = {
        "index": [block.indices[at] for at in done],
        "line": [block.lines[at] for at in done],
    }
    for prefix, found in zip(("", "control_"), systems):
        trees = [projection.tree for projection in found]
        columns[f"{prefix}tree"] = list(map(str, trees))
        columns[f"{prefix}score"] = [projection.score for projection in found]
        if references:
            pooled, own = zip(*references)
            matched, *brackets = zip(*map(Reference.counts, pooled, trees))
            columns |= zip(
                (f"{prefix}matched", "gold_brackets", "test_brackets"), (matched, *brackets)
            )
            counts = map(Reference.counts, own, trees)
            columns[f"{prefix}sentence_f1"] = list(map(sentence_f1, counts))
    for column in SENTENCES:
        if column.name not in columns:
            columns[column.name] = pa.repeat(
                pa.scalar(same.get(column.name), column.type), len(done)
            )
    return pa.Table.from_pydict(columns, SENTENCES)
