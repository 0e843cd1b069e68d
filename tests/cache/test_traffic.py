"""How the cache adapts to its traffic: which rows it keeps, and how it splits its budget."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import hotrow as hr
from hotrow.cpu.cache import rowcache
from tests.cache.support import bytes_for, singles
from tests.store.support import file_size_limit
from tests.support import assert_same_bits

pytestmark = pytest.mark.cpu_only  # tests/gpu/test_cache.py shows that a GPU decides alike

ROWS, LINES, BATCH, STEPS = 30_000, 3008, 512, 700


def zipf(random, count=BATCH):
    ranks = np.arange(1, ROWS + 1) ** -1.1
    return random.choice(ROWS, (STEPS, count), p=ranks / ranks.sum())


def drifting(random):
    """Every 40 batches, each rank passes to a new id."""
    ranks = zipf(random)
    return ranks + ROWS * ((np.arange(STEPS)[:, None] + random.integers(40, size=ROWS)[ranks]) // 40)


def short_lived(random):
    return 10**6 + 60 * np.arange(STEPS)[:, None] - random.exponential(450, (STEPS, BATCH)).astype(int)


def scanning(random):
    return np.hstack([zipf(random), ROWS + np.arange(STEPS * 128).reshape(STEPS, 128)])


def lru_misses(batches):
    """For each batch, in an ideal cache of the same size."""
    cached, misses = OrderedDict(), []
    for ids in batches.tolist():
        new = [id for id in dict.fromkeys(ids) if id not in cached]
        for id in ids:
            cached[id] = cached.pop(id, None)
        while len(cached) > LINES:
            cached.popitem(last=False)
        misses.append(len(new))
    return misses


@pytest.mark.parametrize(("stream", "most"), [(zipf, 0.85), (scanning, 0.92), (drifting, 1.02), (short_lived, 1.05)])
def test_misses_beside_lru(stream, most):
    """So small a cache samples only two sets. Sets of 32 ways by themselves cost a little against the ideal."""
    batches = stream(np.random.default_rng(0))
    emb = hr.Embeddings([hr.Table("w", 2**40, 1)], cache_bytes=bytes_for(LINES, 4))
    counts = []
    for half in np.split(batches, 2):
        for ids in half:
            emb.lookup(singles(ids))
        counts.append(emb.stats().misses)
    assert counts[1] - counts[0] <= most * sum(lru_misses(batches)[STEPS // 2 :])


TWO_SIZES = [hr.Table("narrow", 2**40, 4), hr.Table("wide", 2**40, 12)]
BUDGET = bytes_for(4000, 16) + bytes_for(4000, 48)


def train(all_tables, random, steps, **spans):
    """Returns the first's share of misses. Each table's ids are drawn evenly from a span of its own."""
    before = all_tables[0].stats()
    for _ in range(steps):
        batch = hr.Batch.from_dict({name: random.integers(span, size=400) for name, span in spans.items()})
        for emb in all_tables:
            emb.update(batch, emb.lookup(batch) + 1)
    after = all_tables[0].stats()
    assert after.cache_bytes <= BUDGET
    return (after.misses - before.misses) / (after.misses + after.hits - before.misses - before.hits)


def test_the_budget_follows_the_traffic_there_and_back():
    both = [hr.Embeddings(TWO_SIZES, hr.SGD(0.1), cache_bytes=size) for size in (BUDGET, 1 << 24)]
    random = np.random.default_rng(0)
    for spans in {"narrow": 8000, "wide": 100}, {"narrow": 100, "wide": 4300}:
        assert train(both, random, 40, **spans) > 0.25
        train(both, random, 300, **spans)
        assert train(both, random, 40, **spans) < 0.03
    for table in TWO_SIZES:
        assert_same_bits(*(emb.read_rows(table.name, np.arange(8000)) for emb in both))


def test_ids_that_never_return_get_few_lines():
    emb, random = hr.Embeddings(TWO_SIZES, hr.SGD(0.1), cache_bytes=BUDGET), np.random.default_rng(0)
    train([emb], random, 300, narrow=8000, wide=2**40)
    assert train([emb], random, 40, narrow=8000, wide=2**40) < 0.52  # half of the ids are new


def test_a_split_that_suits_is_kept():
    emb = hr.Embeddings(TWO_SIZES, hr.SGD(0.1), cache_bytes=BUDGET)
    cache = emb._storage._cache._cache
    assert train([emb], np.random.default_rng(0), 300, narrow=2**40, wide=2**40) == 1
    assert emb._storage._cache._cache is cache


def test_no_row_is_lost_if_the_disk_fills_as_the_budget_moves(tmp_path, monkeypatch):
    both = [
        hr.Embeddings(TWO_SIZES, hr.SGD(0.1), cache_bytes=BUDGET, path=tmp_path / "tables"),
        hr.Embeddings(TWO_SIZES, hr.SGD(0.1), cache_bytes=1 << 24),
    ]
    access, random = both[0]._storage._cache, np.random.default_rng(0)
    follow, plan, plans = access._follow_traffic, access.plan, []

    def follow_on_a_full_disk():
        with file_size_limit(0):
            follow()
        plans.append(access.plan)

    monkeypatch.setattr(access, "_follow_traffic", follow_on_a_full_disk)
    train(both, random, 400, narrow=8000, wide=100)
    assert plans and plans[0] is plan
    for table in TWO_SIZES:
        assert_same_bits(*(emb.read_rows(table.name, np.arange(8000)) for emb in both))


def test_a_cache_that_starts_afresh_during_a_fork_moves_no_rows():
    """Or the child would inherit its locks, without the thread that holds them."""
    emb = hr.Embeddings(TWO_SIZES, cache_bytes=BUDGET)
    emb._storage._cache.discard()
    with ThreadPoolExecutor(1) as other:
        rowcache._before_fork()
        try:
            done, _ = wait([reading := other.submit(emb.read_rows, "narrow", [1])], 0.1)
        finally:
            rowcache._after_fork_in_parent()
    assert not done and reading.result().shape == (1, 4)
