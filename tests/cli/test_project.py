import io
import json
import re
import sys

import pytest

import treeproj_fast as tp
from tests.projection import tiny
from treeproj_fast.cli.main import main

TEXT = "the kettle sang\ncall f(x) now\nowls\na ( b ) c\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz()"
    pieces = ["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]", *letters, *(f"##{c}" for c in letters)]
    pieces.append("cannot")
    path = tmp_path_factory.mktemp("model")
    tokenizer = transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    tokenizer.chat_template = "{% for m in messages %}[CLS] {{ m.content }} [SEP]{% endfor %}"
    tokenizer.save_pretrained(path)
    tiny.hugging_face("bert", max_position_embeddings=40).half().save_pretrained(path)
    return path


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    def project(content, *options, name="input.txt"):
        monkeypatch.chdir(tmp_path)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setattr(sys, "argv", ["treeproj", "project", str(folder), name, *options])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return project


def figures(summary, title):
    """The first figure after ``title``, and the ends of its interval."""
    found = re.search(r"(\S+) \[(\S+), (\S+)\]", summary[summary.index(title) :])
    return tuple(map(float, found.groups()))


def test_trees_come_in_input_order_and_read_back(run, folder):
    code, out, err = run(TEXT * 20, "--threshold", "1")
    expected = tp.Projector.from_pretrained(folder).project(TEXT.splitlines() * 20, 1)
    assert not code
    assert list(map(tp.Tree.from_string, out.splitlines())) == [result.tree for result in expected]
    summary = tp.Summary(expected)
    assert figures(err, "t_score (split)") == pytest.approx(summary.estimate("t_score"), rel=1e-3)
    assert summary.estimate("t_score").value == pytest.approx(tp.t_score(expected))


def test_untidy_text_gives_the_same_trees_and_json_keeps_the_lines(run):
    untidy = "\ufeffthe  kettle\tsang \r\n\r\ncall\u00a0f(x) now\r\nowls\r\n \r\na ( b ) c"
    assert run(untidy)[1] == run(TEXT)[1]
    assert run(TEXT.encode("utf-16"), "--encoding", "utf-16")[1] == run(TEXT)[1]
    records = [json.loads(line) for line in run(untidy, "--json")[1].splitlines()]
    assert [record["line"] for record in records] == [1, 3, 4, 6]
    assert [record["words"] for record in records] == [line.split() for line in TEXT.splitlines()]
    assert records[2] | {"tree": "(X owls)", "score": 0, "score_kind": "split"} == records[2]


def test_gold_trees_add_both_conventions_with_their_baselines(run):
    _, out, _ = run("a b c d e\nf g h i\n")
    _, again, err = run(out, name="gold.trees")
    assert again == out
    assert "gold right-binarised): 100.00" in err
    gold = list(map(tp.Tree.from_string, out.splitlines()))
    for convention, part in zip(["t_parseval", "sentence"], err.split("\nsentence (")):
        for name, score in tp.trees.baseline_scores(gold, convention).items():
            assert figures(part, f"  {name} ")[0] == pytest.approx(score.f1, abs=0.01)


def test_the_control_is_reported_beside_the_model(run, folder):
    _, out, err = run(TEXT * 5, "--control", "--seed", "2", "--json", "--score", "relative")
    projector = tp.Projector.from_pretrained(folder)
    model, control = (
        each.project(TEXT.splitlines() * 5, score="relative")
        for each in (projector, projector.untrained(2))
    )
    expected = tp.Summary(model, control=control, seed=2).difference("t_score")
    assert figures(err, "model - control") == pytest.approx(expected[:3], rel=1e-2)
    assert json.loads(out.splitlines()[3])["control"]["tree"] == str(control[3].tree)


@pytest.mark.parametrize("chat", [False, True])
def test_the_context_and_the_loading_options_reach_the_model(run, folder, chat):
    options = ["--context", "so then", "--dtype", "bfloat16", "--device-map", "cpu", "--json"]
    pytest.importorskip("accelerate")
    out = run(TEXT, *options, *["--chat"] * chat)[1]
    projector = tp.Projector.from_pretrained(folder, dtype="bfloat16")
    expected = projector.project(TEXT.splitlines(), context="so then", chat=chat)
    scores = [json.loads(line)["score"] for line in out.splitlines()]
    assert scores == pytest.approx([result.score for result in expected], abs=1e-6)


def test_conllu_words_that_share_a_token_stay_together(run):
    rows = [("i", "_"), ("can", "SpaceAfter=No"), ("not", "_"), ("\u200b", "_")]
    text = "".join(f"{n}\t{w}" + "\t_" * 7 + f"\t{misc}\n" for n, (w, misc) in enumerate(rows, 1))
    _, out, err = run(text, "--json", name="input.conllu")
    assert json.loads(out)["groups"] == [[1, 2]]
    assert "(X can not)" in out and "in 1 sentences a token joins words" in err


def test_a_line_on_stdin_is_answered_before_the_next_is_read(run, monkeypatch, capsys):
    lines, printed = [b"a b\nc", b" d\n", b""], []

    class Pipe(io.BufferedIOBase):
        def read1(self, size):
            printed.append(capsys.readouterr().out)
            return lines.pop(0)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe()))
    assert not run("", name="-")[0]
    assert printed == ["", "(X a b)\n", "(X c d)\n"]


def test_a_long_file_is_answered_before_its_end_is_read(run):
    code, out, _ = run("a b\n" * 100 + "a " * 600)
    assert "line 101" in code
    assert out and set(out.splitlines()) == {"(X a b)"}


def test_a_bad_sentence_is_named_or_skipped(run):
    long = "a b\n\n" + "a " * 39 + "\nc d\n"
    code, out, _ = run(long)
    assert "input.txt, line 3: it has 41 tokens, and the model has 40 positions" in code
    assert not out
    code, out, err = run(long, "--skip-long")
    assert (code or 0, out) == (0, "(X a b)\n(X c d)\n")
    assert "skipped input.txt, line 3" in err
    assert "decoder must be one of" in run(TEXT, "--decoder", "best")[0]
    assert "threshold must be from 0 to 3" in run(TEXT, "--threshold", "4")[0]
