"""A PCFG as the pruning kernel reads it: see ``csrc/grammar/coarse/pcfg.h``."""

from collections import defaultdict
from enum import IntEnum

import torch
from torch import Tensor

from treeproj_fast.batching import Ints, offset_tensor
from treeproj_fast.grammar.rules.ruleset import Kind, RuleSet, int_table

_GROUP, _TILE, _LANES = 4, 32, 128

type _Pair = tuple[int, int]


class _Arcs(IntEnum):
    PAIRS = 0
    WORD_PAIRS = 1
    UNARY_CHILDREN = 2
    UNARY_PARENTS = 3
    LEFT_OF_WIDE = 4
    LEFT_OF_WORD = 5
    RIGHT_OF_WIDE = 6
    RIGHT_OF_WORD = 7
    PARENTS_OF_PAIR = 8


class CoarseTables:
    def __init__(self, rules: RuleSet, weights: Tensor, device: torch.device) -> None:
        of_rule, wide, step_weights = weights.tolist(), rules.wide, []
        self._symbols = symbols = len(rules.symbols)
        pairs, wide_pairs = _grouped_pairs(rules)
        numbers, self._pairs = {pair: at for at, pair in enumerate(pairs)}, len(pairs)
        runs: list[list[tuple[int, float]]] = [
            [] for _ in range(_Arcs.PARENTS_OF_PAIR * symbols + len(pairs))
        ]

        def link(kind: _Arcs, owner: int, other: int, weight: float = 1.0) -> None:
            runs[kind * symbols + owner].append((other, weight))

        for parent, kind, left, right, rule, inner_rule in rules.steps:
            weight = 1.0 if kind == Kind.LEXICAL else of_rule[rule]
            step_weights.append(weight * (of_rule[inner_rule] if kind == Kind.CHAIN else 1.0))
            if kind == Kind.BINARY:
                pair = numbers[left, right]
                link(_Arcs.PAIRS if pair < wide_pairs else _Arcs.WORD_PAIRS, parent, pair, weight)
                link(_Arcs.PARENTS_OF_PAIR, pair, parent, weight)
            elif kind == Kind.UNARY:
                link(_Arcs.UNARY_CHILDREN, parent, left, weight)
                link(_Arcs.UNARY_PARENTS, left, parent, weight)
        for (left, right), pair in numbers.items():
            link(_Arcs.LEFT_OF_WIDE if right in wide else _Arcs.LEFT_OF_WORD, left, pair)
            link(_Arcs.RIGHT_OF_WIDE if left in wide else _Arcs.RIGHT_OF_WORD, right, pair)

        arcs = [arc for run in runs for arc in run]
        order = sorted(range(symbols), key=lambda symbol: symbol not in wide)
        tables = {
            "steps": rules.step_table,
            "step_weights": torch.tensor(step_weights),
            "first_steps": rules.first_steps,
            "wide_first": torch.tensor(order, dtype=torch.int32),
            "pairs": int_table([(a, b, a in wide, b in wide) for a, b in pairs], 4),
            "first_arcs": offset_tensor(list(map(len, runs))).int(),
            "arcs": torch.tensor([other for other, _ in arcs], dtype=torch.int32),
            "arc_weights": torch.tensor([weight for _, weight in arcs]),
        }
        self.fields: dict[str, Tensor | int] = {"wide_symbols": len(wide), "wide_pairs": wide_pairs}
        self.fields |= {name: table.to(device) for name, table in tables.items()}

    def floats_needed(self, words: Ints) -> Ints:
        """An upper bound on each sentence's part of the workspace."""
        charts = (5 * self._symbols + 4) * (words * (words + 1) // 2 + 64)
        tiles = (3 * self._symbols + self._pairs + words + 2) * _TILE
        return -(-(charts + tiles + _LANES * (1 + 4 * words)) // _TILE) * _TILE


def _grouped_pairs(rules: RuleSet) -> tuple[list[_Pair], int]:
    """The binary rules' children, and how many have a wide one. Repeats fill the groups."""
    alike: dict[tuple[bool, bool], list[_Pair]] = defaultdict(list)
    for left, right in sorted({rule.children for rule in rules.rules if len(rule.children) == 2}):
        alike[left in rules.wide, right in rules.wide].append((left, right))
    for own in alike.values():
        own += own[-1:] * (-len(own) % _GROUP)
    of_words = alike.pop((False, False), [])
    pairs = [pair for own in alike.values() for pair in own]
    return pairs + of_words, len(pairs)
