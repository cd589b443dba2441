"""The kernels that mix a segment's tokens, each beside a few lines of torch."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.test_spans import close, normal, seeds, widths
from treeproj_fast import kernels
from treeproj_fast.models.blocks import ACTIVATIONS
from treeproj_fast.models.packed.attention import packed

bodies = st.lists(st.integers(1, 20), min_size=1, max_size=9)
extras = st.sets(st.sampled_from(["causal", "bias", "cap", "window", "sink", "value"]))


def segments(bodies, specials):
    """Overlapping ranges of one sentence, as the first masked block reads: the table, the numbers
    of rows read and written, and each segment's rows of both kinds with the special ones first."""
    tokens, table, rows, written = max(bodies) + 2, [], [], 0
    for index, body in enumerate(bodies):
        source, special = index % 3, sum(bodies) + index * specials
        table.append([body, specials, source, tokens, written, special, 0])
        read = [*range(tokens, tokens + specials), *range(source, source + body)]
        rows.append((read, [*range(special, special + specials), *range(written, written + body)]))
        written += body
    return torch.tensor(table), tokens + specials, written + len(bodies) * specials, rows


def check_attention(device, bodies, specials, channels, extras, seed, dtype=torch.float32):
    table, rows, written, pieces = segments(bodies, specials)
    random, heads = normal(seed, device), 2
    query, (key, value) = random(rows, heads, channels), random(rows, 1, 2, channels).unbind(2)
    query, key, value = (part.to(dtype) for part in (query, key, value))
    positions = torch.arange(rows).roll(-specials).to(device)
    bias = random(heads, 2 * rows - 1) if "bias" in extras else None
    logit = random(rows, heads) if {"sink", "value"} & set(extras) else None
    outside = random(rows, heads, channels) if "value" in extras else None
    cap, window = 2.0 * ("cap" in extras), 4 * ("window" in extras)
    out = torch.full((written, heads, channels), torch.nan, device=device).to(dtype)
    kernels.run(
        "attention" if dtype == torch.float32 else "attention_bf16", query=query, key=key,
        value=value, segments=table.to(device), longest=max(bodies) + specials, scale=0.3, cap=cap,
        window=window, causal="causal" in extras, with_specials=True, bias=bias,
        positions=positions, outside_logit=logit, outside_value=outside, out=out,
    )  # fmt: skip
    for read, own in pieces:
        offset = positions[read] - positions[read, None]
        logits = 0.3 * torch.einsum("qhc,kc->hqk", query[read].float(), key[read, 0].float())
        logits = cap * (logits / cap).tanh() if cap else logits
        logits = logits if bias is None else logits + bias[:, offset + rows - 1]
        hidden = ((offset > 0) & ("causal" in extras)) | (offset.abs() >= (window or rows))
        logits = logits.masked_fill(hidden, -torch.inf)
        logits = logits if logit is None else torch.cat([logits, logit[read].T[..., None]], 2)
        weights = logits.softmax(-1)
        expected = torch.einsum("hqk,kc->qhc", weights[..., : len(read)], value[read, 0].float())
        expected += 0 if outside is None else weights[..., -1].T[..., None] * outside[read]
        torch.testing.assert_close(
            out[own].float(), expected, atol=2e-5, rtol=2e-5 + torch.finfo(dtype).eps / 2
        )


def check_prefix_attention(device, rows, tokens, channels, extras, seed):
    random, positions = normal(seed, device), tokens + 3 * torch.arange(rows, device=device)
    query, (key, value) = random(rows, 6, channels), random(2, tokens, 2, channels)
    cap, window = 5.0 * ("cap" in extras), (tokens // 2 + 2) * ("window" in extras)
    sinks, out, log_mass = random(6), random(rows, 6, channels), random(rows, 6)
    sinks = sinks if "sink" in extras else None
    kernels.run(
        "prefix_attention", query=query, **dict(zip(["key", "value"], packed(key, value))),
        positions=positions, scale=0.3, cap=cap, window=window, sinks=sinks, out=out,
        log_mass=log_mass,
    )  # fmt: skip
    key, value = (part.repeat_interleave(3, 1) for part in (key, value))
    logits = 0.3 * torch.einsum("qhc,khc->qhk", query, key)
    logits = cap * (logits / cap).tanh() if cap else logits
    distance = positions[:, None, None] - torch.arange(tokens, device=device)
    logits = logits.masked_fill(distance >= (window or 9999), -torch.inf)
    logits = logits if sinks is None else torch.cat([logits, sinks.expand(rows, 6)[..., None]], 2)
    weights = logits.softmax(-1).nan_to_num(0)[..., :tokens]
    close(out, torch.einsum("qhk,khc->qhc", weights, value))
    close(log_mass, logits.logsumexp(-1).clamp_min(-1e30))


def check_convolve(device, bodies, specials, channels, earlier, function, seed):
    table, rows, written, pieces = segments(bodies, specials)
    random = normal(seed, device)
    x, taps, bias = random(rows, channels), random(4, channels), random(channels)
    history, out = random(earlier, channels), random(written, channels)
    kernels.run(
        "convolve", x=x, taps=taps, bias=bias, history=history if earlier else None,
        segments=table.to(device), with_specials=True, function=function, out=out,
    )  # fmt: skip
    for read, own in pieces:
        padded = F.pad(torch.cat([history, x[read]]), (0, 0, 3, 0))
        expected = (padded.unfold(0, 4, 1) * taps.T).sum(2)[earlier:] + bias
        close(out[own], ACTIVATIONS[function](expected))


def check_delta_rule(device, bodies, specials, width, seed):
    table, rows, written, pieces = segments(bodies, specials)
    random = normal(seed, device)
    query, key = F.normalize(random(2, written, 2, 9), dim=-1)
    retention, strength = random(2, rows, 4).sigmoid()
    (value, out), (initial, last) = random(2, written, 4, width), random(2, 4, 9, width)
    kernels.run(
        "delta_rule",
        query=query,
        key=key,
        value=value,
        retention=retention,
        strength=strength,
        initial=initial,
        last=last if len(bodies) == 1 else None,
        segments=table.to(device),
        out=out,
    )
    query, key = (part.repeat_interleave(2, 1) for part in (query, key))
    for read, own in pieces:
        state = initial
        for source, row in zip(read, own):
            state = state * retention[source, :, None, None]
            change = value[row] - torch.einsum("hk,hkv->hv", key[row], state)
            state = state + torch.einsum("h,hk,hv->hkv", strength[source], key[row], change)
            close(out[row], torch.einsum("hk,hkv->hv", query[row], state))
    if len(bodies) == 1:
        close(last, state)


@given(bodies, st.integers(0, 2), widths | st.sampled_from([128, 256]), extras, seeds)
def test_attention(device, bodies, specials, channels, extras, seed):
    for dtype in (torch.float32, torch.bfloat16):
        check_attention(device, bodies, specials, channels, extras, seed, dtype)


@settings(max_examples=10)
@given(st.integers(22, 100), st.integers(0, 2), widths, seeds)
def test_attention_in_long_segments(device, body, specials, channels, seed):
    for dtype in (torch.float32, torch.bfloat16):
        check_attention(device, [body, 3, 24], specials, channels, (), seed, dtype)


@given(st.integers(1, 9), st.sampled_from([1, 9, 32, 256, 300]), widths, extras, seeds)
def test_prefix_attention(device, rows, tokens, channels, extras, seed):
    check_prefix_attention(device, rows, tokens, channels, extras, seed)


@given(bodies, st.integers(0, 2), widths | st.just(600), st.integers(0, 5), seeds)
def test_convolve(device, bodies, specials, channels, earlier, seed):
    check_convolve(device, bodies, specials, channels, earlier, seed % len(ACTIVATIONS), seed)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(0, 2), widths, seeds)
def test_delta_rule(device, bodies, specials, width, seed):
    check_delta_rule(device, bodies, specials, width, seed)


def test_device_bodies(gpu):
    check_attention(gpu, [12, 1, 3, 2, 1, 5, 2], 2, 35, {"bias", "cap", "window"}, seed=0)
    check_attention(gpu, [10, 1, 2], 1, 64, {"causal", "value"}, seed=1)
    check_attention(gpu, [3, 2], 1, 16, {"sink"}, seed=2, dtype=torch.bfloat16)
    check_prefix_attention(gpu, 5, 270, 35, {"cap", "window", "sink"}, seed=0)
    check_convolve(gpu, [3, 1], 1, 520, earlier=2, function=3, seed=0)
    check_delta_rule(gpu, [4], 1, 40, seed=0)
