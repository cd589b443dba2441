"""A corpus is read and sampled once, and staged as blocks that any worker can open.

Blocks hold sentences of like length and like beginnings, which the engine runs best together.
"""

import functools
import itertools
import random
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
from treeproj_fast.sweep.tables import read_group, read_notes, write_table
from treeproj_fast.trees import BASELINES, MAX_WORDS, Sentence, Tree, baseline
from treeproj_fast.trees.reading import file_format, iter_sentences

EXAMPLE_WORDS = 10
"""The length of the sentence whose chart is kept for the report, or the nearest to it."""

_SCHEMA = pa.schema(
    [
        ("index", pa.int64()),
        ("line", pa.int64()),
        ("words", pa.list_(pa.string())),
        ("order", pa.string()),
        ("gold", pa.list_(pa.int32())),  # starts and ends of the binarised tree, in pre-order
        *[(kind, pa.int32()) for kind in BASELINES],  # brackets that each baseline matches
    ]
)


class Block(NamedTuple):
    indices: list[int]
    lines: list[int]
    sentences: list[Any]
    """Binarised gold trees if the corpus has them, and else lists of words."""


@dataclass(frozen=True)
class Corpus:
    name: str
    key: str
    staged: Path
    sentences: int
    block_size: int
    has_gold: bool
    example_block: int

    @property
    def blocks(self) -> range:
        return range(-(-self.sentences // self.block_size))

    def size_of(self, block: int) -> int:
        return min(self.block_size, self.sentences - block * self.block_size)

    def read(self, block: int) -> Block:
        table = read_group(self.staged, ["index", "line", "words", "gold"], block)
        indices, lines, sentences, gold = table.to_pydict().values()
        if self.has_gold:
            sentences = [Tree.from_spans(w, zip(g[::2], g[1::2])) for w, g in zip(sentences, gold)]
        return Block(indices, lines, sentences)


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
    facts["example_block"] = corpus.example_block
    write_table(corpus.staged, table, corpus.block_size, facts=facts)


def _open(config: SweepConfig, name: str, cache: Path) -> tuple[Corpus, pa.Table | None]:
    path = config.locate(name)
    format = file_format(path, config.format)
    options = config.encoding, format, config.sample, config.seed, config.shard_size
    key = digest(MEANING, content_digest([path]), options)
    staged = cache / f"corpus-{key}.parquet"
    with suppress(FileNotFoundError, DamagedError):
        return Corpus(name, key, staged, **read_notes(staged)["facts"]), None

    rng = random.Random(config.seed)
    rows = (_row(index, sentence, rng) for index, sentence in _sampled(config, path))
    chunks = map(list, itertools.batched(rows, 512))
    table = pa.Table.from_batches((pa.RecordBatch.from_pylist(c, _SCHEMA) for c in chunks), _SCHEMA)
    if not len(table):
        raise ValueError(f"corpora: {name} holds no sentence")
    table = table.sort_by("order").drop_columns("order")
    short = int((pc.list_value_length(table["words"]).to_numpy() < EXAMPLE_WORDS).sum())
    example = min(short, len(table) - 1) // config.shard_size
    gold = format == "trees"
    return Corpus(name, key, staged, len(table), config.shard_size, gold, example), table


def _sampled(config: SweepConfig, path: Path) -> Iterator[tuple[int, Sentence]]:
    read = functools.partial(iter_sentences, path, config.encoding, config.format)
    if config.sample is None:
        return enumerate(read())
    count = sum(1 for _ in read())
    chosen = set(random.Random(config.seed).sample(range(count), min(config.sample, count)))
    return (pair for pair in enumerate(read()) if pair[0] in chosen)


def _row(index: int, sentence: Sentence, rng: random.Random) -> dict[str, Any]:
    words = sentence.words
    row = {"index": index, "line": sentence.line, "words": words, "gold": []}
    row["order"] = f"{len(words):09} {' '.join(words[:6])}"
    if sentence.tree and len(words) <= MAX_WORDS:
        gold = sentence.tree.right_binarised().spans()
        row["gold"] = [at for span in sorted(gold, key=lambda s: (s[0], -s[1])) for at in span]
        row |= {kind: len(gold & baseline(kind, words, rng).spans()) for kind in BASELINES}
    return row
