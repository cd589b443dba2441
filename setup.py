"""Builds the extension with CMake. CMAKE_ARGS passes options to it."""

import ctypes
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC_FROM_PYPI = "cuda-toolkit[nvcc,cccl]==13.*"
OLDEST_NVCC, PYPI_NVCC = 12, 13  # major versions; C++20 came with 12


def driver_version() -> int:
    """The latest major version of CUDA that the machine's driver runs, or 0."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def suitable_nvcc() -> str:
    """The machine's own, or the one from PyPI; or nothing."""
    candidates = [shutil.which(os.environ.get("CUDACXX", "nvcc"))]
    with suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
        candidates += [str(file.locate()) for file in files if file.name == "nvcc"]
    for nvcc in filter(None, candidates):
        told = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        found = re.search(r"release (\d+)", told)
        if found and OLDEST_NVCC <= int(found[1]) <= (driver_version() or int(found[1])):
            return nvcc
    return ""


def build_requirements() -> list[str]:
    is_wanted = "TREEPROJ_CUDA=OFF" not in os.environ.get("CMAKE_ARGS", "")
    is_needed = is_wanted and driver_version() >= PYPI_NVCC and not suitable_nvcc()
    return [NVCC_FROM_PYPI] if is_needed else []


class CMakeBuild(build_ext):
    def run(self) -> None:
        # Tests run in a checkout, so a build in place (as by `pip install -e`) is a test build.
        self.for_tests = bool(self.inplace)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            *("cmake", "--fresh", "-G", "Ninja"),  # a cache would name a deleted build environment
            *("-S", str(Path(__file__).resolve().parent), "-B", self.build_temp),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYBIND11_INCLUDE={pybind11.get_include()}",
            f"-DTREEPROJ_NVCC={suitable_nvcc()}",
            f"-DTREEPROJ_EMULATED={self.for_tests}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("treeproj_fast.kernels._native", sources=[])],
    setup_requires=build_requirements(),
    cmdclass={"build_ext": CMakeBuild},
)
