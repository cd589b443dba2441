"""Batches of parse forests (``csrc/grammar/forest/``): inside, outside and max-rule over them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.grammar.passes import Graphs, Potentials, offsets_of
from treeproj_fast.grammar.rules import BLOCK, RuleSet
from treeproj_fast.grammar.settings import MAX_COMPONENTS

NODES_PER_WORD = 6
Nodes = list[list[int]]
"""A parse as (symbol, start, end, is_tag) in pre-order. Empty when there is none."""


class Layout(NamedTuple):
    """How many numbers a kind of grammar keeps for each rule, and which slots they read."""

    rule_table: Tensor
    lexical_components: int


class Forests(Graphs):
    """The trees that anchored steps make. Sentence i covers ``lengths[i]`` of the batch's tokens
    from ``starts[i]``, so several forests may share a sentence. The first ``trees`` of them
    hold one tree each."""

    def __init__(
        self,
        rules: RuleSet,
        layout: Layout,
        anchors: Sequence[np.ndarray],
        starts: Sequence[int],
        lengths: Sequence[int],
        device: torch.device,
        trees: int = 0,
        name_edges: bool = False,
    ) -> None:
        counts = np.array([len(keys) for keys in anchors])
        blocks = -(-int(layout.rule_table[:, 1].max()) // BLOCK)
        rooms = 3 * counts, 2 * counts, 2 * counts, 2 * blocks * counts + MAX_COMPONENTS
        fields: list[Any] = [starts, lengths]
        for room in rooms:
            fields += [room.cumsum() - room, room]
        extents = torch.from_numpy(np.stack([*fields, 0 * counts, 0 * counts], 1).astype(np.int32))
        shapes = {"cells": (8,), "productions": (8,), "edges": (2,), "columns": ()}
        tables = {
            name: torch.empty(int(room.sum()), *shape, dtype=torch.int32)
            for (name, shape), room in zip(shapes.items(), rooms)
        }
        self.tokens = max(start + length for start, length in zip(starts, lengths))
        self.tagged = torch.zeros(self.tokens, len(rules.symbols), dtype=torch.bool)
        self._edge_anchors = torch.full((len(tables["edges"]),), -1) if name_edges else None
        self._edge_rooms = rooms[2].tolist()
        kernels.run(
            "build_forest",
            edge_anchors=self._edge_anchors,
            extents=extents,
            **tables,
            steps=rules.step_table,
            rules=layout.rule_table,
            lexical_components=layout.lexical_components,
            trees=trees,
            anchors=torch.from_numpy(np.concatenate(anchors)),
            offsets=offsets_of(counts.tolist()),
            tagged=self.tagged,
        )
        super().__init__(tables | {"extents": extents}, len(anchors), len(tables["edges"]), device)
        self.starts = list(starts)
        blocks_used, widest_cell = extents[:, 9].long() + extents[:, 10], extents[:, 11]
        self._floats = int(((2 * BLOCK + 1) * blocks_used + 4 * widest_cell).max())

    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, bool]]:
        return self._floats, {}

    def scored_anchors(self, edge_scores: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each forest's anchor keys, ascending, and their scores. Needs ``name_edges``."""
        assert self._edge_anchors is not None
        pieces = (t.split(self._edge_rooms) for t in (self._edge_anchors, edge_scores.cpu()))
        return [(keys[keys >= 0].numpy(), own[keys >= 0].numpy()) for keys, own in zip(*pieces)]

    def decode(self, edge_scores: Tensor) -> tuple[list[Nodes], Tensor]:
        """Each forest's tree with the greatest sum of edge scores, and that sum."""
        blocks = len(self.tables["columns"])
        integers: dict[str, Any] = {"dtype": torch.int32, "device": self.device}
        nodes = torch.empty(self.tokens * NODES_PER_WORD, 4, **integers)
        counts, scores = torch.empty(self.count, **integers), edge_scores.new_empty(self.count)
        kernels.run(
            "forest_decode",
            **self.tables,
            edge_scores=edge_scores,
            best=edge_scores.new_empty(blocks),
            choices=torch.empty(blocks, 2, **integers),
            nodes=nodes,
            counts=counts,
            scores=scores,
        )
        return read_nodes(nodes, counts, self.starts), scores


def read_nodes(nodes: Tensor, counts: Tensor, starts: Sequence[int]) -> list[Nodes]:
    """Split a decoder's output by sentence."""
    rows = nodes.cpu().numpy()
    return [
        rows[start * NODES_PER_WORD :][:count].tolist()
        for start, count in zip(starts, counts.tolist())
    ]
