"""The arguments of the GEMM's kernels. They count in 32-bit words, each of which holds one step of the sum over K."""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    FLOAT_WORDS  # one float32
    BFLOAT16_WORDS  # two bfloat16s of consecutive k
    INT8_WORDS  # four int8s of consecutive k

cdef struct Scales:
    # Turns a sum of int8 products into (sum + row_offset * col_sum) * (row_scale * col_scale).
    const float* row_scale
    const float* row_offset
    const float* col_scale
    const float* col_sum

cdef struct Tiles:
    # C = A B, or C += A B, for a block of any size, one register tile at a time. Zero the fields that are not used.
    int64_t rows
    int64_t cols
    int64_t depth
    int format
    # A(i, k) is a[i * a_row_stride + k * a_step]. Without native dot products, the narrow formats read two words of A
    # for each of B: two float32s, or what `quantize_rows` wrote.
    const float* a
    int64_t a_row_stride
    int64_t a_step
    # B(k, j) is b[j // tile_cols * panel_stride + k * b_step + j % tile_cols], and is read in whole vectors.
    const float* b
    int64_t b_step
    int64_t panel_stride
    float* c
    int64_t c_stride
    bint accumulate
    # B is finite and A may have many zeros, so a lone float32 row leaves those steps out and reads less of B.
    bint skips_zeros
    const int32_t* listed_steps  # set and used within `multiply`
    # Applied in this order while the tile is in registers; each pointer may be NULL.
    Scales scales
    const float* bias
    bint relu
    char* narrow_c  # with BFLOAT16_WORDS: takes the result, as bfloat16, in place of C
    int64_t narrow_stride
    # Memory that the caller wants next, fetched into L2 a little with each step. `ahead` advances.
    const char* ahead
    const char* ahead_end

cdef struct Panels:
    # Where packed words go: (k, j) to data[j // width * stride + k * width + j % width]. `width` is a multiple of
    # `lanes`, and the last vector of each row is filled up with zeros.
    float* data
    int64_t width
    int64_t stride

cdef struct Batch:
    # `count` products c = a b of one dtype. The results are contiguous, and the operands lie so many bytes apart.
    Matrix a
    Matrix b
    char* c
    int64_t count
    int64_t a_bytes
    int64_t b_bytes


cdef inline int word_depth(int format) noexcept nogil:
    """How many steps over K a word holds."""
    return 4 if format == INT8_WORDS else 2 if format == BFLOAT16_WORDS else 1


cdef inline bint runs_along_k(const Matrix* a, const Matrix* b) noexcept nogil:
    """Whether each element of a b is a dot product of two contiguous runs."""
    return a.col_stride == 1 and b.row_stride == 1 and (b.col_stride != 1 or b.cols == 1)


cdef inline Matrix float_matrix(void* data, int64_t rows, int64_t cols, int64_t stride) noexcept nogil:
    return Matrix(<char*>data, FLOAT32, 4, rows, cols, stride, 1)


cdef inline Matrix block_of(const Matrix* whole, int64_t row, int64_t rows, int64_t col, int64_t cols) noexcept nogil:
    cdef char* corner = whole.data + (row * whole.row_stride + col * whole.col_stride) * whole.itemsize
    return Matrix(corner, whole.dtype, whole.itemsize, rows, cols, whole.row_stride, whole.col_stride)


cdef inline Matrix transposed(Matrix source) noexcept nogil:
    return Matrix(source.data, source.dtype, source.itemsize, source.cols, source.rows, source.col_stride,
                  source.row_stride)
