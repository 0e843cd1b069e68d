from libc.stdint cimport int64_t

from hotrow.cpu.store.gather cimport Wanted
from hotrow.cpu.store.index cimport Arena, Index
from hotrow.cpu.store.segment cimport Keys, Segment
from hotrow.cpu.store.system cimport pthread_mutex_t, pthread_rwlock_t
from hotrow.cpu.store.tail cimport Tail
from hotrow.cpu.store.types cimport Fault, Row


cdef enum:
    MOST_SEGMENTS = 1 << 16
    KEYS_PER_STEP = 4096
    BYTES_PER_STEP = 4 << 20
    LOOKAHEAD = 16  # rows between the prefetch of an index entry and its use

cdef class RowLog:
    # Fixed from the start.
    cdef object path
    cdef int directory
    cdef bint direct
    cdef bint read_only
    cdef bint indexed  # without an index, a log can only be filled with distinct rows, or scanned
    cdef int64_t tables
    cdef int64_t* record_bytes
    cdef int64_t largest_record
    cdef int64_t smallest_segment

    # Changed while holding both locks, so either is enough for looking.
    cdef pthread_mutex_t writing
    cdef pthread_rwlock_t index_lock
    cdef int refusal  # the fault that every call now gets
    cdef Index* indexes
    cdef Arena arena
    cdef Segment** slots
    cdef int slots_used
    cdef int segment_count
    cdef Tail tail
    cdef int64_t row_bytes  # of the live rows only
    cdef int64_t live_bytes  # with their checksums and keys
    cdef int64_t segment_bytes

    # Under `writing`.
    cdef int64_t next_number
    cdef int victim  # the slot being compacted, or -1
    cdef Keys victim_keys

    cdef int64_t bytes_read
    cdef int64_t bytes_written

    # For any thread. Each returns 0, or -1 with the fault filled in.
    # Reads the rows that were ever written, and sets `found` in all. After a fault their data is undefined.
    cdef int read(self, Row* rows, int64_t count, Fault* fault) noexcept nogil
    # Of rows with the same key, the last wins. After a fault each row has its old value or its new one.
    cdef int append(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil
    cdef int raise_fault(self, const Fault* fault) except -1

    cdef int _fetch(self, Wanted* wanted, int64_t count, bint strict, Fault* fault) noexcept nogil

    # The rest need `writing`; `_add_segment` and `_point` need `index_lock` too.
    cdef int _add_segment(self, Segment* segment) noexcept nogil
    cdef void _drop_segment(self, int slot) noexcept nogil
    cdef bint _point(self, const Row* row, int slot, int64_t offset) noexcept nogil
    cdef int64_t _next_keys(self, int slot, Keys* keys, Row* rows, int64_t* offsets, Fault* fault) noexcept nogil
    cdef int64_t _step_bytes(self) noexcept nogil
    cdef int64_t _read_step(self, int slot, Keys* keys, Row* rows, bint strict, Fault* fault) noexcept nogil
    cdef int _seal(self, Fault* fault) noexcept nogil
    cdef int _make_room(self, int64_t record_bytes, Fault* fault) noexcept nogil
    cdef int _put(self, const Row* rows, int64_t count, Fault* fault) noexcept nogil
    cdef int64_t _full_size(self) noexcept nogil
    cdef int _choose_victim(self, bint for_space) noexcept nogil
    cdef int _compact_step(self, Fault* fault) noexcept nogil
    cdef int _compact(self, Fault* fault) noexcept nogil
