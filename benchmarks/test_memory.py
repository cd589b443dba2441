"""Peak resident memory of a whole process, less the model's weights."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import treeproj_fast as tp
from benchmarks.report import peak_memory
from benchmarks.workloads import generated, word_tokenizer
from treeproj_fast.kernels.matmul import bf16_pays
from treeproj_fast.projection.budget import CPU_BYTES


def peak_beyond_the_model(workloads, name, method, threshold, sentences):
    projector = workloads.projector(name)
    getattr(projector, method)(sentences, threshold)
    return peak_memory() - sum(p.nbytes for p in projector.model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "method", "threshold", "lengths", "title"),
    [
        ("minilm", "project", 5, [3, 5, 7, 9] * 1250, "MiniLM, threshold 5: 5,000 short sentences"),
        ("minilm", "project", 5, [250], "MiniLM, threshold 5: one sentence of 250 words"),
    ],
)
def test_peak_memory(timed, report, workloads, name, method, threshold, lengths, title):
    if workloads.device.type != "cpu":
        pytest.skip("measures host memory")
    common = ["the", "old", "man", "saw", "a", "boat", "on", "river", "and", "she", "said", "that"]
    sentences = [[common[sum(map(ord, w)) % 12] for w in words] for words in generated(lengths)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        arguments = workloads, name, method, threshold, sentences
        _, peak = timed(lambda: pool.submit(peak_beyond_the_model, *arguments).result())
    report.figure(
        f"Peak memory beyond the model; {title}", f"{peak / 1e6:.0f} MB", "1 GB", peak < 1e9
    )


def growth_over_stored_weights(folder, precision, route):
    import transformers.models.llama.modeling_llama

    before = peak_memory()
    model = transformers.AutoModel.from_pretrained(folder)
    model.embed_tokens.weight.max()  # the file is mapped, and only what is read counts
    if route != "native":  # a hook in a block, or one around them all
        hooked = model.layers[0].mlp if route == "masked" else model
        hooked.register_forward_hook(lambda *_: None)
    projector = tp.Projector(model, word_tokenizer([3], []), precision=precision)
    projector.charts(generated({"native": [24] * 6, "masked": [16]}.get(route, [10])))
    assert projector.route.name == route
    return peak_memory() - before


@pytest.fixture(scope="module")
def large_model(workloads, tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("1b"),
        workloads.projector("llama-1b", torch.bfloat16).model,
    )
    model.save_pretrained(folder)
    return folder, sum(p.nbytes for p in model.parameters())


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads /proc")
@pytest.mark.parametrize(
    ("route", "precision"),
    [("native", "fp32"), ("native", "bf16"), ("masked", "fp32"), ("whole", "fp32")],
)
def test_a_large_model(timed, report, workloads, large_model, route, precision):
    if precision == "bf16" and not bf16_pays(workloads.device):
        pytest.skip("no bf16 units: the same code runs as in float32")
    folder, stored = large_model
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        arguments = folder, precision, route
        _, peak = timed(lambda: pool.submit(growth_over_stored_weights, *arguments).result())
    limit = 1.2 * (stored + CPU_BYTES)
    work = (
        f"Peak memory; Llama 3.2 1B in bf16 ({stored / 1e9:.2f} GB), `{route}` route, {precision}"
    )
    report.figure(work, f"{peak / 1e9:.2f} GB", f"{limit / 1e9:.2f} GB", peak < limit)
