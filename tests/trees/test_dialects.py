"""Treebanks in other styles than the Penn Treebank's, and broken ones."""

import io

import pytest

from treeproj_fast.trees import (
    EvalbParams,
    Tree,
    bracket_score,
    evalb,
    read_conllu,
    read_sentences,
    read_trees,
)
from treeproj_fast.trees.evalb_params import get_params

OWLS = "(S (NP (N owls)) (VP (V hunt)))"
MANY = f"{OWLS}\n" * 4
REST = "\t_" * 8


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("( (IP-MAT (NP-SBJ *exp*) (V snows)) (ID tale,7))", "(IP (V snows))"),
        (
            "( (CODE <P_1>) (ID a,1))\n\n( (IP (CP (WNP-1 0) (C 0) (NUMP *T*-1) (NUM 0))\n"
            "  (CODE {COM:x}) (NPR-N-2 Egill) (META (A b))) (ID a,2))",
            "(IP (CP (NUM 0)) (NPR-N Egill))",
        ),
        (
            "( (IP (PP;*SBJ* (N 猫) (P が)) (NP *が*) (PU *)) (ID 1))",
            "(IP (PP (N 猫) (P が)) (PU *))",
        ),
        ("(S (NP-SBJ *pro*) (V llueve) (UH *sigh*) (ID x))", "(S (V llueve) (UH *sigh*) (ID x))"),
        (
            "( (IP (N konung$-konungur) (CONJ og-og) (NPR Suður-Ey-suður-ey) (, ---)) (ID a))",
            "(IP (N konung$) (CONJ og) (NPR Suður-Ey) (, -))",
        ),
        ("(S (sn (d La el) (n luna luna)) (v salió salir))", "(S (sn (d La) (n luna)) (v salió))"),
        ("(S (NP big bears) (VP bite babies))", "(S (NP big bears) (VP bite babies))"),
        (f"/* a (draft\n*/ {OWLS} /* fine */\n/~*\nowls hunt\n*~/", OWLS),
        (
            r"(S (V wink) (NP (SYM ;\))) (SYM \(c\)))",
            "(S (V wink) (NP (SYM ;-RRB-)) (SYM -LRB-c-RRB-))",
        ),
        ("(S (N a)\n  (NP (SYM \\)))", "(S (N a) (NP (SYM \\ )))"),
        ("(fcl (v chove) (!))", "(fcl (v chove) (! !))"),
        ("(VROOT ($( () (S (V komm)) ($( )))", "(S ($-LRB- -LRB-) (V komm) ($-LRB- -RRB-))"),
        ("(VROOT (S (V a)) (S (V b)))", "(VROOT (S (V a)) (S (V b)))"),
        ("(S1 (NP-SB##case=nom|n=pl## (N##lem=owl## owls) (V x)))", "(NP (N owls) (V x))"),
    ],
)
def test_styles(save, text, expected):
    (tree,) = read_trees(save("t.mrg", text))
    assert str(tree) == expected
    assert Tree.from_string(expected) == tree


def test_a_psd_file_is_in_the_historical_style_with_no_id_too(save):
    assert read_sentences(save("t.psd", "( (IP (C 0) (V a)))"))[0].words == ("a",)


def test_a_backslash_that_ends_a_word_takes_in_no_later_tree(save):
    trees = read_trees(save("t.mrg", f"(S (N a) (SYM \\))\n{OWLS}"))
    assert [tree.words for tree in trees] == [("a", "\\"), ("owls", "hunt")]


@pytest.mark.parametrize("from_stdin", [False, True])
def test_a_leaf_of_two_words_in_a_tagged_file_is_one_word(save, monkeypatch, from_stdin):
    text = "(S (NP (NNP San José)) (VP (V slept)))\n" + MANY + "(S (NP the cat) (VP sat))"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    first, *_, last = read_trees("-" if from_stdin else save("t.mrg", text))
    assert first == Tree(
        ["San José", "slept"], [("S", 0, 1), ("NP", 0, 0), ("VP", 1, 1)], ["NNP", "V"]
    )
    assert last.tags is None and len(last) == 3


def test_in_an_untagged_file_no_phrase_is_taken_for_a_tag(save):
    text = "(S (NP he) (VP left))\n" + "(S (NP the cat) (VP saw (NP it)))\n" * 2
    assert read_trees(save("t.mrg", text))[0].brackets == (("S", 0, 1), ("NP", 0, 0), ("VP", 1, 1))


def test_function_tags_are_kept_when_asked_for(save):
    path = save("t.mrg", "(S=2 (NP-SBJ-1 (N a)) (PP-LOC=3 (P b)))")
    assert str(read_trees(path, function_tags=True)[0]) == "(S (NP-SBJ (N a)) (PP-LOC (P b)))"


def test_a_tree_is_written_under_one_root():
    for text in ("( (A (N a)) (A (N b)))", "(TOP (A (N a)) (A (N b)))"):
        assert str(Tree.from_string(text).rooted()) == "(ROOT (A (N a)) (A (N b)))"


@pytest.mark.parametrize(
    "broken",
    [
        OWLS[:-1],
        OWLS + ")",
        "(S (N))",
        "(S (-NONE- *))",
        "( (S (N a)\n     (V b))",
        "(S (NP (N a)))\n   (VP (V b)))".replace("(S (NP", "(S\n   (NP"),
    ],
)
@pytest.mark.parametrize("tree", [OWLS, f"( {OWLS.replace(' (VP', '\n   (VP')})\n"])
def test_a_broken_tree_is_passed_over_and_listed(save, tree, broken):
    path, told = save("t.mrg", f"{tree}\n{broken}\n{tree}\n{broken}\n{tree}"), []
    assert list(map(str, read_trees(path, on_bad=told.append))) == [OWLS] * 3
    assert len(told) == 2 and all("t.mrg, line " in message for message in told)


@pytest.mark.parametrize("tag", ["PU", "PONCT", "$.", "fp", "MAD", "interp"])
def test_punctuation_is_known_under_any_tag(tag):
    gold = Tree.from_string(f"(S (NP (N a) (S %)) (VP (V c) (N d)) ({tag} .))")
    test = Tree.from_string("(X (X a %) (X (X c d) .))")
    assert bracket_score([gold], [test], "corpus").f1 == 100


def test_quote_label_keeps_a_quote_that_one_tree_deletes(save):
    gold = Tree.from_string("(S (NP (N dogs) (POS ')) (N bark))")
    test = Tree.from_string("(S (NP (N dogs)) ('' ') (N bark))")
    params = get_params(save("q.prm", "DELETE_LABEL ''\nQUOTE_LABEL ''\nQUOTE_LABEL POS"))
    assert evalb([gold], [test], EvalbParams(delete_labels=("''",))).all.errors == 1
    (row,) = evalb([gold], [test], params).rows
    assert (row.status, row.counts, row.words) == ("valid", (1, 2, 2), 3)


@pytest.mark.parametrize(
    ("text", "format"),
    [
        (OWLS, "trees"),
        ("(X a b)", "trees"),
        ("a header\n( (IP-MAT (NP *pro*)\n", "trees"),
        ("(ROOT\n  (S", "trees"),
        (f"1\ta{REST}", "conllu"),
        ("# global.columns = ID FORM\n1\ta", "conllu"),
    ],
)
def test_another_format_is_not_read_as_prose(save, text, format):
    with pytest.raises(ValueError, match=f"--format {format}"):
        read_sentences(save("s.txt", text))
    assert read_sentences(save("s.txt", text), format="text")


def test_only_untokenised_prose_is_remarked_on(save, recwarn):
    fine = "( See ( a ) . )\n(I agree)\nU.S. firms , etc.\nSmith Corp.\n# 1 hit\n1\t2"
    assert len(read_sentences(save("s.txt", fine))) == 6 and not recwarn
    for line in ("The dog barked.", "Well, no", "He didn’t go"):
        with pytest.warns(UserWarning, match="line 2: .*--raw"):
            read_sentences(save("s.txt", f"a b\n{line}"))


def test_conllu_plus_has_the_columns_that_it_names(save):
    text = "# global.columns = FORM ID UPOS\nowls\t1\tN\n\nhunt\t1\tV\n\n"
    first, second = read_conllu(path := save("s.conllup", text))
    assert f"{first}{second.with_column('upos', 'Y')}" == text.replace("V", "Y")
    assert [sentence.words for sentence in read_sentences(path)] == [("owls",), ("hunt",)]


def test_conllu_rows(save):
    assert read_conllu(save("s.conllu", f"1\ta{REST}\n2\t {REST}"))[0].words == ("a", " ")
    for number in ("1.0", "2.1", "3-4"):
        with pytest.raises(ValueError, match="line 1: expected word ID 1"):
            read_conllu(path := save("s.conllu", f"{number}\ta{REST}\n\n1\tb{REST}"))
    told = []
    assert [each.words for each in read_conllu(path, on_bad=told.append)] == [("b",)] and told
