cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint64_t

from hotrow.cpu.cache.directory cimport Directory
from hotrow.cpu.cache.rowcache cimport Lease
from hotrow.cpu.cache.sampler cimport Sampler


cdef extern from "hotrow/cpu/cache/device.h":
    ctypedef struct DeviceMember:
        int64_t tags, slots, lines, sets, ways, line_bytes, window_bits, sampled_sets
        uint64_t first_key
    ctypedef struct Tally:
        uint64_t locked_lines, hits, misses, sampled_hits
    ctypedef struct Listed:
        int64_t position, value
    ctypedef struct Arrival:
        uint64_t key
        int64_t place, position
        int32_t table
        int16_t patience, outcome
    enum:
        CONFLICT, TOOK_EMPTY_LINE, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW


@cython.final
cdef class Pinned:
    cdef object tensor
    cdef char* data
    cdef int64_t size

    cdef int fit(self, lines, int64_t size) except -1


@cython.final
cdef class Handover:
    cdef Sampler sampler
    cdef object members  # a `DeviceMember` for each table
    cdef Pinned report  # a `Tally`, and then the `Listed`
    cdef Pinned arrivals  # an `Arrival` for each miss, and then where each stripe's start
    cdef int64_t slab_bytes
    cdef int64_t admitted_misses  # of rows that have been in the pad since before their admission

    cdef inline Tally* tally(self) noexcept nogil:
        return <Tally*>self.report.data

    cdef inline Listed* listed(self) noexcept nogil:
        return <Listed*>(self.report.data + sizeof(Tally))

    cdef int note_samples(self, Directory directory, batch_runs, int64_t id_count, uint64_t clock) except -1
    cdef tuple misses_in_order(self, batch_runs, int64_t id_count)
    cdef int make_room(self, Directory directory, lines, list runs) except -1
    cdef int list_arrivals(self, Lease in_pad, miss_positions, int32_t* starts, int64_t stripes) except -1
    cdef void adopt_evicted(self, Directory directory, Lease in_pad) noexcept nogil
