from libc.stdint cimport int64_t, uint32_t, uint64_t

from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES
from hotrow.cpu.store.gather cimport Wanted
from hotrow.cpu.store.index cimport Index, Probe
from hotrow.cpu.store.keys cimport Keys, key_bytes
from hotrow.cpu.store.segment cimport Segment, Sizes
from hotrow.cpu.store.system cimport pthread_mutex_t, pthread_rwlock_t
from hotrow.cpu.store.tail cimport Tail
from hotrow.cpu.store.types cimport Fault, Row, Table


cdef enum:
    MOST_SEGMENTS = 1 << 16
    KEYS_PER_STEP = 4096
    BYTES_PER_STEP = 4 << 20

cdef struct Slot:
    # A segment in one log. Sizes are of records with their checksums and keys.
    Segment* segment  # or NULL
    int64_t live  # bytes that the index points to
    int64_t dead  # and that it no longer does
    int64_t deletions
    int64_t deletion_bytes

cdef struct Choice:
    # Which of a segment's keys to take, among those that are still the latest of their rows.
    const double* limits  # for each table, the time that its rows must be before; NULL for any
    double start  # stands for the time of rows from before the clock was set
    double* oldest  # if not NULL, for each table, lowered to the time of every row that may still exist
    bint deletions

cdef struct Step:
    # Scratch memory of `_step_bytes`. The rows' data follows.
    Row rows[KEYS_PER_STEP]
    Probe probes[KEYS_PER_STEP]
    int64_t offsets[KEYS_PER_STEP]
    Wanted wanted[2 * KEYS_PER_STEP]

cdef class RowLog:
    # Fixed from the start.
    cdef object path
    cdef int directory
    cdef bint direct
    cdef readonly bint read_only
    cdef readonly bint indexed  # without an index, a log can only be filled with distinct rows, or scanned
    cdef int64_t table_count
    cdef Table* tables
    cdef int64_t* table_of  # by its number in the files
    cdef Sizes sizes  # of new segments
    cdef int64_t largest_record
    cdef int64_t smallest_segment

    # Changed while holding both locks, so either is enough for looking.
    cdef pthread_mutex_t writing
    cdef pthread_rwlock_t index_lock
    cdef int refusal  # the fault that every call now gets
    cdef Index index  # from ids to places
    cdef Slot* slots
    cdef int slots_used
    cdef int segment_count
    cdef Tail tail  # but rows join its buffer under `writing` alone
    cdef int64_t row_bytes  # of the live rows only
    cdef int64_t live_bytes  # with their checksums and keys
    cdef int64_t segment_bytes
    cdef int64_t deletions
    cdef readonly int64_t changes  # rises whenever a row may have another place

    # Under `writing`.
    cdef int64_t next_number
    cdef public double time  # what rows are stamped with

    cdef int64_t bytes_read
    cdef int64_t bytes_written

    # For any thread. Each returns 0, or -1 with the fault filled in.
    # Sets `found` in the rows that exist, and reads those that have `data`, which after a fault is undefined.
    cdef int read(self, Row* rows, int64_t count, Fault* fault) noexcept nogil
    # Of rows with the same key, the last wins. After a fault each row has its old value or its new one.
    cdef int append(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil
    # The same, but rows may be deletions and may keep their times, and nothing is compacted.
    cdef int change(self, const Row* rows, int64_t count, bint keep_times, Fault* fault) noexcept nogil
    cdef int raise_fault(self, const Fault* fault) except -1

    cdef int _fetch(self, Wanted* wanted, int64_t count, bint strict, Fault* fault) noexcept nogil
    # Takes `writing`, whatever it returns.
    cdef int _enter(self, bint for_writing, Fault* fault) noexcept nogil

    # The rest need `writing`; `_add_segment` and `_count` need `index_lock` too.
    cdef int _add_segment(self, Segment* segment) noexcept nogil
    cdef void _drop_segment(self, int slot) noexcept nogil
    cdef void _count(self, int slot, const Probe* probe, int sign) noexcept nogil
    cdef int64_t _step_bytes(self) noexcept nogil
    cdef int64_t _next_keys(self, int slot, Keys* keys, Choice choice, Step* step, Fault* fault) noexcept nogil
    cdef int _read_step(self, int slot, Step* step, int64_t count, bint strict, Fault* fault) noexcept nogil
    cdef int _seal(self, Fault* fault) noexcept nogil
    cdef int64_t _full_size(self) noexcept nogil
    cdef int _make_room(self, int64_t record_bytes, Fault* fault) noexcept nogil
    cdef int _put(self, const Row* rows, int64_t count, bint keep_times, Fault* fault) noexcept nogil
    cdef int _compact(self, Fault* fault) noexcept nogil


# A record's *place* is its slot and offset, arranged so that the index needs few bits while both are small.
cdef inline int64_t place_of(const Slot* slots, int slot, int64_t offset) noexcept nogil:
    return <int64_t>(slot >> 8) << 40 | offset >> slots[slot].segment.offset_shift << 8 | slot & 255


cdef inline int slot_of(int64_t place) noexcept nogil:
    return place >> 40 << 8 | place & 255


cdef inline int64_t offset_of(const Slot* slots, int64_t place) noexcept nogil:
    return <int64_t><uint32_t>(place >> 8) << slots[slot_of(place)].segment.offset_shift


cdef inline int64_t stored_bytes(const Segment* segment, const Table* table, uint64_t hash) noexcept nogil:
    """A hash is as long as its id."""
    return segment.record_bytes[table.number] + CHECKSUM_BYTES + key_bytes(table.number, hash)
