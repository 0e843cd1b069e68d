"""The counts of the ids that have no row yet. Each id has its own, so none is ever admitted on another's count.

Counts fade by *generations*. An id belongs to the generation in which it last occurred, and only the newest few hold.
A generation ends between updates, when it is full or the caller says so. That makes what is forgotten the same for any
order of a batch's ids. Faded counts are swept out of the index a few pages at a time.

The caller lets one thread into a lane at a time.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from hotrow.cpu.embeddings.queries cimport data_of
from hotrow.cpu.store.index cimport (
    ABSENT, MOST_ENTRIES, close_index, exchange_all, find_all, id_of, index_bytes, list_page, open_index, probe_for,
)

import numpy as np


cdef enum:
    ARRIVALS_PER_PAGE = 8  # the pace of sweeping, which finishes well within a generation

WAITING = np.dtype([("id", "<i8"), ("count", "<u4"), ("age", "u1")])
AGES = GENERATIONS

cdef packed struct Listed:
    int64_t id
    unsigned int count
    unsigned char age


cdef inline int _age(const Queue* queue, int64_t value) noexcept nogil:
    return (queue.newest - value) & (MARKS - 1)


cdef inline int64_t _faded(const Queue* queue) noexcept nogil:
    cdef int64_t mark, count = 0
    for mark in range(MARKS):
        count += queue.sizes[mark] if _age(queue, mark) >= GENERATIONS else 0
    return count


cdef inline Index* _index_of(Waiting waiting, int64_t table) noexcept nogil:
    return waiting.indexes[table % LANES]


@cython.final
cdef class Waiting:
    """For each table: the count that admits an id, and about how many ids may wait."""

    def __cinit__(self, thresholds, capacities):
        self.queues = <Queue*>calloc(len(thresholds) + 1, sizeof(Queue))
        if self.queues == NULL:
            raise MemoryError
        self.table_count = len(thresholds)
        for lane in range(min(self.table_count, <int64_t>LANES)):
            self.indexes[lane] = <Index*>calloc(1, sizeof(Index) + 64)
            if self.indexes[lane] == NULL:
                raise MemoryError
            self.lanes += 1
            open_index(self.indexes[lane], self.table_count)
        for table, threshold in enumerate(thresholds):
            self.queues[table].threshold = threshold
            self.queues[table].full_generation = max(capacities[table] // GENERATIONS, 1)

    def __dealloc__(self):
        for lane in range(self.lanes):
            close_index(self.indexes[lane])
            free(self.indexes[lane])
        free(self.queues)

    cdef bint _exchange(self, Index* index, Probe* probes, int64_t count) noexcept nogil:
        cdef int64_t i
        for i in range(count):
            if probes[i].value != ABSENT:
                self.queues[probes[i].table].sizes[probes[i].value % MARKS] += 1
        cdef int64_t done = exchange_all(index, probes, count)
        for i in range(count):
            if probes[i].value != ABSENT:
                self.queues[probes[i].table].sizes[probes[i].value % MARKS] -= 1
        return done == count

    cdef bint count(self, Occurrence* seen, int64_t count, bint admits) noexcept nogil:
        cdef Probe probes[COUNTED_AT_ONCE]
        cdef Queue* queue
        cdef int64_t i, total
        cdef Index* index = self.indexes[seen[0].table % LANES if count else 0]
        for i in range(count):
            probes[i] = probe_for(index, seen[i].table, seen[i].id, ABSENT)
        find_all(index, probes, count)
        for i in range(count):
            queue, total = self.queues + seen[i].table, seen[i].count
            if probes[i].value != ABSENT and _age(queue, probes[i].value) < GENERATIONS:
                total += probes[i].value // MARKS
            if admits and total >= queue.threshold:
                probes[i].value, seen[i].count = ABSENT, ENOUGH
                queue.admitted += 1
            else:
                probes[i].value, seen[i].count = min(total, queue.threshold) * MARKS + queue.newest, 0
                queue.arrivals += 1
        return self._exchange(index, probes, count)

    cdef void _sweep(self, int64_t table, int64_t pages) noexcept nogil:
        cdef Probe entries[MOST_ENTRIES]
        cdef Index* index = _index_of(self, table)
        cdef Queue* queue = self.queues + table
        cdef int64_t i, faded
        while pages > 0 and _faded(queue):
            queue.next_page, faded = (queue.next_page + 1) % index.tables[table].count, 0
            for i in range(list_page(index, table, queue.next_page, entries)):
                if _age(queue, entries[i].value) >= GENERATIONS:
                    entries[faded] = Probe(entries[i].hash, ABSENT, table)
                    faded += 1
            self._exchange(index, entries, faded)
            pages -= 1

    cdef void _next_generation(self, int64_t table) noexcept nogil:
        cdef Queue* queue = self.queues + table
        while queue.sizes[(queue.newest + 1) % MARKS]:  # or they would pass for the newest
            self._sweep(table, _index_of(self, table).tables[table].count)
        queue.newest = (queue.newest + 1) % MARKS

    cdef void end_update(self, int lane) noexcept nogil:
        cdef Queue* queue
        cdef int64_t table
        for table in range(self.table_count):
            queue = self.queues + table
            if table % LANES == lane and queue.arrivals:
                self._sweep(table, queue.arrivals // ARRIVALS_PER_PAGE + 1)
                queue.arrivals = 0
                if queue.sizes[queue.newest] >= queue.full_generation:
                    self._next_generation(table)

    def _check(self, int64_t table):
        if not 0 <= table < self.table_count:
            raise IndexError(f"there is no table {table}")

    def fade(self, int64_t table, generations, then=None):
        """Ends so many generations, and calls `then`. If that is compiled too, Ctrl-C cannot come between the two."""
        self._check(table)
        for _ in range(min(generations, GENERATIONS)):
            self._next_generation(table)
        if then is not None:
            then()

    def put(self, int64_t table, entries):
        """Sets the counts and ages of an array of `WAITING`. An id with a count of 0 stops waiting."""
        self._check(table)
        entries = np.ascontiguousarray(entries, WAITING)
        cdef const Listed* listed = <const Listed*>data_of(entries)
        cdef const Queue* queue = self.queues + table
        cdef Probe probes[COUNTED_AT_ONCE]
        cdef int64_t i, value, count = entries.size
        if count and (entries["id"].min() < 0 or entries["age"].max() >= GENERATIONS):
            raise ValueError("a waiting id is negative, or its age is out of range")
        for i in range(count):
            value = min(<int64_t>listed[i].count, queue.threshold) * MARKS + _age(queue, listed[i].age)
            value = value if value >= MARKS else ABSENT
            probes[i % COUNTED_AT_ONCE] = probe_for(_index_of(self, table), table, listed[i].id, value)
            if (i + 1) % COUNTED_AT_ONCE == 0 or i + 1 == count:
                if not self._exchange(_index_of(self, table), probes, i % COUNTED_AT_ONCE + 1):
                    raise MemoryError("there is no memory to count the ids that await admission")

    def entries(self, int64_t table):
        """A table's waiting ids as an array of `WAITING`, in no particular order."""
        self._check(table)
        cdef const Queue* queue = self.queues + table
        cdef Probe entries[MOST_ENTRIES]
        cdef int64_t page, i, count = 0
        cdef int age
        cdef const Index* index = _index_of(self, table)
        found = np.empty(index.tables[table].rows - _faded(queue), WAITING)
        cdef Listed* listed = <Listed*>data_of(found)
        for page in range(index.tables[table].count):
            for i in range(list_page(index, table, page, entries)):
                age = _age(queue, entries[i].value)
                if age < GENERATIONS:
                    listed[count] = Listed(id_of(index, entries[i].hash), entries[i].value // MARKS, age)
                    count += 1
        return found

    def counts(self, int64_t table):
        """How many ids have been admitted, and how many are waiting. Any thread may ask."""
        self._check(table)
        return self.queues[table].admitted, _index_of(self, table).tables[table].rows - _faded(self.queues + table)

    @property
    def size_in_bytes(self):
        return sum([index_bytes(self.indexes[lane]) for lane in range(self.lanes)])
