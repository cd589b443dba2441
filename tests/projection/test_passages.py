"""Projections after a context, in a chat, and of words that share a token."""

import pytest
import torch

import treeproj_fast as tp
from tests.projection import tiny
from tests.projection.subwords import subword_tokenizer
from treeproj_fast.models.tokens import Tokenized

SENTENCES = ["the owls hunt at night", "owls that hunt", "It hunt"]
ISNT = tp.Text("It isn't the owls.", [(0, 2), (3, 5), (5, 8), (9, 12), (13, 17), (17, 18)])


@pytest.fixture(params=["bert", "llama"])
def projector(request, device):
    tokenizer = subword_tokenizer()
    model = tiny.hugging_face(request.param, vocab_size=len(tokenizer))
    return tp.Projector(model.to(device), tokenizer)


def defined(projector, ids, bounds):
    tokens = Tokenized(("",) * (len(bounds) - 1), tuple(ids), tuple(bounds))
    states = tiny.hugging_face_forward(projector.model)
    return tiny.defined_chart(states, tokens, 2, device=projector.model.device).float()


def bos_of(projector):
    return [projector.tokenizer.bos_token_id] * (projector.model.config.model_type == "llama")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("context", ["It isn't night. " * 3 + "12", ["at night", None, "the"]])
def test_charts_see_what_is_around_the_sentence(projector, context, chat):
    tokenizer = projector.tokenizer
    charts = projector.charts(SENTENCES, context=context, chat=chat)
    contexts = [context] * 3 if isinstance(context, str) else context
    for sentence, before, chart in zip(SENTENCES, contexts, charts, strict=True):
        if chat:
            lead = "<s>" + (f"<turn>system\n{before}<end>\n" if before else "") + "<turn>user\n"
            ids, rest = [], "<end>\n"
        else:
            lead, ids, rest, sentence = (
                before or "",
                bos_of(projector),
                "",
                " " * bool(before) + sentence,
            )
        ends = [at for at, letter in enumerate(sentence + " ") if letter == " " and at]
        bounds = [len(ids + tokenizer.encode(lead + sentence[:end])) for end in [0, *ends]]
        expected = defined(projector, ids + tokenizer.encode(lead + sentence + rest), bounds)
        torch.testing.assert_close(chart.cpu(), expected, atol=1e-5, rtol=0)

    options = {"context": context, "chat": chat}
    trees = [set(tp.chart.greedy(chart[None]).spans()[0]) for chart in charts]
    assert [tree.spans() for tree in projector.parse(SENTENCES, **options)] == trees
    results = projector.project(SENTENCES, **options)
    assert results == projector.project(projector.tokenize(SENTENCES, **options))
    assert results[0].score != projector.project(SENTENCES)[0].score


def test_no_split_cuts_a_token_and_the_result_says_so(projector):
    ids = bos_of(projector) + projector.tokenizer.encode(ISNT.text)
    expected = defined(projector, ids, [len(ids) - 6 + at for at in (0, 1, 3, 4, 5, 6)])
    (chart,), (result,) = projector.charts([ISNT]), projector.project([ISNT])
    in_leaves = chart.cpu()[[0, 1, 3, 4, 5]][:, [0, 2, 3, 4, 5]]
    torch.testing.assert_close(in_leaves, expected, atol=1e-5, rtol=0)
    assert chart.isinf().nonzero().tolist() == [[0, 1], [2, 3], [2, 4], [2, 5]]
    assert chart[1, 1] == chart[2, 2] == chart[1, 2]
    assert (result.groups, result.words.offsets) == (((1, 2),), ISNT.offsets)
    assert result.tree.spans() == set(tp.chart.greedy(chart[None]).spans()[0]) >= {(1, 2)}

    ((contextual, free),) = projector.vectors([ISNT], [[(1, 3)]])
    sci = 1 - torch.cosine_similarity(contextual, free)
    assert sci.item() == pytest.approx(chart[1, 3].item(), abs=1e-5)
    with pytest.raises(tp.SentenceError, match=r"\(2, 3\) cuts a token"):
        projector.vectors([ISNT], [[(2, 3)]])
    whole = tp.Text("owls", [(0, 1), (1, 2), (2, 4)])
    assert str(projector.parse([whole], context="the")[0]) == "(X o w ls)"


def test_a_context_counts_towards_the_positions():
    tokenizer = subword_tokenizer()
    model = tiny.hugging_face("bert", vocab_size=len(tokenizer), max_position_embeddings=16)
    with pytest.raises(tp.SentenceError, match="17 tokens with its context, and the model has 16"):
        tp.Projector(model, tokenizer).parse(["owls hunt"], context=" the" * 15)
