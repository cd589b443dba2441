"""A bracketed tree's nodes as they were written, less what holds no word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from treeproj_fast.trees.blocks import Block
from treeproj_fast.trees.labels import ANNOTATIONS, EMPTY_ELEMENT, is_all_punctuation, is_trace
from treeproj_fast.trees.source import Source, located
from treeproj_fast.trees.spans import NO_LABEL
from treeproj_fast.trees.words import unescape

_TYPOGRAPHIC_SPACE = re.compile(r"[^\S \t]")
_PRETERMINAL = re.compile(rf"(\((?!{NO_LABEL}\s)[^\s()]+[ \t]+)([^ \t()]+)(?=[ \t]*\))")


@dataclass(slots=True)
class Nodes:
    """``labels``, ``starts`` and ``ends`` are in pre-order. An empty node ends before it starts."""

    line: int
    historical: bool
    words: list[str] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the node directly above each word
    labels: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def is_tagged(self) -> bool:
        """Whether each word has a node to itself."""
        starts, ends = self.starts, self.ends
        return all(starts[node] == ends[node] for node in self.parents)

    def leaves(self) -> dict[int, list[str]] | None:
        """The words under each node that has any; None if such a node also holds another's."""
        found: dict[int, list[str]] = {}
        for word, node in zip(self.words, self.parents):
            found.setdefault(node, []).append(word)
        alone = all(len(own) == self.ends[at] - self.starts[at] + 1 for at, own in found.items())
        return found if alone else None

    def with_words(self, words: dict[int, str]) -> "Nodes":
        """With one word in place of those under each of ``leaves``."""
        place = {node: at for at, node in enumerate(words)}
        places = [*map(place.__getitem__, self.parents), len(words)]
        starts = [places[start] for start in self.starts]
        ends = [places[end + 1] - 1 for end in self.ends]
        parts = list(words.values()), list(words), self.labels, starts, ends
        return Nodes(self.line, self.historical, *parts)


def read_nodes(block: Block, path: Source, historical: bool) -> Iterator[Nodes]:
    silent = ANNOTATIONS if historical else (EMPTY_ELEMENT,)
    open_nodes: list[int] = []
    silent_from = 0  # the depth of the outermost open node that holds no words
    for number, line in enumerate(block.lines, block.first):
        if not line.isascii() and _TYPOGRAPHIC_SPACE.search(line):
            # A tagged word may hold a thin or no-break space, as some in CRAFT do.
            line = _PRETERMINAL.sub(lambda match: match[1] + "_".join(match[2].split()), line)
        for token in line.replace("(", " (").replace(")", " ) ").split():
            if token[0] == "(":
                if not open_nodes:
                    tree = Nodes(number, historical)
                    words, labels, starts, ends = tree.words, tree.labels, tree.starts, tree.ends
                    parents = tree.parents
                open_nodes.append(len(labels))
                labels.append(label := token[1:])
                starts.append(len(words))
                ends.append(-1)
                is_bare = True
                if label in silent and not silent_from:
                    silent_from = len(open_nodes)
            elif not open_nodes:
                fault = "one ')' too many" if token == ")" else f"{token!r} is outside any tree"
                raise ValueError(located(path, number, fault))
            elif token == ")":
                node = open_nodes.pop()
                if is_bare and not silent_from:
                    if not (label and is_all_punctuation(label)):
                        fault = f"({label}) is empty; as words, brackets are -LRB- and -RRB-"
                        raise ValueError(located(path, number, fault))
                    words.append(unescape(label))  # "(.)" is its own tag
                    parents.append(node)
                ends[node], is_bare = len(words) - 1, False
                if silent_from > len(open_nodes):
                    silent_from = 0
                if not open_nodes:
                    yield tree
            elif is_bare and not label:
                labels[-1] = label = token  # "( NP", with a space
                if label in silent and not silent_from:
                    silent_from = len(open_nodes)
            else:
                node, is_bare = open_nodes[-1], False
                if not (
                    silent_from or (token[0] in "*0" and is_trace(token, labels[node], historical))
                ):
                    words.append(unescape(token))
                    parents.append(node)
    if open_nodes:
        raise ValueError(located(path, tree.line, "the tree that starts here lacks a ')'"))
