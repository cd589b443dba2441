"""Training a tagger."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treeproj_fast import kernels
from treeproj_fast.grammar import storage
from treeproj_fast.grammar.fit import Report, TrainingSet, fit
from treeproj_fast.grammar.settings import Settings
from treeproj_fast.grammar.tagger.hmm import count_transitions
from treeproj_fast.grammar.tagger.tagger import Tagger
from treeproj_fast.grammar.words.context import StateCache, tag_loss
from treeproj_fast.grammar.words.vocabulary import Vocabulary, Words, words_of

type Tagged = tuple[Words, Sequence[str]]
"""A sentence's words and their tags."""

MAX_TAGS = 4096


def train_tagger(
    sentences: Sequence[Tagged],
    dev: Sequence[Tagged] | None = None,
    settings: Settings | None = None,
    *,
    column: str = "upos",
    out: storage.Folder | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    report: Report | None = None,
) -> Tagger:
    """Learn a tagger from (words, tags) pairs. The other arguments are ``train_grammar``'s."""
    settings = (settings or Settings()).completed("tagger", len(sentences))
    target = kernels.resolve_device(device)
    if not sentences:
        raise ValueError("there is no sentence to train on")
    for part in (sentences, dev or ()):
        for at, (own, (_, own_tags)) in enumerate(zip(words_of([pair[0] for pair in part]), part)):
            if len(own) != len(own_tags):
                raise ValueError(f"sentence {at} has {len(own)} words and {len(own_tags)} tags")
    tags = sorted({tag for _, own_tags in sentences for tag in own_tags})
    if len(tags) > MAX_TAGS:
        raise ValueError(f"there are {len(tags)} different tags; the limit is {MAX_TAGS}")
    numbers, words = {tag: at for at, tag in enumerate(tags)}, words_of([w for w, _ in sentences])
    tagging = [[numbers[tag] for tag in own_tags] for _, own_tags in sentences]
    vocabulary = Vocabulary.count(words, tagging, len(tags))
    transitions = count_transitions(tagging, len(tags))
    tagger = Tagger(tags, transitions, vocabulary, settings, column).to(target)
    if report:
        report(f"{len(words)} sentences, {len(tags)} tags, {len(vocabulary.words)} different words")
    text = _TaggedText(tagger, words, tagging, dev)
    with StateCache(tagger.context, words):
        fit([(tagger, text)], [column, *sentences, "dev", *(dev or ())], out, overwrite, report)
    return tagger


def accuracy(gold: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> tuple[float, float]:
    """The percentage of tokens, and of sentences, that are tagged right."""
    matches = [
        [a == b for a, b in zip(*pair, strict=True)] for pair in zip(gold, found, strict=True)
    ]
    tokens = sum(map(sum, matches)) / sum(map(len, matches))
    return 100 * tokens, 100 * sum(map(all, matches)) / len(matches)


class _TaggedText(TrainingSet):
    score_name = "accuracy"

    def __init__(
        self,
        tagger: Tagger,
        words: list[Words],
        tagging: list[list[int]],
        dev: Sequence[Tagged] | None,
    ) -> None:
        self.tagger, self.tagging, self.dev = tagger, tagging, dev
        self.corpus = tagger.vocabulary.corpus(words, tagging)
        self.lengths = self.corpus.lengths
        self._words = words

    def losses(self, indices: Sequence[int]) -> Iterator[Tensor]:
        tagger, tokens = self.tagger, self.corpus.batch(indices)
        gold = torch.tensor([tag for at in indices for tag in self.tagging[at]])
        threshold = None if tagger.settings.kind.generative else tagger.settings.threshold
        if not tagger.context:
            return tagger.lattice_losses(tokens, gold, threshold)
        tokens = tagger.context(tokens, [self._words[at] for at in indices])
        assert tokens.reading is not None
        losses = torch.stack(list(tagger.lattice_losses(tokens, gold, threshold)))
        return iter([losses.mean() + tag_loss(tokens.reading, gold)])

    def dev_score(self) -> float | None:
        if not self.dev:
            return None
        found = self.tagger.tag([words for words, _ in self.dev])
        return accuracy([tags for _, tags in self.dev], found)[0]
