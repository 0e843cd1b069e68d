from libc.stdint cimport int64_t

from hotrow.cpu.store.keys cimport Keys
from hotrow.cpu.store.log cimport RowLog
from hotrow.cpu.store.types cimport Fault


cdef class CompactingLog(RowLog):
    # All of this needs `writing`.
    cdef int victim  # the slot being compacted, or -1
    cdef Keys victim_keys
    cdef bint keeps_deletions  # of the victim
    cdef int64_t keys_passed
    cdef int64_t credit  # in changes of rows, for work that can wait
    cdef int64_t credited_changes

    cdef int _oldest_with_dead(self, bint or_deletions) noexcept nogil
    cdef bint _needs_deletions(self, int slot, int oldest_with_dead) noexcept nogil
    cdef bint _is_spent(self, int slot) noexcept nogil
    cdef int _cheapest(self, bint for_space) noexcept nogil
    cdef void _choose(self, int victim) noexcept nogil
    cdef int _compact_step(self, Fault* fault) noexcept nogil
