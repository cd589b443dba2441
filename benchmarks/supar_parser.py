"""SuPar's CRF constituency parser, fine-tuned as its own recipe for a transformer has it.

Needs ``pip install --no-deps supar dill``. SuPar's ``train`` imports an optimiser that
transformers no longer has, so the loop over epochs is here. Each epoch is SuPar's own.
"""

import copy
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from treeproj_fast.kernels.matmul import Products, WeightCache, bf16_pays
from treeproj_fast.models.float32 import Float32Mode
from treeproj_fast.trees import Tree, evalb
from treeproj_fast.trees.words import escape

EPOCHS, BATCH_TOKENS, RATE, HEAD_RATE, WARM_UP = 5, 500, 5e-5, 1e-3, 0.1
_RECIPE = {"encoder": "bert", "feat": [], "build": True, "mbr": True, "update_steps": 1, "clip": 5}
_RECIPE |= {"n_bert_layers": 4, "encoder_dropout": 0.1, "verbose": False}


class Supar:
    """Trained in ``folder`` unless it has been, with its encoder in bf16 where ours is."""

    def __init__(
        self, encoder: str, train: Sequence[Tree], dev: Sequence[Tree], folder: Path
    ) -> None:
        from supar import CRFConstituencyParser

        folder.mkdir(parents=True, exist_ok=True)
        file, weights = folder / "train.mrg", folder / "weights.safetensors"
        file.write_text("".join(f"(TOP {tree})\n" for tree in train), "utf-8")
        torch.manual_seed(0)
        self.parser = CRFConstituencyParser.build(
            str(folder / "model"), train=str(file), bert=encoder, **_RECIPE
        )
        self.device = next(self.parser.model.parameters()).device
        if not weights.exists():
            (folder / "history.json").write_text(json.dumps(self._train(file, dev)))
            safetensors.torch.save_file(self.parser.model.state_dict(), weights)
        self.parser.model.load_state_dict(safetensors.torch.load_file(weights))
        self.history = json.loads((folder / "history.json").read_text())

    def parse(self, gold: Sequence[Tree], arithmetic: str = "bf16") -> list[Tree]:
        """In "bf16", in "fp32" on our matrix route, or "as it comes". It is given the gold tags,
        since it predicts none."""
        products = Products(self.device, cache=WeightCache(1 << 30))
        ways = {"bf16": self._in_bf16(), "fp32": Float32Mode(False, products)}
        tagged = [list(zip(map(escape, tree.words), tree.tags)) for tree in gold]
        with ways.get(arithmetic, nullcontext()):
            found = self.parser.predict(tagged, buckets=16, batch_size=1000, verbose=False)
        return list(map(Tree.from_nltk, found.trees))

    @contextmanager
    def _in_bf16(self) -> Iterator[None]:
        bert = self.parser.model.encoder.bert
        rounded = torch.autocast(self.device.type, torch.bfloat16, enabled=bf16_pays(self.device))
        with mock.patch.object(bert, "forward", rounded(bert.forward)):
            yield

    def _train(self, file: Path, dev: Sequence[Tree]) -> list[dict[str, Any]]:
        import transformers
        from supar.utils import Dataset

        parser, model, history = self.parser, self.parser.model, list[dict[str, Any]]()
        evalb(dev[:60], self.parse(dev[:60]))  # so that a fault shows before an epoch is spent
        parser.transform.train()
        batches = Dataset(parser.transform, str(file)).build(BATCH_TOKENS, 32, True).loader
        groups = [
            {"params": weight, "lr": RATE if name.startswith("encoder") else HEAD_RATE}
            for name, weight in model.named_parameters()
        ]
        parser.optimizer = torch.optim.AdamW(groups, eps=1e-6, weight_decay=0, fused=True)
        steps = len(batches) * EPOCHS
        parser.scheduler = transformers.get_linear_schedule_with_warmup(
            parser.optimizer, int(WARM_UP * steps), steps
        )
        for _ in range(EPOCHS):
            started = time.process_time()
            parser.transform.train()
            with self._in_bf16():
                parser._train(batches)
            spent, f1 = time.process_time() - started, evalb(dev, self.parse(dev)).all.f1
            if all(f1 >= epoch["dev_score"] for epoch in history):
                best = copy.deepcopy(model.state_dict())
            history.append({"seconds": spent, "dev_score": f1})
            print(f"SuPar, epoch {len(history)}: dev F1 {f1:.2f}, {spent:.0f} CPU-seconds")
        model.load_state_dict(best)
        return history
