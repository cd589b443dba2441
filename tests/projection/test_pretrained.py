"""Real models and tokenizers. Skipped where the hub cannot be reached and nothing is cached."""

import copy
from itertools import pairwise

import pytest

import treeproj_fast as tp
from tests.projection import tiny
from tests.shared_data import from_hub
from treeproj_fast.models.tokens import tokenize

TOKENIZERS = [
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
]


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    import transformers

    return from_hub(transformers.AutoTokenizer.from_pretrained, request.param)


def pieces(tokens):
    return [list(tokens.ids[a:b]) for a, b in zip(tokens.bounds, tokens.bounds[1:])]


@pytest.mark.parametrize(
    "text",
    [
        "λ binds x",
        "call f(x) now , Ouagadougou",
        "😀 中文 مرحبا cafe\u0301 ﬁn ½ ok",
        "a a aa a . . .",
    ],
)
def test_each_word_gets_the_tokens_it_adds_to_running_text(tokenizer, text):
    words = text.split()
    (tokens,) = tokenize(tokenizer, [text])
    assert list(tokens.ids) == tokenizer(text)["input_ids"]
    for count in range(1, len(words) + 1):
        opening = tokenizer(" ".join(words[:count]), add_special_tokens=False)["input_ids"]
        assert list(tokens.ids[tokens.bounds[0] : tokens.bounds[count]]) == opening

    def function(text, add_special_tokens=True):
        return tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]

    assert tokenize(function, [text]) == [tokens]


def test_words_never_become_control_tokens(tokenizer):
    (tokens,) = tokenize(tokenizer, ["[SEP] </s> <|endoftext|> <s> [MASK] <mask> <extra_id_0>"])
    controls = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
    assert controls.isdisjoint(tokens.ids[tokens.bounds[0] : tokens.bounds[-1]])


@pytest.mark.parametrize("word", ["\u200b", "\ufe0f", "\u00ad", "\ufffd"])
def test_a_word_that_yields_no_token_gets_the_unknown_token(tokenizer, word):
    among, alone = tokenize(tokenizer, [[word, "a", word, word, "b", word], [word]])
    assert not among.groups
    assert [tokenizer.decode(pieces(among)[at]).strip() for at in (1, 4)] == ["a", "b"]
    if not tokenizer.encode(word, add_special_tokens=False):
        unknown = [tokenizer.unk_token_id]
        assert [pieces(among)[at] for at in (0, 2, 3, 5)] == [unknown] * 4
        assert list(alone.ids) == tokenizer.encode(tokenizer.unk_token)


@pytest.mark.parametrize("context", ["He said:", "He said: ", "He said:\n"])
@pytest.mark.parametrize("text", ["owls hunt", "12 é"])
def test_a_context_is_tokenised_with_the_sentence(tokenizer, context, text):
    (tokens,) = tokenize(tokenizer, [text], context)
    assert list(tokens.ids) == tokenizer.encode(context + " " * context.endswith(":") + text)
    assert [tokenizer.decode(own).strip() for own in pieces(tokens)] == text.split()
    before = tokens.ids[tokens.bounds[0] - tokens.context_tokens : tokens.bounds[0]]
    assert "".join(tokenizer.decode(before).split()) == "Hesaid:"


@pytest.mark.parametrize(
    "text",
    [
        tp.Text("It isn't.", [(0, 2), (3, 5), (5, 8), (8, 9)]),
        tp.Text.from_characters("我们今天去 Oslo。"),
    ],
)
def test_a_text_is_read_as_written_and_no_token_is_cut(tokenizer, text):
    (tokens,) = tokenize(tokenizer, [text])
    encoding = tokenizer(text.text, return_offsets_mapping=True)
    assert (list(tokens.ids), tokens.words) == (encoding["input_ids"], tuple(text))
    covered = [
        {w for w, (a, b) in enumerate(text.offsets) if a < end and start < b}
        for start, end in encoding["offset_mapping"]
    ]
    for (first, last), (start, end) in zip(tokens.leaves, pairwise(tokens.bounds), strict=True):
        assert set().union(*covered[start:end]) == set(range(first, last + 1))
        assert all(any({w, w + 1} <= words for words in covered) for w in range(first, last))


def test_treebank_tokens_reach_the_tokenizer_as_characters(tokenizer):
    tree = tp.Tree.from_string(r"(S (A ``) (B -LRB-) (C 1\/2) (D -RRB-) (E ''))")
    from_tree, from_text = tokenize(tokenizer, [tree, '" ( 1/2 ) "'])
    assert (from_tree.ids, from_tree.words) == (from_text.ids, tree.words)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "native"),
        ("distilbert/distilgpt2", "native"),
        ("EleutherAI/pythia-70m", "native"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "native"),
        ("google-t5/t5-small", "native"),
        ("answerdotai/ModernBERT-base", "native"),
    ],
)
def test_charts_equal_the_definition(name, route):
    projector = from_hub(tp.Projector.from_pretrained, name)
    model = copy.deepcopy(projector.model.encoder if "t5" in name else projector.model).float()
    sentences = ["The old man sold 3.5 boats ."]
    threshold = projector.depth // 2
    tiny.assert_charts_equal_definition(
        projector, tiny.hugging_face_forward(model), sentences, threshold
    )
    assert projector.route.name == route


def test_a_causal_model_gets_its_bos_unless_told_otherwise():
    projector = from_hub(tp.Projector.from_pretrained, "distilbert/distilgpt2")
    assert projector.tokenize(["a b"])[0].ids == (projector.tokenizer.bos_token_id, 64, 275)
    projector.add_bos = False
    assert projector.tokenize(["a b"])[0].ids == (64, 275)
    states = tiny.hugging_face_forward(projector.model)
    tiny.assert_charts_equal_definition(projector, states, ["The old man sang"], 3)
