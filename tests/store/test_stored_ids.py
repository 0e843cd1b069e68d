"""`Log.stored_ids` lists a table's rows from the index alone."""

import numpy as np
import pytest

from hotrow.store import Store
from tests.store.support import SIZES, churn, file_size_limit, small_store


def append(store, table, ids):
    store.append(table, np.array(ids, np.int64), np.zeros((len(ids), SIZES[table]), np.uint8))


@pytest.mark.parametrize("on_disk", [True, False])
def test_ids_come_in_the_order_of_their_latest_records(on_disk, tmp_path):
    with small_store(tmp_path if on_disk else None) as store:
        assert store.log.stored_ids(0).dtype == np.int64
        append(store, 0, [9, 2**63 - 1, 0, 4])
        append(store, 1, [7])
        store.commit({})
        append(store, 0, [3, 9])
        before = store.stats()
        with file_size_limit(0):
            found = [store.log.stored_ids(table).tolist() for table in range(3)]
        assert found == [[2**63 - 1, 0, 4, 3, 9], [7], []]
        assert store.stats() == before


def test_the_order_is_that_of_a_scan_after_compaction(tmp_path):
    with small_store(tmp_path) as store:
        churn(store, {}, np.random.default_rng(0))
        found, scanned = [store.log.stored_ids(table).tolist() for table in range(len(SIZES))], [[] for _ in SIZES]
        for table, ids, *_ in store.scan():
            scanned[table] += ids.tolist()
        assert found == scanned


def test_an_index_of_several_shards():
    with Store(None, SIZES) as store:
        append(store, 1, ids := np.random.default_rng(0).permutation(50_000))
        assert store.log.stored_ids(1).tolist() == ids.tolist()


def test_a_missing_table_and_a_closed_store_are_refused(tmp_path):
    with small_store(tmp_path) as store:
        log = store.log
        for table in -1, len(SIZES):
            with pytest.raises(IndexError, match="no table"):
                log.stored_ids(table)
    with pytest.raises(ValueError, match="closed"):
        log.stored_ids(0)
