"""Training a parser: the rules of a treebank, and its trees as the training loop reads them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.batching import filled_slices, starts_of
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.fit import Lesson, Report, TrainingSet, fit
from treeproj_fast.grammar.parser.grammar import Grammar
from treeproj_fast.grammar.rules.pcfg import Pcfg
from treeproj_fast.grammar.rules.ruleset import Kind, Symbol, anchor_of
from treeproj_fast.grammar.rules.treebank import binarise, is_derivable, rules_in
from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.weights import sizing
from treeproj_fast.grammar.words.context import StateCache, tag_loss
from treeproj_fast.grammar.words.spans import span_loss, span_numbers
from treeproj_fast.grammar.words.vocabulary import Corpus, Tokens, Vocabulary, Words, words_of
from treeproj_fast.trees import MAX_WORDS, Tree, evalb

_CACHE_BYTES = 600 << 20
_COUNTED_TOKENS = 4000
_USUAL_SURPRISAL = 2.5  # of a rule, so that the PCFG's factor does not count against unary ones


def train_grammar(
    trees: Sequence[Tree],
    dev: Sequence[Tree] | None = None,
    settings: Settings | None = None,
    *,
    out: storage.Folder | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    report: Report | None = None,
    places: Sequence[str] | None = None,
) -> Grammar:
    """Learn a parser. The epoch with the best F1 on ``dev`` is kept, or else the last.

    With ``out``, each epoch is checkpointed there, the same call resumes, and the model is saved.
    ``report`` gets lines of progress. ``places`` is what those call the trees.
    """
    data = [*trees, "dev", *(dev or ())]
    settings = _completed(settings or Settings(), len(trees), data, out)
    target = kernels.resolve_device(device)
    words_of([tree.words for tree in (*trees, *(dev or ()))], MAX_WORDS)
    _require_one_kind(trees, places)
    usable, left_out, counts = [], [], Counter[tuple[Symbol, ...]]()
    for at, tree in enumerate(trees):
        if is_derivable(stacks := binarise(tree)):
            usable.append(tree)
            counts.update(rules_in(stacks))
        else:
            left_out.append(places[at] if places else f"tree {at + 1}")
    if not usable:
        raise ValueError("there is no tree to train on (a span may have at most two unary rules)")
    if left_out:
        listed = "; ".join(left_out[:5]) + ("; ..." if len(left_out) > 5 else "")
        (report or _warn)(
            f"left out {len(left_out)} of {len(trees)} trees that the grammar cannot derive, "
            f"with three unary rules on a span: {listed}"
        )
    pcfg = Pcfg.counted(counts, settings.components or 1)
    rules, sentences = pcfg.rules, [tree.words for tree in usable]
    if report:
        report(
            f"{len(usable)} trees, {rules.root} symbols, {len(rules.rules)} rules above the words"
        )
    numbers = {rules.symbols[tag].label: at for at, tag in enumerate(rules.tags)}
    tagging = [[numbers[tag] for tag in tree.tags or [""] * len(tree)] for tree in usable]
    vocabulary = Vocabulary.count(sentences, tagging, len(numbers))
    grammar = Grammar.untrained(pcfg, vocabulary, settings).to(target)
    corpus = vocabulary.corpus(sentences, tagging)
    gold = [grammar.gold_anchors([tree], corpus.batch([at]))[0] for at, tree in enumerate(usable)]
    prepared = corpus, gold
    stages = [
        (own, _Treebank(own, *prepared, dev if own is grammar else None))
        for own in grammar.stages()
    ]
    if grammar.context:
        stages = [(grammar, _TreebankInContext(grammar, *prepared, dev, sentences))]
    with StateCache(grammar.context, sentences):
        fit(stages, data, out, overwrite, report)
    return grammar


def _completed(
    given: Settings, trees: int, data: list[object], out: storage.Folder | None
) -> Settings:
    """A run that is resumed keeps the defaults that it began with."""
    settings = given.completed("grammar", trees)
    earlier = given.as_in_version_1().completed("grammar", trees)
    if out is None or earlier == settings:
        return settings
    return earlier if storage.Checkpoint(Path(out), earlier, data).is_there() else settings


def _require_one_kind(trees: Sequence[Tree], places: Sequence[str] | None) -> None:
    kinds = [tree.tags is not None for tree in trees]
    if 0 < sum(kinds) < len(kinds):
        at = kinds.index(2 * sum(kinds) < len(kinds))
        odd = "has a tag on each word" if kinds[at] else "has a word with no tag of its own"
        where = places[at] if places else f"tree {at + 1}"
        raise ValueError(f"{where} {odd}, unlike most of the trees; tag every word or none")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


class _Treebank(TrainingSet):
    """A sentence's rivals are remembered while there is room."""

    score_name = "F1"

    def __init__(
        self,
        grammar: Grammar,
        corpus: Corpus,
        gold: list[np.ndarray],
        dev: Sequence[Tree] | None,
    ) -> None:
        self.grammar, self.corpus, self.gold, self.dev = grammar, corpus, gold, dev
        self.lengths = corpus.lengths
        self._cache: dict[int, Any] = {}
        self._room = _CACHE_BYTES
        is_auto = grammar.settings.components == "auto"
        self._sized = grammar.gaussian_members() if is_auto else ()

    def losses(self, indices: Sequence[int]) -> Iterator[Tensor]:
        rivals = [] if self.grammar.settings.kind.generative else self._rivals(indices)
        return self.grammar.training_losses(*self._batch(indices), rivals)

    def side_lessons(self) -> dict[str, Lesson]:
        if (model := self.grammar.span_model) is None:
            return {}

        def losses(indices: Sequence[int]) -> Iterator[Tensor]:
            tokens, gold = self._batch(indices)
            yield model.loss(tokens, *self._nodes(tokens, gold))

        return {"spans": Lesson([model], losses, model.rates, pads=True)}

    def before_epoch(self, epoch: int) -> None:
        """Components are split and merged in the first two thirds, and then only trained."""
        last = 2 * (self.grammar.settings.epochs or 0) // 3
        if not self._sized or epoch > last:
            return
        if epoch == 0:
            for member in self._sized:
                sizing.start_small(member.gaussians)
            return
        for member, uses in zip(self._sized, self._uses()):
            sizing.resize(member.gaussians, uses, split=epoch < last)

    def finish(self) -> None:
        if self._sized:
            sizes = torch.stack([sizing.sizes_of(own.gaussians) for own in self._sized]).amax(0)
            rules = self.grammar.rules.with_components(sizes.tolist())
            for member in self._sized:
                member.adopt(sizing.packed(member.gaussians, rules))
            self.grammar.use(Pcfg(rules, self.grammar.pcfg.weights))
        if power := self.grammar.settings.pcfg_weight:
            for each in self.grammar.members:
                each.scale_rules(power * (self.grammar.pcfg.weights.log() + _USUAL_SURPRISAL))

    def dev_score(self) -> float | None:
        if not self.dev:
            return None
        parses = self.grammar.decode([tree.words for tree in self.dev])
        return evalb(self.dev, [parse.tree for parse in parses], keep_all=True).all.f1

    def _batch(self, indices: Sequence[int]) -> tuple[Tokens, list[np.ndarray]]:
        return self.corpus.batch(indices), [self.gold[at] for at in indices]

    def _tokens(self, tokens: Tokens, indices: Sequence[int]) -> Tokens:
        return tokens

    def _uses(self) -> list[Tensor]:
        """For each member, the expected count of each component in the gold trees."""
        weights = [member.gaussians.log_weight for member in self._sized]
        totals = list(map(torch.zeros_like, weights))
        for part in filled_slices(self.lengths, _COUNTED_TOKENS):
            tokens, gold = self._batch(indices := range(len(self.lengths))[part])
            with torch.no_grad():
                tokens = self._tokens(tokens, indices)
            losses = self.grammar.losses(self.grammar.forests(tokens, gold=gold))
            for total, loss, own in zip(totals, losses, weights):
                total -= torch.autograd.grad(loss, own)[0]
        return totals

    def _nodes(self, tokens: Tokens, gold: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """The span and the symbol of each node of the gold trees."""
        start, end, step, _ = anchor_of(torch.from_numpy(np.concatenate(gold)))
        first = start + torch.from_numpy(starts_of(tokens.lengths).repeat(list(map(len, gold))))
        spans = span_numbers(tokens.lengths, first, end - start)
        parent, kind, _, middle = self.grammar.rules.step_table[step, :4].long().T
        chains = kind == Kind.CHAIN
        return torch.cat([spans, spans[chains]]), torch.cat([parent, middle[chains]])

    def _rivals(self, indices: Sequence[int]) -> list[Any]:
        found = {at: self._cache[at] for at in indices if at in self._cache}
        if missing := [at for at in indices if at not in found]:
            found.update(zip(missing, self.grammar.rivals(*self._batch(missing))))
        for at in missing:
            if found[at].nbytes <= self._room:
                self._cache[at], self._room = found[at], self._room - found[at].nbytes
        return [found[at] for at in indices]


class _TreebankInContext(_Treebank):
    """The encoder does the pruning, so a sentence's rivals change as it learns."""

    def __init__(
        self,
        grammar: Grammar,
        corpus: Corpus,
        gold: list[np.ndarray],
        dev: Sequence[Tree] | None,
        sentences: Sequence[Words],
    ) -> None:
        super().__init__(grammar, corpus, gold, dev)
        self._sentences = sentences

    def losses(self, indices: Sequence[int]) -> Iterator[Tensor]:
        grammar, (tokens, gold) = self.grammar, self._batch(indices)
        tokens = self._tokens(tokens, indices)
        losses = grammar.training_losses(tokens, gold, grammar.rivals(tokens, gold))
        yield torch.stack(list(losses)).mean() + self._local_loss(tokens, gold)

    def _tokens(self, tokens: Tokens, indices: Sequence[int]) -> Tokens:
        return self.grammar.in_context(tokens, [self._sentences[at] for at in indices])

    def _local_loss(self, tokens: Tokens, gold: Sequence[np.ndarray]) -> Tensor:
        """It teaches the spans that pruning hides from the forest."""
        assert tokens.reading and tokens.spans
        rules, steps = self.grammar.rules, anchor_of(np.concatenate(gold))[2]
        parent, kind = rules.step_table[steps, :2].long().T
        tags = torch.searchsorted(rules.tag_symbols, parent[kind == Kind.LEXICAL])
        spans = span_loss(tokens.spans.odds, *self._nodes(tokens, gold))
        return spans + tag_loss(tokens.reading, tags)
