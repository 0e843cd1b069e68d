from libc.stdint cimport int64_t

from hotrow.cpu.kernels.jagged_types cimport Reduction
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    COPY
    ADD
    MULTIPLY

cdef enum:
    PATTERN_BYTES = 64

cdef struct Runs:
    # The output is a series of runs, one per sequence. Each takes what its source has, and is then padded.
    int operation
    int dtype  # unless copying
    bint to_dense
    const char* source  # jagged if `to_dense`, and otherwise dense
    int64_t source_bytes
    const char* other  # the second operand, which is jagged; ADD pads with it
    char* out
    int64_t row_bytes
    int64_t dense_bytes  # of a run on the dense side
    const int64_t* begins  # run i is the rows [begins[i], ends[i]) on the jagged side
    const int64_t* ends
    const int64_t* places  # a dense source has run i at this byte, or nowhere if negative; NULL means i * stride
    int64_t stride
    int64_t short_bytes  # runs up to this size are all written at this size, which spares mispredicted branches
    const char* padding  # PATTERN_BYTES of whole elements; or only one, if its size does not divide 16
    int64_t odd_padding_bytes  # the size of such an element, and otherwise 0
    bint stream  # whether the output should bypass the caches

cdef struct Kernels:
    # Writes the bytes [begin, end) of the output, which start within run `first`.
    void (*write_runs)(const Runs* runs, int64_t first, int64_t begin, int64_t end) noexcept nogil
    # For e in [begin, end), out[e] is the sum of source[places[k] + e] over k below `count`, in that order.
    void (*add_runs)(char* out, const char* source, const int64_t* places, int64_t count, int64_t begin, int64_t end,
                     int dtype) noexcept nogil
    # Row i of `out` is the reduction of the rows [bounds[i], bounds[i + 1]), or 0 without any. Both are contiguous.
    void (*reduce_sequences)(const Matrix* values, const int64_t* bounds, int64_t count, Reduction how,
                             char* out) noexcept nogil
    # Fills `out`, contiguous rows like `values`, with zeros, and grad[j] where column j first has largest[j] or a NaN.
    void (*route_to_largest)(const Matrix* values, const char* largest, const char* grad, char* out) noexcept nogil
    # For contiguous columns, where sequence i of `count` is elements [bounds[i], bounds[i + 1]). The first multiplies
    # each by its row of `factors`; the second stores each one's dot product in `out`, which is contiguous.
    void (*scale_sequences)(const char* values, const int64_t* bounds, int64_t count, const Matrix* factors,
                            char* out) noexcept nogil
    void (*dot_sequences)(const char* x, const char* y, const int64_t* bounds, int64_t count, int dtype,
                          const Matrix* out) noexcept nogil
