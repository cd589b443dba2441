import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from scipy.stats import spearmanr

import treeproj_fast as tp
from treeproj_fast.cli.main import main
from treeproj_fast.models.checkpoints import load_checkpoint
from treeproj_fast.studies.dynamics import dynamics
from treeproj_fast.studies.everything import run_all
from treeproj_fast.studies.presets import get_preset
from treeproj_fast.studies.tasks import load_task
from treeproj_fast.studies.training import history
from treeproj_fast.trees import bracket_score, read_trees

RUN = "runs/seq2seq-depth2-seed0"


@pytest.fixture(scope="module")
def finished(toy_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    return out, run_all(load_task("cogs", toy_data), get_preset("tiny", "cogs"), out)


@pytest.fixture
def study(finished, toy_data, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the finished study. Gives its JSON, its text or its error."""
    monkeypatch.chdir(shutil.copytree(finished[0], tmp_path / "copy"))
    shutil.copytree(toy_data, "data")

    def run(command):
        monkeypatch.setattr(sys, "argv", ["treeproj", "study", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        out, run.stderr = capsys.readouterr()
        return stop.value.code or (json.loads(out) if "--json" in command else out)

    return run


def test_the_dynamics_are_the_projectors_at_the_tuned_threshold(finished):
    out, results = finished
    gold = read_trees(out / "gold.trees")
    points = [point for point in results["dynamics"] if point["group"] == "seq2seq-depth2"]
    assert [point["step"] for point in points] == [0, 3, 6, 9] * 2
    totals = [0, 0]
    for point in points:
        projector = tp.Projector.from_pretrained(out / point["model"])
        found = projector.project(gold, point["threshold"])
        assert point["t_score"] == pytest.approx(tp.t_score(found), abs=1e-6)
        assert point["t_parseval"] == pytest.approx(bracket_score(gold, [p.tree for p in found]).f1)
        for threshold, f1 in projector.tune_threshold(gold).t_parseval.items():
            totals[threshold] += f1
    assert {point["threshold"] for point in points} == {totals.index(max(totals))}


def test_the_threshold_can_be_tuned_at_each_checkpoint(finished, tmp_path):
    out, gold = finished[0], finished[0] / "gold.trees"
    for point in dynamics(out / RUN, gold, tmp_path, per_checkpoint=True):
        tuning = tp.Projector.from_pretrained(point["model"]).tune_threshold(read_trees(gold))
        assert point["t_parseval"] == pytest.approx(max(tuning.t_parseval.values()))


@pytest.mark.parametrize(
    "command", ["baselines {}", f"perturb {RUN} {{}}", f"dynamics {RUN} {{}} --out of-{{}}"]
)
def test_a_broken_tree_is_an_error_unless_skipped(study, command):
    Path("broken.trees").write_text(Path("gold.trees").read_text() + "(X (X a b) c\n")
    broken, clean = (command.replace("{}", name) for name in ("broken.trees", "gold.trees"))
    assert "broken.trees, line" in study(broken)
    assert study(f"{broken} --skip-bad --json") == study(f"{clean} --json")


def test_all_resumes_in_a_moved_folder_without_training(study, finished):
    assert study("all cogs --data data --out . --preset tiny --json") == finished[1]
    assert study.stderr == ""
    assert json.loads((finished[0] / "results.json").read_text())["results"] == finished[1]
    assert all(finished[1].values())
    for name in ("dynamics.png", "findings.png"):
        assert (finished[0] / name).read_bytes().startswith(b"\x89PNG")


def test_all_outlives_a_deleted_checkpoint_and_a_damaged_probe(study):
    command = "all cogs --data data --out . --preset tiny --json"
    before = study(command)
    shutil.rmtree("runs/seq2seq-depth2-seed1/step-3")
    probe = next(Path("probes").iterdir())
    probe.write_text(probe.read_text().replace('"probe_f1": ', '"probe_f1": 1'))
    assert study(command) == before and study.stderr.count("probe_f1") == 1


@pytest.mark.parametrize(
    "command", ["all cogs --data data --preset tiny", f"dynamics {RUN} gold.trees"]
)
@pytest.mark.parametrize("out", [".", "new"])
def test_a_user_s_picture_is_not_replaced(study, command, out):
    Path(out).mkdir(exist_ok=True)
    Path(out, "dynamics.png").write_text("mine")
    assert "dynamics.png was not written by treeproj" in study(f"{command} --out {out}")
    assert Path(out, "dynamics.png").read_text() == "mine"


@pytest.mark.parametrize("dataset", ["m-pcfgset", "geoquery"])
def test_all_on_the_other_data_sets(study, dataset):
    text = study(f"all {dataset} --data data --out other --preset tiny --seeds 1")
    assert {"trends", "perturbation", "baselines", "probe_trends"} <= set(text.splitlines())
    assert ("strings-best" in text) == (dataset == "m-pcfgset")


def test_single_commands_agree_with_all(study, finished):
    results = finished[1]
    last = f"{RUN}/step-9 gold.trees --threshold {results['probe'][0]['threshold']} --json"
    for command, name in (
        ("perturb", "perturbation"),
        ("assumption", "assumption"),
        ("probe --preset tiny", "probe"),
    ):
        (row,), expected = study(f"{command} {last}")[name], results[name][-1]
        numbers = {key for key in row.keys() & expected.keys() if key != "run"}
        assert len(numbers) >= 4 and all(row[key] == expected[key] for key in numbers)
    (row,) = study(f"baselines --model {last}")["baselines"]
    assert row | {"run": "seq2seq-depth2-seed0"} == results["baselines"][0]
    trained = study("train cogs --data data --out again --preset tiny --json")["history"]
    assert [r["loss"] for r in trained] == [r["loss"] for r in history(RUN)]
    assert study("data cogs --data data --out plain") == ""
    assert read_trees("plain/gold.trees") == read_trees("gold.trees")


def test_generalisation_of_the_authors_state_dicts_with_a_table(study, finished):
    accuracies = {3: (10, 7), 6: (20, 1), 9: (30, 4)}
    for step in accuracies:
        checkpoint = load_checkpoint(f"{RUN}/step-{step}")
        torch.save(checkpoint.state, f"checkpoint_{step}.pickle")
    files = {
        "words.txt": "\n".join(checkpoint.tokenizer.vocabulary),
        "theirs.toml": 'models = ["checkpoint_*.pickle"]\nvocabulary = "words.txt"\nheads = 4',
        "table.csv": "step,in_domain,generalisation\n"
        + "".join(f"{step},{a},{b}\n" for step, (a, b) in accuracies.items()),
    }
    for name, text in files.items():
        with open(name, "w") as file:
            file.write(text)
    common = "theirs.toml gold.trees --out theirs --json"
    Path("headless.toml").write_text(files["theirs.toml"].removesuffix("heads = 4"))
    for command in "perturb headless.toml gold.trees", "dynamics headless.toml gold.trees --out x":
        assert "give heads" in study(command)
    assert "--accuracies" in study(f"generalise {common}")
    rows = study(f"generalise {common} --accuracies table.csv")["generalisation"]
    scores = [point["t_score"] for point in study(f"dynamics {common}")["dynamics"]]
    assert [row["rho"] for row in rows[:2]] == pytest.approx(
        [-0.5, spearmanr(scores, [7, 1, 4])[0]]
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("all wsj --data data --out x", "unknown data set 'wsj'"),
        ("all cogs --data data --out x --preset huge", "unknown preset"),
        ("all cogs --data nowhere --out x", "train.tsv: No such file"),
        ("all geoquery --data data --out . --preset tiny", "holds other trees"),
        ("data geoquery --data data --out .", "holds something else"),
        (f"train cogs --data data --out {RUN}", "choose another folder"),
        ("train cogs --data data --out x --steps 0", "steps must be positive"),
        (f"perturb {RUN} gold.trees --variance 0", "variance must be positive"),
        (f"perturb {RUN} gold.trees --sample 0", "sample must be positive"),
        (f"perturb {RUN} data/m-pcfgset/val.src", "val.src, line 1: the tokenizer does not know"),
        (f"probe {RUN} gold.trees --threshold 2", "threshold must be from 0 to 1"),
        (f"probe {RUN} gold.trees --sample 4", "at least 5 different sentences"),
        (f"dynamics {RUN} data/geoquery/geo880.trees --out x", "the tokenizer does not know"),
    ],
)
def test_bad_input_is_one_line(study, command, message):
    assert message in study(command)
