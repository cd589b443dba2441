import json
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
    path = tmp_path_factory.mktemp("model")
    transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(path)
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


def test_trees_come_in_input_order_and_read_back(run, folder):
    code, out, err = run(TEXT * 20, "--threshold", "1")
    expected = tp.Projector.from_pretrained(folder).project(TEXT.splitlines() * 20, 1)
    assert not code
    assert list(map(tp.Tree.from_string, out.splitlines())) == [result.tree for result in expected]
    assert float(err.split("t_score (split): ")[1]) == pytest.approx(tp.t_score(expected), rel=1e-3)


def test_untidy_text_gives_the_same_trees_and_json_keeps_the_lines(run):
    untidy = "\ufeffthe  kettle\tsang \r\n\r\ncall\u00a0f(x) now\r\nowls\r\n \r\na ( b ) c"
    assert run(untidy)[1] == run(TEXT)[1]
    assert run(TEXT.encode("utf-16"), "--encoding", "utf-16")[1] == run(TEXT)[1]
    records = [json.loads(line) for line in run(untidy, "--json")[1].splitlines()]
    assert [record["line"] for record in records] == [1, 3, 4, 6]
    assert [record["words"] for record in records] == [line.split() for line in TEXT.splitlines()]
    assert records[2] | {"tree": "(X owls)", "score": 0, "score_kind": "split"} == records[2]


def test_gold_trees_add_t_parseval_and_the_baselines(run):
    _, out, _ = run("a b c d e\nf g h i\n")
    _, again, err = run(out, name="gold.trees")
    assert again == out
    assert "gold right-binarised): 100.00" in err
    assert "baselines: left " in err


def test_a_bad_sentence_is_named_before_any_output(run):
    long = "a b\n\n" + "a " * 39 + "\nc d\n"
    code, out, _ = run(long)
    assert "input.txt, line 3: it has 41 tokens, and the model has 40 positions" in code
    assert not out
    code, out, err = run(long, "--skip-long")
    assert (code or 0, out) == (0, "(X a b)\n(X c d)\n")
    assert "skipped input.txt, line 3" in err
    assert "decoder must be one of" in run(TEXT, "--decoder", "best")[0]
    assert "threshold must be from 0 to 3" in run(TEXT, "--threshold", "4")[0]
