"""Tree projections on a GPU, with the peers at the same arithmetic."""

import functools

import pytest
import torch

from benchmarks.subjects import Subject, best_matrix_rate, counted_flops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ARITHMETICS = ["float32", "TF32", "bf16"]
# Our sentences, and for each peer those that it is timed on and the least ratio wanted.
WORK = {
    ("bert", "charts"): (256, {"per-span": (12, None), "batched": (256, None)}),
    ("bert", "project"): (1024, {"per-span": (12, 15), "batched": (256, 5)}),
    ("bert", "parse"): (1024, {"per-span": (12, 25), "batched": (256, 8)}),
    ("paper", "project"): (5000, {"the authors' loop": (100, 100), "batched": (3000, 2)}),
    ("llama-1b", "charts"): (512, {"per-span": (8, 40), "batched": (48, 2)}),
    ("qwen3-8b", "charts"): (128, {"per-span": (4, 40), "batched": (16, 2)}),
}
CASES = [
    (name, arithmetic, method)
    for name in dict.fromkeys(name for name, _ in WORK)
    for arithmetic in (ARITHMETICS if name in ("bert", "paper") else ["bf16"])
    for model, method in WORK
    if model == name
]


@pytest.fixture(scope="module")
def subject(workloads):
    return functools.lru_cache(maxsize=1)(functools.partial(Subject, workloads))


@pytest.mark.parametrize(("name", "arithmetic", "method"), CASES)
def test_projector(timed, report, workloads, subject, name, arithmetic, method):
    case, (count, peers) = subject(name, arithmetic), WORK[name, method]
    sentences = case.sentences(count)
    run = functools.partial(getattr(case.projector, method), sentences)
    with case.computing():
        with counted_flops() as flops:
            run()
        ours, results = timed(run)
    work = f"{case.title} in {arithmetic}: `{method}`, {count:,} sentences"
    for peer, (timed_on, target) in peers.items():
        report.speed(work, ours, peer, case.peer_seconds(peer, sentences, timed_on), target)
    if method == "parse" and arithmetic != "float32":
        same = sum(a == b for a, b in zip(results, case.in_float32().parse(sentences))) / count
        report.figure(f"{work}: trees as in float32", f"{same:.1%}", "99%", same >= 0.99)
    if arithmetic == "bf16" and name not in ("bert", "paper"):
        rate, best = sum(flops) / ours, best_matrix_rate(workloads.device, torch.bfloat16)
        rates = [f"{value / 1e12:.0f} TFLOP/s" for value in (rate, best)]
        share = f"{rate / best:.0%}"
        report.figure(work, rates[0], "50%", 2 * rate >= best, "best matrix rate", rates[1], share)
