"""The plain PCFG whose posteriors decide which anchored steps a latent grammar sees."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor, run_sums
from treeproj_fast.grammar.rules.ruleset import (
    ROOT,
    Kind,
    Rule,
    RuleSet,
    Symbol,
    int_table,
)

_ANCHORS_PER_WORD = 1500
_MOST_ANCHORS = 20_000_000
_MOST_ROOM = 8


class Pcfg:
    """A weight for each rule of ``rules``. It runs on the CPU, where forests are laid out."""

    def __init__(self, rules: RuleSet, weights: Tensor) -> None:
        self.rules, self.weights = rules, weights
        of_rule = weights.tolist()
        step_weights = []
        unary: dict[tuple[int, int], float] = {}
        pairs: dict[tuple[int, int], list[tuple[int, float]]] = {}
        for parent, kind, left, right, rule, inner_rule in rules.steps:
            weight = 1.0 if kind == Kind.LEXICAL else of_rule[rule]
            weight *= of_rule[inner_rule] if kind == Kind.CHAIN else 1.0
            step_weights.append(weight)
            if kind == Kind.BINARY:
                pairs.setdefault((left, right), []).append((parent, weight))
            elif kind == Kind.UNARY:
                unary[parent, left] = weight
        # Neighbours then run loops of equal length, and seldom wait on the same sum.
        links = sorted(unary, key=lambda link: (link[0] + link[1]) % len(rules.symbols))
        link_weights = [unary[link] for link in links]
        records = []
        for left, right in sorted(
            pairs, key=lambda pair: (pair[0] in rules.wide, pair[1] in rules.wide, len(pairs[pair]))
        ):
            parents = pairs[left, right]
            wide = left in rules.wide, right in rules.wide
            records.append((left, right, *wide, len(links), len(parents)))
            links += [(parent, 0) for parent, _ in parents]
            link_weights += [weight for _, weight in parents]
        self._tables: dict[str, Tensor | int] = {
            "steps": rules.step_table,
            "step_weights": torch.tensor(step_weights),
            "pairs": int_table(records, 6),
            "links": int_table(links, 2),
            "link_weights": torch.tensor(link_weights),
            "unary_links": len(unary),
        }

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
    ) -> tuple[list[np.ndarray], Tensor]:
        """Each sentence's anchor keys with a posterior above ``threshold``, and its log Z.

        ``lexical`` is [tokens, tags] log weights. ``span_scores`` has an [n, n] tensor a sentence,
        whose [i, j] is added to the log weight of each tree with that span. The threshold rises
        for a sentence that would keep over ``limit`` anchors a word. ``potentials`` is
        [spans, symbols], added to the log weight for each such node.
        """
        peaks = lexical.amax(1, keepdim=True).nan_to_num(neginf=0.0)
        weights = torch.zeros(len(lexical), len(self.rules.symbols))
        weights[:, self.rules.tag_symbols] = (lexical - peaks).exp()
        longest, padded = max(lengths), None
        if span_scores is not None:
            padded = torch.zeros(len(lengths), longest, longest)
            for target, scores in zip(padded, span_scores):
                target[: len(scores), : len(scores)] = scores
        counts, log_inside = torch.empty(len(lengths), dtype=torch.int64), torch.empty(len(lengths))
        room = [_ANCHORS_PER_WORD * length for length in lengths]
        while True:
            capacities = offset_tensor(room)
            anchors = torch.empty(sum(room), dtype=torch.int64)
            kernels.run(
                "prune",
                **self._tables,
                lexical=weights,
                span_scores=padded,
                potentials=potentials,
                tokens=offset_tensor(lengths),
                spans=offset_tensor([n * (n + 1) // 2 for n in lengths]),
                capacities=capacities,
                longest=longest,
                threshold=threshold,
                limit=limit or 0,
                anchors=anchors,
                counts=counts,
                log_inside=log_inside,
            )
            if bool((counts <= torch.tensor(room)).all()):
                break
            room = counts.tolist()
            if sum(room) > _MOST_ANCHORS:
                raise ValueError(
                    f"a threshold of {threshold} keeps {sum(room):,} anchored rules, too many for "
                    "memory; raise it, or use exact mode"
                )
        keys = anchors.numpy()
        kept = [keys[at : at + n].copy() for at, n in zip(capacities.tolist(), counts.tolist())]
        return kept, log_inside + run_sums(peaks[:, 0], lengths)
