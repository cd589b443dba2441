import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shared_data import DATA, needs_data
from treeproj_fast.cli.main import main
from treeproj_fast.trees import evalb, read_sentences
from treeproj_fast.trees.pairing import read_parses

GOLD = "( (S (NP (DT the) (NN cat))\n (VP (VBD sat))) )\n(S (NN it) (VP (VBD ran) (RB off)))\n"
TEST = "(X (X the cat) sat)\n(X (X it ran) off)\n"
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def evaluate(test, *options, gold=GOLD):
        monkeypatch.chdir(tmp_path)
        Path("gold").write_text(gold)
        if test is not None:
            Path("test").write_text(test)
        monkeypatch.setattr(sys, "argv", ["treeproj", "eval", "gold", "test", *options])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return evaluate


def test_the_score_names_its_convention(run):
    code, out, _ = run(TEST, "--baselines")
    assert not code
    assert out.startswith("F1 75.00, precision 75.00, recall 75.00 on 2 sentences; t_parseval")
    assert "left baseline: F1 75.00 (t_parseval)" in out
    record = json.loads(run(TEST, "--no-root", "--json")[1])
    assert (record["f1"], record["convention"]["root"]) == (50, False)


def test_by_default_both_conventions_stand_beside_their_baselines(run):
    record = json.loads(run(TEST * 20, "--json", gold=GOLD * 20)[1])
    for own, f1 in ((record, 75), (record["also"]["sentence"], 50)):
        low, high = own["intervals"]["f1"]
        assert f1 - 20 < low < own["f1"] == f1 < high < f1 + 20
        assert own["baselines"]["left"] == f1
        assert own["rivals"]["left"]["difference"] == {"value": 0, "low": 0, "high": 0, "p": 1}
    assert run(TEST)[1].count("right baseline") == 2
    assert len(run(TEST, "--convention", "corpus", "--no-baselines")[1].splitlines()) == 2


def test_one_short_sentence_has_no_interval(run):
    assert "no sentence has a bracket to score" in run("(X a b)", gold="(S a b)")[1]
    assert json.loads(run("(X a b)", "--json", gold="(S a b)")[1])["intervals"]["f1"] == [None] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [(("--convention", "corpus"), 50), (("--params", "collins"), 100 - 100 * 2 * 4 / (5 + 6))],
)
def test_against_is_a_paired_test(run, tmp_path, options, expected):
    worse = GOLD.replace("(NN it) (VP (VBD ran)", "(VP (NN it) (VBD ran)) (ADVP")
    (tmp_path / "other").write_text(worse * 20)
    arguments = GOLD * 20, "--against", "other", *options
    found = json.loads(run(*arguments, "--json", gold=GOLD * 20)[1])["rivals"]["against"]
    assert found["f1"]["value"] == pytest.approx(100 - expected)
    assert 0 < found["difference"]["low"] < expected < found["difference"]["high"]
    assert re.search(rf"against +\+{expected:.2f} .*p < 0.001", run(*arguments, gold=GOLD * 20)[1])
    assert "other, line 4: this tree has no counterpart" in run(GOLD, *arguments[1:])[0]


def test_a_labelled_pair_is_of_the_sentences_that_both_files_parse(run, tmp_path):
    (tmp_path / "other").write_text(f"(())\n{GOLD.splitlines()[2]}\n")
    _, out, err = run(GOLD, "--params", "collins", "--against", "other")
    assert err == "left out other, line 1: no parse\n"
    assert "against: F1 100.00 (the 1 sentences scored in both)" in out


def test_recall_by_label_and_length(run, tmp_path):
    gold = "(S (NP (D a) (N b)) (S (VP (V c) (NP (N d)))) (. .))\n" * 600
    test = "(S (VP (D a) (N b)) (S (V c) (N d)) (. .))\n" * 300
    test += "(S (D a) (NP (N b) (VP (V c) (NP (N d)))) (. .))\n" * 300

    def tables(*options):
        record = json.loads(run(test, "--by-label", "--json", *options, gold=gold)[1])
        return [
            {name: (row["gold"], row["recall"]["value"]) for name, row in record[table].items()}
            for table in ("by_label", "by_length")
        ]

    assert tables("--convention", "corpus") == [
        {"NP": (600, 50), "S": (600, 100), "VP": (600, 100)},
        {"2": (1200, 75)},
    ]
    assert tables("--params", "collins") == [
        {"NP": (1200, 25), "S": (1200, 75), "VP": (600, 50)},
        {"1": (600, 50), "2": (1800, pytest.approx(100 / 3)), "4": (600, 100)},
    ]
    out = run(test, "--by-label", "--params", "collins", "--against", "gold", gold=gold)[1]
    assert re.search(r"\nVP +600 +50.00 \[4.*100.00 .*-50.00 \[-5.*p < 0.001", out)


@pytest.mark.parametrize("options", [(), ("--params", "collins")])
@pytest.mark.parametrize(
    ("test", "message"),
    [
        (TEST.replace("ran", "run"), "test, line 2: word 2 is 'run', but 'ran'"),
        (TEST.split("\n")[0], "gold, line 3: this tree has no counterpart"),
        (TEST.split("\n")[1], "test, line 1: word 1 is 'it'"),
        (TEST + "(X more)", "test, line 3: this tree has no counterpart"),
        ("", "gold, line 1: this tree has no counterpart"),
        (None, "test: No such file"),
    ],
)
def test_files_that_differ_give_a_line_and_no_score(run, test, message, options):
    code, out, _ = run(test, *options)
    assert code.startswith(f"treeproj: error: {message}")
    assert not out


@pytest.mark.parametrize("options", [(), ("--params", "collins")])
def test_long_sentences_are_refused_or_skipped(run, options):
    long = f"(X {'w ' * 513})\n"
    assert "gold, line 1: the sentence has 513" in run(TEST, *options, gold=long + GOLD)[0]
    for test in (TEST, long + TEST):
        _, out, err = run(test, *options, "--skip-long", gold=long + GOLD)
        assert err.startswith("skipped gold, line 1")
        assert out == run(TEST, *options)[1]


@pytest.mark.parametrize("failure", ["", "(())"])
def test_a_failed_parse_is_listed(run, failure):
    test = f"{failure}\n{GOLD.splitlines()[2]}\n\n"
    _, out, err = run(test, "--params", "collins", "--json")
    assert err == "left out test, line 1: no parse\n"
    assert json.loads(out)["all"]["recall"] == 100
    out = run(test, "--params", "collins", "--keep-all", "--json")[1]
    assert json.loads(out)["all"]["recall"] == 40


@pytest.mark.parametrize(
    "options",
    [["--keep-all"], ["--params", "collins", "--no-root"], ["--convention", "x"], ["--level", "x"]],
)
def test_options_that_make_no_sense_are_refused(run, options):
    assert run(TEST, *options)[0].startswith("treeproj: error: ")


@needs_data
def test_evalbs_sample_report(run):
    gold, test, params, report = (DATA / f"evalb/sample.{s}" for s in ("gld", "tst", "prm", "rsl"))
    table, summary = report.read_text().split("=== Summary ===")
    record = json.loads(
        run(test.read_text(), "--params", str(params), "--json", gold=gold.read_text())[1]
    )
    ours = [value for part in ("all", "short") for k, value in record[part].items() if k != "f1"]
    assert [round(v, 2) for v in ours] == list(map(float, re.findall(r"= +([\d.]+)", summary)))

    sentences = read_sentences(gold, format="trees")
    parses = [found.tree for found in read_parses(test).one_for_each(sentences, gold, test)]
    rows = evalb([sentence.tree for sentence in sentences], parses, params).rows
    for row, line in zip(rows, table.splitlines()[3:27], strict=True):
        _, length, status, _, _, *counts, _, tags, _ = map(float, line.split())
        assert (row.length, row.status) == (length, ["valid", "error", "skipped"][int(status)])
        assert [*row.counts, row.crossing, row.correct_tags] == [*counts, tags]


def python(*arguments, **streams):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY, stderr=subprocess.PIPE, text=True, **streams)


def test_an_error_is_one_line_on_stderr():
    done = python("-m", "treeproj_fast", "eval", "-", "-", input="(S a")
    assert done.returncode == 1
    assert done.stderr == "treeproj: error: stdin, line 1: the tree that starts here lacks a ')'\n"


def test_a_closed_pipe_is_quiet(tmp_path):
    path = tmp_path / "t"
    path.write_text(TEST)
    reader, writer = os.pipe()
    os.close(reader)
    done = python("-m", "treeproj_fast", "eval", path, path, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def test_eval_imports_no_torch(tmp_path):
    path = tmp_path / "t"
    path.write_text(TEST)
    done = python("-X", "importtime", "-m", "treeproj_fast", "eval", path, path)
    assert "numpy" in done.stderr
    assert "torch" not in done.stderr


def test_nothing_is_still_frozen_at_the_exit():
    done = python(
        "-c",
        "import atexit, gc, sys; from treeproj_fast.cli.options import starting_up\n"
        "atexit.register(lambda: print(gc.get_freeze_count(), file=sys.stderr))\n"
        "with starting_up(): pass",
    )
    assert done.stderr == "0\n"


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "treeproj_fast", "--help", stdout=subprocess.PIPE)
    assert "eval" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "nltk", "transformers", "rich"}


@pytest.mark.parametrize("broken", ["", "(S (NN e) (VBD\n"])
def test_skip_bad_passes_over_broken_trees_but_not_over_failed_parses(run, broken):
    gold = [f"(S (NN {word}) (VBD ran))\n" for word in "abcde"]
    test = "".join([gold[0], "(())\n", *gold[2:4], broken or gold[4]])
    options = "--params", "collins", "--skip-bad", "--keep-all", "--json"
    scores = json.loads(run(test, *options, gold="".join(gold))[1])["all"]
    assert (scores["valid"], scores["recall"]) == ((4, 75) if broken else (5, 80))
