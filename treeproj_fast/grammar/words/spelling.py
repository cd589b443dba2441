"""A user's quotes, dashes and apostrophes, respelled as the training treebank has them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

_OPENING, _CLOSING = ("``", "“", "„", "«"), ("''", "”", "»")
_QUOTES = frozenset([*_OPENING, *_CLOSING, '"'])
# Spellings of one word, and last what serves in a treebank that has none of them.
_WORDS = (
    (("`", "‘", "‚"), "'"),
    (("--", "—", "–", "―"), "-"),
    (("...", "…"), "..."),
    (("-LCB-", "{"), "("),
    (("-RCB-", "}"), ")"),
    (("-LSB-", "["), "("),
    (("-RSB-", "]"), ")"),
)
_WITHIN_WORDS = (("'", "’", "ʼ"), ("-", "‐", "‑", "–"), ("\\/", "/"), ("\\*", "*"))
_PIECE = re.compile("|".join(re.escape(piece) for own in _WITHIN_WORDS for piece in own))
_RARE_SHARE = 0.05


class Speller:
    """Changes only words that the treebank, whose ``counts`` of words these are, never has."""

    def __init__(self, counts: Mapping[str, float]) -> None:
        def usual(spellings: Sequence[str], otherwise: str) -> str | None:
            known = [each for each in spellings if each in counts]
            return max(
                known, key=counts.__getitem__, default=otherwise if otherwise in counts else None
            )

        self._known = counts
        self._quotes = usual(_OPENING, '"'), usual(_CLOSING, '"')
        self._words = {
            word: chosen
            for spellings, otherwise in _WORDS
            for word in spellings
            if word not in counts and (chosen := usual(spellings, otherwise))
        }
        seen = Counter(_PIECE.findall(" ".join(counts.keys() - _QUOTES)))
        self._pieces = {
            piece: commonest
            for family in _WITHIN_WORDS
            for commonest in [max(family, key=seen.__getitem__)]
            for piece in family
            if seen[piece] < _RARE_SHARE * seen[commonest]
        }
        signs = [*self._words, *self._pieces, *(_QUOTES - counts.keys())]
        self._sign = re.compile("|".join(map(re.escape, signs)) or "$^")

    def __call__(self, words: Sequence[str]) -> Sequence[str]:
        if not self._sign.search(" ".join(words)):
            return words
        result, opener = list(words), ""
        for at, word in enumerate(words):
            respelled = None
            if word in _QUOTES:
                closes = _closes(words, at, opener)
                respelled, opener = self._quotes[closes], "" if closes else word
            elif word not in self._known:
                respelled = self._words.get(word) or _PIECE.sub(self._piece, word)
            if respelled and word not in self._known:
                result[at] = respelled
        return result

    def _piece(self, match: re.Match[str]) -> str:
        return self._pieces.get(match[0], match[0])


def _closes(words: Sequence[str], at: int, opener: str) -> bool:
    """A quotation may have opened in an earlier sentence, or close in a later one."""
    word = words[at]
    if word != '"':
        return bool(opener) and word != opener if word not in ("''", "”") else True
    if offsets := getattr(words, "offsets", None):
        before = at > 0 and offsets[at - 1][1] == offsets[at][0]
        after = at + 1 < len(words) and offsets[at + 1][0] == offsets[at][1]
        if before != after:
            return before
    if opener or at == len(words) - 1:
        return True
    return at > 0 and words[at - 1] in ",.?!" and words[at:].count('"') % 2 == 1
