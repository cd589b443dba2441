"""Word and span vectors of any model that a projector takes, from its own forward pass."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treeproj_fast.models.definition import masked_states
from treeproj_fast.models.examining import examine
from treeproj_fast.models.live import LiveModel, UnsupportedModelError
from treeproj_fast.models.tokens import SentenceLike, Tokenized, require_word_tokens
from treeproj_fast.models.tracing import Call, trace
from treeproj_fast.projection.projector import Projector
from treeproj_fast.studies.optimising import PADDING, length_groups, padded


class Reader:
    """A model and its tokenised sentences. A word's vector is the sum of its tokens' states."""

    def __init__(self, projector: Projector, sentences: Iterable[SentenceLike]) -> None:
        self.sentences = require_word_tokens(projector.tokenize(sentences))
        if not self.sentences:
            raise ValueError("a study needs at least one sentence")
        self._live = LiveModel(projector.model)
        self._anatomy = examine(self._live, max(max(s.ids) for s in self.sentences))
        self.device = self._live.device

    def contextual(self) -> list[Tensor]:
        """Each sentence's ``[n, d]`` word vectors."""
        vectors = {}
        for group, ids, keep in self._batches(self.sentences):
            with self._live.running():
                states = self._live.forward(ids, keep)
            for index, row in zip(group, states):
                vectors[index] = _by_word(row, self.sentences[index])
        return [vectors[index] for index in range(len(vectors))]

    def context_free(self, spans: Sequence[tuple[int, int, int]], threshold: int) -> Tensor:
        """``[len(spans), d]``: each (sentence, first word, last word) under the T-shaped mask."""
        sentences = [self.sentences[index] for index, _, _ in spans]
        vectors: dict[int, Tensor] = {}
        for group, ids, keep in self._batches(sentences):
            inside, words = torch.zeros_like(keep), torch.zeros_like(keep)
            for row, index in enumerate(group):
                bounds, (_, first, last) = sentences[index].bounds, spans[index]
                inside[row, bounds[first] : bounds[last + 1]] = True
                words[row, bounds[0] : bounds[-1]] = True
            visible = inside | (keep & ~words)
            with self._live.running():
                states = masked_states(self._live, self._anatomy, ids, keep, visible, threshold)[-1]
            vectors |= dict(zip(group, states.where(inside[..., None], 0).sum(1)))
        return torch.stack([vectors[index] for index in range(len(spans))])

    def influences(self, deviation: float, seed: int) -> list[Tensor]:
        """``[n, n]`` a sentence: at ``[i, j]``, how far noise in word i moves word j's vector."""
        clean = self.contextual()
        passes = [(at, word) for at, s in enumerate(self.sentences) for word in range(len(s.words))]
        sentences = [self.sentences[at] for at, _ in passes]
        found = [vectors.new_empty(len(vectors), len(vectors)) for vectors in clean]
        generator = torch.Generator().manual_seed(seed)
        for group, ids, keep in self._batches(sentences):
            scale = torch.zeros(ids.shape)
            for row, index in enumerate(group):
                bounds, word = sentences[index].bounds, passes[index][1]
                scale[row, bounds[word] : bounds[word + 1]] = deviation
            for index, row in zip(group, self._noisy(ids, keep, scale, generator)):
                at, word = passes[index]
                found[at][word] = (_by_word(row, sentences[index]) - clean[at]).norm(dim=1)
        return [matrix.cpu() for matrix in found]

    def _noisy(
        self, ids: Tensor, keep: Tensor, scale: Tensor, generator: torch.Generator
    ) -> Tensor:
        """The final states, with noise of deviation ``scale`` in the first block's input."""

        def noise(width: int) -> Tensor:
            drawn = torch.zeros(*scale.shape, width)
            drawn[scale > 0] = torch.randn(int((scale > 0).sum()), width, generator=generator)
            return (drawn * scale[..., None]).to(self.device)

        def edit(block: int, call: Call) -> None:
            if block == 0:
                call.leaves[call.states_at] = call.states + noise(call.states.shape[-1])

        model: Any = self._live.model
        with self._live.running():
            if blocks := self._anatomy.block_modules(self._live):
                return trace(self._live, blocks[:1], ids, keep, edit)[1]
            if "gaussian_noise" in inspect.signature(model.encoder_only).parameters:
                return model.encoder_only(ids, ~keep, gaussian_noise=noise(self._anatomy.width))
        raise UnsupportedModelError(
            "noise cannot be added: the model has no list of blocks, "
            "and its encoder_only takes no gaussian_noise"
        )

    def _batches(self, sentences: list[Tokenized]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        for group in length_groups([len(sentence.ids) for sentence in sentences]):
            ids = padded([sentences[index].ids for index in group], self.device)
            keep = ids != PADDING
            yield group, ids.where(keep, ids[:, :1]), keep


def _by_word(states: Tensor, sentence: Tokenized) -> Tensor:
    bounds = sentence.bounds
    tokens = states[bounds[0] : bounds[-1]].float()
    if len(tokens) == len(sentence.words):
        return tokens
    sizes = [end - start for start, end in itertools.pairwise(bounds)]
    return torch.stack([word.sum(0) for word in tokens.split(sizes)])
