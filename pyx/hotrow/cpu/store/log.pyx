"""The row log: reads, appends and deletions, none of which needs the GIL.

Records are only ever added, to the last segment, and the index points to each row's latest. A deletion is a key
without a record.

`writing` makes writers take turns. `index_lock` guards what readers look at, and is never held during I/O. Nobody waits
for the GIL while holding either.
"""

import errno
import os

from libc.errno cimport EMFILE
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.rounding cimport clamp
cimport hotrow.cpu.store.types as types
from hotrow.cpu.store.checksum cimport prefetch_record, unpack_record
from hotrow.cpu.store.gather cimport gather
from hotrow.cpu.store.index cimport ABSENT, exchange_all, find_all, probe_for
from hotrow.cpu.store.keys cimport Key, take_key
from hotrow.cpu.store.page_cache cimport note_reads, watch_memory
from hotrow.cpu.store.segment cimport IN_MEMORY, create_segment, delete_file, release_segment
from hotrow.cpu.store.system cimport (
    atomic_add,
    lock_briefly,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    pthread_rwlock_unlock,
)
from hotrow.cpu.store.tail cimport (
    add_row,
    empty_buffer,
    forget_segment,
    has_room,
    segment_capacity,
    start_segment,
    write_buffer,
    write_footer,
)
from hotrow.cpu.store.types cimport fail

from hotrow.cpu.store.segment import segment_name


cdef enum:
    ROWS_PER_LOCK = 512
    REMEMBERED_USES = 256
    SEGMENTS_PER_LIVE = 32  # the live bytes over those of a full segment

cdef struct Use:
    # What one call reads of a segment, to which it holds a reference.
    Segment* segment
    int64_t records
    bint sealed

cdef struct Reading:
    Wanted* wanted
    int64_t count
    Use* uses
    int64_t use_count
    Use* by_slot[REMEMBERED_USES]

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


cdef inline void _want(Reading* reading, Wanted wanted, bint sealed) noexcept nogil:
    cdef Use** use = &reading.by_slot[wanted.slot % REMEMBERED_USES]
    if use[0] == NULL or use[0].segment != wanted.segment:
        atomic_add(&wanted.segment.references, 1)
        use[0] = reading.uses + reading.use_count
        use[0][0] = Use(wanted.segment, 0, sealed)
        reading.use_count += 1
    use[0].records += 1
    reading.wanted[reading.count] = wanted
    reading.count += 1


cdef int _locate(RowLog log, Row* rows, int64_t count, Probe* probes, Reading* reading, Fault* fault) noexcept nogil:
    """Sets `found`, copies the rows that are still in the tail's buffer, and adds the others to the reading."""
    cdef const Table* table
    cdef Segment* segment
    cdef int64_t i, offset
    cdef int slot
    for i in range(count):
        probes[i] = probe_for(&log.index, rows[i].table, rows[i].id, ABSENT)
    lock_briefly(&log.index_lock, False)
    cdef int status = fail(fault, log.refusal) if log.refusal else 0
    find_all(&log.index, probes, 0 if status else count)
    for i in range(0 if status else count):
        rows[i].found = probes[i].value != ABSENT
        if not rows[i].found or rows[i].data == NULL:
            continue
        slot, offset = slot_of(probes[i].value), offset_of(log.slots, probes[i].value)
        segment, table = log.slots[slot].segment, log.tables + rows[i].table
        if segment != log.tail.segment or offset < log.tail.buffer_start:
            _want(reading, Wanted(rows + i, segment, offset, slot), segment != log.tail.segment)
        elif not unpack_record(log.tail.buffer + (offset - log.tail.buffer_start), table.record_bytes, table, rows + i):
            status = fail(fault, types.DAMAGED_RECORD, segment.number)
    pthread_rwlock_unlock(&log.index_lock)
    return status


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
        if not _keys_are_valid(rows, count, self.table_count):
            return fail(fault, types.BAD_KEY)
        cdef Reading reading
        reading.wanted = <Wanted*>take(count * (2 * sizeof(Wanted) + sizeof(Use) + sizeof(Probe)))
        if reading.wanted == NULL:
            return fail(fault, types.OUT_OF_MEMORY)
        reading.uses, reading.count, reading.use_count = <Use*>(reading.wanted + 2 * count), 0, 0
        memset(reading.by_slot, 0, sizeof(reading.by_slot))
        cdef Probe* probes = <Probe*>(reading.uses + count)
        # A writer's index is locked for a few rows at a time, which lets appends go on. A reader's must not move.
        cdef int64_t i, done = 0, step = count if self.read_only else <int64_t>ROWS_PER_LOCK
        cdef int status = fail(fault, self.refusal) if count == 0 and self.refusal else 0
        while done < count and status == 0:
            status = _locate(self, rows + done, min(count - done, step), probes, &reading, fault)
            done += step

        if reading.count and self.directory != IN_MEMORY:
            watch_memory()
        for i in range(reading.use_count):
            if reading.uses[i].sealed:
                note_reads(&reading.uses[i].segment.mapping, reading.uses[i].records)
        status = status or self._fetch(reading.wanted, reading.count, True, fault)
        for i in range(reading.use_count):
            release_segment(reading.uses[i].segment)
        give_back(reading.wanted)
        return status

    cdef int _fetch(self, Wanted* wanted, int64_t count, bint strict, Fault* fault) noexcept nogil:
        cdef int64_t fetched = gather(wanted, count, self.tables, strict, fault) if count else 0
        atomic_add(&self.bytes_read, max(fetched, 0))
        return min(fetched, 0)

    cdef int _enter(self, bint for_writing, Fault* fault) noexcept nogil:
        pthread_mutex_lock(&self.writing)
        cdef int refusal = self.refusal or (types.READ_ONLY if self.read_only and for_writing else 0)
        return fail(fault, refusal) if refusal else 0

    cdef int append(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil:
        if not _keys_are_valid(rows, count, self.table_count):
            return fail(fault, types.BAD_KEY)
        cdef int64_t size, done = 0, step = clamp(self.smallest_segment // self.largest_record, 1, ROWS_PER_LOCK)
        cdef int status = self._enter(count > 0, fault)
        while done < count and status == 0:
            size = min(count - done, step)
            status = self._put(rows + done, size, False, fault) or self._compact(fault)
            done += size
        pthread_mutex_unlock(&self.writing)
        return status

    cdef int change(self, const Row* rows, int64_t count, bint keep_times, Fault* fault) noexcept nogil:
        if not _keys_are_valid(rows, count, self.table_count):
            return fail(fault, types.BAD_KEY)
        cdef int status = self._enter(count > 0, fault) or self._put(rows, count, keep_times, fault)
        pthread_mutex_unlock(&self.writing)
        return status

    cdef int _add_segment(self, Segment* segment) noexcept nogil:
        """Takes over a reference, and returns the segment's slot."""
        cdef int slot = 0
        while self.slots[slot].segment:
            slot += 1
        self.slots[slot] = Slot(segment, 0, 0, 0, 0)
        self.slots_used = max(self.slots_used, slot + 1)
        self.segment_count += 1
        self.segment_bytes += segment.size
        return slot

    cdef void _drop_segment(self, int slot) noexcept nogil:
        cdef Segment* segment = self.slots[slot].segment
        lock_briefly(&self.index_lock, True)
        self.slots[slot].segment = NULL
        self.segment_count -= 1
        self.segment_bytes -= segment.size
        self.deletions -= self.slots[slot].deletions
        self.changes += 1
        pthread_rwlock_unlock(&self.index_lock)
        if not (segment.pinned or self.read_only):
            delete_file(self.directory, segment)
        release_segment(segment)

    cdef void _count(self, int slot, const Probe* probe, int sign) noexcept nogil:
        """A record has come to be its row's latest, or with a `sign` of -1 has ceased to be."""
        cdef int64_t size = stored_bytes(self.slots[slot].segment, self.tables + probe.table, probe.hash)
        self.slots[slot].live += sign * size
        self.slots[slot].dead += size if sign < 0 else 0
        self.live_bytes += sign * size
        self.row_bytes += sign * self.tables[probe.table].record_bytes

    cdef int64_t _step_bytes(self) noexcept nogil:
        return sizeof(Step) + BYTES_PER_STEP + self.largest_record

    cdef int64_t _next_keys(self, int slot, Keys* keys, Choice choice, Step* step, Fault* fault) noexcept nogil:
        """Passes some more of a block's keys, and gives the chosen ones a row each. Returns how many, or -1."""
        cdef const Segment* segment = self.slots[slot].segment
        cdef char* data = <char*>(step + 1)
        cdef int64_t i, table, taken = 0, count = 0, size = 0
        cdef int status = 1
        cdef double time
        cdef Key key
        while taken < KEYS_PER_STEP and size < BYTES_PER_STEP:
            status = take_key(segment, keys, &key)
            if status <= 0:
                break
            if key.table >= self.table_count or (key.offset < 0 and not choice.deletions):
                continue
            table, time = self.table_of[key.table], choice.start if keys.time == -INFINITY else keys.time
            if choice.limits and not time < choice.limits[table]:
                if choice.oldest:
                    choice.oldest[table] = min(choice.oldest[table], time)
                continue
            step.rows[taken], step.offsets[taken] = Row(key.id, NULL, table, True, time), key.offset
            step.probes[taken] = probe_for(&self.index, table, key.id, ABSENT)
            size += max(self.tables[table].record_bytes, <int64_t>segment.record_bytes[key.table])
            taken += 1
        if status < 0 or (keys.next == keys.end and keys.offset != keys.records_end):
            return fail(fault, types.DAMAGED_KEYS, segment.number)
        cdef bint asks = self.indexed and (self.slots[slot].dead > 0 or choice.deletions)
        find_all(&self.index, step.probes, taken if asks else 0)
        for i in range(taken):
            table, key.offset = step.rows[i].table, step.offsets[i]
            if asks and step.probes[i].value != (ABSENT if key.offset < 0 else place_of(self.slots, slot, key.offset)):
                continue
            step.rows[count], step.offsets[count] = step.rows[i], key.offset
            if key.offset >= 0:
                step.rows[count].data = data
                data += self.tables[table].record_bytes
            if choice.oldest:
                choice.oldest[table] = min(choice.oldest[table], step.rows[count].time)
            count += 1
        return count

    cdef int _read_step(self, int slot, Step* step, int64_t count, bint strict, Fault* fault) noexcept nogil:
        """Reads the records of the rows that `_next_keys` chose, end to end."""
        cdef int64_t i, records = 0
        for i in range(count):
            if step.rows[i].data:
                step.wanted[records] = Wanted(&step.rows[i], self.slots[slot].segment, step.offsets[i], slot)
                records += 1
        return self._fetch(step.wanted, records, strict, fault)

    cdef int _seal(self, Fault* fault) noexcept nogil:
        cdef Segment* segment = self.tail.segment
        if segment == NULL:
            return 0
        cdef int64_t before = segment.size, written = write_footer(&self.tail, fault)
        if written < 0:
            return -1
        atomic_add(&self.bytes_written, written)
        lock_briefly(&self.index_lock, True)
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
            lock_briefly(&self.index_lock, True)
            empty_buffer(&self.tail)
            pthread_rwlock_unlock(&self.index_lock)
            return 0
        if self._seal(fault) < 0:
            return -1
        if self.segment_count == MOST_SEGMENTS - 1:
            return fail(fault, types.SYSTEM_ERROR, self.next_number, EMFILE)
        cdef int64_t capacity = segment_capacity(&self.tail, self._full_size(), self.largest_record, self.table_count)
        cdef Segment* segment = create_segment(self.directory, self.next_number, capacity, self.direct, self.indexed,
                                               self.sizes, fault)
        self.next_number += 1
        if segment == NULL:
            return -1
        lock_briefly(&self.index_lock, True)
        cdef bint started = start_segment(&self.tail, segment, self._full_size())
        if started:
            self.tail.slot = self._add_segment(segment)
        pthread_rwlock_unlock(&self.index_lock)
        if not started:
            release_segment(segment)
        return 0 if started else fail(fault, types.OUT_OF_MEMORY)

    cdef int _put(self, const Row* rows, int64_t count, bint keep_times, Fault* fault) noexcept nogil:
        cdef Probe probes[ROWS_PER_LOCK]
        cdef const Row* row = rows
        cdef const Row* end = rows + count
        cdef const Table* table
        cdef int64_t i, offset, before, added = 0, pointed = 0
        cdef int slot
        while row < end and pointed == added:
            if self._make_room(self.tables[row.table].record_bytes, fault) < 0:
                return -1
            slot, before, added = self.tail.slot, self.tail.segment.size, 0
            while row < end and added < ROWS_PER_LOCK and has_room(&self.tail, self.tables[row.table].record_bytes):
                if end - row > 4 and row[4].data:  # evicted rows are cold
                    prefetch_record(row[4].data, self.tables[row[4].table].record_bytes)
                table = self.tables + row.table
                offset = add_row(&self.tail, row, table, row.time if keep_times else self.time)
                probes[added] = probe_for(&self.index, row.table, row.id, ABSENT)
                if row.data:
                    probes[added].value = place_of(self.slots, slot, offset)
                added += 1
                row += 1
            lock_briefly(&self.index_lock, True)  # readers find the new records only through the index
            for i in range(added):
                if probes[i].value != ABSENT:
                    self._count(slot, probes + i, 1)
                    self.index.tables[probes[i].table].rows += not self.indexed
                else:
                    self.slots[slot].deletion_bytes += key_bytes(self.tables[probes[i].table].number, probes[i].hash)
                    self.slots[slot].deletions += 1
                    self.deletions += 1
            pointed = exchange_all(&self.index, probes, added) if self.indexed else added
            for i in range(added if self.indexed else 0):  # a record that the index had no room for supersedes itself
                if probes[i].value != ABSENT:
                    self._count(slot_of(probes[i].value), probes + i, -1)
            self.segment_bytes += self.tail.segment.size - before
            self.changes += added
            pthread_rwlock_unlock(&self.index_lock)
        return 0 if pointed == added else fail(fault, types.OUT_OF_MEMORY)

    cdef int _compact(self, Fault* fault) noexcept nogil:
        """See compaction.pyx."""
        return 0
