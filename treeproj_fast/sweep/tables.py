"""Versioned Parquet files and CSV files, written atomically."""

import csv
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from treeproj_fast.formats import atomic_file

VERSION = 1
_KEY = b"treeproj_fast"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class NewerFormatError(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was written by a later release; upgrade treeproj_fast")


def write_table(path: Path, table: pa.Table, rows_a_group: int | None = None, **notes: Any) -> None:
    """``notes`` go in the file's metadata, as JSON, beside the version."""
    metadata = {_KEY: json.dumps({"version": VERSION} | notes)}
    with atomic_file(path) as draft, draft.open("wb") as file:
        pq.write_table(table.replace_schema_metadata(metadata), file, rows_a_group)


def read_notes(path: Path) -> dict[str, Any]:
    with pq.ParquetFile(path) as file:
        return _notes(path, file)


def read_table(
    path: Path, columns: list[str] | None = None, group: int | None = None
) -> tuple[pa.Table, dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        notes = _notes(path, file)
        groups = range(file.num_row_groups) if group is None else [group]
        table = file.read_row_groups(groups, columns, use_threads=False)
        return table.replace_schema_metadata(None), notes


def _notes(path: Path, file: pq.ParquetFile) -> dict[str, Any]:
    if _KEY not in (metadata := file.metadata.metadata or {}):
        raise ValueError(f"{path} was not written by a sweep")
    notes = json.loads(metadata[_KEY])
    if notes["version"] > VERSION:
        raise NewerFormatError(path)
    return notes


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
