"""Sentences and trees from files, within the limits on length and depth."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from treeproj_fast.trees.bracketed import parse_trees
from treeproj_fast.trees.conllu import parse_conllu
from treeproj_fast.trees.source import Source, iter_lines, located
from treeproj_fast.trees.text import Text, looks_unsegmented
from treeproj_fast.trees.tree import Tree
from treeproj_fast.trees.words import unescape

MAX_WORDS = 512
MAX_DEPTH = 1024

_FORMAT_OF_SUFFIX = {".mrg": "trees", ".trees": "trees", ".ptb": "trees", ".conllu": "conllu"}


class Sentence(NamedTuple):
    """A sentence, the line (from 1) on which it starts, and its tree if the file gave one.

    ``words`` is a ``Text`` where the file spaces them otherwise than one apart.
    """

    words: tuple[str, ...]
    line: int
    tree: Tree | None = None


def file_format(path: Source, format: str | None = None) -> str:
    """``format`` if given, or else the one that the file's suffix names."""
    if format is None:
        name = PurePath(path).name.lower().removesuffix(".gz")
        return _FORMAT_OF_SUFFIX.get(PurePath(name).suffix, "text")
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return format


def read_sentences(
    path: Source,
    encoding: str = "utf-8",
    *,
    format: str | None = None,
    on_skip: Callable[[str], object] | None = None,
) -> list[Sentence]:
    """Read plain text, bracketed trees or CoNLL-U.

    A sentence past a limit is an error, unless ``on_skip`` is given: that is then called with the
    message, and the sentence is left out.
    """
    return [
        sentence
        for sentence in iter_sentences(path, encoding, format)
        if within_limits(sentence, path, on_skip)
    ]


def read_trees(
    path: Source, encoding: str = "utf-8", *, on_skip: Callable[[str], object] | None = None
) -> list[Tree]:
    """Read a treebank, without function tags, indices, empty elements or the outer bracket."""
    sentences = read_sentences(path, encoding, format="trees", on_skip=on_skip)
    return [sentence.tree for sentence in sentences if sentence.tree]


def within_limits(
    sentence: Sentence, path: Source, on_skip: Callable[[str], object] | None = None
) -> bool:
    """True within the limits. Past them, raise, or tell ``on_skip`` and return False."""
    if len(sentence.words) > MAX_WORDS:
        fault = f"the sentence has {len(sentence.words)} words; the limit is {MAX_WORDS}"
    elif sentence.tree and _too_deep(sentence.tree):
        fault = f"the tree is deeper than the limit of {MAX_DEPTH} brackets"
    else:
        return True
    message = located(path, sentence.line, fault)
    if on_skip is None:
        raise ValueError(message)
    on_skip(message)
    return False


def _too_deep(tree: Tree) -> bool:
    if len(tree.brackets) <= MAX_DEPTH:
        return False
    open_ends: list[int] = []
    for _, start, end in tree.brackets:
        while open_ends and open_ends[-1] < start:
            open_ends.pop()
        open_ends.append(end)
        if len(open_ends) > MAX_DEPTH:
            return True
    return False


def tree_sentences(lines: Iterable[str], path: Source) -> Iterator[Sentence]:
    """The bracketed trees in these lines of a file."""
    for number, parts in parse_trees(lines, path):
        tree = Tree.unchecked(*parts)
        yield Sentence(tree.words, number, tree)


def iter_sentences(
    path: Source, encoding: str, format: str | None, before_wait: Callable[[], object] | None = None
) -> Iterator[Sentence]:
    """One sentence at a time, whatever its length. ``before_wait`` is as for ``iter_lines``."""
    parse = _PARSERS[file_format(path, format)]
    return parse(iter_lines(path, encoding, before_wait), path)


def _conllu_sentences(lines: Iterable[str], path: Source) -> Iterator[Sentence]:
    for sentence in parse_conllu(lines, path):
        text = sentence.text
        yield Sentence(text.words if text.text == " ".join(text) else text, sentence.line)


def _text_sentences(lines: Iterable[str], path: Source) -> Iterator[Sentence]:
    warned = False
    for number, line in enumerate(lines, 1):
        if words := unescape(line).split():
            if not warned and looks_unsegmented(words):
                warned = True
                advice = (
                    "this line seems to lack spaces between its words, and only white space splits "
                    "it; segment it, or make each character a word with the format 'characters'"
                )
                warnings.warn(located(path, number, advice), stacklevel=2)
            yield Sentence(tuple(words), number)


def _character_sentences(lines: Iterable[str], path: Source) -> Iterator[Sentence]:
    for number, line in enumerate(lines, 1):
        if text := Text.from_characters(" ".join(unescape(line).split())):
            yield Sentence(text, number)


_PARSERS = {
    "text": _text_sentences,
    "trees": tree_sentences,
    "conllu": _conllu_sentences,
    "characters": _character_sentences,
}
FORMATS = tuple(_PARSERS)
