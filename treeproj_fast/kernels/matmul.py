"""Matrix products by the fastest route that torch has on this machine."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.kernels import halves

type Route = Literal["blas", "onednn", "halves"]

# Packing or converting a weight costs about as much as a product with this many rows gains.
_ROWS_BEFORE_PACKING = 2048
# A route must win by this much, so that timing noise does not change the rounding between runs.
_CLEAR_WIN = 1.4
# Up to this many rows, the kernel in csrc/spans/product.h beats the route's repacking of a weight.
_FEW_ROWS = {"blas": 192, "onednn": 32}
_OWN_KERNELS = {torch.float32: "product", torch.bfloat16: "product_bf16"}
# A weight with more entries than this is converted a part at a time.
PANEL = 1 << 24


def _blas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(bias, x, weight.t(), out=out)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN compiles and keeps a kernel for each row count, hundreds of megabytes in all, so the
    # count is rounded up to one of a few.
    rows, width = x.shape
    step = 1 << max(rows.bit_length() - 4, 4)
    padded = -(-rows // step) * step
    room = x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())
    if padded * x.stride(0) <= room and x.stride(0) >= width and x.stride(1) == 1:
        x = x.as_strided((padded, width), x.stride())  # whatever follows in a reused buffer
    else:
        x = torch.nn.functional.pad(x, (0, 0, 0, padded - rows))
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")[:rows]


def _suits_own_kernel(x: Tensor, weight: Tensor) -> bool:
    if weight.dtype not in _OWN_KERNELS or weight.stride(1) != 1 or x.stride(1) != 1:
        return False
    return weight.shape[0] % 4 == 0 and weight.shape[1] % kernels.PADDING == 0


@functools.cache
def rates() -> dict[str, float]:
    """CPU GFLOP/s of each route that works here: "blas", "onednn" and "bf16"."""
    x = torch.ones(1024, 512, dtype=torch.float32, device="cpu")
    weight = torch.ones(512, 512, dtype=torch.float32, device="cpu")
    candidates: dict[str, Callable[[], Tensor]] = {
        "blas": functools.partial(_blas, x, weight, None),
        "onednn": functools.partial(_onednn, x, weight, None),
        "bf16": functools.partial(_onednn, x.bfloat16(), weight.bfloat16(), None),
    }
    seconds = {}
    for name, product in candidates.items():
        try:
            if product()[0, 0] == 512:
                seconds[name] = float("inf")
        except (AttributeError, RuntimeError):  # the oneDNN operator is private
            continue
    for _ in range(5):
        for name in seconds:
            start = time.thread_time()  # which other processes disturb less than the clock
            candidates[name]()
            seconds[name] = min(seconds[name], time.thread_time() - start)
    return {name: 2e-9 * x.numel() * len(weight) / best for name, best in seconds.items()}


def route(device: torch.device) -> Route:
    if device.type == "cpu" and rates().get("onednn", 0) > _CLEAR_WIN * rates()["blas"]:
        return "onednn"
    return "halves" if halves.pays_on(device) and not is_tf32(device) else "blas"


def bf16_pays(device: torch.device) -> bool:
    """Whether the device has bf16 matrix units."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return rates().get("bf16", 0) > _CLEAR_WIN * rates()[route(device)]


def is_tf32(device: torch.device) -> bool:
    """Whether the user has let torch round the factors of float32 products on this GPU."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


class WeightCache:
    """Converted or packed copies of weights, up to ``room`` bytes."""

    def __init__(self, room: int) -> None:
        self.room = room
        # Each entry holds its weight, so that no other tensor can take the same id.
        self.copies: dict[tuple[int, torch.dtype], tuple[Tensor, Any]] = {}


class Products:
    """Computes ``x @ weight.T + bias`` in float32, for weights that do not change while it lives.

    Weights may be in any floating dtype. With ``bf16`` the factors are rounded to bfloat16; inputs
    and results are float32 all the same. Nothing is differentiable.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        bf16: bool = False,
        cache: WeightCache | None = None,
        panel: int = PANEL,
    ) -> None:
        self.device, self.bf16, self._panel = device, bf16, panel
        self._onednn = route(device) == "onednn"
        self._in_halves = route(device) == "halves" and not bf16
        self._few_rows = _FEW_ROWS[route(device)] if device.type == "cpu" and not bf16 else -1
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self._cache = cache or WeightCache(0)
        self._rows: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._converted = torch.empty(0, dtype=self._dtype, device=device)

    def factor(self, x: Tensor, weight: Tensor) -> Tensor | halves.Halves:
        """``x`` in the form that its product with ``weight`` takes, for several to share."""
        if self._in_halves and halves.suits(x, weight):
            return halves.of_input(x, weight)
        return x.bfloat16() if self.bf16 else x

    def __call__(
        self,
        x: Tensor | halves.Halves,
        weight: Tensor,
        bias: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """``x`` is [rows, in] and ``weight`` [out, in]. ``out`` is memory that may be used."""
        if isinstance(x, halves.Halves) and not x.goes_with(weight):
            x = x.whole
        x = self.factor(x, weight) if isinstance(x, Tensor) else x
        bias = None if bias is None else bias.float().contiguous()  # oneDNN ignores its stride
        if isinstance(x, Tensor) and x.shape[0] <= self._few_rows and _suits_own_kernel(x, weight):
            out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
            kernels.run(_OWN_KERNELS[weight.dtype], x=x, weight=weight, bias=bias, out=out)
            return out
        is_converted = weight.dtype != self._dtype or isinstance(x, halves.Halves)
        if is_converted and weight.numel() > self._panel and len(weight) > 16:
            if out is None:
                out = torch.empty(len(x), len(weight), dtype=torch.float32, device=self.device)
            half = -(-len(weight) // 32) * 16
            for part in (slice(half), slice(half, None)):
                out[:, part] = self(x, weight[part], None if bias is None else bias[part])
            return out
        if isinstance(x, halves.Halves):
            return halves.product(x, self._split(weight, len(x)), bias, out)
        ready = self._prepare(weight, x.shape[0])
        if not self.bf16:
            return _onednn(x, ready, bias) if self._onednn else _blas(x, ready, bias, out)
        if x.is_cuda:
            result = torch.mm(x, ready.t(), out_dtype=torch.float32)
        else:
            rounded = self._rounded(x, ready, None)
            result = rounded.float() if out is None else out.copy_(rounded)
        return result if bias is None else result.add_(bias)

    def in_bf16(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With ``bf16``: the result left in bfloat16, for a kernel that reads it so."""
        ready = self._prepare(weight, len(x))
        return self._rounded(x, ready, None if bias is None else bias.bfloat16().contiguous())

    def _rounded(self, x: Tensor, ready: Tensor, bias: Tensor | None) -> Tensor:
        return (_onednn if self._onednn else _blas)(x.bfloat16(), ready, bias)

    def _prepare(self, weight: Tensor, rows: int) -> Tensor:
        """The result is valid until the next product."""
        cache, key = self._cache, (id(weight), self._dtype)
        if key in cache.copies:
            return cache.copies[key][1]
        size = weight.numel() * self._dtype.itemsize
        if size > cache.room or not self._repays(weight, rows):
            return weight if weight.dtype == self._dtype else self._convert(weight)
        ready = weight.to(self._dtype)
        if self._onednn:
            ready = torch.ops.mkldnn._reorder_linear_weight(
                ready.contiguous(), _ROWS_BEFORE_PACKING
            )
        if ready is not weight:
            cache.room -= size
            cache.copies[key] = weight, ready
        return ready

    def _split(self, weight: Tensor, rows: int) -> halves.Halves:
        cache, key = self._cache, (id(weight), torch.float16)
        if key in cache.copies:
            return cache.copies[key][1]
        found = halves.of_weight(weight)
        if found.terms.nbytes <= cache.room and self._repays(weight, rows):
            cache.room -= found.terms.nbytes
            cache.copies[key] = weight, found
        return found

    def _repays(self, weight: Tensor, rows: int) -> bool:
        """Whether a weight is worth keeping a copy of. One made for a single product is not."""
        known, before = self._rows.get(id(weight), (None, 0))
        seen = known is not None and known() is weight
        total = rows + (before if seen else 0)
        self._rows[id(weight)] = weakref.ref(weight), total
        return seen and (total >= _ROWS_BEFORE_PACKING or not self._onednn)

    def _convert(self, weight: Tensor) -> Tensor:
        # Into the same memory each time: fresh pages would cost more than the conversion.
        if len(self._converted) < weight.numel():
            self._converted = self._converted.new_empty(weight.numel())
        memory = self._converted[: weight.numel()]
        if weight.stride(0) == 1:
            return memory.view(weight.shape[::-1]).copy_(weight.t()).t()
        return memory.view(weight.shape).copy_(weight)
