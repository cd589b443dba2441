"""Argument checks, launch limits and the first-use check of a GPU."""

import random

import pytest
import torch

from tests.kernels import test_mixers, test_products, test_spans
from treeproj_fast import chart, kernels
from treeproj_fast.grammar import Grammar, Tagger
from treeproj_fast.kernels.agreement import require_agreement
from treeproj_fast.models.live import MAX_TOKENS
from treeproj_fast.projection import projector
from treeproj_fast.trees import MAX_WORDS

WIDEST_MODEL = 12288


def virtual(*shape, dtype=torch.float32):
    """A tensor of any size that takes the memory of one row."""
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


def test_launches_fit_a_gpu_at_the_largest_inputs():
    rows, n = 1 << 33, MAX_WORDS
    heads, states = virtual(rows, 96, 128), virtual(rows, WIDEST_MODEL)
    charts = {"costs": virtual(1 << 21, n, n), "lengths": torch.zeros(1 << 21, dtype=torch.int64)}
    launches = {
        "attention": {
            **dict.fromkeys(["query", "key", "value", "out"], heads),
            "segments": virtual(rows, 7, dtype=torch.int64),
            **{"longest": MAX_TOKENS, "scale": 1.0, "causal": False, "with_specials": True},
            **{"cap": 0.0, "window": 0},
        },
        "add_norm": {
            "update": states,
            "normed": states,
            "weight": 1,
            "epsilon": 1e-5,
            "centred": True,
        },
        "activate": {"hidden": states, "function": 0},
        "distance": {
            **dict.fromkeys(["context_free", "contextual"], states),
            **{"spans": virtual(rows, 4, dtype=torch.int64), "cosine": True, "out": virtual(1)},
        },
        "marginals": {
            **charts,
            "workspace": virtual(1 << 21, 4, n, n + kernels.PADDING),
            **{"marginals": charts["costs"], "log_partition": virtual(1 << 21)},
        },
    }
    for name, arguments in launches.items():
        geometry = kernels.launch_geometry(name, **arguments)
        assert geometry["items"] == {"attention": 96 * rows, "marginals": 1 << 21}.get(name, rows)
        assert 0 < geometry["blocks"] < 2**31
        assert geometry["threads"] % 32 == 0 and geometry["threads"] <= 1024
        assert geometry["shared_bytes"] <= (99 if name == "distance" else 64) * 1024  # a T4's

    too_wide = dict.fromkeys(["context_free", "contextual"], virtual(1, 2 * WIDEST_MODEL))
    with pytest.raises(ValueError, match="too much GPU shared memory"):
        kernels.launch_geometry("distance", **launches["distance"] | too_wide)


def test_offsets_past_32_bits(gpu):
    try:  # only the two rows are ever touched
        rows = torch.empty_strided((2, 40), ((1 << 31) + 64, 1), device=gpu)
    except RuntimeError:
        pytest.skip("cannot reserve 8 GB of address space")
    rows[0], rows[1] = -1, torch.arange(-20.0, 20.0)
    kernels.run("activate", hidden=rows, function=0)
    assert rows.sum(1).tolist() == [0, sum(range(20))]


def recorded_calls(monkeypatch):
    calls, run = [], kernels.run
    with monkeypatch.context() as patch:
        patch.setattr(
            kernels, "run", lambda name, **given: (calls.append((name, given)), run(name, **given))
        )
        patch.setattr("treeproj_fast.projection.native.fold.EFFICIENCY", 1e6)
        patch.setattr("treeproj_fast.projection.engine.Engine._wave_rows", 0)
        cpu = torch.device("cpu")
        test_spans.check_heads(cpu, 5, 7, 0, 0)
        test_mixers.check_attention(cpu, [3, 2], 1, 16, {"bias", "value"}, 0, torch.bfloat16)
        test_mixers.check_prefix_attention(cpu, 3, 40, 7, {"window", "sink"}, 0)
        test_mixers.check_convolve(cpu, [3, 2], 1, 7, 2, 0, 0)
        test_mixers.check_delta_rule(cpu, [3], 1, 7, 0)
        test_products.check_halves(cpu, 3, 8, torch.float32, 0)
        chart.marginals(torch.rand(2, 5, 5), [5, 3], leaves=torch.rand(2, 5, 5) < 0.2)
        model = projector.PaperEncoder(20, depth=2, width=32, heads=2, hidden=32, positions=20)
        sentence = projector.Tokenized(("",) * 14, tuple(range(16)), tuple(range(1, 16)))
        projector.Projector(model, None).project([sentence], 0)
    return list(dict(calls).items())


def damaged(value, rng):
    if not torch.is_tensor(value):
        return rng.choice([-1, 0, 3, 1 << 40, float("nan"), "text", None, torch.zeros(1)])
    axis = rng.randrange(value.dim())
    extreme = rng.choice([-1, 0, 1, 7, 1 << 20, 2**31 - 1])
    if value.dtype == torch.int64:
        extreme = rng.choice([extreme, 2**62, 2**63 - 1, -(2**63)])
    elif value.dtype in (torch.uint8, torch.int16):
        extreme %= 256
    fill = rng.choice([torch.nan, torch.inf, -torch.inf]) if value.is_floating_point() else extreme
    return rng.choice(
        [
            lambda: value.double(),
            lambda: value[None],
            lambda: None,
            lambda: value.to("meta"),
            lambda: value.repeat_interleave(2, -1)[..., ::2],
            lambda: value.narrow(axis, 0, rng.randrange(value.shape[axis] + 1)).clone(),
            lambda: torch.cat([value, value], axis),
            lambda: value.masked_fill(torch.rand(value.shape) < 0.2, fill),
            lambda: value.masked_fill(torch.rand(value.shape) < 0.02, fill),
        ]
    )()


def test_damaged_arguments_give_an_error_or_a_result_but_no_crash(monkeypatch):
    torch.manual_seed(0)
    rng, calls = random.Random(0), recorded_calls(monkeypatch)
    assert {name for name, _ in calls} >= {"decode", "frontier", "fold", "distance", "add_norm"}
    refused = 0
    for _ in range(3000):
        name, arguments = rng.choice(calls)
        field = rng.choice(sorted(arguments))
        try:
            kernels.run(name, **arguments | {field: damaged(arguments[field], rng)})
        except ValueError as error:
            assert str(error).startswith(name)
            refused += 1
    assert refused > 1500


def test_a_gpu_that_disagrees_with_the_cpu_is_refused_each_time(monkeypatch):
    monkeypatch.setattr(kernels, "gpu_obstacle", lambda index: "")
    gpu, calls = torch.device("cuda", 7), []

    def faulty(device):
        return [torch.tensor([1.0, 2.0 + 0.01 * (device == gpu)])]

    for _ in range(2):
        with pytest.raises(RuntimeError, match="differ between cuda:7 and the CPU"):
            require_agreement("test kernels", gpu, faulty)
    for _ in range(2):
        require_agreement("test kernels", gpu, lambda device: calls.append(device) or [])
    assert calls == [gpu, torch.device("cpu")]


@pytest.mark.parametrize(
    "small_case",
    [
        chart._small_case,
        projector._small_case,
        Grammar.small_case,
        Tagger.small_case,
    ],
)
def test_the_first_use_cases_agree_across_backends(device, small_case):
    state = torch.get_rng_state()
    with kernels.use_backend("baseline"):
        expected = small_case(torch.device("cpu"))
    torch.testing.assert_close(
        small_case(device), expected, atol=1e-4, rtol=1e-4, check_device=False
    )
    assert torch.get_rng_state().equal(state)
