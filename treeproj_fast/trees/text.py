"""A sentence as it was written, with its words given by character offsets."""

import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Self

type Slice = tuple[int, int]
"""Characters from a start up to, but not including, an end."""

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts that put no space between words.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff"
)
_WIDE_PUNCTUATION = "\u3001-\u3004\u3008-\u303f\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
_STANDS_ALONE = re.compile(f"[{_UNSPACED}{_WIDE_PUNCTUATION}]")
_SEVERAL_CHARACTERS = re.compile(f"[{_UNSPACED}]{{3}}")
_NO_SINGLE_WORD = re.compile(f"[{_UNSPACED}]{{25}}|[{_UNSPACED}][。，、！？；]")


class Text(tuple[str, ...]):
    """The tuple of a sentence's words, which remembers the ``text`` that a model should read.

    ``offsets`` are each word's ``(start, end)`` in the text, as slices. ``words`` are needed only
    where they are spelled otherwise, and may then share a slice, as *de* and *le* share *du*.
    """

    text: str
    offsets: tuple[Slice, ...]
    start = 0  # of ``text`` in the longer one that it was split from

    def __new__(
        cls, text: str, offsets: Iterable[Sequence[int]], words: Iterable[str] | None = None
    ) -> Self:
        if not isinstance(text, str):
            raise TypeError(f"the text must be a string, not {text!r}")
        slices = tuple([(operator.index(start), operator.index(end)) for start, end in offsets])
        for index, (before, (start, end)) in enumerate(zip([(0, 0), *slices], slices)):
            if not 0 <= start < end <= len(text):
                fault = f"are empty or lie outside the text's {len(text)} characters"
            elif start < before[1] and (words is None or before != (start, end)):
                fault = "overlap or precede those of the word before"
            else:
                continue
            raise ValueError(f"the offsets {(start, end)} of word {index} {fault}")
        self = super().__new__(cls, [text[a:b] for a, b in slices] if words is None else words)
        if len(self) != len(slices):
            raise ValueError(f"{len(self)} words, but {len(slices)} pairs of offsets")
        self.text, self.offsets = text, slices
        return self

    @classmethod
    def from_characters(cls, text: str) -> Self:
        """Split on white space, and around each character of scripts such as Chinese."""
        offsets: list[list[int]] = []
        extends = False
        for at, character in enumerate(text):
            if character.isspace():
                continue
            follows = bool(offsets) and offsets[-1][1] == at
            if follows and unicodedata.category(character).startswith("M"):
                offsets[-1][1] += 1
                continue
            alone = bool(_STANDS_ALONE.match(character))
            if follows and extends and not alone:
                offsets[-1][1] += 1
            else:
                offsets.append([at, at + 1])
            extends = not alone
        return cls(text, offsets)

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(self)

    @property
    def source_offsets(self) -> list[Slice]:
        """Each word's characters in the longer text."""
        return [(self.start + start, self.start + end) for start, end in self.offsets]

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.text, self.offsets, self.words

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Text) and (self.text, self.offsets) != (other.text, other.offsets):
            return False
        return super().__eq__(other)

    __ne__ = object.__ne__
    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        spelled = self.words == tuple(self.text[start:end] for start, end in self.offsets)
        return f"Text({self.text!r}, {self.offsets}{'' if spelled else f', {self.words}'})"


def looks_unsegmented(words: Sequence[str]) -> bool:
    """Whether splitting on white space seems to have left several words in one."""
    pattern = _SEVERAL_CHARACTERS if len(words) == 1 else _NO_SINGLE_WORD
    joined = " ".join(words)
    return not joined.isascii() and bool(pattern.search(joined) or _NO_SINGLE_WORD.search(joined))
