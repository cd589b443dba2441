"""``python -m tests.gpu_check [STEP ...]``: build, test and benchmark on a GPU.

It needs no network, no data files and no nltk: only nvcc, CMake, Ninja, pybind11, the package's
other dependencies, pytest, pytest-benchmark and Hypothesis. Steps run one at a time, each within
its limit, and a failure stops none of the others unless it is the build's.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

CHECKOUT = Path(__file__).parents[1]
LIMIT_SECONDS = 8 * 60
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
SUITES = ["tests/kernels", "tests/projection", "tests/dropin", "tests/grammar", "tests/studies"]


class Step(NamedTuple):
    command: list[str]
    environment: dict[str, str] | None = None


def sanitized(tool, **environment):
    # Only our kernels are checked: torch's would take the sanitizer minutes.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--kernel-name", "kns=treeproj"]
    small_cases = [*PYTEST, *SUITES, "-k", "device_bodies and cuda and not side"]
    return Step([*sanitizer, "--tool", tool, *small_cases], environment)


STEPS = {
    "build": Step(
        [sys.executable, "setup.py", "-q", "build_ext", "--inplace"],
        {"CMAKE_ARGS": "-DCMAKE_CUDA_ARCHITECTURES=native -DTREEPROJ_ISAS=avx2"},
    ),
    "info": Step([sys.executable, "-m", "treeproj_fast", "info"]),
    "tests": Step([*PYTEST, *SUITES, "-k", "cuda or bf16"]),
    # Inside torch's pool, memcheck sees no tensor's bounds.
    "memcheck": sanitized("memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
    "racecheck": sanitized("racecheck"),
    "charts": Step([*PYTEST, "benchmarks/test_charts.py"]),
    "projections": Step([*PYTEST, "benchmarks/test_gpu_projection.py"]),
    "grammars": Step([*PYTEST, "benchmarks/test_grammar.py"]),
}


def passes(name):
    command, environment = STEPS[name]
    print(f"== {name}: {shlex.join(command)}", flush=True)
    offline = {"HF_HUB_OFFLINE": "1", "TREEPROJ_DATA": os.devnull}
    environment = os.environ | offline | (environment or {})
    start = time.perf_counter()
    try:
        subprocess.run(command, cwd=CHECKOUT, env=environment, timeout=LIMIT_SECONDS, check=True)
        verdict = "passed"
    except (OSError, subprocess.SubprocessError) as error:
        verdict = f"FAILED ({type(error).__name__})"
    print(f"== {name}: {verdict} in {time.perf_counter() - start:.0f} s", flush=True)
    return verdict == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}")
    names = parser.parse_args().steps or list(STEPS)
    if unknown := [name for name in names if name not in STEPS]:
        parser.error(f"no step is called {unknown[0]}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    failed = []
    for name in names:
        if not passes(name):
            failed.append(name)
            if name == "build":
                break
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
