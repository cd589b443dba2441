"""Reading Penn Treebank brackets."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from treeproj_fast.trees.source import Source, located
from treeproj_fast.trees.spans import NO_LABEL, Bracket
from treeproj_fast.trees.words import unescape

type Parts = tuple[tuple[str, ...], tuple[Bracket, ...], tuple[str, ...] | None]
"""A tree's words, brackets and tags."""

OUTER_LABELS = ("", "ROOT", "TOP")
_EMPTY_ELEMENT = "-NONE-"
_COMMENT_MARKS = ("#", "*x*")
_CATEGORY = re.compile(r"-.*|.[^-=]*|")
_TYPOGRAPHIC_SPACE = re.compile(r"[^\S \t]")
_PRETERMINAL = re.compile(rf"(\((?!{NO_LABEL}\s)[^\s()]+[ \t]+)([^ \t()]+)(?=[ \t]*\))")


@lru_cache(maxsize=4096)
def _category(label: str) -> str:
    """``NP`` for ``NP-SBJ-1`` or ``NP=2``; labels such as ``-LRB-`` stay whole."""
    return _CATEGORY.findall(label)[0]


def _is_header(line: str) -> bool:
    """Prose may hold parentheses, but not those of a tree that has lost its start."""
    return not line.startswith("(") and "))" not in line and line.count("(") == line.count(")")


def parse_tree(text: str) -> Parts:
    """The one tree in ``text``."""
    trees = [tree for _, tree in parse_trees(text.split("\n"), "tree text")]
    if len(trees) != 1:
        raise ValueError(f"expected one bracketed tree, found {len(trees)}")
    return trees[0]


def parse_trees(lines: Iterable[str], path: Source) -> Iterator[tuple[int, Parts]]:
    """Each tree, with the line on which it starts."""
    words: list[str] = []
    labels: list[str] = []  # of the tree's nodes in pre-order, as are starts and ends
    starts: list[int] = []
    ends: list[int] = []
    parents: list[int] = []  # the node directly above each word
    open_nodes: list[int] = []
    first_line = header_line = 0
    for number, line in enumerate(lines, 1):
        if not open_nodes:
            line = line.strip()
            if not line or line.startswith(_COMMENT_MARKS):
                continue
            if not first_line and _is_header(line):
                header_line = header_line or number
                continue
        if not line.isascii() and _TYPOGRAPHIC_SPACE.search(line):
            # A tagged word may hold a thin or no-break space, as some in CRAFT do.
            line = _PRETERMINAL.sub(lambda match: match[1] + "_".join(match[2].split()), line)
        for token in line.replace("(", " (").replace(")", " ) ").split():
            if token[0] == "(":
                if not open_nodes:
                    first_line = number
                open_nodes.append(len(labels))
                labels.append(token[1:])
                starts.append(len(words))
                ends.append(-1)
            elif not open_nodes:
                fault = "one ')' too many" if token == ")" else f"{token!r} is outside any tree"
                raise ValueError(located(path, number, fault))
            elif token == ")":
                node = open_nodes.pop()
                ends[node] = len(words) - 1
                childless = starts[node] > ends[node] and node == len(labels) - 1
                if childless and labels[node] != _EMPTY_ELEMENT:
                    fault = f"({labels[node]}) is empty; as words, brackets are -LRB- and -RRB-"
                    raise ValueError(located(path, number, fault))
                if not open_nodes:
                    try:
                        tree = _assemble(words, parents, labels, starts, ends)
                    except ValueError as error:
                        raise ValueError(located(path, first_line, str(error))) from None
                    yield first_line, tree
                    words, parents, labels, starts, ends = [], [], [], [], []
            else:
                node = open_nodes[-1]
                if not labels[node] and node == len(labels) - 1:
                    labels[node] = token  # "( NP", with a space
                elif labels[node] != _EMPTY_ELEMENT:
                    words.append(unescape(token))
                    parents.append(node)
    if open_nodes:
        raise ValueError(located(path, first_line, "the tree that starts here lacks a ')'"))
    if header_line and not first_line:
        raise ValueError(located(path, header_line, "expected a bracketed tree, found only text"))


def _assemble(
    words: list[str], parents: list[int], labels: list[str], starts: list[int], ends: list[int]
) -> Parts:
    if not words:
        raise ValueError("the tree has no words")
    last = len(words) - 1
    # A tree is tagged when each word has a node to itself.
    tagged = all(starts[node] == ends[node] for node in parents)
    preterminals = set(parents) if tagged else ()
    nodes = [
        (label, start, end)
        for node, (label, start, end) in enumerate(zip(labels, starts, ends))
        if start <= end and node not in preterminals
    ]
    outer = 0
    while outer < len(nodes) and nodes[outer][0] in OUTER_LABELS:
        below = nodes[outer + 1][1:] if outer + 1 < len(nodes) else (0, 0) if tagged else None
        if below != (0, last):
            # It alone holds its children together, so it stays.
            nodes[outer] = (nodes[outer][0] or "ROOT", 0, last)
            break
        outer += 1
    brackets: list[Bracket] = [(_category(label), i, j) for label, i, j in nodes[outer:]]
    if not all(labels[node] for node in parents) or not all(label for label, _, _ in brackets):
        raise ValueError("a bracket has no label; write (X (X the cat) sat), not ((the cat) sat)")
    if not brackets and labels[parents[0]] == NO_LABEL:
        return tuple(words), ((NO_LABEL, 0, last),), None
    tags = tuple([labels[node] for node in parents]) if tagged else None
    return tuple(words), tuple(brackets), tags
