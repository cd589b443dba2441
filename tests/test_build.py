"""What the build asks for, by the machine's driver and nvcc."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
ASK = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for libcuda.so.1")
@pytest.mark.parametrize(
    ("driver", "nvcc", "asks"),
    [(13000, "11.8", True), (13000, "12.8", False), (12040, "11.8", False), (0, "11.8", False)],
)
def test_nvcc_comes_from_pypi_when_there_is_a_driver_and_no_suitable_one(
    tmp_path, driver, nvcc, asks
):
    source = f'extern "C" int cuDriverGetVersion(int* v) {{ *v = {driver}; return 0; }}'
    library = ["c++", "-x", "c++", "-shared", "-fPIC", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(library, input=source, text=True, check=True)
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho release {nvcc}")
    (tmp_path / "nvcc").chmod(0o755)
    shutil.copy(CHECKOUT / "setup.py", tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDACXX": str(tmp_path / "nvcc")}
    told = subprocess.check_output(
        [sys.executable, "-c", ASK], cwd=tmp_path, env=environment, text=True
    )
    assert ("cuda-toolkit[" in told) == asks
