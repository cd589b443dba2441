"""Inside-outside and max-rule for Gaussian mixtures with nothing pruned.

Integrating out a rule's children changes only its components' weights, so a span's inside
function of a symbol is a vector over that symbol's rows of the overlap table. Each width is then
one pass over the splits (``csrc/grammar/exact/splits.h``) and one matrix product a symbol.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor
from treeproj_fast.grammar.inference.chart_plan import ChartPlan, Products
from treeproj_fast.grammar.inference.interface import Best, Inference, run_decoder
from treeproj_fast.grammar.weights.member import Potentials
from treeproj_fast.grammar.words.spans import span_numbers, spans_from
from treeproj_fast.grammar.words.vocabulary import Tokens

_TINY = 1e-37


class Arena:
    """Memory that one batch's charts hand on to the next. Fresh pages cost as much as the sums."""

    def __init__(self, usual: int, device: torch.device) -> None:
        self._usual, self._memory, self._used = usual, torch.empty(0, device=device), 0

    def reset(self, floats: int) -> None:
        self._used = 0
        if floats > len(self._memory):
            self._memory = self._memory.new_empty(0)  # frees the smaller one first
            self._memory = kernels.large_buffer(max(floats, self._usual), self._memory.device)

    def take(self, *shape: int) -> Tensor:
        start, self._used = self._used, self._used + math.prod(shape)
        return self._memory[start : self._used].view(shape)


class Charts(Inference[list[Best]]):
    """Every tree of each sentence. Between passes it holds no chart, unless given an ``arena``."""

    def __init__(self, plan: ChartPlan, tokens: Tokens, members: int, arena: Arena | None) -> None:
        self.plan, self.tokens, self.members, self.arena = plan, tokens, members, arena
        self.lengths, self.count = tokens.lengths, len(tokens.lengths)
        self.tags, self.places = tokens.candidate_scores.isfinite().T.nonzero().T
        if spans := tokens.spans:
            reach = torch.from_numpy(spans_from(np.array(self.lengths)))
            extents, firsts = (reach > torch.arange(max(self.lengths))[:, None]).nonzero().T
            order = span_numbers(self.lengths, firsts, extents).to(plan.device)
            self.biases = spans.weight * spans.odds.index_select(0, order).flatten()

    def inside(self, potentials: Potentials) -> Tensor:
        return _Pass(self, 1).inside(0, _Panels(self.plan, potentials))

    def gradient(self, potentials: Potentials, weights: Tensor) -> tuple[Tensor, Tensor]:
        filled, panels = _Pass(self, 1), _Panels(self.plan, potentials)
        changes = _Panels(self.plan, potentials._replace(table=torch.zeros_like(panels.table)))
        log_inside = filled.inside(0, panels)
        filled.outside(0, panels, changes, weights[:, None])
        return log_inside, changes.table

    def decode(self, members: Iterable[Potentials]) -> list[Best]:
        filled, insides = _Pass(self, self.members), []
        for at, potentials in enumerate(members):
            insides.append(filled.inside(at, panels := _Panels(self.plan, potentials)))
            filled.outside(at, panels)
        return filled.decode(insides)


class _Pass:
    """The charts of a batch, one for each member of a product."""

    def __init__(self, batch: Charts, members: int) -> None:
        self.plan, self.lengths = plan, lengths = batch.plan, batch.lengths
        device, sizes = plan.device, torch.tensor(lengths)
        arena = batch.arena or Arena(0, device)
        arena.reset(sum(plan.floats_needed(n, members) for n in lengths))
        counts = (sizes - torch.arange(max(lengths))[:, None]).clamp_min(0)
        first = offset_tensor(counts.flatten())[:-1].view_as(counts).T.contiguous()
        self.tokens, self.spans = sum(lengths), int(counts.sum())
        edges = [*(first[0] - self.tokens).tolist(), self.spans - self.tokens]
        self.widths = [slice(a, b) for a, b in pairwise(edges[1:])]  # among the wide spans
        whole = first[torch.arange(len(sizes)), sizes - 1]
        self.whole = whole.to(device)
        self.short, self.long = (
            rows.nonzero()[:, 0].to(device) for rows in (sizes == 1, sizes > 1)
        )
        self._of_extent = sizes.argsort().to(device).split((sizes - 1).bincount().tolist())
        by_tag = batch.places.to(device).split(batch.tags.bincount().tolist())
        self.tokens_of = {tag: own for tag, own in zip(plan.rules.tags, by_tag) if len(own)}
        wide, unary = self.spans - self.tokens, len(plan.unary_columns)
        self.words = arena.take(members, self.tokens, plan.columns).zero_()
        self.wide = arena.take(members, wide, plan.wide_columns)
        self.wide[..., -kernels.PADDING :] = 0
        self.sums = arena.take(members, wide, plan.rows)  # later their gradients
        self.word_sides = arena.take(2, self.tokens, 2, len(plan.components))  # inside, outside
        self.wide_sides = arena.take(2, wide, plan.wide_sides)
        self.words_outside = arena.take(self.tokens, plan.columns)
        self.wide_outside = arena.take(self.tokens, plan.wide_columns)  # of one width
        self.outers = arena.take(self.tokens, plan.rows)
        self.posteriors = arena.take(self.tokens, plan.binary_rules)
        self.bounds = arena.take(wide, plan.binary_rules)
        self.unary_inside, self.unary_outside = arena.take(2, members, self.spans, unary)
        self.unary_outside.zero_()
        self.exponents = torch.zeros(members, self.spans, dtype=torch.int32, device=device)
        self.workspace = self.words.new_empty(len(lengths), len(plan.components))
        self.unary_table = self.words.new_zeros(members, unary, unary)
        self.roots = self.words.new_empty(members, len(lengths), len(plan.root_columns))
        self.lexical = self.words.new_zeros(self.tokens, len(plan.rules.symbols))
        self.is_biased = batch.biases is not None
        biases = self.lexical.new_zeros(()) if batch.biases is None else batch.biases.detach()
        size = self.spans * len(plan.rules.symbols)
        self.potentials = biases.expand(size).exp().view(self.spans, -1)
        self.unary_potentials = arena.take(self.spans, unary)
        torch.index_select(self.potentials, 1, plan.unary_parents, out=self.unary_potentials)
        self._geometry = {
            "potentials": self.potentials,
            "lengths": sizes.to(device, torch.int32),
            "first_spans": first.to(device, torch.int32),
        }

    def inside(self, member: int, panel: "_Panels") -> Tensor:
        """Each sentence's log Z, less its tokens' offsets."""
        plan = self.plan
        self.unary_table[member][*plan.chains[:2]] = panel.table[panel.chain_offsets()]
        for tag, tokens in self.tokens_of.items():
            own = panel.lexical(tag, len(tokens)).sum(1) * self.potentials[tokens, tag, None]
            _part(self.words[member], plan.columns_of(tag)).index_copy_(0, tokens, own)
        self._close(member, panel, self.words[member], slice(self.tokens))
        for extent, spans in enumerate(self.widths, 1):
            kernels.run("split_sums", **self._split_arguments(member, extent))
            products, chart = plan.products_at(extent), self.wide[member, spans]
            panel.multiply(products.forward, self.sums[member, spans], chart)
            self._close(member, panel, chart, self._among_all(spans))
        masses = self.roots[member]
        masses[self.short] = self.words[member][self.whole[self.short]][:, plan.root_columns]
        whole = self.wide[member][self.whole[self.long] - self.tokens]
        masses[self.long] = _read(whole, plan.root_columns)
        masses *= panel.root_weights()
        exponents = self.exponents[member, self.whole].double()
        return (masses.sum(1).double().log() + exponents * 0.6931471805599453).float()

    def outside(
        self,
        member: int,
        panel: "_Panels",
        changes: "_Panels | None" = None,
        weights: Tensor | float = 1.0,
    ) -> None:
        """Leave the posteriors that ``decode`` reads, or put the gradient of sum(weights * log Z)
        in ``changes``. It uses up the inside pass."""
        plan, totals = self.plan, self.roots[member].sum(1, keepdim=True)
        seeds = torch.where(totals > 0, weights / totals, 0.0)
        self.roots[member] *= seeds
        word_sides, wide_sides = self.word_sides[1].zero_(), self.wide_sides[1].zero_()
        # The gradient by a log potential is its node's posterior.
        nodes = None
        if changes and self.is_biased:
            nodes = changes.table[-self.potentials.numel() :].view_as(self.potentials)
        at_roots = seeds * panel.root_weights()
        chart = self._seeded(len(self.widths), at_roots)
        for extent, spans in reversed(list(enumerate(self.widths, 1))):
            products, outers = plan.products_at(extent), self.outers[: len(chart)]
            is_first = not (changes or member)
            posteriors = self.bounds[spans] if is_first else self.posteriors[: len(chart)].zero_()
            self._open(member, panel, changes, nodes, chart, self._among_all(spans))
            panel.multiply(products.backward, chart, outers)
            if changes:
                changes.add_products(products, self.sums[member, spans], chart)
            chart = self._seeded(extent - 1, at_roots)
            kernels.run(
                "split_gradients",
                **self._split_arguments(member, extent),
                outers=outers,
                first_outer=spans.start + self.tokens,
                narrower=chart,
                word_sides_outside=word_sides,
                wide_sides_outside=wide_sides,
                posteriors=posteriors,
            )
            if nodes is not None:
                nodes[self._among_all(spans)].index_add_(1, plan.binary_parents, posteriors)
            if member:
                self.bounds[spans].mul_(posteriors)
        self._open(member, panel, changes, nodes, chart, slice(self.tokens))

        lexical = torch.zeros_like(self.lexical)
        for tag, tokens in self.tokens_of.items():
            outer = _part(chart, plan.columns_of(tag))[tokens] * self.potentials[tokens, tag, None]
            found = (panel.lexical(tag, len(tokens)) * outer[:, None]).sum((1, 2))
            lexical[tokens, tag] = found if changes else found.clamp_min(_TINY)
            if changes:
                changes.lexical(tag, len(tokens)).copy_(outer[:, None])
        if nodes is not None:
            nodes[: self.tokens] += lexical
        if not changes:
            self.lexical += lexical.log()
            return
        changes.root_weights().copy_(
            self.roots[member].sum(0) / panel.root_weights().clamp_min(_TINY)
        )
        chains = (self.unary_inside[member] * self.unary_potentials).T @ self.unary_outside[member]
        changes.table.index_add_(0, panel.chain_offsets(), chains[*plan.chains[:2]])

    def decode(self, insides: list[Tensor]) -> list[Best]:
        plan, best = self.plan, self.words.new_empty(self.spans, 2, self.lexical.shape[1] + 1)
        return run_decoder(
            "chart_decode",
            self.lengths,
            insides,
            **self._geometry,
            words=self.words,
            wide=self.wide,
            exponents=self.exponents,
            rules=plan.chart_rules,
            steps=plan.steps,
            first_steps=plan.first_steps,
            outers=self.sums,
            bounds=self.bounds,
            lexical=self.lexical,
            roots=self.roots,
            unary_inside=self.unary_inside,
            unary_outside=self.unary_outside,
            unary_table=self.unary_table,
            best=best,
            choices=self.exponents.new_empty(best.numel(), 2),
        )

    def _seeded(self, extent: int, at_roots: Tensor) -> Tensor:
        """The outside weights of one width: zeros, but for the spans that are whole sentences."""
        spans = self._among_all(self.widths[extent - 1]) if extent else slice(0, self.tokens)
        chart = (self.wide_outside if extent else self.words_outside)[: spans.stop - spans.start]
        chart.zero_()
        if len(sentences := self._of_extent[extent]):
            rows = chart.new_zeros(len(sentences), chart.shape[1])
            _write(rows, self.plan.root_columns, at_roots[sentences])
            chart[self.whole[sentences] - spans.start] = rows
        return chart

    def _close(self, member: int, panel: "_Panels", chart: Tensor, spans: slice) -> None:
        """Add the chains of one and two unary rules."""
        products = self.plan.on_phrases if spans.start else self.plan.on_words
        self.unary_inside[member, spans].copy_(_read(chart, self.plan.unary_columns))
        panel.multiply(products.forward, self._chains(member, spans)[1], chart, add=True)

    def _chains(self, member: int, spans: slice) -> tuple[Tensor, Tensor]:
        """Each unary component's weight over a base alone, and over a base or another unary."""
        potentials = self.unary_potentials[spans]
        single = self.unary_inside[member, spans] * potentials
        return single, single.addcmul(single @ self.unary_table[member], potentials)

    def _open(
        self,
        member: int,
        panel: "_Panels",
        changes: "_Panels | None",
        nodes: Tensor | None,
        chart: Tensor,
        spans: slice,
    ) -> None:
        """The reverse of ``_close``: outside weights reach the slots that unary rules read."""
        products = self.plan.on_phrases if spans.start else self.plan.on_words
        outer, potentials = self.unary_outside[member, spans], self.unary_potentials[spans]
        panel.multiply(products.backward, chart, outer)
        through_another = (outer * potentials) @ self.unary_table[member].T
        if changes:
            single, both = self._chains(member, spans)
            changes.add_products(products, both, chart)
            if nodes is not None:
                posteriors = both * outer + single * through_another
                nodes[spans].index_add_(1, self.plan.unary_parents, posteriors)
        outer *= potentials
        _write(chart, self.plan.unary_columns, outer.addcmul(through_another, potentials))

    def _among_all(self, wide_spans: slice) -> slice:
        return slice(wide_spans.start + self.tokens, wide_spans.stop + self.tokens)

    def _split_arguments(self, member: int, extent: int) -> dict[str, Any]:
        return {
            **self._geometry,
            **self.plan.run_ends,
            "words": self.words[member, None],
            "wide": self.wide[member, None],
            "exponents": self.exponents[member, None],
            "components": self.plan.components,
            "extent": extent,
            "word_sides": self.word_sides[0],
            "wide_sides": self.wide_sides[0],
            "workspace": self.workspace,
            "sums": self.sums[member],
        }


class _Panels:
    """An overlap table, or its gradient, seen symbol by symbol."""

    def __init__(self, plan: ChartPlan, potentials: Potentials) -> None:
        self.plan, self.table = plan, potentials.table.detach()
        self.panels = potentials.arguments["panels"]
        self._rules, self._words = (
            self.panels.tolist(),
            potentials.arguments["lexical_panels"].tolist(),
        )

    def matrix(self, symbol: int, lexical: bool = False) -> Tensor:
        offset, _, rows, _, width = (self._words if lexical else self._rules)[symbol]
        padded = self.table[offset : offset + rows * width].view(rows, width)
        return padded[:, : self.plan.rules.column_counts[symbol]]

    def root_weights(self) -> Tensor:
        return self.matrix(self.plan.rules.root)[:, 0]

    def lexical(self, tag: int, tokens: int) -> Tensor:
        """[tokens, components, columns]"""
        return self.matrix(tag, lexical=True).unflatten(0, (tokens, -1))

    def chain_offsets(self) -> Tensor:
        return self.panels[self.plan.chains[2], 0] + self.plan.chains[3]

    def multiply(self, strips: Tensor, inputs: Tensor, outputs: Tensor, add: bool = False) -> None:
        tables = {"strips": strips, "panels": self.panels, "table": self.table}
        kernels.run("panel_products", **tables, inputs=inputs, outputs=outputs, add=add)

    def add_products(self, products: Products, inside: Tensor, outside: Tensor) -> None:
        for symbol, rows, inputs, columns in products.each:
            own = self.matrix(symbol)[rows.start : rows.stop]
            own.addmm_(_part(inside, inputs).T, _part(outside, columns))


def _part(chart: Tensor, columns: range) -> Tensor:
    return chart.narrow(1, columns.start, len(columns))


def _read(chart: Tensor, columns: Tensor) -> Tensor:
    """A wide chart lacks the other symbols' columns; its last ones are always zero."""
    return chart.gather(1, columns.clamp_max(chart.shape[1] - 1).expand(len(chart), -1))


def _write(chart: Tensor, columns: Tensor, values: Tensor) -> None:
    chart.scatter_(1, columns.clamp_max(chart.shape[1] - 1).expand(len(chart), -1), values)
