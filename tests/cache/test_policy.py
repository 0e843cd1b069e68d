"""The cache's decisions, against a plain model of a set-associative cache with use counts, locks and a pad."""

import random
from collections import Counter

import numpy as np
import pytest

import hotrow as hr
from hotrow.backend import backend_on
from hotrow.cpu.cache.directory import SLOT_BYTES, WAYS, set_and_way
from hotrow.spec import Layout
from hotrow.store import Store
from hotrow.tables.storage.cache_planning import plan_cache
from tests.cache.support import bytes_for


def make_cache(tables, budget):
    layout = Layout(tables, hr.SGD(1), 0, hr.Embeddings([hr.Table("default", 1, 1)]).device)
    plan, store = plan_cache(layout, budget), Store(None, layout.record_bytes)
    return backend_on(layout.device).row_cache(layout, plan, store.log, True), plan, store


def acquire(cache, ids_by_table, distinct=False, background=False):
    stops = np.cumsum([len(ids) for ids in ids_by_table]).tolist()
    runs = [(stop - len(ids), stop, table) for table, (ids, stop) in enumerate(zip(ids_by_table, stops, strict=True))]
    return cache.acquire(
        np.array([id for ids in ids_by_table for id in ids], np.int64), runs, distinct, background=background
    )


def halves_uses(key, now, patience):
    mixed = (key + now * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB % 2**64
    return (mixed >> 32) * (patience or 32) < 2**32


class Model:
    """Rows are (table, id). A place is (bank, set, way), or "pad"."""

    def __init__(self, plan):
        self.banks = {table: (number, bank) for number, bank in enumerate(plan.banks) for table in bank.first_keys}
        self.places, self.owners, self.last_use = {}, {}, {}
        self.locks, self.counts, self.clock = Counter(), Counter(), 0
        self.dirty, self.stored, self.uses = set(), set(), Counter()

    def acquire(self, rows, patiences):
        self.clock += 1
        rows = list(dict.fromkeys(rows))
        in_lines = {row for row in rows if self.places.get(row, "pad") != "pad"}
        any_new = not all(row in self.places for row in rows)
        for row in sorted(rows, key=lambda row: row not in in_lines):
            self.counts["hits" if row in self.places else "misses"] += 1
            if row not in self.places:
                self.places[row] = self.make_room(row, patiences)
            else:
                self.uses[row] = min(self.uses[row] + 1, 15)
            self.locks[row] += 1
            self.last_use[row] = self.clock
        pad = [row for row, place in self.places.items() if place == "pad"]
        idle = [row for row in pad if not self.locks[row]]
        if any_new and 4 * len(idle) >= len(pad):
            for row in idle:
                del self.places[row]
            self.stored |= self.dirty.intersection(idle)
            self.dirty.difference_update(idle)
        return rows

    def make_room(self, row, patiences):
        self.uses[row] = 0
        number, bank = self.banks[row[0]]
        its_set, preferred = set_and_way(key := bank.first_keys[row[0]] + row[1], bank.sets, bank.ways)
        ways = [(number, its_set, way ^ preferred) for way in range(bank.ways)]
        free = [place for place in ways if not self.locks[self.owners.get(place)]]
        if not free:
            self.counts["conflict_misses"] += 1
            return "pad"
        owners, patience = [self.owners.get(place) for place in free], patiences[number]
        costs = [(self.uses[owner] if patience else 0, self.last_use.get(owner, 0)) for owner in owners]
        place = free[costs.index(min(costs))]
        if (victim := self.owners.get(place)) is not None:
            self.counts["evictions"] += 1
            for owner in map(self.owners.get, ways if halves_uses(key, self.clock, patience) else ()):
                self.uses[owner] //= 2
            del self.places[victim]
            if victim in self.dirty:
                self.places[victim] = "pad"
        self.owners[place] = row
        return place

    def release(self, rows, changed):
        self.locks.subtract(rows)
        self.dirty.update(row for row in rows if changed[row[0]])

    @property
    def locked_lines(self):
        return sum(self.locks[row] > 0 for row in self.owners.values())


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("lines", "most_ids", "steps"),
    [(0, 6, 40), (2, 4, 200), (7, 6, 200), (100, 40, 150), (700, 100, 100), (2500, 900, 20)],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_decisions_match_the_model(lines, most_ids, steps, threads):
    hr.set_num_threads(threads)
    generator = random.Random(lines + threads)
    tables = [hr.Table("a", 2**48, 4), hr.Table("b", 2**62, 2), hr.Table("c", 3 * lines + 9, 4)]
    cache, plan, store = make_cache(tables, bytes_for(lines, 16))
    model, held, addresses = Model(plan), [], {}
    known = [[generator.randrange(table.rows) for _ in range(2 * lines + 9)] for table in tables]
    popularity, patiences = [1 / (rank + 9) for rank in range(2 * lines + 10)], set()
    for _ in range(steps):
        while held and (len(held) > 3 or generator.random() < 0.5):
            lease, rows = held.pop(generator.randrange(len(held)))
            changed = bytes(generator.random() < 0.5 for _ in tables)
            lease.write(changed, lambda: None)
            model.release(rows, changed)
        ids = [generator.choices([-1, *each], popularity, k=generator.randrange(most_ids)) for each in known]
        if distinct := generator.random() < 0.5:
            ids = [list(dict.fromkeys(each)) for each in ids]
        rows = [(table, id) for table, each in enumerate(ids) for id in each]
        lease = acquire(cache, ids, distinct, background=generator.random() < 0.3)
        held.append((lease, model.acquire([row for row in rows if row[1] >= 0], cache.sampler.patiences)))
        patiences.update(cache.sampler.patiences)

        live = {}
        for row, address in zip(rows, lease.places.tolist(), strict=True):
            assert (address == -1) == (row[1] == -1)
            if row[1] >= 0:
                assert live.setdefault(address, row) == row
                if model.places[row] != "pad":
                    assert addresses.setdefault(model.places[row], address) == address
        counts = cache.counts()
        assert {name: counts[name] for name in model.counts} == model.counts
        assert counts["locked_lines"] == model.locked_lines
        assert counts["pad_rows"] == list(model.places.values()).count("pad")
        assert store.stats().rows == len(model.stored)
    assert len(set(addresses.values())) == len(addresses)
    assert model.counts["conflict_misses" if lines < 100 else "evictions"] > 0
    assert lines != 700 or any(patiences)
    cache.flush()
    assert store.stats().rows == len(model.stored | model.dirty)


@pytest.mark.parametrize("stride", [1, 2, 64, 987, 46368, 2**20, 2**32, 10**9 + 7])
@pytest.mark.parametrize("sets", [7, 256, 1000])
def test_no_stride_crowds_a_set(stride, sets):
    loads = Counter(set_and_way(number * stride, sets, WAYS)[0] for number in range(16 * sets))
    assert max(loads.values()) <= 2 * WAYS


@pytest.mark.parametrize("rows", [[1], [32], [33], [1000], [3, 63, 7000], [40_000, 1, 100_000]])
def test_tables_that_fit_are_never_evicted(rows):
    cache, plan, _store = make_cache([hr.Table(f"t{t}", count, 1) for t, count in enumerate(rows)], 1 << 30)
    acquire(cache, [list(range(count)) for count in rows])
    assert cache.counts()["conflict_misses"] == 0
    assert sum(bank.lines for bank in plan.banks) <= 1.25 * sum(rows) + WAYS * len(rows)


@pytest.mark.parametrize("seed", range(30))
def test_the_budget_is_hard_and_nearly_all_used(seed):
    generator = random.Random(seed)
    sizes = [generator.choice([1, 50, 10**4, 2**48, 2**63 - 1]) for _ in range(generator.randrange(30))]
    tables = [hr.Table(f"t{t}", rows, generator.choice([1, 3, 16, 2000])) for t, rows in enumerate([2**40, *sizes])]
    layout = Layout(tables, hr.Adam(1), 0)
    budget = int(2 ** generator.uniform(0, 36))
    plan = plan_cache(layout, budget)
    assert 0.96 * budget - 2 * len(plan.banks) * (max(layout.record_bytes) + SLOT_BYTES) <= plan.bytes <= budget
    assert sorted(table for bank in plan.banks for table in bank.first_keys) == list(range(len(tables)))
    for bank in plan.banks:
        assert {layout.record_bytes[table] for table in bank.first_keys} == {bank.line_bytes}
        assert bank.keys <= 2**64 and bank.ways <= WAYS


def test_a_small_table_leaves_its_spare_lines_to_the_large_ones():
    layout = Layout([hr.Table("wide", 10, 1024), hr.Table("narrow", 2**48, 4)], None, 0)
    lines = {bank.line_bytes: bank.lines for bank in plan_cache(layout, 1 << 20).banks}
    assert lines[4096] == 10
    assert lines[16] > ((1 << 20) - bytes_for(10, 4096)) // bytes_for(1, 16) - WAYS
