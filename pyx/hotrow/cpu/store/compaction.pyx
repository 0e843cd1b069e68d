"""Compaction: appends the live records of a *victim* segment again, and drops it.

It runs inside `append`, only as far as it takes to get back under the space allowance, so its cost follows the bytes
appended and never the size of the store.

A deletion has to stay in the log while an older segment may hold a record of its row, which opening would bring back.
So it moves with the live records, unless no older segment has any dead one. When deletions pile up, the victims are
the oldest segments, which in time makes that true for all.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.store.keys cimport free_keys, has_more_keys, load_block
from hotrow.cpu.store.log cimport Choice, Slot, Step
from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.system cimport pthread_mutex_unlock
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, fail


cdef enum:
    CROWDED = 128  # segments, past which small ones are merged
    OVERCROWDED = 192
    CHANGES_PER_MERGED_KEY = 2


cdef class CompactingLog(RowLog):
    def __cinit__(self):
        self.victim = -1

    def __dealloc__(self):
        free_keys(&self.victim_keys)

    cdef void _drop_segment(self, int slot) noexcept nogil:
        if slot == self.victim:
            self._choose(-1)
        RowLog._drop_segment(self, slot)

    cdef int _oldest_with_dead(self, bint or_deletions) noexcept nogil:
        """Among the sealed segments, or -1."""
        cdef const Slot* it
        cdef int slot, oldest = -1
        for slot in range(self.slots_used):
            it = self.slots + slot
            if it.segment != NULL and it.segment != self.tail.segment and it.dead + or_deletions * it.deletions > 0:
                oldest = slot if oldest < 0 or it.segment.number < self.slots[oldest].segment.number else oldest
        return oldest

    cdef bint _needs_deletions(self, int slot, int oldest_with_dead) noexcept nogil:
        return (
            self.slots[slot].deletions > 0
            and oldest_with_dead >= 0
            and self.slots[oldest_with_dead].segment.number < self.slots[slot].segment.number
        )

    cdef bint _is_spent(self, int slot) noexcept nogil:
        """Whether a sealed segment can be dropped as it is."""
        return self.slots[slot].live == 0 and not self._needs_deletions(slot, self._oldest_with_dead(False))

    cdef int _cheapest(self, bint for_space) noexcept nogil:
        """The emptiest sealed segment, or else the smallest; -1 if it is not worth moving."""
        cdef const Slot* it
        cdef double cost, least = 0.9 if for_space else 0.25
        cdef int64_t moved, full_size = self._full_size()
        cdef int slot, victim = -1, oldest = self._oldest_with_dead(False)
        for slot in range(self.slots_used):
            it = self.slots + slot
            if it.segment == NULL or it.segment == self.tail.segment:
                continue
            moved = it.live + it.deletion_bytes * self._needs_deletions(slot, oldest)
            if for_space and 4 * it.segment.size > full_size:  # its padding would only come back
                moved = it.segment.size - it.dead - (it.live + it.deletion_bytes - moved)
            cost = <double>moved / (it.segment.size if for_space else full_size)
            if cost < least:
                least, victim = cost, slot
        return victim

    cdef void _choose(self, int victim) noexcept nogil:
        free_keys(&self.victim_keys)
        self.victim = victim
        self.keeps_deletions = victim >= 0 and self._needs_deletions(victim, self._oldest_with_dead(False))

    cdef int _compact_step(self, Fault* fault) noexcept nogil:
        cdef const Segment* segment = self.slots[self.victim].segment
        cdef Keys* keys = &self.victim_keys
        if not has_more_keys(segment, keys) or not (self.slots[self.victim].live or self.keeps_deletions):
            self._drop_segment(self.victim)
            return 0
        if keys.next == keys.end and load_block(segment, keys.next_block, keys, fault) < 0:
            return -1
        cdef Step* step = <Step*>take(self._step_bytes())
        if step == NULL:
            return fail(fault, OUT_OF_MEMORY)
        cdef Keys passed = keys[0]
        cdef Choice choice = Choice(NULL, -INFINITY, NULL, self.keeps_deletions)
        cdef int64_t count = self._next_keys(self.victim, &passed, choice, step, fault)
        cdef int status = -1 if count < 0 else self._read_step(self.victim, step, count, True, fault)
        status = status or self._put(step.rows, count, True, fault)
        give_back(step)
        if status == 0:
            self.keys_passed += keys.left - passed.left
            keys[0] = passed
            if not has_more_keys(segment, keys):
                self._drop_segment(self.victim)
        return status

    cdef int _compact(self, Fault* fault) noexcept nogil:
        # The margin to twice the rows is for the victim and the tail. Keys and checksums outweigh very short rows.
        cdef int64_t allowance = max(self.row_bytes * 9 // 5, self.live_bytes * 5 // 4) + self.smallest_segment
        cdef int64_t table, most_deletions = self.smallest_segment // 16
        cdef int64_t passed
        cdef bint for_space, for_deletions
        for table in range(self.table_count if self.deletions > most_deletions else 0):
            most_deletions += self.index.tables[table].rows // 2
        # What is not urgent may take as many keys as were appended, so that no step is much slower than the others.
        self.credit += self.changes - self.credited_changes
        while self.indexed:
            # What has been passed of the victim counts as gone, which spreads the work evenly.
            for_space = self.segment_bytes - self.victim_keys.offset > allowance
            for_deletions = self.credit > 0 and self.deletions > most_deletions
            if not (for_space or for_deletions) and self.segment_count <= (CROWDED if self.credit > 0 else OVERCROWDED):
                break
            if self.victim < 0:
                self._choose(self._oldest_with_dead(True) if for_deletions else -1)
            if self.victim < 0:
                self._choose(self._cheapest(for_space))
            if self.victim < 0:
                break
            passed = self.keys_passed
            if self._compact_step(fault) < 0:
                return -1
            if self.credit > 0:
                self.credit -= (self.keys_passed - passed) * (1 if for_deletions else <int>CHANGES_PER_MERGED_KEY)
        self.credit, self.credited_changes = min(self.credit, 0), self.changes
        return 0

    def catch_up(self):
        """Compacts as far as appending would."""
        cdef Fault fault
        with nogil:
            status = self._enter(True, &fault) or self._compact(&fault)
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)

    def purge_step(self):
        """Compacts a little of the oldest sealed segment with dead records or deletions. Returns whether there was one.

        Once there is none, the segments hold nothing of the rows that were deleted before the tail was last sealed.
        """
        cdef Fault fault
        cdef int oldest = -1
        with nogil:
            status = self._enter(True, &fault)
            if status == 0:
                oldest = self._oldest_with_dead(True)
            if oldest >= 0:
                if oldest != self.victim or self.keeps_deletions:
                    self._choose(oldest)
                status = self._compact_step(&fault)
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)
        return oldest >= 0
