"""Sentences and trees from files, within the limits on length and depth."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from treeproj_fast.trees.bracketed import parse_trees
from treeproj_fast.trees.conllu import ConlluSentence, parse_conllu
from treeproj_fast.trees.plain import split_lines
from treeproj_fast.trees.source import Skip, Source, iter_lines, located, raise_or_skip
from treeproj_fast.trees.text import Text
from treeproj_fast.trees.tree import Tree
from treeproj_fast.trees.words import unescape

MAX_WORDS = 512
MAX_DEPTH = 1024
FORMATS = ("text", "trees", "conllu", "characters")

_FORMAT_OF_SUFFIX = dict.fromkeys([".mrg", ".trees", ".tree", ".ptb", ".penn", ".psd"], "trees")
_FORMAT_OF_SUFFIX |= dict.fromkeys([".conllu", ".conllup"], "conllu")


class Sentence(NamedTuple):
    """A sentence, the line (from 1) on which it starts, and its tree if the file gave one.

    ``words`` is a ``Text`` where the file spaces them otherwise than one apart.
    """

    words: tuple[str, ...]
    line: int
    tree: Tree | None = None


class SentenceWithRows(Sentence):
    rows: ConlluSentence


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
    on_skip: Skip = None,
    on_bad: Skip = None,
    function_tags: bool = False,
) -> list[Sentence]:
    """Read plain text, bracketed trees or CoNLL-U.

    A sentence past a limit is an error, unless ``on_skip`` is given: that is then called with the
    message, and the sentence is left out. ``on_bad`` does the same for a broken tree.
    """
    found = iter_sentences(path, encoding, format, on_bad, function_tags)
    return [sentence for sentence in found if within_limits(sentence, path, on_skip)]


def read_trees(
    path: Source,
    encoding: str = "utf-8",
    *,
    on_skip: Skip = None,
    on_bad: Skip = None,
    function_tags: bool = False,
) -> list[Tree]:
    """Read a treebank, without indices, empty elements, the outer bracket or, unless they are
    asked for, function tags."""
    found = iter_sentences(path, encoding, "trees", on_bad, function_tags)
    return [each.tree for each in found if each.tree and within_limits(each, path, on_skip)]


def within_limits(sentence: Sentence, path: Source, on_skip: Skip = None) -> bool:
    """True within the limits. Past them, raise, or tell ``on_skip`` and return False."""
    if len(sentence.words) > MAX_WORDS:
        fault = f"the sentence has {len(sentence.words)} words; the limit is {MAX_WORDS}"
    elif sentence.tree and _too_deep(sentence.tree):
        fault = f"the tree is deeper than the limit of {MAX_DEPTH} brackets"
    else:
        return True
    raise_or_skip(located(path, sentence.line, fault), on_skip)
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


def iter_sentences(
    path: Source,
    encoding: str,
    format: str | None,
    on_bad: Skip = None,
    function_tags: bool = False,
) -> Iterator[Sentence]:
    """One sentence at a time, whatever its length."""
    found = sentences_in(iter_lines(path, encoding), path, format, on_bad, function_tags)
    return (sentence for sentence in found if sentence.words)


def sentences_in(
    lines: Iterable[str],
    path: Source,
    format: str | None,
    on_bad: Skip = None,
    function_tags: bool = False,
    with_rows: bool = False,
) -> Iterator[Sentence]:
    """The sentences in these lines of a file. A blank line or a broken tree has no words."""
    match file_format(path, format):
        case "trees":
            for number, parts in parse_trees(lines, path, on_bad, function_tags):
                yield (
                    Sentence(parts[0], number, Tree.unchecked(*parts))
                    if parts
                    else Sentence((), number)
                )
        case "conllu":
            yield from map(
                _with_rows if with_rows else _as_written, parse_conllu(lines, path, on_bad)
            )
        case "text":
            for number, words in split_lines(lines, path, is_guessed=format is None):
                yield Sentence(words, number)
        case "characters":
            for number, line in enumerate(lines, 1):
                yield Sentence(Text.from_characters(" ".join(unescape(line).split())), number)


def _as_written(rows: ConlluSentence) -> Sentence:
    text = rows.text
    return Sentence(text.words if text.text == " ".join(text) else text, rows.line)


def _with_rows(rows: ConlluSentence) -> Sentence:
    sentence = SentenceWithRows(rows.words, rows.line)
    sentence.rows = rows
    return sentence
