"""The row cache as Python sees it: `acquire` brings a batch's rows into memory, and its lease keeps them there.

Each operation is one call that does its work without the GIL, so neither Ctrl-C nor an exception can leave the cache
half changed. A lease keeps its cache alive, and ends at the latest when it dies.
"""

import os
import weakref
from threading import get_ident

cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t
from posix.mman cimport MADV_DONTNEED, madvise

from hotrow.cpu.cache.admission cimport COUNTS_PER_THREAD, admit
from hotrow.cpu.cache.directory cimport Directory
from hotrow.cpu.cache.gate cimport Gate, RWLock, lock_exclusive, lock_shared, make_rwlock, try_shared, unlock
from hotrow.cpu.cache.locking cimport LeasedRows, assign_misses, count_misses, lock_hits, prefetch_probes, unlock_rows
from hotrow.cpu.cache.slots cimport SLOT_DIRTY, SPAN_IDS, Finding, Span
from hotrow.cpu.cache.transfer cimport Copies, Mover
from hotrow.cpu.cache.waiting cimport Waiting
from hotrow.cpu.embeddings.lookup cimport Lookup, run_lookup
from hotrow.cpu.embeddings.queries cimport QueryView, data_of, first_position, id_count, new_vector
from hotrow.cpu.runtime.arrays cimport contiguous, empty
from hotrow.cpu.runtime.dtypes cimport INT32, INT64
from hotrow.cpu.runtime.pool cimport Block, allocate, give_back, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp
from hotrow.cpu.runtime.threads cimport team_size
from hotrow.cpu.runtime.views cimport View
from hotrow.cpu.store.row_arrays cimport describe_rows
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, Fault, Row, fail

import numpy as np


cdef extern from "Python.h" nogil:
    void* release_gil "PyEval_SaveThread"()
    void take_gil "PyEval_RestoreThread"(void* thread)

cdef enum:
    IDS_PER_THREAD = 2048
    MISSES_PER_THREAD = 128
    MISSES_PER_THREAD_FOR_A_GPU = 32  # whose host has cores to spare, even for a prefetch
    MOST_IDS_PREFETCHED = 256
    MOST_LEASES = 1_000_000  # below what a slot can count, by more than there are threads

cdef set _caches = set()  # weak references
cdef dict _paused = {}  # by forking thread
cdef RWLock _forking  # a cache that was made during a fork would not be paused for it
make_rwlock(&_forking)


cdef int check_runs(list runs, int64_t count, int64_t table_count) except -1:
    cdef int64_t done = 0, start, stop, table
    for start, stop, table in runs:
        if not (done <= start <= stop <= count and 0 <= table < table_count):
            raise ValueError(f"the run {(start, stop, table)} is out of order, or outside the ids or the tables")
        done = stop if start < stop else done
    return 0


cdef int check_leases(int64_t leases) except -1 nogil:
    if leases >= MOST_LEASES:
        with gil:
            raise RuntimeError(f"{MOST_LEASES:,} batches have rows locked in the cache; drop those that are finished")
    return 0


@cython.final
cdef class RowCache:
    """An empty cache over a store's log. Unless it is `inherited`, it is retired in a forked child."""

    def __cinit__(self, plan, log, specs, admits, bint inherited):
        make_rwlock(&self.activity)
        self.inherited = inherited
        self.directory = Directory(plan, inherited)
        self.mover = Mover(self.directory, log, specs, admits)
        reference = weakref.ref(self, _caches.discard)
        with nogil:
            refused = lock_shared(&_forking)  # only to the forking thread itself
        try:
            _caches.add(reference)
        finally:
            if not refused:
                unlock(&_forking)

    def acquire(self, ids, runs, bint distinct=False, bint counts_hits=True, bint background=False):
        """Locks the rows of int64 `ids`, and loads those that are missing. -1 has no row.

        `runs` lists (start, stop, table) for runs of ids, in rising order. `distinct` promises that no row comes twice.
        With `background` no OpenMP team is started. A retired cache gives a lease that is not live.
        """
        cdef Lease lease = Lease.__new__(Lease)
        lease.describe(ids, runs, self.directory.table_count)
        grain = MISSES_PER_THREAD_FOR_A_GPU if self.directory.spares else MISSES_PER_THREAD
        lease.cache, lease.threads = self, 1 if background else team_size(lease.count, grain)
        lease.leased.counts_hits = counts_hits
        lease.leased.may_hog = distinct and not background  # a background thread may lose its core while others wait
        with nogil:
            self._lock(lease)
        return lease

    cdef int _lock(self, Lease lease) except -1 nogil:
        cdef Fault fault
        cdef int status = 0
        check_leases(self.directory.counts.leases)
        lease.enter(&self.activity)
        if not self.retired:
            lease.locked, lease.epoch = True, self.epoch
            if lease.count <= MOST_IDS_PREFETCHED:
                prefetch_probes(self.directory, &lease.leased)
            lock_hits(self.directory, &lease.leased, lease.team())
            if count_misses(&lease.leased):
                lease.begin_waiting()
                status = self._bring_misses(&lease.leased, lease.threads, &fault)
        unlock(&self.activity)
        if status:
            lease.end_waiting()
            self._give_up(lease, &fault)
        return 0

    cdef int _give_up(self, Lease lease, Fault* fault) except -1 with gil:
        lease.end(NULL, 1)
        self.mover.log.raise_fault(fault)
        return 0

    cdef int _bring_misses(self, LeasedRows* leased, int threads, Fault* fault) noexcept nogil:
        cdef int team = clamp(count_misses(leased) // MISSES_PER_THREAD, 1, threads)
        # While the store takes no rows, evicting more of them would only pile them up in the pad.
        if self.mover.behind and self.mover.write_back(fault):
            return -1
        if not assign_misses(self.directory, leased, team):
            return fail(fault, OUT_OF_MEMORY)
        # A batch that found all its rows in memory does not wait for the store. A GPU evicts only after loading.
        return self.mover.load(leased, team, leased.new_rows and not self.directory.spares, fault)

    cdef int write_back(self) except -1:
        cdef Fault fault
        with nogil:
            lock_shared(&self.activity)
            status = 0 if self.retired else self.mover.write_back(&fault)
            unlock(&self.activity)
        return self.mover.log.raise_fault(&fault) if status else 0

    def flush(self):
        """Appends every dirty row to the store; the lines stay. The caller keeps updates out."""
        cdef Fault fault
        cdef int status = 0
        with nogil:
            lock_exclusive(&self.activity)
            if not self.retired:
                status = self.mover.flush(&fault)
            unlock(&self.activity)
        if status:
            self.mover.log.raise_fault(&fault)

    cdef void _copy_dirty(self, Copies* by_table) noexcept:
        with nogil:
            lock_exclusive(&self.activity)
            if not self.retired:
                self.mover.copy_dirty(by_table)
            unlock(&self.activity)

    def dirty_rows(self):
        """Copies on the host of the rows that are newer than the store's. It changes neither the cache nor the store.

        Each table that has any gives its number, int64 ids and uint8 records. The caller keeps updates out.
        """
        cdef Block memory = new_block(self.directory.table_count * sizeof(Copies))
        cdef Copies* by_table = <Copies*>memory.data
        cdef Copies* copies
        cdef int64_t table, size
        for table in range(self.directory.table_count):
            by_table[table] = Copies(NULL, NULL, 0, 0)
        self._copy_dirty(by_table)  # with no room, it counts
        found = []
        for table in range(self.directory.table_count):
            copies, size = by_table + table, self.directory.record_bytes[table]
            copies.capacity, copies.count = copies.count, 0
            if copies.capacity:
                ids = new_vector(copies.capacity, INT64, &copies.ids)
                words = new_vector(copies.capacity * size // 4, INT32, &copies.records)
                found.append((table, ids, words.view(np.uint8).reshape(-1, size)))
        self._copy_dirty(by_table)  # a prefetch may have written some back meanwhile
        return [
            (table, ids[:by_table[table].count], records[:by_table[table].count])
            for table, ids, records in found if by_table[table].count
        ]

    def peek(self, int64_t table, ids, out):
        """Which rows exist, in the store or so far only here. Their records go to `out`, unless that is None.

        The caller keeps updates out, and the cache must not be retired.
        """
        if self.retired:
            raise ValueError("the cache is retired")
        cdef Block memory = describe_rows(self.mover.log, table, ids, out, True)
        cdef int64_t count = len(ids)
        cdef Fault fault
        found = np.empty(count, np.bool_)
        cdef char* flags = <char*>data_of(found)
        with nogil:
            lock_exclusive(&self.activity)
            status = self.mover.peek(<Row*>memory.data, count, flags, &fault)
            unlock(&self.activity)
        if status:
            self.mover.log.raise_fault(&fault)
        return found

    def forget(self, int64_t table, ids):
        """For rows that have changed in the store. The caller keeps lookups and updates out."""
        cdef Block memory = describe_rows(self.mover.log, table, ids, None, False)
        cdef int64_t count = len(ids)
        with nogil:
            lock_exclusive(&self.activity)
            if not self.retired:
                self.epoch += self.mover.forget(<Row*>memory.data, count, 0)
            unlock(&self.activity)

    def replace(self, int64_t table, ids, records):
        """Gives the store these records, or without any deletes the rows, and forgets the cache's own copies.

        After an error each row has its old value or its new one. The caller keeps lookups and updates out.
        """
        records = None if records is None else np.ascontiguousarray(records, np.uint8)
        cdef Block memory = describe_rows(self.mover.log, table, ids, records, False)
        cdef Row* rows = <Row*>memory.data
        cdef int64_t i, count = len(ids), changed = count if records is not None else 0
        cdef Fault fault
        cdef int status = 0
        with nogil:
            lock_exclusive(&self.activity)
            if changed < count:  # only the rows that the store has need a deletion there
                status = self.mover.log.read(rows, count, &fault)
                for i in range(0 if status else count):
                    if rows[i].found:
                        rows[changed], rows[i] = rows[i], rows[changed]
                        changed += 1
            status = status or self.mover.log.change(rows, changed, False, &fault)
            if not self.retired:
                self.epoch += self.mover.forget(rows, count, SLOT_DIRTY if status else 0)
            unlock(&self.activity)
        if status:
            self.mover.log.raise_fault(&fault)

    def retire(self):
        """Waits for the calls in progress, and drops the lines, which nobody may be reading.

        From then on the cache does not touch the store, and no lease is live.
        """
        with nogil:
            lock_exclusive(&self.activity)
            self.retired = True
            madvise(self.directory.memory, self.directory.memory_bytes, MADV_DONTNEED)
            unlock(&self.activity)

    def counts(self):
        return self.directory.counts

    @property
    def sampler(self):
        return self.directory.sampler


@cython.final
@cython.no_gc
cdef class Lease:
    """The locks on one batch's rows. `places` has the address of each id's record, or -1."""

    cdef int make_room(self, const int64_t* ids, int64_t count, int64_t runs) except -1:
        self.leased.ids, self.count = ids, count
        cdef int64_t spans = ceil_div(count, SPAN_IDS) + runs
        self.leased.findings = <Finding*>allocate(count * (sizeof(Finding) + sizeof(uint16_t)) + spans * sizeof(Span))
        self.leased.spans = <Span*>(self.leased.findings + count)
        self.leased.sampled = <uint16_t*>(self.leased.spans + spans)
        return 0

    cdef void add_run(self, int64_t start, int64_t stop, int64_t table) noexcept:
        while start < stop:
            self.leased.spans[self.leased.span_count] = Span(start, min(start + SPAN_IDS, stop), 0, 0, 0, 0, table)
            self.leased.span_count += 1
            start += SPAN_IDS

    cdef int describe(self, ids, list runs, int64_t table_count) except -1:
        cdef View view
        cdef int64_t start, stop, table
        self.ids = contiguous(ids, &view)
        if view.dtype != INT64:
            raise TypeError("ids must be int64")
        self.places = empty(self.ids, 1, &view.size, INT64, <char**>&self.leased.places)
        self.make_room(<const int64_t*>view.data, view.size, len(runs))
        check_runs(runs, self.count, table_count)
        for start, stop, table in runs:
            self.add_run(start, stop, table)
        return 0

    cdef void begin_waiting(self) noexcept nogil:
        if self.holds_gil and not self.waiting_thread:
            self.waiting_thread = release_gil()

    cdef void end_waiting(self) noexcept nogil:
        if self.waiting_thread:
            take_gil(self.waiting_thread)
            self.waiting_thread = NULL

    cdef void enter(self, RWLock* lock) noexcept nogil:
        if try_shared(lock):
            self.begin_waiting()
            lock_shared(lock)

    cdef int team(self) noexcept nogil:
        return clamp(self.count // IDS_PER_THREAD, 1, self.threads)

    cdef bint is_live(self) noexcept nogil:
        return self.locked and not self.cache.retired and self.epoch == self.cache.epoch

    @property
    def live(self):
        """Whether `places` may be used."""
        return self.is_live()

    @property
    def unconfirmed(self):
        """See `DeviceLease`. These places are always complete."""
        return False

    def admit(self, Waiting waiting not None, bint counts, groups, repeats):
        """Before a change of the rows of `groups`, makes those that are due, and sets the others' `places` to -1.

        `repeats` are those of their query. Unless the change `counts` as occurrences, all are due.
        """
        self.count_and_admit(waiting, groups.starts if counts else None, repeats)

    cdef int count_and_admit(self, Waiting waiting, starts, repeats) except -1:
        cdef const int32_t* occurrences = <const int32_t*>data_of(starts)
        cdef const int64_t* more = <const int64_t*>data_of(repeats)
        cdef int64_t count = 0 if starts is None or repeats is None else len(repeats)
        cdef int team = team_size(self.leased.miss_count, COUNTS_PER_THREAD)
        with nogil:
            lock_shared(&self.cache.activity)  # or a forked child could inherit the directory's lock
            admitted = admit(self.cache.mover, &self.leased, waiting, occurrences, more, count, team)
            unlock(&self.cache.activity)
        if not admitted:
            raise MemoryError("there is no memory to count the ids that await admission")
        return 0

    cdef void end(self, const char* changed_tables, int team) noexcept:
        cdef bint live = self.locked and not self.cache.retired
        self.locked = False
        if live:
            with nogil:
                unlock_rows(self.cache.directory, &self.leased, changed_tables, team)

    def release(self):
        self.end(NULL, team_size(len(self.places), IDS_PER_THREAD))

    def write(self, bytes changed_tables not None, work, *arguments):
        """Calls `work`, and ends the lease. The rows of the tables with a nonzero byte are then dirty.

        That holds whatever `work` raises, but for the FloatingPointError of an update that was refused.
        """
        cdef int team = team_size(len(self.places), IDS_PER_THREAD)
        if len(changed_tables) != self.cache.directory.table_count:
            raise ValueError("there must be one flag for each table")
        if not self.live:
            changed_tables = bytes(len(changed_tables))
        try:
            return work(*arguments)
        except FloatingPointError:
            changed_tables = bytes(len(changed_tables))
            raise
        finally:
            self.end(changed_tables, team)

    def __dealloc__(self):
        self.end(NULL, 1)
        give_back(self.leased.findings)
        give_back(self.leased.misses)


cdef object prepare_lease(object cache, object gate, const QueryView* query, int64_t* places):
    cdef Lease lease = Lease.__new__(Lease)
    cdef int64_t feature, start
    lease.cache, lease.gate = <RowCache?>cache, (<Gate?>gate).lock_for_reading()
    lease.threads = team_size(query.size, MISSES_PER_THREAD)
    lease.leased.places, lease.leased.counts_hits = places, True
    lease.make_room(query.indices, query.size, query.feature_count)
    for feature in range(query.feature_count):
        start = first_position(query, feature)
        lease.add_run(start, start + id_count(query, feature), query.features[feature].table)
    return lease


cdef bint _look_up(Lease lease, const Lookup* lookup) except -1 nogil:
    lease.cache._lock(lease)
    if lease.gate:
        lease.enter(lease.gate)
    cdef bint live = lease.is_live()
    if live:
        run_lookup(lookup)
        lease.locked = False
        unlock_rows(lease.cache.directory, &lease.leased, NULL, lease.team())
    if lease.gate:
        unlock(lease.gate)
    lease.end_waiting()
    return live


cdef bint look_up_through(object lease, const Lookup* lookup, bint holds_gil) except -1 nogil:
    (<Lease>lease).holds_gil = holds_gil
    return _look_up(<Lease>lease, lookup)


# The hooks are compiled so that a Ctrl-C during the fork cannot keep the second from running.
def _before_fork():
    """Waits until no thread is moving rows, since the child will not have that thread to finish the move."""
    cdef RowCache cache
    with nogil:
        lock_exclusive(&_forking)
    paused = _paused[get_ident()] = sorted(filter(None, [reference() for reference in _caches.copy()]), key=id)
    for cache in paused:
        with nogil:
            lock_exclusive(&cache.activity)


def _after_fork_in_parent():
    cdef RowCache cache
    if (paused := _paused.pop(get_ident(), None)) is not None:
        for cache in paused:
            unlock(&cache.activity)
        unlock(&_forking)


def _after_fork_in_child():
    cdef RowCache cache
    make_rwlock(&_forking)
    for cache in _paused.pop(get_ident(), ()):
        make_rwlock(&cache.activity)
        make_rwlock(&cache.directory.states)
        cache.retired |= not cache.inherited


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
