"""The store against a dictionary: reads, appends, compaction, checkpoints and reopening."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from hotrow.cpu.store.checksum import crc32c
from hotrow.store import Store
from tests.store.support import (
    SIZES,
    assert_holds,
    bitwise_crc32c,
    churn,
    directory_bytes,
    page_cache_limit,
    small_store,
    write_random,
)


@pytest.fixture(params=["direct", "buffered", "memory"])
def make(request, tmp_path):
    """Only the newest few files are in the page cache, so that calls take both ways to their rows."""
    path = None if request.param == "memory" else tmp_path / "tables"
    with page_cache_limit(100_000):
        yield lambda sizes=SIZES: small_store(path, sizes, direct=request.param == "direct")


@pytest.mark.parametrize("from_tables", [False, True])
def test_checksum_is_crc32c(from_tables):
    assert crc32c(b"123456789", from_tables) == 0xE3069283
    data = np.random.default_rng(0).bytes(200)
    assert all(crc32c(data[:size], from_tables) == bitwise_crc32c(data[:size]) for size in range(200))


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_agree_with_a_dictionary(make, seed):
    rng = np.random.default_rng(seed)
    store, model, committed, saved = make(), {}, {}, {}
    for step in range(200):
        action = rng.integers(20)
        if action == 0:
            made = store.checkpoint({"step": step}, b"%d" % step, keep=bool(rng.integers(2)))
            saved[made.id], committed = (dict(model), step), dict(model)
        elif action == 1 and store.checkpoints():
            id = rng.choice(store.checkpoints())
            model, then = dict(saved[id][0]), saved[id][1]
            assert (store.restore(id), store.state) == (b"%d" % then, {"step": then})
        elif action == 2 and store.checkpoints():
            store.release(rng.choice(store.checkpoints()))
        elif action == 3 and store.path:
            if rng.integers(2):
                store.commit({})
                committed = dict(model)
            store.close()
            store, model = make(), dict(committed)
        elif action == 4:
            found = [
                (table, *row) for table, ids, rows, _ in store.scan() for row in zip(ids.tolist(), rows, strict=True)
            ]
            assert len(found) == len(model)
            assert {(table, id): record.tobytes() for table, id, record in found} == model
        else:
            write_random(store, model, rng, count=int(rng.integers(300)))
        if action < 7:
            assert_holds(store, model)


def test_unwritten_rows_are_left_alone(make):
    store = make()
    store.append(0, np.array([5, 2**63 - 1]), np.ones((2, 64), np.uint8))
    out = np.full((4, 64), 9, np.uint8)
    assert store.read(0, np.array([4, 5, 0, 2**63 - 1]), out).tolist() == [False, True, False, True]
    assert out[:, 0].tolist() == [9, 1, 9, 1]
    assert not store.read(1, np.array([5]), np.empty((1, 1), np.uint8)).any()


@pytest.mark.parametrize("sizes", [[5 << 20, 3], [*range(1, 400)]], ids=["huge records", "many tables"])
def test_extreme_shapes(make, sizes):
    rng = np.random.default_rng(0)
    store, model = make(sizes), {}
    for _ in range(8 if len(sizes) == 2 else 600):
        write_random(store, model, rng, count=2, ids_below=2)
    store.checkpoint({})
    store.restore()
    assert_holds(store, model)


def test_bad_calls_change_nothing(make):
    store = make()
    with pytest.raises(IndexError, match="negative id"):
        store.append(1, np.array([3, -1]), np.ones((2, 1), np.uint8))
    with pytest.raises(IndexError, match="no table 4"):
        store.append(4, np.array([3]), np.ones((1, 1), np.uint8))
    with pytest.raises(ValueError, match="shape"):
        store.append(0, np.array([3]), np.ones((1, 63), np.uint8))
    with pytest.raises(ValueError, match="no checkpoint"):
        store.restore()
    assert store.stats().rows == 0
    store.close()
    with pytest.raises(ValueError, match="closed"):
        store.read(1, np.array([3]), np.ones((1, 1), np.uint8))


def test_the_last_two_checkpoints_and_the_kept_ones_stay(make):
    store = make()
    kept = store.checkpoint({}, b"kept", keep=True).id
    last = [store.checkpoint({}, b"%d" % i).id for i in range(4)][-2:]
    automatic = store.checkpoint({}, keep=True, automatic=True).id
    assert store.checkpoints() == [kept, *last, automatic]
    assert (store.restore(), store.restore(kept), store.restore(automatic)) == (b"3", b"kept", None)
    store.release(kept)
    with pytest.raises(ValueError, match=f"no checkpoint {kept}"):
        store.restore(kept)


def test_refilling_rolls_back(make):
    rng = np.random.default_rng(0)
    store, model = make(), {}
    churn(store, model, rng)

    def chunks():
        assert_holds(store, {})
        yield 0, np.arange(2000), np.zeros((2000, 64), np.uint8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.refill(chunks(), then=pytest.fail)
    churn(store, model, rng, rounds=2)
    assert_holds(store, model)


@pytest.mark.parametrize("skew", [1, 4])
def test_compaction_keeps_twice_the_live_rows_without_bursts(tmp_path, skew):
    rng = np.random.default_rng(0)
    rows, batch = 100_000, np.zeros((1000, 132), np.uint8)
    store = Store(tmp_path, [132])
    store.append(0, np.arange(rows), np.zeros((rows, 132), np.uint8))
    for _ in range(400):
        before = store.stats().bytes_written
        store.append(0, (rng.random(1000) ** skew * rows).astype(np.int64), batch)
        assert directory_bytes(tmp_path) <= 2 * rows * 132
        assert store.stats().bytes_written - before < rows * 132 / 8
    assert store.stats().bytes_written < 2 * (rows + 400_000) * 132


def test_releasing_a_checkpoint_frees_what_it_pinned(tmp_path):
    rng = np.random.default_rng(0)
    store = small_store(tmp_path)
    churn(store, {}, rng, rounds=60)
    pinned = store.checkpoint({}, bytes(1 << 20), keep=True).id
    churn(store, {}, rng, rounds=60)
    store.commit({})
    assert store.stats().bytes_held == sum(map(os.path.getsize, [*tmp_path.glob("*.rows"), *tmp_path.glob("*.extra")]))
    store.release(pinned)
    assert directory_bytes(tmp_path) <= 2.2 * store.stats().live_bytes


def test_closing_lets_go_of_the_files_that_compaction_has_just_deleted(tmp_path):
    for round in range(10):
        with small_store(tmp_path) as store:
            churn(store, {}, np.random.default_rng(round), rounds=10)
        assert not any(str(tmp_path) in os.path.realpath(fd) for fd in Path("/proc/self/fd").glob("*"))


def test_frequent_checkpoints_leave_few_files():
    store = Store(None, [4000])
    for step in range(600):
        store.append(0, np.array([step]), np.full((1, 4000), step % 256, np.uint8))
        snapshot = store.checkpoint({}).snapshot
    assert len(snapshot.segments) <= 200
    assert_holds(store, {(0, step): bytes([step % 256]) * 4000 for step in range(600)})


def test_the_index_takes_at_most_10_bytes_a_row_and_a_megabyte(tmp_path):
    rng = np.random.default_rng(0)
    store = Store(tmp_path, [4, 4])
    hashed, strided = rng.integers(2**48, size=(150, 4000)), np.arange(600_000).reshape(150, -1) << 28
    for both in zip(hashed, strided, strict=True):
        for table, ids in enumerate(both):
            store.append(table, ids, np.zeros((4000, 4), np.uint8))
        assert store.stats().index_bytes <= 10 * store.stats().rows + 2**20
    store.delete(0, hashed[::2].ravel())
    store.checkpoint({})
    for each in store, Store.open(tmp_path, read_only=True):
        assert each.stats().index_bytes <= 10 * 1_200_000
        assert (each.log.read_records(0, hashed.ravel(), None).reshape(75, 2, -1) == [[False], [True]]).all()
        assert (np.sort(each.log.stored_ids(1)) == strided.ravel()).all()


def test_deletions_do_not_pile_up_behind_a_segment_that_hardly_changes():
    store, records = Store(None, [400], smallest_segment=1 << 16), np.zeros((500, 400), np.uint8)
    for start in range(0, 4000, 500):
        store.append(0, np.arange(start, start + 500), records)
    store.delete(0, np.arange(0, 4000, 50))
    for start in range(4000, 300_000, 500):
        store.append(0, ids := np.arange(start, start + 500) << 30, records)
        store.delete(0, ids)
    assert store.stats().bytes_held < 2 * 4000 * 400 and len(store.seal().segments) < 100
    store.checkpoint({})
    store.append(0, ids, records)
    store.restore()
    assert store.stats().rows == 4000 - 80


def test_readers_beside_a_compacting_writer_see_whole_recent_rows(make):
    store, ids = make([520]), np.arange(2000)
    store.append(0, ids, np.zeros((2000, 520), np.uint8))
    finished, stale = [0], []

    def read():
        out = np.empty((286, 520), np.uint8)
        while (version := finished[0]) < 40:
            found = store.read(0, ids[::7].copy(), out)
            stale.append(not found.all() or (out != out[:, :1]).any() or out.min() < version)

    readers = [threading.Thread(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    try:
        for version in range(1, 41):
            store.append(0, np.random.default_rng(version).permutation(ids), np.full((2000, 520), version, np.uint8))
            finished[0] = version
    finally:
        finished[0] = 40
    for reader in readers:
        reader.join()
    assert stale
    assert not any(stale)
