"""A corpus is read and sampled once, and staged as blocks that any worker can open.

Blocks hold sentences of like length and like beginnings, which the engine runs best together.
"""

import functools
import itertools
import random
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from treeproj_fast.formats import DamagedError
from treeproj_fast.sweep.config import SweepConfig
from treeproj_fast.sweep.digests import MEANING, content_digest, digest
from treeproj_fast.sweep.paths import expand
from treeproj_fast.sweep.tables import read_group, read_notes, read_table, write_table
from treeproj_fast.trees import BASELINES, MAX_WORDS, Counts, Reference, Sentence, Text, Tree
from treeproj_fast.trees.reading import file_format, iter_sentences
from treeproj_fast.trees.spans import NO_LABEL

EXAMPLE_WORDS = 10
"""The length of the sentence whose chart is kept for the report, or the nearest to it."""

_SCHEMA = pa.schema(
    [
        ("index", pa.int64()),
        ("line", pa.int64()),
        ("words", pa.list_(pa.string())),
        ("order", pa.string()),
        ("text", pa.string()),  # with the offsets, where the words are not one space apart
        ("offsets", pa.list_(pa.int32())),
        ("gold", pa.list_(pa.int32())),  # starts and ends of the brackets, in pre-order
        ("tags", pa.list_(pa.string())),
        *[(kind, pa.int32()) for kind in BASELINES],  # brackets that each baseline matches
        *[(f"sentence_{kind}", pa.float64()) for kind in BASELINES],  # and its sentence F1
    ]
)


class Block(NamedTuple):
    indices: list[int]
    lines: list[int]
    sentences: list[Any]
    """Gold trees if the corpus has them, and else words."""


@dataclass(frozen=True)
class Corpus:
    name: str
    key: str
    staged: Path
    sentences: int
    block_size: int
    has_gold: bool
    example_block: int
    skip_bad: bool = False

    @property
    def blocks(self) -> range:
        return range(-(-self.sentences // self.block_size))

    def size_of(self, block: int) -> int:
        return min(self.block_size, self.sentences - block * self.block_size)

    def read(self, block: int) -> Block:
        columns = ["index", "line", "words", "text", "offsets", "gold", "tags"]
        indices, lines, *others = read_group(self.staged, columns, block).to_pydict().values()
        return Block(indices, lines, list(map(self._sentence, *others)))

    def _sentence(
        self, words: list[str], text: str | None, offsets: Any, gold: Any, tags: list[str] | None
    ) -> Any:
        if not self.has_gold:
            return words if text is None else Text(text, itertools.batched(offsets, 2), words)
        brackets = tuple([(NO_LABEL, i, j) for i, j in itertools.batched(gold or (), 2)])
        return Tree.unchecked(tuple(words), brackets, tuple(tags) if tags else None)


def sentence_f1(counts: Counts) -> float | None:
    """None where the ``sentence`` convention leaves the sentence out."""
    return counts.f1 if counts.gold else None


def find_corpora(config: SweepConfig, cache: Path) -> dict[Corpus, pa.Table | None]:
    """Each corpus, with the table to ``stage`` unless ``cache`` has it. Writes nothing."""
    names: list[str] = []
    for pattern in config.corpora:
        if not (files := [n for n in expand(config, pattern) if config.locate(n).is_file()]):
            raise ValueError(f"corpora: {pattern} matches no file in {config.base}")
        names += files
    return dict(_open(config, name, cache) for name in dict.fromkeys(names))


def stage(corpus: Corpus, table: pa.Table) -> None:
    facts = {name: getattr(corpus, name) for name in ("sentences", "block_size", "has_gold")}
    facts |= {"example_block": corpus.example_block, "skip_bad": corpus.skip_bad}
    write_table(corpus.staged, table, corpus.block_size, facts=facts, columns=_SCHEMA.names)


def _open(config: SweepConfig, name: str, cache: Path) -> tuple[Corpus, pa.Table | None]:
    path = config.locate(name)
    format = file_format(path, config.format)
    options = config.encoding, format, config.sample, config.seed, config.shard_size
    # Such text was once read with a space after every word, which gave other results.
    as_written = ["as written"] if format == "conllu" else []
    key = digest(MEANING, content_digest([path]), options, *as_written)
    staged, before = cache / f"corpus-{key}.parquet", None
    with suppress(FileNotFoundError, DamagedError):
        notes = read_notes(staged)
        # What was staged with skip_bad is read again without it, so that a broken tree is an error.
        is_lenient = notes.get("facts", {}).get("skip_bad") and not config.skip_bad
        if notes.get("columns") == _SCHEMA.names and not is_lenient:
            return Corpus(name, key, staged, **notes["facts"]), None
        before = read_table(staged, ["words"])[0]["words"].to_pylist()

    rngs = random.Random(config.seed), random.Random(config.seed)
    rows = (_row(index, sentence, *rngs) for index, sentence in _sampled(config, path))
    chunks = map(list, itertools.batched(rows, 512))
    table = pa.Table.from_batches((pa.RecordBatch.from_pylist(c, _SCHEMA) for c in chunks), _SCHEMA)
    if not len(table):
        raise ValueError(f"corpora: {name} holds no sentence")
    table = table.sort_by("order").drop_columns("order")
    if before is not None and before != table["words"].to_pylist():
        # An earlier release read other words here, so its results are not these.
        key = digest(key, "read anew")
        staged = cache / f"corpus-{key}.parquet"
    short = int((pc.list_value_length(table["words"]).to_numpy() < EXAMPLE_WORDS).sum())
    example = min(short, len(table) - 1) // config.shard_size
    gold = format == "trees"
    facts = len(table), config.shard_size, gold, example, config.skip_bad
    return Corpus(name, key, staged, *facts), table


def _sampled(config: SweepConfig, path: Path) -> Iterator[tuple[int, Sentence]]:
    on_bad = functools.partial(_tell_skipped, set()) if config.skip_bad else None
    read = functools.partial(iter_sentences, path, config.encoding, config.format, on_bad)
    if config.sample is None:
        return enumerate(read())
    count = sum(1 for _ in read())
    chosen = set(random.Random(config.seed).sample(range(count), min(config.sample, count)))
    return (pair for pair in enumerate(read()) if pair[0] in chosen)


def _tell_skipped(told: set[str], message: str) -> None:
    if message not in told:  # a sample is read twice
        told.add(message)
        warnings.warn(f"skipped {message}", stacklevel=2)


def _row(index: int, sentence: Sentence, *rngs: random.Random) -> dict[str, Any]:
    words, tree = sentence.words, sentence.tree
    row = {"index": index, "line": sentence.line, "words": tuple(words)}
    row["order"] = f"{len(words):09} {' '.join(words[:6])}"
    if isinstance(words, Text):
        row |= {"text": words.text, "offsets": [at for pair in words.offsets for at in pair]}
    if tree and len(words) <= MAX_WORDS:
        row |= {"gold": [at for _, *span in tree.brackets for at in span], "tags": tree.tags}
        pooled, own = Reference(tree), Reference(tree, "sentence")
        for kind in BASELINES:
            row[kind] = pooled.baseline_counts(kind, rngs[0]).matched
            row[f"sentence_{kind}"] = sentence_f1(own.baseline_counts(kind, rngs[1]))
    return row
