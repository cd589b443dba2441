"""Collects each result beside its peer and its target. The manual gets it without the target."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

DOCS = Path(__file__).parents[1] / "docs"
SLOWER, LESS_ACCURATE = 1.15, 0.5
"""What timings and seeds move by on their own: a ratio, and points of accuracy."""

_COLUMNS = ["Work", "Ours", "Compared with", "Theirs", "Ratio", "Target"]
_TABLE = re.compile(r"(?<=<!-- results -->\n).*?(?=<!-- /results -->)", re.DOTALL)


def synchronised(work: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    return run


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The best of ``repeats`` runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        synchronised(work)()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_memory() -> int:
    """In bytes, on Linux. Not getrusage: a spawned process inherits its parent's peak there."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def duration(value: float) -> str:
    return f"{_short(value)} s" if value >= 1 else f"{1000 * value:.3g} ms"


class Row(NamedTuple):
    work: str
    ours: str
    peer: str = ""
    theirs: str = ""
    ratio: str = ""
    target: str = ""


class Report:
    """``in_manual`` is False for results that stand in their feature's own page."""

    def __init__(self, write_docs: bool = False, in_manual: bool = True) -> None:
        self.write_docs = write_docs
        self.rows: list[Row] = []
        self.costs: dict[str, float] = {}
        self.accuracies: dict[str, float] = {}
        self.printed_only = Report(in_manual=False) if in_manual else self
        self.printed_only.costs, self.printed_only.accuracies = self.costs, self.accuracies

    def speed(
        self, work: str, ours: float, peer: str, theirs: float, target: float | None = None
    ) -> None:
        """Times in seconds; ``target`` is the least ratio wanted."""
        ratio, self.costs[work] = theirs / ours, ours
        goal = "" if target is None else _verdict(f"{target:.3g}x", ratio >= target)
        self.rows.append(Row(work, duration(ours), peer, duration(theirs), f"{ratio:.3g}x", goal))

    def rate(
        self, work: str, ours: float, target: float | None = None, peer: str = "", theirs: float = 0
    ) -> None:
        """Of something in a second."""
        self.costs[work] = 1 / ours
        goal = "" if target is None else _verdict(_short(target), ours >= target)
        beside = (peer, _short(theirs), f"{ours / theirs:.3g}x") if theirs else ("", "", "")
        self.rows.append(Row(work, _short(ours), *beside, goal))

    def accuracy(
        self,
        work: str,
        ours: float,
        recorded: float,
        target: float | None = None,
        peer: str = "",
        theirs: float = 0,
    ) -> None:
        """Fails if it has fallen from what was ``recorded``, which is the manual's figure."""
        self.accuracies[work] = ours
        goal = "" if target is None else _verdict(f"{target:.4g}", ours >= target)
        row = Row(work, f"{ours:.2f}", peer, f"{theirs:.2f}" if peer else "", "", goal)
        self.printed_only.rows.append(row)
        assert ours >= recorded - LESS_ACCURATE, f"{work} fell from {recorded} to {ours:.2f}"

    def figure(
        self,
        work: str,
        ours: str,
        target: str = "",
        met: bool = True,
        peer: str = "",
        theirs: str = "",
        ratio: str = "",
    ) -> None:
        self.rows.append(Row(work, ours, peer, theirs, ratio, _verdict(target, met)))

    def lines(self) -> list[str]:
        return _table(self.rows + self.printed_only.rows, len(_COLUMNS))

    def save(self, path: Path, seed: int) -> None:
        saved = {"seed": seed, "costs": self.costs, "accuracies": self.accuracies}
        path.write_text(json.dumps(saved, indent=1), "utf-8")

    def slower_than(self, saved: dict[str, Any]) -> list[str]:
        return [
            f"slower, by {cost / before:.2f}x: {work}"
            for work, cost in self.costs.items()
            if cost > SLOWER * (before := saved["costs"].get(work, cost))
        ]

    def less_accurate_than(self, saved: dict[str, Any]) -> list[str]:
        return [
            f"less accurate, {before:.2f} to {value:.2f}: {work}"
            for work, value in self.accuracies.items()
            if value < (before := saved["accuracies"].get(work, value)) - LESS_ACCURATE
        ]

    def update_docs(self, page: Path = DOCS / "performance.md") -> None:
        """Replaces the rows that were measured, so that a part of the suite can be run alone."""
        text = page.read_text("utf-8")
        (table,) = _TABLE.findall(text)
        kept = [Row(*map(str.strip, line.split("|")[1:-1])) for line in table.splitlines()[2:]]
        rows = {(row.work, row.peer): row for row in [*kept, *self.rows]}
        order = {work: place for place, work in enumerate(dict.fromkeys(work for work, _ in rows))}
        lines = _table(sorted(rows.values(), key=lambda row: order[row.work]), len(_COLUMNS) - 1)
        page.write_text(_TABLE.sub(lambda _: "\n".join([*lines, ""]), text), "utf-8")


def _table(rows: list[Row], columns: int) -> list[str]:
    header, *body = (f"| {' | '.join(row[:columns])} |" for row in [_COLUMNS, *rows])
    return [header, "|" + "---|" * columns, *body]


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(target: str, met: bool) -> str:
    return target if met else f"{target}, MISSED"
