"""Each span kernel beside a few lines of torch, on awkward sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from treeproj_fast import kernels
from treeproj_fast.models.blocks import ACTIVATIONS

seeds = st.integers(0, 999)
widths = st.sampled_from([1, 7, 16, 33, 64, 70, 131])


def normal(seed, device):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def close(found, expected):
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=2e-5)


def check_add_norm(device, rows, width, centred, seed):
    random = normal(seed, device)
    update, residual, (bias, gain, shift) = random(rows, width), random(3, width), random(3, width)
    picked = torch.arange(rows, device=device) % 3
    total, normed, scale = random(rows, width), random(rows, width), random(rows)
    kernels.run(
        "add_norm", update=update, bias=bias, residual=residual, residual_rows=picked, sum=total,
        normed=normed, inverse_scale=scale, gain=gain, shift=shift, epsilon=0.1, centred=centred,
        weight=0.7,
    )  # fmt: skip
    expected = 0.7 * (update + bias) + residual[picked]
    close(total, expected)
    close(
        normed, (F.layer_norm if centred else F.rms_norm)(expected, [width], gain, eps=0.1) + shift
    )
    spread = expected.var(1, correction=0) if centred else expected.square().mean(1)
    close(scale, (spread + 0.1).rsqrt())


def check_activate(device, rows, width, function, seed):
    random = normal(seed, device)
    hidden, linear = (5 * random(rows, 2, width)).unbind(1)
    (bias, linear_bias), scale = random(2, width), random(rows)
    expected = ACTIVATIONS[function]((hidden * scale[:, None] + bias).double())
    expected = expected * (linear * scale[:, None] + linear_bias)
    kernels.run(
        "activate", hidden=hidden, bias=bias, linear=linear, linear_bias=linear_bias, scale=scale,
        function=function,
    )  # fmt: skip
    close(hidden, expected)


def check_heads(device, rows, half, function, seed):
    random = normal(seed, device)
    vectors, angles, gate = (
        random(rows, 3, 2 * half + 1),
        random(4, half),
        random(4, 3, 2 * half + 1),
    )
    gain, picked = random(3, 2 * half + 1), torch.arange(rows, device=device) % 4
    normed = F.rms_norm(vectors, [2 * half + 1], eps=0.1) * gain
    turned = torch.complex(*normed[..., :-1].chunk(2, -1)) * (1j * angles[picked, None]).exp()
    expected = torch.cat([turned.real, turned.imag, normed[..., -1:]], -1)
    kernels.run(
        "heads", vectors=vectors, gain=gain, epsilon=0.1, positions=picked, cosines=angles.cos(),
        sines=angles.sin(), gate=gate, gate_rows=3 - picked, function=function,
    )  # fmt: skip
    close(vectors, expected * ACTIVATIONS[function](gate[3 - picked]))


def check_distance(device, width, cosine, seed):
    random = normal(seed, device)
    contextual = random(9, width + 1) + 3
    alone = contextual.roll(1, 0) + 0.01 * random(9, width + 1)
    spans = [(1, 0, 8, 3), (3, 2, 1, 0), (5, 4, 3, 1), (2, 1, 2, 2)]
    out = random(4)
    kernels.run(
        "distance", context_free=alone, contextual=contextual,
        spans=torch.tensor(spans, device=device), cosine=cosine, out=out,
    )  # fmt: skip
    for first, other, count, cell in spans:
        u, v = (x[i : i + count].double().sum(0) for x, i in ((alone, first), (contextual, other)))
        expected = 1 - F.cosine_similarity(u, v, 0) if cosine else (u - v).norm()
        assert out[cell].item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-10)


@given(st.integers(1, 9), widths, st.booleans(), seeds)
def test_add_norm(device, rows, width, centred, seed):
    check_add_norm(device, rows, width, centred, seed)


@given(st.integers(1, 9), widths, st.integers(0, len(ACTIVATIONS) - 1), seeds)
def test_activate(device, rows, width, function, seed):
    check_activate(device, rows, width, function, seed)


@given(st.integers(1, 9), widths, st.integers(0, len(ACTIVATIONS) - 1), seeds)
def test_heads(device, rows, half, function, seed):
    check_heads(device, rows, half, function, seed)


@given(widths, st.booleans(), seeds)
def test_distance(device, width, cosine, seed):
    check_distance(device, width, cosine, seed)


def test_device_bodies(gpu):
    check_add_norm(gpu, 15, 70, centred=True, seed=0)
    check_heads(gpu, 5, 33, function=3, seed=0)
    for function in range(len(ACTIVATIONS)):
        check_activate(gpu, 5, 131, function, seed=0)
    for cosine in (True, False):
        check_distance(gpu, 140, cosine, seed=0)


class Wrapped(torch.Tensor):
    """Like a quantised weight, it has a shape and a dtype but no numbers of its own."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    tensor = torch.ones(4, 16)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.Tensor._make_wrapper_subclass(Wrapped, (4, 16)),
        lambda: torch.ones(4, 16).to_sparse(),
        lambda: torch.ones(4, 16).to_mkldnn(),
        lambda: torch.ones(4, 16, device="meta"),
        lambda: torch._efficientzerotensor((4, 16)),
        lambda: torch._neg_view(torch.ones(4, 16)),
        freed,
    ],
)
def test_a_tensor_with_no_plain_memory_is_refused(make):
    with pytest.raises(ValueError, match="product: weight"):
        kernels.run("product", x=torch.ones(2, 16), weight=make(), out=torch.empty(2, 4))
