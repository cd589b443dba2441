"""Trees drawn as text and as SVG, from one layout."""

import html
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

type Walk = Iterable[tuple[list[str], str, int]]
"""A tree as ``Tree.walk`` gives it."""

_GAP = 2  # columns between words
_COLUMN_PIXELS, _LEVEL_PIXELS, _FONT_PIXELS = 9, 36, 14
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class _Node:
    text: str
    left: int  # the first column of its words
    children: list["_Node"] = field(default_factory=list)
    centre: int = 0
    start: int = 0  # the first column of its text
    height: int = 0  # words are at 0


def xml_safe(text: str) -> str:
    """U+FFFD for each control character and for whatever else XML cannot hold, even escaped."""
    return _NOT_IN_XML.sub("\ufffd", text)


def _width(text: str) -> int:
    return sum(
        0
        if unicodedata.category(character) in ("Mn", "Me", "Cf")
        else 1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
    )


def _layout(walk: Walk) -> tuple[list[_Node], int]:
    """The nodes, children first, and the width. A node's text stays within its words' columns."""
    nodes: list[_Node] = []
    path: list[_Node] = []
    column = 0
    for labels, word, closed in walk:
        path += [_Node(text, column) for text in (*labels, word)]
        # A word is as wide as the widest of the labels over it alone.
        alone = path[-1 - min(closed, len(labels)) :]
        right = column + max(1, *(_width(node.text) for node in alone))
        for _ in range(closed + 1):
            node = path.pop()
            width = _width(node.text)
            right = max(right, node.left + width)
            if node.children:
                node.centre = (node.children[0].centre + node.children[-1].centre) // 2
                node.height = 1 + max(child.height for child in node.children)
            else:
                node.centre = (column + right - 1) // 2
            node.start = max(node.left, min(node.centre - (width - 1) // 2, right - width))
            if path:
                path[-1].children.append(node)
            nodes.append(node)
        column = right + _GAP
    return nodes, column - _GAP


def draw_text(walk: Walk) -> str:
    """The tree in box-drawing characters, root on top."""
    nodes, width = _layout(walk)
    rows = [[" "] * width for _ in range(2 * nodes[-1].height + 1)]  # from the bottom up
    for node in nodes:
        if node.children:
            bar = rows[2 * node.height - 1]
            first, last = node.children[0].centre, node.children[-1].centre
            bar[first:last] = "─" * (last - first)
            for child in node.children:
                bar[child.centre] = "┬"
                for row in rows[2 * child.height + 1 : 2 * node.height - 1]:
                    row[child.centre] = "│"
            bar[first], bar[last] = "┌", "┐"
            bar[node.centre] = "│" if first == last else "┼" if bar[node.centre] == "┬" else "┴"
        # One cell holds the text, and the others that it covers hold nothing.
        cells = _width(node.text)
        covered = [node.text] + [""] * (cells - 1) if cells else [node.text + " "]
        rows[2 * node.height][node.start : node.start + len(covered)] = covered
    return "\n".join("".join(row).rstrip() for row in reversed(rows))


def draw_svg(walk: Walk) -> str:
    """The tree as a self-contained SVG image, in the page's text colour."""
    nodes, columns = _layout(walk)

    def x(column: float) -> float:
        return (column + 1) * _COLUMN_PIXELS

    def y(node: _Node) -> int:
        return (nodes[-1].height - node.height) * _LEVEL_PIXELS + _FONT_PIXELS + 2

    lines, texts = [], []
    for node in nodes:
        for child in node.children:
            below = y(node) + _LEVEL_PIXELS - _FONT_PIXELS
            lines.append(
                f"M{x(node.centre + 0.5)} {y(node) + 4}L{x(child.centre + 0.5)} {below}"
                f"V{y(child) - _FONT_PIXELS}"
            )
        text = html.escape(xml_safe(node.text))
        middle = x(node.start + _width(node.text) / 2)
        texts.append(f'<text x="{middle}" y="{y(node)}">{text}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{x(columns + 1)}" '
        f'height="{y(nodes[0]) + 8}" font-family="monospace" font-size="{_FONT_PIXELS}" '
        'text-anchor="middle" fill="currentColor">'
        f'<path d="{"".join(lines)}" fill="none" stroke="currentColor"/>{"".join(texts)}</svg>'
    )
