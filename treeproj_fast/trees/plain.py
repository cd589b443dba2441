"""Plain text with a sentence a line, and the signs that a file is something else."""

import re
import warnings
from collections.abc import Iterable, Iterator

from treeproj_fast.trees.source import Source, located
from treeproj_fast.trees.spans import NO_LABEL
from treeproj_fast.trees.text import looks_unsegmented
from treeproj_fast.trees.words import unescape

_OTHER_FORMATS = {
    "trees": re.compile(
        rf"\s*\((\s*\([A-Z][^\s()]*\s+\(|[^\s()]+\s*\([^\s()]+\s.*\)\)|{NO_LABEL} .*\)\s*$"
        r"|\s*\([A-Z][A-Z0-9=-]*\s*$|(ROOT|TOP|S|S1|VROOT)\s*$)"
    ),
    "conllu": re.compile(r"# (global\.columns|sent_id|newdoc)\b|1(\t[^\t]+){5,}$"),
}
# A word of lower-case letters with punctuation attached, or a contraction in one piece.
_ATTACHED = re.compile(r"[a-z]{2}([,;?!](\s|$)|n['’]t\b)|(?<!\S)(?!etc)[a-z]{3,}\.[\"”’)]?\s*$")
_DETACHED = re.compile(r"\s[,.?!](\s|$)")
_UNSEGMENTED = (
    "this line seems to lack spaces between its words, and only white space splits it; "
    "segment it with --raw --language, or make each character a word with the format 'characters'"
)
_UNTOKENISED = (
    "this line is not tokenised, so its punctuation stays on its words; "
    "--raw splits running text into sentences and words"
)


def split_lines(
    lines: Iterable[str], path: Source, is_guessed: bool
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each line's number and words. ``is_guessed`` if nobody said that the file is plain text."""
    warned = False
    for number, line in enumerate(lines, 1):
        if is_guessed and line.lstrip()[:1] in "(#1":
            for format, pattern in _OTHER_FORMATS.items():
                if pattern.match(line):
                    fault = f"this is not plain text; pass --format {format} (or --format text)"
                    raise ValueError(located(path, number, fault))
        words = unescape(line).split()
        if not warned and words:
            if looks_unsegmented(words):
                warned = True
                warnings.warn(located(path, number, _UNSEGMENTED), stacklevel=2)
            elif is_guessed and not _DETACHED.search(line) and _ATTACHED.search(line):
                warned = True
                warnings.warn(located(path, number, _UNTOKENISED), stacklevel=2)
        yield number, tuple(words)
