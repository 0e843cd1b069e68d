"""The row log: reads, appends and compaction, none of which needs the GIL.

Records are only ever added, to the last segment, and the index points to each key's latest. Compaction appends the
live records of the emptiest segment again and drops it. It runs inside `append`, only as far as it takes to get back
under the space allowance, so its cost follows the bytes appended and never the size of the store.

`writing` makes writers take turns. `index_lock` guards what readers look at, and is never held during I/O. Nobody waits
for the GIL while holding either.
"""

import errno
import os

from libc.errno cimport EMFILE
from libc.stdint cimport int64_t

from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.rounding cimport clamp
cimport hotrow.cpu.store.types as types
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, prefetch_record, unpack_record
from hotrow.cpu.store.gather cimport gather
from hotrow.cpu.store.index cimport Entry, find, find_or_add, prefetch_entry
from hotrow.cpu.store.segment cimport (
    LONGEST_KEY,
    create_segment,
    delete_file,
    free_keys,
    key_bytes,
    load_keys,
    release_segment,
    take_varint,
)
from hotrow.cpu.store.system cimport (
    PAGE,
    atomic_add,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    pthread_rwlock_rdlock,
    pthread_rwlock_unlock,
    pthread_rwlock_wrlock,
)
from hotrow.cpu.store.tail cimport add_record, empty_buffer, forget_segment, has_room, write_buffer, write_footer
from hotrow.cpu.store.types cimport fail

from hotrow.cpu.store.segment import segment_name


cdef enum:
    ROWS_PER_PUT = 256
    SEGMENTS_PER_LIVE = 32  # the live bytes over those of a full segment
    CROWDED = 128  # segments, past which small ones are merged
    OVERCROWDED = 192

cdef int64_t LARGEST_SEGMENT = 3LL << 30

_DAMAGE = {
    types.WRONG_SIZE: "the segment has been cut short or extended",
    types.DAMAGED_RECORD: "a row in the segment is damaged; repair() resets such rows",
    types.DAMAGED_KEYS: "the segment's keys are damaged",
}
_REFUSALS = {
    types.OUT_OF_MEMORY: (MemoryError, "the store ran out of memory"),
    types.BAD_KEY: (IndexError, "a row has a negative id, or a table that the store does not"),
    types.READ_ONLY: (RuntimeError, "these tables are read-only"),
    types.CLOSED: (ValueError, "the tables are closed"),
    types.FORKED: (RuntimeError, "a forked child cannot use its parent's tables; open them with read_only=True"),
    types.HALF_RESTORED: (OSError, "a restore failed half way; restore again, or reopen the tables"),
}


cdef bint _keys_are_valid(const Row* rows, int64_t count, int64_t tables) noexcept nogil:
    cdef bint valid = True
    cdef int64_t i
    for i in range(count):
        valid &= (rows[i].id >= 0) & (rows[i].table >= 0) & (rows[i].table < tables)
    return valid


cdef class RowLog:
    cdef int raise_fault(self, const Fault* fault) except -1:
        if fault.kind in _REFUSALS:
            error, message = _REFUSALS[fault.kind]
            raise error(message)
        name = os.path.join(self.path or "", segment_name(fault.segment))
        if fault.kind == types.SYSTEM_ERROR:
            raise OSError(fault.code, os.strerror(fault.code), name)
        raise OSError(errno.EBADMSG, _DAMAGE[fault.kind], name)

    cdef int read(self, Row* rows, int64_t count, Fault* fault) noexcept nogil:
        if not _keys_are_valid(rows, count, self.tables):
            return fail(fault, types.BAD_KEY)
        cdef Wanted* wanted = <Wanted*>take(2 * count * sizeof(Wanted))
        if wanted == NULL:
            return fail(fault, types.OUT_OF_MEMORY)
        cdef Segment* segment
        cdef Entry* entry
        cdef Row* row
        cdef int64_t i, stored = 0

        pthread_rwlock_rdlock(&self.index_lock)
        cdef int status = fail(fault, self.refusal) if self.refusal else 0
        for i in range(0 if status else count):
            row = rows + min(i + LOOKAHEAD, count - 1)
            prefetch_entry(self.indexes + row.table, row.id)
            row = rows + i
            entry = find(self.indexes + row.table, row.id)
            row.found = entry != NULL
            if entry == NULL:
                continue
            segment = self.slots[entry.slot]
            if segment != self.tail.segment or entry.offset < self.tail.buffer_start:
                atomic_add(&segment.references, 1)
                wanted[stored] = Wanted(row, segment, entry.offset, entry.slot)
                stored += 1
            elif not unpack_record(self.tail.buffer + (entry.offset - self.tail.buffer_start),
                                   self.record_bytes[row.table], row):
                status = fail(fault, types.DAMAGED_RECORD, segment.number)
        pthread_rwlock_unlock(&self.index_lock)

        status = status or self._fetch(wanted, stored, True, fault)
        for i in range(stored):
            release_segment(wanted[i].segment)
        give_back(wanted)
        return status

    cdef int _fetch(self, Wanted* wanted, int64_t count, bint strict, Fault* fault) noexcept nogil:
        """Unless `strict`, a damaged row is no fault, and is only not `found`."""
        cdef int64_t i, fetched = gather(wanted, count, self.record_bytes, fault) if count else 0
        atomic_add(&self.bytes_read, max(fetched, 0))
        for i in range(count if strict and fetched >= 0 else 0):
            if not wanted[i].row.found:
                return fail(fault, types.DAMAGED_RECORD, wanted[i].segment.number)
        return min(fetched, 0)

    cdef int append(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil:
        if not _keys_are_valid(rows, count, self.tables):
            return fail(fault, types.BAD_KEY)
        cdef int64_t size, done = 0, step = clamp(self.smallest_segment // self.largest_record, 1, ROWS_PER_PUT)
        pthread_mutex_lock(&self.writing)
        cdef int refusal = self.refusal or (types.READ_ONLY if self.read_only and count else 0)
        cdef int status = fail(fault, refusal) if refusal else 0
        while done < count and status == 0:
            size = min(count - done, step)
            status = self._put(rows + done, size, fault) or (self._compact(fault) if self.indexed else 0)
            done += size
        pthread_mutex_unlock(&self.writing)
        return status

    cdef int _add_segment(self, Segment* segment) noexcept nogil:
        """Takes over a reference, and returns the segment's slot."""
        cdef int slot = 0
        while self.slots[slot]:
            slot += 1
        segment.live = 0
        self.slots[slot] = segment
        self.slots_used = max(self.slots_used, slot + 1)
        self.segment_count += 1
        self.segment_bytes += segment.size
        return slot

    cdef void _drop_segment(self, int slot) noexcept nogil:
        cdef Segment* segment = self.slots[slot]
        pthread_rwlock_wrlock(&self.index_lock)
        self.slots[slot] = NULL
        self.segment_count -= 1
        self.segment_bytes -= segment.size
        pthread_rwlock_unlock(&self.index_lock)
        if slot == self.victim:
            self.victim = -1
            free_keys(&self.victim_keys)
        if not segment.pinned:
            delete_file(self.directory, segment.number)
        release_segment(segment)

    cdef bint _point(self, const Row* row, int slot, int64_t offset) noexcept nogil:
        """Makes a record the latest of its key. Returns False when memory runs out."""
        cdef bint is_new = True
        cdef Entry unused
        cdef Entry* entry = find_or_add(self.indexes + row.table, row.id, &is_new) if self.indexed else &unused
        if entry == NULL:
            return False
        self.indexes[row.table].rows += not self.indexed
        cdef int64_t size = self.record_bytes[row.table] + CHECKSUM_BYTES + key_bytes(row.table, row.id)
        if is_new:
            self.row_bytes += self.record_bytes[row.table]
            self.live_bytes += size
        else:
            self.slots[entry.slot].live -= size
        self.slots[slot].live += size
        entry.slot = slot
        entry.offset = offset
        return True

    cdef int64_t _next_keys(self, int slot, Keys* keys, Row* rows, int64_t* offsets, Fault* fault) noexcept nogil:
        """Decodes one step's keys and their records' offsets. Returns how many, 0 at the end, or -1."""
        cdef int64_t table, id, count = 0, start = keys.offset
        cdef Keys cursor = keys[0]
        while cursor.next < cursor.end and count < KEYS_PER_STEP and cursor.offset - start < BYTES_PER_STEP:
            table = take_varint(&cursor)
            id = take_varint(&cursor)
            if id < 0 or not 0 <= table < self.tables:
                return fail(fault, types.DAMAGED_KEYS, self.slots[slot].number)
            rows[count].table = table
            rows[count].id = id
            offsets[count] = cursor.offset
            cursor.offset += self.record_bytes[table] + CHECKSUM_BYTES
            count += 1
        if cursor.offset > cursor.records_end or (cursor.next == cursor.end and cursor.offset < cursor.records_end):
            return fail(fault, types.DAMAGED_KEYS, self.slots[slot].number)
        keys[0] = cursor
        return count

    cdef int64_t _step_bytes(self) noexcept nogil:
        return KEYS_PER_STEP * (sizeof(Row) + 2 * sizeof(Wanted)) + BYTES_PER_STEP + self.largest_record

    cdef int64_t _read_step(self, int slot, Keys* keys, Row* rows, bint strict, Fault* fault) noexcept nogil:
        """Reads those of one step's records that are still the latest, end to end. Returns how many, or -1.

        `rows` is the start of `_step_bytes` of scratch memory.
        """
        cdef int64_t offsets[KEYS_PER_STEP]
        cdef Wanted* wanted = <Wanted*>(rows + <int>KEYS_PER_STEP)
        cdef char* data = <char*>(wanted + 2 * KEYS_PER_STEP)
        cdef int64_t i, live = 0, count = self._next_keys(slot, keys, rows, offsets, fault)
        cdef const Entry* entry
        for i in range(count):
            if i + LOOKAHEAD < count:
                prefetch_entry(self.indexes + rows[i + LOOKAHEAD].table, rows[i + LOOKAHEAD].id)
            entry = find(self.indexes + rows[i].table, rows[i].id)
            if not self.indexed or (entry != NULL and entry.slot == slot and entry.offset == offsets[i]):
                rows[live] = Row(rows[i].id, data, rows[i].table, True)
                wanted[live] = Wanted(rows + live, self.slots[slot], offsets[i], slot)
                data += self.record_bytes[rows[live].table]
                live += 1
        return -1 if count < 0 or self._fetch(wanted, live, strict, fault) < 0 else live

    cdef int _seal(self, Fault* fault) noexcept nogil:
        cdef Segment* segment = self.tail.segment
        if segment == NULL:
            return 0
        cdef int64_t before = segment.size, written = write_footer(&self.tail, fault)
        if written < 0:
            return -1
        atomic_add(&self.bytes_written, written)
        pthread_rwlock_wrlock(&self.index_lock)
        self.segment_bytes += segment.size - before
        forget_segment(&self.tail)
        pthread_rwlock_unlock(&self.index_lock)
        return 0

    cdef int64_t _full_size(self) noexcept nogil:
        """Segments grow with the store, so that neither their number nor one's fraction of the space gets large."""
        return clamp(self.live_bytes // SEGMENTS_PER_LIVE, self.smallest_segment, LARGEST_SEGMENT)

    cdef int _make_room(self, int64_t record_bytes, Fault* fault) noexcept nogil:
        cdef int64_t written
        if has_room(&self.tail, record_bytes):
            return 0
        if self.tail.segment and self.tail.segment.size < self.tail.full_size:
            written = write_buffer(&self.tail, fault)
            if written < 0:
                return -1
            atomic_add(&self.bytes_written, written)
            pthread_rwlock_wrlock(&self.index_lock)
            empty_buffer(&self.tail)
            pthread_rwlock_unlock(&self.index_lock)
            return 0
        if self._seal(fault) < 0:
            return -1
        if self.segment_count == MOST_SEGMENTS - 1:
            return fail(fault, types.SYSTEM_ERROR, self.next_number, EMFILE)
        cdef int64_t capacity = self._full_size() + self.largest_record + CHECKSUM_BYTES + LONGEST_KEY + 2 * PAGE
        cdef Segment* segment = create_segment(self.directory, self.next_number, capacity, self.direct, fault)
        self.next_number += 1
        if segment == NULL:
            return -1
        pthread_rwlock_wrlock(&self.index_lock)
        self.tail.slot = self._add_segment(segment)
        self.tail.segment = segment
        self.tail.full_size = self._full_size()
        pthread_rwlock_unlock(&self.index_lock)
        return 0

    cdef int _put(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil:
        cdef const Row* row = rows
        cdef const Row* end = rows + count
        cdef int64_t i, offset, before
        cdef bint stored = True
        for i in range(min(count, <int64_t>LOOKAHEAD)):
            prefetch_entry(self.indexes + rows[i].table, rows[i].id)
        while row < end and stored:
            if self._make_room(self.record_bytes[row.table], fault) < 0:
                return -1
            pthread_rwlock_wrlock(&self.index_lock)
            before = self.tail.segment.size
            while row < end and stored and has_room(&self.tail, self.record_bytes[row.table]):
                if end - row > LOOKAHEAD:
                    prefetch_entry(self.indexes + row[<int>LOOKAHEAD].table, row[<int>LOOKAHEAD].id)
                if end - row > 4:  # evicted rows are cold
                    prefetch_record(row[4].data, self.record_bytes[row[4].table])
                offset = add_record(&self.tail, row, self.record_bytes[row.table])
                stored = offset >= 0 and self._point(row, self.tail.slot, offset)
                row += 1
            self.segment_bytes += self.tail.segment.size - before
            pthread_rwlock_unlock(&self.index_lock)
        return 0 if stored else fail(fault, types.OUT_OF_MEMORY)

    cdef int _choose_victim(self, bint for_space) noexcept nogil:
        """The emptiest sealed segment, or else the smallest; -1 if it is not worth moving."""
        cdef const Segment* segment
        cdef double cost, least = 0.9 if for_space else 0.25
        cdef int slot, victim = -1
        for slot in range(self.slots_used):
            segment = self.slots[slot]
            if segment and segment != self.tail.segment:
                cost = <double>segment.live / (segment.size if for_space else self._full_size())
                if cost < least:
                    least, victim = cost, slot
        return victim

    cdef int _compact_step(self, Fault* fault) noexcept nogil:
        cdef const Segment* segment = self.slots[self.victim]
        if segment.live == 0:
            self._drop_segment(self.victim)
            return 0
        if self.victim_keys.next == self.victim_keys.end and load_keys(segment, &self.victim_keys, fault) < 0:
            return -1
        cdef Row* rows = <Row*>take(self._step_bytes())
        if rows == NULL:
            return fail(fault, types.OUT_OF_MEMORY)
        cdef Keys keys = self.victim_keys
        cdef int64_t count = self._read_step(self.victim, &keys, rows, True, fault)
        cdef int status = -1 if count < 0 else self._put(rows, count, fault)
        give_back(rows)
        if status == 0:
            self.victim_keys = keys
            if segment.live == 0:
                self._drop_segment(self.victim)
        return status

    cdef int _compact(self, Fault* fault) noexcept nogil:
        # The margin to twice the rows is for the victim and the tail. Keys and checksums outweigh very short rows.
        cdef int64_t allowance = max(self.row_bytes * 9 // 5, self.live_bytes * 5 // 4) + self.smallest_segment
        cdef int most_segments = CROWDED
        cdef bint for_space
        while True:
            # What has been passed of the victim counts as gone, which spreads the work evenly.
            for_space = self.segment_bytes - self.victim_keys.offset > allowance
            if not for_space and self.segment_count <= most_segments:
                return 0
            if self.victim < 0:
                self.victim = self._choose_victim(for_space)
            if self.victim < 0:
                return 0
            if self._compact_step(fault) < 0:
                return -1
            most_segments = OVERCROWDED
