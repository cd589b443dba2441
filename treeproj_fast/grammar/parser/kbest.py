"""The k best parses among scored, anchored steps (Huang and Chiang 2005, Algorithm 3)."""

import heapq
from typing import NamedTuple

import numpy as np

from treeproj_fast.grammar.rules.ruleset import Kind, RuleSet, anchor_key, anchor_of


class Derivation(NamedTuple):
    """A subtree. Parses share theirs, so ``id`` tells equal ones."""

    score: float
    anchor: int | None  # None passes its one child up unchanged
    children: tuple["Derivation", ...]


class _Node:
    """A symbol over a span, before or after its unary chain."""

    __slots__ = ("arcs", "expanded", "found", "frontier", "seen")

    def __init__(self) -> None:
        self.arcs: list[tuple[float, int | None, tuple[_Node, ...]]] = []
        self.frontier: list[tuple[float, int, tuple[int, ...]]] = []
        self.found: list[Derivation] = []
        self.seen: set[tuple[int, tuple[int, ...]]] = set()
        # The latest derivation's arc and ranks, until its neighbours are on the frontier.
        self.expanded: tuple[int, tuple[int, ...]] | None = None

    def add(self, score: float, anchor: int | None, children: tuple["_Node", ...]) -> None:
        self.arcs.append((score, anchor, children))
        self.offer(len(self.arcs) - 1, (0,) * len(children))

    def offer(self, arc: int, ranks: tuple[int, ...]) -> None:
        score, _, children = self.arcs[arc]
        for child, rank in zip(children, ranks):
            score += child.found[rank].score
        heapq.heappush(self.frontier, (-score, arc, ranks))

    def take(self) -> None:
        cost, arc, ranks = heapq.heappop(self.frontier)
        _, anchor, children = self.arcs[arc]
        below = tuple([child.found[rank] for child, rank in zip(children, ranks)])
        self.found.append(Derivation(-cost, anchor, below))
        self.expanded = arc, ranks

    def may_grow_to(self, count: int) -> bool:
        return len(self.found) < count and bool(self.expanded or self.frontier)


def k_best(rules: RuleSet, anchors: np.ndarray, scores: np.ndarray, count: int) -> list[Derivation]:
    """Up to ``count`` parses by their summed scores, the best first. ``anchors`` ascends."""
    root = _best_derivations(rules, anchors, scores)
    if root is None:
        return []
    pending = [(root, count)]
    while pending:
        node, wanted = pending[-1]
        if not node.may_grow_to(wanted):
            pending.pop()
        elif node.expanded is None:
            node.take()
        else:
            arc, ranks = node.expanded
            needs = [(child, rank + 2) for child, rank in zip(node.arcs[arc][2], ranks)]
            if short := [need for need in needs if need[0].may_grow_to(need[1])]:
                pending += short
                continue
            for side, (child, size) in enumerate(needs):
                neighbour = (*ranks[:side], size - 1, *ranks[side + 1 :])
                if len(child.found) >= size and (arc, neighbour) not in node.seen:
                    node.seen.add((arc, neighbour))
                    node.offer(arc, neighbour)
            node.expanded = None
    return root.found


def _best_derivations(rules: RuleSet, anchors: np.ndarray, scores: np.ndarray) -> _Node | None:
    by_span: dict[tuple[int, int], list[tuple[int, int, int, float]]] = {}
    columns = (array.tolist() for array in (anchors, scores, *anchor_of(anchors)))
    for key, score, start, end, step, split in zip(*columns):
        by_span.setdefault((start, end), []).append((key, step, split, score))
    tops: dict[tuple[int, int, int], _Node] = {}
    root = _Node()
    for (start, end), steps in by_span.items():
        bases: dict[int, _Node] = {}
        own: dict[int, _Node] = {}
        for key, step, split, score in steps:
            parent, kind, left, right, *_ = rules.steps[step]
            if kind == Kind.LEXICAL:
                bases.setdefault(parent, _Node()).add(score, key, ())
            elif kind == Kind.BINARY:
                first, second = tops.get((start, split, left)), tops.get((split + 1, end, right))
                if first and second:
                    node = bases.get(parent) or bases.setdefault(parent, _Node())
                    node.add(score, key, (first, second))
        for symbol, base in bases.items():
            base.take()
            own.setdefault(symbol, _Node()).add(0.0, None, (base,))
        for key, step, _, score in steps:
            parent, kind, left, *_ = rules.steps[step]
            if kind in (Kind.UNARY, Kind.CHAIN) and left in bases:
                own.setdefault(parent, _Node()).add(score, key, (bases[left],))
        for symbol, top in own.items():
            top.take()
            tops[start, end, symbol] = top
        for key, step, _, score in steps:
            if rules.steps[step].kind == Kind.ROOT and (child := own.get(rules.steps[step].left)):
                root.add(score, key, (child,))
    return root if root.arcs else None


def nodes_of(rules: RuleSet, parse: Derivation) -> list[list[int]]:
    """As ``Best`` has them."""
    nodes, pending = [], [parse]
    while pending:
        subtree = pending.pop()
        pending += reversed(subtree.children)
        if subtree.anchor is not None:
            start, end, number, _ = anchor_of(subtree.anchor)
            step = rules.steps[number]
            nodes.append([step.parent, start, end, step.kind == Kind.LEXICAL])
            if step.kind == Kind.CHAIN:
                nodes.append([step.right, start, end, False])
    return nodes


def subtrees(parses: list[Derivation]) -> list[Derivation]:
    """The distinct subtrees of some parses, children before parents."""
    done: dict[int, Derivation] = {}
    pending = [(parse, False) for parse in reversed(parses)]
    while pending:
        derivation, ready = pending.pop()
        if ready:
            done[id(derivation)] = derivation
        elif id(derivation) not in done:
            pending += [(derivation, True), *[(child, False) for child in derivation.children]]
    return list(done.values())


def within_constituents(
    rules: RuleSet, anchors: np.ndarray, parses: list[Derivation]
) -> np.ndarray:
    """The anchors that build a symbol over a span where one of the parses has it."""

    def constituents(keys: np.ndarray) -> np.ndarray:
        start, end, step, _ = anchor_of(keys)
        return anchor_key(start, end, rules.step_table.numpy()[step, 0].astype(np.int64))

    used = [subtree.anchor for subtree in subtrees(parses) if subtree.anchor is not None]
    return anchors[np.isin(constituents(anchors), constituents(np.array(used, dtype=np.int64)))]
