"""What is refused, what is erased, and what removing rows costs."""

import signal
import threading

import numpy as np
import pytest
import torch.distributed as dist

import hotrow as hr
from hotrow.store import Store
from hotrow.tables.storage.local import Access
from tests.store.support import directory_bytes, file_size_limit, in_child
from tests.support import assert_same_bits_on_any_thread_count


def step(emb, ids, grad=-1.0):
    emb.update(hr.Batch.from_dict({"t": ids}), np.full((len(ids), emb.tables[0].dim), grad, np.float32))


def make(path=None, dim=4, **options):
    return hr.Embeddings([hr.Table("t", 2**48, dim, init_range=0, **options)], hr.SGD(1), path=path, cache_bytes=9999)


@pytest.mark.parametrize("option", ["admit_after", "expire_after", "max_rows"])
def test_the_options_need_a_store(option):
    with pytest.raises(ValueError, match="need a store"):
        hr.Embeddings([hr.Table("t", 9, 2, **{option: 2})])


def test_lookups_and_refused_updates_count_nothing():
    emb = make(admit_after=2)
    emb.lookup(hr.Batch.from_dict({"t": [7, 7, 7]}))
    with pytest.raises(FloatingPointError):
        step(emb, [7, 7], np.nan)
    step(emb, [7])
    assert (emb.contains("t", [7]).tolist(), emb.stats().waiting) == ([False], {"t": 1})
    step(emb, [7])
    assert (emb.read_rows("t", [7]).tolist(), emb.stats().admitted) == ([[1] * 4], {"t": 1})


def test_counts_take_bounded_memory_and_recent_ones_hold():
    emb = make(admit_after=2, max_waiting=20_000)
    for start in range(300_000, 600_000, 2000):
        step(emb, np.arange(start, start + 2000) << 20)
        assert emb.stats().waiting["t"] <= 24_000
    assert emb.stats().index_bytes < 1 << 20
    step(emb, recent := np.arange(585_000, 600_000) << 20)
    step(emb, [300_000 << 20])
    assert emb.contains("t", recent).all() and emb.stats().admitted["t"] == len(recent)


def test_the_clock_never_goes_back():
    emb = make(expire_after=0.5)
    step(emb, [1])
    assert (emb.time, emb.advance(-(2**60)), emb.time) == (None, {"t": 0}, -(2**60))
    with pytest.raises(ValueError, match="cannot go back"):
        emb.advance(-(2**60) - 1)
    assert emb.advance(0.25) == {"t": 1}


def test_rows_have_been_aging_when_a_limit_is_added(tmp_path):
    with make(tmp_path) as emb:
        for time in range(5):
            emb.advance(time)
            step(emb, [time])
    with make(tmp_path, expire_after=2) as emb:
        emb.advance(5)
        assert emb.contains("t", range(5)).tolist() == [False, False, False, True, True]


def test_expiry_reads_no_records_and_deleting_keeps_the_cache(tmp_path):
    with make(tmp_path, expire_after=3) as emb:
        for time in range(4):
            emb.advance(time)
            step(emb, np.arange(1000) + 1000 * time)
        step(emb, range(3000, 3020))
        before = emb.stats()
        emb.delete_rows("t", [3000])
        assert emb.advance(4) == {"t": 1000}
        emb.read_rows("t", range(3000, 3020))
        assert (emb.stats().misses - before.misses, emb.stats().bytes_read) == (1, before.bytes_read)


def test_a_scan_may_change_the_table(tmp_path):
    with make(tmp_path, dim=64) as emb:
        step(emb, np.arange(9000))
        seen = []
        for ids, rows in emb.scan("t"):
            assert (rows == 1).all() and len(ids) < 9000
            seen += ids.tolist()
            emb.delete_rows("t", ids[ids % 2 == 1])
            step(emb, np.arange(0, 9000, 2))
            emb.compact()
        assert (sorted(seen), emb.stats().rows_stored) == (list(range(9000)), 4500)


def test_an_erased_user_leaves_no_byte(tmp_path):
    user, waiting, mark = 0x7A5C3E1F2D4B, 0x6B4D2F1E3C5A, np.float32([1234.5678] * 4)
    as_key = bytes(user >> shift & 127 | 128 * (shift < 42) for shift in range(0, 49, 7))
    traces = as_key, mark.tobytes(), waiting.to_bytes(8, "little")

    def found():
        return [any(trace in file.read_bytes() for file in tmp_path.iterdir()) for trace in traces]

    with make(tmp_path, admit_after=2) as emb:
        for round in range(4):
            emb.write_rows("t", [user], [mark])
            step(emb, np.arange(9000).repeat(2) + 5000 * round)
            emb.checkpoint(keep=round == 0)
        step(emb, [waiting])
        emb.checkpoint()
        emb.delete_rows("t", [user, waiting])
        emb.compact()
        assert found() == [True] * 3
        for id in emb.checkpoints():
            emb.release(id)
        assert found() == [False] * 3
    assert make(tmp_path).stats().rows_stored == 24_000


def test_compacting_does_not_commit_a_look_back(tmp_path):
    with make(tmp_path) as emb:
        earlier = emb.checkpoint()
        step(emb, [7])
        emb.restore(earlier)
        with pytest.raises(RuntimeError, match="checkpoint"):
            emb.compact()
    assert make(tmp_path).contains("t", [7])


def test_removing_rows_on_a_full_disk_can_be_repeated(tmp_path):
    with make(tmp_path, max_rows=10) as emb:
        step(emb, ids := np.arange(100_000) << 28)
        emb.checkpoint()
        with file_size_limit(4096), pytest.raises(OSError):
            emb.advance(0)
        emb.advance(0)
        assert emb.contains("t", ids).sum() == emb.read_rows("t", ids).any(1).sum() == 10


def count_over_ranks():
    tables = [hr.Table(name, 2**48, 1, admit_after=6) for name in "tu"]
    emb = hr.nn.ShardedEmbeddings(tables, hr.SGD(1), cache_bytes=9999)
    emb(hr.Batch.from_dict({"t": [5, 5, 5, 6, 6], "u": [5, 5, 6, 6, 6]})).sum().backward()
    emb.optimizer.step()
    assert [emb.contains(name, [5, 6]).tolist() for name in "tu"] == [[True, False], [False, True]]


def test_the_repeats_of_all_ranks_count(two_ranks):
    two_ranks(count_over_ranks)


def with_deletions_everywhere(path):
    with make(path, dim=64) as emb:
        step(emb, np.arange(40_000))
    (emb := make(path, dim=64)).delete_rows("t", np.arange(0, 40_000, 100))
    return emb


def test_compacting_needs_no_room_for_a_second_copy(tmp_path, monkeypatch):
    emb, sizes, commit = with_deletions_everywhere(tmp_path), [], Store.commit
    monkeypatch.setattr(Store, "commit", lambda *given: (sizes.append(directory_bytes(tmp_path)), commit(*given)))
    emb.compact()
    assert max(sizes) < 1.5 * sizes[0] and directory_bytes(tmp_path) < sizes[0]
    emb.close()


def test_compacting_on_a_full_disk_gives_back_the_room_that_it_took(tmp_path):
    with with_deletions_everywhere(tmp_path) as emb, file_size_limit(1 << 16):
        before = directory_bytes(tmp_path)
        with pytest.raises(OSError):
            emb.compact()
        assert directory_bytes(tmp_path) <= before + 8192
        emb.checkpoint()
        assert emb.read_rows("t", range(40_000)).all(1).sum() == 39_600
    assert make(tmp_path, dim=64).stats().rows_stored == 39_600


def test_a_child_forked_during_admission_does_not_hang():
    emb = hr.Embeddings([hr.Table("t", 2**48, 1, admit_after=10**6)], hr.SGD(1), cache_bytes=1 << 22)
    query, done = emb._resolver.rows_query("t", ids := np.arange(50_000)), threading.Event()
    query.repeats = np.column_stack([np.zeros_like(ids), ids, np.ones_like(ids)])

    def keep_admitting(rows):
        while not done.is_set():
            rows.admit()

    def read():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        emb.read_rows("t", [10**9])

    (thread := threading.Thread(target=emb._storage.visit, args=(query, Access.UPDATE, keep_admitting))).start()
    try:
        for _ in range(20):
            in_child(read)
    finally:
        done.set()
        thread.join()


def refused_on_one_rank():
    emb = hr.nn.ShardedEmbeddings([hr.Table("t", 2**48, 1)], hr.SGD(1), cache_bytes=9999)
    emb(hr.Batch.from_dict({"t": np.arange(50)})).sum().backward()
    emb.optimizer.param_groups[0]["lr"] = -1 if dist.get_rank() else 1
    with pytest.raises(ValueError, match="lr must be at least 0"):
        emb.optimizer.step()
    assert not emb.contains("t", range(50)).any()


def test_an_update_that_one_rank_refuses_makes_no_rows(two_ranks):
    two_ranks(refused_on_one_rank)


@pytest.mark.parametrize("way", ["copy", "state_dict"])
def test_a_state_from_before_the_first_advance_unsets_the_clock(tmp_path, way):
    step(emb := hr.nn.Embeddings(make(expire_after=5)), [1])
    emb.save(tmp_path)
    state = emb.state_dict()
    emb.advance(30)
    emb.load(tmp_path) if way == "copy" else emb.load_state_dict(state)
    assert (emb.time, emb.advance(0), emb.advance(6)) == (None, {"t": 0}, {"t": 1})


def test_a_state_dict_without_a_clock_leaves_it():
    (emb := hr.nn.Embeddings(make())).advance(30)
    emb.load_state_dict(emb.state_dict())
    assert emb.time == 30


def test_admission_has_the_same_bits_on_any_thread_count():
    def train():
        tables = [hr.Table(f"t{number}", 2**40, 2, admit_after=3, init_range=1) for number in range(6)]
        emb, rng = hr.Embeddings(tables, hr.SGD(1), cache_bytes=1 << 20), np.random.default_rng(0)
        seen = rng.integers(5000, size=(4, 6, 2000))
        for ids in seen:
            emb.update(hr.Batch(ids.ravel(), np.arange(ids.size + 1)), np.ones((2000, 12), np.float32))
        for number, table in enumerate(tables):
            due = np.bincount(seen[:, number].ravel(), minlength=5000) >= 3
            assert emb.contains(table, range(5000)).tolist() == due.tolist()
        return [emb.read_rows(table, range(5000)) for table in tables]

    assert_same_bits_on_any_thread_count(train)


def test_copies_of_plain_arrays_have_only_the_rows_that_exist(tmp_path):
    emb = hr.Embeddings([hr.Table("w", 9, 4)], hr.Adagrad(1))
    emb.update(hr.Batch([2, 5, 7], [0, 3]), np.ones((1, 4), np.float32))
    emb.delete_rows("w", [5])
    emb.save(tmp_path / "copy")
    with hr.Embeddings.open(tmp_path / "copy") as copy, emb.quantize("int8", tmp_path / "int8") as quantized:
        for each in copy, quantized:
            assert np.flatnonzero(each.contains("w", range(9))).tolist() == [2, 7]
        assert (copy.read_rows("w", range(9)) == emb.read_rows("w", range(9))).all()
        assert (quantized.read_rows("w", range(9)) == emb.quantize("int8").read_rows("w", range(9))).all()
