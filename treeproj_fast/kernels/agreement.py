"""Before an engine first uses a GPU, it must get the CPU's answer there on a small case."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.kernels.matmul import is_tf32

type SmallCase = Callable[[torch.device], Sequence[Tensor]]

_LOCK = threading.RLock()
_checked: set[tuple[str, torch.device]] = set()


def require_agreement(engine: str, device: torch.device, small_case: SmallCase) -> None:
    """``small_case`` may call the engine's public functions, which call this again."""
    if device.type != "cuda":
        return
    with _LOCK:
        if (engine, device) in _checked:
            return
        kernels.resolve_device(device)
        _checked.add((engine, device))
        try:
            _compare(engine, device, small_case)
        except BaseException:
            _checked.discard((engine, device))
            raise


def _compare(engine: str, device: torch.device, small_case: SmallCase) -> None:
    tolerance = 3e-2 if is_tf32(device) else 1e-3
    for found, expected in zip(small_case(device), small_case(torch.device("cpu")), strict=True):
        if not torch.allclose(found.cpu(), expected, atol=tolerance, rtol=tolerance):
            raise RuntimeError(
                f"the {engine} differ between {device} and the CPU on a small case, so this build "
                "cannot be trusted there; use device='cpu', and report what `treeproj info` prints"
            )
