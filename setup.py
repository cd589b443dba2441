"""Builds the extension with CMake. CMAKE_ARGS passes options to it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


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
            f"-DTREEPROJ_EMULATED={self.for_tests}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("treeproj_fast.kernels._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
