"""What the benchmark suite does with its results."""

import json

import pytest

from benchmarks.report import Report


def measured(seconds, rate, f1):
    report = Report()
    report.speed("parsing", seconds, "peer", 3.0, target=2)
    report.printed_only.rate("tagging", rate)
    report.accuracy("F1", f1, recorded=0)
    return report


def test_what_became_slower_or_less_accurate(tmp_path):
    measured(1.0, 100, 87.0).save(tmp_path / "run.json", seed=5)
    saved = json.loads((tmp_path / "run.json").read_text())
    alike, worse = measured(1.1, 200, 86.8), measured(2.0, 25, 86.0)
    assert saved["seed"] == 5 and not alike.slower_than(saved) + alike.less_accurate_than(saved)
    assert worse.slower_than(saved) == ["slower, by 2.00x: parsing", "slower, by 4.00x: tagging"]
    assert worse.less_accurate_than(saved) == ["less accurate, 87.00 to 86.00: F1"]


def test_an_accuracy_that_fell_fails():
    with pytest.raises(AssertionError, match=r"F1 fell from 87 to 86\.00"):
        Report().accuracy("F1", 86.0, recorded=87)


def test_targets_are_printed_but_stay_out_of_the_manual(tmp_path):
    page, report = tmp_path / "page.md", measured(2.0, 1, 1)
    page.write_text("<!-- results -->\nhead\nrule\n| old | 1 s | | | |\n<!-- /results -->\n")
    report.update_docs(page)
    assert "| parsing | 2 s | peer | 3 s | 1.5x | 2x, MISSED |" in report.lines()
    assert page.read_text().splitlines()[3:-1] == [
        "| old | 1 s |  |  |  |",
        "| parsing | 2 s | peer | 3 s | 1.5x |",
    ]
