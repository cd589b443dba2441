"""The paper's transformer decoder, under the key names of the authors' state dicts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treeproj_fast.models.paper import PaperAttention, PaperLayer, embed, embedding, sinusoids

Cache = dict[nn.Module, Tensor]


class DecoderLayer(PaperLayer):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(width, heads, hidden, True, dropout)
        self.multihead_attn = PaperAttention(width, heads, dropout)
        self.norm3 = nn.LayerNorm(width)

    def decode(self, states: Tensor, memory: Tensor, seen: Tensor, cache: Cache) -> Tensor:
        own, cross = self.self_attn, self.multihead_attn
        pairs = own.pairs(states)
        cache[own] = torch.cat([cache[own], pairs], 2) if own in cache else pairs
        if cross not in cache:
            cache[cross] = cross.pairs(memory)
        new, total = states.shape[1], cache[own].shape[2]
        earlier = seen.new_ones(new, total).tril(total - new)
        states = self.norm1(states + self.drop(own(states, earlier, cache[own])))
        states = self.norm2(states + self.drop(cross(states, seen, cache[cross])))
        return self.norm3(states + self.feed_forward(states))


class PaperDecoder(nn.Module):
    """Ids below ``words`` are words, and ``boundary`` starts and ends a sequence."""

    def __init__(
        self,
        words: int,
        depth: int = 2,
        width: int = 512,
        heads: int = 8,
        hidden: int = 2048,
        *,
        positions: int = 5000,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.boundary, self.input_dropout = words, input_dropout
        self.output_embedding, self.pos = embedding(words + 1, width), sinusoids(positions, width)
        self.output_map = nn.ParameterDict({"bias": torch.zeros(words + 1)})
        layers = nn.ModuleList(DecoderLayer(width, heads, hidden, dropout) for _ in range(depth))
        self.trafo = nn.ModuleDict({"decoder": nn.ModuleDict({"layers": layers})})

    def forward(
        self, ids: Tensor, memory: Tensor, keep: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """The next word's logits after each of ``ids``, which follow those already in ``cache``.

        ``keep`` is False where ``memory`` is padding.
        """
        layers: list[DecoderLayer] = list(self.trafo["decoder"]["layers"])  # type: ignore[index]
        cache = {} if cache is None else cache
        start = cache[layers[0].self_attn].shape[2] if cache else 0
        states = embed(self.output_embedding, self.pos, ids, start)
        states = F.dropout(states, self.input_dropout, self.training)
        for layer in layers:
            states = layer.decode(states, memory, keep[:, None, None, :], cache)
        return F.linear(states, self.output_embedding.weight, self.output_map["bias"])

    def forced(self, targets: Tensor, memory: Tensor, keep: Tensor) -> Tensor:
        """The logits of each target given the true ones before it. Negative targets are padding."""
        return self(F.pad(targets[:, :-1].clamp_min(0), (1, 0), value=self.boundary), memory, keep)
