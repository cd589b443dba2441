"""The default device is one that works, and a GPU that cannot be used says why."""

import pytest
import torch

from treeproj_fast import kernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


@pytest.fixture(autouse=True)
def a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delattr(kernels._native, "cuda_obstacle", raising=False)
    caches = kernels.gpu_obstacle, kernels._default_device
    [cache.cache_clear() for cache in caches]
    yield
    [cache.cache_clear() for cache in caches]


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (kernels, "unused", None, "built without CUDA.*pip install"),
        (torch.version, "hip", "7.0", "ROCm"),
        (kernels._native, "cuda_obstacle", lambda _: "no kernel image", "no kernel image; update"),
    ],
)
def test_a_gpu_that_cannot_work_is_passed_over_once(monkeypatch, caplog, owner, name, value, cause):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert kernels.resolve_device(None) == kernels.resolve_device(None) == torch.device("cpu")
    with pytest.raises(ValueError, match=f"cannot use cuda: .*{cause}") as error:
        kernels.resolve_device("cuda")
    assert caplog.messages == [
        str(error.value).replace("cannot use cuda", "using the CPU, not the GPU")
    ]


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_driver_that_torch_cannot_use_is_named(monkeypatch, caplog, tmp_path, has_driver):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(kernels, "_DRIVER", tmp_path if has_driver else tmp_path / "absent")
    assert kernels.resolve_device(None) == torch.device("cpu")
    assert ["driver for CUDA 13.2" in line for line in caplog.messages] == [True] * has_driver
