cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from hotrow.cpu.cache.gate cimport RWLock
from hotrow.cpu.cache.slots cimport Slot


cdef enum:
    PATIENCES = 3
    INTERVALS = 128  # four to each doubling; the last stands for "never before"

cdef struct Sample:
    # A batch's use of a row in a sampled set.
    uint64_t key
    int64_t bank

cdef struct Sighting:
    uint64_t key
    uint64_t clock

cdef struct SampledBank:
    uint64_t sets
    int ways
    int window_bits
    uint32_t sampled_sets  # the first ones
    int patience  # the best, lately
    Slot* trials  # [sampled sets, PATIENCES, ways]
    double misses[PATIENCES]
    Sighting* sightings  # by a hash of the key; NULL if there is no other bank to share with
    int sighting_bits
    double intervals[INTERVALS]  # how many uses came so long after their row's last


@cython.final
cdef class Sampler:
    cdef RWLock lock
    cdef SampledBank* banks
    cdef int64_t bank_count
    cdef uint64_t clock
    cdef double batches  # that the intervals cover
    cdef double turnovers  # of the whole cache, since they were last looked at
    cdef double lines
    cdef readonly bint due

    # A batch's samples, in any order, which may repeat. `clock` is its number.
    cdef void note(self, Sample* samples, int64_t count, uint64_t clock) noexcept nogil
