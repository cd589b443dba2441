"""Which trees a latent grammar is shown: those that the PCFG, and the caller's scores, let by."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.grammar.parser import kbest
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.settings import Pruning
from treeproj_fast.grammar.words.vocabulary import Tokens, Words

# Pruning scales an encoder's scores, since they are surer than they are right. Training is quicker
# with fewer rivals, and always has the gold tree.
_TRUST, _TRUST_IN_TRAINING = 0.25, 0.4
_SUREST = 10.0

type Guides = Sequence[Tensor] | None
"""For each sentence, [n, n] log weights that the PCFG adds to the trees with a span."""


def prune(
    pcfg: Pcfg, tokens: Tokens, pruning: Pruning | None, guides: Guides = None
) -> list[np.ndarray]:
    """Each sentence's anchor keys. They may hold no whole tree."""
    threshold, scores = pruning.threshold if pruning else 0.0, tokens.candidate_scores
    if tokens.reading is not None:
        trust = _TRUST_IN_TRAINING if tokens.reading.scores.requires_grad else _TRUST
        own = _encoders_guides(tokens, trust)
        guides, scores = (
            own if guides is None else list(map(torch.add, own, guides)),
            trust * scores,
        )
    anchors, _ = pcfg.prune(
        scores, tokens.lengths, threshold, guides, pruning.anchors_a_word if pruning else None
    )
    if pruning and pruning.k_best:
        for at, (keys, own) in enumerate(zip(anchors, tokens.scores.split(tokens.lengths))):
            parses = kbest.k_best(pcfg.rules, keys, pcfg.log_weights(keys, own), pruning.k_best)
            anchors[at] = kbest.within_constituents(pcfg.rules, keys, parses)
    return anchors


def _encoders_guides(tokens: Tokens, trust: float) -> list[Tensor]:
    """The log odds that a span of two words or more has any symbol."""
    assert tokens.reading is not None and tokens.reading.spans is not None
    odds = (trust * tokens.reading.spans.detach().logsumexp(1).cpu()).clamp(-_SUREST, _SUREST)
    guides = [torch.zeros(n, n) for n in tokens.lengths]
    for guide, own in zip(guides, odds.split([n * (n + 1) // 2 for n in tokens.lengths])):
        guide.masked_scatter_(torch.ones_like(guide, dtype=torch.bool).triu_(), own)
        guide.fill_diagonal_(0)
    return guides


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
