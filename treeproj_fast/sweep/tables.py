"""Versioned Parquet files and CSV files, written atomically."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pyarrow as pa
import pyarrow.parquet as pq

from treeproj_fast.formats import Format, atomic_file

_KEY = b"treeproj_fast"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Notes(TypedDict, total=False):
    """What a table's metadata holds: three fields of a shard, one of a corpus, two of a summary."""

    settings: Sequence[tuple[int, int]]
    failures: list[tuple[int, int, str]]
    example: dict[str, Any]
    facts: dict[str, Any]
    options: dict[str, Any]
    examples: dict[str, dict[str, list[str]]]


_FORMAT = Format("treeproj_fast.table", 1, Notes)


def write_table(
    path: Path, table: pa.Table, rows_a_group: int | None = None, **notes: Unpack[Notes]
) -> None:
    with atomic_file(path) as draft, draft.open("wb") as file:
        pq.write_table(
            table.replace_schema_metadata({_KEY: _FORMAT.encode(notes)}), file, rows_a_group
        )


def read_notes(path: Path) -> Notes:
    return read_table(path, [])[1]


def read_table(
    path: Path, columns: list[str] | None = None, group: int | None = None
) -> tuple[pa.Table, Notes]:
    with pq.ParquetFile(path) as file:
        notes = _FORMAT.decode(
            (file.metadata.metadata or {}).get(_KEY, b""), path, format=_FORMAT.name
        )
        groups = range(file.num_row_groups) if group is None else [group]
        table = file.read_row_groups(groups, columns, use_threads=False)
        return table.replace_schema_metadata(None), notes


def write_csv(path: Path, table: pa.Table) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_as_text, table.column_names))
        for batch in table.to_batches(1024):
            writer.writerows(map(_as_text, row.values()) for row in batch.to_pylist())


def _as_text(cell: Any) -> Any:
    runs = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if runs else cell
