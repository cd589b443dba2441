"""From trees to a grammar's steps and back: binarising to the left, with no history."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from treeproj_fast.grammar.rules.ruleset import ROOT, Kind, RuleSet, Symbol, anchor_key
from treeproj_fast.trees import Tree

UNTAGGED = ""
"""The label of the one tag of a treebank that has none."""
_NO_ANCHORS = np.zeros(0, np.int64)


class Stack(NamedTuple):
    """The symbols over one span of a binarised tree, lowest first, and the stacks under it."""

    symbols: list[Symbol]
    start: int
    end: int
    children: tuple[int, ...]


def binarise(tree: Tree) -> list[Stack]:
    """The tree's spans, children before parents. A repeated label (X over X) counts once."""
    stacks: list[Stack] = []
    path: list[tuple[str, list[int]]] = [("", [])]
    for index, (labels, _, closed) in enumerate(tree.walk()):
        tag = UNTAGGED
        if tree.tags:
            tag, closed = labels.pop(), closed - 1
        path += [(label, []) for label in labels]
        path[-1][1].append(len(stacks))
        stacks.append(Stack([Symbol(tag, "tag")], index, index, ()))
        for _ in range(closed):
            label, children = path.pop()
            phrase, node = Symbol(label, "phrase"), children[0]
            if len(children) == 1 and stacks[node].symbols[-1] != phrase:
                stacks[node].symbols.append(phrase)
            for child in children[1:]:
                symbol = phrase if child == children[-1] else Symbol(label, "part")
                stacks.append(Stack([symbol], stacks[node].start, stacks[child].end, (node, child)))
                node = len(stacks) - 1
            path[-1][1].append(node)
    return stacks


def is_derivable(stacks: Sequence[Stack]) -> bool:
    """Whether no span has more than two unary rules."""
    return all(len(stack.symbols) <= 3 for stack in stacks)


def rules_in(stacks: Sequence[Stack]) -> Iterable[tuple[Symbol, ...]]:
    """Each use of a rule above the tags, as (parent, *children)."""
    for symbols, _, _, children in stacks:
        if children:
            yield symbols[0], stacks[children[0]].symbols[-1], stacks[children[1]].symbols[-1]
        yield from zip(symbols[1:], symbols)
    yield ROOT, stacks[-1].symbols[-1]


class Transcriber:
    """Turns trees into anchored steps of a rule set, and decoded nodes into trees."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._numbers = {symbol: number for number, symbol in enumerate(rules.symbols)}
        for number, (label, role) in enumerate(rules.symbols):
            # Rules that were given by name make no difference between a tag and a phrase.
            if number in rules.tags:
                self._numbers.setdefault(Symbol(label, "tag"), number)
            if role == "part":
                self._numbers.setdefault(Symbol("@" + label, "phrase"), number)
        self._tag_numbers = {symbol: at for at, symbol in enumerate(rules.tags)}
        self._steps = {}
        for index, step in enumerate(rules.steps):
            below = {
                Kind.LEXICAL: (),
                Kind.BINARY: (step.left, step.right),
                Kind.CHAIN: (step.right, step.left),
            }.get(step.kind, (step.left,))
            self._steps[step.kind, step.parent, *below] = index
        self._tagged = any(rules.symbols[tag].label != UNTAGGED for tag in rules.tags)

    def number(self, symbol: Symbol) -> int:
        return self._numbers[symbol]

    def anchors(self, stacks: Sequence[Stack], allowed: np.ndarray) -> np.ndarray:
        """The tree's anchor keys in ascending order; none if the rules cannot derive it.

        ``allowed`` is [words, tags]: whether there is such a lexical rule.
        """
        if not is_derivable(stacks):
            return _NO_ANCHORS
        steps, keys, tops = self._steps, [], list[int]()
        try:
            for symbols, start, end, children in stacks:
                numbers = [self._numbers[symbol] for symbol in symbols]
                if children:
                    step = steps[Kind.BINARY, numbers[0], tops[children[0]], tops[children[1]]]
                    keys.append(anchor_key(start, end, step, stacks[children[0]].end))
                elif allowed[start, self._tag_numbers[numbers[0]]]:
                    keys.append(anchor_key(start, end, steps[Kind.LEXICAL, numbers[0]]))
                else:
                    return _NO_ANCHORS
                if len(numbers) > 1:
                    kind = Kind.UNARY if len(numbers) == 2 else Kind.CHAIN
                    keys.append(anchor_key(start, end, steps[kind, *reversed(numbers)]))
                tops.append(numbers[-1])
            keys.append(anchor_key(0, stacks[-1].end, steps[Kind.ROOT, self._rules.root, tops[-1]]))
        except KeyError:
            return _NO_ANCHORS
        return np.array(sorted(keys), dtype=np.int64)

    def tree(
        self, words: Sequence[str], nodes: Iterable[Sequence[int]], binarised: bool = False
    ) -> Tree:
        """The tree of pre-order (symbol, start, end, is_tag) nodes."""
        brackets, tags = [], []
        for symbol, start, end, is_tag in nodes:
            label, role = self._rules.symbols[symbol]
            if is_tag:
                tags.append(label)
            elif role == "phrase":
                brackets.append((label, start, end))
            elif role == "part" and binarised:
                brackets.append(("@" + label, start, end))
        if not self._tagged:
            return Tree.unchecked(tuple(words), tuple(brackets), None)
        return Tree.unchecked(tuple(words), tuple(brackets), tuple(t or "X" for t in tags))
