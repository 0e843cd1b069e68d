"""Sealed segments as Python sees them, and walks over their rows."""

cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.embeddings.queries cimport data_of
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.store.keys cimport Key, Keys, free_keys, has_more_keys, load_block, take_key
from hotrow.cpu.store.log cimport Choice, RowLog, Step
from hotrow.cpu.store.segment cimport release_segment
from hotrow.cpu.store.system cimport pthread_mutex_unlock
from hotrow.cpu.store.types cimport DAMAGED_KEYS, Fault, Row, fail

import numpy as np


cdef enum:
    CHANGED = -2

cdef struct Found:
    int64_t table
    int64_t id
    double time
    int64_t start
    int64_t sound

KEY = np.dtype([("table", "i8"), ("id", "i8")])
FOUND = np.dtype([("table", "i8"), ("id", "i8"), ("time", "f8"), ("start", "i8"), ("sound", "i8")])


class LogChanged(Exception):
    """A walk's log no longer tells which of its segment's rows were the latest."""


@cython.final
cdef class Sealed:
    """A sealed segment, kept open, or in host memory kept alive, for as long as this object lives."""

    def __dealloc__(self):
        if self.segment:
            release_segment(self.segment)

    def describe(self):
        return self.segment.number, self.segment.size, self.segment.checksum

    def oldest_times(self):
        """For each block of keys, the least time of its records."""
        return [self.segment.blocks[block].oldest for block in range(self.segment.block_count)]

    def keys(self, RowLog log not None):
        """The table and id of each record and deletion, of the tables that the log has. It need not be in the log."""
        cdef Walk walk = Walk(self, None, 0)
        cdef int64_t block, count = 0
        cdef int status = 0
        cdef Fault fault
        cdef Key key
        found = np.empty(self.count_keys(), KEY)
        cdef int64_t* pairs = <int64_t*>data_of(found)
        for block in range(self.segment.block_count):
            walk.go_to(log, block)
            with nogil:
                status = take_key(self.segment, &walk.keys, &key)
                while status > 0:
                    if key.table < log.table_count:
                        pairs[2 * count], pairs[2 * count + 1] = log.table_of[key.table], key.id
                        count += 1
                    status = take_key(self.segment, &walk.keys, &key)
            if status < 0:
                fail(&fault, DAMAGED_KEYS, self.segment.number)
                log.raise_fault(&fault)
        return found[:count]

    def count_keys(self):
        """Or a few more."""
        return sum([self.segment.blocks[block].count for block in range(self.segment.block_count)])

    def check_keys(self, RowLog log not None):
        """Raises unless all keys match their checksums."""
        cdef Walk walk = Walk(self, None, 0)
        for block in range(self.segment.block_count):
            walk.go_to(log, block)


cdef Sealed adopt(Segment* segment):
    cdef Sealed sealed = Sealed.__new__(Sealed)
    sealed.segment = segment
    return sealed


@cython.final
cdef class Walk:
    """A place among a segment's keys. It yields the rows whose latest records are there.

    With `limits`, a float64 for each table, it yields only those whose time is less. `start` stands for the time of
    rows from before the clock was set.
    """

    cdef Sealed sealed
    cdef object limits
    cdef Choice choice
    cdef Keys keys

    def __cinit__(self, Sealed sealed not None, limits, double start):
        self.sealed, self.limits = sealed, None if limits is None else np.array(limits, np.float64)
        self.choice = Choice(<const double*>data_of(self.limits), start, NULL, False)

    def __dealloc__(self):
        free_keys(&self.keys)

    cdef int go_to(self, RowLog log, int64_t block) except -1:
        cdef Fault fault
        with nogil:
            status = load_block(self.sealed.segment, block, &self.keys, &fault)
        return log.raise_fault(&fault) if status else 0

    cdef object step(self, RowLog log, int64_t changes, Step* step, bint reads, bint strict):
        if self.limits is not None and self.limits.shape != (log.table_count,):
            raise ValueError("there must be a limit for each table")
        cdef int64_t i, count = -1
        cdef int slot = 0
        cdef Fault fault
        with nogil:
            if log._enter(False, &fault) == 0:
                while slot < log.slots_used and log.slots[slot].segment != self.sealed.segment:
                    slot += 1
                if slot == log.slots_used or 0 <= changes != log.changes:
                    count = CHANGED
                else:
                    count = log._next_keys(slot, &self.keys, self.choice, step, &fault)
                if count > 0 and reads and log._read_step(slot, step, count, strict, &fault):
                    count = -1
            pthread_mutex_unlock(&log.writing)
        if count == CHANGED:
            raise LogChanged
        if count < 0:
            log.raise_fault(&fault)
        rows = np.empty(count, FOUND)
        cdef Found* found = <Found*>data_of(rows)
        cdef const Row* row
        for i in range(count):
            row = step.rows + i
            found[i] = Found(row.table, row.id, row.time, row.data - <char*>(step + 1), row.found)
        return rows

    def read(self, RowLog log not None, int64_t changes=-1, bint strict=True):
        """The next few rows and their records end to end, or None at the end. Damage raises only if `strict`.

        It raises LogChanged, and stays where it is, if the log lacks the segment or has had other `changes`.
        """
        if not has_more_keys(self.sealed.segment, &self.keys):
            return None
        if self.keys.next == self.keys.end:
            self.go_to(log, self.keys.next_block)
        cdef Block memory = new_block(log._step_bytes())
        cdef Step* step = <Step*>memory.data
        rows = self.step(log, changes, step, True, strict)
        cdef const Row* last = step.rows + <int64_t>max(len(rows) - 1, 0)
        cdef char* data = <char*>(step + 1)
        return rows, data[:last.data - data + log.tables[last.table].record_bytes] if len(rows) else b""

    def list_block(self, RowLog log not None, int64_t block):
        """One block's rows, without reading them, and for each table a time that none of its rows there is before."""
        if not 0 <= block < self.sealed.segment.block_count:
            raise IndexError(f"the segment has no block {block}")
        cdef Block memory = new_block(log._step_bytes())
        oldest, parts = np.full(log.table_count, np.inf), [np.empty(0, FOUND)]
        self.go_to(log, block)
        self.choice.oldest = <double*>data_of(oldest)
        try:
            while self.keys.next != self.keys.end:
                parts.append(self.step(log, -1, <Step*>memory.data, False, True))
        finally:
            self.choice.oldest = NULL
        return np.concatenate(parts), oldest
