"""The parser as a spaCy component, with benepar's attributes. Needs the ``text`` extra."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from spacy.language import Language
from spacy.tokens import Doc, Span, Token
from spacy.util import minibatch

from treeproj_fast.grammar import Grammar
from treeproj_fast.trees import Text, Tree
from treeproj_fast.trees.raw import word_slices

_KEY = "treeproj"


@Language.factory("treeproj", default_config={"device": None, "precision": "fp32"})
def make_parser(
    nlp: Language, name: str, model: str, device: str | None, precision: str
) -> "Parser":
    return Parser(Grammar.load(model, device, precision))


class Parser:
    """Parses each sentence. It leaves plain lists in ``user_data``, so a Doc can be saved."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._whole_hyphens = grammar.whole_hyphens

    def __call__(self, doc: Doc) -> Doc:
        return next(self.pipe([doc]))

    def pipe(self, docs: Iterable[Doc], batch_size: int = 64) -> Iterator[Doc]:
        for batch in minibatch(docs, batch_size):
            if not all(doc.has_annotation("SENT_START") or len(doc) < 2 for doc in batch):
                raise ValueError(
                    "treeproj needs sentences: add 'sentencizer' or a parser before it"
                )
            sentences = [
                (span, words) for doc in batch for span in doc.sents if (words := self._words(span))
            ]
            for doc in batch:
                doc.user_data[_KEY] = []
            trees = self.grammar.parse([words for _, words in sentences])
            for (span, words), tree in zip(sentences, trees):
                leaves = [span.doc.char_span(*pair) for pair in words.source_offsets]
                places = [[leaf.start, leaf.end] for leaf in leaves]
                parts = [span.start, span.end, places, tree.brackets, tree.tags]
                span.doc.user_data[_KEY].append(parts)
            yield from batch

    def _words(self, span: Span) -> Text:
        shift, slices = span.start_char, word_slices(span, self._whole_hyphens)
        words = Text(span.text, [(start - shift, end - shift) for start, end in slices])
        words.start = shift
        return words


class _Parsed(NamedTuple):
    """A sentence. A word may be several tokens, and white space is in none."""

    doc: Doc
    start: int
    end: int
    words: list[list[int]]
    brackets: list[Any]
    tags: list[str] | None

    def constituents(self) -> list[tuple[int, int]]:
        """As spans of words, in pre-order."""
        spans = {(i, j) for _, i, j in self.brackets} | {(i, i) for i in range(len(self.words))}
        return sorted(spans, key=lambda span: (span[0], -span[1]))

    def span(self, i: int, j: int) -> Span:
        if j - i + 1 == len(self.words):
            return self.doc[self.start : self.end]
        return self.doc[self.words[i][0] : self.words[j][1]]


def _located(item: Span | Token) -> tuple[_Parsed, int, int]:
    if _KEY not in item.doc.user_data:
        raise ValueError("this text was not parsed: add 'treeproj' to the pipeline")
    start, end = (item.i, item.i + 1) if isinstance(item, Token) else (item.start, item.end)
    for parsed in (_Parsed(item.doc, *parts) for parts in item.doc.user_data[_KEY]):
        if parsed.start <= start and end <= parsed.end:
            inside = [at for at, (a, b) in enumerate(parsed.words) if a < end and start < b]
            if inside and (span := (inside[0], inside[-1])) in parsed.constituents():
                covers = start <= parsed.words[span[0]][0] and parsed.words[span[1]][1] <= end
                if covers or isinstance(item, Token):
                    return parsed, *span
    raise ValueError(f"{item.text!r} is not a constituent")


def _labels(item: Span | Token) -> tuple[str, ...]:
    parsed, *span = _located(item)
    return tuple(label for label, *own in parsed.brackets if own == span)


def _parse_string(item: Span | Token) -> str:
    parsed, i, j = _located(item)
    words = tuple(parsed.doc[a:b].text for a, b in parsed.words[i : j + 1])
    brackets = tuple((label, a - i, b - i) for label, a, b in parsed.brackets if i <= a and b <= j)
    return str(
        Tree.unchecked(words, brackets, tuple(parsed.tags[i : j + 1]) if parsed.tags else None)
    )


def _constituents(item: Span) -> Iterator[Span]:
    parsed, i, j = _located(item)
    return (parsed.span(a, b) for a, b in parsed.constituents() if i <= a and b <= j)


def _children(item: Span) -> Iterator[Span]:
    parsed, i, j = _located(item)
    following = i
    for a, b in parsed.constituents():
        if a == following and b <= j and (a, b) != (i, j):
            yield parsed.span(a, b)
            following = b + 1


def _parent(item: Span | Token) -> Span | None:
    parsed, i, j = _located(item)
    above = [(a, b) for a, b in parsed.constituents() if a <= i and j <= b and (a, b) != (i, j)]
    return parsed.span(*above[-1]) if above else None


for _name, _getter in {"labels": _labels, "parse_string": _parse_string, "parent": _parent}.items():
    Span.set_extension(_name, getter=_getter, force=True)
    Token.set_extension(_name, getter=_getter, force=True)
Span.set_extension("constituents", getter=_constituents, force=True)
Span.set_extension("children", getter=_children, force=True)
