"""The row log as Python sees it: rows in arrays, and the snapshots that checkpoints are made of.

A snapshot is the list of the log's segments, all sealed. Loading one replays their keys, oldest first, into a new
index; no record is read.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.unistd cimport close

from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.runtime.views cimport View
cimport hotrow.cpu.store.types as types
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES
from hotrow.cpu.store.index cimport Entry, Index, clear, entry_at, free_arena, prefetch_entry, reserve
from hotrow.cpu.store.log cimport KEYS_PER_STEP, LOOKAHEAD, MOST_SEGMENTS, RowLog
from hotrow.cpu.store.segment cimport (
    IN_MEMORY,
    Keys,
    Segment,
    allocate_pages,
    free_keys,
    load_keys,
    open_segment,
    release_segment,
)
from hotrow.cpu.store.system cimport (
    PAGE,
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
from hotrow.cpu.store.tail cimport forget_segment
from hotrow.cpu.store.types cimport Fault, Row, fail

import numpy as np

from hotrow.cpu.runtime.pool import require_room


cdef enum:
    WRITE_BYTES = 2 << 20
    COMPACTED = -2


@cython.final
cdef class Sealed:
    """A sealed segment, kept open, or in host memory kept alive, for as long as this object lives."""

    cdef Segment* segment

    def __dealloc__(self):
        if self.segment:
            release_segment(self.segment)

    def describe(self):
        return self.segment.number, self.segment.size, self.segment.checksum


cdef Sealed _adopt(Segment* segment):
    cdef Sealed sealed = Sealed.__new__(Sealed)
    sealed.segment = segment
    return sealed


@cython.final
cdef class Cursor:
    """A place among a segment's keys."""

    cdef Keys keys

    def __dealloc__(self):
        free_keys(&self.keys)


@cython.final
cdef class Log(RowLog):
    def __cinit__(self, path, directory, record_bytes, int64_t next_number, bint read_only, bint indexed, bint direct,
                  int64_t smallest_segment):
        pthread_mutex_init(&self.writing, NULL)
        pthread_rwlock_init(&self.index_lock, NULL)
        self.path = path
        self.directory = IN_MEMORY if directory is None else directory
        self.next_number = next_number
        self.read_only = read_only
        self.indexed = indexed
        self.direct = direct
        self.smallest_segment = smallest_segment
        self.victim = -1
        self.largest_record = max(record_bytes, default=1)
        self.record_bytes = <int64_t*>calloc(len(record_bytes) + 1, sizeof(int64_t))
        self.indexes = <Index*>calloc(len(record_bytes) + 1, sizeof(Index))
        self.slots = <Segment**>calloc(MOST_SEGMENTS, sizeof(Segment*))
        self.tail.buffer_bytes = round_up(max(WRITE_BYTES, self.largest_record + CHECKSUM_BYTES + PAGE), PAGE)
        self.tail.buffer = allocate_pages(self.tail.buffer_bytes)
        if not (self.record_bytes and self.indexes and self.slots and self.tail.buffer):
            raise MemoryError
        self.tables = len(record_bytes)
        for table, size in enumerate(record_bytes):
            self.record_bytes[table] = size
            self.indexes[table].arena = &self.arena

    def __dealloc__(self):
        if self.refusal != types.FORKED:  # a writer may have been half way through anything at the fork
            self._empty(types.CLOSED, keep_files=True)
        free(self.record_bytes)
        free(self.indexes)
        free(self.slots)
        free(self.tail.buffer)

    cdef void _empty(self, int refusal, bint keep_files=False) noexcept nogil:
        """Forgets every row, and turns calls away with `refusal`."""
        cdef int64_t table
        cdef int slot
        pthread_rwlock_wrlock(&self.index_lock)
        self.refusal = refusal
        forget_segment(&self.tail)
        for table in range(self.tables):
            clear(self.indexes + table)
        free_arena(&self.arena)
        self.row_bytes = self.live_bytes = 0
        pthread_rwlock_unlock(&self.index_lock)
        for slot in range(self.slots_used):
            if self.slots[slot]:
                self.slots[slot].pinned |= keep_files
                self._drop_segment(slot)

    cdef int _enter(self, Fault* fault) noexcept nogil:
        """Takes `writing`, whatever it returns."""
        pthread_mutex_lock(&self.writing)
        return fail(fault, self.refusal) if self.refusal else 0

    cdef Block _describe_rows(self, tables, ids, records, bint writable):
        """`tables` is one number, or an array with one for each id."""
        cdef View table_view, id_view, record_view
        tables, ids = contiguous(np.asarray(tables, np.int64), &table_view), contiguous(ids, &id_view)
        if id_view.dtype != INT64 or id_view.ndim != 1:
            raise TypeError("ids must be a vector of int64")
        if table_view.ndim and table_view.size != id_view.size:
            raise ValueError("there must be one table, or one for each id")
        if not (records.flags.c_contiguous and (records.flags.writeable or not writable)) or records.dtype != np.uint8:
            raise TypeError("records must be a contiguous array of uint8")
        contiguous(records, &record_view)
        cdef const int64_t* numbers = <int64_t*>table_view.data
        cdef int64_t i, size = records.shape[1] if record_view.ndim == 2 and len(records) == id_view.size else -1
        for i in range(table_view.size):
            if not 0 <= numbers[i] < self.tables:
                raise IndexError(f"the store has no table {numbers[i]}")
            if size != self.record_bytes[numbers[i]]:
                shape = id_view.size, self.record_bytes[numbers[i]]
                raise ValueError(f"records must have shape {shape}, not {records.shape}")
        cdef Block block = new_block(id_view.size * sizeof(Row))
        for i in range(id_view.size):
            (<Row*>block.data)[i] = Row(
                (<int64_t*>id_view.data)[i], record_view.data + i * size, numbers[i if table_view.ndim else 0], False
            )
        return block

    def read_records(self, table, ids, out):
        cdef Block block = self._describe_rows(table, ids, out, writable=True)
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

    def append_records(self, table, ids, records, bint compact=True):
        cdef Block block = self._describe_rows(table, ids, records, writable=False)
        cdef int64_t count = len(ids)
        cdef Fault fault
        with nogil:
            if compact:
                status = self.append(<Row*>block.data, count, &fault)
            else:
                status = self._enter(&fault) or self._put(<Row*>block.data, count, &fault)
                pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)

    cdef void _list_entries(self, const Index* index, int64_t* ids, uint64_t* places) noexcept nogil:
        cdef const Entry* entry
        cdef int64_t subindex, position, count = 0
        for subindex in range(index.subindex_count):
            for position in range(index.subindexes[subindex].capacity):
                entry = entry_at(index.subindexes + subindex, position)
                if entry.key:
                    ids[count] = entry.key - 1
                    places[count] = <uint64_t>self.slots[entry.slot].number << 32 | entry.offset
                    count += 1

    def stored_ids(self, int64_t table):
        """A table's ids, those of the tail too, in the order of their latest records. It reads and writes no file."""
        if not 0 <= table < self.tables:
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
                count = 0 if status else self.indexes[table].rows
                if 0 < count <= room:
                    self._list_entries(self.indexes + table, <int64_t*>id_view.data, <uint64_t*>place_view.data)
                pthread_rwlock_unlock(&self.index_lock)
            if status < 0:
                self.raise_fault(&fault)
        return ids[places[:count].argsort()]

    def damaged_rows(self, Sealed sealed not None):
        """The (table, id) of each of a segment's live rows that does not match its checksum."""
        cdef Cursor cursor = self.check_keys(sealed)
        cdef Block block = new_block(self._step_bytes())
        cdef Row* rows = <Row*>block.data
        cdef int64_t i, count = 0
        damaged = []
        while count != COMPACTED and cursor.keys.next != cursor.keys.end:
            count = self._read_sealed(sealed, cursor, rows, strict=False)
            damaged += [(rows[i].table, rows[i].id) for i in range(count) if not rows[i].found]
        return damaged

    def snapshot(self):
        """Seals the tail and pins every segment. Returns them, oldest first, and each table's number of rows."""
        cdef Block block = new_block(MOST_SEGMENTS * sizeof(Segment*) + self.tables * sizeof(int64_t))
        cdef Segment** segments = <Segment**>block.data
        cdef int64_t* rows = <int64_t*>(segments + <int>MOST_SEGMENTS)
        cdef int64_t i, count = 0
        cdef Fault fault
        with nogil:
            status = self._enter(&fault) or self._seal(&fault)
            for i in range(0 if status else self.slots_used):
                if self.slots[i] and self.slots[i].live == 0 and not self.read_only:
                    self._drop_segment(i)
                elif self.slots[i]:
                    segments[count] = self.slots[i]
                    segments[count].pinned = True
                    atomic_add(&segments[count].references, 1)
                    count += 1
            for i in range(self.tables):
                rows[i] = self.indexes[i].rows
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)
        sealed = [_adopt(segments[i]) for i in range(count)]
        return sorted(sealed, key=Sealed.describe), [rows[i] for i in range(self.tables)]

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
                if self.slots[slot]:
                    used[count] = self.slots[slot].number
                    pinned = False
                    for pin in range(pins.size):
                        pinned |= (<int64_t*>pins.data)[pin] == used[count]
                    self.slots[slot].pinned = pinned
                    count += 1
            next_number = self.next_number
            pthread_mutex_unlock(&self.writing)
        return {used[slot] for slot in range(count)}, next_number

    def open_sealed(self, int64_t number, int64_t size, uint32_t crc):
        """Opens a segment's file and checks its size."""
        cdef Fault fault
        with nogil:
            segment = open_segment(self.directory, number, size, crc, self.direct, &fault)
        if segment == NULL:
            self.raise_fault(&fault)
        segment.pinned = True
        return _adopt(segment)

    def check_keys(self, Sealed sealed not None):
        """Checks a segment's keys against their checksum, and returns a cursor at the first."""
        cdef Cursor cursor = Cursor.__new__(Cursor)
        cdef Fault fault
        with nogil:
            status = load_keys(sealed.segment, &cursor.keys, &fault)
        if status < 0:
            self.raise_fault(&fault)
        return cursor

    cdef int64_t _read_sealed(self, Sealed sealed, Cursor cursor, Row* rows, bint strict) except -1:
        """`_read_step`, or COMPACTED if the segment has left the log."""
        cdef int64_t count = -1
        cdef int slot = 0
        cdef Fault fault
        with nogil:
            if self._enter(&fault) == 0:
                while slot < self.slots_used and self.slots[slot] != sealed.segment:
                    slot += 1
                count = self._read_step(slot, &cursor.keys, rows, strict, &fault) if self.slots[slot] else COMPACTED
            pthread_mutex_unlock(&self.writing)
        if count == -1:
            self.raise_fault(&fault)
        return count

    def read_next(self, Sealed sealed not None, Cursor cursor not None):
        """A segment's next few live rows, or None at its end: a (table, id, start) for each, and their bytes."""
        if cursor.keys.next == cursor.keys.end:
            return None
        cdef Block block = new_block(self._step_bytes())
        cdef Row* rows = <Row*>block.data
        cdef int64_t i, count = self._read_sealed(sealed, cursor, rows, strict=True)
        if count == COMPACTED:
            raise RuntimeError("the store changed while it was being scanned")
        cdef View triples
        cdef int64_t size = 0
        keys = contiguous(np.empty((count, 3), np.int64), &triples)
        for i in range(count):
            (<int64_t*>triples.data)[3 * i] = rows[i].table
            (<int64_t*>triples.data)[3 * i + 1] = rows[i].id
            (<int64_t*>triples.data)[3 * i + 2] = size
            size += self.record_bytes[rows[i].table]
        return keys, rows.data[:size] if count else b""

    cdef int _replay(self, Segment* segment, Row* rows, Fault* fault) noexcept nogil:
        cdef int64_t offsets[KEYS_PER_STEP]
        cdef Keys keys
        memset(&keys, 0, sizeof(Keys))
        atomic_add(&segment.references, 1)
        cdef int slot = self._add_segment(segment)
        if not self.indexed:
            segment.live = segment.size
            return 0
        cdef int64_t i, count = 1 if load_keys(segment, &keys, fault) == 0 else -1
        while count > 0:
            count = self._next_keys(slot, &keys, rows, offsets, fault)
            for i in range(count):
                if i + LOOKAHEAD < count:
                    prefetch_entry(self.indexes + rows[i + LOOKAHEAD].table, rows[i + LOOKAHEAD].id)
                if not self._point(rows + i, slot, offsets[i]):
                    count = fail(fault, types.OUT_OF_MEMORY)
                    break
        free_keys(&keys)
        return count

    def load(self, list sealed not None, rows):
        """Replaces the log's contents with a snapshot's. `rows` only sizes the index."""
        cdef int64_t i, count = len(sealed)
        if count >= MOST_SEGMENTS or len(rows) != self.tables:
            raise ValueError("the snapshot does not fit the store")
        cdef Block block = new_block(KEYS_PER_STEP * sizeof(Row) + (count + self.tables) * sizeof(int64_t))
        cdef int64_t* expected = <int64_t*>(block.data + KEYS_PER_STEP * sizeof(Row))
        cdef Segment** segments = <Segment**>(expected + self.tables)
        for i in range(count):
            segments[i] = (<Sealed?>sealed[i]).segment
        for i in range(self.tables):
            expected[i] = rows[i]
        cdef Fault fault
        with nogil:
            status = self._enter(&fault)
            if status == 0 or self.refusal == types.HALF_RESTORED:
                status = 0
                self._empty(types.HALF_RESTORED)  # readers look no further than the refusal
                for i in range(self.tables):
                    if not self.indexed:
                        self.indexes[i].rows = expected[i]
                    elif expected[i]:
                        reserve(self.indexes + i, expected[i])
                for i in range(count):
                    status = status or self._replay(segments[i], <Row*>block.data, &fault)
                pthread_rwlock_wrlock(&self.index_lock)
                self.refusal = types.HALF_RESTORED if status else 0
                pthread_rwlock_unlock(&self.index_lock)
            pthread_mutex_unlock(&self.writing)
        if status < 0:
            self.raise_fault(&fault)

    def counters(self):
        """Rows, bytes read, written, of rows and of the index, and the size of each segment by its number."""
        cdef Block block = new_block(2 * MOST_SEGMENTS * sizeof(int64_t))
        cdef int64_t* pairs = <int64_t*>block.data
        cdef int64_t i, rows = 0, count = 0
        with nogil:
            pthread_rwlock_rdlock(&self.index_lock)
            for i in range(0 if self.refusal else self.tables):
                rows += self.indexes[i].rows
            for i in range(0 if self.refusal else self.slots_used):
                if self.slots[i]:
                    pairs[2 * count] = self.slots[i].number
                    pairs[2 * count + 1] = self.slots[i].size
                    count += 1
            pthread_rwlock_unlock(&self.index_lock)
        sizes = {pairs[2 * i]: pairs[2 * i + 1] for i in range(count)}
        return rows, self.bytes_read, self.bytes_written, self.row_bytes, self.arena.bytes, sizes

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
            if self.slots[slot] and self.slots[slot].fd >= 0:
                close(self.slots[slot].fd)
                self.slots[slot].fd = -1
