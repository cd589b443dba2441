"""SCI under autograd: the model's own blocks on the chosen spans, checkpointed to the budget."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from treeproj_fast.batching import Ints, filled_slices
from treeproj_fast.models.linear_gradients import DifferentiableProducts
from treeproj_fast.models.stored import replaced
from treeproj_fast.models.tokens import SentenceError, Tokenized
from treeproj_fast.projection.budget import Budget
from treeproj_fast.projection.general import GeneralPasses, GeneralRunner
from treeproj_fast.projection.groups import for_each_group
from treeproj_fast.projection.measure import (
    Spans,
    custom_distances,
    maskable,
    measure,
    pooled_vectors,
)
from treeproj_fast.projection.options import Distance, Setting
from treeproj_fast.projection.plan import Group, Passes
from treeproj_fast.projection.routes import Opened
from treeproj_fast.projection.vectors import distinct_spans

# What pooling and the distance save for each span, in widths.
_WIDTHS_PER_SPAN = 8


def span_distances(
    opened: Opened,
    sentences: Sequence[Tokenized],
    tables: Sequence[Ints],
    setting: Setting,
    distance: Distance,
    bf16: bool,
) -> list[Tensor]:
    """The SCI of each sentence's spans. With gradients on, the route must be a general one."""
    found: dict[int, Tensor] = {}
    runner = None
    if torch.is_grad_enabled():
        assert isinstance(opened.runner, GeneralRunner)
        runner = GradientRunner(opened.runner, sentences, tables, setting)
        opened = opened._replace(runner=runner, passes=None)

    def work(indices: list[int], passes: Passes) -> None:
        own, group = [tables[index] for index in indices], passes.group
        spans, place = distinct_spans(own)
        masked = np.flatnonzero(maskable(group)[spans])
        # The other spans have SCI 0. It hangs on the graph, so that backward always works.
        values = passes.contextual[setting.layer][:0].sum().expand(len(spans.start))
        if runner is None:
            which = masked
            part = measure(
                passes, setting.threshold, [setting.layer], distance, spans.take(masked), bf16
            )[0]
        else:
            order, part = runner.distances(passes, spans.take(masked), distance, bf16)
            which = masked[order]
        values = values.index_copy(0, group.upload(which), part)
        by_sentence = values.index_select(0, group.upload(place)).split(list(map(len, own)))
        found.update(zip(indices, by_sentence))

    def name(index: int, reason: str) -> SentenceError:
        return SentenceError(index, sentences[index].words, reason)

    with torch.autocast(opened.runner.live.device.type, enabled=False):
        for_each_group(opened, sentences, [setting], work, name)
    return [found[index] for index in range(len(sentences))]


class Saved(NamedTuple):
    """The bytes that autograd saves in a pass through all the blocks."""

    fixed: int
    """Whatever the input: copies of weights that are quantised, offloaded or widened."""
    per_token: int


class GradientRunner(GeneralRunner):
    """Activations are kept if all of the call's fit the budget. If not, each group's contextual
    pass and each chunk of spans is checkpointed, and if one of those is too large, each block."""

    def __init__(
        self,
        checked: GeneralRunner,
        sentences: Sequence[Tokenized],
        tables: Sequence[Ints],
        setting: Setting,
    ) -> None:
        super().__init__(checked.route, checked.live, checked.anatomy, checked.budget)
        self._setting, self._by_block, self._is_running = setting, False, False
        self._differentiable = [
            DifferentiableProducts(self.live.device, bf16=bf16) for bf16 in (False, True)
        ]
        _require_loaded(self.live.root)
        longest = max(sentences, key=lambda sentence: len(sentence.ids))
        self._saved = self._measured(longest)
        one = self._saved.per_token * len(longest.ids)  # a contextual pass may add a padded one
        if self._saved.fixed + 2 * one > self._room:
            # The whole forward pass may set something up around its blocks, so none runs alone.
            self._by_block = self.route != "whole"
        if self._by_block:  # one block's activations, and each block's input
            inputs = 4 * self.anatomy.depth * self.anatomy.width
            self._saved = Saved(0, self._saved.per_token // self.anatomy.depth + inputs)
        elif not self._saved.fixed:
            group = Group(sentences, self.anatomy.causal, self.live.device)
            spans, _ = distinct_spans(tables)
            masked = self._segment_bytes(group, spans.take(maskable(group)[spans]))[1].sum()
            self._keeps = int(masked) + one * (len(sentences) + 1) <= self._room

    def use(self, budget: Budget) -> None:
        self.budget, self._keeps = budget, False

    @property
    def _room(self) -> int:
        """For saved activations. The rest is for their gradients and the blocks' temporaries."""
        return self.budget.total // 2

    def floats_kept(self, thresholds: int, layers: int, tokens: int, shared: int) -> int:
        return tokens * self._saved.per_token // 4

    @contextmanager
    def running(self, rough: bool | None = None) -> Iterator[None]:
        with self._with_gradients(bool(rough)), ExitStack() as stack:
            if self._by_block:
                for block in dict.fromkeys(self.anatomy.block_modules(self.live)):
                    alone = functools.partial(self._block_alone, block.forward, bool(rough))
                    stack.enter_context(replaced(block, "forward", alone))
            yield

    def start(
        self, group: Group, thresholds: Sequence[int], layers: Sequence[int]
    ) -> GeneralPasses:
        return self._unit(functools.partial(super().start, group, thresholds, layers))

    def distances(
        self, passes: Passes, spans: Spans, distance: Distance, rough: bool
    ) -> tuple[Ints, Tensor]:
        """An order of the spans, and their distances in it."""
        threshold, layer = self._setting

        def of_chunk(chunk: Spans) -> Tensor:
            found = pooled_vectors(passes, threshold, [layer], chunk, rough)
            _, which, *vectors = zip(*found)
            values = _distances(distance, *map(torch.cat, vectors))
            return values.index_select(0, torch.cat(which).argsort())

        segment, sizes = self._segment_bytes(passes.group, spans)
        by_size = np.argsort(-sizes, kind="stable")  # so that a chunk needs little padding
        rank = np.argsort(by_size)[segment]
        chunks = [
            np.flatnonzero((rank >= part.start) & (rank < part.stop))
            for part in filled_slices(sizes[by_size], self._room - self._saved.fixed)
        ]
        parts = [self._unit(functools.partial(of_chunk, spans.take(chunk))) for chunk in chunks]
        if not parts:
            return segment, passes.contextual[layer].new_zeros(0)
        return np.concatenate(chunks), torch.cat(parts)

    def _segment_bytes(self, group: Group, spans: Spans) -> tuple[Ints, Ints]:
        """The masked pass that serves each span, and the bytes that each pass saves."""
        segments, serving = spans.segments(group)
        blocks = self.anatomy.depth - (0 if self.route == "whole" else self._setting.threshold)
        per_row = self._saved.per_token * (1 if self._by_block else blocks / self.anatomy.depth)
        pooling = 4 * _WIDTHS_PER_SPAN * self.anatomy.width * np.bincount(serving)
        return serving, int(per_row) * self.rows(group, segments) + pooling

    def _unit[Result](self, work: Callable[[], Result]) -> Result:
        return work() if self._keeps else _checkpointed(work)

    @contextmanager
    def _with_gradients(self, rough: bool) -> Iterator[None]:
        """Does nothing inside itself: a block is inside at first, and outside when repeated."""
        with ExitStack() as stack:
            if not self._is_running:
                stack.enter_context(self.live.running(self._differentiable[rough], gradients=True))
                stack.callback(setattr, self, "_is_running", False)
                self._is_running = True
            yield

    def _block_alone(
        self, forward: Callable[..., Any], rough: bool, *args: Any, **kwargs: Any
    ) -> Any:
        def run(*given: Any) -> Any:
            with self._with_gradients(rough):  # a block may work in place on its states
                return forward(*tree_map_only(Tensor, torch.clone, given[:1]), *given[1:], **kwargs)

        return _checkpointed(run, *args)

    def _measured(self, sentence: Tokenized) -> Saved:
        one, two = (self._saved_bytes([sentence] * count) for count in (1, 2))
        fixed, per_token = 2 * one - two, (two - one) // len(sentence.ids)
        # A little is only what sentences share, such as rotary tables.
        return Saved(fixed if fixed > self._room // 16 else 0, max(per_token, 4))

    def _saved_bytes(self, sentences: Sequence[Tokenized]) -> int:
        group = Group(sentences, self.anatomy.causal, self.live.device)
        seen, total = WeakIdKeyDictionary(), 0

        def count(tensor: Tensor) -> None:
            nonlocal total
            whole = tensor if tensor._base is None else tensor._base
            if whole not in seen and not isinstance(whole, nn.Parameter):
                seen[whole] = True
                total += whole.numel() * whole.element_size()

        with self._with_gradients(False), torch.autograd.graph.saved_tensors_hooks(count, _never):
            self.live.forward(group.ids, group.keep)
        return total


def _never(_: None) -> Tensor:
    raise AssertionError("a pass that only counts bytes has no backward pass")


def _checkpointed[Result](work: Callable[..., Result], *args: Any) -> Result:
    # Dropout is off, so there is no random state to restore.
    return checkpoint(work, *args, use_reentrant=False, preserve_rng_state=False)


def _distances(distance: Distance, contextual: Tensor, free: Tensor) -> Tensor:
    if not isinstance(distance, str):
        return custom_distances(distance, contextual, free).float()
    if distance == "euclidean":
        return (contextual - free).norm(dim=1)
    # Half the squared distance of the unit vectors: 1 - cos would cancel.
    return (F.normalize(contextual, dim=1) - F.normalize(free, dim=1)).square().sum(1) / 2


def _require_loaded(root: nn.Module) -> None:
    for name, parameter in root.named_parameters():
        if parameter.is_meta and parameter.requires_grad:
            raise ValueError(
                f"{name} is offloaded, so its gradient would be lost; freeze such weights, "
                "or call under torch.no_grad()"
            )
