import re

import numpy as np
import pytest
import safetensors.numpy

import hotrow as hr
from hotrow.examples import click_log, console, ranking, score
from tests.support import run_python


def auc_in(lines):
    return float(re.fullmatch(r"(?:test )?AUC (0\.\d{4})", lines[-1])[1])


@pytest.fixture
def files(tmp_path):
    """A log in which clicks follow the item and the price, and its last 10% alone."""
    random = np.random.default_rng(0)
    items, prices, tags = random.integers(50, size=8000), random.random(8000) * 9, random.integers(9, size=(8000, 2))
    labels = random.logistic(size=8000) < 3 * np.sin(items) - 0.3 * prices + 1
    lines = [
        f"{int(y)},{price:.2f},i{item},{a}|{b}\n"
        for y, price, item, (a, b) in zip(labels, prices, items, tags, strict=True)
    ]
    for name, part in ("log.csv", lines), ("test.csv", lines[7200:]):
        (tmp_path / name).write_text("label,price,item,tags\n" + "".join(part))
    return tmp_path / "log.csv", tmp_path / "test.csv"


def test_it_learns_a_generated_log_through_a_small_cache(run):
    assert auc_in(run(ranking, "--samples", 60_000, "--cache-mib", 1)) > 0.68
    assert re.search(r"samples/s, loss=0\.\d+, hits=\d+%", run.progress)


def test_numeric_columns_are_optional(run, files):
    assert auc_in(run(ranking, files[0], "--batch-size", 64)) > 0.8


def test_auc_counts_pairs_and_ties():
    random = np.random.default_rng(0)
    labels, scores = random.integers(2, size=200).astype(np.float32), random.integers(10, size=200)
    differences = scores[labels == 1, None] - scores[labels == 0]
    assert click_log.auc(labels, scores) == pytest.approx((np.sign(differences).mean() + 1) / 2)


def test_an_interrupted_run_resumes_to_the_same_bits(run, files, tmp_path, monkeypatch):
    arguments = files[0], "--dense", "price", "--epochs", 3, "--batch-size", 256, "--checkpoint-every", 2000, "--path"
    whole = run(ranking, *arguments, tmp_path / "whole")

    steps = iter(range(45))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(console.Progress, "advance", lambda *_, **__: next(steps))
        run(ranking, *arguments, tmp_path / "interrupted")
    assert run(ranking, *arguments, tmp_path / "interrupted") == whole
    assert "10.3k/21.6k" in run.progress

    def final_state(name):
        with hr.Embeddings.open(tmp_path / name) as tables:
            return tables.restore(), tables.read_rows(
                "item", hr.hash_ids([f"i{n}" for n in range(50)], 2**48)
            ).tobytes()

    assert final_state("interrupted") == final_state("whole")
    with pytest.raises(SystemExit, match="trained on another log"):
        run(ranking, files[1], *arguments[1:], tmp_path / "whole")


@pytest.mark.parametrize(("dtype", "loss"), [("float32", 1e-4), ("bfloat16", 0.002), ("int8", 0.002), ("int4", 0.01)])
def test_an_export_scores_as_the_model_did(run, files, tmp_path, dtype, loss):
    options = "--dense", "price", "--batch-size", 64, "--export", tmp_path / "model", "--export-dtype", dtype
    trained = auc_in(run(ranking, files[0], *options))
    assert trained > 0.85
    with hr.Embeddings.open(tmp_path / "model" / "tables", read_only=True) as tables:
        assert {table.dtype for table in tables.tables} == {dtype}
    assert auc_in(run(score, tmp_path / "model", files[1], "--label", "label")) == pytest.approx(trained, abs=loss)


def test_scoring_needs_no_torch(run, files, tmp_path):
    run(ranking, files[0], "--dense", "price", "--export", tmp_path / "model")
    code = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('hotrow.examples.score', run_name='__main__')"
    )
    scores = np.array(run_python(tmp_path / "model", files[1], code=code).split(), float)
    assert len(scores) == 800 and ((scores > 0) & (scores < 1)).all()


def test_weights_from_elsewhere_are_refused(run, files, tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(1)}, tmp_path / "dense.safetensors")
    with pytest.raises(SystemExit, match="not written by the ranking example"):
        run(score, tmp_path, files[1])


def test_errors_end_the_program_with_their_cause(run, tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.csv: no such file"):
        run(ranking, tmp_path / "missing.csv")
    (tmp_path / "tiny.csv").write_text("label,item\n1,a\n0,b\n")
    with pytest.raises(SystemExit, match="last 10% of the 2 samples must hold both labels"):
        run(ranking, tmp_path / "tiny.csv")
