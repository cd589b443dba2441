"""Batches and updates that depend on the seed and the step alone, so runs resume."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from treeproj_fast.batching import Ints, padded_slices
from treeproj_fast.studies.presets import Recipe

PADDING = -100  # the target that cross_entropy ignores


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[PADDING] * (width - len(row))] for row in rows], device=device)


def training_batches(
    lengths: Sequence[int], size: int, seed: int, pooled: int = Recipe.pooled
) -> Iterator[list[int]]:
    """Endless epochs of example indices, sorted by length within ``pooled`` batches."""
    rng = random.Random(seed)
    order = list(range(len(lengths)))
    while True:
        rng.shuffle(order)
        batches = []
        for start in range(0, len(order), size * pooled):
            pool = sorted(order[start : start + size * pooled], key=lengths.__getitem__)
            batches += [pool[at : at + size] for at in range(0, len(pool), size)]
        rng.shuffle(batches)
        yield from batches


def length_groups(lengths: Sequence[int], tokens: int = 4096) -> Iterator[list[int]]:
    """Every index once, in groups of similar length that hold about ``tokens`` when padded."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)

    def fitting(sizes: Ints) -> int:  # shortest first, on which a masked accuracy's draws depend
        return max(sum(count * size <= tokens for count, size in enumerate(sizes.tolist(), 1)), 1)

    return (order[part] for part in padded_slices(sorted(lengths), lambda _: tokens, fitting))


class Optimiser:
    """AdamW as the authors set it: no weight decay, and gradients clipped to norm 1."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._parameters, self._recipe = list(model.parameters()), recipe
        self.adam = torch.optim.AdamW(self._parameters, eps=1e-7, weight_decay=0, fused=True)

    def update(self, loss: Tensor, step: int) -> None:
        """Make the update numbered ``step``, from 1."""
        self.descend(loss, learning_rate(self._recipe, step))

    def descend(self, loss: Tensor, rate: float | Tensor) -> None:
        recording = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        self.adam.param_groups[0].update(lr=rate, capturable=recording)
        self.adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self.adam.step()


def learning_rate(recipe: Recipe, step: int) -> float:
    if step <= recipe.warmup:
        return recipe.rate * step / recipe.warmup
    return recipe.rate * (recipe.steps - step + 1) / (recipe.steps - recipe.warmup)
