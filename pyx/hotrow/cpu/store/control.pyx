"""The row log as Python sees it: rows in arrays, and the snapshots that checkpoints are made of.

A snapshot is the list of the log's segments, all sealed. Loading one replays their keys, oldest first, into a new
index; no record is read.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.threads cimport team_size
from hotrow.cpu.runtime.views cimport View
cimport hotrow.cpu.store.types as types
from hotrow.cpu.store.compaction cimport CompactingLog
from hotrow.cpu.store.index cimport (
    ABSENT, MOST_ENTRIES, Probe, clear, close_index, exchange_all, expect, id_of, index_bytes, list_page, open_index,
    probe_for,
)
from hotrow.cpu.store.keys cimport Keys, free_keys, has_more_keys, load_block
from hotrow.cpu.store.log cimport MOST_SEGMENTS, Choice, Slot, Step, offset_of, slot_of
from hotrow.cpu.store.replay cimport replay
from hotrow.cpu.store.row_arrays cimport describe_rows
from hotrow.cpu.store.segment cimport IN_MEMORY, Segment, Sizes, close_file, finish_closing, open_segment
from hotrow.cpu.store.system cimport (
    atomic_add,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_trylock,
    pthread_mutex_unlock,
    pthread_rwlock_init,
    pthread_rwlock_rdlock,
    pthread_rwlock_unlock,
    pthread_rwlock_wrlock,
)
from hotrow.cpu.store.tail cimport close_tail, forget_segment, open_tail
from hotrow.cpu.store.types cimport Fault, Row, Table, fail
from hotrow.cpu.store.walk cimport Sealed, adopt

import numpy as np

from hotrow.cpu.runtime.pool import require_room


@cython.final
cdef class Log(CompactingLog):
    """Calls name a table by its position in `record_bytes`. `numbers` has each one's number in the files."""

    def __cinit__(self, path, directory, record_bytes, numbers, int64_t next_number, bint read_only, bint indexed,
                  bint direct, int64_t smallest_segment):
        pthread_mutex_init(&self.writing, NULL)
        pthread_rwlock_init(&self.index_lock, NULL)
        cdef int64_t table, count = len(record_bytes)
        if sorted(numbers) != list(range(count)):
            raise ValueError("each table needs a number of its own")
        self.path = path
        self.directory = IN_MEMORY if directory is None else directory
        self.next_number = next_number
        self.read_only = read_only
        self.indexed = indexed
        self.direct = direct
        self.smallest_segment = smallest_segment
        self.time = -INFINITY
        self.largest_record = max(record_bytes, default=1)
        self.tables = <Table*>calloc(count + 1, sizeof(Table) + sizeof(int64_t) + sizeof(uint32_t))
        self.slots = <Slot*>calloc(MOST_SEGMENTS, sizeof(Slot))
        if not (self.tables and self.slots):
            raise MemoryError
        if not (read_only or open_tail(&self.tail, self.largest_record, smallest_segment)):
            raise MemoryError
        open_index(&self.index, count)
        self.table_count, self.table_of = count, <int64_t*>(self.tables + count)
        self.sizes = Sizes(<uint32_t*>(self.table_of + count), count)
        for table in range(count):
            self.tables[table] = Table(numbers[table], record_bytes[table])
            self.table_of[self.tables[table].number] = table
            (<uint32_t*>self.sizes.record_bytes)[self.tables[table].number] = record_bytes[table]

    def __dealloc__(self):
        if self.refusal != types.FORKED:  # a writer may have been half way through anything at the fork
            self._empty(types.CLOSED, keep_files=True)
            close_index(&self.index)
        free(self.tables)
        free(self.slots)
        close_tail(&self.tail)

    cdef void _empty(self, int refusal, bint keep_files=False) noexcept nogil:
        """Forgets every row, and turns calls away with `refusal`."""
        cdef int slot
        pthread_rwlock_wrlock(&self.index_lock)
        self.refusal = refusal
        forget_segment(&self.tail)
        if self.table_count:
            clear(&self.index)
        self.row_bytes = self.live_bytes = 0
        pthread_rwlock_unlock(&self.index_lock)
        for slot in range(self.slots_used):
            if self.slots[slot].segment:
                self.slots[slot].segment.pinned |= keep_files and not self.read_only
                self._drop_segment(slot)

    def read_records(self, table, ids, out):
        """Returns which rows exist. `out` may be None."""
        cdef Block block = describe_rows(self, table, ids, out, writable=True)
        cdef Row* rows = <Row*>block.data
        cdef int64_t i, count = len(ids)
        cdef Fault fault
        cdef View flags
        found = contiguous(np.empty(count, np.bool_), &flags)
        with nogil:
            status = self.read(rows, count, &fault)
        if status < 0:
            self.raise_fault(&fault)
        for i in range(count):
            (<uint8_t*>flags.data)[i] = rows[i].found
        return found

    def append_records(self, table, ids, records not None):
        cdef Block block = describe_rows(self, table, ids, records, writable=False)
        cdef int64_t count = len(ids)
        cdef Fault fault
        with nogil:
            status = self.append(<Row*>block.data, count, &fault)
        if status < 0:
            self.raise_fault(&fault)

    def change_records(self, table, ids, records, times=None):
        """Appends, or without `records` deletes, and compacts nothing. `times` stand in for the log's own."""
        cdef Block block = describe_rows(self, table, ids, records, writable=False)
        cdef int64_t i, count = len(ids)
        cdef bint keep_times = times is not None
        cdef Fault fault
        cdef View view
        if keep_times:
            if not ((times := np.asarray(times, np.float64)).shape == (count,) and (times < np.inf).all()):
                raise ValueError("there must be a finite time for each id")
            times = contiguous(np.ascontiguousarray(times).view(np.int64), &view)
            for i in range(count):
                (<Row*>block.data)[i].time = (<double*>view.data)[i]
        with nogil:
            status = self.change(<Row*>block.data, count, keep_times, &fault)
        if status < 0:
            self.raise_fault(&fault)

    cdef void _list_entries(self, int64_t table, int64_t* ids, uint64_t* places) noexcept nogil:
        cdef Probe entries[MOST_ENTRIES]
        cdef int64_t page, i, place, count = 0
        for page in range(self.index.tables[table].count):
            for i in range(list_page(&self.index, table, page, entries)):
                ids[count], place = id_of(&self.index, entries[i].hash), entries[i].value
                places[count] = <uint64_t>self.slots[slot_of(place)].segment.number << 32 | offset_of(self.slots, place)
                count += 1

    def stored_ids(self, int64_t table):
        """A table's ids, those of the tail too, in the order of their latest records. It reads and writes no file."""
        if not 0 <= table < self.table_count:
            raise IndexError(f"the store has no table {table}")
        if not self.indexed:
            raise RuntimeError("a store without an index can only be scanned")
        cdef View id_view, place_view
        cdef int64_t count = 0, room = -1
        cdef Fault fault
        while room < count:  # the lock is not held while allocating, so rows may come meanwhile
            room = count
            require_room(32 * room, "a table's ids")  # with the sort's two arrays
            ids = contiguous(np.empty(room, np.int64), &id_view)
            places = contiguous(np.empty(room, np.uint64), &place_view)
            with nogil:
                pthread_rwlock_rdlock(&self.index_lock)
                status = fail(&fault, self.refusal) if self.refusal else 0
                count = 0 if status else self.index.tables[table].rows
                if 0 < count <= room:
                    self._list_entries(table, <int64_t*>id_view.data, <uint64_t*>place_view.data)
                pthread_rwlock_unlock(&self.index_lock)
            if status < 0:
                self.raise_fault(&fault)
        return ids[places[:count].argsort()]

    def snapshot(self):
        """Seals the tail and pins every segment. Returns them, oldest first, each table's rows, and `changes`."""
        cdef Block block = new_block(MOST_SEGMENTS * sizeof(Segment*) + self.table_count * sizeof(int64_t))
        cdef Segment** segments = <Segment**>block.data
        cdef int64_t* rows = <int64_t*>(segments + <int>MOST_SEGMENTS)
        cdef int64_t i, changes, count = 0
        cdef Fault fault
        with nogil:
            status = self._enter(False, &fault) or self._seal(&fault)
            for i in range(0 if status else self.slots_used):
                if self.slots[i].segment and not self.read_only and self._is_spent(i):
                    self._drop_segment(i)
                elif self.slots[i].segment:
                    segments[count] = self.slots[i].segment
                    segments[count].pinned = True
                    atomic_add(&segments[count].references, 1)
                    count += 1
            for i in range(self.table_count):
                rows[i] = self.index.tables[i].rows
            changes = self.changes
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)
        sealed = [adopt(segments[i]) for i in range(count)]
        return sorted(sealed, key=Sealed.describe), [rows[i] for i in range(self.table_count)], changes

    def pin_only(self, numbers):
        """Lets compaction delete all other segments. Returns the numbers in use, and the next to be given out."""
        cdef View pins
        _owner = contiguous(np.fromiter(numbers, np.int64), &pins)
        cdef Block block = new_block(MOST_SEGMENTS * sizeof(int64_t))
        cdef int64_t* used = <int64_t*>block.data
        cdef int64_t slot, pin, next_number, count = 0
        cdef bint pinned
        with nogil:
            pthread_mutex_lock(&self.writing)
            for slot in range(self.slots_used):
                if self.slots[slot].segment:
                    used[count] = self.slots[slot].segment.number
                    pinned = False
                    for pin in range(pins.size):
                        pinned |= (<int64_t*>pins.data)[pin] == used[count]
                    self.slots[slot].segment.pinned = pinned
                    count += 1
            next_number = self.next_number
            pthread_mutex_unlock(&self.writing)
        return {used[slot] for slot in range(count)}, next_number

    def open_sealed(self, int64_t number, int64_t size, uint32_t crc, version1_record_bytes):
        """Opens a segment's file, and checks its size and footer."""
        cdef bytes listed = np.array(version1_record_bytes, np.uint32).tobytes()
        cdef Sizes of_version1 = Sizes(<const uint32_t*><const char*>listed, len(version1_record_bytes))
        cdef Fault fault
        with nogil:
            segment = open_segment(self.directory, number, size, crc, self.direct, of_version1, &fault)
        if segment == NULL:
            self.raise_fault(&fault)
        segment.pinned = True
        return adopt(segment)

    cdef int _replay(self, Segment** segments, int* slots, int64_t count, const char* chosen, int team,
                     Fault* fault) noexcept nogil:
        cdef int64_t i
        for i in range(count):
            atomic_add(&segments[i].references, 1)
            slots[i] = self._add_segment(segments[i])
            self.slots[slots[i]].live = 0 if self.indexed else segments[i].size
        cdef int status = replay(self, slots, count, chosen, team, fault) if self.indexed else 0
        for i in range(self.table_count):
            self.index.tables[i].expected = 0
        return status

    cdef Block _list_segments(self, list sealed):
        """Their pointers, and then room for their slots."""
        if self.segment_count + len(sealed) >= MOST_SEGMENTS:
            raise ValueError("the snapshot does not fit the store")
        cdef Block block = new_block(len(sealed) * (sizeof(Segment*) + sizeof(int)))
        for i, each in enumerate(sealed):
            (<Segment**>block.data)[<int64_t>i] = (<Sealed?>each).segment
        return block

    def load(self, list sealed not None, rows, tables=None):
        """Replaces the log's contents with a snapshot's, or with some of its `tables`. `rows` only sizes the index."""
        if len(rows) != self.table_count or not (tables is None or self.read_only):
            raise ValueError("the snapshot does not fit the store")
        cdef int64_t i, count = len(sealed)
        cdef bytes flags = bytes([tables is None or i in tables for i in range(self.table_count)])
        cdef bytes listed = np.array(rows, np.int64).tobytes()
        cdef const char* chosen = flags
        cdef const int64_t* expected = <const int64_t*><const char*>listed
        cdef Block block = self._list_segments(sealed)
        cdef Segment** segments = <Segment**>block.data
        cdef int team = team_size(sum(rows), 1 << 15)
        cdef Fault fault
        with nogil:
            status = self._enter(False, &fault)
            if status == 0 or self.refusal == types.HALF_RESTORED:
                status = 0
                self._empty(types.HALF_RESTORED)  # readers look no further than the refusal
                for i in range(self.table_count):
                    if not self.indexed:
                        self.index.tables[i].rows = expected[i]
                    elif chosen[i] and not expect(&self.index, i, expected[i]):
                        status = fail(&fault, types.OUT_OF_MEMORY)
                status = status or self._replay(segments, <int*>(segments + count), count, chosen, team, &fault)
                pthread_rwlock_wrlock(&self.index_lock)
                self.refusal = types.HALF_RESTORED if status else 0
                pthread_rwlock_unlock(&self.index_lock)
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)

    cdef int _forget_segment(self, int slot, Step* step, Fault* fault) noexcept nogil:
        """Removes the rows whose latest records it has, which its writer has therefore deleted."""
        cdef const Segment* segment = self.slots[slot].segment
        cdef int64_t i, count = 0
        cdef Keys keys
        memset(&keys, 0, sizeof(Keys))
        while count >= 0 and self.slots[slot].live and has_more_keys(segment, &keys):
            count = load_block(segment, keys.next_block, &keys, fault) if keys.next == keys.end else 0
            count = count or self._next_keys(slot, &keys, Choice(NULL, -INFINITY, NULL, False), step, fault)
            for i in range(count):
                step.probes[i] = probe_for(&self.index, step.rows[i].table, step.rows[i].id, ABSENT)
            for i in range(exchange_all(&self.index, step.probes, max(count, 0))):
                self._count(slot, step.probes + i, -1)
        free_keys(&keys)
        return min(count, 0)

    def follow(self, list newer not None, list gone not None):
        """Moves a reader to a later snapshot of its writer, which has gained and lost these segments.

        After an error, only `load` makes the log usable again.
        """
        if not (self.read_only and self.indexed):
            raise ValueError("only a reader with an index can follow")
        cdef Block added = self._list_segments(newer), dropped = self._list_segments(gone)
        cdef Block step = new_block(self._step_bytes())
        cdef bytes flags = bytes([True]) * self.table_count
        cdef const char* chosen = flags
        cdef Segment** segments = <Segment**>added.data
        cdef int* slots = <int*>(<Segment**>dropped.data + <int64_t>len(gone))
        cdef int64_t i, count = len(newer), lost = len(gone)
        cdef int slot
        cdef Fault fault
        with nogil:
            status = self._enter(False, &fault)
            if status == 0:
                pthread_rwlock_wrlock(&self.index_lock)
                self.changes += 1
                status = self._replay(segments, <int*>(segments + count), count, chosen, 1, &fault)
                for i in range(lost):
                    slots[i] = -1
                    for slot in range(self.slots_used):
                        if self.slots[slot].segment == (<Segment**>dropped.data)[i]:
                            slots[i] = slot
                            status = status or self._forget_segment(slot, <Step*>step.data, &fault)
                self.refusal = types.HALF_RESTORED if status else 0
                pthread_rwlock_unlock(&self.index_lock)
                for i in range(lost):
                    if slots[i] >= 0:
                        self._drop_segment(slots[i])
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)

    def has_rows_in(self, Sealed sealed not None):
        """For a reader, whose segments only its owner changes."""
        return any([self.slots[i].segment == sealed.segment and self.slots[i].live > 0 for i in range(self.slots_used)])

    def counters(self):
        """Rows, bytes read, written, of rows and of the index, and the size of each segment by its number."""
        cdef Block block = new_block(2 * MOST_SEGMENTS * sizeof(int64_t))
        cdef int64_t* pairs = <int64_t*>block.data
        cdef int64_t i, rows = 0, count = 0
        with nogil:
            pthread_rwlock_rdlock(&self.index_lock)
            for i in range(0 if self.refusal else self.table_count):
                rows += self.index.tables[i].rows
            for i in range(0 if self.refusal else self.slots_used):
                if self.slots[i].segment:
                    pairs[2 * count] = self.slots[i].segment.number
                    pairs[2 * count + 1] = self.slots[i].segment.size
                    count += 1
            pthread_rwlock_unlock(&self.index_lock)
        sizes = {pairs[2 * i]: pairs[2 * i + 1] for i in range(count)}
        return rows, self.bytes_read, self.bytes_written, self.row_bytes, index_bytes(&self.index), sizes

    def check_usable(self, bint for_writing):
        """Raises what a call would now get. A restore that failed half way does not count."""
        cdef Fault fault
        if self.refusal in (types.CLOSED, types.FORKED) or (for_writing and self.read_only):
            fail(&fault, self.refusal or types.READ_ONLY)
            self.raise_fault(&fault)

    def close(self):
        """Frees the index and deletes the segments that are not pinned."""
        with nogil:
            pthread_mutex_lock(&self.writing)
            if self.refusal != types.FORKED:
                self._empty(types.CLOSED)
            pthread_mutex_unlock(&self.writing)
            finish_closing()

    def after_fork(self):
        """Runs in a forked child, where the threads that held the locks are gone."""
        cdef bint was_busy = pthread_mutex_trylock(&self.writing) != 0
        pthread_mutex_init(&self.writing, NULL)
        pthread_rwlock_init(&self.index_lock, NULL)
        if self.refusal == types.CLOSED or not (was_busy or (self.directory != IN_MEMORY and not self.read_only)):
            return
        self.refusal = types.FORKED
        # An open file keeps its space on the disk after the parent has deleted it.
        for slot in range(self.slots_used):
            if self.slots[slot].segment:
                close_file(self.slots[slot].segment)
