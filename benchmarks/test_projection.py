"""Tree projections through Python and the drop-in, beside per-span passes and batched spans."""

import functools

import pytest
import torch

import treeproj_fast as tp
from benchmarks import baselines
from benchmarks.report import DOCS, Row, seconds
from benchmarks.workloads import generated
from treeproj_fast import kernels
from treeproj_fast.kernels import matmul

TITLES = {
    "bert": "BERT-base, threshold 6, WSJ",
    "paper": "Paper's 6-layer encoder, threshold 3, COGS",
    "gpt2": "GPT-2, threshold 6, WSJ",
    "modernbert": "ModernBERT-base (general route), threshold 11, WSJ",
}
BASELINES = {
    "per-span": (baselines.per_span, baselines.per_span_rows),
    "batched": (baselines.batched, baselines.batched_rows),
}
# How many sentences each baseline is timed on, on a CPU.
SAMPLES = {
    "bert": {"per-span": 3, "batched": 8},
    "paper": {"per-span": 40, "batched": 300},
    "gpt2": {"per-span": 2},
    "modernbert": {"per-span": 2},
}


class Subject:
    """A model and its baselines, whose time is proportional to their rows and is scaled by them."""

    def __init__(self, workloads, name):
        self.name, self.workloads = name, workloads
        self.projector = workloads.projector(name)
        self.sentences = workloads.cogs if name == "paper" else workloads.news
        self.projector.charts(generated([64 if name != "paper" else 24]), self.projector.depth - 1)
        self._per_row = {}

    def baseline_seconds(self, peer, sentences):
        run, rows = BASELINES[peer]
        if peer not in self._per_row:
            count = SAMPLES[self.name][peer] * self.workloads.size(1, 16)
            pool = sorted(self.sentences(8 * count), key=len)
            sample = self.projector.tokenize(pool[len(pool) // count // 2 :: len(pool) // count])
            layers, threshold = baselines.Layers(self.projector.model), self.projector.depth // 2
            shortest = sample[:1]
            expected = run(layers, shortest, threshold)
            torch.testing.assert_close(self.projector.charts(shortest), expected, atol=1e-5, rtol=0)
            self._per_row[peer] = seconds(lambda: run(layers, sample, threshold)) / sum(
                map(rows, sample)
            )
        return self._per_row[peer] * sum(map(rows, self.projector.tokenize(sentences)))


@pytest.fixture(scope="module")
def subject(workloads):
    return functools.lru_cache(maxsize=1)(lambda name: Subject(workloads, name))


@pytest.fixture
def flops(monkeypatch):
    """Counts the multiply-adds of the matrix products and of the fold, twice."""
    counted, product, run = [], matmul.Products.__call__, kernels.run

    def counting_product(self, x, weight, *rest, **options):
        counted.append(2 * len(x) * weight.numel())
        return product(self, x, weight, *rest, **options)

    def counting_run(name, /, **given):
        if name == "fold":
            counted.append(2 * len(given["weights"]) * given["out"].shape[1])
        run(name, **given)

    monkeypatch.setattr(matmul.Products, "__call__", counting_product)
    monkeypatch.setattr(kernels, "run", counting_run)
    return counted


def best_matrix_rate(device):
    """Over both routes, BERT's three shapes of weight and several row counts."""
    products, rates = matmul.Products(device, cache=matmul.WeightCache(1 << 30)), []
    for rows in (1024, 2048, 4096):
        for shape in ((768, 768), (3072, 768), (768, 3072)):
            x, weight = (torch.randn(size, device=device) for size in ((rows, shape[1]), shape))
            out = x.new_empty(rows, len(weight))
            for route, factor in ((torch.mm, weight.t()), (products, weight)):
                best = seconds(functools.partial(route, x, factor, out=out), 5)
                rates.append(2 * rows * weight.numel() / best)
    return max(rates)


@pytest.mark.parametrize(
    ("name", "method", "count", "targets"),
    [
        ("bert", "charts", (12, 256), (12, None)),
        ("bert", "project", (40, 1024), (25, 15)),
        ("bert", "parse", (40, 1024), (35, None)),
        ("bert", "parse in bf16", (40, 1024), (55, None)),
        ("gpt2", "charts", (32, 1024), (60, None)),
        ("modernbert", "charts", (6, 64), (4, None)),
        ("paper", "charts", (500, 5000), (11, 100)),
        ("paper", "project", (500, 5000), (None, 100)),
    ],
)
def test_projector(timed, report, workloads, subject, flops, name, method, count, targets):
    if "bf16" in method and not matmul.bf16_pays(workloads.device):
        pytest.skip("no bf16 units: the same code runs as in float32")
    case = subject(name)
    projector, sentences = case.projector, case.sentences(workloads.size(*count))
    if "bf16" in method:
        projector = tp.Projector(projector.model, projector.tokenizer, precision="bf16")
    flops.clear()
    ours, results = timed(lambda: getattr(projector, method.split()[0])(sentences))
    done = sum(flops)
    work = f"{TITLES[name]}: `{method}`, {len(sentences)} sentences"
    for peer in SAMPLES[name]:
        target = workloads.target(*targets)
        if peer == "batched" and target:
            target = 2
        report.speed(work, ours, peer, case.baseline_seconds(peer, sentences), target)
    if "bf16" in method:
        same = sum(a == b for a, b in zip(results, case.projector.parse(sentences))) / len(results)
        report.figure(f"{work}: trees as in float32", f"{same:.1%}", "99%", same >= 0.99)
    if name == "bert" and "bf16" not in method:
        rows = sum(map(baselines.per_span_rows, projector.tokenize(sentences)))
        weights = sum(p.numel() for p in projector.model.encoder.parameters() if p.dim() == 2)
        theirs = 2 * rows * weights
        amounts = [f"{amount / 1e12:.3g} TFLOP" for amount in (done, theirs)]
        saved = f"{theirs / done:.3g}x"
        report.rows.append(Row(work, amounts[0], "per-span's work", amounts[1], saved, ""))
    if (name, method) == ("bert", "charts"):
        rate, best = done / ours, best_matrix_rate(workloads.device)
        rates = [f"{value / 1e9:.0f} GFLOP/s" for value in (rate, best)]
        share = f"{rate / best:.0%}"
        report.figure(
            work, rates[0], "85%", rate >= 0.85 * best, "best matrix rate", rates[1], share
        )


@pytest.mark.parametrize("ret_dict", [True, False])
def test_drop_in(timed, report, workloads, subject, ret_dict):
    case = subject("paper")
    projection = tp.TreeProjection(case.projector.model, case.projector.tokenizer)
    sentences = case.sentences(100)
    ours, _ = timed(lambda: [projection(" ".join(words), 3, ret_dict) for words in sentences])
    work = f"{TITLES['paper']}: drop-in, 100 calls, `ret_dict={ret_dict}`"
    report.speed(work, ours, "per-span", case.baseline_seconds("per-span", sentences))


def test_two_threads(timed, report, workloads, subject):
    threads = torch.get_num_threads()
    if threads < 2 or workloads.device.type != "cpu":
        pytest.skip("needs two CPU threads")
    case = subject("paper")
    work = functools.partial(case.projector.charts, case.sentences(200))
    try:
        torch.set_num_threads(1)
        one = seconds(work, 2)
        torch.set_num_threads(2)
        two, _ = timed(work, rounds=2)
    finally:
        torch.set_num_threads(threads)
    report.speed(f"{TITLES['paper']}: `charts` on two threads", two, "one thread", one, 1.8)


def test_time_against_length(benchmark, report, workloads):
    if not report.write_docs:
        pytest.skip("only draws the plot in the docs")
    from matplotlib.figure import Figure

    projector = workloads.paper_projector(depth=2)
    layers, lengths = baselines.Layers(projector.model), [5, 10, 20, 40, 80, 200]
    methods = {name: getattr(projector, name) for name in ("charts", "project", "parse")}
    for name, (run, _) in BASELINES.items():
        methods[name] = lambda batch, run=run: run(layers, batch, 1)

    def measure():
        projector.parse(generated([5] * 9 + [60]))
        times = {name: {} for name in methods}
        for n in lengths:
            batch = projector.tokenize(generated([n] * max(6000 // n**2, 1), seed=n))
            for name, method in methods.items():
                if n <= {"per-span": 40, "batched": 80}.get(name, n):
                    times[name][n] = seconds(functools.partial(method, batch)) / len(batch)
        return times

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="words", ylabel="seconds a sentence")
    for name, times in benchmark.pedantic(measure).items():
        style = "--" if name in BASELINES else "-"
        axes.loglog(list(times), list(times.values()), style, marker=".", label=name)
    axes.set_xticks(lengths, lengths)
    axes.legend(frameon=False)
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / "time_by_length.png", dpi=110)
