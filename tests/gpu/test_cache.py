"""The row cache on a GPU, beside the CPU's."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.gpu import device, table_streams
from hotrow.gpu.cache_lines import Lines
from hotrow.gpu.loader import kernels
from hotrow.tables.storage.cache_access import CacheAccess
from tests.cache.support import bytes_for, singles, wait_for_prefetch
from tests.gpu.test_tables import cuda  # noqa: F401
from tests.support import assert_same_bits

pytestmark = [pytest.mark.unrouted, pytest.mark.usefixtures("cuda")]


def on_both(tables, **options):
    return [hr.Embeddings(tables, hr.SGD(1), device=device, **options) for device in ("cpu", "cuda")]


def decisions(emb):
    stats = emb.stats()
    return stats.hits, stats.misses, stats.conflict_misses, stats.evictions, stats.lines


@pytest.mark.sanitized
def test_both_caches_adapt_alike():
    """The narrow rows first win lines from the wide ones, and then a scan makes their uses count."""
    tables = [hr.Table("narrow", 2**40, 1), hr.Table("wide", 2**40, 60)]
    both, random = on_both(tables, cache_bytes=bytes_for(288, 4) + bytes_for(288, 240)), np.random.default_rng(0)
    states = set()
    for step in range(40):
        ids = [*random.integers(500, size=200), *(1000 * step + np.arange(100) if step > 20 else ())]
        batch = hr.Batch.from_dict({"narrow": ids, "wide": random.integers(9, size=len(ids))})
        for emb in both:
            emb.update(batch, np.ones_like(emb.lookup(batch)))
        access = both[1]._storage._cache
        states.add((access.plan.banks[1].lines > 288, access._cache.sampler.patiences[1] > 0))
    assert decisions(both[0]) == decisions(both[1])
    assert states >= {(False, False), (True, False), (True, True)}
    assert_same_bits(*(emb.read_rows("narrow", np.arange(500)) for emb in both))


def test_a_batch_that_only_hits_is_looked_up_before_the_host_hears_of_it(monkeypatch):
    emb, calls = hr.Embeddings([hr.Table("w", 9, 4)], device="cuda", cache_bytes=999), []
    expected = emb.read_rows("w", np.arange(9)).copy(), emb.lookup(singles([1, 2]))
    lookup = kernels.lookup
    monkeypatch.setattr(kernels, "lookup", lambda *arguments: (calls.append("lookup"), lookup(*arguments))[1])
    monkeypatch.setattr(Lines, "wait_for", lambda _, stream: (calls.append("wait"), table_streams.wait_for(stream)))
    assert_same_bits(emb.lookup(singles([2, 1, 8])), expected[0][[2, 1, 8]])
    assert calls == ["lookup", "wait"]


@pytest.mark.parametrize("interrupted_wait", range(4))
def test_a_miss_after_hits_is_served_even_if_a_wait_is_interrupted(interrupted_wait, monkeypatch):
    cpu, emb = both = on_both([hr.Table("w", 9, 4)], cache_bytes=bytes_for(3, 16))
    for each in both:
        each.update(singles([0, 1, 2]), np.ones((3, 4), np.float32))
        each.lookup(singles([0, 1]))
    waits = iter(range(9))

    def wait_for(_, stream):
        if next(waits, None) == interrupted_wait:
            raise KeyboardInterrupt
        table_streams.wait_for(stream)

    monkeypatch.setattr(Lines, "wait_for", wait_for)
    with pytest.raises(KeyboardInterrupt):
        for ids in [1, 3, 4, 3, 5], [6, 7]:
            assert_same_bits(emb.lookup(singles(ids)), cpu.lookup(singles(ids)))
    assert_same_bits(emb.read_rows("w", np.arange(9)), cpu.read_rows("w", np.arange(9)))
    assert emb.stats().locked_lines == 0


@pytest.mark.sanitized
def test_deleting_rows_keeps_the_others_cached():
    cpu, emb = both = on_both([hr.Table("w", 2**40, 4)], cache_bytes=bytes_for(64, 16))
    for each in both:
        each.update(singles(range(20)), np.ones((20, 4), np.float32))
        each.delete_rows("w", [3, 4, 99])
        assert each.contains("w", [2, 3, 99]).tolist() == [True, False, False]
    assert emb.stats().rows_stored == 0  # nothing had to be flushed
    assert_same_bits(emb.lookup(singles(range(20))), cpu.lookup(singles(range(20))))
    assert decisions(emb) == decisions(cpu) and emb.stats().misses == 22


def test_a_prefetched_batch_sees_admission_and_a_move_keeps_the_counts():
    table = hr.Table("w", 2**40, 2, init_range=0, admit_after=3)
    emb = hr.nn.Embeddings([table], hr.SGD(1), device="cpu", cache_bytes=999)

    def step(batch):
        emb(batch).sum().backward()
        emb.optimizer.step()

    step(singles([5, 6]))
    emb.to("cuda")
    emb.prefetch(later := hr.Batch(torch.tensor([5, 6, 7], device="cuda"), range(4)))
    wait_for_prefetch(emb._embeddings, later)
    step(singles([5, 7, 5, 6]))
    with torch.no_grad():
        assert emb(later)[:, 0].tolist() == [-2, 0, 0]
    assert (emb.stats().admitted["w"], emb.stats().waiting["w"]) == (1, 2)


def test_a_prefetch_takes_no_turn(gpu, monkeypatch):
    emb = hr.Embeddings([hr.Table("w", 9, 4)], device="cuda", cache_bytes=999)
    if gpu.type == "cpu":  # like torch, give a new object for a stream each time
        current = torch.cuda.current_stream
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: copy.copy(current()))
        monkeypatch.setattr(device, "_streams", {key: its for key, its in device._streams.items() if its is current()})
    with table_streams.streams_of(emb._layout):
        emb.prefetch(batch := singles([2, 3]))
        wait_for_prefetch(emb, batch)
    assert emb.stats().locked_lines == 2


def test_a_miss_is_not_starved_by_a_thread_that_only_hits(monkeypatch):
    cpu, emb = on_both([hr.Table("w", 9, 4)], cache_bytes=999)
    hit, read, tries = partial(emb.lookup, singles([1])), CacheAccess._read_located, []

    def cut_in(access, located, work):
        if threading.current_thread() is threading.main_thread():
            tries.append(located.lease.unconfirmed)
            assert len(tries) < 5
            other.submit(hit).result()
        return read(access, located, work)

    hit(), hit()
    expected = cpu.lookup(singles([1, 2]))
    monkeypatch.setattr(CacheAccess, "_read_located", cut_in)
    with ThreadPoolExecutor(1) as other:
        assert_same_bits(emb.lookup(singles([1, 2])), expected)
    assert tries == [True, False]


@pytest.mark.parametrize("interrupted", [(Lines, "announce"), (kernels, "assign_lines")], ids=lambda its: its[1])
def test_the_pad_keeps_the_rows_that_an_interrupted_batch_has_yet_to_unlock(interrupted, monkeypatch):
    tables = [hr.Table("w", 9, 4)]
    emb = hr.nn.Embeddings(tables, hr.SGD(1), device="cuda", cache_bytes=999)
    expected = hr.Embeddings(tables).read_rows("w", range(9))

    def pad_bytes_after(batch):
        with torch.no_grad():
            assert_same_bits(emb(batch).cpu().numpy(), expected[batch.indices])
        return emb.stats().pad_bytes

    assert pad_bytes_after(singles([0])) == pad_bytes_after(singles([0])) == 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*interrupted, Mock(side_effect=KeyboardInterrupt))
        emb(stopped := singles([1, 2]))
    loaded = emb.stats().pad_bytes
    assert pad_bytes_after(singles([8, 2, 1])) == loaded > 0
    pad_bytes_after(stopped)
    assert pad_bytes_after(singles([3])) == 0


@pytest.mark.sanitized
def test_admitted_rows_that_every_batch_uses_reach_their_lines():
    cpu, emb = both = on_both([hr.Table("w", 2**40, 2, admit_after=2)], cache_bytes=9999)
    for each in both:
        for batch in each.pipeline([singles([*range(50)] * 6) for _ in range(9)], depth=2):
            each.update(batch, np.ones((300, 2), np.float32))
    emb.prefetch(batch)
    wait_for_prefetch(emb, batch)
    assert emb.stats().locked_lines == 50
    assert_same_bits(emb.lookup(batch), cpu.lookup(batch))


def test_a_cached_replica_follows_admission_and_expiry(tmp_path):
    def life(device):
        table, random = hr.Table("w", 2**40, 2, admit_after=2, expire_after=1, max_rows=12), np.random.default_rng(0)
        options = {"device": device, "cache_bytes": bytes_for(16, 8)}
        emb, seen = hr.Embeddings([table], hr.SGD(1), **options), []
        emb.publish(tmp_path / device)
        replica, every_id = hr.Embeddings.follow(tmp_path / device, **options), np.arange(30)
        for time, batch in enumerate(emb.pipeline([singles(random.integers(30, size=30)) for _ in range(4)])):
            emb.update(batch, np.ones((30, 2), np.float32))
            removed = emb.advance(time)["w"]
            emb.publish(tmp_path / device)
            replica.prefetch(probe := singles(every_id))
            assert replica.refresh()
            assert_same_bits(rows := replica.lookup(probe), emb.read_rows("w", every_id))
            seen.append((removed, rows.tolist(), replica.contains("w", every_id).tolist(), emb.stats().waiting["w"]))
        return seen

    assert life("cuda") == (expected := life("cpu"))
    assert all(removed and waiting for removed, *_, waiting in expected[1:])
