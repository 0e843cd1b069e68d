from libc.stdint cimport int64_t


cdef struct BoundsKernels:
    # Each takes `count` int32 or int64 values.
    bint (*any_bad_id)(const char* ids, int dtype, int64_t count, int64_t rows) noexcept nogil
    # Whether any offset is negative, or below the one before it.
    bint (*any_bad_offset)(const char* offsets, int dtype, int64_t count) noexcept nogil
    void (*widen)(const char* values, int dtype, int64_t count, int64_t* out) noexcept nogil
