from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_types cimport Batch, Panels, Tiles
from hotrow.cpu.runtime.views cimport Matrix


cdef struct GemmKernels:
    int lanes
    int tile_rows
    int tile_cols
    bint native_dot
    void (*multiply)(Tiles* tiles) noexcept nogil
    # c(i, j) = row i of `a` . row j of `b`, both of unit column stride: for products too thin to fill a tile.
    # Or `a` is one row, and `b` the transpose of a contiguous matrix narrower than a vector.
    void (*multiply_rows)(const Matrix* a, const Matrix* b, float* c, int64_t c_stride) noexcept nogil
    # Without tiles, for any strides.
    void (*multiply_tiny)(const Batch* batch) noexcept nogil
    # These two take any strides and floating dtype. The second pairs up rows, as bfloat16.
    void (*pack)(const Matrix* source, Panels panels) noexcept nogil
    void (*pack_pairs)(const Matrix* source, Panels panels) noexcept nogil
    # Rows of unit column stride as bfloat16, filled up with zeros to whole vectors.
    void (*narrow_rows)(const Matrix* source, float* words, int64_t stride) noexcept nogil
    # One panel of int8 words, each column scaled to [-127, 127], with the `Scales` of its columns.
    void (*quantize_panel)(const Matrix* source, Panels panels, float* col_scale, float* col_sum) noexcept nogil
    # Rows of unit column stride, each mapped onto [0, 255] and filled up to whole vectors, with their `Scales`.
    void (*quantize_rows)(const Matrix* source, float* words, int64_t stride, float* scale,
                          float* offset) noexcept nogil
