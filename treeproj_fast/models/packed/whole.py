"""The ordinary forward pass of some sentences, on the native kernels."""

from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.batching import Ints, ranges, starts_of
from treeproj_fast.kernels.matmul import Products
from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.families import describe
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.packed.sites import read_sites
from treeproj_fast.models.packed.steps import Steps
from treeproj_fast.models.packed.workspace import Buffers, Layout, Workspace


class WholePasses:
    """Lasts while the weights do not change. Raises ``NotNativeError`` for an unknown model."""

    def __init__(self, live: LiveModel, anatomy: Anatomy, products: Products) -> None:
        self._live, self._anatomy, self._modules = live, anatomy, anatomy.block_modules(live)
        self._blocks, self._head = describe(self._modules, anatomy.head_modules(live))
        self._work = Workspace(live, products, Buffers(live.device))

    def states(
        self, ids: Tensor, keep: Tensor, lengths: Ints, depths: Collection[int]
    ) -> Iterator[Tensor]:
        """``[tokens, d]`` after each of ``depths`` blocks, and valid until the next is drawn.

        After the last block, that is the model's output.
        """
        parts = self._live, self._anatomy, self._modules, self._blocks
        embedded, sites = read_sites(*parts, ids, keep, lengths)
        none, starts, rows = 0 * lengths, starts_of(lengths), int(lengths.sum())
        table = np.stack([lengths, none, starts, none, starts, none, none], 1)
        arrays = table, np.arange(len(lengths)).repeat(lengths), ranges(none, lengths)
        segments, *tokens = (torch.from_numpy(array).to(ids.device) for array in arrays)
        layout = Layout(segments, tokens[1], int(lengths.max()), rows, rows)
        steps = Steps(self._work, self._blocks, [site.at(*tokens) for site in sites])
        state = embedded[*tokens].float()
        for index in range(max(depths)):
            state = steps.finish(index, steps.enter(index, state, layout), layout)
            if index + 1 in depths:
                is_last = index + 1 == len(self._blocks)
                yield self._work.head(self._head, state) if is_last else state
