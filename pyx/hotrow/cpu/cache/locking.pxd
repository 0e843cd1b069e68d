from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.cache.directory cimport Directory
from hotrow.cpu.cache.pad cimport PadRow
from hotrow.cpu.cache.slots cimport Finding, Slot, Span


cdef struct Miss:
    # An id whose row was not ready in a line.
    Slot* slot  # NULL unless it holds a lock for this id
    PadRow* evicted  # where the line's dirty row goes
    int64_t position
    uint32_t set_number
    int32_t table

cdef struct LeasedRows:
    # One batch's rows.
    const int64_t* ids
    int64_t* places
    Finding* findings
    uint16_t* sampled
    Span* spans
    int64_t span_count
    Miss* misses
    int64_t miss_count
    uint64_t new_rows  # misses that were not in the pad either
    uint32_t now
    bint counts_hits  # as hits, and as uses of their rows
    bint may_hog  # its ids are distinct, and it is worth making others wait while it locks or unlocks them

# Probing looks ahead only within a span, so short spans would wait for memory one after another.
cdef void prefetch_probes(Directory directory, const LeasedRows* leased) noexcept nogil
# Gives the batch its timestamp, and locks the rows that are ready in lines.
cdef void lock_hits(Directory directory, LeasedRows* leased, int team) noexcept nogil
# Gives the other rows a place and locks them. False if memory ran out; the batch can still be unlocked.
cdef bint assign_misses(Directory directory, LeasedRows* leased, int team) noexcept nogil
# The rows of tables flagged in `changed_tables`, which may be NULL, become dirty.
cdef void unlock_rows(Directory directory, LeasedRows* leased, const char* changed_tables, int team) noexcept nogil


cdef inline int64_t count_misses(const LeasedRows* leased) noexcept nogil:
    cdef int64_t count = 0, span
    for span in range(leased.span_count):
        count += leased.spans[span].misses
    return count
