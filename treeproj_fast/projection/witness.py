"""What the model's own forward pass gives for one sentence of a call. A route must match it."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treeproj_fast.kernels.matmul import Products, is_tf32
from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.definition import masked_states
from treeproj_fast.models.live import LiveModel, NotFiniteError
from treeproj_fast.models.tokens import Tokenized
from treeproj_fast.projection.options import Setting
from treeproj_fast.projection.plan import (
    Group,
    Passes,
    Segments,
    distinct_layers,
    layers_by_threshold,
)


def probe_for(sentences: Sequence[Tokenized], turn: int = 0) -> Tokenized:
    """The longest sentence, since a window shows only past its size. If there are others, its
    words give way to distinct tokens of them all, since a repeated one would show little."""
    longest = max(sentences, key=lambda sentence: len(sentence.ids))
    if len(sentences) == 1 and not turn:
        return longest
    start, stop = longest.bounds[0], longest.bounds[-1]
    tokens: dict[int, None] = {}
    for sentence in sentences:
        tokens |= dict.fromkeys(sentence.ids[sentence.bounds[0] : sentence.bounds[-1]])
        if len(tokens) >= stop - start:
            break
    body = itertools.islice(itertools.cycle(tokens), turn, turn + stop - start)
    return longest._replace(ids=(*longest.ids[:start], *body, *longest.ids[stop:]))


class Witness:
    """``shortest`` is the number of tokens in the call's shortest sentence."""

    def __init__(
        self,
        live: LiveModel,
        anatomy: Anatomy,
        probe: Tokenized,
        shortest: int,
        settings: Sequence[Setting],
    ) -> None:
        self.group = group = Group([probe], anatomy.causal, live.device)
        self.layers_at, self.layers = layers_by_threshold(settings), distinct_layers(settings)
        prefix, body, length = probe.bounds[0], int(group.body[0]), len(probe.ids)
        self._body = slice(prefix, prefix + body)
        # As (first, count): the whole, then its halves, which lie far from the special tokens.
        halves = [(body // 2, body - body // 2), (0, body // 2)] if body > 1 else []
        if anatomy.causal:  # a prefix would show nothing, but a shared table shows only in two
            halves[1:] = [(1, body - 2)] if anatomy.shares_tables and body > 2 else []
        self._spans = [(0, body), *sorted(halves, key=lambda span: -span[1])]  # as routes batch
        visible = np.ones((len(self._spans) + 1, length), bool)
        for row, (first, count) in enumerate(self._spans):
            visible[row, prefix : prefix + first] = False
            visible[row, prefix + first + count : prefix + body] = False
        # A last row is cut short and padded, to show whether later tokens or padding matter.
        cut = min(shortest, length - 1)
        keep = np.ones_like(visible)
        keep[-1, cut:] = visible[-1, cut:] = False
        rows = len(self._spans) + (cut > 0 and (anatomy.causal or shortest < length))
        kept, seen = group.upload(keep[:rows]), group.upload(visible[:rows])
        inputs = group.ids * kept, kept, seen

        # On a GPU, torch's own products are as quick for so few rows, and are independent of ours.
        products = Products(live.device) if live.device.type == "cpu" else None
        with live.running(products, few_rows=True):
            self._states = {
                threshold: masked_states(live, anatomy, *inputs, threshold, layers)
                for threshold, layers in self.layers_at.items()
            }
            threshold, layer = settings[0]
            states = self._states[threshold][layer].float()
            self.pads_safely = anatomy.causal or not anatomy.recurrent
            """Whether a sentence's states are the same beside a longer one."""
            if self.pads_safely and shortest < length:
                short = group.ids[:, :cut], kept[:1, :cut], kept[:1, :cut]
                alone = masked_states(live, anatomy, *short, threshold, [layer])[layer]
                self.pads_safely = _close(states[-1, :cut], alone[0].float(), 0, slack=4)
        if not states[seen].isfinite().all():
            raise NotFiniteError

        ignored = [
            _close(*self._rows(threshold, layer, span), 0) for span in range(1, len(self._spans))
        ]
        looks_ahead = rows > len(self._spans) and not _close(states[-1, :cut], states[0, :cut], 0)
        self.is_as_expected = not any(ignored) and not (anatomy.causal and looks_ahead)
        """Whether the mask takes effect, and the model reads in the direction that was found."""

    def agrees_with(self, passes: Passes) -> bool:
        """``passes`` were started on ``group``."""
        firsts, counts = np.array(self._spans[1:], np.int64).reshape(-1, 2).T
        for threshold, layers in self.layers_at.items():
            for layer in layers:
                states = passes.contextual[layer][passes.first_row[0] :]
                if not self._matches(threshold, layer, 0, states):
                    return False
            for readout in passes.run(
                threshold, layers, Segments(0 * firsts, firsts, counts), False
            ):
                for span, row in enumerate(readout.first_row, readout.segments.start + 1):
                    if not self._matches(threshold, readout.layer, span, readout.states[row:]):
                        return False
        return True

    def _rows(self, threshold: int, layer: int, span: int) -> tuple[Tensor, Tensor]:
        """A span's states under its mask, and with no mask."""
        first, count = self._spans[span]
        states = self._states[threshold][layer][:, self._body][:, first : first + count].float()
        return states[span], states[0]

    def _matches(self, threshold: int, layer: int, span: int, found: Tensor) -> bool:
        masked, plain = self._rows(threshold, layer, span)
        masking = (masked - plain).norm().item() if span else torch.inf
        return _close(found[: len(masked)], masked, masking)


def _close(found: Tensor, expected: Tensor, masking: float, slack: float = 1) -> bool:
    """The error must be small beside the states, and beside what masking changes in them."""
    size = expected.norm().item()
    allowed = min(5e-4 * size, 5e-6 * slack * size + 2e-3 * masking)
    if is_tf32(found.device):
        allowed = 1e-2 * size
    return found.shape == expected.shape and (found - expected).norm().item() <= allowed
