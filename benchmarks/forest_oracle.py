"""The most accurate tree that pruning leaves, which bounds what any grammar could find there."""

import itertools
from collections.abc import Sequence

import torch

from treeproj_fast.grammar import Grammar, Pruning
from treeproj_fast.grammar.parser.candidates import prune
from treeproj_fast.grammar.rules.ruleset import Kind, anchor_of
from treeproj_fast.trees import Tree


@torch.no_grad()
def best_in_forest(grammar: Grammar, gold: Sequence[Tree], pruning: Pruning) -> list[Tree]:
    """Each right bracket or tag scores 1, and each wrong one -1."""
    rules, found = grammar.rules, []

    def score(key: int, tree: Tree, right: set[tuple[str, int, int]]) -> int:
        start, end, number, _ = anchor_of(key)
        step, total = rules.steps[number], 0
        for symbol in (step.parent, step.right)[: 1 + (step.kind == Kind.CHAIN)]:
            label, role = rules.symbols[symbol]
            if role in ("phrase", "tag"):
                is_right = (
                    (label, start, end) in right if role == "phrase" else tree.tags[start] == label
                )
                total += 1 if is_right else -1
        return total

    for trees in itertools.batched(gold, 64):
        tokens = grammar.encode([tree.words for tree in trees])
        anchors = prune(grammar.pcfg, tokens, pruning, grammar.device)
        forests = grammar.forests(tokens, rivals=anchors, name_edges=True)
        scores = [
            score(key, tree, right) if key >= 0 else 0
            for tree, keys in zip(trees, forests.edge_anchors())
            for right in [set(tree.brackets)]
            for key in keys.tolist()
        ]
        best = forests.best(torch.tensor(scores, dtype=torch.float32, device=grammar.device))
        for tree, (nodes, _) in zip(trees, best):
            found.append(
                grammar.transcriber.tree(tree.words, nodes)
                if nodes
                else grammar.parse([tree.words])[0]
            )
    return found
