from libc.stdint cimport int64_t


cdef struct Columns:
    int dtype
    const char* x  # the values, or for the gradient the output of softmax
    const char* grad  # NULL, except for the gradient
    char* out  # contiguous
    int64_t x_stride  # between rows, in elements; rows of at most lanes / 2 columns must be adjacent
    int64_t grad_stride
    int64_t cols
    int64_t padded_cols  # a multiple of the lanes
    bint stream  # whether out, whose rows are then whole CPU cache lines, should bypass the caches

cdef enum:
    MEASURE = 1
    EMIT = 2

cdef struct Kernels:
    # Moments are `padded_cols` shifts followed by as many sums.
    int lanes
    # Takes the `steps` on each of the `count` ranges of rows between `starts`, through the same moments.
    # With more than one range, it must take both.
    void (*run)(const Columns* columns, int steps, const int64_t* starts, int64_t count, float* moments) noexcept nogil
    # Leaves the total of `count` consecutive moments in the first.
    void (*merge)(const Columns* columns, float* moments, int64_t count) noexcept nogil
