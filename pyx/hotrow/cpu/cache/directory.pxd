cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from hotrow.cpu.cache.gate cimport RWLock
from hotrow.cpu.cache.pad cimport PadStripe, Spares
from hotrow.cpu.cache.sampler cimport Sampler
from hotrow.cpu.cache.slots cimport Bank, Slot


cdef enum:
    STRIPES = 64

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
    uint64_t leases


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
    cdef PadStripe pad[STRIPES]
    cdef Spares* spares  # by bank, if the pad borrows its rows; otherwise NULL
    cdef Spares** spares_of  # by table
    cdef object lender  # keeps them alive
    cdef uint64_t clock
    cdef int64_t lines
    cdef Counts counts
    cdef Sampler sampler

    cdef void prefetch_set(self, int64_t table, int64_t row_id) noexcept nogil
    cdef Slot* slot_of(self, int64_t table, int64_t row_id, char** record) noexcept nogil
    cdef void sweep_pad(self) noexcept nogil
    cdef void refile_pad(self) noexcept nogil
    cdef int borrow_pad(self, lender) except -1
    cdef void lend_rows(self, int64_t bank, char* memory, int64_t size) noexcept
    cdef bint return_pad(self) noexcept


cdef inline const Member* member_at(Directory directory, const Bank* bank, uint64_t key) noexcept nogil:
    """The table that a key of this bank belongs to."""
    cdef const Member* first = directory.ordered_members
    cdef const Member* middle
    cdef int64_t count = directory.table_count
    while count > 1:
        middle = first + count // 2
        first = middle if (middle.bank < bank) | ((middle.bank == bank) & (middle.first_key <= key)) else first
        count -= count // 2
    return first
