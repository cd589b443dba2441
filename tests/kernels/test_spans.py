"""Each span kernel beside a few lines of torch, on awkward sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from treeproj_fast import kernels
from treeproj_fast.kernels import matmul
from treeproj_fast.models.blocks import ACTIVATIONS

seeds = st.integers(0, 999)
widths = st.sampled_from([1, 7, 16, 33, 64, 70, 131])


def normal(seed, device):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def close(found, expected):
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=2e-5)


def check_attention(device, bodies, specials, channels, causal, biased, seed, dtype=torch.float32):
    """Segments read overlapping ranges of one sentence, as the first masked block's do."""
    random, tokens, heads = normal(seed, device), max(bodies) + 2, 2
    rows = tokens + specials
    query, (key, value) = random(rows, heads, channels), random(rows, 1, 2, channels).unbind(2)
    query, key, value = (part.to(dtype) for part in (query, key, value))
    positions = torch.cat([specials + torch.arange(tokens), torch.arange(specials)]).to(device)
    bias = random(heads, 2 * rows - 1) if biased else None
    table, written = [], 0
    for index, body in enumerate(bodies):
        table.append(
            [body, specials, index % 3, tokens, written, sum(bodies) + index * specials, 0]
        )
        written += body
    out = torch.full(
        (sum(bodies) + len(bodies) * specials, heads, channels), torch.nan, device=device
    )
    out = out.to(dtype)
    name = "attention" if dtype == torch.float32 else "attention_bf16"
    kernels.run(
        name, query=query, key=key, value=value, segments=torch.tensor(table, device=device),
        longest=max(bodies) + specials, scale=0.3, causal=causal, with_specials=True, bias=bias,
        positions=positions, out=out,
    )  # fmt: skip
    for body, _, source, special_source, target, special_target, _ in table:
        read = [*range(source, source + body), *range(special_source, special_source + specials)]
        offset = positions[read] - positions[read, None]
        logits = 0.3 * torch.einsum("qhc,kc->hqk", query[read].float(), key[read, 0].float())
        logits = logits + bias[:, offset + rows - 1] if biased else logits
        weights = logits.masked_fill((offset > 0) & causal, -torch.inf).softmax(-1)
        own = [*range(target, target + body), *range(special_target, special_target + specials)]
        expected = torch.einsum("hqk,kc->qhc", weights, value[read, 0].float())
        torch.testing.assert_close(
            out[own].float(), expected, atol=2e-5, rtol=2e-5 + torch.finfo(dtype).eps / 2
        )


def check_add_norm(device, rows, width, centred, seed):
    random = normal(seed, device)
    update, residual, (bias, gain, shift) = random(rows, width), random(3, width), random(3, width)
    picked = torch.arange(rows, device=device) % 3
    total, normed, scale = random(rows, width), random(rows, width), random(rows)
    kernels.run(
        "add_norm", update=update, bias=bias, residual=residual, residual_rows=picked, sum=total,
        normed=normed, inverse_scale=scale, gain=gain, shift=shift, epsilon=0.1, centred=centred,
    )  # fmt: skip
    expected = update + bias + residual[picked]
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


def check_rotate(device, rows, half, seed):
    random = normal(seed, device)
    vectors, angles = random(rows, 3, 2 * half + 1), random(4, half)
    positions = torch.arange(rows, device=device) % 4
    turned = torch.complex(*vectors[..., :-1].chunk(2, -1)) * (1j * angles[positions, None]).exp()
    expected = torch.cat([turned.real, turned.imag, vectors[..., -1:]], -1)
    kernels.run(
        "rotate", vectors=vectors, positions=positions, cosines=angles.cos(), sines=angles.sin()
    )
    close(vectors, expected)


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


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=9),
    st.integers(0, 2),
    widths,
    st.booleans(),
    st.booleans(),
    seeds,
)
def test_attention(device, bodies, specials, channels, causal, biased, seed):
    for dtype in (torch.float32, torch.bfloat16):
        check_attention(device, bodies, specials, channels, causal, biased, seed, dtype)


@given(st.integers(1, 9), widths, st.booleans(), seeds)
def test_add_norm(device, rows, width, centred, seed):
    check_add_norm(device, rows, width, centred, seed)


@given(st.integers(1, 9), widths, st.integers(0, len(ACTIVATIONS) - 1), seeds)
def test_activate(device, rows, width, function, seed):
    check_activate(device, rows, width, function, seed)


@given(st.integers(1, 9), widths, seeds)
def test_rotate(device, rows, half, seed):
    check_rotate(device, rows, half, seed)


@given(widths, st.booleans(), seeds)
def test_distance(device, width, cosine, seed):
    check_distance(device, width, cosine, seed)


def test_device_bodies(gpu):
    check_attention(gpu, [34, 1, 3, 2, 1, 5, 2], 2, 35, causal=False, biased=True, seed=0)
    check_attention(gpu, [4, 1, 2], 1, 8, causal=True, biased=False, seed=1)
    check_attention(gpu, [3, 2], 1, 16, causal=False, biased=False, seed=2, dtype=torch.bfloat16)
    check_add_norm(gpu, 15, 70, centred=True, seed=0)
    check_rotate(gpu, 14, 33, seed=0)
    for function in range(len(ACTIVATIONS)):
        check_activate(gpu, 5, 131, function, seed=0)
    for cosine in (True, False):
        check_distance(gpu, 140, cosine, seed=0)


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
    x, weight, bias = random(rows, depth), random(columns, depth), random(columns)
    products = matmul.Products(device, cache=matmul.WeightCache(1 << 20))
    for factor in (weight, weight, weight.t().contiguous().t(), weight.half()):
        close(products(x, factor, bias), F.linear(x.double(), factor.double(), bias.double()))
    rough = matmul.Products(device, bf16=True)
    if route == "blas" or "bf16" in matmul.rates():
        torch.testing.assert_close(
            rough(x, weight, bias), F.linear(x, weight, bias), atol=0.2, rtol=0.02
        )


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
