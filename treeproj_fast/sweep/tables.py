"""Versioned and checked Parquet files, and CSV files."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pyarrow as pa
import pyarrow.parquet as pq

from treeproj_fast.formats import CHECKSUM, DamagedError, Format, check_seal, sealed, write_bytes

_KEY = b"treeproj_fast"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Notes(TypedDict, total=False):
    """A table's metadata: three fields of a shard, two of a corpus, and three of a summary."""

    settings: Sequence[tuple[int, int]]
    failures: list[tuple[int, int, str]]
    example: dict[str, Any]
    facts: dict[str, Any]
    columns: list[str]
    options: dict[str, Any]
    examples: dict[str, dict[str, list[str]]]
    models: dict[str, Any]


_FORMAT = Format("treeproj_fast.table", 1, Notes)


def write_table(
    path: Path, table: pa.Table, rows_a_group: int | None = None, **notes: Unpack[Notes]
) -> None:
    table = table.replace_schema_metadata({_KEY: _FORMAT.encode(notes)})

    def build(checksum: str) -> bytes:
        with pq.ParquetWriter(buffer := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, rows_a_group)
            writer.add_key_value_metadata({CHECKSUM: checksum})
        return buffer.getvalue()

    write_bytes(path, sealed(build))


def read_notes(path: Path) -> Notes:
    return read_table(path, [])[1]


def read_table(path: Path, columns: list[str] | None = None) -> tuple[pa.Table, Notes]:
    """The whole file is checked, whichever columns are read."""
    data = path.read_bytes()
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        metadata = file.metadata.metadata or {}
        checksum = metadata.get(CHECKSUM.encode())
        check_seal(data, checksum.decode() if checksum else None, path)
        if not checksum:  # of the first release: damage shows only if it breaks the decoding
            file.read(use_threads=False).validate(full=True)
        notes = _FORMAT.decode(metadata.get(_KEY, b""), path, format=_FORMAT.name)
        return file.read(columns, use_threads=False).replace_schema_metadata(None), notes
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DamagedError(path, " ".join(str(error).split())) from None


def with_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Columns that were added after the table was written are null."""
    return pa.concat_tables([schema.empty_table(), table], promote_options="default")


def read_group(path: Path, columns: list[str], group: int) -> pa.Table:
    """One row group of a file that was checked when the sweep began."""
    with pq.ParquetFile(path) as file:
        return file.read_row_group(group, columns, use_threads=False)


def as_csv(table: pa.Table) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, table.column_names))
    for batch in table.to_batches(1024):
        writer.writerows(map(_as_text, row.values()) for row in batch.to_pylist())
    return text.getvalue().encode()


def _as_text(cell: Any) -> Any:
    runs = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if runs else cell
