"""Reading Penn Treebank brackets, and the styles that other treebanks have made of them."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from treeproj_fast.trees.blocks import Block, Blocks
from treeproj_fast.trees.labels import (
    OUTER_LABELS,
    category,
    is_punctuation,
    plain_tag,
    without_indices,
)
from treeproj_fast.trees.leaves import SAMPLE, Leaves, is_doubtful
from treeproj_fast.trees.nodes import Nodes, read_nodes
from treeproj_fast.trees.source import Skip, Source, located, raise_or_skip
from treeproj_fast.trees.spans import NO_LABEL, Bracket

type Parts = tuple[tuple[str, ...], tuple[Bracket, ...], tuple[str, ...] | None]
"""A tree's words, brackets and tags."""

_HISTORICAL = re.compile(r"\s*\(\s*\(\s*((ID|CODE|META\w*)\s|.*\(ID\s+[^\s()]+\s*\)\s*\)\s*$)")


def parse_tree(text: str, function_tags: bool = False) -> Parts:
    """The one tree in ``text``."""
    found = parse_trees(text.split("\n"), "tree text", function_tags=function_tags)
    trees = [tree for _, tree in found if tree]
    if len(trees) != 1:
        raise ValueError(f"expected one bracketed tree, found {len(trees)}")
    return trees[0]


def parse_trees(
    lines: Iterable[str], path: Source, on_bad: Skip = None, function_tags: bool = False
) -> Iterator[tuple[int, Parts | None]]:
    """Each tree, with the line on which it starts.

    None stands for a broken tree that ``on_bad`` was told of, or a blank line among one-line trees.
    """
    leaves, seen = None, list[Nodes]()
    found, waits = _written_trees(lines, path, on_bad), os.fspath(path) == "-"
    while entry := next(found, None):
        line, tree = entry
        if tree and not leaves and (not waits or is_doubtful(tree)):
            ahead = list(itertools.islice(found, SAMPLE - len(seen)))
            leaves = Leaves([*seen, tree, *(tree for _, tree in ahead if tree)])
            found = itertools.chain(ahead, found)
        elif tree and not leaves:
            seen.append(tree)
            leaves = Leaves(seen) if len(seen) == SAMPLE else None
        parts = None
        try:
            if tree:
                read = leaves.read(tree) if leaves else (tree, tree.is_tagged())
                parts = _assemble(*read, without_indices if function_tags else category)
        except ValueError as error:
            raise_or_skip(located(path, line, str(error)), on_bad)
        yield line, parts


def _written_trees(
    lines: Iterable[str], path: Source, on_bad: Skip
) -> Iterator[tuple[int, Nodes | None]]:
    historical = os.fspath(path).lower().removesuffix(".gz").endswith(".psd")
    blocks, one_a_line = Blocks(lines, path, wary=on_bad is not None), True
    for block in blocks:
        if not block.lines:
            yield from [(block.first, None)] * one_a_line
            continue
        historical = historical or _looks_historical(block)
        try:
            trees = list(read_nodes(block, path, historical))
        except ValueError as error:
            raise_or_skip(str(error), on_bad)
            blocks.resume_after_start(block)
            yield block.first, None
            continue
        one_a_line &= len(block.lines) == 1
        yield from [(tree.line, tree) for tree in trees if tree.words or not historical]


def _looks_historical(block: Block) -> bool:
    text = " ".join(block.lines)
    return ("ID" in text or "CODE" in text) and bool(_HISTORICAL.match(text))


def _assemble(tree: Nodes, tagged: bool, cleaned: Callable[[str], str]) -> Parts:
    words, parents, labels, last = tree.words, tree.parents, tree.labels, len(tree.words) - 1
    if not words:
        raise ValueError("the tree has no words")
    preterminals = set(parents) if tagged else ()
    nodes = [
        (label, start, end)
        for node, (label, start, end) in enumerate(zip(labels, tree.starts, tree.ends))
        if start <= end and node not in preterminals
    ]
    tag_of = without_indices if tree.historical else plain_tag
    tags = tuple([tag_of(labels[node]) for node in parents]) if tagged else None
    if tags and len(nodes) > 1 and nodes[0][0] == "VROOT":  # TIGER hangs punctuation on the root
        label, start, end = nodes[1]
        if all(
            is_punctuation(words[at], tags[at]) for at in (*range(start), *range(end + 1, last + 1))
        ):
            nodes[1] = label, 0, last
    outer = 0
    while outer < len(nodes) and nodes[outer][0] in OUTER_LABELS:
        below = nodes[outer + 1][1:] if outer + 1 < len(nodes) else (0, 0) if tagged else None
        if below != (0, last):
            # It alone holds its children together, so it stays.
            nodes[outer] = (nodes[outer][0] or "ROOT", 0, last)
            break
        outer += 1
    brackets: list[Bracket] = [(cleaned(label), i, j) for label, i, j in nodes[outer:]]
    if not all(labels[node] for node in parents) or not all(label for label, _, _ in brackets):
        raise ValueError("a bracket has no label; write (X (X the cat) sat), not ((the cat) sat)")
    if not brackets and labels[parents[0]] == NO_LABEL:
        return tuple(words), ((NO_LABEL, 0, last),), None
    return tuple(words), tuple(brackets), tags
