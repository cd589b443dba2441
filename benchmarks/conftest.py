import json
import random
from pathlib import Path

import pytest
import torch

from benchmarks.report import Report, synchronised
from benchmarks.workloads import Workloads
from tests.shared_data import DATA
from treeproj_fast import kernels
from treeproj_fast.kernels import matmul

REPORT, SAVED, SEED = pytest.StashKey[Report](), pytest.StashKey[dict](), pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--write-docs", action="store_true", help="update docs/performance.md")
    parser.addoption("--seed", type=int, help="of the samples; by default a fresh one")
    parser.addoption("--save", type=Path, metavar="FILE", help="keep the results as JSON")
    parser.addoption("--compare", type=Path, metavar="FILE", help="with a saved run, on its seed")
    parser.addoption("--berkeley", type=Path, metavar="JAR", help="time the Berkeley parser too")


def pytest_configure(config):
    compared, seed = config.getoption("--compare"), config.getoption("--seed")
    saved = config.stash[SAVED] = json.loads(compared.read_bytes()) if compared else {}
    config.stash[SEED] = saved.get("seed", random.randrange(10**6)) if seed is None else seed
    config.stash[REPORT] = Report(config.getoption("--write-docs"))


@pytest.fixture(scope="session")
def report(pytestconfig):
    return pytestconfig.stash[REPORT]


@pytest.fixture(scope="session")
def workloads(pytestconfig):
    data = DATA if DATA.is_dir() else None
    return Workloads(data, kernels.resolve_device(None), pytestconfig.stash[SEED])


@pytest.fixture
def timed(benchmark):
    """timed(work) gives the best time and the result, and records them with pytest-benchmark."""

    def run(work, rounds=1):
        result = benchmark.pedantic(synchronised(work), rounds=rounds)
        return benchmark.stats.stats.min, result

    return run


def pytest_sessionfinish(session):
    report, saved = session.config.stash[REPORT], session.config.stash[SAVED]
    if saved and report.less_accurate_than(saved):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    report, saved, seed = (config.stash[key] for key in (REPORT, SAVED, SEED))
    rates = matmul.rates()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    terminalreporter.section("beside the peers")
    terminalreporter.line(
        f"--seed {seed}; {torch.get_num_threads()} threads, {kernels.INSTRUCTION_SETS[-1]}, {gpu}; "
        f"oneDNN is {rates.get('onednn', 0) / rates['blas']:.2f} times F.linear; targets against "
        f"per-span passes are scaled by {Workloads.target_scale():.3f}"
    )
    for line in report.lines():
        terminalreporter.line(line)
    if saved:
        terminalreporter.section(f"since {config.getoption('--compare')}")
        changes = report.less_accurate_than(saved) + report.slower_than(saved)
        terminalreporter.line("\n".join(changes) or "nothing is slower or less accurate")
    if path := config.getoption("--save"):
        report.save(path, seed)
    if report.write_docs:
        report.update_docs()
