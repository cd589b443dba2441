"""Batches of parse forests (``csrc/grammar/forest/``): inside, outside and max-rule over them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor, starts_of
from treeproj_fast.grammar.inference.interface import Best, Graphs, run_decoder
from treeproj_fast.grammar.rules.ruleset import BLOCK, RuleSet
from treeproj_fast.grammar.settings import MAX_COMPONENTS
from treeproj_fast.grammar.weights.member import Layout, Potentials
from treeproj_fast.grammar.words.spans import span_numbers
from treeproj_fast.grammar.words.vocabulary import Tokens


class Forests(Graphs[list[Best]]):
    """The trees that anchored steps make: each sentence's ``gold`` tree, its ``rivals``, or both.

    ``cutoff`` drops the Gaussians that are lighter than this share of the heaviest.
    """

    def __init__(
        self,
        rules: RuleSet,
        layout: Layout,
        tokens: Tokens,
        device: torch.device,
        *,
        gold: Sequence[np.ndarray] = (),
        rivals: Sequence[np.ndarray] = (),
        cutoff: float = 0.0,
        name_edges: bool = False,
    ) -> None:
        if cutoff and not layout.mixtures:
            raise ValueError("component pruning needs a GM-LVeG")
        anchors, self.tokens, self.lengths = [*gold, *rivals], tokens, tokens.lengths
        counts, self.count = np.array([len(keys) for keys in anchors]), len(anchors)
        blocks = -(-int(layout.rule_table[:, 1].max()) // BLOCK)
        rooms = 3 * counts, 2 * counts, 2 * counts, 2 * blocks * counts + MAX_COMPONENTS
        fields = [np.resize(field, self.count) for field in (starts_of(self.lengths), self.lengths)]
        fields += [field for room in rooms for field in (starts_of(room), room)]
        extents = torch.from_numpy(np.stack([*fields, 0 * counts, 0 * counts], 1).astype(np.int32))
        shapes = {"cells": (8,), "productions": (8,), "edges": (2,), "columns": ()}
        tables = {"extents": extents} | {
            name: torch.empty(int(room.sum()), *shape, dtype=torch.int32)
            for (name, shape), room in zip(shapes.items(), rooms)
        }
        self.edges, self._edge_rooms = len(tables["edges"]), rooms[2].tolist()
        self._edge_anchors = torch.full((self.edges,), -1) if name_edges else None
        tagged = torch.zeros(len(tokens.scores), len(rules.symbols), dtype=torch.bool)
        spans = tokens.spans
        nodes = (
            None if spans is None else torch.zeros(len(tables["productions"]), 3, dtype=torch.int32)
        )
        kernels.run(
            "build_forest",
            constituents=nodes,
            **tables,
            edge_anchors=self._edge_anchors,
            steps=rules.step_table,
            rules=layout.rule_table,
            lexical_components=layout.lexical_components,
            trees=len(gold),
            anchors=torch.from_numpy(np.concatenate(anchors)),
            offsets=offset_tensor(counts),
            tagged=tagged,
        )
        self.tables, self.device = {name: t.to(device) for name, t in tables.items()}, device
        self.tags, self.places = tagged[:, rules.tag_symbols].T.nonzero().T
        entries = torch.zeros_like(tagged, dtype=torch.int32)
        entries.T[tagged.T] = torch.arange(len(self.tags), dtype=torch.int32)
        self._fields: dict[str, Any] = {
            "entries": entries.to(device),
            **({"cutoff": cutoff} if layout.mixtures else {}),
        }
        blocks_used, widest_cell = extents[:, 9].long() + extents[:, 10], extents[:, 11]
        self._floats = int(((2 * BLOCK + 1) * blocks_used + 4 * widest_cell).max())
        if spans and nodes is not None:
            first, extent, symbol = nodes.long().T
            cells = span_numbers(self.lengths, first, extent) * len(rules.symbols) + symbol
            # The root symbol is over every tree, and keeps no potential.
            weights = (spans.weight * (symbol != rules.root)).to(device)
            self.biases = spans.odds.flatten().index_select(0, cells.to(device)) * weights

    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, Any]]:
        return self._floats, self._fields | {"biased": self.biases is not None}

    def edge_anchors(self) -> Sequence[Tensor]:
        """For each forest, each edge's anchor key, or -1 if it has none. Needs ``name_edges``."""
        assert self._edge_anchors is not None
        return self._edge_anchors.split(self._edge_rooms)

    def decode(self, members: Iterable[Potentials]) -> list[Best]:
        return self.best(*self.posteriors(members))

    def best(self, scores: Tensor, insides: list[Tensor] | None = None) -> list[Best]:
        """The trees with the greatest sum of their edges' ``scores``."""
        columns, insides = self.tables["columns"], insides or [scores.new_zeros(self.count)]
        return run_decoder(
            "forest_decode",
            self.lengths,
            insides,
            **self.tables,
            edge_scores=scores,
            best=scores.new_empty(len(columns)),
            choices=columns.new_empty(len(columns), 2),
        )
