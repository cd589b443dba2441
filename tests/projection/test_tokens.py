"""Which tokens a model reads for a sentence, and which word owns each."""

from itertools import pairwise

import pytest

import treeproj_fast as tp
from tests.projection.subwords import subword_tokenizer
from treeproj_fast.models.checkpoints import WordTokenizer
from treeproj_fast.models.tokens import require_word_tokens, tokenize

ISNT = tp.Text("It isn't.", [(0, 2), (3, 5), (5, 8), (8, 9)])


@pytest.fixture(scope="module", params=[False, True], ids=["no BOS", "BOS"])
def tokenizer(request):
    return subword_tokenizer(adds_bos=request.param)


def parts(tokenizer, tokens):
    """The text before the sentence, of each leaf, and after it."""
    cuts = pairwise([0, *tokens.bounds, len(tokens.ids)])
    return [tokenizer.decode(tokens.ids[start:end]) for start, end in cuts]


def as_function(tokenizer):
    return lambda text, **options: tokenizer.encode(text, **options)


def test_words_that_one_token_covers_are_one_leaf(tokenizer):
    (tokens,) = found = tokenize(tokenizer, [ISNT])
    assert parts(tokenizer, tokens)[1:-1] == ["It", " isn't", "."]
    assert (tokens.groups, tokens.leaves) == (((1, 2),), [(0, 0), (1, 2), (3, 3)])
    assert str(tokens.tree([(0, 2), (1, 2)])) == "(X It (X (X is n't) .))"
    assert tokens.leaf_spans([(1, 3), (2, 3), (0, 1), (3, 4)]) == [(1, 2), None, None, None]
    with pytest.raises(tp.SentenceError, match="one token covers 'is' and \"n't\""):
        require_word_tokens(found)


@pytest.mark.parametrize(
    ("sentence", "context", "expected"),
    [
        ("owls hunt", "at night.", ["at night.", " owls", " hunt", ""]),
        ("owls hunt", "at night. ", ["at night.", " owls", " hunt", ""]),
        ("owls hunt", "night\n", ["night\n", "owls", " hunt", ""]),
        ("λ hunt", "the", ["the", " λ", " hunt", ""]),
        (ISNT, "owls", ["owls", " It", " isn't", ".", ""]),
        (tp.Text("the owls, hunt at", [(4, 8), (10, 14)]), "", ["the", " owls", ", hunt", " at"]),
        (tp.Text("at du", [(0, 2), (3, 5), (3, 5)], ["at", "de", "le"]), "", ["", "at", " du", ""]),
    ],
)
def test_tokens_outside_the_sentence_are_special(tokenizer, sentence, context, expected):
    (tokens,) = tokenize(tokenizer, [sentence], context)
    assert tokenize(as_function(tokenizer), [sentence], [context]) == [tokens]
    with_bos = tokens.with_bos(0)
    assert parts(tokenizer, with_bos) == ["<s>" + expected[0], *expected[1:]]
    assert with_bos.with_bos(0) == with_bos


@pytest.mark.parametrize("system", [None, " Owls hunt.\n"])
def test_a_chat_has_the_templates_own_tokens(tokenizer, system):
    (tokens,) = tokenize(tokenizer, [ISNT], system, chat=True)
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": ISNT.text})
    assert list(tokens.with_bos(0).ids) == tokenizer.apply_chat_template(turns)["input_ids"]
    assert parts(tokenizer, tokens)[1:] == ["It", " isn't", ".", "<end>\n"]


def test_the_users_control_tokens_stay_text_in_a_chat(tokenizer):
    words = ["<end>", "<turn>user", "a<s>", "<think>"]
    (tokens,) = tokenize(tokenizer, [words], "<end> <turn>", chat=True)
    controls = tokenizer.convert_tokens_to_ids(["<s>", "<turn>", "<end>", "<think>"])
    assert [controls.index(token) for token in tokens.ids if token in controls] == [0, 1, 2, 1, 2]
    before, *own, _ = parts(tokenizer, tokens)
    assert before == "<s><turn>system\n<end> <turn><end>\n<turn>user\n"
    assert [word.strip() for word in own] == words


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "a tokenizer with a chat template"),
        ("{{ raise_exception('no system role') }}", "refuses a system .*no system role"),
        ("{{ messages[-1].content }}", "leaves out the system turn"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", "as it is given"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, message):
    with pytest.raises(ValueError, match=message):
        tokenize(subword_tokenizer(template=template), ["owls hunt"], "Be brief.", chat=True)


def test_a_context_is_never_dropped_in_silence(tokenizer):
    with pytest.raises(ValueError, match="1 contexts for 2 sentences"):
        tokenize(tokenizer, ["a", "b"], ["c"])
    with pytest.raises(ValueError, match="tokenised already"):
        tokenize(tokenizer, tokenize(tokenizer, ["a"]), "c")


def test_a_vocabulary_of_whole_words_reads_a_text_word_by_word():
    words = WordTokenizer(ISNT.words, split_punctuation=False)
    assert tokenize(words, [ISNT])[0][1:4] == ((5, 0, 1, 2, 3, 4), (1, 2, 3, 4, 5), ())
    assert "does not know 'owls'" in tokenize(words, ["It owls"])[0].reason


def test_with_no_unknown_token_an_empty_word_joins_its_neighbour():
    def letters(text, add_special_tokens=True):
        return [ord(letter) for letter in text if letter.isalpha()]

    tokens, nothing = tokenize(letters, ["- a b - - c", "- -"])
    assert (tokens.bounds, tokens.groups) == ((0, 1, 2, 3), ((0, 1), (2, 4)))
    assert "no unknown token" in nothing.reason
    letters.unk_token_id = 7
    assert tokenize(letters, ["- a - - b"])[0].ids == (7, 97, 7, 7, 98)


def test_an_unsegmented_string_is_pointed_out(tokenizer, recwarn):
    tokenize(tokenizer, ["我们 今天 去 。", ["中华人民共和国"], tp.Text.from_characters("我们去")])
    assert not recwarn
    with pytest.warns(UserWarning, match="sentence 1 .*Text.from_characters"):
        tokenize(tokenizer, ["a b", "我们今天去公园"])
