import pytest

from treeproj_fast.grammar.words.spelling import Speller
from treeproj_fast.trees import Text

PENN = "`` Al 's dog , '' 3\\/4 -- `` did n't -LCB- go -RCB- ... ` O'Neil ' ''"
TYPESET = "“ Al ’s dog , ” 3/4 — “ did n’t { go } … ‘ O’Neil ’ ”"
TYPED = "\" Al 's dog , \" 3/4 - \" did n't ( go ) ... ' O'Neil ' \""


def speller(text):
    return Speller(dict.fromkeys([word for word in text.split() if "Neil" not in word], 9))


@pytest.mark.parametrize("treebank", [PENN, TYPESET, TYPED])
@pytest.mark.parametrize("text", [PENN, TYPESET])
def test_words_take_the_treebanks_spelling(treebank, text):
    assert " ".join(speller(treebank)(text.split())) == treebank


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('He said , " No . "', "He said , `` No . ''"),
        ('Fine , " he said , " go . "', "Fine , '' he said , `` go . ''"),
        ('" We go', "`` We go"),
        ("„ Ja “ , » so «", "`` Ja '' , `` so ''"),
    ],
)
def test_a_quote_opens_or_closes_by_its_place(text, expected):
    assert " ".join(speller(PENN)(text.split())) == expected


def test_spacing_says_which_way_a_straight_quote_faces():
    text = Text('So, "we', [(0, 2), (2, 3), (4, 5), (5, 7)])
    assert speller(PENN)(text)[2] == "``"
