"""The plain PCFG whose posteriors decide which anchored steps a latent grammar sees."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor, ranges, run_sums, starts_of
from treeproj_fast.grammar.rules.coarse_tables import CoarseTables
from treeproj_fast.grammar.rules.ruleset import ROOT, Rule, RuleSet, Symbol

_ANCHORS_PER_WORD = 1500
_MOST_ANCHORS = 20_000_000
_MOST_ROOM = 8
_CPU = torch.device("cpu")


class Pcfg:
    """A weight for each rule of ``rules``."""

    def __init__(self, rules: RuleSet, weights: Tensor) -> None:
        self.rules, self.weights = rules, weights
        self._tables: dict[torch.device, CoarseTables] = {}

    @classmethod
    def counted(
        cls, counts: Counter[tuple[Symbol, ...]], components: int | Literal["auto"]
    ) -> "Pcfg":
        """A rule's components grow with the root of its count: most are seen once or twice.

        With "auto" they are only the room within which their number is learnt.
        """
        symbols = [*sorted({symbol for rule in counts for symbol in rule} - {ROOT}), ROOT]
        number, totals = {symbol: at for at, symbol in enumerate(symbols)}, Counter[Symbol]()
        for (parent, *_), count in counts.items():
            totals[parent] += count
        rules, weights = [], []
        for (parent, *children), count in sorted(counts.items()):
            if components == "auto":
                size = min(_MOST_ROOM, math.isqrt(count))
            else:
                size = min(components, round(0.7 * count**0.5))
            rules.append(Rule(number[parent], tuple(map(number.__getitem__, children)), size))
            weights.append(count / totals[parent])
        tags = [at for at, symbol in enumerate(symbols) if symbol.role == "tag"]
        return cls(RuleSet(symbols, rules, tags), torch.tensor(weights))

    def prune(
        self,
        lexical: Tensor,
        lengths: Sequence[int],
        threshold: float,
        span_scores: Sequence[Tensor] | None = None,
        limit: int | None = None,
        potentials: Tensor | None = None,
        device: torch.device = _CPU,
    ) -> tuple[list[np.ndarray], Tensor]:
        """Each sentence's anchor keys with a posterior above ``threshold``, and its log Z.

        ``lexical`` is [tokens, tags] log weights. ``span_scores`` has an [n, n] tensor a sentence,
        whose [i, j] is added to the log weight of each tree with that span. The threshold rises
        for a sentence that would keep over ``limit`` anchors a word. ``potentials`` is
        [spans, symbols], added to the log weight for each such node. The work runs on ``device``,
        and the keys are on the host, where forests are laid out.
        """
        peaks = lexical.amax(1, keepdim=True).nan_to_num(neginf=0.0)
        weights = torch.zeros(len(lexical), len(self.rules.symbols))
        weights[:, self.rules.tag_symbols] = (lexical - peaks).exp()
        longest, padded = max(lengths), None
        if span_scores is not None:
            padded = torch.zeros(len(lengths), longest, longest)
            for target, scores in zip(padded, span_scores):
                target[: len(scores), : len(scores)] = scores
        if device not in self._tables:
            self._tables[device] = CoarseTables(self.rules, self.weights, device)
        tables, sizes = self._tables[device], np.array(lengths)
        homes = offset_tensor(tables.floats_needed(sizes))
        counts = torch.empty(len(lengths), 2, dtype=torch.int64, device=device)
        log_inside = torch.empty(len(lengths), device=device)
        given = {"lexical": weights, "span_scores": padded, "potentials": potentials}
        given |= {"tokens": offset_tensor(sizes), "spans": offset_tensor(sizes * (sizes + 1) // 2)}
        given = {name: own.to(device) for name, own in given.items() if own is not None}
        if kernels.runs_gpu_bodies(device):
            given["workspace"] = log_inside.new_empty(int(homes[-1]))
        room = _ANCHORS_PER_WORD * sizes
        while True:
            anchors = counts.new_empty(int(room.sum()))
            kernels.run(
                "prune",
                **tables.fields,
                **given,
                homes=homes.to(device),
                capacities=offset_tensor(room).to(device),
                longest=longest,
                threshold=threshold,
                limit=limit or 0,
                anchors=anchors,
                counts=counts,
                log_inside=log_inside,
            )
            found, ordered = counts.cpu().numpy().T
            if (found <= room).all():
                break
            room = found.copy()
            if room.sum() > _MOST_ANCHORS:
                raise ValueError(
                    f"a threshold of {threshold} keeps {room.sum():,} anchored rules, too many for "
                    "memory; raise it, or use exact mode"
                )
        written = torch.from_numpy(ranges(starts_of(room), found)).to(device)
        each = np.split(anchors.index_select(0, written).cpu().numpy(), found.cumsum()[:-1])
        kept = [np.unique(own) if len(own) > n else own.copy() for own, n in zip(each, ordered)]
        return kept, log_inside + run_sums(peaks[:, 0], lengths).to(device)
