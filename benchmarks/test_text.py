"""The default parser and tagger on text as people write it, and how far to trust their posteriors.

pytest benchmarks/test_text.py -s
"""

import itertools
import re
from collections import Counter

import numpy as np
import pytest

from benchmarks.test_grammar import default_grammar, treebank
from benchmarks.test_tagger import corpus, tagger_for
from benchmarks.trained import cpu_seconds, one_thread, trained
from tests.shared_data import needs_data
from treeproj_fast.grammar import Grammar, Settings, train_grammar
from treeproj_fast.trees import Tree, evalb, plain_words, split_text

pytestmark = needs_data

_TYPESET = {"``": "“", "''": "”", "`": "‘", "--": "—", "...": "…"}
_CLINGS_LEFT = re.compile(r"[,.;:?!%)}]|''|'[a-zA-Z]{0,2}|n't")
_CLINGS_RIGHT = ("``", "`", "(", "-LCB-", "$", "US$", "#")


@pytest.fixture(scope="module")
def data():
    return treebank("ptb-sample")


@pytest.fixture(scope="module")
def grammar():
    return default_grammar()


def typeset(trees):
    def word(text):
        return _TYPESET.get(text) or plain_words([text])[0].replace("'", "’")

    return [Tree(map(word, tree.words), tree.brackets, tree.tags) for tree in trees]


def f1(grammar, trees):
    return evalb(trees, grammar.parse([tree.words for tree in trees]), keep_all=True).all.f1


@pytest.mark.parametrize("trained_on", ["Penn", "typeset"])
def test_typography(report, data, grammar, trained_on):
    own, other = data[2], typeset(data[2])
    if trained_on == "typeset":
        settings, (own, other) = Settings(epochs=2), (other, own)
        grammar = trained(
            "typeset", Grammar, lambda out: train_grammar(typeset(data[0]), None, settings, out=out)
        )
    ours, theirs = f1(grammar, other), f1(grammar, own)
    work, met = f"Trained on {trained_on} spellings: F1 on the others", ours >= theirs - 0.3
    report.printed_only.figure(work, f"{ours:.2f}", "within 0.3", met, "its own", f"{theirs:.2f}")


def detokenised(trees):
    """One paragraph, and each sentence's words as slices of it."""
    text, offsets = "", []
    for tree in trees:
        offsets.append([])
        for before, word, plain in zip(["", *tree.words], tree.words, plain_words(tree.words)):
            if text and not (before and (before in _CLINGS_RIGHT or _CLINGS_LEFT.fullmatch(word))):
                text += " "
            if not (word == "." and text.endswith(".")):  # "Inc. ." was written "Inc."
                text += plain
            offsets[-1].append((len(text) - len(plain), len(text)))
    return text, offsets


def by_offsets(trees, offsets, counts):
    """Labelled brackets, over the characters that ``counts`` counts."""
    found = Counter()
    for tree, own in zip(trees, offsets):
        for label, i, j in tree.brackets:
            start, end = counts[own[i][0]], counts[own[j][1]]
            found["ADVP" if label == "PRT" else label, start, end] += start < end
    return found


def test_raw_text(report, data, grammar):
    pytest.importorskip("spacy")
    gold, (text, offsets) = data[2], detokenised(data[2])
    counts = [0, *itertools.accumulate(map(str.isalnum, text))]
    expected = by_offsets(gold, offsets, counts)

    def score(sentences, own):
        found = by_offsets(grammar.parse(sentences), own, counts)
        return 200 * (found & expected).total() / (found.total() + expected.total())

    tokenised = score([tree.words for tree in gold], offsets)
    split = split_text(text, whole_hyphens=grammar.vocabulary.whole_hyphens)
    ours = score(split, [sentence.source_offsets for sentence in split])
    work = f"F1 by offsets from one paragraph, cut into {len(split)} sentences for {len(gold)}"
    met = ours >= tokenised - 1.5
    report.printed_only.figure(
        work, f"{ours:.2f}", "within 1.5", met, "tokenised", f"{tokenised:.2f}"
    )


def print_calibration(name, posteriors, right):
    posteriors, right = np.array(posteriors), np.array(right)
    bins = np.digitize(posteriors, [0.5, 0.7, 0.9, 0.99])
    cells = [
        f"{own.mean():.0%}: {posteriors[own].mean():.3f}, {right[own].mean():.3f}"
        for own in (bins == at for at in range(5))
    ]
    print(f"\n| {name} | {' | '.join(cells)} |")
    return sum(abs((posteriors - right)[bins == at].sum()) for at in range(5)) / len(right)


def test_calibration(report, data, grammar):
    analyses, (words, tags) = grammar.analyse([t.words for t in data[1]]), zip(*corpus("en")[1])
    brackets = [
        (posterior, tuple(bracket) in tree.brackets)
        for tree, found in zip(data[1], analyses)
        for *bracket, posterior in found.brackets
    ]
    tagged = [
        (posterior, tag == gold)
        for own, found in zip(tags, tagger_for("en").decode(words))
        for gold, tag, posterior in zip(own, *found)
    ]
    for name, pairs in ("Brackets", brackets), ("Tags", tagged):
        error = print_calibration(name, *zip(*pairs))
        report.printed_only.figure(f"{name}: calibration error on dev", f"{error:.3f}")


@pytest.mark.parametrize("length", [40, 150, 500])
def test_the_slowest_sentences(report, data, grammar, length):
    words = [word for tree in data[2] for word in tree.words]
    odd = [[word] * length for word in ("blorp", "and", ",", "of")]
    with one_thread():
        real, *spent = (
            cpu_seconds(lambda s=s: grammar.parse([s]), 1 + 2 * (length < 500))[0]
            for s in (words[:length], *odd)
        )
    work = f"The slowest of four words repeated {length} times"
    report.printed_only.speed(work, max(spent), "real text", real, 0.5)
