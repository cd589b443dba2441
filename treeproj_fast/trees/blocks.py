"""Cuts a file of bracketed trees into runs of lines that each hold whole trees."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from treeproj_fast.trees.labels import OUTER_LABELS
from treeproj_fast.trees.source import Source, located

_COMMENT_MARKS = ("#", "*x*", ";;")
_COMMENT_OPENS, _COMMENT_CLOSES = ("/*", "/~*"), re.compile(r"\*~?/")
_TRAILING_COMMENT = re.compile(r"(?<=\))\s*/\*.*\*/\s*$")
_OUTER = re.compile(rf"\(({'|'.join(OUTER_LABELS)})\s*\(|\(({'|'.join(OUTER_LABELS[1:])})\s*$")
_TIGER = re.compile(r"\(\$\(\s+(\((?=\))|\)(?=\)))?")
_SPELLED = {"(": "-LRB-", ")": "-RRB-", None: ""}


class Block(NamedTuple):
    """A blank line between trees has no ``lines``."""

    first: int
    lines: list[str]


class Blocks:
    """A ``wary`` reader ends a tree of several lines only where its indentation ends, so that the
    rest of one that closes too soon is not taken for more trees."""

    def __init__(self, lines: Iterable[str], path: Source, wary: bool) -> None:
        self._rows, self._returned = enumerate(lines, 1), deque[tuple[int, str]]()
        self._path, self._wary = path, wary

    def __iter__(self) -> Iterator[Block]:
        header, has_trees = 0, False
        while row := self._next():
            number, line = row
            text = line.strip()
            if not text:
                yield Block(number, [])
            elif text.startswith(_COMMENT_OPENS):
                self._skip_comment(number, text[2:])
            elif text.startswith(_COMMENT_MARKS):
                continue
            elif not has_trees and _is_header(text):
                header = header or number
            else:
                has_trees = True
                yield Block(number, self._tree(line))
        if header and not has_trees:
            fault = "expected a bracketed tree, found only text"
            raise ValueError(located(self._path, header, fault))

    def resume_after_start(self, broken: Block) -> None:
        """A tree that lacks a ')' takes in those after it, so they are read again."""
        lines = broken.lines
        starts = [at for at, line in enumerate(lines) if at and line.startswith("(")]
        at = next((at for at in starts if not lines[at - 1].strip()), [*starts, len(lines)][0])
        while not lines[at - 1].strip():
            at -= 1
        self._returned.extendleft(reversed(list(enumerate(lines[at:], broken.first + at))))

    def _next(self) -> tuple[int, str] | None:
        return self._returned.popleft() if self._returned else next(self._rows, None)

    def _skip_comment(self, first: int, text: str) -> None:
        number = first
        while not (end := _COMMENT_CLOSES.search(text)):
            if not (row := self._next()):
                raise ValueError(
                    located(self._path, first, "the comment that starts here has no end")
                )
            number, text = row
        if rest := text[end.end() :].strip():
            self._returned.appendleft((number, rest))

    def _tree(self, line: str) -> list[str]:
        """``\\)`` is a bracket in a word, unless the tree balances only if the word ends there."""
        lines, depth, escapes, last = list[str](), 0, 0, ""
        while True:
            if "$(" in line:
                line = _TIGER.sub(lambda match: f"($-LRB- {_SPELLED[match[1]]}", line)
            if "*/" in line:
                line = _TRAILING_COMMENT.sub("", line)
            depth += line.count("(") - line.count(")")
            if "\\" in line:
                own = line.count("\\)") - line.count("\\(")
                depth, escapes = depth + own, escapes + own
            lines.append(line)
            last = line.rstrip() or last
            is_held = self._wary and len(lines) > 1 and lines[0].startswith("(")
            if not (depth > 0 or is_held) or not (row := self._next()):
                break
            line = row[1]
            if depth <= 0:
                has_ended = not (line[:1].isspace() and line.strip())
            elif has_ended := line.startswith("(") and last.endswith(")"):
                has_ended = depth == escapes or bool(_OUTER.match(line))
            if has_ended:
                self._returned.appendleft(row)
                break
        if depth:
            return lines
        return [line.replace("\\(", "-LRB-").replace("\\)", "-RRB-") for line in lines]


def _is_header(line: str) -> bool:
    """Prose may hold parentheses, but not those of a tree that has lost its start."""
    return not line.startswith("(") and "))" not in line and line.count("(") == line.count(")")
