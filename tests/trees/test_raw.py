import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeproj_fast.trees import split_text

pytest.importorskip("spacy")

WRAPPED = "The committee of the well-known firm met with Mr.\nSmith at noon in\nthe hall."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("He can't go, can he? No.", ["He ca n't go , can he ?", "No ."]),
        (
            'She left. "Why?" he asked. (Odd.) Yes.',
            ["She left .", '" Why ? " he asked .', "( Odd . )", "Yes ."],
        ),
        ("A Heading\nText follows\n\nand more", ["A Heading", "Text follows", "and more"]),
        (
            WRAPPED,
            ["The committee of the well-known firm met with Mr. Smith at noon in the hall ."],
        ),
        ("It is up-to-date - 3-4 %.", ["It is up-to-date - 3-4 % ."]),
    ],
)
def test_sentences_and_words(text, expected):
    assert [" ".join(sentence) for sentence in split_text(text)] == expected


def test_other_languages_and_conventions():
    assert [s.words for s in split_text("我们去。好！", "zh")] == [tuple("我们去。"), tuple("好！")]
    assert split_text("well-known", whole_hyphens=False)[0].words == ("well", "-", "known")
    with pytest.raises(ValueError, match="no language 'qq'"):
        split_text("a", "qq")


@given(st.lists(st.sampled_from([*' \n\t\xa0.?"-(é', "Mr.", "it's", "Word", "word"])).map("".join))
def test_every_character_but_white_space_is_in_one_word_at_its_offset(text):
    words = [pair for s in split_text(text) for pair in zip(s, s.source_offsets)]
    assert all(word == text[start:end] for word, (start, end) in words)
    assert "".join(word for word, _ in words) == "".join(text.split())
