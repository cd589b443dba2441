"""``treeproj grammar`` and ``treeproj tagger``, on files as users have them."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.grammar import toy
from treeproj_fast.cli.main import main
from treeproj_fast.grammar import Settings, train_grammar, train_tagger
from treeproj_fast.trees import ConlluSentence, Tree

QUICK = ["--members", "1", "--epochs", "3", "--batch", "8"]
TREES = [*toy.treebank(60), Tree.from_string("(NP (PRP she))")]
CONLLU = (
    "# sent_id = 1\n"
    "1-2\tsheput\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "1\tshe\tshe\t{}\tx\tCase=Nom\t2\tnsubj\t_\t_\n"
    "2\tput\tput\t{}\tx\t_\t0\troot\t_\t_\n"
    "2.1\tput\t_\t_\t_\t_\t_\t_\t2:conj\t_\n"
    "3\tthe\tthe\t{}\tx\t_\t4\tdet\t_\t_\n"
    "4\tbig bader\t_\t{}\tx\t_\t2\tobj\t_\tSpaceAfter=No\n\n"
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.mrg").write_text("".join(f"( {tree} )\n" for tree in TREES))

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["treeproj", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


def test_train_then_parse(run):
    code, _, log = run("grammar", "train", "train.mrg", "--dev", "train.mrg", "--out", "g", *QUICK)
    assert code == 0 and "epoch 3/3" in log and "dev F1 100.00" in log
    lines = [" ".join(TREES[0].words), "call f(x) ( now )", "she", "λ 你好 🙂"]
    Path("in.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    for options in ([], ["--exact"], ["--k-best", "5", "--component-cutoff", "0.001"]):
        code, out, _ = run("grammar", "parse", "g", "in.txt", *options)
        assert code == 0 and out.startswith(f"(ROOT {TREES[0]})\n")
        assert [" ".join(Tree.from_string(line).words) for line in out.splitlines()] == lines
        assert out.splitlines()[2] == "(ROOT (NP (PRP she)))"
    records = [
        json.loads(line)
        for line in run("grammar", "parse", "g", "in.txt", "--json")[1].splitlines()
    ]
    assert [record["line"] for record in records] == [1, 3, 5, 7]


def test_a_last_resort_is_reported_with_its_line(run):
    Path("pairs.mrg").write_text("(S (A a) (B b))\n")
    assert run("grammar", "train", "pairs.mrg", "--out", "g", *QUICK)[0] == 0
    Path("in.txt").write_text("a b\na b b\n")
    code, out, log = run("grammar", "parse", "g", "in.txt")
    assert (code, out) == (0, "(ROOT (S (A a) (B b)))\n(ROOT (S (A a) (B b) (B b)))\n")
    assert "in.txt, line 2: the grammar has no parse" in log and "line 1" not in log


def test_an_underivable_tree_is_reported_with_its_line(run):
    Path("deep.mrg").write_text("(S (A a) (B b))\n\n(S (C (D (E (A a)))) (B b))\n")
    code, _, log = run("grammar", "train", "deep.mrg", "--out", "g", "--model", "pcfg")
    assert code == 0 and "left out 1 of 2 trees" in log and "deep.mrg, line 3" in log


def test_tagging_changes_one_column(run):
    rows = [ConlluSentence.from_words(t.words).with_column("upos", t.tags) for t in TREES]
    Path("train.conllu").write_text("".join(map(str, rows)))
    assert (
        run("tagger", "train", "train.conllu", "--dev", "train.mrg", "--out", "t", *QUICK)[0] == 0
    )
    Path("in.conllu").write_text(CONLLU.format(*"_X__"))
    for options in ([], ["--exact"]):
        out = run("tagger", "tag", "t", "in.conllu", *options)[1]
        assert out == CONLLU.format("PRP", "VBD", "DT", "NN")
    Path("in.txt").write_text(" ".join(TREES[0].words))
    assert run("tagger", "tag", "t", "in.txt")[1] == str(rows[0])


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("a.mrg", "(S (A a))\n(S (A a)))\n", ["grammar"], "a.mrg, line 2"),
        (
            "a.mrg",
            "(S (A a))\n(S (A a) b)\n(S (A a))",
            ["grammar"],
            "a.mrg, line 2 has a word with no",
        ),
        ("a.mrg", "\n", ["grammar"], "a.mrg holds no tree"),
        ("a.mrg", "(S (A a))", ["grammar", "--model", "hmm"], "unknown model 'hmm'; choose"),
        ("a.mrg", "(S (A a))", ["grammar", "--components", "0"], "components must be from 1"),
        ("a.mrg", "(X a b)", ["tagger"], "a.mrg, line 1: the tree has no tags"),
        ("a.txt", "a b", ["tagger"], "plain text, which has no tags"),
        ("a.conllu", CONLLU.format(*"XX_X"), ["tagger"], "line 6: the UPOS column has no tag"),
        ("a.conllu", "# c\n1\tshe\tPRON\n", ["tagger"], "a.conllu, line 2: a CoNLL-U line has 10"),
    ],
)
def test_bad_training_input_is_named(run, name, text, arguments, message):
    Path(name).write_text(text)
    code, out, _ = run(arguments[0], "train", name, "--out", "model", *arguments[1:])
    assert message in code and not out and not Path("model").exists()


def test_a_folder_without_a_model_is_named(run):
    assert "holds no grammar" in run("grammar", "parse", ".", "train.mrg")[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, quick = tmp_path_factory.mktemp("models"), Settings(members=2, epochs=2, batch=8)
    quoted = "(S (`` ``) (NP (NP (PRP she) (POS 's)) (NN up-beat)) ('' '') (VP (VBD put)) (. .))"
    trees = [*TREES, *[Tree.from_string(quoted)] * 4]
    train_grammar(trees, None, quick, out=folder / "g")
    train_tagger(toy.tagged(trees), None, quick, out=folder / "t")
    return ["grammar", "parse", str(folder / "g")], ["tagger", "tag", str(folder / "t")]


def records(result):
    assert result[0] == 0, result
    return list(map(json.loads, result[1].splitlines()))


def test_the_users_spelling_is_understood_and_kept(run, models):
    Path("in.txt").write_text("“ she ’s up‑beat ” put .", "utf-8")
    expected = "(S (`` “) (NP (NP (PRP she) (POS ’s)) (NN up‑beat)) ('' ”) (VP (VBD put)) (. .))"
    assert run(*models[0], "in.txt")[1] == f"(ROOT {expected})\n"
    (found,) = records(run(*models[1], "in.txt", "--json"))
    assert tuple(found["tags"]) == Tree.from_string(expected).tags
    assert all(0.5 < posterior <= 1 for posterior in found["posteriors"])


def test_raw_text_keeps_its_offsets(run, models):
    pytest.importorskip("spacy")
    text = '"she\'s up-beat" put. She put the bader on a kiper.\n\n  she'
    Path("in.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    for command in models:
        assert "line 1" in (log := run(*command, "in.txt")[2]) and "--raw" in log
        found = records(run(*command, "in.txt", "--raw", "--json"))
        assert [(each["line"], len(each["words"])) for each in found] == [(1, 7), (1, 8), (3, 1)]
        for each in found:
            assert each["words"] == [text[start:end] for start, end in each["offsets"]]
    rows = run(*models[1], "in.txt", "--raw")[1].splitlines()
    assert rows[0] == '# text = "she\'s up-beat" put.'
    assert rows[2] == "2\tshe\t_\tPRP\t_\t_\t_\t_\t_\tSpaceAfter=No|TokenRange=1:4"
    assert run(*models[0], "in.txt", "--raw", "--keep-lines")[1].count("\n") == 3


def test_output_stays_aligned(run, models):
    Path("in.txt").write_text(f"\nshe\n \n{'w ' * 513}\nshe\n\n")
    she = "(ROOT (NP (PRP she)))"
    assert run(*models[0], "in.txt", "--keep-lines", "--skip-long")[1] == f"\n{she}\n\n\n{she}\n\n"
    Path("in.mrg").write_text("(X she)\n(X she\n\n(X she)\n")
    assert "line 2" in run(*models[0], "in.mrg")[0]
    _, out, log = run(*models[0], "in.mrg", "--keep-lines", "--skip-bad")
    assert out == f"{she}\n\n\n{she}\n" and "skipped in.mrg, line 2" in log


def test_a_file_with_no_sentence_is_an_error(run, models):
    Path("in.txt").write_text("\n \n")
    Path("in.conllu").write_text("# nothing\n")
    for command in models:
        assert all("holds no sentence" in run(*command, f"in.{s}")[0] for s in ("txt", "conllu"))


def test_a_line_on_stdin_is_answered_before_the_next_is_read(run, models, monkeypatch, capsys):
    class Pipe:
        def seekable(self):
            return False

        def read1(self, size):
            answers.append(capsys.readouterr().out)
            return b"she\n" * (len(answers) < 3)

    for command in models:
        answers = []
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=Pipe()))
        assert run(*command, "-")[0] == 0
        assert [answer.count("PRP") for answer in answers] == [0, 1, 1]


def test_top_parses_and_what_the_input_gives(run, models):
    Path("in.mrg").write_text("(X she put (X the bader on a kiper))")
    (free,) = records(run(*models[0], "in.mrg", "--json", "--top", "2"))
    (bound,) = records(run(*models[0], "in.mrg", "--json", "--use-brackets"))
    assert [parse["tree"] for parse in free["parses"]] == [free["tree"], bound["tree"]]
    assert ["NP", 2, 6, pytest.approx(1)] in bound["brackets"]
    assert "line 1: the tree has no tags" in run(*models[0], "in.mrg", "--use-tags")[0]
    Path("in.mrg").write_text("(S (DT she) (NN put) (VBD the) (DT a) (NN on) (IN a) (PRP x))")
    assert "(NP (DT she) (NN put)) (VP (VBD the)" in run(*models[0], "in.mrg", "--use-tags")[1]
    Path("in.conllu").write_text(CONLLU.format("PRP", "_", "_", "JJ"))
    assert "(JJ big_bader)" in run(*models[0], "in.conllu", "--use-tags")[1]


def test_function_tags_and_a_root_with_two_children_are_learnt(run):
    clause = "(S (NP-SBJ-1 (N she)) (VP (V left) (NP-TMP (N today))))"
    Path("f.mrg").write_text(f"( {clause} {clause} )")
    assert (
        run("grammar", "train", "f.mrg", "--out", "g", "--function-tags", "--model", "pcfg")[0] == 0
    )
    Path("out.mrg").write_text(out := run("grammar", "parse", "g", "f.mrg")[1])
    assert out == f"(ROOT {clause} {clause})\n".replace("-1", "")
    Path("other.mrg").write_text(out.replace("TMP", "OBJ"))
    for options, f1 in ([], 100), (["--function-tags"], 75):
        (found,) = records(
            run("eval", "f.mrg", "other.mrg", "--params", "collins", "--json", *options)
        )
        assert found["all"]["f1"] == f1


def test_eval_scores_tags(run):
    Path("gold.conllu").write_text(CONLLU.format(*"ABCC") + CONLLU.format(*"AAAA"))
    Path("test").write_text(CONLLU.format(*"ABCA") + CONLLU.format(*"AAAA"))
    options = "--tags", "--json", "--by-label", "--against", "gold.conllu"
    (found,) = records(run("eval", "gold.conllu", "test", *options))
    assert (found["accuracy"], found["sentence_accuracy"]) == (87.5, 50)
    assert found["against"]["accuracy"]["difference"]["value"] == -12.5
    assert found["by_label"]["C"]["recall"]["value"] == 50


def test_eval_leaves_out_the_counterpart_of_a_broken_tree(run):
    Path("gold.mrg").write_text(f"{TREES[0]}\n{TREES[1]})\n{TREES[2]}\n")
    Path("test.mrg").write_text("".join(f"{tree}\n" for tree in TREES[:3]))
    (found,) = records(run("eval", "gold.mrg", "test.mrg", "--skip-bad", "--json"))
    assert found["sentences"] == 2


def test_a_model_loads_by_its_hub_name(run, models, monkeypatch):
    asked = []
    folder = models[0][2]
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or folder
    )
    Path("in.txt").write_text("she")
    assert run("grammar", "parse", "lab/parser", "in.txt")[1] == "(ROOT (NP (PRP she)))\n"
    Path("lab").mkdir()
    assert "no folder lab/parser" in run("grammar", "parse", "lab/parser", "in.txt")[0]
    assert asked == ["lab/parser"]


def test_learnt_components_and_the_page(run):
    options = ["--model", "gm-lveg-f", "--dimensions", "2", "--no-span-model", *QUICK]
    assert (
        run("grammar", "train", "train.mrg", "--out", "g", "--components", "auto", *options)[0] == 0
    )
    assert run("grammar", "show", "g", "--out", "a/page.html", "--sentence", "she put it")[0] == 0
    assert "she put it" in Path("a/page.html").read_text("utf-8")
    assert "must end in .html" in run("grammar", "show", "g", "--out", "g/model.json")[0]
    assert "or auto" in run("grammar", "train", "train.mrg", "--out", "h", "--components", "x")[0]
