"""Runs the tables' benchmark and the examples on the GPU back end, under emulation."""

import importlib
import sys

import pytest

import hotrow as hr
from bench import harness
from hotrow import gpu as backend
from hotrow.backend.embeddings import TablesBackend
from tests.gpu.streams import pretend_cuda
from tests.support import run_python

pytestmark = pytest.mark.cpu_only


def test_nothing_is_left_to_the_cpu():
    assert not [name for name in vars(TablesBackend) if not name.startswith("_") and not hasattr(backend, name)]


def test_the_interpreter_exits_with_prefetches_in_flight_and_may_still_close(request, tmp_path):
    code = f"""
        import atexit, sys, threading
        sys.path.append({str(request.config.rootpath)!r})

        @atexit.register  # first, and so it runs last
        def close():
            print(sum(thread.name.startswith("hotrow-") for thread in threading.enumerate()))
            emb.close()

        import hotrow as hr
        from tests.gpu import emulation

        emulation.install()
        emb = hr.Embeddings([hr.Table("w", 10**6, 4)], hr.SGD(1), device="cuda", path=sys.argv[1], cache_bytes=1 << 16)
        emb.write_rows("w", [7], [[1, 2, 3, 4]])
        for batch in [hr.Batch(range(start, start + 50), range(51)) for start in range(0, 50_000, 50)]:
            emb.prefetch(batch)
        """
    assert run_python(tmp_path, code=code) == "0\n"
    assert hr.Embeddings.open(tmp_path).read_rows("w", [7]).tolist() == [[1, 2, 3, 4]]


def test_the_benchmark_runs_under_emulation(gpu, capsys, monkeypatch):
    monkeypatch.setattr(harness, "ROUNDS", 1)
    for comparison in importlib.import_module("bench.suites.cuda_tables").COMPARISONS:
        assert harness.run(comparison, list(comparison.cases)[::5], seconds=0)
    assert "EmbeddingBag" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("example", "options"),
    [
        ("ranking", "--samples 400 --batch-size 128 --dim 4 --cache-mib 1"),
        ("next_item", "--users 6 --epochs 1 --dim 8 --layers 1 --max-length 12 --negatives 16"),
    ],
    ids=["ranking", "next_item"],
)
def test_the_examples_give_the_cpus_result(example, options, gpu, capsys, monkeypatch):
    def result(device):
        monkeypatch.setattr(sys, "argv", ["example", *options.split(), "--device", device])
        importlib.import_module(f"hotrow.examples.{example}").main()  # `make gpu-check` may lack their packages
        return capsys.readouterr().out.splitlines()[-1]

    expected = result("cpu")
    with pretend_cuda():
        assert result("cuda") == expected
