"""The only importer of the extension: runs a kernel on its tensors' device."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch  # before the extension, so that both share one OpenMP pool

from treeproj_fast.kernels import _native  # type: ignore[attr-defined]

INSTRUCTION_SETS: tuple[str, ...] = tuple(_native.instruction_sets)
"""What this build can run on this CPU, the best last."""

PADDING = 16
"""Floats that a kernel walking whole SIMD packs may touch past the end of a row."""

_DRIVER, _HIDING = Path("/dev/nvidiactl"), "CUDA_VISIBLE_DEVICES"
_DEFAULT_BACKEND: str = os.environ.get("TREEPROJ_BACKEND", INSTRUCTION_SETS[-1])
_backend = ContextVar("backend", default=_DEFAULT_BACKEND)


def run(name: str, /, **arguments: torch.Tensor | float | None) -> None:
    """Run a kernel of ``csrc/kernels.h``. It writes into the output tensors among ``arguments``."""
    _native.kernels[name](arguments, _backend.get(), torch.get_num_threads(), _current_stream)


def runs_gpu_bodies(device: torch.device) -> bool:
    """If so, a kernel's scratch is shared memory, which is small."""
    return device.type == "cuda" or _backend.get() == "emulated"


def launch_geometry(name: str, /, **arguments: torch.Tensor | float | None) -> dict[str, int]:
    """The items, blocks, threads and shared_bytes that a GPU would get for this call."""
    return _native.geometries[name](arguments)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run CPU tensors on one of ``INSTRUCTION_SETS``, or on ``"emulated"`` GPU threads."""
    token = _backend.set(name)
    try:
        yield
    finally:
        _backend.reset(token)


def build_info() -> dict[str, str]:
    return {
        "compiler": _native.compiler,
        "OpenMP": "yes" if _native.openmp else "no",
        "CUDA architectures": _native.cuda_architectures or "none (built without nvcc)",
        "instruction set": _backend.get(),
    }


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The device asked for or, by default, the GPU when there is one that works."""
    if device is None:
        return torch.device(_default_device())
    try:
        resolved = torch.device(device)
    except RuntimeError:
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {str(device)!r}")
    if resolved.type == "cuda" and (obstacle := gpu_obstacle(resolved.index or 0)):
        raise ValueError(f"cannot use {resolved}: {obstacle}")
    return resolved


@functools.cache
def gpu_obstacle(index: int) -> str:
    """Why this GPU cannot be used and how to get it, or nothing."""
    rebuild = "run `pip install --no-cache-dir --force-reinstall --no-deps .` in its checkout"
    if torch.version.hip:
        return "this torch is for ROCm, and treeproj_fast has kernels for NVIDIA cards only"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "this torch was built without CUDA; install a build that has it"
        return f"torch sees no GPU; it needs an NVIDIA driver for CUDA {torch.version.cuda}"
    if index >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count()} GPUs"
    if not hasattr(_native, "cuda_obstacle"):
        return f"treeproj_fast was built without CUDA; on this machine, {rebuild}"
    if fault := _native.cuda_obstacle(index):
        return f"{fault}; update the driver, or with an nvcc that suits it and the card, {rebuild}"
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except torch.AcceleratorError as error:
        return f"{str(error).splitlines()[0]}; install a build of torch for this card"
    return ""


@functools.cache
def _default_device() -> str:
    has_card = torch.cuda.is_available() or (_DRIVER.exists() and _HIDING not in os.environ)
    if has_card and (obstacle := gpu_obstacle(0)):
        logging.getLogger(__name__).warning("using the CPU, not the GPU: %s", obstacle)
    return "cuda" if has_card and not obstacle else "cpu"


def working_bytes(device: torch.device, on_cpu: int) -> int:
    """What a call may allocate: on a GPU, half of what is free, up to 16 GB."""
    if device.type != "cuda":
        return on_cpu
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min((torch.cuda.mem_get_info(device)[0] + cached) // 2, 16 << 30)


def large_buffer(floats: int, device: torch.device) -> torch.Tensor:
    """Uninitialised. numpy asks the host for huge pages, which are quicker to touch and to find."""
    if device.type != "cpu":
        return torch.empty(floats, device=device)
    memory = torch.from_numpy(np.empty(floats + PADDING, np.float32))
    return memory[-memory.data_ptr() // 4 % PADDING :][:floats]


def trim_heap() -> None:
    """Give back the holes that large tensors of ever new sizes leave in the host's heap."""
    _native.trim_heap()


def _current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream
