"""When lines are locked, and that no way of leaving a batch behind keeps them so."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import hotrow as hr
from tests.cache.support import bags, bytes_for, singles, wait_for_prefetch, wait_until
from tests.support import assert_same_bits


@pytest.fixture(params=["disk", "host memory"])
def place(request, tmp_path):
    return {"path": tmp_path / "tables"} if request.param == "disk" else {}


def two_lines(kind, place):
    """A 4 x 4 table whose row i is filled with i + 1."""
    emb = kind([hr.Table("w", 4, 4)], hr.SGD(1.0), cache_bytes=bytes_for(2, 16), **place)
    emb.write_rows("w", np.arange(4), np.arange(1, 5, dtype=np.float32).repeat(4).reshape(4, 4))
    assert emb.stats().lines == 2
    return emb


def test_a_prefetch_does_not_evict_rows_in_use(place):
    emb = two_lines(hr.Embeddings, place)
    batches = [bags([0, 1]), bags([2, 3])]
    for batch in batches:
        emb.prefetch(batch)
        wait_for_prefetch(emb, batch)
    assert emb.stats().locked_lines == 2
    for batch, expected in zip(batches, [3, 7], strict=True):
        assert emb.lookup(batch).tolist() == [[expected] * 4]
        emb.update(batch, np.ones((1, 4), np.float32))
    assert emb.read_rows("w", np.arange(4)).tolist() == [[value] * 4 for value in range(4)]
    assert emb.stats().locked_lines == 0


def test_a_prefetched_batch_sees_later_updates(place):
    emb = two_lines(hr.Embeddings, place)
    batches = [singles([0, 1, 2, 3]) for _ in range(3)]
    for batch in batches:
        emb.prefetch(batch)
        wait_for_prefetch(emb, batch)
    for step, batch in enumerate(batches):
        assert emb.lookup(batch)[:, 0].tolist() == [row + 1 - step for row in range(4)]
        emb.update(batch, np.ones((4, 4), np.float32))


def test_locks_do_not_leak_without_backward(place):
    emb = two_lines(hr.nn.Embeddings, place)
    kept = [bags([number % 4, (number + 1) % 4, (number + 2) % 4]) for number in range(1000)]
    with torch.no_grad():
        for batch in kept:
            emb.prefetch(batch)
            emb(batch)
            assert emb.stats().locked_lines == 0
            assert emb.stats().pad_bytes <= 4 * (16 + 32)


@pytest.mark.parametrize("ending", ["step", "zero_grad", "dropped"])
def test_a_recorded_lookup_keeps_its_locks_until(ending, place):
    emb = two_lines(hr.nn.Embeddings, place)
    batch = bags([0, 1])
    output = emb(batch)
    assert emb.stats().locked_lines == 2
    if ending == "dropped":
        del batch, output
    else:
        output.sum().backward()
        getattr(emb.optimizer, ending)()
    assert emb.stats().locked_lines == 0


def test_a_dropped_prefetch_ends_its_locks(place):
    emb = two_lines(hr.Embeddings, place)
    batch = bags([0, 1])
    emb.prefetch(batch)
    wait_for_prefetch(emb, batch)
    del batch
    wait_until(lambda: emb.stats().locked_lines == 0)


def test_rows_that_are_only_read_are_never_written(place):
    tables = [hr.Table("trained", 2**48, 4), hr.Table("frozen", 2**48, 4, trainable=False)]
    emb = hr.Embeddings(tables, hr.SGD(1.0), cache_bytes=bytes_for(8, 16), **place)
    for start in range(0, 1000, 50):
        emb.lookup(hr.Batch.from_dict({"trained": np.arange(start, start + 50), "frozen": np.arange(50)}))
        batch = hr.Batch.from_dict({"trained": [7] * 50, "frozen": np.arange(start, start + 50)})
        emb.update(batch, np.ones((50, 8), np.float32))
    assert emb.lookup(hr.Batch(np.zeros(0, np.int64), np.zeros(1, np.int64))).shape == (0, 8)
    emb.checkpoint()
    assert emb._storage.store.stats().rows == 1


def test_a_restore_forgets_prefetched_and_dirty_rows(place):
    emb = two_lines(hr.Embeddings, place)
    emb.checkpoint()
    emb.update(singles([0, 1, 2, 3]), np.ones((4, 4), np.float32))
    batch = singles([0, 1, 2, 3])
    emb.prefetch(batch)
    wait_for_prefetch(emb, batch)
    misses = emb.stats().misses
    emb.restore()
    assert emb.stats().locked_lines == 0
    assert emb.lookup(batch)[:, 0].tolist() == [1, 2, 3, 4]
    assert emb.stats().misses == misses + 4


def test_stats_count_distinct_rows():
    emb = hr.Embeddings([hr.Table("w", 100, 4)], hr.SGD(1.0), cache_bytes=bytes_for(3, 16))
    for ids in ([0, 1, 1, -1], [1, 2, 3], [1, 4, 5, 6]):
        emb.lookup(singles(ids))
    stats = emb.stats()
    assert (stats.hits, stats.misses, stats.conflict_misses, stats.evictions) == (2, 7, 1, 3)
    assert stats.cache_bytes == bytes_for(3, 16)


def test_ids_of_the_largest_tables_stay_apart(place):
    tables = [hr.Table(f"t{number}", 2**63 - 1, 2) for number in range(5)]
    emb = hr.Embeddings(tables, hr.SGD(1.0), cache_bytes=bytes_for(9, 8), **place)
    ids = np.array([0, 1, 2**32, 2**62, 2**63 - 2])
    values = np.arange(50, dtype=np.float32).reshape(5, 5, 2)
    for table, rows in zip(tables, values, strict=True):
        emb.write_rows(table.name, ids, rows)
    assert_same_bits([emb.read_rows(table.name, ids) for table in tables], list(values))


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_the_prefetch_threads_end_with_the_tables(ending, place):
    before = set(threading.enumerate())
    emb = two_lines(hr.Embeddings, place)
    batch = bags([0, 1])
    emb.prefetch(batch)
    wait_for_prefetch(emb, batch)
    assert set(threading.enumerate()) - before
    if ending == "closed":
        emb.close()
        with pytest.raises(ValueError, match="closed"):
            emb.lookup(batch)
    else:
        placement = weakref.ref(emb._storage)
        del emb
        gc.collect()
        wait_until(lambda: placement() is None)
    wait_until(lambda: not set(threading.enumerate()) - before)


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (1e9, TypeError), ("1GB", TypeError), (True, TypeError)])
def test_a_bad_size_is_refused_before_anything_is_made(size, error, tmp_path):
    with pytest.raises(error, match="cache_bytes"):
        hr.Embeddings([hr.Table("w", 4, 4)], path=tmp_path / "tables", cache_bytes=size)
    assert not (tmp_path / "tables").exists()


def test_outputs_that_another_thread_drops_do_not_bring_deleted_rows_back():
    hr.set_num_threads(1)
    ids = np.arange(4000)
    emb = hr.nn.Embeddings([hr.Table("w", len(ids), 4, init_range=0)], hr.SGD(1.0), cache_bytes=1 << 20)
    for _ in range(30):
        emb.write_rows("w", ids, np.full((len(ids), 4), 7, np.float32))
        outputs = [emb(singles(ids)) for _ in range(200)]
        (dropping := threading.Thread(target=outputs.clear)).start()
        emb.delete_rows("w", ids)
        dropping.join()
        assert not emb.read_rows("w", ids).any()
        assert emb.stats().locked_lines == 0
