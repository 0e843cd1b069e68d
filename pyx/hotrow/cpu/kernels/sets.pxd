from libc.stdint cimport int64_t, uint32_t, uint64_t

from hotrow.cpu.cache.slots cimport Bank, Probing, Slot, Span


cdef struct Kernels:
    # Locks the rows of a span that are ready in their lines, and notes their addresses in `places`; -1 for the id -1.
    void (*lock_hits)(const Probing* probing, const Bank* bank, uint64_t first_key, Span* span) noexcept nogil
    # The way that has the key, or -1.
    int (*find_way)(const Bank* bank, int64_t set_number, uint64_t key) noexcept nogil
    # The way that costs least to evict, or -1 if all are locked.
    int (*cheapest_way)(const Slot* slots, int ways, uint32_t clock, int patience, int preferred) noexcept nogil
    # How many of a set's slots have ever had a row.
    int (*used_ways)(const Bank* bank, int64_t set_number) noexcept nogil
