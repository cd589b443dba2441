"""The transformer encoder of Murty et al., under the key names of their state dicts."""

import math
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FIRST_MATRIX = "trafo.encoder.layers.0.linear1.weight"


def encoder_depth(keys: Collection[str]) -> int:
    """The number of encoder blocks in a state dict with these keys."""
    if not {"input_embedding.weight", "pos.pe", _FIRST_MATRIX} <= set(keys):
        raise ValueError("this is not a state dict of the tree-projection paper's transformer")
    return sum(k.startswith("trafo.encoder.") and k.endswith("norm1.weight") for k in keys)


def causal_by_keys(keys: Collection[str]) -> bool | None:
    """True for the authors' language model, False for their other models, and None for an encoder
    that was saved alone."""
    modules = {key.split(".")[0] for key in keys}
    if modules & {"output_embedding", "mlm_head"}:
        return False
    return True if "output_map" in modules else None


def require_layout(heads: int | None, causal: bool | None) -> tuple[int, bool]:
    """Weights fit any number of heads and either mask, so a guess would be wrong in silence."""
    if heads is None:
        raise ValueError(
            "a state dict does not record its number of heads, so give heads: models of "
            "TreeProjections and structural-grokking have 8 whatever --n_heads said, "
            "and those of transformers-hg have as many as it said"
        )
    if heads < 1:
        raise ValueError(f"heads must be at least 1, not {heads}")
    if causal is None:
        raise ValueError("an encoder's weights alone do not show whether it is causal; give causal")
    return heads, causal


def sinusoids(positions: int, width: int) -> nn.Module:
    """A module whose buffer ``pe`` is the ``[1, positions, width]`` table."""
    angles = torch.arange(positions)[:, None] * 1e4 ** (torch.arange(0, width, 2) / -width)
    holder = nn.Module()
    holder.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None])
    return holder


def embedding(count: int, width: int) -> nn.Embedding:
    table = nn.Embedding(count, width)
    nn.init.xavier_uniform_(table.weight)
    return table


def embed(table: nn.Embedding, pos: nn.Module, ids: Tensor, start: int = 0) -> Tensor:
    positions = pos.get_buffer("pe")[:, start : start + ids.shape[1]]
    return table(ids) * math.sqrt(table.embedding_dim) + positions


class PaperAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.n_heads, self.dropout = heads, dropout
        self.data_to_q = nn.Linear(width, width, bias=False)
        self.data_to_kv = nn.Linear(width, 2 * width, bias=False)
        self.multi_head_merge = nn.Linear(width, width, bias=False)
        halves = self.data_to_kv.weight.detach().chunk(2)
        for weight in (self.data_to_q.weight, *halves, self.multi_head_merge.weight):
            nn.init.xavier_uniform_(weight)

    def pairs(self, states: Tensor) -> Tensor:
        """Keys and values, ``[B, heads, T, 2, head size]``."""
        return self.data_to_kv(states).unflatten(-1, (self.n_heads, 2, -1)).transpose(1, 2)

    def forward(self, states: Tensor, seen: Tensor | None, pairs: Tensor | None = None) -> Tensor:
        """Attend to ``pairs``, which are by default those of ``states``."""
        query = self.data_to_q(states).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        key, value = (self.pairs(states) if pairs is None else pairs).unbind(3)
        mixed = F.scaled_dot_product_attention(
            query, key, value, attn_mask=seen, dropout_p=self.dropout if self.training else 0.0
        )
        return self.multi_head_merge(mixed.transpose(1, 2).flatten(2))


class PaperLayer(nn.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, causal: bool, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.causal, self.dropout = causal, dropout
        self.self_attn = PaperAttention(width, heads, dropout)
        self.linear1, self.linear2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        nn.init.xavier_uniform_(self.linear1.weight, gain=math.sqrt(2))
        nn.init.xavier_uniform_(self.linear2.weight)

    def drop(self, states: Tensor) -> Tensor:
        return F.dropout(states, self.dropout, self.training)

    def feed_forward(self, states: Tensor) -> Tensor:
        return self.drop(self.linear2(self.drop(F.relu(self.linear1(states)))))

    def forward(self, states: Tensor, hidden_keys: Tensor | None = None) -> Tensor:
        batch, tokens, _ = states.shape
        seen = states.new_ones((batch, 1, tokens, tokens), dtype=torch.bool)
        if hidden_keys is not None:
            seen &= ~hidden_keys[:, None, None, :]
        attended = self.self_attn(states, seen.tril() if self.causal else seen)
        states = self.norm1(states + self.drop(attended))
        return self.norm2(states + self.feed_forward(states))


class PaperEncoder(nn.Module):
    """Ids below ``words`` are words, followed by ``encoder_eos`` and ``encoder_sos``."""

    def __init__(
        self,
        words: int,
        depth: int = 6,
        width: int = 512,
        heads: int = 8,
        hidden: int = 2048,
        *,
        positions: int = 5000,
        causal: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.input_dropout = input_dropout
        self.encoder_eos, self.encoder_sos = words, words + 1
        self.input_embedding, self.pos = embedding(words + 2, width), sinusoids(positions, width)
        layers = nn.ModuleList(
            PaperLayer(width, heads, hidden, causal, dropout) for _ in range(depth)
        )
        self.trafo = nn.ModuleDict({"encoder": nn.ModuleDict({"layers": layers})})

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], heads: int | None = None, *, causal: bool | None = None
    ) -> "PaperEncoder":
        """The encoder of one of the authors' checkpoints.

        ``heads`` is required. So is ``causal``, unless the state dict holds a decoder or a head.
        """
        depth = encoder_depth(state)
        heads, causal = require_layout(heads, causal_by_keys(state) if causal is None else causal)
        hidden, width = state[_FIRST_MATRIX].shape
        if width % heads:
            raise ValueError(f"a width of {width} does not divide among {heads} heads")
        words, positions = len(state["input_embedding.weight"]) - 2, state["pos.pe"].shape[1]
        with torch.random.fork_rng(devices=[]):
            model = cls(words, depth, width, heads, hidden, positions=positions, causal=causal)
        own = model.state_dict()
        if other := [key for key in state if key.startswith("trafo.encoder.") and key not in own]:
            raise ValueError(
                f"the paper's encoder has no {other[0]}; project the live model instead"
            )
        model.load_state_dict({key: state[key] for key in own if key in state})
        return model.eval()

    @property
    def layers(self) -> nn.ModuleList:
        return self.trafo["encoder"]["layers"]  # type: ignore[index]

    def get_encoder_layers(self) -> int:
        return len(self.layers)

    def generate_len_mask(self, width: int, lengths: Tensor) -> Tensor:
        return torch.arange(width, device=lengths.device) >= lengths[:, None]

    def encoder_only(self, ids: Tensor, mask: Tensor | list[Tensor], layer_id: int = -1) -> Tensor:
        """``mask`` is ``[B, T]`` and True at hidden keys, or a list with one for each block."""
        states = embed(self.input_embedding, self.pos, ids)
        states = F.dropout(states, self.input_dropout, self.training)
        for index, layer in enumerate(self.layers):
            states = layer(states, mask[index] if isinstance(mask, list) else mask)
            if index == layer_id:
                break
        return states
