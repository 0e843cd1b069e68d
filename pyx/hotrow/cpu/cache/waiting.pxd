cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.store.index cimport Index, Probe


cdef enum:
    COUNTED_AT_ONCE = 512
    ENOUGH = 1 << 30  # above every threshold
    GENERATIONS = 4  # whose counts hold
    MARKS = 8  # a count is marked with its generation modulo this
    LANES = 4  # a table's *lane* is its number modulo this; each has an index, and may have a thread, of its own

cdef struct Occurrence:
    int64_t table
    int64_t id
    int64_t count

cdef struct Queue:
    # One table's waiting ids.
    int64_t threshold
    int64_t full_generation
    int64_t admitted
    int64_t sizes[MARKS]  # of the generations, those that have faded and are not yet swept out included
    int newest  # a mark
    int64_t next_page  # to sweep
    int64_t arrivals  # since the last sweep
    char apart[64]  # from the next, which another thread may be writing


@cython.final
cdef class Waiting:
    cdef Index* indexes[LANES]
    cdef int64_t table_count
    cdef int lanes
    cdef Queue* queues

    # Adds the occurrences of at most COUNTED_AT_ONCE distinct ids of one lane. If it `admits`, an id that reaches its
    # threshold stops waiting, and its count becomes ENOUGH. Returns False when memory runs out.
    cdef bint count(self, Occurrence* seen, int64_t count, bint admits) noexcept nogil
    cdef void end_update(self, int lane) noexcept nogil

    cdef bint _exchange(self, Index* index, Probe* probes, int64_t count) noexcept nogil
    cdef void _sweep(self, int64_t table, int64_t pages) noexcept nogil
    cdef void _next_generation(self, int64_t table) noexcept nogil
