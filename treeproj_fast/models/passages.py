"""The text that a model reads for a sentence: alone, after a context, or as a turn of a chat."""

__lazy_modules__ = ["jinja2"]

import functools
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jinja2

from treeproj_fast.trees.text import Slice, Text

# Put around the user's strings, to find them again in what the template writes.
_OPEN, _CLOSE = "\ufdd0[\ufdd1", "\ufdd0]\ufdd1"
_MARKED = re.compile(f"{re.escape(_OPEN)}(.*?){re.escape(_CLOSE)}", re.DOTALL)


class Passage(NamedTuple):
    text: str
    words: Sequence[Slice]
    start: int
    """Tokens that end here or earlier are not the sentence's."""
    users: Sequence[Slice] | None = None
    """In a chat, where a control token can only be the user's text."""


def passage(words: Sequence[str], context: str = "") -> Passage:
    """The sentence after its context. A space that joins them is the first word's."""
    lead = context + " " if context[-1:].strip() else context
    if isinstance(words, Text):
        slices = [(len(lead) + start, len(lead) + end) for start, end in words.offsets]
        start = slices[0][0] if words.offsets[0][0] else len(context)
        return Passage(lead + words.text, slices, start)
    starts = accumulate([len(word) + 1 for word in words], initial=len(lead))
    slices = [(start, start + len(word)) for start, word in zip(starts, words)]
    return Passage(lead + " ".join(words), slices, len(context))


class Chat:
    """A tokenizer's chat template, with the sentence as the user's turn."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("chat needs a tokenizer with a chat template, and this one has none")
        if not tokenizer.is_fast:
            raise ValueError("chat needs a fast tokenizer, which reports each token's characters")
        self._tokenizer, template = tokenizer, tokenizer.get_chat_template()
        self.controls = {
            token: added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or (added.content.strip() and added.content in template)
        }
        """The tokens that only the template may write."""
        self._control = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")

    def passage(self, words: Sequence[str], system: str = "") -> Passage:
        text, slices, _, _ = passage(words)
        first, last = slices[0][0], slices[-1][1]
        # Only control tokens are marked outside the sentence, so that a template may trim or read
        # the rest as it would any message.
        before, after = self._marked(text[:first]), self._marked(text[last:])
        user = before + _OPEN + text[first:last] + _CLOSE + after
        if system and not self._has_system_turn:
            raise ValueError("the chat template leaves out the system turn, which is the context")
        pieces = _MARKED.split(self._written(self._marked(system), user))
        ends = list(accumulate(map(len, pieces)))
        users, written = list(zip(ends[::2], ends[1::2])), "".join(pieces)
        own = len(users) - 1 - after.count(_OPEN)
        if own < 0 or pieces[2 * own + 1] != text[first:last]:
            raise ValueError("the chat template does not write the user's turn as it is given")
        shift = users[own][0] - first
        slices = [(start + shift, end + shift) for start, end in slices]
        return Passage(written, slices, slices[0][0], users)

    def _marked(self, text: str) -> str:
        return self._control.sub(lambda control: _OPEN + control[0] + _CLOSE, text)

    @functools.cached_property
    def _has_system_turn(self) -> bool:
        return _OPEN in self._written(_OPEN, "a")

    def _written(self, system: str, user: str) -> str:
        turns = [{"role": "system", "content": system}] if system else []
        turns.append({"role": "user", "content": user})
        try:
            return self._tokenizer.apply_chat_template(turns, tokenize=False)
        except jinja2.TemplateError as error:
            roles = " and a ".join(turn["role"] for turn in turns)
            raise ValueError(f"the chat template refuses a {roles} turn: {error}") from error
