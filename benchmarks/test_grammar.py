"""The default parser on the treebanks of the data folder, or on a generated one without it.

    pytest benchmarks/test_grammar.py -s --berkeley BerkeleyParser-1.7.jar

Set TREEPROJ_MODELS to a folder to keep and reuse the trained models.
"""

import random
import statistics
from functools import cache

import pytest
import torch

from benchmarks.berkeley import Berkeley
from benchmarks.commands import text_file, time_start_up, treeproj
from benchmarks.random_rules import WORDS, random_rules
from benchmarks.report import duration, seconds
from benchmarks.trained import cpu_seconds, one_thread, trained, trained_by_command
from tests.grammar import toy
from tests.shared_data import DATA, needs_data
from treeproj_fast.grammar import Grammar, Pruning, train_grammar
from treeproj_fast.grammar.parser.candidates import prune
from treeproj_fast.trees import evalb, read_trees


@cache
def treebank(name):
    if not DATA.is_dir():
        return [toy.treebank(size, seed, clauses=4) for seed, size in enumerate((1000, 100, 200))]
    return [read_trees(next((DATA / name).glob(f"{p}.mrg*"))) for p in ("train", "dev", "test")]


def by_command(corpus="ptb-sample", seed=0):
    return trained_by_command(f"{corpus}-{seed}", "grammar", corpus + "/{}.mrg*", "--seed", seed)


@cache
def default_grammar():
    if DATA.is_dir():
        return Grammar.load(by_command().folder)
    return trained("ptb-sample-0", Grammar, lambda out: train_grammar(treebank("")[0], out=out))


def scored(grammar, trees, pruning):
    """EVALB's scores, the same with no sentence left out, and the sentences a CPU-second."""
    with one_thread():
        spent, found = cpu_seconds(lambda: grammar.parse([t.words for t in trees], pruning=pruning))
    return evalb(trees, found), evalb(trees, found, keep_all=True), len(trees) / spent


def print_row(name, usual, whole, speed):
    figures = usual.short.f1, usual.short.exact_match, usual.all.f1, usual.all.exact_match
    cells = [f"{figure:.2f}" for figure in (*figures, whole.short.f1, whole.all.f1)]
    print(f"\n| {name} | {' | '.join(cells)} | {speed:.0f} |")


@pytest.fixture(scope="module")
def berkeley(pytestconfig, tmp_path_factory):
    """With the four cycles that are best on this treebank's dev set, or None with no jar."""
    if jar := pytestconfig.getoption("--berkeley"):
        return Berkeley(jar, treebank("ptb-sample")[0], 4, tmp_path_factory.mktemp("berkeley"))


@needs_data
def test_training(report, berkeley):
    (_, spent, gigabytes), (_, dev, test) = by_command(), treebank("ptb-sample")
    work, beside = "`treeproj grammar train`, ptb-sample, CPU time", ()
    if berkeley:
        report.speed(work, spent, "Berkeley", berkeley.training.cpu_seconds, 1)
        beside = "Berkeley", evalb(test, berkeley.parse([tree.words for tree in test])[0]).all.f1
    else:
        report.printed_only.figure(work, duration(spent))
    report.printed_only.figure("Its peak memory", f"{gigabytes:.2f} GB")
    print_row("dev", *scored(default_grammar(), dev, Pruning()))
    print_row("test", *(found := scored(default_grammar(), test, Pruning())))
    report.accuracy("ptb-sample, test F1", found[0].all.f1, 88.26, None, *beside)


@needs_data
def test_five_seeds(report):
    grammars = (Grammar.load(by_command(seed=seed).folder) for seed in range(5))
    found = [scored(each, treebank("ptb-sample")[2], Pruning())[0].all.f1 for each in grammars]
    print("\n", *(f"{f1:.2f}" for f1 in found))
    report.accuracy("ptb-sample, mean test F1 of five seeds", statistics.mean(found), 88.26, 87.0)


@needs_data
def test_command(report, workloads, berkeley, tmp_path):
    command, sentences = ["grammar", "parse", by_command().folder], workloads.news_trees(400)
    sentences = [tree.words for tree in sentences]
    files = [text_file(tmp_path, own) for own in (sentences[:1], sentences)]
    runs = [[treeproj(*command, file) for file in files] for _ in range(3)]
    assert runs[0][1].printed.count("\n") == len(sentences)
    one, every = (min(each.cpu_seconds for each in own) for own in zip(*runs))
    work = "`treeproj grammar parse`, 400 WSJ sentences less start-up, a CPU-second"
    beside = ("Berkeley", 399 / berkeley.parse(sentences)[1]) if berkeley else ()
    report.rate(work, 399 / (every - one), 20 * beside[1] if beside else 500, *beside)
    time_start_up(report, tmp_path, command, "import torch")


def test_the_modes_agree(report, workloads):
    grammar, dev = default_grammar(), treebank("ptb-sample")[1]
    pruned = scored(grammar, dev, Pruning())[1].all.f1
    modes = {
        "`--exact`": (None, 0.3),
        "`--k-best 200`": (Pruning(k_best=200), 1.0),
        "`--component-cutoff 0.01`": (Pruning(components=0.01), 0.3),
    }
    for name, (pruning, slack) in modes.items():
        _, whole, speed = scored(grammar, dev, pruning)
        least = pruned - slack
        report.accuracy(f"{name}, dev F1", whole.all.f1, least, least, "default pruning", pruned)
        if pruning is None:
            report.rate("`Grammar.parse`, exact, WSJ sentences a CPU-second", speed, 50)
    with torch.no_grad():
        tokens = grammar.encode([tree.words for tree in dev])
    ours, theirs = (
        sum(map(len, prune(grammar.pcfg, own, Pruning(), grammar.device))) / sum(own.lengths)
        for own in (tokens, tokens._replace(spans=None))
    )
    work, peer = "Anchored rules a word in the forest", "the PCFG alone"
    report.printed_only.figure(work, f"{ours:.1f}", "fewer", ours < theirs, peer, f"{theirs:.1f}")


@needs_data
def test_the_modes_agree_with_no_span_model(report):
    folder = trained_by_command(
        "no-spans", "grammar", "ptb-sample/{}.mrg*", "--no-span-model"
    ).folder
    grammar, dev = Grammar.load(folder), treebank("ptb-sample")[1]
    pruned = scored(grammar, dev, Pruning())[1].all.f1
    for name, pruning, slack in (
        ("`--exact`", None, 0.3),
        ("`--k-best 200`", Pruning(k_best=200), 1),
    ):
        f1, least = scored(grammar, dev, pruning)[1].all.f1, pruned - slack
        report.accuracy(f"No span model, {name}, dev F1", f1, least, least, "pruned", pruned)


def test_exact_mode_on_random_rules(timed, report, workloads):
    grammar = Grammar.from_rules(random_rules()).to(workloads.device)
    rng, count = random.Random(workloads.seed), workloads.size(50, 5000)
    sentences = [rng.choices(WORDS, k=round(rng.triangular(4, 40, 22))) for _ in range(count)]
    grammar.parse(sentences[:3], pruning=None)
    spent, parses = timed(lambda: grammar.decode(sentences, pruning=None))
    assert not any(parse.last_resort for parse in parses)
    work = "`Grammar.decode`, exact, random rules with K = 4, sentences a second"
    report.rate(work, count / spent, 5000 if workloads.device.type == "cuda" else None)


def test_eval_command(timed, report, tmp_path):
    trees, file = treebank("craft")[0], tmp_path / "gold.mrg"
    file.write_text("".join(f"{tree}\n" for tree in trees), "utf-8")
    ours, done = timed(lambda: treeproj("eval", file, file, "--params", "collins"))
    assert "100.00" in done.printed
    theirs = seconds(lambda: evalb(trees, trees))
    work = f"`treeproj eval --params collins`, {len(trees):,} trees"
    report.speed(work, ours, "`evalb` on trees in memory", theirs)


@needs_data
def test_craft(report):
    (folder, spent, gigabytes), (_, dev, test) = by_command("craft"), treebank("craft")
    grammar = Grammar.load(folder)
    print_row("dev", *scored(grammar, dev, Pruning()))
    print_row("test", *(found := scored(grammar, test, Pruning())))
    report.printed_only.figure("CRAFT, training", f"{spent:.0f} CPU-s, {gigabytes:.1f} GB")
    report.accuracy("CRAFT, test F1 up to 40 words", found[0].short.f1, 89.04, 88.3)
