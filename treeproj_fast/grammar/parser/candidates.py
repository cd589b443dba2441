"""Which trees a latent grammar is shown. The coarse grammar that decides is the treebank's PCFG,
weighted by the odds of labelled spans and by the caller's scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.settings import Pruning
from treeproj_fast.grammar.words.vocabulary import Tokens, Words

_LEAST, _MOST = -20.0, 10.0  # of a node's log potential, so that a span stays within float32

type Guides = Sequence[Tensor] | None
"""For each sentence, [n, n] log weights that the PCFG adds to the trees with a span."""


def prune(
    pcfg: Pcfg, tokens: Tokens, pruning: Pruning | None, device: torch.device, guides: Guides = None
) -> list[np.ndarray]:
    """Each sentence's anchor keys. They may hold no whole tree."""
    threshold, limit = (pruning.threshold, pruning.anchors_a_word) if pruning else (0.0, None)
    scores, potentials = tokens.candidate_scores, None
    if spans := tokens.spans:
        potentials = (spans.trust * spans.odds.detach()).clamp_(_LEAST, _MOST)
        scores = spans.trust * scores if tokens.reading else scores
    return pcfg.prune(scores, tokens.lengths, threshold, guides, limit, potentials, device)[0]


def attempts(pruning: Pruning | None, guides: Guides) -> Iterator[tuple[Pruning | None, Guides]]:
    """What pruning leaves without a tree is tried again with less, and last without its guide."""
    yield pruning, guides
    if pruning and (pruning.threshold or guides):
        retries = [(pruning.threshold * 0.01**step, guides) for step in range(1, 5)]
        retries += [(Pruning.threshold * 0.01**step, None) for step in range(5) if guides]
        for threshold, own in retries:
            yield replace(pruning, threshold=threshold, components=0.0), own


def checked_guides(span_scores: Guides, words: Sequence[Words], pruning: Pruning | None) -> Guides:
    if span_scores is None:
        return None
    if pruning is None:
        raise ValueError("span_scores guides pruning, so it cannot go with pruning=None")
    if len(span_scores) != len(words):
        raise ValueError(f"{len(span_scores)} span score charts for {len(words)} sentences")
    guides = [torch.as_tensor(scores).float().cpu() for scores in span_scores]
    for at, (guide, sentence) in enumerate(zip(guides, words)):
        if guide.shape != (len(sentence), len(sentence)):
            raise ValueError(f"span_scores[{at}] must be [{len(sentence)}, {len(sentence)}]")
        if not (guide.triu() <= 100).all():
            raise ValueError(f"span_scores[{at}] has NaN, or a score over 100")
    return guides
