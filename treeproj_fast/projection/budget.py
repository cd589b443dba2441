"""How a call's memory, beyond the model's own, is shared out."""

from dataclasses import dataclass

import torch

from treeproj_fast import kernels
from treeproj_fast.kernels.matmul import PANEL, Products, WeightCache, route

CPU_BYTES = 512 << 20

# A chunk this large pays for the library's repacking of each weight, while the operands of each
# product still fit the last-level cache. oneDNN allocates each result, and malloc maps fresh pages
# for any past 32 MB.
_CPU_CHUNK_ROWS = {"blas": 3072, "onednn": 1536}
# Progress is reported once a group.
_CPU_GROUP_TOKENS = 4096


@dataclass(frozen=True)
class Budget:
    total: int
    device: torch.device

    @classmethod
    def of(cls, total: int | None, device: torch.device) -> "Budget":
        return cls(total or kernels.working_bytes(device, CPU_BYTES), device)

    def products(self) -> dict[bool, Products]:
        """In float32 and, under ``True``, in bf16. They share the room for copies of weights."""
        cache = WeightCache(self.total * 3 // 8)
        return {
            bf16: Products(self.device, bf16=bf16, cache=cache, panel=self._panel)
            for bf16 in (False, True)
        }

    def uncached(self) -> Products:
        """For a pass that uses each weight once."""
        return Products(self.device, panel=self._panel)

    @property
    def _panel(self) -> int:
        return max(self.total // 64, PANEL)

    @property
    def folded_weights(self) -> int:
        return self.total // 8

    def chunk_rows(self, floats_per_row: int) -> int:
        rows = max(self.total // 4 // (4 * floats_per_row), 1)
        return min(rows, _CPU_CHUNK_ROWS[route(self.device)]) if self.device.type == "cpu" else rows

    def group_size(self, floats: int, tokens: int, *, seek_repeats: bool) -> int:
        """The sentences in a group, if each keeps ``floats`` and works on ``tokens``.

        Repeated spans are found only within a group, so ``seek_repeats`` makes it larger.
        """
        size = self.total // 4 // (4 * floats)
        if self.device.type == "cpu" and not seek_repeats:
            size = min(size, _CPU_GROUP_TOKENS // tokens)
        return max(size, 1)
