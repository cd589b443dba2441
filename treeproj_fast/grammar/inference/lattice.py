"""Batches of tag lattices (``csrc/grammar/lattice/``): forward, backward and the best path."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import offsets_of, ranges, starts_of
from treeproj_fast.grammar.inference.interface import Graphs
from treeproj_fast.grammar.weights.member import Potentials
from treeproj_fast.grammar.words.vocabulary import Tokens

_KEPT_FLOATS = 1 << 22
"""The backward pass computes again those of a sentence's overlaps that are past this many."""


class Lattices(Graphs[np.ndarray]):
    """The tags that each mask of ``kept``, [positions, tags], allows. Position i holds the token
    ``words[i]``, so that the repeats of a word can share their emissions. A tag has the
    transitions of its entry in ``classes``, if there are any."""

    def __init__(
        self,
        tokens: Tokens,
        words: Tensor,
        lengths: list[int],
        kept: list[Tensor],
        device: torch.device,
        classes: Tensor | None = None,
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
        self._by_tag = torch.from_numpy(candidates).to(device)
        if classes is not None:
            candidates = np.stack([classes.int().numpy()[candidates[:, 0]], candidates[:, 1]], 1)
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
        self._most_candidates = int(counts.max())
        self._most_edges = int(np.diff(first_edges[bounds]).max())
        self._most_triples = int((first_triples[bounds[1:] - 1] - first_triples[bounds[:-1]]).max())

    def workspace(self, potentials: Potentials) -> tuple[int, dict[str, Any]]:
        """As ``needed_floats`` of ``csrc/grammar/lattice/pass.h``, and room for matrices."""
        told, pack = potentials.arguments, kernels.PADDING
        components = told["components"]
        columns = self._most_candidates * components + 2 * pack
        meeting = 3 * columns * told["size"] * told["lexical_components"]
        messages = 2 * (self._most_edges * components + pack) + self._most_words + 1
        matrices = min(self._most_triples * (components + 4) * (components + pack), _KEPT_FLOATS)
        floats = meeting + messages + matrices * (self.device.type == "cpu")
        return floats, {"most_candidates": self._most_candidates}

    def decode(self, members: Iterable[Potentials]) -> np.ndarray:
        """Each position's tag."""
        return self._best(self.posteriors(members)[0])

    def decode_with_posteriors(
        self, members: Iterable[Potentials]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each position's tag, and the mean of the members' posteriors for it."""
        scores = torch.stack([self.posteriors([member])[0] for member in members])
        tags, at = self._best(scores.sum(0)), self._positions
        firsts, edges = (
            self.tables[name].cpu().numpy() for name in ("first_candidates", "first_edges")
        )
        counts = np.diff(firsts)
        listed = self._by_tag[:, 0].cpu().numpy()[ranges(firsts[at], counts[at])]
        targets = np.flatnonzero(listed == tags.repeat(counts[at])) - starts_of(counts[at])
        sources = counts[at - 1]
        entering = (edges[at - 1] + targets).repeat(sources)
        entering += ranges(0 * sources, sources) * counts[at].repeat(sources)
        # An edge scores its posterior times its target's, so those into a tag sum to its square.
        squares = np.add.reduceat(np.exp(scores.cpu().numpy()[:, entering]), starts_of(sources), 1)
        return tags, np.sqrt(squares).mean(0).clip(max=1)

    def _best(self, edge_scores: Tensor) -> np.ndarray:
        candidates = self._by_tag
        tags = candidates.new_empty(len(self.tables["first_edges"]))
        kernels.run(
            "lattice_decode",
            **self.tables | {"candidates": candidates},
            edge_scores=edge_scores,
            best=edge_scores.new_empty(len(candidates)),
            previous=candidates.new_empty(len(candidates)),
            tags=tags,
        )
        return tags.cpu().numpy()[self._positions]
