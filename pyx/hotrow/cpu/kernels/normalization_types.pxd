"""The arguments of the row reductions' kernels."""

from libc.stdint cimport int64_t


cdef enum:
    LAYER_NORM
    RMS_NORM
    SOFTMAX
    LAYER_NORM_GRAD
    RMS_NORM_GRAD
    SOFTMAX_GRAD

# The sums along a row, of terms d and weighted gradients h. Each operation takes only those that it needs.
cdef enum:
    SUM  # of d
    SQUARES  # of d * d
    GRAD_SUM  # of h
    GRAD_DOT  # of h * d
    SUMS

cdef enum:
    MOST_LANES = 16

cdef struct Operands:
    int kind
    int dtype  # of x, grad and out
    const char* x  # for SOFTMAX_GRAD, the output of softmax
    const char* grad
    char* out  # contiguous
    int64_t x_stride  # between rows, in bytes
    int64_t grad_stride
    int64_t cols
    const void* weight  # or NULL
    const void* bias
    bint narrow_parameters  # whether they have the dtype of x rather than float32
    float eps
    bint stream  # whether out, whose rows are then whole CPU cache lines, should bypass the caches
    bint emits_soon  # whether what `measure` fetches of out is still in cache for `emit`

cdef struct Tile:
    int64_t row
    int64_t rows
    int64_t col
    int64_t cols
    int64_t rows_ahead  # where the next tile lies, for prefetching
    int64_t cols_ahead
    float* terms  # where softmax's `measure` leaves them: `rows` times `cols` rounded up to MOST_LANES
    bint has_terms  # whether they are still there for `emit`
    float* weight_grad  # running sums for the tile's columns, with room for a whole last vector; or NULL
    float* bias_grad

cdef struct Moments:
    # One entry for each row of a tile. A term is x - shift for LayerNorm, exp(x - shift) for softmax, and otherwise x.
    float shift[MOST_LANES]
    float sums[SUMS][MOST_LANES]
