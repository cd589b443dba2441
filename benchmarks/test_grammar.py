"""The parsers on the treebanks of the data folder, or on a generated one without it.

    pytest benchmarks/test_grammar.py -s -k "not craft"

Each model is trained with its defaults. Set TREEPROJ_MODELS to a folder to keep and reuse them.
"""

import random
from itertools import cycle, islice

import pytest

from benchmarks.commands import time_command, treeproj
from benchmarks.random_rules import WORDS, random_rules
from benchmarks.report import seconds
from benchmarks.trained import cpu_seconds, model_folder, one_thread, trained
from tests.grammar import toy
from tests.shared_data import DATA, needs_data
from treeproj_fast.grammar import Grammar, Pruning, Settings, train_grammar
from treeproj_fast.grammar.settings import models_for
from treeproj_fast.trees import evalb, read_trees

# The Berkeley parser 1.7 on the test sets, by EVALB; on CRAFT for up to 40 words.
BERKELEY = {"ptb-sample": 85.6, "craft": 85.28}


def treebank(name):
    if not DATA.is_dir():
        return [toy.treebank(size, seed, clauses=4) for seed, size in enumerate((1000, 100, 200))]
    return [read_trees(next((DATA / name).glob(f"{p}.mrg*"))) for p in ("train", "dev", "test")]


def grammar_for(name, model, train, dev):
    def run(out):
        return train_grammar(train, dev, Settings(model), out=out, report=print)

    return trained(f"{name}-{model}", Grammar, run)


def scored(grammar, trees, pruning):
    with one_thread():
        spent, found = cpu_seconds(lambda: grammar.parse([t.words for t in trees], pruning=pruning))
    return evalb(trees, found), evalb(trees, found, keep_all=True), len(trees) / spent


def print_row(name, usual, whole, speed):
    figures = usual.short.f1, usual.short.exact_match, usual.all.f1, usual.all.exact_match
    cells = [f"{figure:.2f}" for figure in (*figures, whole.short.f1, whole.all.f1)]
    print(f"\n| {name} | {' | '.join(cells)} | {speed:.0f} |")


@pytest.mark.parametrize("model", models_for("grammar"))
def test_ptb_sample(model, report):
    train, dev, test = treebank("ptb-sample")
    grammar = grammar_for("ptb-sample", model, train, dev)
    usual, whole, speed = scored(grammar, test, Pruning())
    print_row(model, usual, whole, speed)
    if model == Settings.model:
        f1, peer = usual.all.f1, BERKELEY["ptb-sample"]
        work = "`grammar parse`, ptb-sample"
        if DATA.is_dir():
            report.printed_only.figure(
                f"{work}, test F1", f"{f1:.2f}", "above", f1 > peer, "Berkeley", str(peer)
            )
        work += ", sentences a CPU-second"
        report.printed_only.figure(work, f"{speed:.0f}", "200", speed >= 200)
        rate = len(train) * len(grammar.history) / sum(e["seconds"] for e in grammar.history)
        work = "`grammar train`, ptb-sample, sentences a CPU-second"
        report.figure(work, f"{rate:.0f}", "100", rate >= 100)


@pytest.mark.parametrize("members", [3, 1])
def test_exact_mode(members, report, workloads):
    train, dev, _ = treebank("ptb-sample")
    grammar = grammar_for("ptb-sample", Settings.model, train, dev)
    del grammar.members[members:]
    pruned, exact = (scored(grammar, dev, pruning) for pruning in (Pruning(), None))
    work, target = f"`grammar parse --exact`, {members} of 3 members", 50 * workloads.target_scale()
    report.figure(
        f"{work}, sentences a CPU-second", f"{exact[2]:.1f}", f"{target:.1f}", exact[2] >= target
    )
    lost = exact[1].all.f1 - pruned[1].all.f1
    print(f"\ndev F1 {pruned[0].all.f1:.2f}, and {exact[0].all.f1:.2f} in exact mode")
    work += ", dev F1 above the pruned"
    report.printed_only.figure(work, f"{lost:.2f}", "0.1 at most", lost <= 0.1)


def test_exact_mode_on_random_rules(timed, report, workloads):
    grammar = Grammar.from_rules(random_rules()).to(workloads.device)
    rng, count = random.Random(0), workloads.size(50, 5000)
    sentences = [rng.choices(WORDS, k=round(rng.triangular(4, 40, 22))) for _ in range(count)]
    grammar.parse(sentences[:3], pruning=None)
    spent, parses = timed(lambda: grammar.decode(sentences, pruning=None))
    assert not any(parse.last_resort for parse in parses)
    target = 5000 if workloads.device.type == "cuda" else 0
    work = "`Grammar.decode`, exact, random rules with K = 4, sentences a second"
    report.figure(work, f"{count / spent:.1f}", str(target or ""), count / spent >= target)


@pytest.mark.parametrize("count", [3, 2000])
def test_command(timed, report, tmp_path, count):
    train, dev, test = treebank("ptb-sample")
    grammar = grammar_for("ptb-sample", Settings.model, train, dev)
    sentences = [tree.words for tree in islice(cycle(test), count)]
    command = ["grammar", "parse", model_folder(f"ptb-sample-{Settings.model}")]
    time_command(timed, report, tmp_path, command, "WSJ", sentences, grammar.parse)


def test_eval_command(timed, report, tmp_path):
    trees, file = treebank("craft")[0], tmp_path / "gold.mrg"
    file.write_text("".join(f"{tree}\n" for tree in trees), "utf-8")
    ours, _ = timed(lambda: treeproj("eval", file, file, "--params", "collins"))
    theirs = seconds(lambda: evalb(trees, trees))
    work = f"`treeproj eval --params collins`, {len(trees):,} trees"
    report.speed(work, ours, "`evalb` on trees in memory", theirs)


@needs_data
def test_craft(report):
    train, dev, test = treebank("craft")
    grammar = grammar_for("craft", Settings.model, train, dev)
    print_row("dev", *scored(grammar, dev, Pruning()))
    usual, whole, speed = scored(grammar, test, Pruning())
    print_row("test", usual, whole, speed)
    f1, peer, work = (
        usual.short.f1,
        BERKELEY["craft"],
        "`grammar parse`, CRAFT, test F1 up to 40 words",
    )
    report.printed_only.figure(work, f"{f1:.2f}", "above", f1 > peer, "Berkeley", str(peer))
