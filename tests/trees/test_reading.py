import gzip
import io

import conllu
import nltk
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared_data import DATA, needs_data
from tests.trees.strategies import seeded
from treeproj_fast.trees import (
    MAX_DEPTH,
    MAX_WORDS,
    ConlluSentence,
    Text,
    Tree,
    read_conllu,
    read_sentences,
    read_trees,
    source,
)

CAT = "(S (NP (DT the) (NN cat)) (VP (VBD sat)))"
CAT_TREE = Tree(
    ["the", "cat", "sat"], [("S", 0, 2), ("NP", 0, 1), ("VP", 2, 2)], ["DT", "NN", "VBD"]
)
REST = "\t_" * 8
CONLLU = f"# id = 1\n1-2\tdu{REST}\n1\tde{REST}\n2\tle{REST}\n2.1\tx{REST}\n\n\n1\t10 000{REST}\n\n"


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "a b\nc d\n",
        "\ufeffa b\r\nc d",
        "a b\rc d\r",
        " a  b \nc\td\n\n \n",
        "a\xa0b\nc\u2028d\n",
    ],
)
def test_untidy_text(save, text):
    assert read_sentences(save("s.txt", text)) == [(("a", "b"), 1, None), (("c", "d"), 2, None)]


def test_lines_are_numbered_as_in_the_file(save):
    assert [s.line for s in read_sentences(save("s.txt", "\na\n\n\nb"))] == [2, 5]
    assert [s.line for s in read_sentences(save("s.mrg", "\n(X a\nb)\n(X c)"))] == [2, 4]
    assert [s.line for s in read_sentences(save("s.conllu", CONLLU))] == [3, 8]


def test_format_comes_from_the_suffix_or_the_caller(save, monkeypatch):
    assert read_sentences(save("s.MRG.gz", gzip.compress(CAT.encode())))[0].tree == CAT_TREE
    assert read_sentences(save("s.txt", "( a -RRB-"))[0].words == ("(", "a", ")")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CAT.encode())))
    assert read_sentences("-", format="trees")[0].tree == CAT_TREE
    with pytest.raises(ValueError, match="unknown format 'xml'"):
        read_sentences("-", format="xml")
    with pytest.raises(ValueError, match="not a whole gzip file"):
        read_sentences(save("cut.gz", gzip.compress(b"a b c")[:-6]))


def test_a_line_end_or_a_character_may_straddle_two_reads(save, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_BYTES", 3)
    for encoding in ("utf-8", "utf-16"):
        path = save("s.txt", "ab\r\n我们 c\r\r\nd".encode(encoding))
        assert source.read_lines(path, encoding) == ["ab", "我们 c", "", "d"]
    with pytest.raises(ValueError, match="line 4: not utf-8"):
        source.read_lines(save("s.txt", b"a\nbb\nc\nd\xe9"))


def test_unsegmented_text_is_pointed_out_once_or_read_by_characters(save):
    path = save("s.txt", "我们 今天 去 。\n谢谢\n我们去Oslo。\n他们今天来\n")
    with pytest.warns(UserWarning, match="s.txt, line 3: .*'characters'") as caught:
        read_sentences(path)
    assert len(caught) == 1
    words = read_sentences(path, format="characters")[2].words
    assert (words, words.text) == (("我", "们", "去", "Oslo", "。"), "我们去Oslo。")


def test_conllu_is_read_as_it_was_written(save):
    rows = ["1 It _", "2-3 isn't _", "2 is _", "3 n't _", "3.1 x _", "4-5 du A=b|SpaceAfter=No"]
    rows += ["4 de _", "5 le _", "6 . SpaceAfter=No", "", "1 a _", "2 b SpaceAfter=No"]
    lines = [row and ("{}\t{}" + "\t_" * 7 + "\t{}").format(*row.split()) for row in rows]
    written, spaced = (s.words for s in read_sentences(save("s.conllu", "\n".join(lines))))
    offsets = [(0, 2), (3, 5), (5, 8), (9, 11), (9, 11), (11, 12)]
    assert written == Text("It isn't du.", offsets, ["It", "is", "n't", "de", "le", "."])
    assert type(spaced) is tuple


def test_another_encoding_is_named_and_can_be_read(save):
    path = save("s.txt", "a\ncafé".encode("cp1252"))
    with pytest.raises(ValueError, match=r"s.txt, line 2: not utf-8.*--encoding"):
        read_sentences(path)
    assert read_sentences(path, "cp1252")[1].words == ("café",)
    with pytest.raises(ValueError, match="unknown encoding"):
        read_sentences(path, "nonsense")


@pytest.mark.parametrize(
    "text",
    [
        f"( {CAT} )",
        f"({CAT})",
        f"(ROOT {CAT})",
        f"( (TOP {CAT}))",
        f"*x* Copyright (C) 1995 *x*\nA treebank (v2)\n\n{CAT}\n# the end",
        "\ufeff" + CAT.replace(" ", "\r\n\t"),
        CAT.replace(" ", "\xa0"),
        CAT.replace("(", "( ").replace(")", " )"),
        "(S(NP(DT the)(NN cat))(VP(VBD sat)))",
        "(S=2 (NP-SBJ-1 (DT the) (NN cat)) (VP (VBD sat) (S (NP (-NONE- *-1)))))",
    ],
)
def test_treebank_styles(save, text):
    assert read_trees(save("t.mrg", text)) == [CAT_TREE]


def test_tags_are_told_tree_by_tree(save):
    text = f"(X word) (NN word)\n(X (X a b) (X c d))\n{CAT}\n(S (NP a) b)\n(NP (NN a\u200ab) (X c))"
    tags = [tree.tags for tree in read_trees(save("t.mrg", text))]
    assert tags == [None, ("NN",), None, CAT_TREE.tags, None, ("NN", "X")]


def test_an_outer_bracket_stays_when_it_joins_several_nodes():
    assert str(Tree.from_string("( (NP (NN a)) (. .))")) == "(ROOT (NP (NN a)) (. .))"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CAT}\n{CAT[:-1]}\n{CAT}", "line 2: .*lacks"),
        (f"{CAT}\n{CAT})", "line 2: one '.' too many"),
        (f"{CAT}\nstray", "line 2: 'stray' is outside"),
        (f"X a b)\n{CAT}", "line 1: 'X' is outside"),
        ("\nthe cat sat", "line 2: expected a bracketed tree"),
        ("((the cat) sat)", "line 1: a bracket has no label"),
        ("(S\n(NN a)\n(cat))", r"line 3: \(cat\) is empty"),
        ("(S (-NONE- *))", "line 1: the tree has no words"),
    ],
)
def test_malformed_trees_give_file_and_line(save, text, message):
    with pytest.raises(ValueError, match=f"t.mrg, {message}"):
        read_trees(save("t.mrg", text))


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from(["(", "(X ", "(ROOT ", "(-NONE- ", "(N a)", ")", ")", "a ", "\n"])))
def test_any_text_gives_a_sound_tree_or_a_value_error(pieces):
    text = "(" + "".join(pieces)
    try:
        tree = Tree.from_string(text + ")" * (text.count("(") - text.count(")")))
    except ValueError:
        return
    assert Tree(tree.words, tree.brackets, tree.tags) == tree
    assert Tree.from_string(str(tree)).words == tree.words


def test_limits(save):
    path = save("s.txt", "w " * MAX_WORDS + "\n" + "w " * (MAX_WORDS + 1) + "\nw")
    with pytest.raises(ValueError, match=f"line 2: .* the limit is {MAX_WORDS}"):
        read_sentences(path)
    skipped = []
    assert [s.line for s in read_sentences(path, on_skip=skipped.append)] == [1, 3]
    assert len(skipped) == 1 and "s.txt, line 2" in skipped[0]
    chains = "\n".join("(S " * n + "a b" + ")" * n for n in (MAX_DEPTH, MAX_DEPTH + 1))
    with pytest.raises(ValueError, match="line 2: the tree is deeper"):
        read_trees(save("t.mrg", chains))


def test_conllu_keeps_every_other_line_and_column(save):
    text = CONLLU + "# the end\n\n"
    sentences = read_conllu(save("s.conllu", "\ufeff" + text.replace("\n", "\r\n")))
    assert [sentence.words for sentence in sentences] == [("de", "le"), ("10 000",)]
    assert "".join(map(str, sentences)) == text
    tagged = sentences[0].with_column("upos", ["ADP", "DET"])
    expected = text.replace("de\t_\t_", "de\t_\tADP").replace("le\t_\t_", "le\t_\tDET")
    assert f"{tagged}{sentences[1]}" == expected
    assert str(ConlluSentence.from_words(["a"])) == f"1\ta{REST}\n\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [("2 b _", "10 tab-separated"), (f"1\tb{REST}", "blank line missing"), (f"2\t{REST}", "FORM")],
)
def test_malformed_conllu_gives_file_and_line(save, row, message):
    with pytest.raises(ValueError, match=f"s.conllu, line 2: .*{message}"):
        read_sentences(save("s.conllu", f"1\ta{REST}\n{row}"))


@needs_data
def test_a_real_conllu_file_reads_as_the_conllu_package_reads_it():
    path = DATA / "ud-1.4" / "de-ud-dev.conllu"
    text, sentences = path.read_text(encoding="utf-8"), read_conllu(path)
    expected = [[t["form"] for t in s if isinstance(t["id"], int)] for s in conllu.parse(text)]
    assert [list(sentence.words) for sentence in sentences] == expected
    assert "".join(map(str, sentences)) == text


@needs_data
def test_a_real_treebank_reads_as_nltk_reads_it():
    path = DATA / "ptb-sample" / "dev.mrg"
    references = nltk.Tree.fromstring(f"(FILE {path.read_text(encoding='utf-8')})")
    expected = [[tag for _, tag in tree.pos() if tag != "-NONE-"] for tree in references]
    assert [list(tree.tags) for tree in read_trees(path)] == expected
