"""What the labels and tags of the world's treebanks mean."""

import re
import unicodedata
from functools import lru_cache

from treeproj_fast.trees.spans import NO_LABEL
from treeproj_fast.trees.words import plain_words

OUTER_LABELS = ("", "ROOT", "TOP", "S1", "VROOT")
EMPTY_ELEMENT = "-NONE-"
ANNOTATIONS = frozenset([EMPTY_ELEMENT, "ID", "CODE", "META", "METADATA"])
"""Nodes that hold no words in the style of the Penn historical corpora."""

_CATEGORY = re.compile(r"-.*|.[^-=;{]*|")
_FEATURES = re.compile(r"(?<=.)##.*")
_INDICES = re.compile(r"(?<=.)[-=]\d+(?=[-=]|$)|(?<=\w)[;{].*")
_TRACE = re.compile(r"\*(pro|PRO|T|ICH|exp|EXP|con|arb|op|OP|RNR|0|U)\*(-\d+)?|\*-\d+")
_HISTORICAL_TRACE = re.compile(r"(\*.*\*|\*|0)(-\w+)*")
_PHRASE = re.compile(r"(W?(NP|PP|ADVP|ADJP)|[CIV]P|S|sn)\b")
_LITERAL = ("NUM", "SYM", "PU")  # tags under which 0 and * are words

_PUNCTUATION_TAGS = frozenset(
    [*",.:", "``", "''", "-LRB-", "-RRB-", "PUNCT", "PUNC", "PONCT", "PU", "$.", "$,", "$("]
)
# Penn and universal tags that mark a symbol, such as ' or /, as a word.
_WORD_TAGS = re.compile(
    r"[#$]|CC|CD|FW|HYPH|IN|JJ.?|LS|NFP|NN.*|POS|RB.?|SYM|TO|UH|VB.?|ADP|C?CONJ|NOUN|PART"
)


@lru_cache(maxsize=8192)
def category(label: str) -> str:
    """``NP`` for ``NP-SBJ-1``, ``NP=2`` or ``NP##case=nom##``; ``-LRB-`` stays whole."""
    return _CATEGORY.findall(plain_tag(label))[0]


@lru_cache(maxsize=8192)
def without_indices(label: str) -> str:
    """``NP-SBJ`` for ``NP-SBJ-1``."""
    return _INDICES.sub("", plain_tag(label))


@lru_cache(maxsize=8192)
def plain_tag(label: str) -> str:
    return "$(" if label == "$-LRB-" else _FEATURES.sub("", label)


def is_trace(word: str, label: str, historical: bool) -> bool:
    """Whether this leaf, which is under no ``-NONE-``, stands for no word."""
    if historical:
        is_literal = word.startswith("0-0") or (len(word) == 1 and label.startswith(_LITERAL))
        return bool(_HISTORICAL_TRACE.fullmatch(word)) and not is_literal
    return bool(_TRACE.fullmatch(word) and _PHRASE.match(label))


def is_all_punctuation(word: str) -> bool:
    return all(c == "`" or unicodedata.category(c)[0] == "P" for c in plain_words([word])[0])


@lru_cache(maxsize=1 << 16)
def is_punctuation(word: str, tag: str) -> bool:
    """By the tag if it is a known one, and otherwise by the word."""
    if tag in _PUNCTUATION_TAGS:
        return True
    if tag == NO_LABEL or _WORD_TAGS.fullmatch(tag):
        return False
    return is_all_punctuation(word) and word not in "%&#@§"
