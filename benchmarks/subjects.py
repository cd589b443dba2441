"""A model beside its baselines at one arithmetic, and counts of the work that we do."""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

import treeproj_fast as tp
from benchmarks import baselines
from benchmarks.report import seconds
from benchmarks.workloads import Workloads, generated
from treeproj_fast import kernels
from treeproj_fast.kernels import matmul
from treeproj_fast.models.float32 import Float32Mode

TITLES = {
    "bert": "BERT-base",
    "paper": "The paper's 6-layer encoder",
    "minilm": "MiniLM",
    "gpt2": "GPT-2",
    "modernbert": "ModernBERT-base",
    "smollm2": "SmolLM2-135M",
    "qwen3": "Qwen3-0.6B",
    "gemma3": "Gemma 3 270M",
    "qwen3.5": "Qwen3.5-0.8B, a hybrid",
    "llama-1b": "Llama 3.2 1B",
    "qwen3-8b": "Qwen3-8B",
}
PEERS = {
    "per-span": (baselines.per_span, baselines.per_span_rows),
    "the authors' loop": (
        functools.partial(baselines.per_span, batch=baselines.AUTHORS_BATCH),
        baselines.per_span_rows,
    ),
    "batched": (baselines.batched, baselines.batched_rows),
}
_STORED_IN_BF16 = ("llama-1b", "qwen3-8b")


class Subject:
    """``arithmetic`` is "float32", "TF32" or "bf16", for us and for the peers alike."""

    def __init__(self, workloads: Workloads, name: str, arithmetic: str = "float32") -> None:
        self.title, self.arithmetic = TITLES[name], arithmetic
        rough = arithmetic == "bf16"
        dtype = torch.bfloat16 if name in _STORED_IN_BF16 else torch.float32
        self.projector = workloads.projector(name, dtype, precision="bf16" if rough else "fp32")
        model = self.projector.model
        if rough and dtype != torch.bfloat16:
            model = copy.deepcopy(model).bfloat16()
        self.layers = baselines.Layers(model)
        self.sentences = workloads.cogs if name == "paper" else workloads.news
        self._per_row: dict[str, float] = {}
        with self.computing():
            self.projector.charts(generated([24]), self.projector.depth - 1)

    @contextmanager
    def computing(self) -> Iterator[None]:
        products, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
        products.fp32_precision = "tf32" if self.arithmetic == "TF32" else before
        try:
            yield
        finally:
            products.fp32_precision = before

    def in_float32(self) -> tp.Projector:
        return tp.Projector(self.projector.model, self.projector.tokenizer)

    def peer_seconds(self, peer: str, sentences: Sequence[Any], timed_on: int) -> float:
        """A peer's time is proportional to its rows, so it is measured on ``timed_on`` sentences
        that are spread evenly over the lengths."""
        run, rows = PEERS[peer]
        tokens = self.projector.tokenize(sentences)
        if peer not in self._per_row:
            pool = sorted(self.projector.tokenize(self.sentences(max(timed_on, 40))), key=rows)
            sample = [pool[(2 * at + 1) * len(pool) // (2 * timed_on)] for at in range(timed_on)]
            work = functools.partial(run, self.layers, threshold=self.projector.depth // 2)
            ours = self.in_float32().charts(pool[:2])
            with self.computing(), self.on_our_route(peer):
                slack = {"float32": 1e-5, "TF32": 5e-3, "bf16": 5e-2}[self.arithmetic]
                torch.testing.assert_close(work(pool[:2]), ours, atol=slack, rtol=0)
                spent = seconds(lambda: work(sample), 1 if self.layers.device.type == "cpu" else 2)
            self._per_row[peer] = spent / sum(map(rows, sample))
        return self._per_row[peer] * sum(map(rows, tokens))

    def on_our_route(self, peer: str) -> Any:
        """The batched peer's user could call oneDNN too. In bf16 torch does so by itself."""
        device = self.layers.device
        if peer != "batched" or self.arithmetic == "bf16" or matmul.route(device) != "onednn":
            return ExitStack()
        return Float32Mode(False, matmul.Products(device, cache=matmul.WeightCache(1 << 32)))


@contextmanager
def counted_flops() -> Iterator[list[int]]:
    """Twice the multiply-adds of the matrix products and of the fold."""
    counted: list[int] = []
    product, rounded, run = matmul.Products.__call__, matmul.Products.in_bf16, kernels.run
    depth = 0

    def counting(method: Any) -> Any:
        def call(self: Any, x: Any, weight: torch.Tensor, *rest: Any, **options: Any) -> Any:
            nonlocal depth
            counted.append(0 if depth else 2 * len(x) * weight.numel())
            depth += 1  # a large weight is multiplied in parts
            try:
                return method(self, x, weight, *rest, **options)
            finally:
                depth -= 1

        return call

    def counting_run(name: str, /, **given: Any) -> None:
        if name == "fold":
            counted.append(2 * len(given["weights"]) * given["out"].shape[1])
        run(name, **given)

    methods = {"__call__": counting(product), "in_bf16": counting(rounded)}
    with (
        mock.patch.multiple(matmul.Products, **methods),
        mock.patch.object(kernels, "run", counting_run),
    ):
        yield counted


def best_matrix_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of the best single product: over BERT's shapes on a CPU, and a large one on a GPU."""
    if device.type == "cuda":
        x = torch.randn(8192, 8192, device=device, dtype=dtype)
        return 20 * 8192**3 / seconds(lambda: [x @ x.t() for _ in range(10)], 3)
    products, rates = matmul.Products(device, cache=matmul.WeightCache(1 << 30)), []
    for rows in (1024, 2048, 4096):
        for shape in ((768, 768), (3072, 768), (768, 3072)):
            x, weight = (torch.randn(size, device=device) for size in ((rows, shape[1]), shape))
            out = x.new_empty(rows, len(weight))
            for route, factor in ((torch.mm, weight.t()), (products, weight)):
                best = seconds(functools.partial(route, x, factor, out=out), 5)
                rates.append(2 * rows * weight.numel() / best)
    return max(rates)
