from libc.stdint cimport int64_t, uint8_t

from hotrow.cpu.store.segment cimport Segment
from hotrow.cpu.store.types cimport Fault, Row, Table


cdef struct Tail:
    Segment* segment  # NULL between sealing one and starting the next
    int slot
    int64_t full_size
    char* buffer  # the segment's bytes from `buffer_start`, a multiple of the page size, to `end`
    int64_t least_room  # for records, in a buffer that has just been emptied; a block of keys fits after them
    int64_t buffer_start
    int64_t end
    uint8_t* keys  # of the unfinished block, as are the next four
    int64_t keys_bytes
    int64_t key_count
    double time
    double oldest
    int64_t full_block  # in bytes

# For one of zeros.
cdef bint open_tail(Tail* tail, int64_t largest_record, int64_t smallest_segment) noexcept nogil
cdef void close_tail(Tail* tail) noexcept nogil

# The most bytes that a segment can have once it is sealed.
cdef int64_t segment_capacity(const Tail* tail, int64_t full_size, int64_t largest_record,
                              int64_t tables) noexcept nogil
# Makes a new segment the tail. Returns False when memory runs out.
cdef bint start_segment(Tail* tail, Segment* segment, int64_t full_size) noexcept nogil

cdef bint has_room(const Tail* tail, int64_t record_bytes) noexcept nogil
# Adds a record or a deletion, for which there must be room. Returns the record's offset.
cdef int64_t add_row(Tail* tail, const Row* row, const Table* table, double time) noexcept nogil

# These two write, leave the buffer's records as they are for readers, and return the bytes written or -1.
cdef int64_t write_buffer(Tail* tail, Fault* fault) noexcept nogil
cdef int64_t write_footer(Tail* tail, Fault* fault) noexcept nogil

# After `write_buffer`: keeps only the unfinished last page.
cdef void empty_buffer(Tail* tail) noexcept nogil
cdef void forget_segment(Tail* tail) noexcept nogil
