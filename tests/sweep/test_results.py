import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.projection.tiny import hugging_face
from tests.sweep.inputs import TOKENIZER, WORDS, encoder, write_model, write_trees
from treeproj_fast import Projector, t_score
from treeproj_fast.models.checkpoints import save_checkpoint
from treeproj_fast.sweep import load_results, plan, sources, sweep, worker
from treeproj_fast.trees import baseline_scores, bracket_score, read_trees

FIRST = "runs/seed1/checkpoint-500"


def assert_equals_project(result, name, projector, gold, corpus="dev.trees", **options):
    rows = result.sentences().to_pylist()
    summaries = [row for row in result.summary.to_pylist() if row["model"] == name]
    assert summaries
    for summary in summaries:
        threshold, layer = summary["threshold"], summary["layer"]
        expected = projector.project(gold, threshold, layer=layer, **options)
        found = [
            row
            for row in rows
            if (row["model"], row["corpus"], row["threshold"], row["layer"])
            == (name, corpus, threshold, layer)
        ]
        assert [row["tree"] for row in found] == [str(each.tree) for each in expected]
        scores = [each.score for each in expected]
        assert [row["score"] for row in found] == pytest.approx(scores, abs=1e-5)
        assert summary["t_score"] == pytest.approx(t_score(expected), abs=1e-6)
        f1 = bracket_score(gold, [each.tree for each in expected]).f1
        assert summary["t_parseval"] == pytest.approx(f1)


def test_rows_and_summary_equal_project(keys):
    Path("dev.trees").write_text(Path("dev.trees").read_text() + "(S (NP w1 w2 w3) w4 (X (Y w5)))")
    options = {"distance": "euclidean", "decoder": "cky", "score": "sampled", "seed": 3}
    result = sweep(**keys | options | {"layers": [-1, 0, 1]})
    gold = read_trees("dev.trees")
    assert len(pq.read_table("out/sentences")) == 6 * 5 * 25 and not len(result.failures)
    assert_equals_project(result, FIRST, Projector.from_pretrained(FIRST), gold, **options)
    assert result.summary["step"].to_pylist()[::5] == [500, 1000, 10000] * 2
    assert set(result.summary["group"].to_pylist()) == {"runs/seed*"}
    for kind, score in baseline_scores(gold, seed=3).items():
        assert result.summary[f"baseline_{kind}"][0].as_py() == pytest.approx(score.f1)
    assert load_results("out").summary == result.summary


def test_intervals_agree_with_scipy(keys):
    from scipy.stats import bootstrap

    write_trees(Path("dev.trees"), 400)
    result = sweep(**keys | {"models": FIRST, "thresholds": 1, "shard_size": 150})
    rows, (summary,) = result.sentences().to_pydict(), result.summary.to_pylist()
    brackets = np.add(rows["gold_brackets"], rows["test_brackets"])
    measures = {
        "t_score": ([rows["score"]], np.mean),
        "t_parseval": ([rows["matched"], brackets], lambda m, b: 200 * m.sum() / b.sum()),
    }
    for name, (data, statistic) in measures.items():
        options = {"method": "percentile", "paired": True, "n_resamples": 3000, "rng": 0}
        low, high = bootstrap(data, statistic, **options).confidence_interval
        found = summary[f"{name}_low"], summary[f"{name}_high"]
        assert found == pytest.approx((low, high), abs=0.08 * (high - low))


def test_each_checkpoint_is_loaded_once_and_each_sentence_tokenised_once(keys, monkeypatch):
    loaded, tokenised = [], []
    load, tokenize = sources.Source.load, worker.tokenize
    monkeypatch.setattr(sources.Source, "load", lambda s, d: loaded.append(s.name) or load(s, d))
    monkeypatch.setattr(
        worker, "tokenize", lambda t, s, *a: tokenised.extend(s) or tokenize(t, s, *a)
    )
    first = sweep(**keys)
    assert (len(loaded), len(tokenised), first.computed) == (6, 24, 12)
    again = sweep(**keys)
    assert (len(loaded), again.computed, again.reused) == (6, 0, 12)
    assert again.summary == first.summary


def test_a_rerun_does_only_what_is_missing_and_loses_nothing(keys):
    first = sweep(**keys).sentences()
    write_model(Path("runs/seed1/checkpoint-7"), 7)
    assert "48 are to compute" in str(plan(**keys))
    assert sweep(**keys).computed == 2
    assert "168 are to compute" in str(plan(**keys | {"thresholds": [0, 1, 2]}))
    assert len(sweep(**keys | {"thresholds": [0, 1, 2]}).sentences()) == 7 * 3 * 24
    fewer = sweep(**keys | {"thresholds": [1, 2], "models": "runs/seed2/*"})
    assert fewer.computed == 0 and len(fewer.sentences()) == 3 * 2 * 24
    assert set(fewer.sentences()["threshold"].to_pylist()) == {1, 2}
    shutil.rmtree("runs/seed1/checkpoint-7")
    back = sweep(**keys, keep_deleted=False)
    assert back.computed == 0 and back.sentences() == first


def test_a_copied_project_is_not_computed_again_but_a_damaged_shard_is(keys, monkeypatch):
    first = sweep(**keys).sentences()
    for name in "runs", "out":
        shutil.copytree(name, f"copy/{name}")
    shutil.copy("dev.trees", "copy")
    monkeypatch.chdir("copy")
    shard = next(Path("out/sentences").iterdir())
    shard.write_bytes(shard.read_bytes()[:200])
    again = sweep(**keys)
    assert again.computed == 1 and again.sentences() == first


def swap_weights_in_place():
    path = Path(FIRST, "weights.safetensors")
    before = path.stat()
    path.write_bytes(Path("runs/seed2/checkpoint-500/weights.safetensors").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("edit", "change", "computed"),
    [
        (swap_weights_in_place, {}, 2),
        (lambda: write_trees(Path("dev.trees"), 24, seed=1), {}, 6),
        (None, {"distance": "euclidean"}, 6),
        (None, {"decoder": "cky"}, 6),
        (None, {"score": "uniform"}, 6),
        (None, {"sample": 10}, 3),
        (None, {"memory_budget": 1 << 28}, 0),
    ],
)
def test_changed_inputs_are_never_served_from_old_shards(keys, edit, change, computed):
    keys["models"] = "runs/seed1/*"
    sweep(**keys)
    if edit:
        edit()
    again, clean = sweep(**keys | change), sweep(**keys | change | {"out": "clean"})
    assert again.computed == computed
    assert again.sentences() == clean.sentences() and again.summary == clean.summary


def test_a_sample_is_seeded_and_keeps_the_file_s_numbering(keys):
    def sampled(seed, out):
        options = {"models": FIRST, "thresholds": 1, "sample": 7, "seed": seed, "out": out}
        return sweep(**keys | options).sentences().to_pylist()

    rows, gold = sampled(0, "a"), read_trees("dev.trees")
    assert len(rows) == 7 and rows == sampled(0, "b") and rows != sampled(1, "c")
    for row in rows:
        assert row["line"] == row["index"] + 1
        assert type(gold[0]).from_string(row["tree"]).words == gold[row["index"]].words


def test_bad_checkpoints_and_sentences_are_recorded_and_the_rest_goes_on(keys):
    Path(FIRST, "weights.safetensors").write_bytes(b"cut short")
    Path("runs/seed1/checkpoint-1000/checkpoint.json").write_text("{")
    broken = encoder(0)
    broken.layers[0].linear1.weight.data.fill_(torch.nan)
    save_checkpoint("runs/seed1/checkpoint-10000", broken.state_dict(), TOKENIZER, heads=2)
    lines = ["w1 w2 w3", "", "w1 zebra", "w1 " * 513, "w1 " * 70, "w4 w5"]
    Path("text.txt").write_text("\n".join(lines))
    for _ in range(2):
        result = sweep(**keys | {"corpora": "text.txt"})
        failures = result.failures.to_pylist()
        assert [row["step"] for row in result.summary.to_pylist()[::2]] == [500, 1000, 10000]
        assert [row["line"] for row in failures] == [None] * 3 + [3, 4, 5] * 3
        causes = "header", "checkpoint.json", "not finite", "zebra", "513 words", "64 positions"
        assert all(cause in row["cause"] for cause, row in zip(causes, failures)), failures
        assert result.sentences()["index"].to_pylist() == [0, 4] * 6
        assert result.summary["failed"].to_pylist() == [3] * 6
        assert result.summary["t_parseval"].null_count == 6
    write_model(Path(FIRST), 1)
    assert sweep(**keys | {"corpora": "text.txt"}).computed == 1


def test_a_sentence_whose_states_overflow_fails_alone(keys, monkeypatch):
    grid = Projector.grid

    def failing(self, sentences, *args, **options):
        for index, sentence in enumerate(sentences):
            if "w7" in sentence.words:
                raise worker.SentenceError(index, sentence.words, "not finite")
        return grid(self, sentences, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Projector, "grid", failing)
        result = sweep(**keys | {"models": FIRST})
    good = [tree for tree in read_trees("dev.trees") if "w7" not in tree.words]
    assert len(result.failures) == 24 - len(good) > 0
    assert_equals_project(result, FIRST, Projector.from_pretrained(FIRST), good)
    right = baseline_scores(good)["right"].f1
    assert result.summary["baseline_right"][0].as_py() == pytest.approx(right)


def test_the_authors_state_dicts(keys):
    torch.save(encoder(5).state_dict(), "checkpoint_1000.pickle")
    Path("train.txt").write_text(" ".join(WORDS))
    Path("vocab.txt").write_text("\ufeff" + "\r\n".join(TOKENIZER.vocabulary) + "\r\n\r\n")
    keys |= {"models": "checkpoint_*", "heads": 2, "causal": False}
    with pytest.raises(ValueError, match="vocabulary_from"):
        sweep(**keys)
    result = sweep(**keys, vocabulary_from="train.txt")
    projector = Projector(encoder(5), TOKENIZER)
    assert_equals_project(result, "checkpoint_1000.pickle", projector, read_trees("dev.trees"))
    assert sweep(**keys, vocabulary="vocab.txt").computed == 0
    assert sweep(**keys | {"heads": 4}, vocabulary="vocab.txt").computed == 2


def bert_tokenizer(words=WORDS[:40]):
    from transformers import BertTokenizer

    specials = ["[PAD]", "[UNK]", "[MASK]", "[CLS]", "[SEP]"]
    return BertTokenizer({word: index for index, word in enumerate([*specials, *words])})


def test_hugging_face_folders_with_their_own_or_a_named_tokenizer(keys):
    model, gold = hugging_face("bert"), read_trees("dev.trees")
    tokenizers = {"own": bert_tokenizer(), "bare": bert_tokenizer(WORDS[39::-1])}
    for name in tokenizers:
        model.save_pretrained(name)
    tokenizers["own"].save_pretrained("own")
    tokenizers["bare"].save_pretrained("tokenizer")
    models = ["own", {"path": "bare", "tokenizer": "tokenizer"}]
    result = sweep(**keys | {"models": models, "thresholds": "half"})
    assert result.summary["threshold"].to_pylist() == [2, 2]
    for name, tokenizer in tokenizers.items():
        assert_equals_project(result, name, Projector(model, tokenizer), gold)


def test_hub_revisions_are_pinned_to_commits_and_ordered_by_step(keys, monkeypatch):
    from treeproj_fast.models import loading

    commits = {"step1000": "checkpoint-1000", "step500": "checkpoint-500"}
    depth, load = loading.stored_depth, loading.load_pretrained
    download = lambda name, file, revision: f"snapshots/{commits[revision]}/{file}"  # noqa: E731
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(loading, "stored_depth", lambda _, commit: depth(f"runs/seed1/{commit}"))
    monkeypatch.setattr(
        loading, "load_pretrained", lambda _, d, c, *a, **k: load(f"runs/seed1/{c}", d)
    )
    keys |= {"models": "org/net", "revisions": list(commits), "thresholds": 1}
    result = sweep(**keys)
    assert result.summary["model"].to_pylist() == ["org/net@step500", "org/net@step1000"]
    assert result.summary["run"].to_pylist() == ["org/net"] * 2
    gold = read_trees("dev.trees")
    assert_equals_project(result, "org/net@step500", Projector.from_pretrained(FIRST), gold)
    commits["step500"] = "checkpoint-10000"
    assert sweep(**keys).computed == 2
    with pytest.raises(ValueError, match="at revision step7"):
        sweep(**keys | {"revisions": "step7"})


def test_formulas_stay_text_in_csv(keys):
    write_model(Path("=1+1"), 0)
    Path("@a;=b.txt").write_text("w1 w2\nw1 zebra\n")
    result = sweep(**keys | {"models": "=1+1", "corpora": "@a;=b.txt", "thresholds": 1})
    assert result.summary["model"].to_pylist() == ["=1+1"]
    for name in "summary", "failures":
        with open(f"out/{name}.csv", newline="") as file:
            (row,) = csv.DictReader(file)
        assert (row["model"], row["corpus"]) == ("'=1+1", "'@a;=b.txt")
