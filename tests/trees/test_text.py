import copy
import pickle

import pytest

from treeproj_fast.trees import Text

TEXT = Text("It isn't.", [(0, 2), (3, 5), (5, 8), (8, 9)])


def test_a_text_is_the_tuple_of_its_words_and_keeps_its_spacing():
    assert TEXT == TEXT.words == ("It", "is", "n't", ".")
    assert Text("It is n't .", [(0, 2), (3, 5), (6, 9), (10, 11)]) != TEXT
    shared = Text("du", [(0, 2), (0, 2)], ["de", "le"])
    for text in (TEXT, shared):
        for again in (pickle.loads(pickle.dumps(text)), copy.deepcopy(text), eval(repr(text))):
            assert (type(again), again, hash(again)) == (Text, text, hash(text))


@pytest.mark.parametrize(
    "offsets", [[(0, 0)], [(-1, 2)], [(0, 6)], [(0, 3), (2, 5)], [(3, 5), (0, 2)], [(0, 2)] * 2]
)
def test_offsets_that_are_no_words_are_refused(offsets):
    with pytest.raises(ValueError, match=f"offsets .* of word {len(offsets) - 1}"):
        Text("ab cd", offsets)


def test_characters_keep_their_marks_and_other_scripts_their_words():
    assert Text.from_characters("“iPhone 12”很好，ที่ e\u0301t") == (
        *("“iPhone", "12”", "很", "好", "，", "ที่", "e\u0301t"),
    )
