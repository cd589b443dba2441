"""The public face of tree projections."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.kernels import halves
from treeproj_fast.kernels.agreement import require_agreement
from treeproj_fast.kernels.matmul import bf16_pays
from treeproj_fast.models.anatomy import Anatomy, probe_ids
from treeproj_fast.models.examining import examine
from treeproj_fast.models.live import LiveModel, NotFiniteError, UnsupportedModelError
from treeproj_fast.models.loading import load_pretrained
from treeproj_fast.models.paper import PaperEncoder
from treeproj_fast.models.tokens import (
    Context,
    SentenceError,
    SentenceLike,
    Tokenized,
    TooLongError,
    require_tokens,
    tokenize,
)
from treeproj_fast.models.untrained import untrained_copy
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.engine import Engine, Outcome, Progress, Request
from treeproj_fast.projection.gradients import span_distances
from treeproj_fast.projection.loss import loss_terms
from treeproj_fast.projection.options import (
    Distance,
    Options,
    Setting,
    require_choice,
    require_whole,
    resolve_settings,
)
from treeproj_fast.projection.routes import ModelChangedError, Opened, Route, open_route
from treeproj_fast.projection.vectors import checked_spans, span_vectors
from treeproj_fast.projection.witness import probe_for
from treeproj_fast.trees import Tree, bracket_score
from treeproj_fast.trees.spans import Span


class Projection(NamedTuple):
    words: tuple[str, ...]
    """A ``Text`` if the sentence was one."""
    tree: Tree
    score: float
    score_kind: str
    """Which of the scores this is: they are different quantities."""
    threshold: int
    layer: int
    groups: tuple[Span, ...] = ()
    """Spans of words that a token joins. Each is a flat node of the tree, and no split cuts it."""


class Tuning(NamedTuple):
    threshold: int
    """The one with the highest t_parseval; the lowest such on a tie."""
    t_parseval: dict[int, float]


def t_score(projections: Sequence[Projection]) -> float:
    """The corpus mean of the tree score."""
    if len({projection.score_kind for projection in projections}) != 1:
        raise ValueError("t_score needs at least one projection, and all with one kind of score")
    return sum(projection.score for projection in projections) / len(projections)


class Projector:
    """Tree projections of a live model, which is read anew in each call and left as it was.

    ``tokenizer`` is a Hugging Face one or a function ``f(text, add_special_tokens=True) -> ids``.
    With ``precision="bf16"`` matrix products are in bfloat16 where that is quicker, and close
    splits are decided again in float32. ``memory_budget`` is in bytes, beyond the model.
    ``add_bos`` puts a causal model's BOS in front when its tokenizer adds none.

    Sentences are strings (split on white space), lists of words, ``Text`` or trees. ``context`` is
    the text before them: one string, or one for each. With ``chat`` a sentence is the user's turn
    in the tokenizer's chat template, and the context is the system turn.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        precision: str = "fp32",
        memory_budget: int | None = None,
        add_bos: bool = True,
    ) -> None:
        require_choice("precision", precision)
        if memory_budget is not None and not memory_budget > 0:
            raise ValueError(f"memory_budget must be a positive number of bytes: {memory_budget}")
        self.model, self.tokenizer, self.precision, self.add_bos = (
            model,
            tokenizer,
            precision,
            add_bos,
        )
        self.memory_budget = None if memory_budget is None else int(memory_budget)
        self._live = LiveModel(model)
        self._top_id = 1
        self._latest: tuple[Tokenized, list[Setting]] | None = None

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        device: str | torch.device | None = None,
        revision: str | None = None,
        precision: str = "fp32",
        memory_budget: int | None = None,
        add_bos: bool = True,
        **loading: Any,
    ) -> "Projector":
        """Load a hub name or a folder in its own dtype, on the GPU if there is one.

        Other keywords, such as ``dtype`` and ``device_map``, go to transformers.
        """
        require_choice("precision", precision)
        if device is not None and loading.get("device_map") is not None:
            raise ValueError("give device or device_map, not both")
        loaded = load_pretrained(name, kernels.resolve_device(device), revision, **loading)
        return cls(*loaded, precision=precision, memory_budget=memory_budget, add_bos=add_bos)

    @property
    def depth(self) -> int:
        return self._examine().depth

    @property
    def route(self) -> Route:
        """How the spans of the latest call would be run now, and why not in a faster way.

        Before any call, it is for a short sentence.
        """
        depth = self.depth
        ids = tuple(probe_ids(min(10, self._live.max_tokens), self._top_id).tolist())
        short = Tokenized(("",) * (len(ids) - 2), ids, tuple(range(1, len(ids))))
        sentence, settings = self._latest or (short, [Setting(0, -1)])
        thresholds = {min(setting.threshold, depth - 1) for setting in settings}
        layers = {min(setting.layer, depth - 1) for setting in settings}
        _, _, opened = self._open([sentence], sorted(thresholds), sorted(layers))
        assert opened is not None
        return opened.route

    def charts(
        self,
        sentences: Iterable[SentenceLike],
        threshold: int | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        context: Context = None,
        chat: bool = False,
        progress: Progress | None = None,
    ) -> list[Tensor]:
        """An ``[n, n]`` tensor a sentence: ``[i, j]`` is the SCI of words i to j, 0 for j < i.

        Where a token joins words in a group, a span inside the group has the group's SCI, and one
        that crosses its edge is infinite.
        """
        options = Options(distance)
        tokens, found = self.compute(
            sentences,
            [threshold],
            [layer],
            options,
            progress,
            context=context,
            chat=chat,
            chart=True,
        )
        return list(map(word_chart, tokens, *found.values()))

    def parse(
        self,
        sentences: Iterable[SentenceLike],
        threshold: int | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        decoder: str = "greedy",
        context: Context = None,
        chat: bool = False,
        progress: Progress | None = None,
    ) -> list[Tree]:
        """The trees alone, which take the fewest spans to find."""
        options = Options(distance, decoder)
        tokens, found = self.compute(
            sentences,
            [threshold],
            [layer],
            options,
            progress,
            context=context,
            chat=chat,
            tree=True,
        )
        return list(map(_tree, tokens, *found.values()))

    def project(
        self,
        sentences: Iterable[SentenceLike],
        threshold: int | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        decoder: str = "greedy",
        score: str = "split",
        seed: int = 0,
        context: Context = None,
        chat: bool = False,
        progress: Progress | None = None,
    ) -> list[Projection]:
        """Each sentence's tree and score. ``seed`` is for ``score="sampled"``."""
        options: dict[str, Any] = {"distance": distance, "decoder": decoder, "score": score}
        options |= {"seed": seed, "context": context, "chat": chat}
        found = self.grid(sentences, [threshold], [layer], progress=progress, **options)
        return next(iter(found.values()))

    def grid(
        self,
        sentences: Iterable[SentenceLike],
        thresholds: Iterable[int | None],
        layers: Iterable[int] = (-1,),
        *,
        context: Context = None,
        chat: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> dict[Setting, list[Projection]]:
        """``project``, with its options, for each (threshold, layer), sharing their passes.

        Pairs whose layer lies below the threshold are left out.
        """
        chosen = Options(**options)
        tokens, found = self.compute(
            sentences,
            thresholds,
            layers,
            chosen,
            progress,
            context=context,
            chat=chat,
            tree=True,
            score=True,
        )
        return {
            setting: [
                Projection(
                    s.words, _tree(s, outcome), outcome.score, chosen.score, *setting, s.groups
                )
                for s, outcome in zip(tokens, outcomes)
            ]
            for setting, outcomes in found.items()
        }

    def tune_threshold(
        self,
        gold: Sequence[Tree],
        thresholds: Iterable[int] | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        decoder: str = "greedy",
        context: Context = None,
        chat: bool = False,
        progress: Progress | None = None,
    ) -> Tuning:
        """The threshold whose trees best match ``gold``; by default from 0 to half the depth."""
        if not gold or not all(isinstance(tree, Tree) for tree in gold):
            raise ValueError("tune_threshold needs gold trees, such as those of read_trees")
        if thresholds is None:
            thresholds = range(self.depth // 2 + 1)
        options = Options(distance, decoder)
        tokens, found = self.compute(
            gold, thresholds, [layer], options, progress, context=context, chat=chat, tree=True
        )
        scores = {
            setting.threshold: bracket_score(gold, list(map(_tree, tokens, outcomes))).f1
            for setting, outcomes in sorted(found.items())
        }
        return Tuning(max(scores, key=scores.__getitem__), scores)

    def vectors(
        self,
        sentences: Iterable[SentenceLike],
        spans: Iterable[Iterable[Span]],
        threshold: int | None = None,
        *,
        layer: int = -1,
        context: Context = None,
        chat: bool = False,
    ) -> list[tuple[Tensor, Tensor]]:
        """The contextual and context-free vectors of each sentence's spans, both ``[spans, d]``."""
        tokens, settings, opened = self._open(sentences, [threshold], [layer], context, chat)
        tables = checked_spans(tokens, list(spans))
        if opened is None:
            return []
        with torch.no_grad(), torch.autocast(self._live.device.type, enabled=False):
            return span_vectors(opened, tokens, tables, settings[0])

    def sci(
        self,
        sentences: Iterable[SentenceLike],
        spans: Iterable[Iterable[Span]],
        threshold: int | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        context: Context = None,
        chat: bool = False,
    ) -> list[Tensor]:
        """The SCI of each sentence's spans, as a differentiable ``[spans]`` tensor."""
        options, native = Options(distance), not torch.is_grad_enabled()
        tokens, settings, opened = self._open(
            sentences, [threshold], [layer], context, chat, native=native
        )
        tables = checked_spans(tokens, list(spans))
        if opened is None:
            return []
        bf16 = self.precision == "bf16" and bf16_pays(self._live.device)
        return span_distances(opened, tokens, tables, settings[0], options.distance, bf16)

    def loss(
        self,
        sentences: Iterable[SentenceLike],
        trees: Iterable[Tree] | None = None,
        threshold: int | None = None,
        *,
        layer: int = -1,
        distance: Distance = "cosine",
        context: Context = None,
        chat: bool = False,
    ) -> Tensor:
        """Minus the mean "split" score of the trees, right-binarised, or else of the model's own
        greedy trees. It is differentiable, but for the choice of those."""
        tokens = require_tokens(self.tokenize(sentences, context=context, chat=chat))
        if trees is None:
            trees = self.parse(tokens, threshold, layer=layer, distance=distance)
        spans, weights = loss_terms(tokens, trees)
        values = torch.cat(self.sci(tokens, spans, threshold, layer=layer, distance=distance))
        return (values * torch.from_numpy(weights).to(values)).sum()

    def untrained(self, seed: int = 0) -> "Projector":
        """A projector like this one, over the same architecture with fresh weights."""
        return type(self)(
            untrained_copy(self._live, require_whole("seed", seed)),
            self.tokenizer,
            precision=self.precision,
            memory_budget=self.memory_budget,
            add_bos=self.add_bos,
        )

    def tokenize(
        self, sentences: Iterable[SentenceLike], *, context: Context = None, chat: bool = False
    ) -> list[Tokenized | SentenceError]:
        """Each sentence's tokens, or why this model cannot take it.

        The tokens may stand for the sentence and its context in later calls, also with other
        checkpoints.
        """
        return self._tokenize(sentences, context, chat)[0]

    def compute(
        self,
        sentences: Iterable[SentenceLike],
        thresholds: Iterable[int | None],
        layers: Iterable[int],
        options: Options,
        progress: Progress | None = None,
        *,
        context: Context = None,
        chat: bool = False,
        **wanted: bool,
    ) -> tuple[list[Tokenized], dict[Setting, list[Outcome]]]:
        """The one path under every method: any of ``chart``, ``tree`` and ``score``, unwrapped."""
        tokens, settings, opened = self._open(sentences, thresholds, layers, context, chat)
        if opened is None:
            return [], {setting: [] for setting in settings}
        device = self._live.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            request, causal = Request(settings, options, **wanted), opened.runner.anatomy.causal
            bf16 = self.precision == "bf16" and bf16_pays(device)
            engine = Engine(opened, request, bf16 and request.repays_bf16(tokens, causal))
            return tokens, engine.run(tokens, progress)

    def _open(
        self,
        sentences: Iterable[SentenceLike],
        thresholds: Iterable[int | None],
        layers: Iterable[int],
        context: Context = None,
        chat: bool = False,
        *,
        native: bool = True,
    ) -> tuple[list[Tokenized], list[Setting], Opened | None]:
        """A call's tokens and settings, and a route checked for them if there are any."""
        if isinstance(sentences, str | Tree):
            raise TypeError("sentences must be a list of sentences; put a single one in a list")
        sentences, thresholds, layers = list(sentences), list(thresholds), list(layers)
        for _ in range(2):
            checked, anatomy = self._tokenize(sentences, context, chat)
            settings = resolve_settings(anatomy.depth, thresholds, layers)
            tokens = require_tokens(checked)
            if not tokens:
                return tokens, settings, None
            require_agreement("span passes", self._live.device, _small_case)
            budget = Budget.of(self.memory_budget, self._live.device)
            with self._naming_the_sentence(tokens), suppress(ModelChangedError):
                opened = open_route(self._live, anatomy, tokens, settings, budget, native=native)
                self._latest = probe_for(tokens), settings
                return tokens, settings, opened
        raise UnsupportedModelError("it behaves differently from one forward pass to the next")

    def _tokenize(
        self, sentences: Iterable[SentenceLike], context: Context, chat: bool
    ) -> tuple[list[Tokenized | SentenceError], Anatomy]:
        if isinstance(sentences, str | Tree):
            raise TypeError("sentences must be a list of sentences; put a single one in a list")
        found = tokenize(self.tokenizer, list(sentences), context, chat)
        tops = [max(s.ids) if isinstance(s, Tokenized) else 0 for s in found]
        self._top_id = max([self._top_id, *tops])
        with self._naming_the_sentence(found):
            anatomy = self._examine()
        bos = (
            getattr(self.tokenizer, "bos_token_id", None)
            if anatomy.causal and self.add_bos
            else None
        )
        positions, vocabulary = self._live.max_tokens, self._live.vocabulary
        for index, (sentence, top) in enumerate(zip(found, tops)):
            if isinstance(sentence, SentenceError):
                continue
            if bos is not None:
                sentence = found[index] = sentence.with_bos(bos)
            if len(sentence.ids) > positions:
                counted = f"{len(sentence.ids)} tokens" + " with its context" * bool(context)
                reason = f"it has {counted}, and the model has {positions} positions"
                found[index] = TooLongError(index, sentence.words, reason)
            elif vocabulary and top >= vocabulary:
                reason = f"it has token id {top}, and the model knows {vocabulary} tokens"
                found[index] = SentenceError(index, sentence.words, reason)
        return found, anatomy

    @contextmanager
    def _naming_the_sentence(
        self, sentences: Sequence[Tokenized | SentenceError]
    ) -> Iterator[None]:
        """If a probe finds states that are not finite, name the first sentence that has such."""
        try:
            yield
        except NotFiniteError as error:
            for index, sentence in enumerate(sentences):
                if isinstance(sentence, Tokenized) and not self._live.is_finite_on(sentence.ids):
                    raise SentenceError(index, sentence.words, str(error)) from None
            raise

    def _examine(self) -> Anatomy:
        vocabulary = self._live.vocabulary
        self._top_id = vocabulary - 1 if vocabulary else self._top_id
        return examine(self._live, self._top_id)


def _small_case(device: torch.device) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = PaperEncoder(40, depth=2, width=64, heads=2, hidden=96, positions=40)
    projector = Projector(model.to(device), tokenizer=None)
    sentences = [
        Tokenized(("",) * n, (41, *range(n), 40), tuple(range(1, n + 2))) for n in (35, 1, 6)
    ]
    charts = projector.charts(sentences, 0, distance="euclidean")
    # Kernels that fail the check against the model's own code would merely be passed over.
    return [
        *charts,
        halves.small_case(device),
        torch.tensor(float(projector.route.name == "native")),
    ]


def _tree(sentence: Tokenized, outcome: Outcome) -> Tree:
    return sentence.tree([(start, end) for start, _, end in outcome.nodes])


def word_chart(sentence: Tokenized, outcome: Outcome) -> Tensor:
    """The chart of the words, from that of the leaves."""
    if not sentence.groups:
        return outcome.chart
    rows = [
        (leaf, word > first, word < last)
        for leaf, (first, last) in enumerate(sentence.leaves)
        for word in range(first, last + 1)
    ]
    leaf, starts_inside, ends_inside = torch.tensor(rows, device=outcome.chart.device).T
    crosses = (starts_inside[:, None] + ends_inside > 0) & (leaf[:, None] != leaf)
    return outcome.chart[leaf[:, None], leaf].masked_fill(crosses, torch.inf).triu()
