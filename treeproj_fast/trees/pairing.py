"""Pairing gold and test trees, and making sure that they are of the same sentences."""

import difflib
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from treeproj_fast.trees.reading import Sentence, sentences_in, within_limits
from treeproj_fast.trees.source import Skip, Source, located, place, read_lines, source_name
from treeproj_fast.trees.spans import Bracket
from treeproj_fast.trees.tree import Tree
from treeproj_fast.trees.words import escape, plain_words

_NO_PARSE = re.compile(r"\s*\(\s*(\(\s*\)\s*)?\)\s*")


def word_difference(
    gold: Sequence[str], test: Sequence[str], same: Mapping[str, str] | None = None
) -> str | None:
    """How two sentences differ, or None if they spell the same words (once mapped by ``same``)."""
    if gold == test:
        return None
    for number, pair in enumerate(zip(gold, test), 1):
        if pair[0] == pair[1]:
            continue
        mapped = [same.get(word, word) for word in pair] if same else pair
        gold_word, test_word = plain_words(escape(word) for word in mapped)
        if gold_word != test_word:
            return f"word {number} is {pair[1]!r}, but {pair[0]!r} in the gold tree"
    if len(gold) != len(test):
        return f"{len(test)} words, but {len(gold)} in the gold tree"
    return None


def check_counts(gold: int, test: int) -> None:
    if gold != test:
        raise ValueError(f"{gold} gold trees but {test} test trees")
    if not gold:
        raise ValueError("there are no trees to score")


def check_trees(gold: Sequence[Tree], test: Sequence[Tree], first: int = 1) -> None:
    """Raise unless the trees, numbered from ``first``, are of the same sentences."""
    check_counts(len(gold), len(test))
    for number, (expected, found) in enumerate(zip(gold, test), first):
        if difference := word_difference(expected.words, found.words):
            raise ValueError(f"sentence {number}: {difference}")


def check_files(
    gold: Sequence[Sentence], test: Sequence[Sentence], gold_path: Source, test_path: Source
) -> None:
    """Raise at the first line where two files stop holding the same sentences."""
    for expected, found in zip(gold, test):
        if found.words and (difference := word_difference(expected.words, found.words)):
            message = f"{difference} ({place(gold_path, expected.line)})"
            raise ValueError(located(test_path, found.line, message))
    shared = min(len(gold), len(test))
    for longer, path, other in ((gold, gold_path, test_path), (test, test_path, gold_path)):
        if len(longer) > shared:
            message = (
                f"this tree has no counterpart in {source_name(other)} "
                f"({len(gold)} gold trees, {len(test)} test trees)"
            )
            raise ValueError(located(path, longer[shared].line, message))


def shared_sentences(files: Sequence[Sequence[Sentence]], skipped: int) -> list[list[Sentence]]:
    """Each file less the counterparts of the ``skipped`` sentences, if only those differ.

    A sentence with no words is a parser's failure, and stands for the one in its place.
    """
    kept = [list(files[0])]
    for file in files[1:]:
        ours, theirs = ([tuple(plain_words(each.words)) for each in own] for own in (kept[0], file))
        changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
        runs = [
            (a, b, end - a)
            for kind, a, end, b, stop in changes
            if kind == "equal" or (end - a == stop - b and not any(theirs[b:stop]))
        ]
        kept = [[each for a, _, size in runs for each in own[a : a + size]] for own in kept]
        kept.append([each for _, b, size in runs for each in file[b : b + size]])
    return kept if max(map(len, files)) - len(kept[0]) <= skipped else list(map(list, files))


class Parses(NamedTuple):
    """A parser's output. Where it failed it may leave a blank line, ``(())`` or several pieces on
    one line."""

    found: list[Sentence]  # a ``(())`` has no words
    blank_lines: list[int]

    def one_for_each(
        self, gold: Sequence[Sentence], gold_path: Source, path: Source
    ) -> list[Sentence]:
        """An entry for each gold sentence. Words are not compared here."""
        if len(self.found) == len(gold):
            return self.found
        pieces = {line: list(group) for line, group in groupby(self.found, attrgetter("line"))}
        numbers = sorted([*pieces, *self.blank_lines])
        while len(numbers) > len(gold) and numbers[-1] not in pieces:
            numbers.pop()
        if len(numbers) != len(gold):
            check_files(gold, self.found, gold_path, path)
        return [_joined(pieces.get(number, []), number) for number in numbers]


def read_parses(
    path: Source,
    encoding: str = "utf-8",
    on_skip: Skip = None,
    on_bad: Skip = None,
    function_tags: bool = False,
) -> Parses:
    lines = read_lines(path, encoding)
    failed = {number for number, line in enumerate(lines, 1) if _NO_PARSE.fullmatch(line)}
    kept_lines = ("" if number in failed else line for number, line in enumerate(lines, 1))
    read = sentences_in(kept_lines, path, "trees", on_bad, function_tags)
    found = [each for each in read if each.words and within_limits(each, path, on_skip)]
    found = sorted([*found, *(Sentence((), line) for line in failed)], key=attrgetter("line"))
    return Parses(found, [number for number, line in enumerate(lines, 1) if not line.strip()])


def _joined(pieces: list[Sentence], line: int) -> Sentence:
    trees = [piece.tree for piece in pieces if piece.tree]
    if not trees:
        return Sentence((), line)
    words: list[str] = []
    brackets: list[Bracket] = []
    for tree in trees:
        brackets += [(label, i + len(words), j + len(words)) for label, i, j in tree.brackets]
        words += tree.words
    tags = [tag for tree in trees for tag in tree.tags or ()]
    root = ("ROOT", 0, len(words) - 1)
    joined = Tree(words, [root, *brackets], tags if len(tags) == len(words) else None)
    return Sentence(joined.words, line, joined)
