"""``python -m tests.sanitize thread|address``: the device bodies under a sanitizer.

Builds a copy of the checkout with that sanitizer, and runs the tests that use the emulated GPU.
AddressSanitizer also gets the CPU kernels' tests and the fuzzing of their arguments.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
SUITES = ["tests/kernels", "tests/grammar", "tests/projection"]  # the others only call these
SELECTED = {"thread": "emulated and not 32_bits", "address": "emulated or avx2 or damaged"}


def compiler_library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def main(sanitizer):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "checkout")
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        isas = "avx2" if sanitizer == "address" else ""
        options = f"-DTREEPROJ_SANITIZE={sanitizer} -DTREEPROJ_CUDA=OFF -DTREEPROJ_ISAS={isas}"
        build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        subprocess.run(build, cwd=copy, env=os.environ | {"CMAKE_ARGS": options}, check=True)
        runtime = compiler_library(f"lib{sanitizer[0]}san.so")
        environment = {
            # libstdc++ must be loaded by the time the sanitizer looks for its exception hooks.
            "LD_PRELOAD": f"{runtime} {compiler_library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0",  # CPython and torch keep memory until they exit
            "TSAN_OPTIONS": "halt_on_error=1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(copy),
        }
        selected = f"({SELECTED[sanitizer]}) and not golden"
        tests = [sys.executable, "-m", "pytest", "-q", "-s", "-x", *SUITES, "-k", selected]
        # ThreadSanitizer's shadow memory needs the addresses that randomisation would take.
        fixed_addresses = ["setarch", "-R", "env", *(f"{k}={v}" for k, v in environment.items())]
        return subprocess.run([*fixed_addresses, *tests], cwd=copy).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
