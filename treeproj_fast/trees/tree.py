"""The constituency tree, stored flat so that no operation recurses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treeproj_fast.trees.bracketed import parse_tree
from treeproj_fast.trees.drawing import draw_svg, draw_text
from treeproj_fast.trees.labels import OUTER_LABELS
from treeproj_fast.trees.spans import NO_LABEL, Bracket, Span
from treeproj_fast.trees.words import escape

if TYPE_CHECKING:
    import nltk


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Tree:
    """Words, the phrasal nodes over them and, optionally, a tag for each word.

    ``brackets`` holds ``(label, start, end)`` in pre-order, with inclusive ends. A unary chain is
    consecutive entries. Preterminals are in ``tags``, not in ``brackets``.
    """

    words: tuple[str, ...]
    brackets: tuple[Bracket, ...]
    tags: tuple[str, ...] | None

    def __init__(
        self, words: Iterable[str], brackets: Iterable[Bracket], tags: Iterable[str] | None = None
    ) -> None:
        self._fill(
            tuple(words),
            tuple([(label, start, end) for label, start, end in brackets]),
            None if tags is None else tuple(tags),
        )
        self._check()

    def _fill(
        self, words: tuple[str, ...], brackets: tuple[Bracket, ...], tags: tuple[str, ...] | None
    ) -> Tree:
        object.__setattr__(self, "words", words)
        object.__setattr__(self, "brackets", brackets)
        object.__setattr__(self, "tags", tags)
        return self

    def _check(self) -> None:
        count = len(self.words)
        if not count or not all(self.words):
            raise ValueError("a tree needs at least one word, and no word may be empty")
        if self.tags is not None and len(self.tags) != count:
            raise ValueError(f"{len(self.tags)} tags for {count} words")
        if count == 1 and self.tags and not self.brackets:
            return
        if not self.brackets or self.brackets[0][1:] != (0, count - 1):
            raise ValueError(f"the first bracket must cover all the words, (0, {count - 1})")
        open_ends, previous_start = [count - 1], 0
        for label, start, end in self.brackets:
            while open_ends and open_ends[-1] < start:
                open_ends.pop()
            if not (open_ends and previous_start <= start <= end <= open_ends[-1]):
                raise ValueError(
                    f"bracket {(label, start, end)} is out of range, crosses another "
                    "or is not in pre-order"
                )
            open_ends.append(end)
            previous_start = start

    @classmethod
    def unchecked(
        cls, words: tuple[str, ...], brackets: tuple[Bracket, ...], tags: tuple[str, ...] | None
    ) -> Tree:
        """A tree from tuples that are already known to form one."""
        return object.__new__(cls)._fill(words, brackets, tags)

    @classmethod
    def from_spans(cls, words: Iterable[str], spans: Iterable[Span]) -> Tree:
        """An untagged tree from pre-order ``(i, j)`` pairs, all labelled ``X``. Checks nothing."""
        words = tuple(words)
        brackets = tuple([(NO_LABEL, start, end) for start, end in spans])
        return cls.unchecked(words, brackets or ((NO_LABEL, 0, len(words) - 1),), None)

    @staticmethod
    def from_string(text: str, function_tags: bool = False) -> Tree:
        """Read one bracketed tree, cleaned as ``read_trees`` cleans it."""
        return Tree.unchecked(*parse_tree(text, function_tags))

    @staticmethod
    def from_nltk(tree: nltk.Tree) -> Tree:
        """Convert an ``nltk.Tree``, cleaned as ``read_trees`` cleans it."""
        tokens: list[str] = []
        pending: list[Any] = [tree]
        while pending:
            node = pending.pop()
            if node is None:
                tokens.append(")")
            elif isinstance(node, str):
                tokens.append(escape(node))
            elif isinstance(node, list):
                tokens.append("(" + escape(str(node.label())))  # type: ignore[attr-defined]
                pending += [None, *reversed(node)]
            else:
                raise ValueError(f"the leaves of a tree must be strings, not {node!r}")
        return Tree.from_string(" ".join(tokens))

    def to_nltk(self) -> nltk.Tree:
        """The same tree as an ``nltk.Tree``."""
        import nltk

        path: list[Any] = [[]]
        for labels, word, closed in self.walk():
            for label in labels:
                node = nltk.Tree(label, [])
                path[-1].append(node)
                path.append(node)
            path[-1].append(word)
            del path[len(path) - closed :]
        return path[0][0]

    def walk(self) -> Iterator[tuple[list[str], str, int]]:
        """For each word: the labels that open before it (tag last), it, and how many then close."""
        opened: list[list[str]] = [[] for _ in self.words]
        closed = [0] * len(self.words)
        for label, start, end in self.brackets:
            opened[start].append(label)
            closed[end] += 1
        for index, tag in enumerate(self.tags or ()):
            opened[index].append(tag)
            closed[index] += 1
        return zip(opened, self.words, closed)

    def spans(self) -> set[Span]:
        """The ``(i, j)`` of every bracket over two words or more."""
        return {(start, end) for _, start, end in self.brackets if end > start}

    def right_binarised(self) -> Tree:
        """Turn each ``(A b c d)`` into ``(A b (@A c d))``. Unary chains stay."""
        brackets: list[Bracket] = []
        path: list[Bracket] = []
        position = 0
        for index in range(len(self.words)):
            while path and path[-1][2] < index:
                path.pop()
            first = position
            while position < len(self.brackets) and self.brackets[position][1] == index:
                position += 1
            opening = self.brackets[first:position]
            if path:
                label, _, parent_end = path[-1]
                if (opening[0][2] if opening else index) < parent_end:
                    brackets.append(("@" + label.removeprefix("@"), index, parent_end))
            brackets += opening
            path += opening
        return Tree.unchecked(self.words, tuple(brackets), self.tags)

    def rooted(self) -> Tree:
        """Under one ``ROOT``, as parsers write their trees."""
        below = self.brackets[bool(self.brackets) and self.brackets[0][0] in OUTER_LABELS :]
        return Tree.unchecked(self.words, (("ROOT", 0, len(self) - 1), *below), self.tags)

    def draw(self) -> str:
        """The tree as a picture in text, to print."""
        return draw_text(self.walk())

    def svg(self) -> str:
        """The tree as an SVG image, which is also how a notebook shows it."""
        return draw_svg(self.walk())

    _repr_svg_ = svg

    def __len__(self) -> int:
        return len(self.words)

    def __str__(self) -> str:
        tokens = []
        for labels, word, closed in self.walk():
            for label in labels:
                tokens.append("(" + escape(label))
            tokens.append(escape(word) + ")" * closed)
        return " ".join(tokens)

    def __repr__(self) -> str:
        return f"Tree.from_string({str(self)!r})"
