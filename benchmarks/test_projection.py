"""Tree projections on a CPU, through Python and the drop-in, beside the peers."""

import functools

import pytest
import torch

import treeproj_fast as tp
from benchmarks import baselines
from benchmarks.report import DOCS, Row, seconds
from benchmarks.subjects import PEERS, TITLES, Subject, best_matrix_rate, counted_flops
from benchmarks.workloads import generated
from treeproj_fast.kernels import matmul

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="see test_gpu_projection.py")

# How many sentences each peer is timed on.
SAMPLES = {
    "bert": {"per-span": 3, "batched": 8},
    "paper": {"per-span": 40, "batched": 300},
    "gpt2": {"per-span": 2, "batched": 4},
    "modernbert": {"per-span": 2, "batched": 4},
    "smollm2": {"per-span": 2, "batched": 4},
    "gemma3": {"per-span": 2, "batched": 4},
    "qwen3": {"per-span": 1, "batched": 2},
    "qwen3.5": {"per-span": 1},
}


@pytest.fixture(scope="module")
def subject(workloads):
    return functools.lru_cache(maxsize=1)(lambda name: Subject(workloads, name))


@pytest.mark.parametrize(
    ("name", "method", "count", "target"),
    [
        ("bert", "charts", 12, 12),
        ("bert", "project", 40, 40),
        ("bert", "project in bf16", 40, 70),
        ("bert", "parse", 40, 35),
        ("bert", "parse in bf16", 40, 110),
        ("gpt2", "charts", 32, 60),
        ("modernbert", "charts", 6, 13),
        ("modernbert", "parse", 24, 60),
        ("smollm2", "charts", 32, 100),
        ("gemma3", "charts", 32, 100),
        ("qwen3", "charts", 12, 100),
        ("qwen3.5", "charts", 12, 30),
        ("paper", "charts", 500, 11),
        ("paper", "project", 500, None),
    ],
)
def test_projector(timed, report, workloads, subject, name, method, count, target):
    if "bf16" in method and not matmul.bf16_pays(workloads.device):
        pytest.skip("no bf16 units: the same code runs as in float32")
    case = subject(name)
    projector, sentences = case.projector, case.sentences(count)
    if "bf16" in method:
        projector = tp.Projector(projector.model, projector.tokenizer, precision="bf16")
    with counted_flops() as flops:
        ours, results = timed(lambda: getattr(projector, method.split()[0])(sentences))
    assert projector.route.name == "native"
    work, done = f"{case.title}: `{method}`, {count} sentences", sum(flops)
    for peer, timed_on in SAMPLES[name].items():
        least = target and (2 if peer == "batched" else workloads.target(target))
        # The batched peer's user could round too. The authors' method is in float32.
        rival = Subject(workloads, name, "bf16") if "bf16" in method and peer == "batched" else case
        report.speed(work, ours, peer, rival.peer_seconds(peer, sentences, timed_on), least)
    if "bf16" in method:
        trees = [getattr(result, "tree", result) for result in results]
        same = sum(a == b for a, b in zip(trees, case.projector.parse(sentences))) / len(results)
        assert same >= 0.95
        report.figure(f"{work}: trees as in float32", f"{same:.1%}", "99%", same >= 0.99)
    elif name != "paper":
        rows = sum(map(baselines.per_span_rows, projector.tokenize(sentences)))
        weights = sum(p.numel() for p in case.layers.blocks.parameters() if p.dim() == 2)
        theirs = 2 * rows * weights
        amounts = [f"{amount / 1e12:.3g} TFLOP" for amount in (done, theirs)]
        saved = f"{theirs / done:.3g}x"
        report.rows.append(Row(work, amounts[0], "per-span's work", amounts[1], saved))
    if (name, method) == ("bert", "charts"):
        rate, best = done / ours, best_matrix_rate(workloads.device)
        rates = [f"{value / 1e9:.0f} GFLOP/s" for value in (rate, best)]
        share = f"{rate / best:.0%}"
        report.figure(
            work, rates[0], "85%", rate >= 0.85 * best, "best matrix rate", rates[1], share
        )


def best_of_turns(benchmark, *works):
    """Each one's best time of two, taken in turn so that the machine's drift hits them alike."""
    times = benchmark.pedantic(lambda: [[seconds(work) for work in works] for _ in range(2)])
    return map(min, *times)


@pytest.mark.parametrize(("name", "count"), [("bert", 1), ("bert", 5), ("minilm", 1000)])
def test_bf16_is_never_slower(benchmark, report, workloads, name, count):
    if not matmul.bf16_pays(workloads.device):
        pytest.skip("no bf16 units: the same code runs as in float32")
    projectors = (workloads.projector(name, precision=own) for own in ("bf16", "fp32"))
    works = (functools.partial(each.parse, workloads.news(count)) for each in projectors)
    ours, theirs = best_of_turns(benchmark, *works)
    report.speed(f"{TITLES[name]}: `parse` in bf16, {count} sentences", ours, "float32", theirs, 1)


def test_a_bf16_checkpoint(benchmark, report, workloads):
    stored, widened = (workloads.projector("smollm2", d) for d in (torch.bfloat16, torch.float32))
    sentences = workloads.news(100)
    works = (functools.partial(each.charts, sentences) for each in (stored, widened))
    ours, theirs = best_of_turns(benchmark, *works)
    work = "SmolLM2-135M held in bf16: `charts`, 100 sentences"
    report.speed(work, ours, "held in float32", theirs, 1 / 1.05)


def test_a_shared_context(benchmark, report, workloads):
    projector, sentences = workloads.projector("smollm2"), workloads.news(64)
    words = [word for sentence in workloads.news(120)[-40:] for word in sentence]
    contexts = (" ".join(words[:count]) for count in range(300, len(words)))
    context = next(c for c in contexts if projector.tokenize(["a"], context=c)[0].bounds[0] >= 500)
    works = (functools.partial(projector.charts, sentences, context=c) for c in (context, None))
    ours, theirs = best_of_turns(benchmark, *works)
    work = "SmolLM2-135M after 500 tokens of context: `charts`, 64 sentences"
    report.speed(work, ours, "no context", theirs, 1 / 1.3)


@pytest.mark.parametrize("ret_dict", [True, False])
def test_drop_in(timed, report, workloads, subject, ret_dict):
    case = subject("paper")
    projection = tp.TreeProjection(case.projector.model, case.projector.tokenizer)
    sentences = case.sentences(100)
    ours, _ = timed(lambda: [projection(" ".join(words), 3, ret_dict) for words in sentences])
    work = f"{case.title}: drop-in, 100 calls, `ret_dict={ret_dict}`"
    theirs = case.peer_seconds("per-span", sentences, 40)
    report.speed(work, ours, "per-span", theirs, workloads.target(12))
    alone = functools.partial(baselines.batched, case.layers, threshold=3)
    with case.on_our_route("batched"):
        tokens = case.projector.tokenize(sentences)
        report.speed(work, ours, "batched", seconds(lambda: [alone([each]) for each in tokens]), 2)


def test_two_threads(timed, report, workloads, subject):
    threads = torch.get_num_threads()
    if threads < 2:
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
    report.speed(f"{case.title}: `charts` on two threads", two, "one thread", one, 1.8)


def test_time_against_length(benchmark, report, workloads):
    if not report.write_docs:
        pytest.skip("only draws the plot in the docs")
    from matplotlib.figure import Figure

    projector = workloads.paper_projector(depth=2)
    layers, lengths = baselines.Layers(projector.model), [5, 10, 20, 40, 80, 200]
    methods = {name: getattr(projector, name) for name in ("charts", "project", "parse")}
    for name in ("per-span", "batched"):
        methods[name] = functools.partial(PEERS[name][0], layers, threshold=1)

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
        style = "--" if name in PEERS else "-"
        axes.loglog(list(times), list(times.values()), style, marker=".", label=name)
    axes.set_xticks(lengths, lengths)
    axes.legend(frameon=False)
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / "time_by_length.png", dpi=110)
