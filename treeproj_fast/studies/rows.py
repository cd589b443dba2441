"""Lists of things: sampling them, and grouping and printing rows of results. Imports no torch."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]


def sample[Item](items: Sequence[Item], count: int, seed: int = 0) -> list[Item]:
    """At most ``count`` of them, in their order."""
    chosen = random.Random(seed).sample(range(len(items)), min(count, len(items)))
    return [items[index] for index in sorted(chosen)]


def grouped(rows: Iterable[Row], key: str) -> list[list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return list(groups.values())


def table(rows: Sequence[Row]) -> str:
    """Aligned columns under a header. What could not be measured is a dash."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([_cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
