"""Takes tokenised sentences through groups, passes, search and decoding."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treeproj_fast import chart
from treeproj_fast.models.tokens import SentenceError, Tokenized
from treeproj_fast.projection.groups import NotFiniteSentenceError, for_each_group
from treeproj_fast.projection.measure import measure
from treeproj_fast.projection.options import Options, Setting
from treeproj_fast.projection.plan import Group, Passes, layers_by_threshold
from treeproj_fast.projection.routes import Opened
from treeproj_fast.projection.scores import tree_scores
from treeproj_fast.projection.search import Need, RoundingError, Search

_LEAST_BF16_ROWS = 4000

type Progress = Callable[[int], object]
"""Called with the number of sentences just finished."""


class Outcome(NamedTuple):
    """One sentence at one setting. What was not asked for is empty, or 0."""

    chart: Tensor = torch.empty(0)
    nodes: Sequence[Sequence[int]] = ()
    """(start, split, end) in pre-order."""
    score: float = 0.0


class Request(NamedTuple):
    settings: list[Setting]
    options: Options
    chart: bool = False
    tree: bool = False
    score: bool = False

    @property
    def need(self) -> Need:
        if not self.tree:
            return "chart"
        if self.chart or (self.score and self.options.score == "uniform"):
            return "chart and tree"
        return "scored tree" if self.score else "tree"

    def repays_bf16(self, sentences: Sequence[Tokenized], causal: bool) -> bool:
        """Whether there are rows enough to pay for rounding the weights and measuring the error."""
        is_whole = self.need.startswith("chart") or self.options.decoder == "cky"
        sizes = (sentence.bounds[-1] - sentence.bounds[0] for sentence in sentences)
        rows = (n * n * (0.5 if causal else n / 6 + 1.5 if is_whole else 1) for n in sizes)
        return sum(rows) >= _LEAST_BF16_ROWS


class Engine:
    """Serves one request."""

    def __init__(self, opened: Opened, request: Request, bf16: bool) -> None:
        self._opened, self._runner, self._request = opened, opened.runner, request
        if request.tree and request.options.decoder == "cky" and self._runner.anatomy.causal:
            raise ValueError(
                "decoder='cky' would give the left-branching tree for every sentence, because in a "
                "causal model each prefix has SCI 0; use the greedy decoder"
            )
        self._layers_at = layers_by_threshold(request.settings)
        distance = request.options.distance
        # How rounding moves a user's own distance is unknown, so that is computed in float32.
        self._rounding = {
            threshold: RoundingError(distance, request.tree)
            if bf16 and isinstance(distance, str)
            else None
            for threshold in self._layers_at
        }

    def run(
        self, sentences: Sequence[Tokenized], progress: Progress | None = None
    ) -> dict[Setting, list[Outcome]]:
        same: dict[tuple, list[int]] = defaultdict(list)
        for index, sentence in enumerate(sentences):
            same[sentence.ids, sentence.bounds].append(index)
        copies = list(same.values())
        outcomes = {setting: [Outcome()] * len(sentences) for setting in self._request.settings}

        def work(indices: list[int], passes: Passes) -> None:
            for setting, results in self._run_group(passes):
                for at, outcome in zip(indices, results):
                    first, *others = copies[at]
                    outcomes[setting][first] = outcome
                    for index in others:  # a caller may edit one chart in place
                        outcomes[setting][index] = outcome._replace(chart=outcome.chart.clone())
            if progress:
                progress(sum(len(copies[at]) for at in indices))

        def name(at: int, reason: str) -> SentenceError:
            return SentenceError(copies[at][0], sentences[copies[at][0]].words, reason)

        distinct = [sentences[first] for first, *_ in copies]
        for_each_group(self._opened, distinct, self._request.settings, work, name)
        return outcomes

    def _run_group(self, passes: Passes) -> Iterator[tuple[Setting, list[Outcome]]]:
        request, group = self._request, passes.group
        for threshold, layers in self._layers_at.items():
            spans_of = functools.partial(
                measure, passes, threshold, layers, request.options.distance
            )
            search = Search(
                group, len(layers), spans_of, self._rounding[threshold], self._wave_rows
            )
            found = search.charts(request.need, request.options.decoder)
            if not (finite := found.isfinite().flatten(2).all(2).all(0)).all():
                raise NotFiniteSentenceError(int((~finite).nonzero()[0]))
            for layer, charts in zip(layers, found):
                yield Setting(threshold, layer), self._read(group, charts)

    @property
    def _wave_rows(self) -> int:
        """The rows that take as long as a block's fixed costs: launches and reading weights."""
        flops_per_row = 24 * self._runner.anatomy.width**2
        fixed_flops = 1e11 if self._runner.live.device.type == "cuda" else 3e7
        return 40 + int(fixed_flops / flops_per_row)

    def _read(self, group: Group, charts: Tensor) -> list[Outcome]:
        request, options = self._request, self._request.options
        lengths = group.words.tolist()
        found: dict[str, list] = {}
        if request.chart:
            found["chart"] = [table[:n, :n].clone() for table, n in zip(charts, lengths)]
        if request.tree:
            nodes = (chart.cky if options.decoder == "cky" else chart.greedy)(charts, lengths).nodes
            found["nodes"] = [tree[: n - 1] for tree, n in zip(nodes.tolist(), lengths)]
            if request.score:
                scores = tree_scores(options.score, group, charts, nodes, options.seed)
                found["score"] = scores.tolist()
        return [Outcome(**dict(zip(found, values))) for values in zip(*found.values())]
