"""Nothing is lost, damaged in silence or passed off as current."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.sweep.inputs import TOKENIZER, encoder, write_model
from treeproj_fast import PaperEncoder, Projector
from treeproj_fast.formats import DamagedError
from treeproj_fast.sweep import load_results, plan, report, sweep
from treeproj_fast.sweep.tables import read_table
from treeproj_fast.trees import read_trees

FIRST = "runs/seed1/checkpoint-500"


def flip(path, at=None):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 3 if at is None else at] ^= 1 << (at or 0) % 8
    Path(path).write_bytes(data)


@pytest.mark.parametrize("models", ["runs/*/checkpoint-*", "./runs/**/checkpoint-500/", FIRST])
@pytest.mark.parametrize(
    "delete",
    [
        lambda: shutil.rmtree(FIRST),
        lambda: shutil.rmtree("runs"),
        lambda: Path(FIRST, "weights.safetensors").unlink(),
    ],
)
def test_results_outlive_their_checkpoint(keys, models, delete):
    keys["models"] = models
    first = sweep(**keys)
    rows = first.sentences()
    delete()
    assert "0 are to compute" in str(plan(**keys))
    for folder in "cache", "set-aside":
        again = sweep(**keys)
        assert again.summary == first.summary and again.sentences() == rows
        assert not len(again.failures) and FIRST in again.notices[0]
        shutil.rmtree(f"out/{folder}", ignore_errors=True)


def test_a_deleted_checkpoint_keeps_what_it_has_as_the_config_changes(keys):
    first = sweep(**keys | {"models": "runs/seed1/*"})
    shutil.rmtree(FIRST)
    assert FIRST not in sweep(**keys | {"models": "runs/seed2/*"}).summary["model"].to_pylist()
    more = sweep(**keys | {"models": "runs/seed1/*", "thresholds": [0, 1, 2]})
    assert more.summary.slice(0, 2).to_pylist() == first.summary.slice(0, 2).to_pylist()
    assert len(more.summary) == 8 and not len(more.failures) and "missing" in more.notices[-1]
    assert report("out", max_groups=1).page.exists()


def test_a_language_model_s_state_dict_is_causal_and_outlives_its_file(keys):
    state = encoder(5).state_dict() | {"output_map.bias": torch.zeros(3)}
    torch.save(state, "lm_1.pickle")
    torch.save(encoder(5).state_dict(), "encoder.pickle")
    Path("vocab.txt").write_text("\n".join(TOKENIZER.vocabulary))
    keys |= {"models": "lm_*", "vocabulary": "vocab.txt", "thresholds": 1}
    with pytest.raises(ValueError, match=r"lm_1.pickle: .*give heads"):
        sweep(**keys)
    with pytest.raises(ValueError, match=r"encoder.pickle: .*give causal"):
        sweep(**keys | {"models": "encoder.pickle"}, heads=2)
    rows = sweep(**keys, heads=2).sentences()
    projector = Projector(PaperEncoder.from_state_dict(state, 2, causal=True), TOKENIZER)
    expected = [each.score for each in projector.project(read_trees("dev.trees"), 1)]
    assert rows["score"].to_pylist() == pytest.approx(expected, abs=1e-5)
    Path("lm_1.pickle").unlink()
    assert sweep(**keys, heads=2).sentences() == rows


def test_no_flipped_bit_changes_a_shard(keys):
    sweep(**keys | {"models": FIRST, "thresholds": 1, "shard_size": 1, "sample": 1})
    (path,) = Path("out/sentences").iterdir()
    expected, refused, size = read_table(path), 0, path.stat().st_size
    for at in range(0, size, 3):
        flip(path, at)
        try:
            assert read_table(path) == expected
        except DamagedError:
            refused += 1
        flip(path, at)
    assert refused > size // 3 - 10  # the rest hit the checksum's own name


@pytest.mark.parametrize("damage", [flip, lambda path: path.write_bytes(b""), Path.unlink])
@pytest.mark.parametrize(
    "name", ["sentences/*", "cache/corpus*", "cache/tokens*", "sweep.json", "summary.parquet"]
)
def test_whatever_is_damaged_is_made_again(keys, name, damage):
    keys["models"] = "runs/seed1/*"
    sweep(**keys | {"models": FIRST})
    shutil.rmtree(FIRST)
    clean = sweep(**keys | {"out": shutil.copytree("out", "clean")})
    if name == "sentences/*":
        earlier = set(Path("out").glob(name))
        sweep(**keys)
        path = min(set(Path("out").glob(name)) - earlier)
    else:
        path = min(Path("out").glob(name))
    damage(path)
    again = sweep(**keys)
    assert again.summary == clean.summary and again.sentences() == clean.sentences()


def test_damage_that_cannot_be_mended_is_named(keys):
    keys["models"] = FIRST
    result = sweep(**keys)
    shutil.rmtree(FIRST)
    flip(shard := min(Path("out/sentences").iterdir()))
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        result.sentences()
    flip("out/summary.parquet")
    with pytest.raises(ValueError, match=r"summary.parquet is damaged"):
        load_results("out")
    again = sweep(**keys)
    assert shard.name in str(again.notices) and f"missing for: {FIRST}" in again.notices[-1]


@pytest.mark.parametrize("name", ["correlations.csv", "report.html", "figures/accuracy.svg"])
@pytest.mark.parametrize("reported", [False, True])
def test_a_report_replaces_only_what_it_wrote(keys, name, reported):
    sweep(**keys | {"models": "runs/seed1/*", "thresholds": 1})
    table = "step,gen\n500,1\n1000,2\n10000,3\n"
    Path("a.csv").write_text(table)
    for _ in range(2 * reported):
        report("out", "a.csv", max_groups=0)
    Path("out/figures").mkdir(exist_ok=True)
    Path("out", name).write_text(table)
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    with pytest.raises(ValueError, match=f"{name} was not written by treeproj"):
        report("out", Path("out", name), max_groups=0)
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before
    sweep(**keys)
    assert Path("out", name).read_text() == table


def test_a_report_is_withdrawn_when_its_sweep_changes_and_only_then(keys):
    keys |= {"models": "runs/seed1/*", "thresholds": 1}
    sweep(**keys)
    page = report("out").page.read_text()
    assert not sweep(**keys).notices and Path("out/report.html").exists()
    write_model(Path("runs/seed1/checkpoint-7"), 7)
    assert "out of date" in sweep(**keys).notices[0]
    assert not Path("out/report.html").exists() and not list(Path("out/figures").iterdir())
    assert Path("out/set-aside/report/report.html").read_text() == page
    assert "Checkpoints: 4" in report("out").page.read_text()


@pytest.mark.parametrize("thresholds", [[0, 1], [1]])
def test_an_edited_summary_is_kept(keys, thresholds):
    sweep(**keys | {"models": FIRST})
    Path("out/summary.csv").write_text("with my own column")
    result = sweep(**keys | {"models": FIRST, "thresholds": thresholds})
    (kept,) = Path("out").glob("summary-*.csv")
    assert kept.read_text() == "with my own column" and kept.name in result.notices[0]
    assert FIRST in Path("out/summary.csv").read_text()


def test_a_broken_tree_is_an_error_again_once_skip_bad_is_off(keys):
    Path("broken.trees").write_text("(X a b)\n(X (X a b\n(X b a)\n")
    keys |= {"corpora": "broken.trees", "models": FIRST}
    with pytest.warns(UserWarning, match="skipped .*line 2"):
        sweep(**keys, skip_bad=True)
    with pytest.raises(ValueError, match=r"broken\.trees"):
        sweep(**keys)
