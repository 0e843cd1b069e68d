from libc.stdint cimport int64_t

from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    LOGIT_COLS = 64  # the row stride of a tile of logits: whole register tiles in every instruction set

cdef struct Logits:
    # A tile of products, each of which becomes the logit `scale * product + bias`. `cols` is a multiple of the lanes.
    float* data
    int64_t rows
    int64_t cols
    float scale
    const float* bias

cdef struct RetrievalKernels:
    # The forward pass of the loss has an item in each row, and so a bias for each row.
    # Makes the logits, and raises each column's `largest`. `decay` gets exp(old - new). Returns whether any rose.
    bint (*make_logits)(Logits tile, float* largest, float* decay) noexcept nogil
    # Replaces logits by exp(logit - largest), and stores each column's sum in `totals`.
    void (*exponentiate)(Logits tile, const float* largest, float* totals) noexcept nogil
    # The backward pass has an item in each column. Replaces products by exp(logit - largest[row]) * factors[row].
    void (*weigh_logits)(Logits tile, const float* largest, const float* factors) noexcept nogil
    # Multiplies each column by its factor, in rows that are laid out like a tile's.
    void (*scale_columns)(float* data, int64_t rows, int64_t cols, const float* factors) noexcept nogil

    # These two read rows of unit column stride, and leave out the id -1.
    # out[i] = x . source[ids[i]], where x is filled up with zeros to whole vectors. `ids` may be read up to `ids_end`.
    void (*dot_rows)(const float* x, const Matrix* source, const int64_t* ids, int64_t count, const int64_t* ids_end,
                     char* out, int dtype) noexcept nogil
    # sums += weights[i] * source[ids[i]], where `sums` has room for whole vectors.
    void (*add_rows)(float* sums, const Matrix* source, const int64_t* ids, const float* weights,
                     int64_t count) noexcept nogil
