"""The authors' lower-level functions: alignment, and hidden states under any key mask."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from treeproj_fast.models.definition import masked_states
from treeproj_fast.models.examining import examine
from treeproj_fast.models.live import LiveModel
from treeproj_fast.models.tokens import Tokenized, require_word_tokens, tokenize
from treeproj_fast.models.tracing import first_call
from treeproj_fast.projection.options import resolve_settings
from treeproj_fast.projection.plan import Group

BATCH = 32
EMBEDDINGS = -2
"""As a layer: the states that enter the first block."""

type WordRanges = list[tuple[int, int]]
type PreTokenized = tuple[Sequence[Sequence[int]], Sequence[WordRanges]]


def aligned(tokenizer: Any, texts: Sequence[str]) -> list[Tokenized]:
    return require_word_tokens(tokenize(tokenizer, texts))


def get_pre_tokenized_info(tokenizer: Any, input_str: str) -> tuple[list[int], WordRanges]:
    """The sentence's token ids, and each word's half-open range of them."""
    (sentence,) = aligned(tokenizer, [input_str])
    return list(sentence.ids), list(itertools.pairwise(sentence.bounds))


def get_idxs(phrase_tokens: list[int], sent_tokens: list[int], st: int) -> tuple[int, int]:
    """The first half-open range from ``st`` on where the phrase's tokens stand."""
    for start in range(st, len(sent_tokens)):
        if sent_tokens[start : start + len(phrase_tokens)] == phrase_tokens:
            return start, start + len(phrase_tokens)
    raise ValueError(f"tokens {phrase_tokens} do not occur in {sent_tokens} from position {st}")


def get_cumulants(hs: np.ndarray, idx_list: WordRanges) -> np.ndarray:
    return np.stack([hs[start:end].sum(axis=0) for start, end in idx_list])


def word_vectors(
    input_list: Sequence[str],
    hidden_states_all: Sequence[Sequence[np.ndarray]],
    tokenizer: Any,
    pre_tokenized: PreTokenized | None = None,
) -> list[list[np.ndarray]]:
    """For each sentence and layer, each word's summed token states."""
    if pre_tokenized:
        ranges = pre_tokenized[1]
    else:
        ranges = [list(itertools.pairwise(s.bounds)) for s in aligned(tokenizer, input_list)]
    return [
        [get_cumulants(states, own) for states in layers]
        for layers, own in zip(hidden_states_all, ranges)
    ]


def get_word_vecs_from_subwords(
    input_list: Sequence[str],
    hidden_states_all: Sequence[Sequence[np.ndarray]],
    tokenizer: Any,
    pre_tokenized: PreTokenized | None = None,
) -> list[list[np.ndarray]]:
    """As ``word_vectors``, less the words that were masked, whose vectors are zero."""
    found = word_vectors(input_list, hidden_states_all, tokenizer, pre_tokenized)
    return [[words[words.any(axis=1)] for words in layers] for layers in found]


def token_states(
    model: Any,
    tokenizer: Any,
    texts: Sequence[str],
    hidden_keys: Sequence[Sequence[Any]] | None,
    threshold: int,
    layers: Sequence[int],
    *,
    summed: bool,
    quiet: bool,
) -> Iterator[list[np.ndarray]]:
    """For each sentence and layer, its states with zeros at hidden tokens, or its words' sum."""
    sentences, live = aligned(tokenizer, texts), LiveModel(model)
    if hidden_keys is not None and list(map(len, hidden_keys)) != [len(s.ids) for s in sentences]:
        raise ValueError("input_masks must hold one mask a sentence, with one entry a token")
    anatomy = examine(live, max((max(s.ids) for s in sentences), default=1))
    blocks = [layer for layer in layers if layer != EMBEDDINGS]
    resolve_settings(anatomy.depth, [threshold], [-1, *blocks])
    for first in tqdm(range(0, len(sentences), BATCH), unit="batch", disable=quiet):
        group = Group(sentences[first : first + BATCH], causal=False, device=live.device)
        visible = group.keep.clone()
        for row, mask in enumerate(
            () if hidden_keys is None else hidden_keys[first : first + BATCH]
        ):
            visible[row, : len(mask)] = ~torch.as_tensor(mask).bool()
        with live.running():
            found = masked_states(live, anatomy, group.ids, group.keep, visible, threshold, blocks)
            if EMBEDDINGS in layers:
                block = anatomy.block_modules(live)[0]
                found[EMBEDDINGS] = first_call(live, block, group.ids, group.keep).states
        arrays = [
            found[layer].masked_fill(~visible[..., None], 0).cpu().numpy() for layer in layers
        ]
        for row, sentence in enumerate(group.sentences):
            body = slice(sentence.bounds[0], sentence.bounds[-1])
            yield [states[row, body].sum(axis=0) if summed else states[row] for states in arrays]


def get_all_hidden_states_scratch(
    model: Any,
    tokenizer: Any,
    input_list: Sequence[str],
    input_masks: Sequence[Sequence[Any]] | None = None,
    sum_all: bool = False,
    tqdm_disable: bool = False,
    pre_tokenized: PreTokenized | None = None,
    start_relax_layer: int = 0,
    layer_id: int = -1,
) -> list[list[np.ndarray]]:
    """Word vectors, or their sum. True in a mask hides a key from ``start_relax_layer`` up."""
    arguments = model, tokenizer, input_list, input_masks, start_relax_layer, [layer_id]
    states = list(token_states(*arguments, summed=sum_all, quiet=tqdm_disable))
    return (
        states
        if sum_all
        else get_word_vecs_from_subwords(input_list, states, tokenizer, pre_tokenized)
    )


def measure_sim_factory(distance_fn: Callable[[Any, Any], float]) -> Callable[[Any, Any], float]:
    """A similarity from one of SciPy's distances, averaged over rows if given matrices."""
    top = 1.0 if getattr(distance_fn, "__name__", "") == "cosine" else 0.0

    def similarity(m1: Any, m2: Any) -> float:
        rows = zip(np.atleast_2d(m1), np.atleast_2d(m2), strict=True)
        return top - np.mean([distance_fn(one, other) for one, other in rows]).item()

    return similarity
