"""The paper's encoder with what trains it: a decoder, or a masked-word head."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treeproj_fast.models.paper import PaperEncoder, require_layout
from treeproj_fast.resuming import seed_from, seeded
from treeproj_fast.studies.decoder import PaperDecoder
from treeproj_fast.studies.optimising import PADDING, length_groups, padded

Pair = tuple[list[int], list[int]]
"""The ids of a source between its start and end, and of a target with its end."""

MASKED_SHARE = 0.15
MASK = 0  # the id of <pad>, which no sentence holds


def padded_pairs(pairs: Sequence[Pair], device: torch.device) -> tuple[Tensor, Tensor]:
    sources, targets = zip(*pairs)
    return padded(sources, device), padded(targets, device)


def evaluation_batches(pairs: Sequence[Pair], device: torch.device) -> list[tuple[Tensor, Tensor]]:
    lengths = [len(source) + len(target) for source, target in pairs]
    groups = length_groups(lengths, 32768) if device.type == "cuda" else length_groups(lengths)
    return [padded_pairs([pairs[index] for index in group], device) for group in groups]


class Learner(nn.Module):
    encoder: PaperEncoder

    @property
    def device(self) -> torch.device:
        return self.encoder.input_embedding.weight.device

    def forward(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        return self.predict(*padded_pairs(pairs, self.device))

    def predict(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and the ids that they should predict."""
        raise NotImplementedError

    def paper_state(self) -> dict[str, Tensor]:
        """The weights under the authors' key names."""
        return {k: v for part in self.children() for k, v in part.state_dict().items()}

    def load_paper_state(self, state: Mapping[str, Tensor]) -> None:
        for part in self.children():
            part.load_state_dict({key: state[key] for key in part.state_dict() if key in state})

    def loss(self, pairs: Sequence[Pair]) -> Tensor:
        return cross_entropy(*self(pairs))

    def padded_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The same loss, with no shape that depends on a value."""
        return cross_entropy(*self.predict(ids, targets))

    def accuracy(self, batches: Sequence[tuple[Tensor, Tensor]]) -> float:
        """From 0 to 100: of whole targets, or of masked words.

        Greedy decoding gives a target exactly when each of its words wins given the true ones
        before it, so one pass decides.
        """
        right = []
        training = self.training
        with torch.no_grad(), seeded(seed_from("accuracy"), self.device):
            self.eval()
            for batch in batches:
                logits, targets = self.predict(*batch)
                right.append(((logits.argmax(-1) == targets) | (targets == PADDING)).all(1))
            self.train(training)
        return 100 * torch.cat(right).double().mean().item()


class Seq2Seq(Learner):
    def __init__(self, encoder: PaperEncoder, decoder: PaperDecoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], heads: int | None = None) -> "Seq2Seq":
        """One of the authors' encoder-decoder checkpoints, or one of ours."""
        heads, _ = require_layout(heads, causal=False)
        encoder = PaperEncoder.from_state_dict(state, heads, causal=False)
        depth = sum(key.endswith("norm3.weight") for key in state)
        if not depth:
            raise ValueError("this state dict holds no decoder")
        hidden, width = state["trafo.decoder.layers.0.linear1.weight"].shape
        words, positions = len(state["output_embedding.weight"]) - 1, state["pos.pe"].shape[1]
        with torch.random.fork_rng(devices=[]):
            decoder = PaperDecoder(words, depth, width, heads, hidden, positions=positions)
        model = cls(encoder, decoder)
        model.load_paper_state(state)
        return model.eval()

    def predict(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.encoder.encoder_only(ids.clamp_min(0), ids == PADDING)
        return self.decoder.forced(targets, memory, ids != PADDING), targets


class MaskedModel(Learner):
    def __init__(self, encoder: PaperEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        width = encoder.input_embedding.embedding_dim
        self.head = nn.ModuleDict({"mlm_head": nn.Linear(width, encoder.encoder_eos)})

    def predict(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each masked word."""
        states, masked = self._encode_masked(ids)
        return self.head["mlm_head"](states[masked])[:, None], ids[masked][:, None]

    def padded_loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        states, masked = self._encode_masked(ids)
        return cross_entropy(self.head["mlm_head"](states), ids.masked_fill(~masked, PADDING))

    def _encode_masked(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        is_word = (ids != PADDING) & (ids < self.encoder.encoder_eos)
        draws = torch.rand(ids.shape, device=self.device).masked_fill(~is_word, 1)
        masked = (draws < MASKED_SHARE) | (draws == draws.min())  # never an empty batch
        states = self.encoder.encoder_only(ids.clamp_min(0).masked_fill(masked, MASK), ids < 0)
        return states, masked


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
