from libc.stdint cimport int64_t, uint8_t

from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.types cimport Fault, Row


cdef struct Tail:
    Segment* segment  # NULL between sealing one and starting the next
    int slot
    int64_t full_size
    char* buffer  # the segment's bytes from `buffer_start`, a multiple of the page size, to `records_end`
    int64_t buffer_bytes
    int64_t buffer_start
    int64_t records_end
    uint8_t* keys
    int64_t keys_bytes
    int64_t keys_capacity

cdef bint has_room(const Tail* tail, int64_t record_bytes) noexcept nogil
# Adds a record, for which there must be room. Returns its offset, or -1 when memory runs out.
cdef int64_t add_record(Tail* tail, const Row* row, int64_t record_bytes) noexcept nogil

# These two write, leave the buffer as it is for readers, and return the bytes written or -1.
cdef int64_t write_buffer(Tail* tail, Fault* fault) noexcept nogil
cdef int64_t write_footer(Tail* tail, Fault* fault) noexcept nogil

# After `write_buffer`: keeps only the unfinished last page.
cdef void empty_buffer(Tail* tail) noexcept nogil
cdef void forget_segment(Tail* tail) noexcept nogil
