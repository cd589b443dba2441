import base64
import csv
import re
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.sweep.inputs import make_inputs, write_model
from treeproj_fast import Projector
from treeproj_fast.sweep import load_results, report, sweep
from treeproj_fast.sweep.accuracies import read_accuracies
from treeproj_fast.sweep.figures import curves
from treeproj_fast.sweep.tables import read_notes


def pictures(page):
    found = re.findall(r'<img alt="(\w+)[^"]*" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return [(kind, ElementTree.fromstring(base64.b64decode(data))) for kind, data in found]


def test_the_page_holds_every_figure_and_chooses_a_checkpoint(tmp_path):
    result = sweep(**make_inputs(tmp_path) | {"layers": [1, -1]} | absolute(tmp_path))
    shutil.rmtree(tmp_path / "runs")
    rows = [row for row in result.summary.to_pylist() if (row["threshold"], row["layer"]) == (0, 1)]
    rows.sort(key=lambda row: row["t_score"])
    lines = [f"{r['model']},{(0, 2, 1, 3, 5, 4)[i]},{i**2}" for i, r in enumerate(rows)]
    (tmp_path / "a.csv").write_text("\n".join(["model,dev,gen", *lines]))
    written = report(result.folder, tmp_path / "a.csv")
    assert (written.choice.spearman, written.choice.chosen) == (1, rows[-1]["model"])
    (dev,) = [c for c in written.correlations if (c.accuracy, c.predictor) == ("gen", "dev")]
    assert dev.spearman == pytest.approx(1 - 6 * 4 / (6 * 35))
    assert (dev.chosen, dev.chosen_accuracy, dev.best_accuracy) == (rows[4]["model"], 16, 25)
    page = written.page.read_text()
    kinds = ["accuracy", "training", "settings", "chart", "tree"]
    assert [kind for kind, _ in pictures(page)] == kinds
    assert len(list((result.folder / "figures").glob("*.svg"))) == 5
    assert f"Choose {rows[-1]['model']}" in page and not re.search("href=|src=.(?!data:)", page)
    with pytest.raises(ValueError, match="only dev, gen"):
        report(result.folder, tmp_path / "a.csv", target="test")


def absolute(folder):
    names = {"models": "runs/*/checkpoint-*", "corpora": "dev.trees", "out": "out"}
    return {key: folder / name for key, name in names.items()}


def test_words_stay_text(keys):
    for name in "<script>", "_$b$":
        write_model(Path(name), 0)
    Path("<i>.txt").write_text("<script> =1+1 $x$\n<b>zebra\n")
    Path("a.csv").write_text("model,=1+1,<u>\n<script>,1,2\n_$b$,2,3\n<img>,3,4\n")
    sweep(**keys | {"models": ["<script>", "_$b$"], "corpora": "<i>.txt", "thresholds": 1})
    page = report("out", "a.csv", figure_format="pdf", max_groups=1).page.read_text()
    assert not re.search("<(script|i|u|b|img)>", page) and "&lt;script&gt; =1+1 $x$" in page
    texts = {kind: set(svg.itertext()) for kind, svg in pictures(page)}
    assert texts["chart"] & texts["tree"] >= {"<script>", "=1+1", "$x$"}
    assert texts["models"] >= {"<script>", "_$b$"}
    assert next(Path("out/figures").glob("chart*")).read_bytes().startswith(b"%PDF")
    with open("out/correlations.csv", newline="") as file:
        assert next(csv.DictReader(file))["accuracy"] == "'=1+1"


def test_the_stored_chart_is_the_projector_s(keys):
    name = "runs/seed1/checkpoint-500"
    sweep(**keys | {"models": name, "thresholds": 1})
    (shard,) = read_notes(Path("out/summary.parquet"))["examples"][name]["dev.trees"]
    example = read_notes(Path("out/sentences", shard))["example"]
    (expected,) = Projector.from_pretrained(name).charts([example["words"]], 1)
    torch.testing.assert_close(torch.tensor(example["charts"][0][3]), expected.cpu())


def test_a_band_is_one_standard_deviation_across_runs():
    same = {"t_parseval": None, "sentence": None, "score_kind": "split"}
    rows = [same | {"step": s, "t_score": s + seed} for s in (1, 5) for seed in (0, 2, 4)]
    (axes,) = curves({"runs": rows}).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 3], [5, 7]]
    corners = np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)
    assert corners.tolist() == [[1, 1], [1, 5], [5, 5], [5, 9]]


def test_a_folder_that_is_no_finished_sweep_is_refused(keys):
    with pytest.raises(ValueError, match="not a sweep's folder"):
        report("runs")
    sweep(**keys | {"models": "runs/seed1/checkpoint-500"})
    Path("out/summary.parquet").unlink()
    with pytest.raises(ValueError, match="has not finished"):
        load_results("out")


SUMMARY = [
    {"model": f"runs/seed{seed}/step{step}", "run": f"runs/seed{seed}", "step": step}
    for seed in (1, 2)
    for step in (2, 500, 1000, 2000)
]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return read_accuracies(tmp_path / "a.csv", SUMMARY, encoding)


@pytest.mark.parametrize(
    "text",
    [
        "model,gen\nruns/seed1/step500,0.25\nruns/seed2/step1000,0.5",
        "\ufeffModel , gen\r\n\r\n./runs/seed1/step500/, .25\r\nseed2/step1000 ,5E-01\r\n,\r\n",
        "checkpoint\tgen\nC:\\work\\runs\\seed1\\step500\t25%\n/data/runs/seed2/step1000\t50 %\n",
        "sep=;\nResults;;\n;;\nRun;Step;gen\nseed1;500;0,25\nseed2;1.000;0,5\nseed2;500;#N/A\n",
        ',seed,step,gen,\n0,1,500.0,"0,25",\n1,2,"1,000",0.5,\n2,2,500\n',
        "model,step,gen\nruns/seed1,500,0.25\nruns/seed2,1\u00a0000,0.5\nruns/seed1,500,0.25\n",
    ],
)
def test_accuracy_tables_as_spreadsheets_save_them(tmp_path, text):
    expected = {"gen": {"runs/seed1/step500": 0.25, "runs/seed2/step1000": 0.5}}
    assert read(tmp_path, text) == read(tmp_path, text, "utf-16") == (expected, [])


def test_what_is_not_used_is_listed(tmp_path):
    found = read(tmp_path, "run,step,gen,note\nseed1,500,1,ok\nseed3,500,2,\nMean,,1.5,\n")
    assert found.columns == {"gen": {"runs/seed1/step500": 1}}
    assert [re.search("line .|note", m)[0] for m in found.left_out] == ["line 3", "line 4", "note"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,gen\n500,1\n", "line 2: .* fits both"),
        ("seed;step;gen\n1;2.000;1\n", "line 2: .* fits both"),
        ("seed,step,gen\n1,500,0,25\n", "line 2: more cells"),
        ("seed,step,gen\n1,500,1\n1,500,2\n", "line 3: a second"),
        ("seed,step,gen\n1,500,10%\n2,500,20\n", "line 3: .* % sign"),
        ("seed,step,gen\n1,500,1\n2,500,o.5\n", "line 3: gen is 'o.5'"),
        ("seed,step,gen,gen\n", "two columns"),
        ("seed,step,gen\n9,500,1\n", "no row names"),
        ("a,b\n1,2\n", "no header"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
