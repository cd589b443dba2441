"""``treeproj info``: how the package was built, and what it runs on."""

__lazy_modules__ = ["torch", "treeproj_fast", "treeproj_fast.kernels"]

import torch

from treeproj_fast import kernels
from treeproj_fast.kernels import matmul


def info() -> None:
    """Print the build, the instruction set, the matrix route and the devices."""

    cpu = torch.device("cpu")
    rates = ", ".join(f"{name} {rate:.0f}" for name, rate in matmul.rates().items())
    gpus = [f"cuda:{i} {torch.cuda.get_device_name(i)}" for i in range(torch.cuda.device_count())]
    facts = {
        "torch": torch.__version__,
        **kernels.build_info(),
        "threads": torch.get_num_threads(),
        "CPU matrix route": f"{matmul.route(cpu)} (GFLOP/s: {rates})",
        "bf16 on the CPU": "used if asked for" if matmul.bf16_pays(cpu) else "no faster, not used",
        "GPUs": ", ".join(gpus) or "none",
        "default device": kernels.resolve_device(None),
    }
    for name, value in facts.items():
        print(f"{name}: {value}")
