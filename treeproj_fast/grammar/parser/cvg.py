"""The compositional vector grammar (Socher et al. 2013), which reranks an LVG's k best parses.

A binary node's vector is p = tanh(W[B, C] [b; c; 1]). It scores v[B, C] . p, on top of the LVG's
log product of posteriors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from treeproj_fast.batching import offsets_of
from treeproj_fast.grammar.inference.interface import Best
from treeproj_fast.grammar.parser import kbest, ranking
from treeproj_fast.grammar.parser.grammar import Batch, Grammar, Search
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import anchor_of
from treeproj_fast.grammar.settings import Pruning, Settings
from treeproj_fast.grammar.weights.member import Layout, Member, Potentials, Rates
from treeproj_fast.grammar.words.lexicon import WordEncoder
from treeproj_fast.grammar.words.vocabulary import Tokens, Vocabulary

K_BEST = 50
MARGIN = 0.3
"""What each wrong step of a rival adds to its score in training."""
_UNLIKELY = -7.0  # a log posterior; leaving such rules out makes k-best search many times faster


class Candidates(NamedTuple):
    """A sentence's parses as a graph of shared vectors: the words', then the binary nodes'."""

    nodes: np.ndarray  # [binary nodes, 4]: height, pair of child symbols, left and right vector
    tops: np.ndarray  # each parse's highest vector
    scores: np.ndarray  # under the LVG
    errors: np.ndarray  # steps that the gold tree lacks

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


class Reranker(Member):
    rates: ClassVar[Rates] = {"composition": (0.005, 0.3), "scorer": (0.02, 0.3)}

    def __init__(self, pcfg: Pcfg, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()
        self.rules, embedding, dimensions = pcfg.rules, settings.embedding, settings.dimensions
        assert embedding and dimensions
        pairs = sorted({rule.children for rule in self.rules.rules if len(rule.children) == 2})
        self._pairs = {pair: number for number, pair in enumerate(pairs)}
        self.encoder = WordEncoder(vocabulary, embedding)
        self.word_vectors = nn.Linear(2 * embedding, dimensions)
        # Each matrix is the children's mean, plus what its pair learns.
        self.composition = nn.Parameter(
            0.01 * torch.randn(len(pairs), dimensions, 2 * dimensions + 1)
        )
        self.scorer = nn.Parameter(torch.zeros(len(pairs), dimensions + 1))
        self.log_base_weight = nn.Parameter(torch.zeros(1))

    def potentials(self, tokens: Tokens, places: Tensor, tags: Tensor) -> Potentials:
        raise ValueError("a CVG only reranks parses: it has no inside score")

    def candidates(
        self, parses: list[kbest.Derivation], words: int, gold: np.ndarray | None = None
    ) -> Candidates:
        steps, right_steps = self.rules.steps, set(() if gold is None else gold.tolist())
        nodes: list[tuple[int, int, int, int]] = []
        known: dict[int, tuple[int, int, int]] = {}  # a subtree's vector, height and errors
        for subtree in kbest.subtrees(parses):
            below = [known[id(child)] for child in subtree.children]
            errors = sum(child[2] for child in below)
            errors += subtree.anchor is not None and subtree.anchor not in right_steps
            if len(below) == 1:
                known[id(subtree)] = *below[0][:2], errors
                continue
            assert subtree.anchor is not None
            start, _, step, _ = anchor_of(subtree.anchor)
            if not below:
                known[id(subtree)] = start, 0, errors
                continue
            height = 1 + max(below[0][1], below[1][1])
            known[id(subtree)] = words + len(nodes), height, errors
            pair = self._pairs[steps[step].left, steps[step].right]
            nodes.append((height, pair, below[0][0], below[1][0]))
        return Candidates(
            np.array(nodes, dtype=np.int32).reshape(-1, 4),
            np.array([known[id(parse)][0] for parse in parses]),
            np.array([parse.score for parse in parses], dtype=np.float32),
            np.array([known[id(parse)][2] for parse in parses], dtype=np.float32),
        )

    def forward(self, tokens: Tokens, sentences: Sequence[Candidates]) -> list[Tensor]:
        """The score of each sentence's candidates. Nodes of one height are composed together."""
        device, count = self.scorer.device, len(tokens.scores)
        starts = offsets_of(tokens.lengths).tolist()
        firsts = offsets_of([len(sentence.nodes) for sentence in sentences]).tolist()
        nodes = np.concatenate([sentence.nodes for sentence in sentences]).astype(np.int64)
        order = nodes[:, 0].argsort(kind="stable")
        places, tops = count + order.argsort(), []
        for at, (sentence, words) in enumerate(zip(sentences, tokens.lengths)):
            own = slice(firsts[at], firsts[at + 1])
            numbers = np.concatenate([starts[at] + np.arange(words), places[own]])
            nodes[own, 2:] = numbers[nodes[own, 2:]]
            tops.append(numbers[sentence.tops])
        table = torch.from_numpy(nodes[order]).to(device)
        sizes = np.unique(nodes[:, 0], return_counts=True)[1].tolist()
        # A state is a vector, then the score of its subtree.
        vectors = self.word_vectors(self.encoder(tokens)).tanh()
        states = torch.cat([vectors, vectors.new_zeros(count, 1)], 1)
        matrices = self.composition.index_select(0, table[:, 1]).split(sizes)
        scorers = self.scorer.index_select(0, table[:, 1]).split(sizes)
        for level, matrix, scorer in zip(table.split(sizes), matrices, scorers):
            children = states.index_select(0, level[:, 2:].flatten()).unflatten(0, (-1, 2))
            below = children[..., :-1]
            inputs = torch.cat([below.flatten(1), below.new_ones(len(level), 1)], 1)
            parents = (below.mean(1) + (matrix * inputs[:, None]).sum(2)).tanh()
            scores = (scorer[:, :-1] * parents).sum(1) + scorer[:, -1] + children[..., -1].sum(1)
            states = torch.cat([states, torch.cat([parents, scores[:, None]], 1)])
        plain = torch.from_numpy(np.concatenate([sentence.scores for sentence in sentences]))
        totals = states[np.concatenate(tops), -1] + self.log_base_weight.exp() * plain.to(device)
        return list(totals.split([len(top) for top in tops]))

    def loss(self, tokens: Tokens, sentences: Sequence[Candidates]) -> Tensor:
        """Softmax-margin: the candidates with the fewest errors should outscore the others."""
        losses = []
        for scores, sentence in zip(self(tokens, sentences), sentences):
            errors = torch.from_numpy(sentence.errors - sentence.errors.min()).to(scores.device)
            losses.append(
                (scores + MARGIN * errors).logsumexp(0) - scores[errors == 0].logsumexp(0)
            )
        return torch.stack(losses).sum()


class Cvg(Grammar):
    """Its members rerank the best parses of ``base``, an LVG that is trained first."""

    def __init__(
        self,
        pcfg: Pcfg,
        vocabulary: Vocabulary,
        members: Sequence[Reranker],
        settings: Settings,
        context: None,
    ) -> None:
        super().__init__(pcfg, vocabulary, members, settings)
        own = replace(settings, model="lvg-g", members=1, epochs=3, decay=1.0)
        self.base = Grammar.untrained(pcfg, vocabulary, own)

    @property
    def layout(self) -> Layout:
        return self.base.layout

    def stages(self) -> list[Grammar]:
        return [self.base, self]

    def rivals(self, tokens: Tokens, gold: Sequence[np.ndarray]) -> list[Candidates]:
        with torch.no_grad():
            scored = self.base.scored(tokens, self.base.rivals(tokens, gold))
        parses = [ranking.best_parses(self.rules, own, (), K_BEST, _UNLIKELY) for own in scored]
        return list(map(self._rerankers[0].candidates, parses, tokens.lengths, gold))

    def training_losses(
        self, tokens: Tokens, gold: Sequence[np.ndarray], rivals: Sequence[Candidates]
    ) -> Iterator[Tensor]:
        return (member.loss(tokens, rivals) for member in self._rerankers)

    def _ranked(self, batch: Batch, search: Search) -> list[ranking.Ranked]:
        """Posteriors are those of the base grammar."""
        pruning, found = batch.pruning or Pruning(0.0), []
        anchors = self._anchors(batch._replace(pruning=replace(pruning, k_best=None)), search.given)
        each = zip(batch.indices, batch.tokens.split(), self.base.scored(batch.tokens, anchors))
        for at, own, scored in each:
            count, required = max(pruning.k_best or K_BEST, search.top), search.given.required[at]
            parses, best = ranking.best_parses(self.rules, scored, required, count, _UNLIKELY), []
            if parses:
                candidates = [self._rerankers[0].candidates(parses, own.lengths[0])]
                scores = torch.stack([member(own, candidates)[0] for member in self.members]).sum(0)
                for rank in scores.argsort(descending=True, stable=True)[: search.top].tolist():
                    best.append(Best(kbest.nodes_of(self.rules, parses[rank]), float(scores[rank])))
            found.append(ranking.ranked(self.rules, scored, best))
        return found

    @property
    def _rerankers(self) -> Sequence[Reranker]:
        return cast("Sequence[Reranker]", self.members)
