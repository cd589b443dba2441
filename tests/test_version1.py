"""What the first release stored opens whole. It wrote ``version1/``, which never changes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.studies.toy import write_data
from treeproj_fast import Projector
from treeproj_fast.models.checkpoints import load_checkpoint, load_trainer_tensors
from treeproj_fast.studies.everything import run_all
from treeproj_fast.studies.presets import Preset, Recipe
from treeproj_fast.studies.tasks import load_task
from treeproj_fast.studies.training import history, train
from treeproj_fast.sweep import load_results, report, sweep
from treeproj_fast.trees import read_trees

RECIPE = Recipe(
    decoder_depth=1, width=4, heads=2, hidden=4, steps=6, every=3, batch=16, rate=1e-2, warmup=2
)
FINISHED = "study/runs/seq2seq-depth2-seed0"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "copy"))


@pytest.fixture
def task(tmp_path):
    return load_task("cogs", write_data(tmp_path / "data"))


def assert_holds(found, stored):
    """Columns may have been added since. A bootstrap's draws are not part of the format."""
    assert len(found) == len(stored)
    for ours, theirs in zip(found, stored):
        kept = {name: v for name, v in theirs.items() if not name.endswith(("_low", "_high"))}
        assert {name: ours[name] for name in kept} == pytest.approx(kept, abs=1e-5)


def test_a_checkpoint_opens_and_projects_as_it_did():
    checkpoint = load_checkpoint("training/step-3")
    torch.testing.assert_close(checkpoint.state, load_file("training/step-3/weights.safetensors"))
    moments = load_file("training/step-3/trainer.safetensors")
    torch.testing.assert_close(load_trainer_tensors("training/step-3"), moments)
    assert (
        checkpoint.extra == json.loads(Path("training/step-3/checkpoint.json").read_text())["extra"]
    )
    chosen = [("model", "=", "training/step-3"), ("threshold", "=", 1)]
    rows = pq.read_table("sweep/sentences", filters=chosen).to_pylist()
    gold = read_trees("dev.trees")
    found = Projector.from_pretrained("training/step-3").project(
        [gold[r["index"]] for r in rows], 1
    )
    assert [str(each.tree) for each in found] == [row["tree"] for row in rows]
    assert [each.score for each in found] == pytest.approx([r["score"] for r in rows], abs=1e-5)


def test_a_training_resumes_to_the_model_that_it_would_have_reached(task):
    earlier, steps = history("training"), []
    records = train(
        task, RECIPE, "training", device="cpu", report=lambda r: steps.append(r["step"])
    )
    assert steps == [6] and records[:2] == earlier
    found, expected = (load_checkpoint(f"{run}/step-6").state for run in ("training", FINISHED))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_a_sweep_is_read_and_reported():
    result = load_results("sweep")
    assert_holds(result.summary.to_pylist(), pq.read_table("sweep/summary.parquet").to_pylist())
    assert len(result.sentences()) == 16 and result.failures["line"].to_pylist() == [3, 3]
    Path("a.csv").write_text("step,other\n0,1\n3,2\n")
    page = report("sweep", "a.csv", max_groups=0).page.read_text()
    assert "training/step-3" in page and "for other" in page


def test_a_sweep_keeps_the_rows_of_a_deleted_checkpoint_and_withdraws_an_old_report():
    shutil.rmtree("training/step-0")
    result = sweep("sweep.toml", thresholds=[1])
    assert result.summary["step"].to_pylist() == [0, 3] and result.computed == 0
    moved = {path.name for path in Path("sweep/set-aside/report").rglob("*.*")}
    assert moved == {"report.html", "correlations.csv", "accuracy.svg"}
    assert not Path("sweep/report.html").exists() and not list(Path("sweep").glob("summary-*"))


@pytest.mark.parametrize("deleted", [[], ["sweep/cache"]])
def test_a_sweep_reruns_without_computing_or_losing_a_row(deleted):
    summary = pq.read_table("sweep/summary.parquet").to_pylist()
    before = load_results("sweep")
    sentences = before.sentences()
    for folder in deleted:
        shutil.rmtree(folder)
    for _ in range(2):
        result = sweep("sweep.toml")
        assert (result.computed, result.reused, result.set_aside) == (0, 4, 0)
        assert result.sentences() == sentences and result.failures == before.failures
        assert_holds(result.summary.to_pylist(), summary)


def test_a_study_reruns_without_training_or_probing(task):
    stored = json.loads(Path("study/results.json").read_text())["results"]
    preset = Preset(RECIPE, replace(RECIPE, steps=2), (2,), (), sentences=10, perturbed=5, probed=1)
    results = run_all(task, preset, "study", device="cpu", report=pytest.fail)
    assert results.keys() == stored.keys()
    for name in "dynamics", "accuracy", "probe", "assumption", "baselines":
        assert_holds(results[name], stored[name])


def test_results_for_a_file_that_is_now_read_otherwise_are_not_served():
    (staged,) = Path("sweep/cache").glob("corpus-*")
    table = pq.read_table(staged)
    words = pa.array([[*own, "ID"] for own in table["words"].to_pylist()])
    pq.write_table(table.set_column(2, "words", words), staged)
    before = {file.name for file in Path("sweep/sentences").iterdir()}
    assert len(sweep("sweep.toml").summary)
    assert before == {file.name for file in Path("sweep/set-aside").glob("*.parquet")}
