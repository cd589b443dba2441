"""Tokenising passages, and finding where each word's tokens end."""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treeproj_fast.batching import Ints, offsets_of, starts_of
from treeproj_fast.models.passages import Chat, Passage
from treeproj_fast.trees.text import Slice

# A call sets options on a fast tokenizer, which fails while another thread is using it.
_CONFIGURING = threading.Lock()
_PASSAGES_AT_ONCE = 256  # an encoding takes some 100 bytes a token


class Alignment(NamedTuple):
    ids: list[int]
    opening: int
    """How many ids the tokenizer or the chat template puts in front."""
    start: int
    """Where the first word's tokens start."""
    ends: Sequence[int | None]
    """Where each word's tokens end, or None if a token joins it to the next word."""


class UnalignedError(Exception):
    """The tokenizer cannot take a passage."""


def is_hugging_face(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "all_special_ids")


class ByOffsets:
    """For Hugging Face's fast tokenizers, which report the characters behind each token."""

    def __init__(self, tokenizer: Any, chat: Chat | None) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self._controls = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        self._controls |= set(chat.controls if chat else ())

    def align(self, passages: Iterable[Passage]) -> Iterator[Alignment]:
        for batch in itertools.batched(passages, _PASSAGES_AT_ONCE):
            texts = [passage.text for passage in batch]
            yield from self._read(batch, self._encode(texts, as_chat=bool(self._chat)))

    def _encode(self, texts: list[str], as_chat: bool) -> list[Any]:
        with _CONFIGURING:
            return self._tokenizer(
                texts,
                add_special_tokens=not as_chat,
                split_special_tokens=not as_chat,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            ).encodings

    @functools.cached_property
    def _added(self) -> tuple[int, int]:
        """How many tokens the tokenizer adds in front, and behind."""
        parts = [0] if self._chat else self._encode(["a"], as_chat=False)[0].sequence_ids
        return parts.index(0), parts[::-1].index(0)

    def _read(self, passages: Sequence[Passage], encodings: list[Any]) -> Iterator[Alignment]:
        """The passages are laid end to end, so that one search finds all their words' tokens."""
        opening, closing = self._added
        tokens, offsets = zip(*map(self._spelled_out, passages, encodings))
        bodies = [own[opening : len(own) - closing] for own in offsets]
        sizes = np.array([len(passage.text) for passage in passages])
        origins = starts_of(sizes + 1)
        token_starts, token_ends, first_token = _end_to_end(bodies, origins)
        word_starts, word_ends, first_word = _end_to_end([p.words for p in passages], origins)

        # A token that starts at the space after a word belongs to the next word.
        last = first_word[1:] - 1
        word_ends[last] += word_ends[last] == origins + sizes
        cuts = np.searchsorted(token_starts, word_ends)
        joined = np.append(-1, token_ends)[cuts[:-1]] > word_starts[1:]
        starts = np.array([passage.start for passage in passages])
        before = np.searchsorted(token_ends, origins + starts, side="right")
        before = np.where(starts > 0, before, first_token[:-1])
        shift, counts = opening - first_token[:-1], np.diff(first_word)
        ends = (np.maximum(cuts, before.repeat(counts)) + shift.repeat(counts)).tolist()
        for word in np.flatnonzero(joined):
            ends[word] = None
        words = itertools.pairwise(first_word.tolist())
        for ids, start, (first, stop) in zip(tokens, (before + shift).tolist(), words):
            yield Alignment(ids, start if self._chat else opening, start, ends[first:stop])

    def _spelled_out(self, passage: Passage, encoding: Any) -> tuple[list[int], list[Slice]]:
        """The ids and their offsets, with no control token that the user's text gave rise to."""
        ids, offsets = encoding.ids, encoding.offsets
        opening, closing = self._added
        body = slice(opening, len(ids) - closing)
        if not self._controls.isdisjoint(ids[body]):
            for at in reversed(range(len(ids))[body]):
                if ids[at] in self._controls:
                    pieces = self._guarded(ids[at], passage, *offsets[at])
                    ids[at : at + 1], offsets[at : at + 1] = pieces, [offsets[at]] * len(pieces)
        return ids, offsets

    def _guarded(self, token: int, passage: Passage, start: int, end: int) -> list[int]:
        """A control token that the template wrote stays one. The user's is spelled out."""
        name = self._tokenizer.convert_ids_to_tokens(token)
        if passage.users is not None and not (
            any(start < until and since < end for since, until in passage.users)
            and (token != self._tokenizer.unk_token_id or name in passage.text[start:end])
        ):
            return [token]
        # Character by character, as SentencePiece vocabularies hold </s> as an ordinary piece too.
        backend = self._tokenizer.backend_tokenizer
        pieces: list[Any] = []
        for character in name:
            own = backend.token_to_id(character)
            in_bytes = backend.encode(character, add_special_tokens=False).ids
            pieces += in_bytes if own is None else [own]
        return pieces


def _end_to_end(rows: Sequence[Sequence[Slice]], origins: Ints) -> tuple[Ints, Ints, Ints]:
    """The slices' starts and ends from their row's origin, never falling, and each row's place."""
    counts = list(map(len, rows))
    flat = itertools.chain.from_iterable(itertools.chain.from_iterable(rows))
    slices = np.fromiter(flat, np.int64, 2 * sum(counts)).reshape(-1, 2)
    starts, ends = np.maximum.accumulate(slices.T + origins.repeat(counts), axis=1)
    return starts, ends, offsets_of(counts)


class ByRetokenising:
    """For plain functions and slow tokenizers: tokens are matched against each part's own."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, list[int] | None] = {}

    def align(self, passage: Passage) -> Alignment:
        text, words = passage.text, passage.words
        ids, body = self._encode(text, special=True), self._encode(text, special=False)
        opening = self._opening(ids, body)
        start = _shared(self._part(text[: passage.start]) or [], body) if passage.start else 0
        pieces = [self._part(text[first:last]) for first, last in words]
        known = [own for own in pieces if own is not None]
        if len(known) == len(words) and list(itertools.chain(*known)) == body[start:]:
            first, *rest = itertools.accumulate(map(len, known), initial=opening + start)
            return Alignment(ids, opening, first, rest)
        ends: list[int | None] = []
        reached = start
        for at, (_, last) in enumerate(words):  # a word's tokens depend on what is before it
            part = self._try(text[:last])
            if at == len(words) - 1:
                end = len(body) if last == len(text) else max(_shared(part or [], body), reached)
            elif part is None or part != body[: len(part)] or words[at + 1] == words[at]:
                ends.append(None)
                continue
            else:
                end = max(len(part), reached)
            if ends and end == reached and pieces[at] != []:  # it is in the token before it
                ends[-1] = None
            ends.append(opening + end)
            reached = end
        return Alignment(ids, opening, opening + start, ends)

    def _opening(self, ids: list[int], body: list[int]) -> int:
        if not body and is_hugging_face(self._tokenizer):
            ids, body = self._encode("a", special=True), self._encode("a", special=False)
        for at in range(len(ids) - len(body) + 1):
            if ids[at : at + len(body)] == body:
                return at
        raise UnalignedError("its tokens change when the special tokens are added")

    def _encode(self, text: str, special: bool) -> list[int]:
        tokenizer = self._tokenizer
        if is_hugging_face(tokenizer):
            return tokenizer.encode(text, add_special_tokens=special, split_special_tokens=True)
        try:
            ids = tokenizer(text) if special else tokenizer(text, add_special_tokens=False)
        except KeyError as error:
            raise UnalignedError(f"the tokenizer does not know {error}") from error
        return [int(token) for token in (ids["input_ids"] if hasattr(ids, "keys") else ids)]

    def _try(self, text: str) -> list[int] | None:
        try:
            return self._encode(text, special=False)
        except UnalignedError:
            return None

    def _part(self, text: str) -> list[int] | None:
        if text not in self._known:
            self._known[text] = self._try(text)
        return self._known[text]


def _shared(first: list[int], second: list[int]) -> int:
    """The length of their common beginning."""
    pairs = enumerate(zip(first, second))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
