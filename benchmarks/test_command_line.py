"""The command line's start-up, and ``treeproj project``."""

import pytest

import treeproj_fast as tp
from benchmarks.commands import time_command, treeproj
from benchmarks.report import duration
from benchmarks.workloads import PRETRAINED


def test_help(timed, report):
    ours, _ = timed(lambda: treeproj("--help"), rounds=5)
    report.figure("`treeproj --help`", duration(ours), "300 ms", ours < 0.3)


@pytest.mark.parametrize("count", [3, 1000])
def test_project(timed, report, workloads, tmp_path, count):
    if not workloads.pretrained:
        pytest.skip("needs a pretrained model")
    name, sentences = PRETRAINED["minilm"], workloads.cogs(count)
    project = tp.Projector.from_pretrained(name).project
    time_command(timed, report, tmp_path, ["project", name], "COGS (MiniLM)", sentences, project)
