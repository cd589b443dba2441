"""A training step on ``Projector.loss``, beside per-span passes under autograd."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks import baselines
from benchmarks.report import peak_memory, seconds
from treeproj_fast.projection.budget import CPU_BYTES
from treeproj_fast.projection.loss import loss_terms

WORK = {
    "bert": ("BERT-base, threshold 6, WSJ", 8),
    "gpt2": ("GPT-2, threshold 6, WSJ", 16),
    "paper": ("Paper's 6-layer encoder, threshold 3, COGS", 128),
}
# Per-span passes keep every span's activations, so they are timed on short sentences and scaled by
# their rows. They are given the tree.
_SAMPLE_ROWS = 1500


def per_span_step(projector, sentence, tree):
    (spans,), weights = loss_terms([sentence], [tree])
    layers, threshold = baselines.Layers(projector.model), projector.depth // 2
    (chart,) = baselines.per_span.__wrapped__(layers, [sentence], threshold)  # with gradients
    (chart[tuple(zip(*spans))] @ torch.from_numpy(weights).to(chart)).backward()


def gradient(projector, step):
    projector.model.zero_grad()
    step()
    return torch.cat([p.grad.flatten() for p in projector.model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", WORK)
def test_a_step(timed, report, workloads, name):
    (title, count), projector = WORK[name], workloads.projector(name)
    corpus = workloads.cogs if name == "paper" else workloads.news
    batch = projector.tokenize(corpus(count * workloads.size(1, 8)))
    pool = projector.tokenize(corpus(200))
    sample = min(pool, key=lambda sentence: abs(baselines.per_span_rows(sentence) - _SAMPLE_ROWS))
    (tree,) = projector.parse([sample])

    expected = gradient(projector, lambda: per_span_step(projector, sample, tree))
    found = gradient(projector, lambda: projector.loss([sample], [tree]).backward())
    assert (found - expected).norm() < 1e-3 * expected.norm()

    per_row = seconds(lambda: per_span_step(projector, sample, tree))
    per_row /= baselines.per_span_rows(sample)
    ours, _ = timed(lambda: projector.loss(batch).backward())
    report.speed(
        f"{title}: `loss` and its backward pass, {len(batch)} sentences",
        ours,
        "per-span, under autograd",
        per_row * sum(map(baselines.per_span_rows, batch)),
        workloads.target(10, 10),
    )


def growth_in_a_step(workloads, count):
    projector, batch = workloads.projector("bert"), workloads.news(count)
    projector.loss(["a short first step"]).backward()  # loads the weights and makes their gradients
    projector.model.zero_grad()
    before = peak_memory()
    projector.loss(batch).backward()
    return peak_memory() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory(timed, report, workloads):
    if workloads.device.type != "cpu":
        pytest.skip("measures host memory")
    title, count = WORK["bert"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        _, peak = timed(lambda: pool.submit(growth_in_a_step, workloads, count).result())
    report.figure(
        f"Peak memory beyond weights and gradients; {title}: `loss`, {count} sentences",
        f"{peak / 1e6:.0f} MB",
        f"{1.2 * CPU_BYTES / 1e6:.0f} MB",
        peak < 1.2 * CPU_BYTES,
    )
