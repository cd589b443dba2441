"""The parser and the tagger over pretrained encoders, beside SuPar.

    pytest benchmarks/test_encoders.py -s

Each is trained by its command, on one thread. Set TREEPROJ_MODELS to a folder to keep them.
"""

import importlib.util

import pytest

from benchmarks.forest_oracle import best_in_forest
from benchmarks.supar_parser import Supar
from benchmarks.test_grammar import treebank
from benchmarks.test_tagger import accuracy_of
from benchmarks.trained import cpu_seconds, model_folder, one_thread, trained_by_command
from benchmarks.workloads import PRETRAINED
from tests.shared_data import needs_data
from treeproj_fast.grammar import Grammar, Pruning, Tagger
from treeproj_fast.kernels import matmul
from treeproj_fast.trees import evalb

pytestmark = needs_data

ENCODERS = PRETRAINED | {"mbert": "google-bert/bert-base-multilingual-cased"}
# The treebank, the encoder and the options; then the least test F1 wanted, and the one recorded.
PARSERS = {
    "tuned": ("ptb-sample", "bert", [], 93.0, 94.34),
    "frozen": ("ptb-sample", "bert", ["--freeze"], 91.5, 93.45),
    "small": ("ptb-sample", "minilm", [], 90.0, 91.06),
    "craft": ("craft", "bert", ["--freeze"], 90.0, 91.05),
}


def over_encoder(name, task, pattern, encoder, options):
    options = "--encoder", ENCODERS[encoder], *options
    return trained_by_command(name, task, pattern, *options, OMP_NUM_THREADS="1")


def parser(name):
    corpus, encoder, options, *_ = PARSERS[name]
    return over_encoder(f"parser-{name}", "grammar", corpus + "/{}.mrg*", encoder, options)


def parsed(grammar, trees):
    """The scores, with no sentence left out, and the CPU-seconds."""
    grammar.parse([trees[0].words])
    with one_thread():
        spent, found = cpu_seconds(lambda: grammar.parse([tree.words for tree in trees]))
    return evalb(trees, found, keep_all=True), spent


@pytest.mark.parametrize("name", PARSERS)
def test_parser(name, report):
    (folder, spent, gigabytes), (corpus, *_, least, recorded) = parser(name), PARSERS[name]
    grammar, (_, dev, test) = Grammar.load(folder), treebank(corpus)
    test = [tree for tree in test if corpus != "craft" or len(tree) <= 40]
    scores, seconds = parsed(grammar, test)
    left = evalb(dev[:300], best_in_forest(grammar, dev[:300], Pruning()), keep_all=True).all.f1
    table = report.printed_only
    table.figure(f"{name}: dev F1", f"{max(epoch['dev_score'] for epoch in grammar.history):.2f}")
    table.figure(f"{name}: training, CPU-seconds", f"{spent:.0f}")
    table.figure(f"{name}: training, peak GB", f"{gigabytes:.1f}", "4", gigabytes < 4)
    table.rate(f"{name}: sentences a CPU-second", len(test) / seconds, {"small": 100}.get(name))
    one = cpu_seconds(lambda: grammar.parse([test[0].words]), 3)[0]
    table.rate(f"{name}: calls of one sentence a CPU-second", 1 / one)
    table.accuracy(f"{name}: best dev F1 in the pruned forest", left, 99, 99)
    table.accuracy(f"{name}: test F1", scores.all.f1, recorded, least)


@pytest.mark.skipif(not importlib.util.find_spec("supar"), reason="needs supar")
def test_beside_supar(report, workloads):
    train, dev, test = treebank("ptb-sample")
    with one_thread():
        supar = Supar(ENCODERS["bert"], train, dev, model_folder("parser-supar"))
    folder, spent, _ = parser("tuned")
    table, theirs = report.printed_only, sum(epoch["seconds"] for epoch in supar.history)
    table.speed("Training, CPU time", spent, "SuPar", theirs, 2)
    cases = [("fp32", "as it comes", 5), ("fp32", "fp32", 5)]
    cases += [("bf16", "as it comes", 10), ("bf16", "bf16", 10)] * matmul.bf16_pays(
        workloads.device
    )
    for precision, arithmetic, target in cases:
        scores, ours = parsed(Grammar.load(folder, precision=precision), test)
        with one_thread():
            theirs, found = cpu_seconds(lambda own=arithmetic: supar.parse(test, own))
        f1, peer = scores.all.f1, evalb(test, found, keep_all=True).all.f1
        table.speed(f"Parsing in {precision}", ours, f"SuPar, {arithmetic}", theirs, target)
        table.figure(
            f"Test F1 in {precision}", f"{f1:.2f}", "above", f1 >= peer, "SuPar", f"{peer:.2f}"
        )


@pytest.mark.parametrize(
    ("language", "encoder", "least", "recorded"),
    [("en", "bert", 96.8, 97.20), ("id", "mbert", None, 94.02)],
)
def test_tagger(language, encoder, least, recorded, report):
    pattern = f"ud-1.4/{language}-ud-{{}}.conllu*"
    folder = over_encoder(f"tagger-{language}", "tagger", pattern, encoder, ["--freeze"]).folder
    found = accuracy_of(Tagger.load(folder), language)[0]
    report.accuracy(f"Tagger, {language}, over a frozen encoder", found, recorded, least)
