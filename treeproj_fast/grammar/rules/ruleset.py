"""A grammar's symbols and rules, and the tables of ``csrc/grammar/tables.h`` that describe them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor
from treeproj_fast.grammar.settings import MAX_COMPONENTS

BLOCK = 8


class Symbol(NamedTuple):
    """``role`` is "phrase", "tag", "part" (made by binarising, and never printed) or "root"."""

    label: str
    role: str


ROOT = Symbol("ROOT", "root")


class Rule(NamedTuple):
    """A binary, unary or root rule, over symbol numbers."""

    parent: int
    children: tuple[int, ...]
    components: int = 1


class Kind(IntEnum):
    LEXICAL = 0
    BINARY = 1
    UNARY = 2
    CHAIN = 3
    ROOT = 4


class Step(NamedTuple):
    """A factor of max-rule decoding: a rule, or the unary chain parent, ``right``, ``left``."""

    parent: int
    kind: Kind
    left: int = 0
    right: int = 0
    rule: int = 0
    inner_rule: int = 0


def anchor_key(start: Any, end: Any, step: Any, split: Any = 0) -> Any:
    """A step at a place in a sentence, as a number that sorts bottom-up."""
    return (end - start) << 50 | start << 40 | step << 10 | split


def anchor_of(key: Any) -> tuple[Any, Any, Any, Any]:
    """The start, end, step and split of a key, or of an array of keys."""
    start = key >> 40 & 1023
    return start, start + (key >> 50), key >> 10 & 0x3FFFFFFF, key & 1023


def int_table(rows: Sequence[Sequence[int]], fields: int) -> Tensor:
    return torch.tensor(rows, dtype=torch.int32).reshape(-1, fields)


class RuleSet:
    """The rules above the words, and where their Gaussians lie in the overlap table.

    The table has a panel for each symbol: a row for each component of a rule that rewrites it,
    and a column for each component's child slot that it fills. Root rules rewrite the last
    symbol, whose panel has one column. ``tags`` are the symbols that rewrite to words.
    """

    def __init__(self, symbols: Sequence[Symbol], rules: Sequence[Rule], tags: Sequence[int]):
        self.symbols, self.rules, self.tags = tuple(symbols), tuple(rules), tuple(sorted(tags))
        self.root = len(self.symbols) - 1
        self.numbers = {rule[:2]: at for at, rule in enumerate(self.rules)}
        self._check()
        self.tag_symbols, self.wide = torch.tensor(self.tags), self._wide_symbols()
        self.steps = self._steps()
        self.step_table = int_table(self.steps, len(Step._fields))
        parents = self.step_table[:, 0].bincount(minlength=len(self.symbols))
        self.first_steps = offset_tensor(parents).int()
        self._lay_out()

    def with_components(self, sizes: Sequence[int]) -> "RuleSet":
        rules = [rule._replace(components=size) for rule, size in zip(self.rules, sizes)]
        return RuleSet(self.symbols, rules, self.tags)

    def kind(self, rule: Rule) -> Kind:
        if rule.parent == self.root:
            return Kind.ROOT
        return Kind.BINARY if len(rule.children) == 2 else Kind.UNARY

    def _check(self) -> None:
        if not any(rule.parent == self.root for rule in self.rules) or not self.tags:
            raise ValueError("a grammar needs a root rule and a lexical rule")
        if len(self.numbers) < len(self.rules):
            raise ValueError("a rule is listed twice")
        for parent, children, components in self.rules:
            if not 0 < components <= MAX_COMPONENTS:
                raise ValueError(f"a rule has 1 to {MAX_COMPONENTS} components, not {components}")
            if not (
                0 <= parent <= self.root
                and 0 < len(children) <= (1 if parent == self.root else 2)
                and all(0 <= symbol < self.root for symbol in (*children, *self.tags))
            ):
                raise ValueError("a rule has the wrong children")

    def _wide_symbols(self) -> set[int]:
        """The symbols that can cover two words or more."""
        wide = {rule.parent for rule in self.rules if len(rule.children) == 2}
        for _ in range(2):
            wide |= {rule.parent for rule in self.rules if rule.children[0] in wide}
        return wide - {self.root}

    def _steps(self) -> list[Step]:
        steps = [Step(tag, Kind.LEXICAL) for tag in self.tags]
        unary: dict[int, list[int]] = {}
        for index, rule in enumerate(self.rules):
            children = rule.children
            steps.append(Step(rule.parent, self.kind(rule), children[0], children[-1], index))
            if self.kind(rule) == Kind.UNARY:
                unary.setdefault(rule.parent, []).append(index)
        for parent, uppers in unary.items():
            for upper in uppers:
                for inner in unary.get(self.rules[upper].children[0], ()):
                    middle, (bottom,), _ = self.rules[inner]
                    steps.append(Step(parent, Kind.CHAIN, bottom, middle, upper, inner))
        return sorted(steps)

    def _lay_out(self) -> None:
        self.row_counts = [0] * len(self.symbols)
        self.column_counts = [0] * self.root + [1]
        records = [[0] * 5 for _ in self.rules]
        # Rules with two wide children come first, so their slots share cache lines in a chart.
        for index, rule in sorted(enumerate(self.rules), key=lambda pair: self._rank(pair[1])):
            columns = [0, 0]
            for side, child in enumerate(rule.children):
                columns[side] = self.column_counts[child]
                self.column_counts[child] += rule.components
            records[index] = [rule.parent, rule.components, self.row_counts[rule.parent], *columns]
            self.row_counts[rule.parent] += rule.components
        self._records, self.rule_table = records, int_table(records, 5)
        padding = kernels.PADDING
        self.widths = (torch.tensor(self.column_counts) + padding - 1) // padding * padding
        # The wide symbols' columns come first: a chart keeps only those for its longer spans.
        order = sorted(range(len(self.symbols)), key=lambda symbol: symbol not in self.wide)
        self.first_columns = torch.empty_like(self.widths)
        self.first_columns[order] = offset_tensor(self.widths[order])[:-1]
        rows = torch.tensor(self.row_counts)
        self.row_symbols = torch.repeat_interleave(rows)
        self.first_rows = offset_tensor(rows)[:-1]
        by_row = (self.first_rows[self.rule_table[:, 0]] + self.rule_table[:, 2]).argsort()
        self.row_rules = by_row.repeat_interleave(self.rule_table[by_row, 1])
        children = torch.tensor([len(rule.children) for rule in self.rules])
        self.row_children = children[self.row_rules]

    def _rank(self, rule: Rule) -> tuple[Kind, int]:
        return self.kind(rule), sum(child not in self.wide for child in rule.children)

    def rows_of(self, rule: int) -> range:
        """Where a rule's parent Gaussians lie among all the rows."""
        parent, components, row, *_ = self._records[rule]
        first = int(self.first_rows[parent]) + row
        return range(first, first + components)

    def columns_of(self, rule: int, side: int) -> range:
        """Where the Gaussians of a rule's left (0) or right (1) child lie among all the columns."""
        child = self.rules[rule].children[side]
        first = int(self.first_columns[child]) + self._records[rule][3 + side]
        return range(first, first + self.rules[rule].components)
