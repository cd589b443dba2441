"""Batches of tag lattices (``csrc/grammar/lattice/``): forward, backward and the best path."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offsets_of
from treeproj_fast.grammar.inference.interface import Graphs
from treeproj_fast.grammar.rules.ruleset import BLOCK
from treeproj_fast.grammar.weights.member import Potentials
from treeproj_fast.grammar.words.vocabulary import Tokens

_KEPT_FLOATS = 1 << 22
"""The backward pass computes the overlaps again when a sentence has more than this many."""


class Lattices(Graphs[np.ndarray]):
    """The tags that each mask of ``kept``, [positions, tags], allows. Position i holds the token
    ``words[i]``, so that the repeats of a word can share their emissions."""

    def __init__(
        self,
        tokens: Tokens,
        words: Tensor,
        lengths: list[int],
        kept: list[Tensor],
        device: torch.device,
    ) -> None:
        self.tokens, self.lengths, self.device = tokens, lengths, device
        sizes, word_of = np.tile(lengths, len(kept)), np.tile(words.numpy(), len(kept))
        boundary = kept[0].shape[1]
        spots, tags = np.divmod(np.flatnonzero(torch.cat(kept).numpy()), boundary)
        pairs = word_of[spots] * boundary + tags
        needed = np.zeros((word_of.max() + 1) * boundary, dtype=bool)
        needed[pairs] = True
        distinct, emissions = np.flatnonzero(needed), np.empty(len(needed), dtype=np.int32)
        emissions[distinct] = np.arange(len(distinct))
        self.places, self.tags = map(torch.from_numpy, np.divmod(distinct, boundary))

        shifts = np.arange(1, len(sizes) + 1).repeat(sizes)  # the boundaries before each token
        self._positions = np.arange(len(word_of)) + shifts
        bounds = offsets_of(sizes + 1)
        counts = np.bincount(np.concatenate([self._positions[spots], bounds]))
        candidates = np.zeros((len(spots) + len(bounds), 2), dtype=np.int32)
        rows = np.arange(len(spots)) + shifts[spots]
        candidates[:, 0] = boundary
        candidates[rows, 0], candidates[rows, 1] = tags, emissions[pairs]
        edges = counts[:-1] * counts[1:]
        first_edges, first_triples = offsets_of(edges), offsets_of(edges[:-1] * counts[2:])
        tables = {
            "bounds": bounds,
            "first_candidates": offsets_of(counts),
            "first_edges": first_edges,
            "candidates": candidates,
        }
        self.tables = {name: torch.from_numpy(table).to(device) for name, table in tables.items()}
        self.count, self.edges, self._most_words = len(sizes), int(first_edges[-1]), max(lengths)
        self._most_edges = int(np.diff(first_edges[bounds]).max())
        self._most_triples = int((first_triples[bounds[1:] - 1] - first_triples[bounds[:-1]]).max())

    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, Any]]:
        components = potentials.arguments["components"]
        width = components + -components % BLOCK
        matrices = self._most_triples * components * width
        keep = matrices <= _KEPT_FLOATS and self.device.type == "cpu"
        floats = self._most_words + 1 + 2 * self._most_edges * width + keep * matrices
        return floats, {"keep_matrices": keep}

    def decode(self, members: Iterable[Potentials]) -> np.ndarray:
        """Each position's tag."""
        (edge_scores, _), candidates = self.posteriors(members), self.tables["candidates"]
        tags = candidates.new_empty(len(self.tables["first_edges"]))
        kernels.run(
            "lattice_decode",
            **self.tables,
            edge_scores=edge_scores,
            best=edge_scores.new_empty(len(candidates)),
            previous=candidates.new_empty(len(candidates)),
            tags=tags,
        )
        return tags.cpu().numpy()[self._positions]
