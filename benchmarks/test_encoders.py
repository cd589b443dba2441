"""The parser and the tagger over pretrained encoders, beside SuPar.

    pytest benchmarks/test_encoders.py -s

Each is trained by its command, on one thread. Set TREEPROJ_MODELS to a folder to keep them.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from benchmarks.forest_oracle import best_in_forest
from benchmarks.supar_parser import Supar
from benchmarks.test_grammar import treebank
from benchmarks.test_tagger import accuracy_of
from benchmarks.trained import cpu_seconds, model_folder, one_thread
from benchmarks.workloads import PRETRAINED
from tests.shared_data import DATA, needs_data
from treeproj_fast.grammar import Grammar, Pruning, Tagger
from treeproj_fast.kernels import matmul
from treeproj_fast.trees import evalb

pytestmark = needs_data

ENCODERS = PRETRAINED | {"mbert": "google-bert/bert-base-multilingual-cased"}
# The treebank, the encoder and the options; then the least test F1 wanted.
PARSERS = {
    "tuned": ("ptb-sample", "bert", [], 93.0),
    "frozen": ("ptb-sample", "bert", ["--freeze"], 91.5),
    "small": ("ptb-sample", "minilm", [], 90.0),
    "craft": ("craft", "bert", ["--freeze"], 90.0),
}


def trained_by_command(name, task, pattern, encoder, options):
    """The model's folder, and the whole command's CPU-seconds and peak gigabytes."""
    folder = model_folder(name)
    if not (costs := folder / "costs.json").exists():
        train, dev = (next(DATA.glob(pattern.format(part))) for part in ("train", "dev"))
        command = [sys.executable, "-m", "treeproj_fast", task, "train", train, "--dev", dev]
        command += ["--out", folder, "--encoder", ENCODERS[encoder], *options]
        process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        _, status, used = os.wait4(process.pid, 0)
        assert status == 0
        costs.write_text(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss / 1e6]))
    return folder, *json.loads(costs.read_text())


def parser(name):
    corpus, encoder, options, _ = PARSERS[name]
    return trained_by_command(f"parser-{name}", "grammar", corpus + "/{}.mrg*", encoder, options)


def parsed(grammar, trees):
    """The scores, with no sentence left out, and the CPU-seconds."""
    grammar.parse([trees[0].words])
    with one_thread():
        spent, found = cpu_seconds(lambda: grammar.parse([tree.words for tree in trees]))
    return evalb(trees, found, keep_all=True), spent


@pytest.mark.parametrize("name", PARSERS)
def test_parser(name, report):
    (folder, spent, gigabytes), (corpus, *_, least) = parser(name), PARSERS[name]
    grammar, (_, dev, test) = Grammar.load(folder), treebank(corpus)
    scores, seconds = parsed(grammar, test)
    f1 = scores.short.f1 if corpus == "craft" else scores.all.f1
    left = evalb(dev[:300], best_in_forest(grammar, dev[:300], Pruning()), keep_all=True).all.f1
    figure = report.printed_only.figure
    figure(
        f"{name}: dev F1", f"{max(epoch['dev_score'] for epoch in grammar.history):.2f}", "", True
    )
    figure(f"{name}: test F1", f"{f1:.2f}", str(least), f1 >= least)
    figure(f"{name}: best dev F1 in the pruned forest", f"{left:.2f}", "99", left > 99)
    figure(f"{name}: training, CPU-seconds", f"{spent:.0f}", "", True)
    figure(f"{name}: training, peak GB", f"{gigabytes:.1f}", "4", gigabytes < 4)
    figure(f"{name}: sentences a CPU-second", f"{len(test) / seconds:.1f}", "", True)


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
    ("language", "encoder", "least"), [("en", "bert", 96.8), ("id", "mbert", 0)]
)
def test_tagger(language, encoder, least, report):
    pattern, options = f"ud-1.4/{language}-ud-{{}}.conllu*", ["--freeze"]
    folder, spent, _ = trained_by_command(f"tagger-{language}", "tagger", pattern, encoder, options)
    found = accuracy_of(Tagger.load(folder), language)[0]
    work = f"Tagger, {language}, frozen, trained in {spent:.0f} CPU-seconds"
    report.printed_only.figure(work, f"{found:.2f}", str(least or ""), found >= least)
