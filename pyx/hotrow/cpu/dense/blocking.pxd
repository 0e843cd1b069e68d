from libc.stdint cimport int64_t


cdef struct Range:
    int64_t start
    int64_t stop

cdef struct Split:
    # Threads along each axis. Those along K take whole slices.
    int m
    int n
    int k

cdef struct CacheBlocks:
    # In elements of the operands.
    int64_t rows
    int64_t cols
    int64_t depth

cdef struct Portion:
    Range rows
    Range cols
    Range slices

# One of `runs` nearly equal parts of `length`, cut at multiples of `unit`. The first is the longest.
cdef Range run_of(int64_t length, int64_t unit, int64_t runs, int64_t index) noexcept nogil

# How many slices K is summed in, for `batch` products of one shape. It never depends on the threads.
cdef int64_t count_slices(int64_t batch, int64_t m, int64_t n, int64_t k) noexcept nogil
cdef Range slice_of(int64_t k, int64_t slices, int64_t index) noexcept nogil

cdef Split split_threads(int64_t m, int64_t n, int64_t k, int64_t slices, int threads) noexcept nogil
cdef Portion portion_of(int64_t m, int64_t n, int64_t slices, Split split, int thread) noexcept nogil

# `depth` decides where the sums are rounded, so it never depends on `m`.
cdef CacheBlocks cache_blocks(int64_t m, int64_t n, int64_t k, int format, bint packs_a) noexcept nogil
