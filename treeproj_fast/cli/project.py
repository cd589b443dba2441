"""``treeproj project``: the tree projection of each sentence in a file."""

__lazy_modules__ = [
    "tqdm",
    "treeproj_fast.projection.measure",
    "treeproj_fast.models.tokens",
    "treeproj_fast.projection.projector",
]

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import tqdm
import typer

from treeproj_fast.cli import options as shared
from treeproj_fast.cli.streaming import Input
from treeproj_fast.models.tokens import SentenceError, Tokenized, TooLongError
from treeproj_fast.projection.measure import on_spans
from treeproj_fast.projection.options import CHOICES, Options, require_choice
from treeproj_fast.projection.projector import Projection, Projector
from treeproj_fast.trees import Sentence, Summary

_LARGEST_WINDOW = 4096


def _choice(option: str) -> typer.models.OptionInfo:
    return typer.Option(help=f"One of {', '.join(CHOICES[option])}.")


def project(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    file: shared.InputFile,
    threshold: Annotated[
        int | None, typer.Option(help="The first masked block. Default: half the depth.")
    ] = None,
    layer: Annotated[int, typer.Option(help="The block to read; -1 is the final output.")] = -1,
    distance: Annotated[str, _choice("distance")] = "cosine",
    decoder: Annotated[str, _choice("decoder")] = "greedy",
    score: Annotated[str, _choice("score")] = "split",
    context: Annotated[
        str | None, typer.Option(help="Text before each sentence; with --chat, the system turn.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Each sentence is the user's turn in the chat template.")
    ] = False,
    control: Annotated[
        bool, typer.Option("--control", help="Compare with the same architecture, untrained.")
    ] = False,
    seed: Annotated[int, typer.Option(help="For the control and every other random draw.")] = 0,
    precision: Annotated[str, _choice("precision")] = "fp32",
    dtype: Annotated[
        str, typer.Option(help="Of the weights: auto (as stored), float32, bfloat16 or float16.")
    ] = "auto",
    device_map: Annotated[
        str | None, typer.Option(help="As in transformers: auto spreads the model over devices.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the GPU if there is one.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub branch, tag or commit.")] = None,
    bos: Annotated[bool, typer.Option(help="Put a causal model's BOS in front.")] = True,
    as_json: shared.Json = False,
    encoding: shared.Encoding = "utf-8",
    format: shared.Format = None,
    skip_long: shared.SkipLong = False,
    skip_bad: shared.SkipBad = False,
    keep_lines: shared.KeepLines = False,
    raw: shared.Raw = False,
    language: shared.Language = None,
) -> None:
    """Write each sentence's tree on stdout, and a summary with 95% intervals on stderr."""
    chosen = Options(distance, decoder, score, seed)
    require_choice("precision", precision)
    source = Input(file, encoding, format, skip_long, skip_bad, keep_lines, raw, language)

    @functools.cache  # at the first sentence, so that a fault in the file costs no wait
    def projectors() -> "list[Projector]":
        with shared.starting_up():
            projector = Projector.from_pretrained(
                model,
                device=device,
                revision=revision,
                precision=precision,
                add_bos=bos,
                dtype=dtype,
                device_map=device_map,
            )
            return [projector, projector.untrained(seed)] if control else [projector]

    options = vars(chosen) | {"threshold": threshold, "layer": layer}
    run = _Run(source, projectors, {"context": context, "chat": chat}, options, as_json)
    source.answer(run.project, _LARGEST_WINDOW)
    print(*run.report(), sep="\n", file=sys.stderr)


@contextmanager
def _counting_spans() -> Iterator[None]:
    """A second bar, for when sentences are slow to come."""
    with tqdm.tqdm(unit=" spans", delay=2, disable=None, leave=False) as bar:
        before = on_spans.set(bar.update)
        try:
            yield
        finally:
            on_spans.reset(before)


class _Run:
    """Projects with the model and its control, if any, and keeps what the summary needs."""

    def __init__(
        self,
        source: Input,
        projectors: "Callable[[], list[Projector]]",
        surroundings: dict[str, Any],
        options: dict[str, Any],
        as_json: bool,
    ) -> None:
        self._source, self._projectors = source, projectors
        self._surroundings, self._options, self._as_json = surroundings, options, as_json
        self._summary, self._grouped = Summary(seed=options["seed"]), 0

    def project(self, window: list[Sentence]) -> list[str | None]:
        tokens = self._tokenize(window)
        sentences = [window[at] for at in tokens]
        try:
            with _counting_spans():
                found = [
                    own.project(tokens.values(), **self._options) for own in self._projectors()
                ]
        except SentenceError as error:
            raise self._source.error(sentences[error.index], error.reason) from None
        results, *control = found
        self._summary.add(results, [s.tree for s in sentences if s.tree] or None, *control)
        self._grouped += sum(bool(result.groups) for result in results)
        lines = dict(zip(tokens, map(self._line, sentences, *found)))
        return list(map(lines.get, range(len(window))))

    def report(self) -> list[str]:
        projector, *control = self._projectors()
        options, count = self._options, self._summary.sentences
        threshold = projector.depth // 2 if options["threshold"] is None else options["threshold"]
        lines = [
            f"{count} sentences; threshold {threshold}, layer {options['layer']}, "
            f"{options['distance']} distance, {options['decoder']} decoder, "
            f"{projector.route.name} route; 95% intervals in brackets",
            str(self._summary),
        ]
        if self._grouped:
            lines.append(f"in {self._grouped} sentences a token joins words, which no split cuts")
        if not control:
            lines.append("untrained models score above 0 too: --control compares with one")
        return lines

    def _tokenize(self, window: list[Sentence]) -> "dict[int, Tokenized]":
        given = [sentence.tree or sentence.words for sentence in window]
        usable = {}
        for at, tokens in enumerate(self._projectors()[0].tokenize(given, **self._surroundings)):
            if isinstance(tokens, TooLongError):
                self._source.too_long(window[at], tokens.reason)
            elif isinstance(tokens, SentenceError):
                raise self._source.error(window[at], tokens.reason)
            else:
                usable[at] = tokens
        return usable

    def _line(
        self, sentence: Sentence, result: "Projection", control: "Projection | None" = None
    ) -> str:
        if not self._as_json:
            return str(result.tree)
        record = result._asdict() | {"tree": str(result.tree)} | self._source.place(sentence)
        if control:
            record["control"] = {"tree": str(control.tree), "score": control.score}
        return json.dumps(record, ensure_ascii=False)
