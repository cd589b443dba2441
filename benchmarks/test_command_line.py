"""The command line's start-up, and ``treeproj project``."""

import pytest

import treeproj_fast as tp
from benchmarks.commands import text_file, time_command, time_start_up, treeproj
from benchmarks.report import duration
from benchmarks.workloads import PRETRAINED


def test_help(timed, report):
    ours, _ = timed(lambda: treeproj("--help"), rounds=5)
    report.figure("`treeproj --help`", duration(ours), "300 ms", ours < 0.3)


@pytest.fixture
def model(workloads):
    if not workloads.pretrained:
        pytest.skip("needs a pretrained model")
    return PRETRAINED["minilm"]


def test_start_up(report, model, tmp_path):
    time_start_up(report, tmp_path, ["project", model], "from transformers import BertModel")


def test_project(timed, report, workloads, model, tmp_path):
    project, sentences = tp.Projector.from_pretrained(model).project, workloads.cogs(1000)
    time_command(timed, report, tmp_path, ["project", model], "COGS (MiniLM)", sentences, project)


def test_a_long_sentence(report, workloads, model, tmp_path):
    """Its words are those of one token, so that it fits the model."""
    words = list(dict.fromkeys(word for sentence in workloads.news(300) for word in sentence))
    found = tp.Projector.from_pretrained(model).tokenize([[word] for word in words])
    single = {word for word, tokens in zip(words, found) if len(tokens.ids) == 3}
    sentence = [word for each in workloads.news(100) for word in each if word in single][:500]
    done = treeproj("project", model, text_file(tmp_path, [sentence]))
    assert len(tp.Tree.from_string(done.printed)) == 500
    work = "`treeproj project`, MiniLM, one sentence of 500 words, CPU time"
    report.costs[work] = done.cpu_seconds
    target = 35 / workloads.target_scale()
    report.figure(work, duration(done.cpu_seconds), duration(target), done.cpu_seconds < target)
