from libc.stdint cimport int64_t, uint64_t


cdef struct Dropout:
    const char* x  # contiguous, as `out` is
    char* out
    int64_t size
    int dtype
    uint64_t seed
    double p
    bint stream  # whether stores bypass the caches, for which `out` must be aligned to a CPU cache line

cdef struct DropoutKernels:
    # Computes the elements [begin, end). `begin` is a multiple of 64.
    void (*drop)(const Dropout* job, int64_t begin, int64_t end) noexcept nogil
