"""A sweep's figures are those of a ``Summary``, with a control, a context and text as written."""

from pathlib import Path

import pytest
import torch

import treeproj_fast as tp
from tests.projection import subwords, tiny
from tests.sweep.test_results import FIRST
from treeproj_fast.sweep import report, sweep
from treeproj_fast.trees import BASELINES, Summary, read_sentences, read_trees


def test_the_summary_with_a_control_is_that_of_project(keys):
    tagged = "(S (NP (D w1) (N w2)) (VP (V w3) (NP (D w4) (N w5))) (. w6))"
    Path("dev.trees").write_text(Path("dev.trees").read_text() + tagged)
    result = sweep(**keys | {"models": FIRST, "thresholds": 1, "control": True, "seed": 2})
    gold, projector = read_trees("dev.trees"), tp.Projector.from_pretrained(FIRST)
    found = [each.project(gold, 1) for each in (projector, projector.untrained(2))]
    expected, (row,) = Summary(found[0], gold, found[1], seed=2), result.summary.to_pylist()

    def figure(name, *more):
        return pytest.approx([row[name + end] for end in ("", "_low", "_high", *more)], abs=1e-5)

    for measure in ("t_score", "t_parseval", "sentence"):
        assert list(expected.estimate(measure)) == figure(measure)
        assert list(expected.estimate(measure, "control")) == figure(f"control_{measure}")
        assert list(expected.difference(measure)) == figure(f"{measure}_gain", "_p")
    for kind in BASELINES:
        assert list(expected.estimate("t_parseval", kind)) == figure(f"baseline_{kind}")
        assert list(expected.estimate("sentence", kind)) == figure(f"sentence_baseline_{kind}")
    page = report("out").page.read_text()
    assert "its untrained control" in page and "right baseline" in page
    assert f"{row['sentence']:.4g} ({row['sentence_low']:.4g} to" in page


@pytest.mark.parametrize(
    "around", [{}, {"context": "The owl said:\n"}, {"context": "Be brief.", "chat": True}]
)
def test_context_chat_and_spacing_reach_the_model(keys, around):
    tokenizer = subwords.subword_tokenizer()
    tiny.hugging_face("llama", vocab_size=len(tokenizer)).save_pretrained("llama")
    tokenizer.save_pretrained("llama")
    words = [
        ("the", "_"),
        ("ow", "SpaceAfter=No"),
        ("ls", "_"),
        ("hunt", "SpaceAfter=No"),
        (".", "_"),
    ]
    rows = (f"{at}\t{word}" + "\t_" * 7 + f"\t{misc}\n" for at, (word, misc) in enumerate(words, 1))
    Path("text.conllu").write_text("".join(rows))
    keys |= {"models": "llama", "corpora": "text.conllu", "thresholds": 2, "dtype": "bfloat16"}
    sweep(**keys | {"context": "another"})
    (sentence,) = read_sentences("text.conllu")
    projector = tp.Projector.from_pretrained("llama", dtype=torch.bfloat16)
    (expected,) = projector.project([sentence.words], 2, **around)
    assert expected.groups == ((1, 2),)
    for thresholds in ([2], [1, 2]):  # the second reads the cached tokens
        row = sweep(**keys | around | {"thresholds": thresholds}).sentences().to_pylist()[-1]
        assert (row["tree"], row["score"]) == (str(expected.tree), pytest.approx(expected.score))
    assert report("out").page.exists()
