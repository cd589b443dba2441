"""The chart decoders beside torch-struct and supar (``pip install --no-deps`` both)."""

import importlib.util
import runpy
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

import treeproj_fast as tp
from benchmarks.baselines import chart_by_autograd
from benchmarks.report import seconds

BATCH = 32


def supar_class(monkeypatch):
    """supar's package imports its parsers and their dependencies; only ``structs`` is needed."""
    folder = Path(importlib.util.find_spec("supar").origin).parent
    for name, path in (("supar", folder), ("supar.utils", folder / "utils")):
        package = types.ModuleType(name)
        package.__path__ = [str(path)]
        monkeypatch.setitem(sys.modules, name, package)
    return runpy.run_module("supar.structs.tree")["ConstituencyCRF"]


def peers(job, scores, monkeypatch):
    n = scores.shape[1]
    lengths = torch.full((BATCH,), n, device=scores.device)
    reduce = torch.amax if job == "cky" else torch.logsumexp
    found = {}
    if importlib.util.find_spec("torch_struct"):
        from torch_struct import TreeCRF

        attribute = "argmax" if job == "cky" else "marginals"
        found["torch-struct"] = lambda: getattr(TreeCRF(scores[..., None], lengths), attribute)
    if importlib.util.find_spec("supar"):
        crf = supar_class(monkeypatch)
        fenced = torch.nn.functional.pad(scores, (1, 0, 0, 1))

        def supar():
            distribution = crf(fenced.clone().requires_grad_(), lengths)
            return distribution.argmax if job == "cky" else distribution.marginals

        found["supar"] = supar
    return found or {"torch-struct's method": lambda: chart_by_autograd(scores, reduce)}


@pytest.mark.parametrize("words", [40, 100])
@pytest.mark.parametrize("job", ["cky", "marginals"])
def test_decoders(timed, report, workloads, monkeypatch, job, words):
    costs = torch.rand(BATCH, words, words, generator=torch.Generator().manual_seed(0))
    costs, lengths = costs.to(workloads.device), torch.full((BATCH,), words)
    ours, result = timed(lambda: getattr(tp.chart, job)(costs, lengths), rounds=200)
    with warnings.catch_warnings(action="ignore"):
        times = {name: seconds(peer, 8) for name, peer in peers(job, -costs, monkeypatch).items()}
    if job == "cky":
        best = (chart_by_autograd(-costs, torch.amax) * costs).sum((1, 2))
        torch.testing.assert_close(result.cost, best, atol=1e-3, rtol=0)
    else:
        torch.testing.assert_close(
            result, chart_by_autograd(-costs, torch.logsumexp), atol=1e-3, rtol=0
        )
    targets = {"cky": 20, "marginals": 20} if costs.is_cuda else {"cky": 30, "marginals": 10}
    fastest = min(times, key=times.get)
    work = f"`chart.{job}`, batch {BATCH}, {words} words"
    report.speed(work, ours, f"the faster peer, {fastest}", times[fastest], targets.get(job))
