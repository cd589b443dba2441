"""What a parser and a tagger share: members that were trained from different seeds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from treeproj_fast.grammar import storage
from treeproj_fast.grammar.inference.interface import Inference
from treeproj_fast.grammar.settings import Settings, Task
from treeproj_fast.grammar.weights.member import Member, Potentials
from treeproj_fast.kernels.agreement import require_agreement


class Product(nn.Module, ABC):
    """Decoding multiplies the posteriors of the ``members``."""

    task: ClassVar[Task]

    def __init__(self, members: Sequence[Member], settings: Settings) -> None:
        super().__init__()
        self.members = cast("Sequence[Member]", nn.ModuleList(members))
        self.settings = settings
        self.history: list[storage.Epoch] = []
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def potentials[Found](self, inference: Inference[Found]) -> Iterator[Potentials]:
        """Each member's weights for a batch."""
        require_agreement(f"{self.task} kernels", self.device, self.small_case)
        for member in self.members:
            yield member.potentials(inference.tokens, inference.places, inference.tags)

    def losses[Found](self, inference: Inference[Found]) -> Iterator[Tensor]:
        return map(inference.loss, self.potentials(inference))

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
