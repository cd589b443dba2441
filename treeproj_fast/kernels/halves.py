"""Float32 matrix products on a GPU's half-precision units, as ``csrc/spans/split.h`` explains."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treeproj_fast import kernels

# The data-centre cards, whose float16 products are over ten times as fast as their float32 ones.
_CAPABILITIES = {(8, 0), (9, 0), (10, 0), (10, 3)}
# In a smaller product, the further launches and passes cost more than they save.
LEAST_ROWS, LEAST_MULTIPLY_ADDS = 128, 1.5e9


@dataclass(frozen=True)
class Halves:
    terms: Tensor
    """``[row, term, column]`` in float16."""
    scales: Tensor
    whole: Tensor

    def __len__(self) -> int:
        return self.terms.shape[0]

    def __getitem__(self, rows: slice) -> "Halves":
        return Halves(self.terms[rows], self.scales[rows], self.whole[rows])

    def goes_with(self, weight: Tensor) -> bool:
        return self.terms.shape[1] == terms_for(weight) and weight.shape[0] % 8 == 0


def pays_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in _CAPABILITIES


def suits(x: Tensor, weight: Tensor) -> bool:
    rows, (width, depth) = x.shape[0], weight.shape
    is_large = rows >= LEAST_ROWS and rows * width * depth >= LEAST_MULTIPLY_ADDS
    return is_large and width % 8 == depth % 8 == 0


def terms_for(weight: Tensor) -> int:
    """A half-precision weight has no low part."""
    return 2 if weight.dtype.itemsize == 2 else 3


def of_input(x: Tensor, weight: Tensor) -> Halves:
    return _split(x, terms_for(weight), low_at=0)


def of_weight(weight: Tensor) -> Halves:
    terms = terms_for(weight)
    return _split(weight, terms, low_at=1 if terms == 3 else -1)


def product(x: Halves, weight: Halves, bias: Tensor | None, out: Tensor | None) -> Tensor:
    found = torch.mm(x.terms.flatten(1), weight.terms.flatten(1).t(), out_dtype=torch.float32)
    out = found if out is None else out
    scales = {"row_scales": x.scales, "column_scales": weight.scales}
    kernels.run("rescale", product=found, **scales, bias=bias, out=out)
    return out


def small_case(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 24, 72, generator=generator).to(device)
    if not pays_on(device):
        return x @ weight.t()
    return product(of_input(x, weight), of_weight(weight), None, None)


def _split(whole: Tensor, count: int, low_at: int) -> Halves:
    x = whole if whole.dtype == torch.bfloat16 else whole.float()
    if x.stride(1) != 1 or x.stride(0) % 4 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    terms = x.new_empty((x.shape[0], count, x.shape[1]), dtype=torch.int16)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    name = "split" if x.dtype == torch.float32 else "split_bf16"
    kernels.run(name, x=x, terms=terms, low_at=low_at, scales=scales)
    return Halves(terms.view(torch.float16), scales, whole)
