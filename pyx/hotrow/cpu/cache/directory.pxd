cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.cache.gate cimport RWLock
from hotrow.cpu.cache.pad cimport PadRow, PadShard, Spares
from hotrow.cpu.cache.sampler cimport Sampler
from hotrow.cpu.cache.slots cimport Bank, Finding, Slot, Span


cdef enum:
    SHARDS = 64

cdef struct Member:
    # A table in its bank. A row's key there is the first key plus its id.
    Bank* bank
    uint64_t first_key
    int32_t table

cdef struct Counts:
    uint64_t hits
    uint64_t misses
    uint64_t conflict_misses
    uint64_t evictions
    uint64_t locked_lines
    uint64_t pad_rows
    uint64_t locked_pad_rows
    uint64_t pad_bytes
    uint64_t claims

cdef struct Miss:
    # An id whose row was not ready in a line.
    Slot* slot  # NULL unless it holds a lock for this id
    PadRow* evicted  # where the line's dirty row goes
    int64_t position
    uint32_t set_number
    int32_t table

cdef struct Claim:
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


cdef inline int64_t count_misses(const Claim* claim) noexcept nogil:
    cdef int64_t count = 0, span
    for span in range(claim.span_count):
        count += claim.spans[span].misses
    return count


@cython.final
cdef class Directory:
    cdef RWLock lock  # shared for probing, exclusive for changing which rows are where; never held across I/O
    cdef RWLock states  # shared while changing ready slots atomically; exclusive allows plain stores
    cdef char* memory
    cdef int64_t memory_bytes
    cdef Bank* banks
    cdef int64_t bank_count
    cdef Member* members  # by table
    cdef Member* ordered_members  # by bank, then by first key
    cdef int64_t* record_bytes
    cdef int64_t table_count
    cdef PadShard pad[SHARDS]
    cdef Spares* spares  # by bank, if the pad borrows its rows; otherwise NULL
    cdef Spares** spares_of  # by table
    cdef object lender  # keeps them alive
    cdef uint64_t clock
    cdef int64_t lines
    cdef Counts counts
    cdef Sampler sampler

    cdef const Member* member_at(self, const Bank* bank, uint64_t key) noexcept nogil
    cdef void prefetch_set(self, int64_t table, int64_t row_id) noexcept nogil
    cdef void prefetch_probes(self, const Claim* claim) noexcept nogil
    cdef Slot* slot_of(self, int64_t table, int64_t row_id, char** record) noexcept nogil
    cdef void lock_hits(self, Claim* claim, int team) noexcept nogil
    cdef bint assign_misses(self, Claim* claim, int team) noexcept nogil
    cdef void unlock_rows(self, Claim* claim, const char* changed_tables, int team) noexcept nogil
    cdef void sweep_pad(self) noexcept nogil
    cdef void refile_pad(self) noexcept nogil
    cdef int borrow_pad(self, lender) except -1
    cdef void lend_rows(self, int64_t bank, char* memory, int64_t size) noexcept
    cdef bint return_pad(self) noexcept
