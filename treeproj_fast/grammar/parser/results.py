"""What a parser gives back, made from the nodes that decoding found."""

from typing import NamedTuple

import torch
from torch import Tensor

from treeproj_fast.grammar.inference.interface import Best
from treeproj_fast.grammar.parser.given import Required
from treeproj_fast.grammar.parser.ranking import Ranked
from treeproj_fast.grammar.parser.vectors import Nodes
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import RuleSet
from treeproj_fast.trees import Tree


class Parse(NamedTuple):
    tree: Tree
    score: float  # the log product of posteriors, a member on average; for a CVG, its score
    last_resort: bool  # the grammar has no tree for these words, so this one is flat


class LatentParse(NamedTuple):
    """A ``Parse``, and its nodes' posterior mean vectors. A last resort has none."""

    tree: Tree
    score: float
    last_resort: bool
    nodes: list[tuple[str, int, int]]  # phrases and tags, in pre-order
    vectors: Tensor  # [nodes, members, d]


class Analysis(NamedTuple):
    parses: list[Parse]  # the best first
    brackets: list[tuple[str, int, int, float]]  # the best tree's, each with its posterior


def brackets_of(rules: RuleSet, found: Ranked) -> list[tuple[str, int, int, float]]:
    nodes = found.parses[0].nodes if found.parses else ()
    return [
        (rules.symbols[symbol].label, start, end, posterior)
        for (symbol, start, end, is_tag), posterior in zip(nodes, found.posteriors)
        if rules.symbols[symbol].role == "phrase" and not is_tag
    ]


def with_vectors(
    rules: RuleSet, parse: Parse, nodes: Nodes, vectors: Tensor, binarised: bool
) -> LatentParse:
    """``vectors`` has a row for each of the ``nodes``; those that the tree shows are kept."""
    kept, shown = [], []
    for at, (symbol, start, end, _) in enumerate(nodes):
        label, role = rules.symbols[symbol]
        if role in ("phrase", "tag") or (role == "part" and binarised):
            kept.append(at)
            shown.append(("@" * (role == "part") + label, start, end))
    return LatentParse(*parse, shown, vectors[torch.tensor(kept, dtype=torch.long)])


def last_resort(pcfg: Pcfg, tag_scores: Tensor, required: list[Required]) -> Best:
    """Each word's likeliest tag and the required brackets, under the commonest root symbol."""
    rules, last = pcfg.rules, len(tag_scores) - 1
    roots = [at for at, rule in enumerate(rules.rules) if rule.parent == rules.root]
    top = rules.rules[max(roots, key=lambda at: float(pcfg.weights[at]))].children[0]
    phrases = [[top if symbol is None else symbol, i, j, 0] for symbol, i, j in required]
    phrases.sort(key=lambda node: (node[1], -node[2]))
    if not phrases or phrases[0][1:3] != [0, last]:
        phrases.insert(0, [top, 0, last, 0])
    tags = enumerate(tag_scores.argmax(1).tolist())
    return Best([*phrases, *([rules.tags[tag], at, at, 1] for at, tag in tags)])
