"""Batches of tag lattices (``csrc/grammar/lattice/lattice.h``), and the HMM that prunes them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from treeproj_fast import kernels
from treeproj_fast.grammar.passes import Graphs, Potentials, offsets_of
from treeproj_fast.grammar.rules import BLOCK

_KEPT_FLOATS = 1 << 22
"""The backward pass computes the overlaps again when a sentence has more than this many."""


def prune_tags(
    transitions: Tensor, scores: Tensor, words: Tensor, lengths: Sequence[int], threshold: float
) -> Tensor:
    """[tokens, tags]: whether the tag's HMM posterior is above ``threshold``.

    ``transitions`` is P(column | row), with the boundary last. Token i has ``scores[words[i]]``.
    """
    tags = scores.shape[1]
    if threshold == 0:
        return torch.ones(len(words), tags, dtype=torch.bool)
    padding = kernels.PADDING - tags % kernels.PADDING
    kept = torch.empty(len(words), tags, dtype=torch.bool)
    kernels.run(
        "prune_tags",
        transitions=functional.pad(transitions[:, :tags], (0, padding)),
        reversed=functional.pad(transitions.T[:, :tags], (0, padding)).contiguous(),
        emissions=functional.pad(scores.exp(), (0, padding)),
        words=words,
        offsets=offsets_of(lengths),
        longest=max(lengths),
        threshold=threshold,
        kept=kept,
    )
    return kept


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], sizes.cumsum()])


class Lattices(Graphs):
    """``kept`` is [tokens, tags], and token i is the word ``words[i]``. Tokens of one word share
    their emissions: ``places`` and ``tags`` list the (word, tag) pairs that are needed."""

    def __init__(
        self, kept: Tensor, words: Tensor, lengths: Sequence[int], device: torch.device
    ) -> None:
        sizes, boundary, word_of = np.array(lengths), kept.shape[1], words.numpy()
        tokens, tags = np.divmod(np.flatnonzero(kept.numpy()), boundary)
        pairs = word_of[tokens] * boundary + tags
        needed = np.zeros((word_of.max() + 1) * boundary, dtype=bool)
        needed[pairs] = True
        distinct, emissions = np.flatnonzero(needed), np.empty(len(needed), dtype=np.int32)
        emissions[distinct] = np.arange(len(distinct))
        self.places, self.tags = map(torch.from_numpy, np.divmod(distinct, boundary))

        shifts = np.arange(1, len(sizes) + 1).repeat(sizes)  # the boundaries before each token
        self._positions = np.arange(len(word_of)) + shifts
        bounds = _offsets(sizes + 1)
        counts = np.bincount(np.concatenate([self._positions[tokens], bounds]))
        candidates = np.zeros((len(tokens) + len(bounds), 2), dtype=np.int32)
        rows = np.arange(len(tokens)) + shifts[tokens]
        candidates[:, 0] = boundary
        candidates[rows, 0], candidates[rows, 1] = tags, emissions[pairs]
        edges = counts[:-1] * counts[1:]
        first_edges, first_triples = _offsets(edges), _offsets(edges[:-1] * counts[2:])
        tables = {
            "bounds": bounds,
            "first_candidates": _offsets(counts),
            "first_edges": first_edges,
            "candidates": candidates,
        }
        tensors = {name: torch.from_numpy(table) for name, table in tables.items()}
        super().__init__(tensors, len(lengths), int(first_edges[-1]), device)
        self._most_words = max(lengths)
        self._most_edges = int(np.diff(first_edges[bounds]).max())
        self._most_triples = int((first_triples[bounds[1:] - 1] - first_triples[bounds[:-1]]).max())

    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, bool]]:
        components = potentials.arguments["components"]
        width = components + -components % BLOCK
        matrices = self._most_triples * components * width
        keep = matrices <= _KEPT_FLOATS and self.device.type == "cpu"
        floats = self._most_words + 1 + 2 * self._most_edges * width + keep * matrices
        return floats, {"keep_matrices": keep}

    def decode(self, edge_scores: Tensor) -> np.ndarray:
        """Each token's tag on the path with the greatest sum of edge scores."""
        candidates = self.tables["candidates"]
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
