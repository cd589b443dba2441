"""Inside-outside and max-rule for Gaussian mixtures with nothing pruned.

Integrating out a rule's children changes only its components' weights, so a span's inside
function of a symbol is a vector over that symbol's rows of the overlap table. Each width is then
one pass over the splits (``csrc/grammar/exact/splits.h``) and one matrix product a symbol.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.grammar.chart_plan import ChartPlan, Products
from treeproj_fast.grammar.forest import NODES_PER_WORD, Nodes, read_nodes
from treeproj_fast.grammar.passes import Potentials

_TINY = 1e-37


class Arena:
    """Memory that one batch's chart hands on to the next. Fresh pages cost as much as the sums."""

    def __init__(self, floats: int, device: torch.device) -> None:
        self._memory, self._used = torch.empty(floats, device=device), 0

    def reset(self) -> None:
        self._used = 0

    def take(self, *shape: int) -> Tensor:
        start, self._used = self._used, self._used + math.prod(shape)
        return self._memory[start : self._used].view(shape)


class Chart:
    """The charts of a batch of sentences, one for each member of a product.

    ``tagged`` says which lexical rules the members' potentials hold, with ``components`` each.
    """

    def __init__(
        self,
        plan: ChartPlan,
        lengths: Sequence[int],
        tagged: Tensor,
        components: int,
        members: int = 1,
        arena: Arena | None = None,
    ) -> None:
        self.plan, self.components, device = plan, components, plan.device
        arena = arena or Arena(sum(plan.floats_needed(n, members) for n in lengths), device)
        arena.reset()
        sizes = torch.tensor(lengths)
        counts = (sizes - torch.arange(max(lengths))[:, None]).clamp_min(0)
        first = (counts.flatten().cumsum(0).view_as(counts) - counts).T.contiguous()
        self.tokens, self.spans = sum(lengths), int(counts.sum())
        self.starts = first[:, 0].tolist()
        edges = [*(first[0] - self.tokens).tolist(), self.spans - self.tokens]
        self.widths = [slice(a, b) for a, b in pairwise(edges[1:])]  # among the wide spans
        whole = first[torch.arange(len(sizes)), sizes - 1]
        self.whole = whole.to(device)
        self.short, self.long = (
            rows.nonzero()[:, 0].to(device) for rows in (sizes == 1, sizes > 1)
        )
        self.tokens_of = {
            tag: found.to(device)
            for tag in plan.rules.tags
            if len(found := tagged[:, tag].nonzero()[:, 0])
        }
        wide, unary = self.spans - self.tokens, len(plan.unary_columns)
        self.words = arena.take(members, self.tokens, plan.columns).zero_()
        self.wide = arena.take(members, wide, plan.wide_columns)
        self.wide[..., -kernels.PADDING :] = 0
        self.sums = arena.take(members, wide, plan.rows)  # later their gradients
        self.pairs, self.pairs_outside = arena.take(2, self.spans, 2, plan.run_ends["both_end"])
        self.words_outside = arena.take(self.tokens, plan.columns)
        self.wide_outside = arena.take(wide, plan.wide_columns)
        self.outers = arena.take(self.tokens, plan.rows)
        self.posteriors = arena.take(self.tokens, plan.binary_rules)
        self.bounds = arena.take(wide, plan.binary_rules).zero_()
        self.unary_inside, self.unary_outside = arena.take(2, members, self.spans, unary)
        self.unary_outside.zero_()
        self.exponents = torch.zeros(members, self.spans, dtype=torch.int32, device=device)
        self.workspace = self.words.new_empty(len(lengths), len(plan.components))
        self.unary_table = self.words.new_zeros(members, unary, unary)
        self.roots = self.words.new_empty(members, len(lengths), len(plan.root_columns))
        self.lexical = self.words.new_zeros(self.tokens, len(plan.rules.symbols))
        self._geometry = {
            "lengths": sizes.to(device, torch.int32),
            "first_spans": first.to(device, torch.int32),
        }

    def inside(self, member: int, table: Tensor, panels: Tensor) -> Tensor:
        """Each sentence's log Z, less its tokens' offsets."""
        plan, panel = self.plan, _Panels(self.plan, table, panels)
        self.unary_table[member][*plan.chains[:2]] = table[panel.chain_offsets()]
        for tag, tokens in self.tokens_of.items():
            own = panel.lexical(tag, self.components).sum(1)
            _part(self.words[member], plan.columns_of(tag)).index_copy_(0, tokens, own)
        self._close(member, panel, self.words[member], slice(self.tokens))
        for extent, spans in enumerate(self.widths, 1):
            arguments = self._split_arguments(member, extent)
            kernels.run("split_sums", **arguments, workspace=self.workspace)
            products, chart = (
                plan.longer if extent > 1 else plan.two_words,
                self.wide[member, spans],
            )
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
        self, member: int, table: Tensor, panels: Tensor, weights: Tensor | None = None
    ) -> Tensor | None:
        """Leave the posteriors that ``decode`` reads or, given ``weights``, return the table's
        gradient of sum(weights * log Z). It uses up the inside pass."""
        plan, panel = self.plan, _Panels(self.plan, table, panels)
        changes = None if weights is None else _Panels(plan, torch.zeros_like(table), panels)
        totals = self.roots[member].sum(1, keepdim=True)
        seeds = torch.where(totals > 0, (1 if weights is None else weights[:, None]) / totals, 0.0)
        self.roots[member] *= seeds
        words, wide = self.words_outside.zero_(), self.wide_outside.zero_()
        self.pairs_outside.zero_()
        for chart, sentences, before in ((words, self.short, 0), (wide, self.long, self.tokens)):
            rows = chart.new_zeros(len(sentences), chart.shape[1])
            _write(rows, plan.root_columns, seeds[sentences] * panel.root_weights())
            chart[self.whole[sentences] - before] = rows

        for extent, spans in reversed(list(enumerate(self.widths, 1))):
            products, chart = plan.longer if extent > 1 else plan.two_words, wide[spans]
            outers, posteriors = self.outers[: len(chart)], self.posteriors[: len(chart)].zero_()
            self._open(member, panel, changes, chart, self._among_all(spans))
            panel.multiply(products.backward, chart, outers)
            if changes:
                changes.add_products(products, self.sums[member, spans], chart)
            kernels.run(
                "split_gradients",
                **self._split_arguments(member, extent),
                outers=outers,
                first_outer=spans.start + self.tokens,
                workspace=self.workspace[:, : self.pairs.shape[2]],
                words_outside=words,
                wide_outside=wide,
                pairs_outside=self.pairs_outside,
                posteriors=posteriors,
            )
            if not changes:
                self.bounds[spans].add_(posteriors.clamp_min_(_TINY).log_())
        self._open(member, panel, changes, words, slice(self.tokens))

        lexical = torch.zeros_like(self.lexical)
        for tag, tokens in self.tokens_of.items():
            outer = _part(words, plan.columns_of(tag))[tokens, None]
            if changes:
                changes.lexical(tag, self.components).copy_(outer)
            else:
                found = (panel.lexical(tag, self.components) * outer).sum((1, 2))
                lexical[tokens, tag] = found.clamp_min(_TINY)
        if not changes:
            self.lexical += lexical.log()
            return None
        changes.root_weights().copy_(
            self.roots[member].sum(0) / panel.root_weights().clamp_min(_TINY)
        )
        chains = self.unary_inside[member].T @ self.unary_outside[member]
        return changes.table.index_add_(0, panel.chain_offsets(), chains[*plan.chains[:2]])

    def decode(self) -> tuple[list[Nodes], Tensor]:
        """Each sentence's max-rule-product tree, and the logarithm of its product."""
        plan, sentences = self.plan, len(self.starts)
        best = self.words.new_empty(self.spans, 2, len(plan.rules.symbols) + 1)
        nodes = self.exponents.new_empty(self.tokens * NODES_PER_WORD, 4)
        counts, scores = self.exponents.new_empty(sentences), self.words.new_empty(sentences)
        kernels.run(
            "chart_decode",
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
            nodes=nodes,
            counts=counts,
            scores=scores,
        )
        return read_nodes(nodes, counts, self.starts), scores

    def _close(self, member: int, panel: "_Panels", chart: Tensor, spans: slice) -> None:
        """Add the chains of one and two unary rules."""
        products = self.plan.on_phrases if spans.start else self.plan.on_words
        single = self.unary_inside[member, spans].copy_(_read(chart, self.plan.unary_columns))
        both = single.addmm(single, self.unary_table[member])
        panel.multiply(products.forward, both, chart, add=True)

    def _open(
        self, member: int, panel: "_Panels", changes: "_Panels | None", chart: Tensor, spans: slice
    ) -> None:
        """The reverse of ``_close``: outside weights reach the slots that unary rules read."""
        products = self.plan.on_phrases if spans.start else self.plan.on_words
        single, outer = self.unary_inside[member, spans], self.unary_outside[member, spans]
        panel.multiply(products.backward, chart, outer)
        if changes:
            changes.add_products(products, single.addmm(single, self.unary_table[member]), chart)
        _write(chart, self.plan.unary_columns, outer.addmm(outer, self.unary_table[member].T))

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
            "pairs": self.pairs,
            "sums": self.sums[member],
        }


class _Panels:
    """An overlap table, or its gradient, seen symbol by symbol."""

    def __init__(self, plan: ChartPlan, table: Tensor, panels: Tensor) -> None:
        self.plan, self.table, self.panels, self._records = plan, table, panels, panels.tolist()

    def matrix(self, symbol: int) -> Tensor:
        offset, _, rows, _, width = self._records[symbol]
        padded = self.table[offset : offset + rows * width].view(rows, width)
        return padded[:, : self.plan.rules.column_counts[symbol]]

    def root_weights(self) -> Tensor:
        return self.matrix(self.plan.rules.root)[:, 0]

    def lexical(self, tag: int, components: int) -> Tensor:
        """[tokens, components, columns]"""
        return self.matrix(tag)[self.plan.rules.row_counts[tag] :].unflatten(0, (-1, components))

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


def log_inside(
    plan: ChartPlan, lengths: Sequence[int], tagged: Tensor, components: int, potentials: Potentials
) -> Tensor:
    """Each sentence's log Z, less its tokens' offsets, with a gradient for the table."""
    layout = (plan, lengths, tagged, components)
    return _LogInside.apply(potentials.table, potentials.arguments["panels"], layout)


class _LogInside(torch.autograd.Function):
    """The backward pass fills the chart again: keeping it would hold megabytes a sentence."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, panels: Tensor, layout: tuple[Any, ...]) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(table, panels)
        return Chart(*layout).inside(0, table, panels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        chart = Chart(*ctx.layout)
        table, panels = ctx.saved_tensors
        chart.inside(0, table, panels)
        return chart.outside(0, table, panels, weights), None, None
