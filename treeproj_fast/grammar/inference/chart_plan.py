"""The tables that the unpruned chart's kernels read, worked out once for a rule set."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offsets_of
from treeproj_fast.grammar.rules.ruleset import Kind, RuleSet, int_table

_STRIP = 16
_RUNS = [[False, True], [True, True], [True, False], [False, False]]  # which children are wide


class Product(NamedTuple):
    """Some of a symbol's rows of the overlap table, and the chart columns that they fill."""

    symbol: int
    rows: range  # within its panel
    inputs: range  # where their weights lie
    columns: range


class Products(NamedTuple):
    """Products that run together, as strips of ``csrc/grammar/exact/products.h``."""

    each: list[Product]
    forward: Tensor
    backward: Tensor


class ChartPlan:
    def __init__(self, rules: RuleSet, device: torch.device) -> None:
        self.rules, self.device = rules, device
        self.rows, self.columns = sum(rules.row_counts), int(rules.widths.sum())
        # The columns past the wide symbols' stand in for those that a wide span lacks.
        self.wide_columns = (
            sum(int(rules.widths[symbol]) for symbol in rules.wide) + kernels.PADDING
        )
        rows = [rules.rows_of(index) for index in range(len(rules.rules))]
        of_kind: dict[Kind, list[int]] = {Kind.BINARY: [], Kind.UNARY: [], Kind.ROOT: []}
        for index in sorted(range(len(rows)), key=lambda index: rows[index].start):
            of_kind[rules.kind(rules.rules[index])].append(index)
        self.binary_rules = len(of_kind[Kind.BINARY])
        self.binary_parents = rules.rule_table[of_kind[Kind.BINARY], 0].long().to(device)

        records = []
        runs: list[list[tuple[int, ...]]] = [[], [], [], []]
        for number, index in enumerate(of_kind[Kind.BINARY]):
            left, right = (rules.columns_of(index, side) for side in (0, 1))
            wide = [child in rules.wide for child in rules.rules[index].children]
            records.append((len(left), rows[index].start, left.start, right.start, *wide))
            runs[_RUNS.index(wide)] += [
                (number, rules.rules[index].parent, *at) for at in zip(rows[index], left, right)
            ]
        self.components = int_table([record for run in runs for record in run], 5).to(device)
        ends = offsets_of([len(run) for run in runs])[1:].tolist()
        self.run_ends = dict(zip(("right_end", "both_end", "left_end"), ends))
        self.wide_sides = ends[1] + ends[2] - ends[0]

        read: dict[Kind, list[tuple[int, int, int]]] = {Kind.UNARY: [], Kind.ROOT: []}
        for kind, components in read.items():
            for index in of_kind[kind]:
                records.append((len(rows[index]), len(components), 0, 0, 0, 0))
                child = rules.rules[index].children[0]
                components += [(*at, child) for at in zip(rows[index], rules.columns_of(index, 0))]
        self.chart_rules = int_table(records, 6).to(device)
        self._number_steps([index for group in of_kind.values() for index in group])
        unary_rows, unary_columns, below = int_table(read[Kind.UNARY], 3).long().T
        self.unary_columns = unary_columns.contiguous().to(device)
        self.root_columns = int_table(read[Kind.ROOT], 3)[:, 1].long().to(device)

        # Where a unary component meets the next one up: their numbers, and its place in a panel.
        above = rules.row_symbols[unary_rows]
        self.unary_parents = above.to(device)
        inner, outer = (above[:, None] == below).nonzero().T
        symbols = above[inner]
        offsets = (unary_rows[inner] - rules.first_rows[symbols]) * rules.widths[symbols]
        offsets += unary_columns[outer] - rules.first_columns[symbols]
        self.chains = torch.stack([inner, outer, symbols, offsets]).to(device)

        word_pairs = rules.row_symbols[[row for _, _, row, *_ in runs[3]]]
        self._plan_products(*(torch.bincount(s, minlength=rules.root) for s in (above, word_pairs)))

    def columns_of(self, symbol: int) -> range:
        first = int(self.rules.first_columns[symbol])
        return range(first, first + self.rules.column_counts[symbol])

    def products_at(self, extent: int) -> Products:
        return self.longer if extent > 1 else self.two_words

    def floats_needed(self, words: int, members: int) -> int:
        """An upper bound on what a sentence takes from a chart's arena."""
        kept = self.wide_columns + self.rows + self.binary_rules + 2 * len(self.unary_columns)
        a_span = members * kept + 2 * self.wide_sides
        a_span += len(self.unary_columns)
        a_word = (members + 1) * self.columns + self.rows + self.binary_rules
        a_word += self.wide_columns + 4 * len(self.components)
        return words * (words + 1) // 2 * a_span + words * a_word

    def _number_steps(self, order: list[int]) -> None:
        steps = self.rules.step_table.clone()
        steps[:, 4:] = torch.tensor(order).argsort()[steps[:, 4:]]
        self.steps, self.first_steps = steps.to(self.device), self.rules.first_steps.to(self.device)

    def _plan_products(self, unary: Tensor, word_pairs: Tensor) -> None:
        """A panel's rows are its binary rules, those over two words last, then its unary rules."""
        rules, done = self.rules, 0
        two_words, longer, on_words = list[Product](), list[Product](), list[Product]()
        for symbol, (count, short) in enumerate(zip(unary.tolist(), word_pairs.tolist())):
            total, row = rules.row_counts[symbol], int(rules.first_rows[symbol])
            binary, columns = total - count, self.columns_of(symbol)
            if symbol in rules.wide:
                for products, size in ((two_words, binary), (longer, binary - short)):
                    products.append(Product(symbol, range(size), range(row, row + size), columns))
            if count:
                inputs = range(done, done := done + count)
                on_words.append(Product(symbol, range(binary, total), inputs, columns))
        on_phrases = [product for product in on_words if product.symbol in rules.wide]
        self.two_words, self.longer, self.on_words, self.on_phrases = (
            Products(each, *(self._strips(each, backward) for backward in (False, True)))
            for each in (two_words, longer, on_words, on_phrases)
        )

    def _strips(self, products: list[Product], backward: bool) -> Tensor:
        def records() -> Iterator[tuple[int, ...]]:
            for symbol, rows, inputs, columns in products:
                width = int(self.rules.widths[symbol])
                source, target = (columns, inputs) if backward else (inputs, columns)
                down, across = (1, width) if backward else (width, 1)
                for at in range(0, len(target), _STRIP):
                    offset, size = rows.start * width + at * across, min(_STRIP, len(target) - at)
                    yield symbol, offset, down, across, len(source), size, source.start, target[at]

        return int_table(list(records()), 8).to(self.device)
