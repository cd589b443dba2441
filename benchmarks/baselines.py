"""SCI charts in plain torch, by the model's own layers.

``per_span`` is the authors' method. ``batched`` is what a careful user would write instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treeproj_fast.models.tokens import Tokenized

AUTHORS_BATCH = 32
_ENCODERS = ("paper", "bert", "modernbert")


class Layers:
    """A model of ``benchmarks.workloads`` as an embedding, blocks and a final norm."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.kind = model.config.model_type if hasattr(model, "config") else "paper"
        self.blocks = (
            model.encoder.layer
            if self.kind == "bert"
            else getattr(model, "h", None) or model.layers
        )
        self.causal = self.kind not in _ENCODERS
        self.recurrent = any(hasattr(block, "linear_attn") for block in self.blocks)
        self.device = next(model.parameters()).device

    def embed(self, ids: Tensor) -> Tensor:
        model, tokens = self.model, ids.shape[1]
        if self.kind == "paper":
            return (
                model.input_embedding(ids) * model.pos.pe.shape[2] ** 0.5 + model.pos.pe[:, :tokens]
            )
        if self.kind == "gpt2":
            return model.wte(ids) + model.wpe.weight[:tokens]
        return model.embed_tokens(ids) if self.causal else model.embeddings(ids)

    def run(
        self,
        states: Tensor,
        first: int,
        last: int | None,
        visible: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Blocks from ``first`` to before ``last``; to the model's output if that is None."""
        if positions is None:
            positions = torch.arange(states.shape[1], device=self.device)[None]
        if self.recurrent and visible is not None:  # no mask: the visible tokens go to the front
            order = (~visible).argsort(dim=1, stable=True)
            rows = torch.arange(len(order), device=self.device)[:, None]
            moved = self.run(states[rows, order], first, last, None, order)
            return moved[rows, order.argsort(1)]
        mask = None
        if visible is not None and self.kind != "paper":
            seen = visible[:, None, None, :].expand(-1, 1, states.shape[1], -1)
            mask = torch.where(seen.tril() if self.causal else seen, 0.0, -1e30).to(states.dtype)
        rotary: dict[Any, dict[str, Any]] = {}
        for index in range(first, len(self.blocks) if last is None else last):
            block = self.blocks[index]
            if self.kind == "paper":
                states = block(states, None if visible is None else ~visible)
                continue
            # Sentences here fit every local window, but its blocks have their own angles.
            by_type = self.kind in ("modernbert", "gemma3_text")
            kind = (self.model.config.layer_types[index],) if by_type else ()
            if kind not in rotary and hasattr(self.model, "rotary_emb"):
                at = positions.expand(3, -1, -1) if self.recurrent else positions
                rotary[kind] = {"position_embeddings": self.model.rotary_emb(states, at, *kind)}
            states = block(states, attention_mask=mask, **rotary.get(kind, {}))
        norms = (getattr(self.model, name, None) for name in ("ln_f", "final_norm", "norm"))
        final = next(filter(None, norms), None)
        return final(states) if last is None and final else states


def spans_of(sentence: Tokenized) -> list[tuple[int, int]]:
    return [(i, j) for i in range(len(sentence.words)) for j in range(i, len(sentence.words))]


def per_span_rows(sentence: Tokenized) -> int:
    return (len(spans_of(sentence)) + 1) * len(sentence.ids)


def batched_rows(sentence: Tokenized) -> int:
    specials = len(sentence.ids) - sentence.bounds[-1] + sentence.bounds[0]
    return sum(
        sentence.bounds[j + 1] - sentence.bounds[i] + specials for i, j in spans_of(sentence)
    )


def _cosine_distance(u: Tensor, v: Tensor) -> Tensor:
    return (F.normalize(u, dim=-1) - F.normalize(v, dim=-1)).square().sum(-1) / 2


def _pooled(states: Tensor) -> Tensor:
    return states.sum(1, dtype=torch.float32)


@torch.no_grad()
def per_span(
    layers: Layers, sentences: Sequence[Tokenized], threshold: int, batch: int | None = None
) -> list[Tensor]:
    """The whole model on the whole sentence, once a span. A GPU takes a sentence's at once."""
    charts, batch = [], batch or (AUTHORS_BATCH if layers.device.type == "cpu" else 1024)
    for sentence in sentences:
        ids = torch.tensor([sentence.ids], device=layers.device)
        bounds = torch.tensor(sentence.bounds, device=layers.device)
        position = torch.arange(ids.shape[1], device=layers.device)
        special = (position < bounds[0]) | (position >= bounds[-1])
        contextual = layers.run(layers.embed(ids), 0, None)[0].float()
        chart = contextual.new_zeros(len(sentence.words), len(sentence.words))
        for spans in torch.tensor(spans_of(sentence), device=layers.device).split(batch):
            start, end = spans.T
            inside = (position >= bounds[start, None]) & (position < bounds[end + 1, None])
            states = layers.run(layers.embed(ids.expand(len(spans), -1)), 0, threshold)
            states = layers.run(states, threshold, None, inside | special)
            pooled = _pooled(states * inside[..., None])
            chart[start, end] = _cosine_distance(pooled, inside.float() @ contextual)
        charts.append(chart)
    return charts


@torch.no_grad()
def batched(layers: Layers, sentences: Sequence[Tokenized], threshold: int) -> list[Tensor]:
    """Lower blocks once a sentence; then spans of equal length, from all sentences, together."""
    device, longest = layers.device, max(len(sentence.ids) for sentence in sentences)
    rows = 1024 if device.type == "cpu" else 65536
    lengths = np.array([len(sentence.ids) for sentence in sentences])
    ids = torch.tensor([s.ids + (0,) * (longest - len(s.ids)) for s in sentences], device=device)
    keep = torch.from_numpy(np.arange(longest) < lengths[:, None]).to(device)
    below = layers.embed(ids)
    above = torch.zeros_like(below)
    by_length = np.argsort(lengths)
    for some in np.array_split(by_length, -(-lengths.sum() // min(rows // 4, 8192))):
        part = torch.from_numpy(some).to(device), slice(lengths[some].max())
        visible = None if layers.causal else keep[part]
        below[part] = layers.run(below[part], 0, threshold, visible)
        above[part] = layers.run(below[part], threshold, None, visible)

    tables, cell = [], 0
    for number, sentence in enumerate(sentences):
        n, bounds = len(sentence.words), np.array(sentence.bounds)
        i, j = np.triu_indices(n)
        columns = number + 0 * i, bounds[i], bounds[j + 1], bounds[-1] + 0 * i, cell + i * n + j
        tables.append(np.stack(columns, 1))
        cell += n * n
    table = np.concatenate(tables)
    sizes = table[:, 2] - table[:, 1]
    on_device = torch.from_numpy(table[np.argsort(sizes)]).to(device)
    prefix, suffix = sentences[0].bounds[0], int(lengths[0] - sentences[0].bounds[-1])
    cells, slots = torch.zeros(cell, device=device), torch.arange(longest, device=device)
    for size, alike in enumerate(on_device.split(np.bincount(sizes).tolist())):
        for spans in (
            alike.split(max(rows // max(prefix + size + suffix, 1), 1)) if len(alike) else ()
        ):
            number, first, _, after, where = spans.T[..., None]
            parts = slots[:prefix] + 0 * first, first + slots[:size], after + slots[:suffix]
            at = torch.cat(parts, 1)
            states = layers.run(below[number, at], threshold, None, None, at)
            free = _pooled(states[:, prefix : prefix + size])
            cells[where[:, 0]] = _cosine_distance(free, _pooled(above[number, parts[1]]))
    words = [len(sentence.words) for sentence in sentences]
    return [part.view(n, n) for part, n in zip(cells.split([n * n for n in words]), words)]


def chart_by_autograd(scores: Tensor, reduce: Any) -> Tensor:
    """torch-struct's method, for where it is not installed: a torch step a width, then a gradient.

    ``reduce`` is ``torch.amax`` for the best tree's spans, or ``torch.logsumexp`` for marginals.
    """
    scores = scores.detach().requires_grad_()
    by_width = [scores.diagonal(0, 1, 2)]
    from_start = to_end = by_width[0][..., None]
    for extent in range(1, scores.shape[1]):
        from_start, to_end = from_start[:, :-1], to_end[:, 1:]
        by_width.append(reduce(from_start + to_end, -1) + scores.diagonal(extent, 1, 2))
        from_start = torch.cat([from_start, by_width[-1][..., None]], -1)
        to_end = torch.cat([by_width[-1][..., None], to_end], -1)
    return torch.autograd.grad(by_width[-1].sum(), scores)[0]
