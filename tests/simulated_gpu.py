"""``pytest -p tests.simulated_gpu``: the Python side of the CUDA path, on a machine with no GPU.

Torch then reports one GPU. Its tensors are host tensors with a mark on their storage, and mixing
marked with unmarked ones fails where CUDA would. Kernels run on the CPU, once their GPU launch has
been worked out.
"""

import collections
import contextlib
import itertools
import types

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from treeproj_fast import kernels
from treeproj_fast.studies import steps

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_PLACES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_READS = {"cpu", "item", "tolist", "nonzero", "equal", "unique", "__bool__", "__float__", "__int__"}
_INDEXING = {"__getitem__", "__setitem__"}

EVENTS = collections.Counter()
"""Launches, ours and torch's, and waits: the calls in which the host reads from the device."""


def _storages(*values):
    with torch._C.DisableTorchFunction():
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        return [(t, t.untyped_storage()) for t in tensors if torch._C._has_storage(t)]


def _on_gpu(*values):
    return any(hasattr(storage, "on_gpu") for _, storage in _storages(values))


def _mark(values):
    for _, storage in _storages(values):
        storage.on_gpu = True
    return values


def _require_one_device(name, *values):
    if _on_gpu(values) and any(t.dim() and not _on_gpu(t) for t, _ in _storages(values)):
        raise RuntimeError(f"{name} got tensors on both {GPU} and the CPU")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        with _disable_current_modes():
            copy = tensor.clone()
        return copy if _on_gpu(tensor) else _mark(copy)

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return _Move.apply(gradient)


def _placed(tensor, gpu):
    return tensor if _on_gpu(tensor) == gpu else _Move.apply(tensor)


class _Propagation(TorchDispatchMode):
    """Below autograd, so that gradients are marked too."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = function(*args, **kwargs or {})
        EVENTS["launches"] += not function.is_view and _on_gpu(args, kwargs)
        copies = function is torch.ops.aten.copy_.default
        return _mark(result) if not copies and _on_gpu(args, kwargs) else result


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            field = function.__self__.__name__
            return _PLACES[field] if field in _PLACES and _on_gpu(args) else function(*args)
        EVENTS["waits"] += name in _READS and _on_gpu(args)
        if name in ("cpu", "cuda"):
            return _placed(args[0], name == "cuda")
        if name == "pin_memory":
            return args[0]
        if name == "__deepcopy__":
            return _mark(function(*args)) if _on_gpu(args[0]) else function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "to":
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and device.type == "meta":
                return function(*args, **kwargs)
            gpu = _on_gpu(args[1:]) or (device.type == "cuda" if device else _on_gpu(args[0]))
            return _placed(args[0].to(dtype or args[0].dtype, copy=copy), gpu)
        if name in ("numpy", "__array__") and _on_gpu(args):
            raise TypeError(f"cannot convert a {GPU} tensor to NumPy")
        if name in _INDEXING:
            if _on_gpu(args[1]) and not _on_gpu(args[0]):
                raise RuntimeError(f"a CPU tensor was indexed by one on {GPU}")
            if any(isinstance(i, Tensor | list) for i in tree_leaves([args[1]])):
                _require_one_device(name, args[0], args[2:])
        elif name not in _MAY_MIX:
            _require_one_device(name, args, kwargs)
        if kwargs.pop("out_dtype", None) or name == "histc":  # only CUDA's take these dtypes
            args = [factor.float() for factor in args]
        kind = kwargs.get("device") is not None and torch.device(kwargs["device"]).type
        if kind not in ("cpu", "cuda") or name == "device":
            result = function(*args, **kwargs)
            return _mark(result) if name not in _MAY_MIX and _on_gpu(args) else result
        if kind == "cuda" and kwargs.get("generator"):
            raise RuntimeError(f"a CPU generator cannot fill a {GPU} tensor")
        return _placed(function(*args, **kwargs | {"device": CPU}), kind == "cuda")


def _launcher(name, run):
    def launch(arguments, backend, threads, stream_of):
        with torch._C.DisableTorchFunction():
            _require_one_device(name, arguments)
            if _on_gpu(arguments):
                kernels.launch_geometry(name, **arguments)
                EVENTS["launches"] += 1
            run(arguments, backend, threads, stream_of)

    return launch


class Unrecorded:
    """In place of CUDA graphs: a replay runs the Python again."""

    def __init__(self, device):
        pass

    def run_and_record(self, work):
        work()
        return work


_CUDA = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "simulated",
    "get_device_capability": (9, 0),
    "get_device_properties": types.SimpleNamespace(
        memory_clock_rate=1, memory_bus_width=1, total_memory=1, multi_processor_count=1, major=0
    ),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (1 << 30, 1 << 30),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "current_stream": types.SimpleNamespace(cuda_stream=0, is_capturing=lambda: False),
    "stream": contextlib.nullcontext(),
    "device": contextlib.nullcontext(),
    **dict.fromkeys(["synchronize", "set_device", "manual_seed", "get_rng_state", "set_rng_state"]),
}


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run only this many cases of each test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The simulation is slow, and a tensor's place seldom depends on the case."""
    if most := config.getoption("--cases"):
        cases = itertools.groupby(items, lambda item: item.function)
        items[:] = [item for _, own in cases for item in itertools.islice(own, most)]


def pytest_load_initial_conftests():
    import torch._dynamo  # probes for a real GPU as it loads

    for name, value in _CUDA.items():
        setattr(torch.cuda, name, lambda *args, value=value, **kwargs: value)
    # A checkpoint reads its tensors' devices where the marks do not show, and again where they do.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: tensor.shape
    torch.backends.cudnn.enabled = False
    torch.cuda.Stream = types.SimpleNamespace
    torch.accelerator.current_stream = torch.cuda.current_stream
    steps.Graphs = Unrecorded
    run_backward = torch.autograd._engine_run_backward

    def placed_backward(*args, **kwargs):
        with _Placement():  # a mode is off within the calls that it handles
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = placed_backward
    kernels.gpu_obstacle = lambda index: "torch sees 1 GPUs" * bool(index)
    table = kernels._native.kernels
    table.update({name: _launcher(name, run) for name, run in table.items()})


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu():
    with _Propagation(), _Placement():
        yield
