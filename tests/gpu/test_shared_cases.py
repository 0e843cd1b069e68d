"""Runs, under emulation, what `make gpu-check` runs on a GPU."""

import importlib

import pytest

from bench import harness
from hotrow import gpu as backend
from hotrow.backend import AttentionBackend, DenseBackend, JaggedBackend, NormalizationBackend
from tests.gpu.routing import operators_on
from tests.support import run_python

pytestmark = pytest.mark.cpu_only

FAMILIES = {
    "attention": AttentionBackend,
    "dense": DenseBackend,
    "jagged": JaggedBackend,
    "normalization": NormalizationBackend,
}


@pytest.mark.parametrize("protocol", FAMILIES.values())
def test_no_operator_is_left_to_the_cpu(protocol):
    assert not [name for name in vars(protocol) if not name.startswith("_") and not hasattr(backend, name)]


def test_the_operators_tests_pass_under_emulation(request):
    directories = [request.config.rootpath / "tests" / family for family in FAMILIES]
    run_python("-m", "pytest", "-qx", "--backend", "emulated", *directories, timeout=900)


def test_the_benchmark_runs_under_emulation(gpu, capsys, monkeypatch):
    monkeypatch.setattr(harness, "ROUNDS", 1)
    comparisons = importlib.import_module("bench.suites.cuda").COMPARISONS
    with operators_on(gpu):
        for comparison in comparisons:
            assert harness.run(comparison, list(comparison.cases)[1:3], seconds=0)
    printed = capsys.readouterr().out
    assert "32-thread blocks" in printed
    assert printed.count("of copy bandwidth") == 2 * len(comparisons) > 0
