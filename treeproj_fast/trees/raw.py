"""Running text, split into sentences and words by spaCy's rules. Needs the ``text`` extra."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from treeproj_fast.trees.text import Slice, Text

_HEADING = 45  # a shorter line that ends no sentence was not wrapped
_LONGEST_PARAGRAPH = 100_000
_MOST_LEXEMES = 200_000  # spaCy remembers every word that it has seen
_HYPHENS = "-\u2010\u2011"
_SPACE = re.compile(r"\s")


def split_text(text: str, language: str = "en", *, whole_hyphens: bool = True) -> list[Text]:
    """The sentences of ``text``. Each one's ``start`` is its offset there."""
    found = Splitter(language, whole_hyphens).sentences(text.split("\n"))
    return [sentence for _, sentence in found if sentence]


class Splitter:
    """With ``whole_hyphens``, *well-known* is one word. ``by_line`` makes each line a sentence."""

    def __init__(self, language: str, whole_hyphens: bool = True, by_line: bool = False) -> None:
        import spacy  # optional, and Python 3.12 on a GPU machine has no lazy imports

        self._whole_hyphens, self._by_line = whole_hyphens, by_line
        self._language, self._tokenizer = language, _tokenizer_of(language)
        self._stops = frozenset(spacy.pipeline.Sentencizer.default_punct_chars)

    def sentences(self, lines: Iterable[str]) -> Iterator[tuple[int, Text | None]]:
        """Each with the line on which it starts; None for a blank line."""
        held, size, start, number = list[str](), 0, 0, 0

        def release(last: int) -> Iterator[tuple[int, Text]]:
            nonlocal start, size
            ends = list(itertools.accumulate(len(line) + 1 for line in held))
            for sentence in self._split(" ".join(held)) if held else ():
                line = last - len(held) + 1 + bisect.bisect(ends, sentence.start)
                sentence.start += start
                yield line, sentence
            start, size = start + size, 0
            held.clear()

        for number, line in enumerate(lines, 1):
            text = line.strip()
            if held and (not text or (len(held[-1].strip()) < _HEADING and not text[0].islower())):
                yield from release(number - 1)
            held.append(line)
            size += len(line) + 1
            if not text:
                yield number, None
            if not text or self._by_line or size > _LONGEST_PARAGRAPH or self._ends_sentence(text):
                yield from release(number)
        yield from release(number)

    def _ends_sentence(self, line: str) -> bool:
        tokens = [token.text for token in self._tokenizer(line.rsplit(maxsplit=1)[-1][-40:])]
        last = next(itertools.dropwhile(_is_closing, reversed(tokens)), "")
        return bool(last) and self._stops.issuperset(last)

    def _split(self, text: str) -> Iterator[Text]:
        if len(self._tokenizer.vocab) > _MOST_LEXEMES:
            _tokenizer_of.cache_clear()
            self._tokenizer = _tokenizer_of(self._language)
        text = _SPACE.sub(" ", text)
        words, first = word_slices(self._tokenizer(text), self._whole_hyphens), 0
        for end in (*(() if self._by_line else self._boundaries(text, words)), len(words)):
            if own := words[first:end]:
                shift = own[0][0]
                sentence = Text(text[shift : own[-1][1]], [(a - shift, b - shift) for a, b in own])
                sentence.start = shift
                yield sentence
            first = end

    def _boundaries(self, text: str, words: Sequence[Slice]) -> Iterator[int]:
        """spaCy's own sentencizer gives an opening quote to the sentence before it."""
        has_stopped = False
        for at, (start, end) in enumerate(words):
            word = text[start:end]
            is_stop, is_spaced = self._stops.issuperset(word), text[start - 1] == " "
            if has_stopped and not is_stop and (is_spaced or not _is_closing(word)):
                following = text[start : start + 4].lstrip("([-\u2013\u2014 ")[:1]
                continues = following.islower() and (text[words[at - 1][0]] != "." or not is_spaced)
                if not (continues or word in ",;:" or word in ")]»"):
                    yield at
                has_stopped = word in ")]»"
            has_stopped |= is_stop and word != "..."


@functools.lru_cache(maxsize=4)
def _tokenizer_of(language: str) -> Any:
    """Making one would be most of a short call."""
    import spacy

    try:
        pipeline = spacy.util.get_lang_class(language)
    except ImportError:
        raise ValueError(f"spaCy has no language {language!r}; 'xx' suits most") from None
    return pipeline().tokenizer


def word_slices(tokens: Iterable[Any], whole_hyphens: bool) -> list[Slice]:
    """The characters of each word among spaCy's tokens."""
    found: list[Slice] = []
    before = ["", ""]
    for token in tokens:
        if token.is_space:
            continue
        start, end = token.idx, token.idx + len(token)
        if (
            whole_hyphens
            and len(before[1]) == 1
            and before[1] in _HYPHENS
            and before[0][-1:].isalnum()
            and token.text[0].isalnum()
            and found[-2][1] + 1 == start
        ):
            found[-2:], before = [(found[-2][0], end)], ["", token.text]
        else:
            found.append((start, end))
            before = [before[1], token.text]
    return found


def _is_closing(token: str) -> bool:
    return all(c in "\"'" or unicodedata.category(c) in ("Pe", "Pf", "Pi") for c in token)
