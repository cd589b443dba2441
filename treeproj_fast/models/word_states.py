"""A vector for each word of a sentence, from a pretrained encoder that the caller's model owns."""

__lazy_modules__ = ["tokenizers", "transformers", "transformers.initialization"]

import copy
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from treeproj_fast import kernels
from treeproj_fast.batching import Ints, padded_slices, ranges, starts_of
from treeproj_fast.kernels.matmul import Products, WeightCache, bf16_pays, is_tf32
from treeproj_fast.models.examining import examine
from treeproj_fast.models.float32 import Float32Mode
from treeproj_fast.models.linear_gradients import DifferentiableProducts
from treeproj_fast.models.live import LiveModel, UnsupportedModelError, holding_models
from treeproj_fast.models.loading import load_pretrained
from treeproj_fast.models.packed.whole import WholePasses
from treeproj_fast.models.parts import NotNativeError
from treeproj_fast.models.tokens import require_tokens, tokenize
from treeproj_fast.trees import MAX_WORDS, plain_words

# The blocks that are read, as shares of the depth. Syntax is clearest there, and the rest go.
_DEPTHS = (2 / 6, 3 / 6, 4 / 6, 5 / 6)
_ROWS = {"cpu": 2048, "cuda": 32768}
# Under autograd, the activations of further rows are computed again in the backward pass.
_KEPT_ROWS = {"cpu": 768, "cuda": 32768}
_TRIMMED_PAST = 1.2  # times as many
_PACKED_WEIGHT_BYTES = 512 << 20

type Pass = Callable[[Tensor, Tensor, Ints], Iterable[Tensor]]
"""From padded ids, which of them are tokens, and their counts, to ``[tokens, d]`` at each depth."""


class Recipe(NamedTuple):
    """All of an encoder but its weights."""

    config: str
    tokenizer: str
    special_tokens: dict[str, str]
    depths: tuple[int, ...]


class WordStates(nn.Module):
    """The mean over a word's tokens and over some blocks' normalised outputs."""

    def __init__(self, model: Any, tokenizer: Any, depths: Sequence[int]) -> None:
        super().__init__()
        self.pretrained, self._tokenizer, self._depths = model, tokenizer, tuple(depths)
        self.width: int = model.config.hidden_size
        self.bf16 = False
        self._is_native: dict[torch.device, bool] = {}
        # Most of a vocabulary is never seen in a treebank, and would fall out of step.
        model.get_input_embeddings().requires_grad_(False)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        loaded, tokenizer = load_pretrained(name, torch.device("cpu"), dtype="float32")
        whole = LiveModel(loaded).model
        if not getattr(tokenizer, "is_fast", False) or not hasattr(whole, "config"):
            raise ValueError(f"{name} is not a Hugging Face encoder with a tokenizer.json")
        config = copy.deepcopy(whole.config)
        depths = sorted({math.ceil(config.num_hidden_layers * share - 1e-9) for share in _DEPTHS})
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: depths[-1]]
        config.num_hidden_layers = depths[-1]
        model, weights = _built(config), whole.state_dict()
        model.load_state_dict({key: weights[key] for key in model.state_dict()})
        return cls(model, tokenizer, depths)

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Its weights are yet to be loaded."""
        config = transformers.AutoConfig.for_model(**json.loads(recipe.config))
        backend = tokenizers.Tokenizer.from_str(recipe.tokenizer)
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=backend, **recipe.special_tokens
        )
        return cls(_built(config), tokenizer, recipe.depths)

    def recipe(self) -> Recipe:
        config = self.pretrained.config.to_dict()
        config.pop("_name_or_path", None)  # it may be a path on the trainer's machine
        special = {key: str(name) for key, name in self._tokenizer.special_tokens_map.items()}
        backend = self._tokenizer.backend_tokenizer.to_str()
        return Recipe(json.dumps(config), backend, special, self._depths)

    def forward(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        """``[words, d]``, with the sentences end to end."""
        with holding_models():
            live = LiveModel(self.pretrained)
        windows, rows, counts = self._windows(sentences, live.max_tokens)
        lengths, run, parts = np.array(list(map(len, windows))), self._pass(live), []
        order = np.argsort(-lengths, kind="stable")
        is_learning = self._is_learning()
        room = limit = (_KEPT_ROWS if is_learning else _ROWS)[live.device.type]
        mark = torch.empty(0, device=live.device)  # tells a checkpoint whose dropout to replay

        def states(own: Ints) -> Tensor:
            found = run(*_padded([windows[at] for at in own], live.device), lengths[own])
            return functools.reduce(torch.add, (F.layer_norm(x, x.shape[1:]) for x in found))

        def unkept_states(_: Tensor, own: Ints) -> Tensor:
            if mark.is_cpu and lengths.sum() > _TRIMMED_PAST * limit:
                kernels.trim_heap()  # or the last part's freed activations would add to these
            return states(own)

        for part in padded_slices(lengths[order], lambda _: limit, _alike):
            own = order[part]
            size = len(own) * int(lengths[own[0]])
            if is_learning and size > room:
                parts.append(checkpoint(unkept_states, mark, own, use_reentrant=False))
            else:
                parts.append(states(own))
                room -= size
        rows = np.argsort(ranges(starts_of(lengths)[order], lengths[order]))[rows]
        index, starts = (torch.from_numpy(a).to(live.device) for a in (rows, starts_of(counts)))
        return F.embedding_bag(index, torch.cat(parts), starts, mode="mean") / len(self._depths)

    def _windows(
        self, sentences: Sequence[Sequence[str]], limit: int
    ) -> tuple[list[list[int]], Ints, Ints]:
        """What the encoder reads, the rows there of each word's tokens, and their counts.

        A long sentence is read in windows that overlap by half, and a token's row is in the window
        where it is most central.
        """
        pieces = [list(itertools.batched(plain_words(words), MAX_WORDS)) for words in sentences]
        tokens = iter(require_tokens(tokenize(self._tokenizer, list(itertools.chain(*pieces)))))
        windows: list[list[int]] = []
        rows, counts, done = [], [], 0
        for own in pieces:
            body, slices = list[int](), list[tuple[int, int]]()
            for found in itertools.islice(tokens, len(own)):
                first, last = found.bounds[0], found.bounds[-1]
                bounds = [at - first + len(body) for at in found.bounds]
                for (i, j), tokens_of_leaf in zip(found.leaves, itertools.pairwise(bounds)):
                    slices += [tokens_of_leaf] * (j - i + 1)
                body += found.ids[first:last]
            before, after = found.ids[:first], found.ids[last:]
            size = min(limit - len(before) - len(after), len(body))
            starts = np.array([*range(0, len(body) - size, max(size // 2, 1)), len(body) - size])
            windows += [[*before, *body[start : start + size], *after] for start in starts]
            firsts, ends = np.array(slices).T
            at = ranges(firsts, ends - firsts)
            window = np.searchsorted((starts[:-1] + starts[1:] + size) // 2, at, side="right")
            rows.append(done + window * len(windows[-1]) + len(before) + at - starts[window])
            counts.append(ends - firsts)
            done += len(starts) * len(windows[-1])
        return windows, np.concatenate(rows), np.concatenate(counts)

    def _is_learning(self) -> bool:
        return torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())

    def _pass(self, live: LiveModel) -> Pass:
        bf16 = self.bf16 and bf16_pays(live.device)
        if self._is_learning():
            return functools.partial(self._own_pass, DifferentiableProducts(live.device, bf16=bf16))
        products = Products(live.device, bf16=bf16, cache=WeightCache(_PACKED_WEIGHT_BYTES))
        if live.device not in self._is_native:
            self._is_native[live.device] = self._agrees_natively(live)
        if self.training or live.intercepted() or not self._is_native[live.device]:
            return functools.partial(self._own_pass, products)
        return self._native_pass(live, products)

    def _native_pass(self, live: LiveModel, products: Products) -> Pass:
        passes = WholePasses(live, examine(live, len(self._tokenizer) - 1), products)
        return functools.partial(passes.states, depths=self._depths)

    def _own_pass(
        self, products: Products, ids: Tensor, keep: Tensor, lengths: Ints
    ) -> list[Tensor]:
        rows = torch.from_numpy(ranges(np.arange(len(ids)) * ids.shape[1], lengths)).to(ids.device)
        with Float32Mode(False, products):
            found = self.pretrained(ids, attention_mask=keep.long(), output_hidden_states=True)
        states = [*(found.hidden_states[depth] for depth in self._depths[:-1]), found[0]]
        return [each.flatten(0, 1).index_select(0, rows) for each in states]

    @torch.no_grad()
    def _agrees_natively(self, live: LiveModel) -> bool:
        windows = self._windows([["Owls", "hunt", "at", "dusk", "."], ["Yes"]], live.max_tokens)[0]
        given = *_padded(windows, live.device), np.array(list(map(len, windows)))
        products = Products(live.device)
        with live.running():
            expected = torch.cat(self._own_pass(products, *given))
        try:
            found = torch.cat([each.clone() for each in self._native_pass(live, products)(*given)])
        except (NotNativeError, UnsupportedModelError):
            return False
        slack = 1e-2 if is_tf32(live.device) else 1e-4
        return bool((found - expected).norm() <= slack * expected.norm())


def _alike(lengths: Ints) -> int:
    """How many of these to pad to the first: as many as keep the padding under a third."""
    padding = np.cumsum(lengths[0] - lengths)
    return int(np.flatnonzero(padding <= 256 + np.cumsum(lengths) // 2)[-1]) + 1


def _built(config: Any) -> Any:
    is_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    auto: Any = transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel
    with no_init_weights():
        model = LiveModel(auto.from_config(config, dtype=torch.float32)).model
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model.eval()


def _padded(windows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    lengths = np.array(list(map(len, windows)))
    keep = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(keep.shape, np.int64)
    ids[keep] = list(itertools.chain.from_iterable(windows))
    return torch.from_numpy(ids).to(device), torch.from_numpy(keep).to(device)
