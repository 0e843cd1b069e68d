import _thread
import re
import signal
import threading
import zlib

import numpy as np
import pytest
import safetensors.numpy

import hotrow as hr
from hotrow.examples import click_log, console, ranking, score
from hotrow.examples.files import connect
from tests.support import run_python


def auc_in(lines):
    return float(re.fullmatch(r"(?:test )?AUC (0\.\d{4})", lines[-1])[1])


def interrupt(run, monkeypatch, steps, *arguments):
    steps = iter(range(steps))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(console.Progress, "advance", lambda *_, **__: next(steps))
        run(ranking, *arguments)


def final_state(path):
    with hr.Embeddings.open(path) as tables:
        return tables.restore(), tables.read_rows("item", hr.hash_ids([f"i{n}" for n in range(50)], 2**48)).tobytes()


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
    assert auc_in(run(ranking, "--samples", 60_000, "--batch-size", 512, "--cache-mib", 1)) > 0.68
    assert re.search(r"samples/s, loss=0\.\d+, hits=\d+%", run.progress)


def test_numeric_columns_are_optional(run, files):
    assert auc_in(run(ranking, files[0], "--batch-size", 64)) > 0.8


def test_a_small_log_gets_small_batches(run):
    arguments = ranking, "--samples", 2000
    assert auc_in(run(*arguments)) > 0.6 > auc_in(run(*arguments, "--batch-size", 512))


def test_an_interrupted_run_resumes_to_the_same_bits(run, files, tmp_path, monkeypatch):
    arguments = files[0], "--dense", "price", "--epochs", 3, "--batch-size", 256, "--checkpoint-every", 2000
    arguments += "--shuffle-buffer", 2000, "--path"
    whole = run(ranking, *arguments, tmp_path / "whole")

    interrupt(run, monkeypatch, 45, *arguments, tmp_path / "interrupted")
    assert run(ranking, *arguments, tmp_path / "interrupted") == whole
    assert "10.3k/21.6k" in run.progress

    assert final_state(tmp_path / "interrupted") == final_state(tmp_path / "whole")
    files[0].write_text(files[0].read_text().replace(",i7,", ",i8,", 1))
    with pytest.raises(SystemExit, match="trained on another log"):
        run(ranking, *arguments, tmp_path / "whole")


def test_a_run_of_the_first_release_resumes_in_its_own_order(run, files, tmp_path, monkeypatch):
    """It shuffled the whole log, and named the log by the checksums of its arrays."""
    arguments = files[0], "--dense", "price", "--batch-size", 512, "--checkpoint-every", 2000, "--path"
    run(ranking, *arguments, tmp_path / "whole")
    interrupt(run, monkeypatch, 6, *arguments, tmp_path / "old")
    (log,) = click_log.StoredLog(files[0], "label", ["price"]).read(0, 7200)
    arrays = log.labels, log.dense, *(array.astype(np.int64) for bag in log.bags.values() for array in bag)
    with hr.Embeddings.open(tmp_path / "old") as tables:
        state = safetensors.numpy.load(tables.restore())
        del state["log_checksum"], state["shuffle_buffer"]
        tables.checkpoint(safetensors.numpy.save(state | {"fingerprint": np.array(list(map(zlib.crc32, arrays)))}))

    with pytest.raises(SystemExit, match="trained on another log"):
        run(ranking, files[1], *arguments[1:], tmp_path / "old")
    monkeypatch.setattr("hotrow.examples.files.BLOCK_ROWS", 2048)
    run(ranking, *arguments, tmp_path / "old", "--shuffle-buffer", 512)
    assert final_state(tmp_path / "old")[1] == final_state(tmp_path / "whole")[1]


@pytest.mark.parametrize(("dtype", "loss"), [("float32", 1e-4), ("bfloat16", 0.002), ("int8", 0.002), ("int4", 0.01)])
def test_an_export_scores_as_the_model_did(run, files, tmp_path, dtype, loss):
    options = "--dense", "price", "--batch-size", 64, "--export", tmp_path / "model", "--export-dtype", dtype
    trained = auc_in(run(ranking, files[0], *options))
    assert trained > 0.85
    with hr.Embeddings.open(tmp_path / "model" / "tables", read_only=True) as tables:
        assert {table.dtype for table in tables.tables} == {dtype}
    assert auc_in(run(score, tmp_path / "model", files[1], "--label", "label")) == pytest.approx(trained, abs=loss)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_export_that_would_fail_does_so_before_the_training(run, files, tmp_path, monkeypatch, dtype):
    """Without --path, the trained model would be lost."""
    arguments = ranking, files[1], "--batch-size", 4096, "--admit-after", 1, "--export-dtype", dtype, "--export"
    assert run(*arguments, tmp_path / "model") == run(*arguments, tmp_path / "model")
    monkeypatch.delattr(ranking, "train")
    for change in ("--dim", 8), ("--seed", 1), ("--export-dtype", "int4"), ("--dense", "price"):
        with pytest.raises(SystemExit, match="holds the export of another model"):
            run(*arguments, tmp_path / "model", *change)
    with pytest.raises(SystemExit, match="File exists"):
        run(*arguments, files[0])


def test_a_device_that_cannot_be_used_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run(ranking, "--device", "gpu")
    assert "--device: hotrow has no back end for the device 'gpu'" in capsys.readouterr().err


def test_scoring_needs_no_torch(run, files, tmp_path):
    run(ranking, files[0], "--dense", "price", "--batch-size", 4096, "--export", tmp_path / "model")
    code = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('hotrow.examples.score', run_name='__main__')"
    )
    scores = np.array(run_python(tmp_path / "model", files[1], code=code).split(), float)
    assert len(scores) == 800 and ((scores > 0) & (scores < 1)).all()


def test_a_row_of_empty_cells_gets_a_score(run, files, tmp_path):
    """Or every later score would stand beside the wrong row."""
    run(ranking, files[0], "--dense", "price", "--batch-size", 4096, "--export", tmp_path / "model")
    (tmp_path / "with_ids.csv").write_text("id,price,item,tags\n1,2,i1,0\n2,,,\n3,4,i2,1|2\n")
    (tmp_path / "bare.csv").write_text("price,item,tags\n2,i1,0\n,,\n\n4,i2,1|2\n")
    connect(1).read_csv(str(tmp_path / "bare.csv")).write_parquet(str(tmp_path / "bare.parquet"))
    expected = run(score, tmp_path / "model", tmp_path / "with_ids.csv")
    assert len(set(expected)) == 3
    for name in "bare.csv", "bare.parquet":
        assert run(score, tmp_path / "model", tmp_path / name) == expected


def test_weights_from_elsewhere_are_refused(run, files, tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(1)}, tmp_path / "dense.safetensors")
    with pytest.raises(SystemExit, match="not written by the ranking example"):
        run(score, tmp_path, files[1])


def test_errors_end_the_program_with_their_cause(run, tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.csv: no such file"):
        run(ranking, tmp_path / "missing.csv")
    for text, message in {
        "label,item\n1,a\n0,b\n": "last 10% of the 2 samples must hold both labels",
        "label,item\n1,\n": "no categorical column",
        "label,item\n": "has no data rows",
    }.items():
        (tmp_path / "tiny.csv").write_text(text)
        with pytest.raises(SystemExit, match=message):
            run(ranking, tmp_path / "tiny.csv")


def test_ctrl_c_during_a_query_ends_the_program_quietly():
    def main():
        database = connect(1)
        threading.Timer(0.1, _thread.interrupt_main).start()
        database.execute("SELECT sum(hash(range)) FROM range(10_000_000_000)").fetchall()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit, match="130"):
            console.run(main)
    finally:
        signal.signal(signal.SIGINT, before)
