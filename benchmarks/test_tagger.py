"""The GM-LVeG paper's tagging table on Universal Dependencies 1.4, beside CRFsuite.

    pytest benchmarks/test_tagger.py -s

Each model is trained with its defaults. Set TREEPROJ_MODELS to a folder to keep and reuse them.
"""

import random
from functools import cache
from itertools import cycle, islice

import pytest

from benchmarks.commands import time_command, time_start_up
from benchmarks.trained import cpu_seconds, model_folder, one_thread, trained
from tests.grammar import toy
from tests.shared_data import DATA, needs_data
from treeproj_fast.grammar import Settings, Tagger, train_tagger
from treeproj_fast.grammar.tagger.training import accuracy
from treeproj_fast.trees import read_conllu

# Token and sentence accuracy (Zhao, Zhang and Tu 2018).
PAPER = {
    "lvg-d": {"en": (92.31, 52.67), "id": (89.27, 20.29)},
    "lvg-g": {"en": (93.30, 57.54), "id": (90.09, 21.19)},
    "gm-lveg-d": {"en": (93.66, 59.46), "id": (90.24, 21.72)},
    "gm-lveg-s": {"en": (93.55, 58.11), "id": (90.12, 21.72)},
}

RECORDED = {
    "gm-lveg-s": {"en": 95.27, "id": 93.38, "fr": 93.97, "es": 92.87},
    "gm-lveg-d": {"en": 95.19, "id": 93.53},
    "gm-lveg-f": {"en": 95.33, "id": 93.82},
    "lvg-d": {"en": 95.23, "id": 93.83},
    "lvg-g": {"en": 94.65, "id": 92.91},
}


@cache
def corpus(language):
    """Train, dev and test. The languages without a training set train on their dev set's start."""
    if not DATA.is_dir():
        return [toy.tagged(toy.treebank(n, seed, 4)) for seed, n in enumerate((1000, 100, 1000))]
    parts = [
        [(sentence.words, sentence.column("upos")) for sentence in read_conllu(path)]
        for part in ("train", "dev", "test")
        for path in (DATA / "ud-1.4").glob(f"{language}-ud-{part}.conllu*")
    ]
    return parts if len(parts) == 3 else [parts[0][:1000], parts[0][1000:], parts[1]]


def tagger_for(language, model=Settings.model):
    def run(out):
        return train_tagger(*corpus(language)[:2], Settings(model), out=out, report=print)

    return trained(f"{language}-{model}", Tagger, run)


def crf_for(language):
    pytest.importorskip("pycrfsuite")
    from benchmarks.crf_tagger import CrfTagger

    return CrfTagger(corpus(language)[0], model_folder(f"{language}.crf"))


def accuracy_of(tagger, language, **options):
    words, tags = zip(*corpus(language)[2])
    return accuracy(tags, tagger.tag(words, **options))


@needs_data
@pytest.mark.parametrize("model", RECORDED)
@pytest.mark.parametrize("language", ["en", "id"])
def test_the_papers_table(language, model, report):
    tokens, sentences = accuracy_of(tagger_for(language, model), language)
    paper = PAPER.get(model, PAPER["gm-lveg-s"])[language]
    work = f"Tagger {model}, {language}"
    report.accuracy(work, tokens, RECORDED[model][language], paper[0], "paper", paper[0])
    report.printed_only.figure(
        f"{work}, sentences", f"{sentences:.2f}", str(paper[1]), sentences >= paper[1]
    )


@needs_data
@pytest.mark.parametrize("language", ["en", "id", "fr", "es"])
def test_accuracy_beside_crfsuite(language, report):
    ours, theirs = (
        accuracy_of(tagger, language)[0] for tagger in (tagger_for(language), crf_for(language))
    )
    recorded = RECORDED[Settings.model][language]
    report.accuracy(f"Default tagger, {language}", ours, recorded, theirs, "CRFsuite", theirs)


def test_speed_beside_crfsuite(report, workloads):
    tagger, crf, test = tagger_for("en"), crf_for("en"), corpus("en")[2]
    words, tags = zip(*random.Random(workloads.seed).sample(test, len(test)))
    text, tokens = [" ".join(sentence) for sentence in words], sum(map(len, words))
    with one_thread():
        (ours, found), (theirs, _) = (
            cpu_seconds(lambda t=t: t.tag(text), 7) for t in (tagger, crf)
        )
        slow, exact = cpu_seconds(lambda: tagger.tag(text, threshold=0.0))
    report.speed(
        f"`Tagger.tag`, one thread, {tokens:,} English tokens", ours, "CRFsuite", theirs, 4
    )
    report.rate("`Tagger.tag`, exact, tokens a CPU-second", tokens / slow, 40_000)
    assert accuracy(tags, exact)[0] - accuracy(tags, found)[0] <= 0.05
    seen = sum(len(words) for words, _ in corpus("en")[0]) * len(tagger.history)
    spent = sum(epoch["seconds"] for epoch in tagger.history)
    report.rate("`train_tagger`, English, tokens a CPU-second", seen / spent)


def test_command(timed, report, tmp_path):
    tagger, words = tagger_for("en"), [words for words, _ in corpus("en")[2]]
    sentences = list(islice(cycle(words), 20_000))
    command = ["tagger", "tag", model_folder(f"en-{Settings.model}")]
    time_start_up(report, tmp_path, command, "import torch")
    time_command(timed, report, tmp_path, command, "English", sentences, tagger.tag, "\n\n")
