"""CoNLL-U sentences that keep their lines, so that one column can change and nothing else."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from treeproj_fast.trees.source import Source, located, read_lines
from treeproj_fast.trees.text import Slice, Text

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.]\d+")


def _column_index(name: str) -> int:
    if name.lower() not in COLUMNS:
        raise ValueError(f"unknown CoNLL-U column {name!r}; choose from {', '.join(COLUMNS)}")
    return COLUMNS.index(name.lower())


@dataclass(frozen=True, slots=True)
class ConlluSentence:
    """A sentence's lines: comments, words, multiword tokens, empty nodes and blank lines."""

    lines: tuple[str, ...]
    word_rows: tuple[int, ...]  # which of the lines are words
    line: int  # the first word's line in the file

    @classmethod
    def from_words(cls, words: Sequence[str], line: int = 1) -> "ConlluSentence":
        """A sentence with only its ID and FORM columns filled."""
        rows = [f"{index}\t{word}" + "\t_" * 8 for index, word in enumerate(words, 1)]
        return cls((*rows, ""), tuple(range(len(rows))), line)

    @property
    def words(self) -> tuple[str, ...]:
        return self.column("form")

    @property
    def text(self) -> Text:
        """The words as written: with multiword tokens, and with no space at ``SpaceAfter=No``."""
        words, offsets, text = self.words, list[Slice](), ""
        for line in self.lines:
            if not line.strip() or line.startswith("#"):
                continue
            number, form, *_, misc = line.rstrip().split("\t")
            first, _, last = number.strip().partition("-")
            if first != str(len(offsets) + 1):  # an empty node, or inside a multiword token
                continue
            parts = words[len(offsets) : int(last or first)]
            if not parts or not form:
                continue
            if "".join(parts) == form:
                offsets += itertools.pairwise(
                    itertools.accumulate(map(len, parts), initial=len(text))
                )
            else:
                offsets += [(len(text), len(text) + len(form))] * len(parts)
            text += form if "SpaceAfter=No" in misc.split("|") else form + " "
        return Text(text[: offsets[-1][1] if offsets else 0], offsets, words)

    def column(self, name: str) -> tuple[str, ...]:
        """One column's value for each word."""
        index = _column_index(name)
        return tuple([self.lines[row].split("\t")[index] for row in self.word_rows])

    def with_column(self, name: str, values: Sequence[str]) -> "ConlluSentence":
        """A copy in which each word has a new value in one column."""
        index = _column_index(name)
        if len(values) != len(self.word_rows):
            raise ValueError(f"{len(values)} values for {len(self.word_rows)} words")
        lines = list(self.lines)
        for row, value in zip(self.word_rows, values):
            fields = lines[row].split("\t")
            fields[index] = value
            lines[row] = "\t".join(fields)
        return ConlluSentence(tuple(lines), self.word_rows, self.line)

    def __str__(self) -> str:
        """The lines, each with its line end: a file is its sentences joined with nothing."""
        return "\n".join(self.lines) + "\n"


def read_conllu(path: Source, encoding: str = "utf-8") -> list[ConlluSentence]:
    """The sentences of a CoNLL-U file. Their words are the lines with a whole-number ID."""
    lines = read_lines(path, encoding)
    sentences = list(parse_conllu(lines, path))
    if sentences:
        if lines[-1].strip():
            lines.append("")
        last, after = sentences[-1], lines[sum(len(each.lines) for each in sentences) :]
        sentences[-1] = ConlluSentence((*last.lines, *after), last.word_rows, last.line)
    return sentences


def parse_conllu(lines: Iterable[str], path: Source) -> Iterator[ConlluSentence]:
    """Each sentence, as soon as the blank line after it is read."""
    block: list[str] = []
    rows: list[int] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        block.append(line)
        if not line.strip():
            if rows:
                yield ConlluSentence(tuple(block), tuple(rows), number - len(block) + rows[0] + 1)
                block, rows = [], []
        elif not line.startswith("#"):
            try:
                if _is_word(line, len(rows) + 1):
                    rows.append(len(block) - 1)
            except ValueError as error:
                raise ValueError(located(path, number, str(error))) from None


def _is_word(line: str, expected_id: int) -> bool:
    fields = line.rstrip().split("\t")
    if len(fields) != len(COLUMNS):
        raise ValueError(f"a CoNLL-U line has 10 tab-separated columns, this has {len(fields)}")
    word_id = fields[0].strip()
    if word_id != str(expected_id):
        if _RANGE_OR_EMPTY_NODE.fullmatch(word_id):
            return False
        hint = " (is a blank line missing above?)" if word_id == "1" else ""
        raise ValueError(f"expected word ID {expected_id}, found {word_id!r}{hint}")
    if not fields[1].strip():
        raise ValueError("the FORM column is empty")
    return True
