"""What the caller knows already: words' tags, and brackets that each tree must have."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from treeproj_fast.grammar.parser.candidates import Guides
from treeproj_fast.grammar.rules.ruleset import RuleSet
from treeproj_fast.grammar.words.vocabulary import Tokens, Words

type Tags = Sequence[Sequence[str | None] | None] | None
"""For each sentence, a tag or None for each word."""
type Brackets = Sequence[Iterable[tuple[int, int] | tuple[str | None, int, int]] | None] | None
"""For each sentence, spans that must be phrases, each with or without a label."""
type Required = tuple[int | None, int, int]
"""A phrase's symbol, or None for any, and its span."""


class GivenError(ValueError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"sentence {index}: {reason}")
        self.index, self.reason = index, reason


class Given:
    def __init__(
        self, rules: RuleSet, words: Sequence[Words], tags: Tags, brackets: Brackets
    ) -> None:
        for name, given in ("tags", tags), ("brackets", brackets):
            if given is not None and len(given) != len(words):
                raise ValueError(f"{name} has {len(given)} entries for {len(words)} sentences")
        self._tag_numbers = {rules.symbols[tag].label: at for at, tag in enumerate(rules.tags)}
        self._phrases = {s.label: at for at, s in enumerate(rules.symbols) if s.role == "phrase"}
        self._lengths = list(map(len, words))
        self._tags = [self._checked_tags(at, own) for at, own in enumerate(tags or ())]
        self.required = [
            self._checked_brackets(at, own or ())
            for at, own in enumerate(brackets or [()] * len(words))
        ]

    def restricted(self, tokens: Tokens, indices: Sequence[int]) -> Tokens:
        if not self._tags:
            return tokens
        tags = torch.tensor(list(chain.from_iterable(self._tags[at] for at in indices)))[:, None]
        return tokens._replace(allowed=(tags < 0) | (tags == torch.arange(tokens.scores.shape[1])))

    def guided(self, guides: Guides, indices: Sequence[int]) -> Guides:
        """With every span that crosses a required one ruled out."""
        if not any(self.required[at] for at in indices):
            return guides
        own = list(map(self._guide, indices))
        return own if guides is None else list(map(torch.add, own, guides))

    def _guide(self, index: int) -> Tensor:
        guide = torch.zeros(self._lengths[index], self._lengths[index])
        for _, start, end in self.required[index]:
            guide[:start, start:end] = guide[start + 1 : end + 1, end + 1 :] = -torch.inf
        return guide

    def _checked_tags(self, index: int, tags: Sequence[str | None] | None) -> list[int]:
        length = self._lengths[index]
        tags = tags.split() if isinstance(tags, str) else tags or [None] * length
        if len(tags) != length:
            raise GivenError(index, f"{len(tags)} tags for {length} words")
        for tag in tags:
            if tag is not None and tag not in self._tag_numbers:
                raise GivenError(index, f"the grammar has no tag {tag!r}")
        return [-1 if tag is None else self._tag_numbers[tag] for tag in tags]

    def _checked_brackets(self, index: int, brackets: Iterable[Sequence]) -> list[Required]:
        found: dict[Required, None] = {}
        for *labels, start, end in brackets:
            label = labels[0] if labels else None
            if not 0 <= start <= end < self._lengths[index]:
                raise GivenError(index, f"the span {(start, end)} is not within its words")
            if label is not None and label not in self._phrases:
                raise GivenError(index, f"the grammar has no phrase {label!r}")
            for _, i, j in found:
                if i < start <= j < end or start < i <= end < j:
                    raise GivenError(index, f"the spans {(i, j)} and {(start, end)} cross")
            found[self._phrases.get(label), start, end] = None  # type: ignore[arg-type]
        labelled = {(start, end) for symbol, start, end in found if symbol is not None}
        return [each for each in found if each[0] is not None or each[1:] not in labelled]
