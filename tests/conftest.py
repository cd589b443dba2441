import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from treeproj_fast import kernels

settings.register_profile(
    "quick",
    max_examples=3 if "tests.simulated_gpu" in sys.modules else 25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

GPUS = ["cuda", "cuda-side-stream"] if torch.cuda.is_available() else []


def _running_on(backend):
    if backend == "cuda":
        yield torch.device("cuda")
    elif backend == "cuda-side-stream":
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch.device("cuda")
    else:
        with kernels.use_backend(backend):
            yield torch.device("cpu")


@pytest.fixture(params=[*kernels.INSTRUCTION_SETS, *GPUS])
def device(request):
    """Runs the test on each instruction set and GPU. Put the tensors on this device."""
    yield from _running_on(request.param)


@pytest.fixture(params=[kernels.INSTRUCTION_SETS[-1], *GPUS], ids=["cpu", *GPUS])
def default_device(request):
    """Like ``device``, with only the best instruction set."""
    yield from _running_on(request.param)


@pytest.fixture(params=["emulated", *GPUS])
def gpu(request):
    """Runs the test through the device bodies. Emulation is slow, so keep the case tiny."""
    yield from _running_on(request.param)
