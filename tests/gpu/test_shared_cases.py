"""The GPU back end has every operator, and their benchmark runs on it under emulation."""

import importlib

import pytest

from bench import harness
from hotrow import gpu as backend
from hotrow.backend import AttentionBackend, DenseBackend, JaggedBackend, NormalizationBackend, RetrievalBackend
from tests.gpu.routing import operators_on

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    "protocol", [AttentionBackend, DenseBackend, JaggedBackend, NormalizationBackend, RetrievalBackend]
)
def test_no_operator_is_left_to_the_cpu(protocol):
    assert not [name for name in vars(protocol) if not name.startswith("_") and not hasattr(backend, name)]


def test_the_benchmark_runs_under_emulation(gpu, capsys, monkeypatch):
    monkeypatch.setattr(harness, "ROUNDS", 1)
    comparisons = importlib.import_module("bench.suites.cuda").COMPARISONS
    with operators_on(gpu):
        for comparison in comparisons:
            assert harness.run(comparison, list(comparison.cases)[1:3], seconds=0)
    printed = capsys.readouterr().out
    assert "32-thread blocks" in printed
    assert printed.count("of copy bandwidth") == 2 * len(comparisons) > 0
