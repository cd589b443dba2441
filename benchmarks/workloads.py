"""Models and sentences for the benchmarks: real ones, or generated when there is no data folder."""

import os
import random
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import treeproj_fast as tp
from treeproj_fast.kernels import matmul
from treeproj_fast.trees import Tree, plain_words, read_trees

PRETRAINED = {
    "bert": "google-bert/bert-base-cased",
    "gpt2": "openai-community/gpt2",
    "modernbert": "answerdotai/ModernBERT-base",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SIZES += "num_key_value_heads", "head_dim"
# With random weights: a model type, the sizes above, and any other settings.
_SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "minilm": ("bert", (384, 1536, 6), {}),
    "smollm2": ("llama", (576, 1536, 30, 9, 3, 64), {}),
    "qwen3": ("qwen3", (1024, 3072, 28, 16, 8, 128), {}),
    "gemma3": ("gemma3_text", (640, 2048, 18, 4, 1, 256), {"vocab_size": 262144}),
    "qwen3.5": ("qwen3_5_text", (1024, 3584, 24, 8, 2, 256), {"linear_num_value_heads": 16}),
    "llama-1b": ("llama", (2048, 8192, 16, 32, 8, 64), {"vocab_size": 128256}),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8, 128), {}),
}
_WORDS = 1000


def word_tokenizer(prefix: list[int], suffix: list[int], split_over: int = 99) -> Callable:
    """A token a word, and two for a word of more than ``split_over`` letters."""

    def tokenizer(text: str, add_special_tokens: bool = True) -> list[int]:
        pieces = [p for word in text.split() for p in (word[:split_over], word[split_over:]) if p]
        ids = [5 + zlib.crc32(piece.encode()) % (_WORDS - 5) for piece in pieces]
        return prefix + ids + suffix if add_special_tokens else ids

    return tokenizer


def generated(lengths: list[int], seed: int = 0) -> list[list[str]]:
    rng = random.Random(seed)
    return [
        ["".join(rng.choices("abcdefgh", k=rng.randint(2, 9))) for _ in range(n)] for n in lengths
    ]


class Workloads:
    def __init__(self, data: Path | None, device: torch.device, seed: int) -> None:
        self.data, self.device, self.seed = data, device, seed
        self.pretrained = bool(data) and not os.environ.get("HF_HUB_OFFLINE")

    @staticmethod
    def target_scale() -> float:
        """The targets assume a CPU whose fastest matrix route is 2.3 times ``F.linear``."""
        rates = matmul.rates()
        return rates[matmul.route(torch.device("cpu"))] / rates["blas"] / 2.3

    def target(self, cpu: float | None, gpu: float | None = None) -> float | None:
        """A target against per-span passes, for this machine."""
        if self.device.type == "cuda":
            return gpu
        return cpu and cpu * self.target_scale()

    def size(self, cpu: int, gpu: int) -> int:
        return gpu if self.device.type == "cuda" else cpu

    def projector(self, name: str, dtype: Any = torch.float32, **options: Any) -> tp.Projector:
        if name == "paper":
            return self.paper_projector(depth=6, **options)
        import transformers

        if name in PRETRAINED and self.pretrained:
            place = {"device": self.device, "dtype": dtype}
            return tp.Projector.from_pretrained(PRETRAINED[name], **place, **options)
        kind, sizes, others = _SHAPES.get(name, (name, (), {}))
        config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes)), **others)
        torch.manual_seed(0)
        with self.device:
            model = transformers.AutoModel.from_config(config, dtype=dtype)
        tokenizer = word_tokenizer([3], [4] if "bert" in kind else [], split_over=7)
        return tp.Projector(model.eval(), tokenizer, **options)

    def paper_projector(self, depth: int, **options: Any) -> tp.Projector:
        torch.manual_seed(0)
        model = tp.PaperEncoder(_WORDS, depth).eval().to(self.device)
        return tp.Projector(model, word_tokenizer([_WORDS + 1], [_WORDS]), **options)

    def news_trees(self, count: int) -> list[Tree]:
        """Of up to 40 words, from the Penn sample: its dev and test sets, if they have enough."""
        assert self.data
        parts = ["dev", "test", *["train"] * (count > 400)]
        files = (next((self.data / "ptb-sample").glob(f"{part}.mrg*")) for part in parts)
        trees = [tree for file in files for tree in read_trees(file) if 3 <= len(tree) <= 40]
        return random.Random(self.seed).sample(trees, count)

    def news(self, count: int) -> list[list[str]]:
        if not self.data:
            return self._generated(count, 4, 40, 22)
        return [list(plain_words(tree.words)) for tree in self.news_trees(count)]

    def cogs(self, count: int) -> list[list[str]]:
        if not self.data or count > 3000:  # the size of its dev set
            return self._generated(count, 3, 15, 4)
        trees = read_trees(self.data / "cogs" / "dev.trees")
        return [list(tree.words) for tree in random.Random(self.seed).sample(trees, count)]

    def _generated(self, count: int, *triangle: int) -> list[list[str]]:
        rng = random.Random(self.seed)
        return generated([round(rng.triangular(*triangle)) for _ in range(count)], self.seed)
