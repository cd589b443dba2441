"""Tokenising sentences as running text, and finding each word's tokens."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

from treeproj_fast.models.alignment import (
    Alignment,
    ByOffsets,
    ByRetokenising,
    UnalignedError,
    is_hugging_face,
)
from treeproj_fast.models.passages import Chat, passage
from treeproj_fast.trees import MAX_WORDS, Text, Tree, plain_words
from treeproj_fast.trees.spans import Span
from treeproj_fast.trees.text import looks_unsegmented


class Tokenized(NamedTuple):
    """Leaf ``k`` owns ``ids[bounds[k]:bounds[k + 1]]``; the ids on either side are special.

    A leaf is a word, or one of the ``groups``: a span of words that tokens join.
    """

    words: tuple[str, ...]
    ids: tuple[int, ...]
    bounds: tuple[int, ...]
    groups: tuple[Span, ...] = ()
    context_tokens: int = 0
    """How many of the ids before the sentence are text, not the tokenizer's or the template's."""

    @property
    def leaves(self) -> list[Span]:
        """Each leaf's span of words."""
        inner = {word for first, last in self.groups for word in range(first + 1, last + 1)}
        starts = [word for word in range(len(self.words) + 1) if word not in inner]
        return [(start, after - 1) for start, after in pairwise(starts)]

    def with_prefix(self, token: int) -> "Tokenized":
        return self._replace(ids=(token, *self.ids), bounds=tuple([at + 1 for at in self.bounds]))

    def with_bos(self, token: int) -> "Tokenized":
        """With ``token`` in front, unless the tokenizer or the template put something there."""
        return self.with_prefix(token) if self.bounds[0] == self.context_tokens else self

    def tree(self, spans: Iterable[Span]) -> Tree:
        """The tree over the words, from pre-order spans of leaves. A group is one flat node."""
        if self.groups:
            leaves = self.leaves
            spans = [*((leaves[i][0], leaves[j][1]) for i, j in spans), *self.groups]
            spans = sorted(spans, key=lambda span: (span[0], -span[1]))
        return Tree.from_spans(self.words, spans)

    def leaf_spans(self, spans: Iterable[Span]) -> list[Span | None]:
        """Spans of words as spans of leaves, or None for one that cuts a group or is no span."""
        firsts, lasts = ({word: k for k, word in enumerate(ends)} for ends in zip(*self.leaves))
        return [
            (firsts[i], lasts[j]) if i in firsts and j in lasts and i <= j else None
            for i, j in spans
        ]


type SentenceLike = str | Sequence[str] | Text | Tree | Tokenized
type Context = str | Sequence[str | None] | None
"""One for all sentences, or one for each."""


class SentenceError(ValueError):
    """The sentence at ``index`` (from 0) cannot be projected, for ``reason``."""

    def __init__(self, index: int, words: Sequence[str], reason: str) -> None:
        super().__init__(index, tuple(words), reason)
        self.index, self.words, self.reason = index, tuple(words), reason

    def __str__(self) -> str:
        opening = " ".join(self.words[:8]) + (" ..." if len(self.words) > 8 else "")
        return f"sentence {self.index} ({opening!r}): {self.reason}"


class TooLongError(SentenceError):
    """The sentence is past the package's limit on words, or the model's on tokens."""


def tokenize(
    tokenizer: Any, sentences: Sequence[SentenceLike], context: Context = None, chat: bool = False
) -> list[Tokenized | SentenceError]:
    """Each sentence's tokens, or what is wrong with it.

    The words of a ``Tree`` reach the tokenizer as the characters that they stand for.
    """
    contexts = _contexts(context, len(sentences))
    results: dict[int, Tokenized | SentenceError] = {}
    pending: dict[int, tuple[str, ...]] = {}
    spelled: list[tuple[Sequence[str], str]] = []
    for index, (sentence, before) in enumerate(zip(sentences, contexts)):
        if isinstance(sentence, Tokenized):
            if before or chat:
                raise ValueError(
                    f"sentence {index} is tokenised already; give context and chat to tokenize"
                )
            results[index] = sentence
            continue
        words = _words_of(sentence, index)
        if not words:
            results[index] = SentenceError(index, words, "it is empty")
        elif "" in words:
            results[index] = SentenceError(index, words, "the word '' yields no token")
        elif len(words) > MAX_WORDS:
            reason = f"it has {len(words)} words, and the limit is {MAX_WORDS}"
            results[index] = TooLongError(index, words, reason)
        else:
            pending[index] = words
            spell_out = isinstance(sentence, Tree) and is_hugging_face(tokenizer)
            spelled.append((plain_words(words) if spell_out else words, before))
    _warn_if_unsegmented(
        {i: words for i, words in pending.items() if isinstance(sentences[i], str)}
    )

    unknown = getattr(tokenizer, "unk_token_id", None)
    for (index, words), found in zip(pending.items(), _aligned(tokenizer, spelled, chat)):
        if isinstance(found, UnalignedError):
            results[index] = SentenceError(index, words, str(found))
        elif unknown is None and found.ends[-1] == found.start:
            reason = "it yields no token, and the tokenizer has no unknown token"
            results[index] = SentenceError(index, words, reason)
        else:
            results[index] = _in_leaves(words, found, unknown)
    return [results[index] for index in range(len(sentences))]


def require_tokens(sentences: Sequence[Tokenized | SentenceError]) -> list[Tokenized]:
    """Raises the first error among them."""
    for sentence in sentences:
        if isinstance(sentence, SentenceError):
            raise sentence
    return cast(list[Tokenized], list(sentences))


def require_word_tokens(sentences: Sequence[Tokenized | SentenceError]) -> list[Tokenized]:
    """``require_tokens``, for callers that need each word to be a leaf."""
    tokens = require_tokens(sentences)
    for index, sentence in enumerate(tokens):
        for first, last in sentence.groups:
            joined = " and ".join(map(repr, sentence.words[first : last + 1]))
            raise SentenceError(index, sentence.words, f"one token covers {joined}")
    return tokens


def _contexts(context: Context, count: int) -> list[str]:
    if context is None or isinstance(context, str):
        return [context or ""] * count
    if not isinstance(context, Sequence) or not all(isinstance(c, str | None) for c in context):
        raise TypeError(f"context must be a string, or a list with one a sentence: {context!r}")
    if len(context) != count:
        raise ValueError(f"{len(context)} contexts for {count} sentences")
    return [each or "" for each in context]


def _words_of(sentence: str | Sequence[str] | Tree, index: int) -> tuple[str, ...]:
    if isinstance(sentence, str):
        return tuple(sentence.split())
    if isinstance(sentence, Tree):
        return sentence.words
    if isinstance(sentence, Sequence) and all(isinstance(word, str) for word in sentence):
        return sentence if isinstance(sentence, Text) else tuple(sentence)
    raise TypeError(
        f"sentence {index} must be a string, a list of words, a Text or a Tree: {sentence!r}"
    )


def _warn_if_unsegmented(sentences: dict[int, tuple[str, ...]]) -> None:
    for index, words in sentences.items():
        if looks_unsegmented(words):
            reason = (
                "it seems to lack spaces between its words, and only white space splits a string; "
                "give a list of words, a Text with their offsets, or Text.from_characters(text)"
            )
            package = str(Path(__file__).parents[1])
            message = str(SentenceError(index, words, reason))
            warnings.warn(message, stacklevel=2, skip_file_prefixes=(package,))
            return


def _aligned(
    tokenizer: Any, sentences: list[tuple[Sequence[str], str]], chat: bool
) -> Iterator[Alignment | UnalignedError]:
    template = Chat(tokenizer) if chat else None
    if getattr(tokenizer, "is_fast", False):
        write = template.passage if template else passage
        yield from ByOffsets(tokenizer, template).align(write(*given) for given in sentences)
        return
    aligner = ByRetokenising(tokenizer)
    for words, context in sentences:
        try:
            try:
                yield aligner.align(passage(words, context))
            except UnalignedError:
                # A vocabulary of whole words knows "dog" and ".", but not "dog.".
                yield aligner.align(passage(tuple(words), context))
        except UnalignedError as error:
            yield error


def _in_leaves(words: tuple[str, ...], found: Alignment, unknown: int | None) -> Tokenized:
    """A word with no token gets the unknown token or, if there is none, joins its neighbour."""
    ids, bounds, leaves = found.ids, [found.start], list[Span]()
    context_tokens = found.start - found.opening
    if len({found.start, *found.ends} - {None}) > len(words):  # each has tokens of its own
        ends = cast(Sequence[int], found.ends)
        return Tokenized(words, tuple(ids), (found.start, *ends), (), context_tokens)
    first = inserted = 0
    for word, end in enumerate(found.ends):
        if end is None:
            continue
        if end + inserted == bounds[-1]:
            if unknown is not None:
                ids.insert(bounds[-1], unknown)
                inserted += 1
            elif leaves:
                first, _ = leaves.pop()
                bounds.pop()
            else:
                continue
        leaves.append((first, word))
        bounds.append(end + inserted)
        first = word + 1
    groups = tuple([(i, j) for i, j in leaves if j > i])
    return Tokenized(words, tuple(ids), tuple(bounds), groups, context_tokens)
