"""Each route of the matrix products beside float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_spans import close, normal, seeds
from treeproj_fast import kernels
from treeproj_fast.kernels import halves, matmul


@pytest.mark.parametrize("route", sorted(matmul.rates().keys() - {"bf16"}))
@given(
    st.sampled_from([1, 2, 5, 13, 200, 2100]),
    st.sampled_from([16, 48, 21]),
    st.sampled_from([4, 68, 7]),
    seeds,
)
def test_products_on_each_route(device, monkeypatch, route, rows, depth, columns, seed):
    if device.type == "cpu":
        monkeypatch.setattr(matmul, "route", lambda device: route)
    random = normal(seed, device)
    x, weight, bias = random(rows, depth), random(columns, depth), random(columns, 2)[:, 0]
    products = matmul.Products(device, cache=matmul.WeightCache(1 << 20))
    for factor in (weight, weight, weight.t().contiguous().t(), weight.half(), weight.bfloat16()):
        close(products(x, factor, bias), F.linear(x.double(), factor.double(), bias.double()))
    rough = matmul.Products(device, bf16=True)
    if route == "blas" or "bf16" in matmul.rates():
        torch.testing.assert_close(
            rough(x, weight, bias), F.linear(x, weight, bias), atol=0.2, rtol=0.02
        )


def check_halves(device, rows, depth, dtype, seed):
    """The rows span all of float32's range, and so do the entries of the last."""
    random = normal(seed, device)
    x = random(rows, depth) * torch.logspace(-30, 30, rows, device=device)[:, None]
    x[-1] = random(depth) * torch.logspace(-30, 30, depth, device=device)
    x = x.to(dtype)
    found = halves._split(x, 3, low_at=1)
    high, low, again = found.terms.double().unbind(1)
    error = (high + low) * found.scales[:, None] - x.double()
    floor = x.double().abs().amax(1, keepdim=True) * 2**-38
    assert (error.abs() <= torch.maximum(x.double().abs() * 2**-22, floor)).all()
    assert high.equal(again)

    product, row_scales, (column_scales, bias) = random(rows, depth), random(rows), random(2, depth)
    expected = product * row_scales[:, None] * column_scales + bias
    scales = {"row_scales": row_scales, "column_scales": column_scales}
    kernels.run("rescale", product=product, **scales, bias=bias, out=product)
    close(product, expected)


@given(st.integers(2, 9), st.sampled_from([8, 72, 520]), seeds)
def test_halves_keep_22_bits(device, rows, depth, seed):
    for dtype in (torch.float32, torch.bfloat16):
        check_halves(device, rows, depth, dtype, seed)


def test_halves_of_zeros_and_of_what_is_not_finite(device):
    x = torch.tensor([0.0, torch.nan, torch.inf, -torch.inf], device=device)[:, None].repeat(1, 8)
    found = halves._split(x, 2, low_at=0)
    assert not found.terms[0].any() and found.scales.isnan().tolist() == [False, True, True, True]


def test_device_bodies(gpu):
    check_halves(gpu, 5, 520, torch.float32, seed=0)
    check_halves(gpu, 4, 8, torch.bfloat16, seed=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_in_halves_are_as_accurate_as_float32(default_device, monkeypatch, dtype):
    if not halves.pays_on(default_device):
        pytest.skip("needs a data-centre GPU")
    monkeypatch.setattr(halves, "LEAST_MULTIPLY_ADDS", 0)
    random = normal(0, default_device)
    x, weight, bias = 1e6 * random(200, 768), (random(40, 768) / 100).to(dtype), random(40)
    expected = F.linear(x.double(), weight.double(), bias.double())
    for panel in (1 << 24, 1):
        products = matmul.Products(default_device, cache=matmul.WeightCache(1 << 20), panel=panel)
        assert isinstance(products.factor(x, weight), halves.Halves)
        for _ in range(3):
            assert (products(x, weight, bias) - expected).norm() < 2e-6 * expected.norm()
