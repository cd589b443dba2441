"""Section 5: a one-layer decoder that learns to write gold trees from a frozen encoder.

A binary tree is written in prefix notation: ``OPEN`` for a node, and k + 1 for word k.
"""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from treeproj_fast.projection.projector import Projector
from treeproj_fast.resuming import seed_from, seeded
from treeproj_fast.studies.decoder import Cache, PaperDecoder
from treeproj_fast.studies.optimising import Optimiser, length_groups, padded, training_batches
from treeproj_fast.studies.presets import SMALL_PROBE, Recipe
from treeproj_fast.studies.states import Reader
from treeproj_fast.trees import Tree, bracket_score

OPEN = 0


class Probing(NamedTuple):
    f1: float
    """Scored as t_parseval is."""
    gold: list[Tree]
    """The held-out trees."""
    predicted: list[Tree]


def probe(projector: Projector, gold: Sequence[Tree], recipe: Recipe = SMALL_PROBE) -> Probing:
    """Train on four fifths of the distinct sentences, and score the rest.

    Of ``recipe``, the decoder's size, the schedule and the seed are used.
    """
    if not all(isinstance(tree, Tree) for tree in gold):
        raise ValueError("the probe needs gold trees, such as those of read_trees")
    trees = list({tree.words: tree for tree in gold}.values())
    if len(trees) < 5:
        raise ValueError(f"the probe needs at least 5 different sentences, not {len(trees)}")
    random.Random(recipe.seed).shuffle(trees)
    reader = Reader(projector, trees)
    vectors, held = reader.contextual(), len(trees) // 5
    # Models differ in the offset and scale of their states, which should not decide the result.
    deviation, mean = torch.std_mean(torch.cat(vectors[held:]), 0)
    vectors = [(words - mean) / (deviation + 1e-6) for words in vectors]
    with seeded(seed_from(recipe.seed, "probe"), reader.device):
        model = _Probe(len(mean), max(map(len, trees)), recipe).to(reader.device)
        with torch.enable_grad():
            _fit(model, vectors[held:], list(map(linearise, trees[held:])), recipe)
    written: dict[int, list[int]] = {}
    model.eval()
    for group in length_groups([2 * len(tree) for tree in trees[:held]]):
        written |= dict(zip(group, model.write([vectors[index] for index in group])))
    predicted = [rebuild(tree.words, written[at]) for at, tree in enumerate(trees[:held])]
    return Probing(bracket_score(trees[:held], predicted).f1, trees[:held], predicted)


def linearise(tree: Tree) -> list[int]:
    opened = Counter(first for first, _ in tree.right_binarised().spans())
    return [symbol for word in range(len(tree)) for symbol in [OPEN] * opened[word] + [word + 1]]


def rebuild(words: Sequence[str], symbols: Sequence[int]) -> Tree:
    stack: list[tuple[int, int]] = []
    spans = []
    for symbol in reversed(symbols):
        if symbol == OPEN:
            stack.append((stack.pop()[0], stack.pop()[1]))
            spans.append(stack[-1])
        else:
            stack.append((symbol - 1, symbol - 1))
    return Tree.from_spans(words, reversed(spans))


class _Probe(nn.Module):
    def __init__(self, features: int, longest: int, recipe: Recipe) -> None:
        super().__init__()
        shape = recipe.decoder_depth, recipe.width, recipe.heads, recipe.hidden
        self.entry = nn.Linear(features, recipe.width)
        # Adam moves each weight alike, so a wider encoder would otherwise mean larger updates.
        self.gain = recipe.width / features
        self.decoder = PaperDecoder(
            longest + 1, *shape, positions=2 * longest, dropout=recipe.dropout
        )

    def read(self, vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Positions are added, since not every encoder's output holds them."""
        memory = self.entry(self.gain * pad_sequence(vectors, batch_first=True))
        lengths = torch.tensor(list(map(len, vectors)), device=memory.device)
        keep = torch.arange(memory.shape[1], device=memory.device) < lengths[:, None]
        return memory + self.decoder.pos.get_buffer("pe")[:, : memory.shape[1]], keep

    @torch.no_grad()
    def write(self, vectors: list[Tensor]) -> list[list[int]]:
        """Greedy decoding among the symbols that can still end in a tree, so none is malformed."""
        memory, keep = self.read(vectors)
        lengths = keep.sum(1, keepdim=True)
        nodes, words = torch.zeros_like(lengths), torch.zeros_like(lengths)
        symbols = [torch.full_like(lengths, self.decoder.boundary)]
        cache: Cache = {}
        for _ in range(2 * memory.shape[1] - 1):
            logits = self.decoder(symbols[-1], memory, keep, cache)[:, 0]
            word = torch.minimum(words + 1, lengths)
            prefers_open = logits[:, [OPEN]] > logits.gather(1, word)
            opens = (nodes < lengths - 1) & (prefers_open | (words == nodes))
            nodes, words = nodes + opens, words + ~opens
            symbols.append(word.masked_fill(opens, OPEN))
        rows = torch.cat(symbols[1:], 1).tolist()
        return [row[: 2 * len(sentence) - 1] for row, sentence in zip(rows, vectors)]


def _fit(model: _Probe, vectors: list[Tensor], symbols: list[list[int]], recipe: Recipe) -> None:
    optimiser = Optimiser(model, recipe)
    batches = training_batches(list(map(len, symbols)), recipe.batch, recipe.seed)
    for step, batch in zip(range(1, recipe.steps + 1), batches):
        targets = padded([symbols[index] for index in batch], vectors[0].device)
        logits = model.decoder.forced(targets, *model.read([vectors[index] for index in batch]))
        optimiser.update(nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()), step)
