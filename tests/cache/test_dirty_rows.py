"""Every row can be read out of a cache and its store without writing to either."""

import numpy as np
import pytest

import hotrow as hr
from tests.cache.support import singles, wait_for_prefetch
from tests.store.support import file_size_limit
from tests.support import assert_same_bits

TABLES = [hr.Table("a", 300, 4), hr.Table("b", 300, 7, dtype="float16"), hr.Table("c", 300, 4), hr.Table("d", 9, 4)]


def listed(emb):
    with emb._storage.exclusive():
        found = [chunk[:3] for chunk in emb._storage._cache.dirty_rows()]
    for table, ids, records in found:
        assert (type(table), ids.dtype, records.dtype) == (int, np.int64, np.uint8)
        assert records.shape == (len(set(ids.tolist())), emb._layout.record_bytes[table])
    return found


def step(emb, ids):
    grads = {table.name: np.ones((len(ids), table.dim), np.float32) for table in TABLES[:3]}
    emb.update(hr.Batch.from_dict(dict.fromkeys(grads, ids)), grads)


@pytest.mark.parametrize("cache_bytes", [0, 2000, 1 << 20], ids=["pad", "both", "lines"])
def test_changed_rows_are_copied_and_stay_dirty(cache_bytes):
    emb, ids = hr.Embeddings(TABLES, hr.Adagrad(0.1), cache_bytes=cache_bytes), np.arange(0, 300, 3)
    twin = hr.Embeddings(TABLES, hr.Adagrad(0.1))
    emb.read_rows("d", range(9))
    assert listed(emb) == []
    step(emb, ids)
    step(twin, ids)
    before = emb.stats()
    for _ in range(2):
        found = listed(emb)
        assert [table for table, _, _ in found] == [0, 1, 2]
        for table, its_ids, records in found:
            assert sorted(its_ids) == ids.tolist()
            assert_same_bits(records, twin._storage.reader()(table, its_ids))
            records[:] = 0
    assert emb.stats() == before
    emb._storage.flush()
    assert (listed(emb), emb.stats().rows_stored) == ([], 300)


def test_locked_rows_count_and_a_discarded_cache_has_none():
    emb = hr.Embeddings(TABLES[:1], hr.SGD(1), cache_bytes=2000)
    emb.write_rows("a", [5], [[1, 2, 3, 4]])
    emb.prefetch(batch := singles([5, 6]))
    wait_for_prefetch(emb, batch)
    ((table, ids, records),) = listed(emb)
    assert (table, ids.tolist(), records.view(np.float32).tolist()) == (0, [5], [[1, 2, 3, 4]])
    emb._storage._cache.discard()
    assert listed(emb) == []


def test_all_rows_can_be_read_while_the_disk_is_full(tmp_path):
    table, rng = hr.Table("w", 20_000, 128), np.random.default_rng(0)
    expected = {}
    with hr.Embeddings([table], path=tmp_path, cache_bytes=1 << 16) as emb:

        def write(ids):
            values = rng.random((len(ids), 128), np.float32)
            emb.write_rows("w", ids, values)
            expected.update(zip(ids.tolist(), map(bytes, values), strict=True))

        write(np.arange(500))
        emb.checkpoint()
        with file_size_limit(1 << 16):
            with pytest.raises(OSError):
                for start in range(250, 19_000, 400):
                    write(np.arange(start, start + 500))
            with pytest.raises(OSError):
                emb._storage.flush()
            ((_, dirty_ids, dirty),) = listed(emb)
            log = emb._storage.store.log
            ids = log.stored_ids(0)
            assert log.read_records(0, ids, stored := np.empty((len(ids), 512), np.uint8)).all()
        assert dict(zip([*ids.tolist(), *dirty_ids.tolist()], map(bytes, [*stored, *dirty]), strict=True)) == expected
