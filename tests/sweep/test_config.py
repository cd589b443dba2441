import re
import sys
from pathlib import Path

import pytest

import treeproj_fast.sweep
from tests.sweep.inputs import write_config
from treeproj_fast.cli.main import main
from treeproj_fast.sweep import SweepConfig, sweep
from treeproj_fast.sweep.paths import run_and_step

CLEAN = 'models = ["runs/*"]\ncorpora = ["a.txt"]\nthresholds = [2]\nout = "out"\n'


@pytest.fixture
def treeproj(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["treeproj", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n").replace(" = ", "=").strip(),
        CLEAN.replace("[", "").replace("]", "").replace('"', "'"),
    ],
)
def test_configs_as_editors_save_them(tmp_path, text):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "saved.toml").write_bytes(text.encode())
    assert SweepConfig.read(tmp_path / "saved.toml") == SweepConfig.read(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace('"out"', "“out”").encode(), "line 4.*straight quotes"),
        (CLEAN.replace("runs/", "runs\\").encode(), "line 1.*write /"),
        (CLEAN.replace("a.txt", "data\\test.txt").encode(), "backslash"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (f"[slurm]\n{CLEAN}".encode(), r"under \[slurm\]"),
        (b"", "models is missing"),
    ],
)
def test_a_config_that_cannot_be_read_names_the_cause(tmp_path, saved, message):
    (tmp_path / "saved.toml").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        SweepConfig.read(tmp_path / "saved.toml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"treshold": 1}, "did you mean thresholds"),
        ({"models": [{"path": "runs/*", "head": 2}]}, "did you mean heads"),
        ({"models": ["runs/*/check*", "rnus/*"]}, r"rnus/\* matches no model"),
        ({"models": "runs/seed3"}, "runs/seed3 matches no model"),
        ({"corpora": "*.mrg"}, "matches no file"),
        ({"thresholds": [0, 3]}, "checkpoint-500: threshold must be from 0 to 2"),
        ({"thresholds": [1.5]}, "whole numbers"),
        ({"thresholds": []}, "empty"),
        ({"thresholds": [True]}, "whole numbers"),
        ({"models": [3]}, "models takes text"),
        ({"out": " "}, "out takes text"),
        ({"slurm": 3}, "table of submitit's"),
        ({"layers": 7}, "layer must be"),
        ({"sample": 0}, "at least 1"),
        ({"add_bos": "no"}, "true or false"),
        ({"decoder": "ckyy"}, "greedy, cky"),
        ({"device": "gpu"}, "device must be"),
        ({"workers": 0}, "at least 1"),
        ({"on_slurm": True, "slurm": {"cluster": "local", "timeout": 5}}, "timeout"),
    ],
)
def test_mistakes_are_reported_before_any_work(keys, change, message):
    with pytest.raises(ValueError, match=message):
        sweep(**keys | change)
    assert not list(Path("out").glob("*.*"))


def test_a_user_s_files_and_a_later_release_s_are_left_alone(keys):
    Path("summary.csv").write_text("mine")
    with pytest.raises(ValueError, match="not a sweep's"):
        sweep(**keys | {"out": "."})
    Path("sweep.json").write_text('{"format": "treeproj_fast.sweep", "version": 2}')
    with pytest.raises(ValueError, match="later release"):
        sweep(**keys | {"out": "."})
    assert Path("summary.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "run", "step"),
    [
        ("runs/seed1/checkpoint_1000.pickle", "runs/seed1", 1000),
        ("../run2/checkpoint-30", "../run2", 30),
        ("a/global_step50/hf", "a/hf", 50),
        ("a/epoch=3-step=700.ckpt", "a", 700),
        ("a/checkpoint_step_9.pt", "a", 9),
        ("a/000200", "a", 200),
        ("step7", ".", 7),
        ("EleutherAI/pythia-70m@step143000", "EleutherAI/pythia-70m", 143000),
        ("google/multiberts-seed_0-step_20k", "google/multiberts-seed_0", 20000),
        ("openai-community/gpt2", "openai-community/gpt2", None),
        ("runs/seed1", "runs/seed1", None),
    ],
)
def test_runs_and_steps_are_read_from_paths(name, run, step):
    assert run_and_step(name) == (run, step)


def test_the_command_from_another_folder(keys, treeproj, monkeypatch, tmp_path):
    config = write_config(tmp_path / "sweep.toml", keys)
    monkeypatch.chdir("runs")
    status, out, _ = treeproj("sweep", config, "--dry-run")
    assert status == 0 and "3 steps from 500 to 10000" in out and "288 are to compute" in out
    assert not (tmp_path / "out").exists()
    assert treeproj("sweep", config)[:2] == (0, f"{tmp_path / 'out' / 'summary.csv'}\n")
    Path("seed2/checkpoint-9").mkdir()
    status, _, err = treeproj("sweep", config)
    assert status == 3 and "0 shards computed, 12 reused" in err and "holds no model" in err
    assert treeproj("report", "../out", "--max-groups", 0)[:2] == (0, "../out/report.html\n")
    assert "holds no model" in Path("../out/report.html").read_text()


@pytest.mark.parametrize(
    ("package", "option", "extra"),
    [
        ("pyarrow", "--dry-run", "sweep"),
        ("distributed", "--scheduler=tcp://127.0.0.1:1", "dask"),
        ("submitit", "--slurm", "slurm"),
    ],
)
def test_a_missing_extra_is_named(keys, treeproj, monkeypatch, package, option, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "treeproj_fast.sweep.slurm", raising=False)
    if extra == "sweep":
        monkeypatch.delitem(sys.modules, "treeproj_fast.sweep.planning")
        assert treeproj_fast.sweep.TreeScoreMonitor
    status, _, _ = treeproj("sweep", write_config(Path("sweep.toml"), keys), option)
    assert f"pip install 'treeproj_fast[{extra}]'" in status


def test_the_manual_s_examples(keys):
    manual = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text("utf-8")
    first, entries, slurm = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    Path("entries.toml").write_text(entries + slurm)
    assert SweepConfig.read("entries.toml").models[0].revisions == ("step1000", "step143000")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0], names)
    assert len(names["rows"]) == 12 and names["page"].exists()
    Path("sweep.toml").write_text(first)
    assert len(sweep("sweep.toml").summary) == 18
