"""CoNLL-U sentences that keep their lines, so that one column can change and nothing else."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from treeproj_fast.trees.source import Skip, Source, iter_lines, located, raise_or_skip
from treeproj_fast.trees.text import Slice, Text

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_RANGE_OR_EMPTY_NODE = re.compile(r"\d+[-.][1-9]\d*")
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")


@dataclass(frozen=True, slots=True)
class ConlluSentence:
    """A sentence's lines: comments, words, multiword tokens, empty nodes and blank lines."""

    lines: tuple[str, ...]
    word_rows: tuple[int, ...]  # which of the lines are words
    line: int  # the first word's line in the file
    columns: tuple[str, ...] = COLUMNS  # CoNLL-U Plus names its own

    @classmethod
    def from_words(cls, words: Sequence[str], line: int = 1) -> "ConlluSentence":
        """A sentence with only its ID and FORM columns filled and, from a ``Text``, its spacing."""
        if not isinstance(words, Text):
            rows = [f"{index}\t{word}" + "\t_" * 8 for index, word in enumerate(words, 1)]
            return cls((*rows, ""), tuple(range(len(rows))), line)
        rows, offsets = [f"# text = {words.text}"], words.source_offsets
        for index, (word, (start, end)) in enumerate(zip(words, offsets), 1):
            spacing = "SpaceAfter=No|" * (index < len(words) and offsets[index][0] == end)
            rows.append(f"{index}\t{word}" + "\t_" * 7 + f"\t{spacing}TokenRange={start}:{end}")
        return cls((*rows, ""), tuple(range(1, len(rows))), line)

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
            fields = dict(zip(self.columns, line.split("\t")))
            form, misc = fields["form"], fields.get("misc", "").rstrip()
            first, _, last = fields.get("id", str(len(offsets) + 1)).strip().partition("-")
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
        index = self._index(name)
        return tuple([self.lines[row].split("\t")[index] for row in self.word_rows])

    def with_column(self, name: str, values: Sequence[str]) -> "ConlluSentence":
        """A copy in which each word has a new value in one column."""
        index = self._index(name)
        if len(values) != len(self.word_rows):
            raise ValueError(f"{len(values)} values for {len(self.word_rows)} words")
        lines = list(self.lines)
        for row, value in zip(self.word_rows, values):
            fields = lines[row].split("\t")
            fields[index] = value
            lines[row] = "\t".join(fields)
        return ConlluSentence(tuple(lines), self.word_rows, self.line, self.columns)

    def _index(self, name: str) -> int:
        if name.lower() not in self.columns:
            raise ValueError(f"no CoNLL-U column is {name!r}; there are {', '.join(self.columns)}")
        return self.columns.index(name.lower())

    def __str__(self) -> str:
        """The lines, each with its line end: a file is its sentences joined with nothing."""
        return "\n".join(self.lines) + "\n"


def read_conllu(path: Source, encoding: str = "utf-8", on_bad: Skip = None) -> list[ConlluSentence]:
    """The sentences of a CoNLL-U file. Their words are the lines with a whole-number ID."""
    found = list(parse_conllu(iter_lines(path, encoding), path, on_bad))
    sentences = [sentence for sentence in found if sentence.word_rows]
    if sentences and not found[-1].word_rows:
        sentences[-1] = replace(sentences[-1], lines=sentences[-1].lines + found[-1].lines)
    return sentences


def parse_conllu(
    lines: Iterable[str], path: Source, on_bad: Skip = None
) -> Iterator[ConlluSentence]:
    """Each sentence, as soon as the blank line after it is read.

    One with no words stands for a broken sentence, or holds the lines after the last.
    """
    block, rows, is_broken = list[str](), list[int](), False
    columns: tuple[str, ...] = COLUMNS
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        block.append(line)
        if not line.strip():
            if is_broken:
                yield ConlluSentence((), (), number)
                block, rows, is_broken = list(filter(_DECLARATION.match, block)), [], False
            elif rows:
                first = number - len(block) + rows[0] + 1
                yield ConlluSentence(tuple(block), tuple(rows), first, columns)
                block, rows = [], []
        elif line.startswith("#"):
            if declared := _DECLARATION.match(line):
                columns = tuple(declared[1].lower().split())
                if "form" not in columns:
                    raise ValueError(located(path, number, "there is no FORM column"))
        elif not is_broken:
            try:
                if _is_word(line, len(rows) + 1, columns):
                    rows.append(len(block) - 1)
            except ValueError as error:
                raise_or_skip(located(path, number, str(error)), on_bad)
                is_broken = True
    if rest := block[: len(block) - (len(block) < 2 or not block[-2].strip())]:
        yield ConlluSentence(tuple(rest), (), number, columns)


def _is_word(line: str, expected_id: int, columns: tuple[str, ...]) -> bool:
    fields = line.rstrip().split("\t")
    if len(fields) != len(columns):
        counts = f"{len(columns)} tab-separated columns, this has {len(fields)}"
        raise ValueError(f"a CoNLL-U line has {counts}")
    if "id" in columns and (word_id := fields[columns.index("id")].strip()) != str(expected_id):
        if _RANGE_OR_EMPTY_NODE.fullmatch(word_id) and (
            int(re.split("[-.]", word_id)[0]) == expected_id - ("." in word_id)
        ):
            return False
        hint = " (is a blank line missing above?)" if word_id == "1" else ""
        raise ValueError(f"expected word ID {expected_id}, found {word_id!r}{hint}")
    if not fields[columns.index("form")]:
        raise ValueError("the FORM column is empty")
    return True
