import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hotrow as hr
from hotrow.examples import click_log, files, metrics
from hotrow.examples.files import BadInput
from hotrow.examples.streaming import Order, read_ahead

ROWS = 7000


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Three parts, read in several blocks. Row n has the number n, and n % 3 tags that name it."""
    monkeypatch.setattr(files, "BLOCK_ROWS", 2048)
    rows = [{"label": n % 2, "n": n, "tags": "|".join(f"{n}-{k}" for k in range(n % 3))} for n in range(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows[:2500]), tmp_path / "0.parquet", row_group_size=900)
    for name, part in ("1.csv", rows[2500:2501]), ("2.csv", rows[2501:]):
        lines = [f"{row['label']},{row['n']},{row['tags']}\n" + ",,\n \n" * (row["n"] % 500 == 0) for row in part]
        (tmp_path / name).write_text("label,n,tags\n" + "".join(lines))
    return click_log.StoredLog(tmp_path, "label", ["n"])


def numbers(blocks):
    """The rows' numbers, after checking that each row's columns still belong together."""
    found = []
    for block in blocks:
        rows = np.expm1(block.dense[:, 0].astype(float)).round().astype(int).tolist()
        ids, offsets = block.bags["tags"]
        assert block.labels.tolist() == [n % 2 for n in rows] and np.diff(offsets).tolist() == [n % 3 for n in rows]
        assert ids.tolist() == hr.hash_ids([f"{n}-{k}" for n in rows for k in range(n % 3)], 2**48).tolist()
        found += rows
    return found


def test_any_run_of_rows_can_be_read(log):
    assert len(log) == ROWS and log.has_both_labels(ROWS - 2) and not log.has_both_labels(ROWS - 1)
    for start, stop in (0, ROWS), (1000, 2500), (2500, 2501), (2499, 5000), (6300, ROWS), (9, 9):
        assert numbers(log.read(start, stop)) == list(range(start, stop))


def test_each_epoch_has_each_sample_once_and_resumes_anywhere(log):
    order = Order(6300, 2000, seed=3)
    whole = numbers(order.buffers(log, 0, 2 * 6300))
    for epoch in whole[:6300], whole[6300:]:
        buffers = [epoch[start : start + 2000] for start in range(0, 6300, 2000)]
        assert [n for buffer in buffers for n in sorted(buffer)] == list(range(6300))
        assert len({tuple(np.argsort(buffer)[:20]) for buffer in buffers}) == 4
    assert whole[:6300] != whole[6300:]
    for done in 2000, 6299, 6300, 11_111, 12_600:
        assert numbers(order.buffers(log, done, 2 * 6300)) == whole[done:]
    assert numbers(Order(6300, 2000, None).buffers(log, 4100, 6300)) == list(range(4100, 6300))


def test_a_bad_cell_or_lost_rows_far_into_a_log_are_named(log, tmp_path):
    text = (tmp_path / "2.csv").read_text()
    (tmp_path / "2.csv").write_text(text[: text.index("0,6000,")])
    with pytest.raises(BadInput, match=r"2\.csv has lost rows"):
        list(read_ahead(log.read(0, ROWS)))
    (tmp_path / "2.csv").write_text(text.replace(",6900,", ",x,"))
    with pytest.raises(BadInput, match=r"2\.csv, data row 4400: column 'n' holds 'x'"):
        click_log.StoredLog(tmp_path, "label", ["n"])


def test_memory_does_not_grow_with_the_log(monkeypatch):
    monkeypatch.setattr(click_log, "GENERATED_AT_ONCE", 1000)

    def peak(samples):
        tracemalloc.start()
        try:
            buffers = Order(samples, 2000, 0).buffers(click_log.GeneratedLog(samples), 0, samples)
            assert sum(map(len, buffers)) == samples
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(6000) * 1.2 > peak(40_000)


def test_one_block_is_read_while_the_last_is_in_use():
    begun = [threading.Event() for _ in range(3)]
    blocks = read_ahead(event.set() or n for n, event in enumerate(begun))
    assert next(blocks) == 0 and begun[1].wait(30) and not begun[2].is_set()
    assert list(blocks) == [1, 2]


def pairwise_auc(labels, scores):
    return (np.sign(scores[labels == 1, None] - scores[labels == 0]).mean() + 1) / 2


def test_auc_counts_pairs_and_ties():
    random = np.random.default_rng(0)
    labels, scores = random.integers(2, size=200), random.choice([-1e30, -2, -0.5, -0.0, 0.0, 1e-40, 0.5, 3], 200)
    assert metrics.auc(labels, scores) == pytest.approx(pairwise_auc(labels, scores))


@pytest.mark.parametrize(("middle", "spread"), [(0, 3), (0.5, 1e-4)])
def test_auc_in_few_bins_is_close_however_the_samples_are_divided(monkeypatch, middle, spread):
    monkeypatch.setattr(metrics, "MOST_BINS", 256)
    random = np.random.default_rng(0)
    labels = random.integers(2, size=2000)
    scores = (middle + spread * (random.normal(size=2000) + labels)).astype(np.float32)
    few, many = metrics.Auc(), metrics.Auc()
    few.add(labels[:50], scores[:50])
    for start in range(50, 2000, 130):
        many.add(labels[start : start + 130], scores[start : start + 130])
    few.add_all(many)
    assert few.value() == metrics.auc(labels, scores) == pytest.approx(pairwise_auc(labels, scores), abs=1e-3)
    assert len(few._bins) <= 256
