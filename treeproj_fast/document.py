"""A self-contained HTML page. All text is escaped here, and the page may load and run nothing."""

from __future__ import annotations

import base64
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("svg", "pdf", "png")

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { border-bottom: 1px solid #d0d7de; margin-top: 2.5rem }
figure { margin: 1.5rem 0 } figcaption { color: #57606a; font-size: 13px }
figure div { display: flex; flex-wrap: wrap; align-items: center; gap: 1rem }
img { max-width: 100%; min-width: 0 } img:not(:only-child) { flex: 1 1 20rem; width: 20rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: 13px }
th, td { padding: 3px 10px; border-bottom: 1px solid #e4e8ec; text-align: left }
td.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
nav a { display: inline-block; padding: 0 .4rem; background: #f6f8fa; text-decoration: none }
.key { background: #eef6ff; border-left: 4px solid #1f77b4; padding: .6rem 1rem }
</style>"""


class Document:
    def __init__(self, title: str, format: str) -> None:
        if format not in FIGURE_FORMATS:
            raise ValueError(f"figures can be {', '.join(FIGURE_FORMATS)}, not {format!r}")
        self._format = format
        self._figures: dict[str, bytes] = {}
        self._names: set[str] = set()
        self._parts = [_HEAD, f"<title>{escape(title)}</title></head><body>"]
        self.heading(title, 1)

    def heading(self, text: str, level: int, anchor: str = "") -> None:
        name = f' id="{escape(anchor)}"' if anchor else ""
        self._parts.append(f"<h{level}{name}>{escape(text)}</h{level}>")

    def links(self, texts: dict[str, str]) -> None:
        """To the headings with these anchors."""
        each = (f'<a href="#{escape(name)}">{escape(text)}</a>' for name, text in texts.items())
        self._parts.append(f"<nav>{' '.join(each)}</nav>")

    def paragraph(self, text: str, key: bool = False) -> None:
        opening = '<p class="key">' if key else "<p>"
        self._parts.append(f"{opening}{escape(text)}</p>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        head = "".join(f"<th>{escape(name)}</th>" for name in header)
        body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows)
        self._parts.append(f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>')

    def figure(self, caption: str, pictures: dict[str, Figure | str]) -> None:
        """Each picture, a figure or SVG text, is also saved in a file named after its key."""
        images = []
        for name, picture in pictures.items():
            svg = picture.encode() if isinstance(picture, str) else _rendered(picture, "svg")
            format = "svg" if isinstance(picture, str) else self._format
            saved = (
                svg if isinstance(picture, str) or format == "svg" else _rendered(picture, format)
            )
            self._figures[f"figures/{self._file_name(name)}.{format}"] = saved
            data = base64.b64encode(svg).decode()
            images.append(f'<img alt="{escape(name)}" src="data:image/svg+xml;base64,{data}">')
        self._parts.append(
            f"<figure><div>{''.join(images)}</div>"
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    def files(self, name: str) -> dict[str, bytes]:
        """The figures' files, and the page's under this name."""
        return self._figures | {name: self.html()}

    def html(self) -> bytes:
        return "\n".join([*self._parts, "</body></html>\n"]).encode()

    def _file_name(self, name: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:120]
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        free = next(each for each in itertools.chain([stem], numbered) if each not in self._names)
        self._names.add(free)
        return free


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f'<td class="number">{value:{".4g" if isinstance(value, float) else ","}}</td>'
    return f"<td>{escape('' if value is None else str(value))}</td>"


def _rendered(figure: Figure, format: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        if format == "svg":  # the browser draws the text, with its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        metadata = {"Date": None} if format == "svg" else None
        figure.savefig(buffer, format=format, dpi=200, metadata=metadata)
    return buffer.getvalue()
