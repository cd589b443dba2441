"""The plain HMM whose posteriors decide which tags a latent tagger sees."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from treeproj_fast import kernels
from treeproj_fast.batching import offset_tensor


def count_transitions(tagging: Sequence[Sequence[int]], boundary: int) -> Tensor:
    """P(column | row). The last tag is the boundary: its row holds starts, and its column ends."""
    path = torch.tensor([boundary, *(tag for own in tagging for tag in (*own, boundary))])
    size = boundary + 1
    counts = torch.bincount(path[:-1] * size + path[1:], minlength=size**2).view(size, size)
    smoothed = counts + 3 * counts.sum(0) / counts.sum()
    return smoothed / smoothed.sum(1, keepdim=True)


def prune_tags(
    transitions: Tensor, scores: Tensor, words: Tensor, lengths: Sequence[int], threshold: float
) -> Tensor:
    """[tokens, tags]: whether the tag's HMM posterior is above ``threshold``.

    Token i has ``scores[words[i]]``.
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
        offsets=offset_tensor(lengths),
        longest=max(lengths),
        threshold=threshold,
        kept=kept,
    )
    return kept
