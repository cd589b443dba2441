"""What a model tells each of its blocks about some sentences' tokens, besides their states."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treeproj_fast.batching import Ints
from treeproj_fast.models.anatomy import Anatomy
from treeproj_fast.models.blocks import Attention, Block
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.parts import NotNativeError
from treeproj_fast.models.tracing import first_call, skim


class Site(NamedTuple):
    """The tables are the model's own, so every kind of rotary scaling and window carries over."""

    causal: bool
    rotary: tuple[Tensor, ...] | None = None
    """Cosines and sines by position."""
    window: int = 0
    bias: Tensor | None = None
    """``[head, key position - query position + reach]``."""
    side_input: Tensor | None = None
    """``[sentence, position, channel]`` as it is read, and then by the rows of a pass."""
    prefix: tuple[Tensor, ...] = ()
    """What the block's mixer remembers of the tokens that all the sentences begin with."""

    def at(self, *tokens: Any) -> "Site":
        return (
            self if self.side_input is None else self._replace(side_input=self.side_input[tokens])
        )


def read_sites(
    live: LiveModel,
    anatomy: Anatomy,
    modules: Sequence[nn.Module],
    blocks: Sequence[Block],
    ids: Tensor,
    keep: Tensor,
    lengths: Ints,
) -> tuple[Tensor, list[Site]]:
    """The ``[sentence, position, d]`` states that enter the first block, and each block's site."""
    attentions = [b.mixer.branch for b in blocks if isinstance(b.mixer.branch, Attention)]
    tokens = int(lengths.max())
    if tokens > (dense := min((a.dense_up_to for a in attentions), default=tokens)):
        raise NotNativeError(f"its attention is sparse past {dense} tokens")
    with live.running():
        if anatomy.returns_tensors and any(attention.rotary for attention in attentions):
            calls = skim(live, modules, ids, keep)
        else:
            calls = [first_call(live, modules[0], ids, keep)]
        bias = None
        if attentions and attentions[0].relative_bias is not None:
            table = attentions[0].relative_bias(tokens, tokens)[0].float()
            bias = torch.cat([table[:, 1:, 0].flip(1), table[:, 0]], 1).contiguous()

    @functools.cache  # tensors hash by identity, and blocks share them
    def angles(table: Tensor, repeated: bool) -> Tensor:
        return table[0, :, : table.shape[-1] // (1 + repeated)].float()

    @functools.cache
    def window(mask: Tensor | None) -> int:
        """By the keys that the last token of the longest sentence sees."""
        if mask is None or mask.dim() != 4 or mask.shape[2] != tokens:
            return 0
        row = mask.expand(len(ids), -1, -1, -1)[int(lengths.argmax()), 0, -1]
        seen = int((row if row.dtype == torch.bool else row == 0).sum())
        return seen if seen < tokens else 0

    sites = []
    given = [call.arguments() for call in calls]
    for block, (args, kwargs) in zip(blocks, given * (len(blocks) // len(given))):
        site, mixer = Site(anatomy.causal, bias=bias), block.mixer.branch
        if isinstance(mixer, Attention) and "position_embeddings" in kwargs:
            tables = kwargs["position_embeddings"] if mixer.rotary else ()
            rotary = tuple(angles(table, mixer.repeats_angles) for table in tables) or None
            site = site._replace(rotary=rotary, window=window(kwargs.get("attention_mask")))
        if any(getattr(sublayer.branch, "side_input", False) for sublayer in block.local):
            site = site._replace(side_input=args[1].float())
        sites.append(site)
    return calls[0].states, sites
