from libc.stdint cimport int64_t

from hotrow.cpu.kernels.normalization_types cimport Moments, Operands, Tile


cdef struct Kernels:
    int lanes
    # A tile has at most `lanes` rows. `emit` writes its results, given the moments of the whole rows.
    void (*measure)(const Operands* operands, const Tile* tile, Moments* moments) noexcept nogil
    # It tells whether a norm's sum of squares was not finite.
    bint (*emit)(const Operands* operands, const Tile* tile, const Moments* moments) noexcept nogil
    # Both at once, for any number of contiguous rows of at most lanes / 2 columns.
    bint (*packed)(const Operands* operands, const Tile* tile) noexcept nogil
    void (*fence)() noexcept nogil  # ends a run of streamed tiles
    void (*widen)(float* out, const void* values, int64_t count, int dtype) noexcept nogil
    # Copies a row, scaled down if its squares could overflow, and returns the factor, a power of two.
    float (*shrink)(char* out, const char* x, int64_t cols, int dtype, bint centered) noexcept nogil
    void (*scale)(char* out, const char* x, int64_t cols, int dtype, float factor) noexcept nogil
    # out[i] is the sum of partials[p * stride + i] over p below `parts`.
    void (*add_up)(float* out, const float* partials, int64_t count, int64_t parts, int64_t stride) noexcept nogil
