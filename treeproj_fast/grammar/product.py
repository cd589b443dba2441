"""What a parser and a tagger share: members that were trained from different seeds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from treeproj_fast.grammar import storage
from treeproj_fast.grammar.inference.interface import Inference
from treeproj_fast.grammar.settings import Settings, Task
from treeproj_fast.grammar.weights.member import Member, Potentials
from treeproj_fast.grammar.words.context import Context
from treeproj_fast.grammar.words.span_model import SpanModel
from treeproj_fast.grammar.words.vocabulary import Tokens, Words
from treeproj_fast.kernels.agreement import require_agreement


class Product(nn.Module, ABC):
    """Decoding multiplies the posteriors of the ``members``."""

    task: ClassVar[Task]

    def __init__(
        self, members: Sequence[Member], settings: Settings, context: Context | None = None
    ) -> None:
        super().__init__()
        self.members = cast("Sequence[Member]", nn.ModuleList(members))
        self.context, self.settings = context, settings
        self.span_model: SpanModel | None = None
        self.history: list[storage.Epoch] = []
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def potentials[Found](self, inference: Inference[Found]) -> Iterator[Potentials]:
        """Each member's weights for a batch."""
        require_agreement(f"{self.task} kernels", self.device, self.small_case)
        for member in self.members:
            own = member.potentials(inference.tokens, inference.places, inference.tags)
            yield inference.weighted(own)

    def in_context(self, tokens: Tokens, words: Sequence[Words]) -> Tokens:
        """The tokens, and what an encoder or a span model makes of them."""
        if self.span_model:
            return tokens._replace(spans=self.span_model(tokens))
        return self.context(tokens, words) if self.context else tokens

    def losses[Found](self, inference: Inference[Found]) -> Iterator[Tensor]:
        return map(inference.loss, self.potentials(inference))

    def told(self) -> dict[str, Any]:
        """The fields that every ``storage.Description`` has."""
        recipe = self.context and self.context.encoder.recipe()
        return {"settings": self.settings, "history": self.history, "encoder": recipe}

    def use_precision(self, precision: str) -> Self:
        """``"bf16"`` rounds the factors of an encoder's matrix products, where that pays."""
        if self.context:
            self.context.encoder.bf16 = precision == "bf16"
        return self

    def save(self, folder: storage.Folder) -> None:
        with storage.reserved(Path(folder)):
            storage.write(Path(folder), *self.stored())

    @abstractmethod
    def stored(self) -> tuple[storage.Description, dict[str, Tensor]]:
        """What goes into ``model.json``, and into the file of weights."""

    @staticmethod
    @abstractmethod
    def small_case(device: torch.device) -> list[Tensor]:
        """Results on which a GPU must agree with the CPU before it is used."""
