"""The sum or the maximum of each column of some rows, and the gradient of the maximum."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_types cimport block_of
from hotrow.cpu.kernels.jagged_types cimport Reduction
from hotrow.cpu.kernels.simd cimport (
    LANES, first_lanes, ivec, store_as, vadd, vdiv, vec, vlane, vload_as, vload_part_as, vload_up_to, vmax, vselect,
    vsplat, vstore_up_to, vswap, vzero,
)
from hotrow.cpu.kernels.simd_indices cimport vequal_or_nan
from hotrow.cpu.runtime.dtypes cimport FLOAT32, dtype_bytes
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    COLUMN_VECTORS = 4  # that are reduced side by side, to hide the latency of each step


cdef inline vec _join(vec total, vec values, bint largest) noexcept nogil:
    if largest:  # vmax keeps a NaN that is already there, and the selection takes in a new one
        return vselect(vequal_or_nan(values, total), values, vmax(values, total))
    return vadd(total, values)


cdef inline void _reduce_vectors(Matrix rows, int64_t col, int vectors, int64_t lanes, bint largest, vec divisor,
                                 char* out, int out_dtype, int dtype) noexcept nogil:
    """The last of the vectors has so many `lanes`."""
    cdef vec totals[COLUMN_VECTORS]
    cdef vec values
    cdef int64_t row, at
    cdef int v
    for v in range(vectors):
        totals[v] = vsplat(-INFINITY if largest and rows.rows else 0)
    for row in range(rows.rows):
        for v in range(vectors):
            at = row * rows.row_stride + col + v * LANES
            values = vload_up_to(rows.data, at, LANES if v + 1 < vectors else lanes, dtype)
            totals[v] = _join(totals[v], values, largest)
    for v in range(vectors):
        vstore_up_to(out, col + v * LANES, vdiv(totals[v], divisor), LANES if v + 1 < vectors else lanes, out_dtype)


cdef inline float _reduce_column(const char* values, int64_t at, int64_t end, bint largest, int dtype) noexcept nogil:
    """One column runs along the lanes."""
    cdef vec start = vsplat(-INFINITY if largest and at < end else 0), total = start, rest
    cdef int distance = <int>LANES // 2
    while at + LANES < end:
        total = _join(total, vload_as(values, at, dtype), largest)
        at += LANES
    rest = vselect(first_lanes(end - at), vload_part_as(values, at, end - at, dtype), start)
    total = _join(total, rest, largest)
    while distance:
        total = _join(total, vswap(total, distance), largest)
        distance //= 2
    return vlane(total, 0)


cdef inline void _reduce_rows(Matrix rows, bint largest, vec divisor, char* out, int out_dtype,
                              int dtype) noexcept nogil:
    cdef int64_t at = 0, left
    while at + COLUMN_VECTORS * LANES <= rows.cols:
        _reduce_vectors(rows, at, COLUMN_VECTORS, LANES, largest, divisor, out, out_dtype, dtype)
        at += COLUMN_VECTORS * LANES
    while at < rows.cols:
        left = rows.cols - at
        if left > LANES:
            _reduce_vectors(rows, at, 2, left - LANES, largest, divisor, out, out_dtype, dtype)
        else:
            _reduce_vectors(rows, at, 1, left, largest, divisor, out, out_dtype, dtype)
        at += 2 * LANES


cdef inline void _reduce_as(Matrix values, const int64_t* bounds, int64_t count, Reduction how, char* out,
                            bint largest, int dtype) noexcept nogil:
    cdef int64_t i, length
    cdef float divisor
    for i in range(count):
        length = bounds[i + 1] - bounds[i]
        divisor = max(length, 1) if how.mean else how.divisor
        if values.cols == 1:
            store_as(out, i, _reduce_column(values.data, bounds[i], bounds[i + 1], largest, dtype) / divisor, how.dtype)
        else:
            _reduce_rows(block_of(&values, bounds[i], length, 0, values.cols), largest, vsplat(divisor),
                         out + i * values.cols * dtype_bytes(how.dtype), how.dtype, dtype)


cdef inline void reduce_sequences(const Matrix* values, const int64_t* bounds, int64_t count, Reduction how,
                                  char* out) noexcept nogil:
    if values.dtype == FLOAT32 and how.largest:
        _reduce_as(values[0], bounds, count, how, out, True, FLOAT32)
    elif values.dtype == FLOAT32:
        _reduce_as(values[0], bounds, count, how, out, False, FLOAT32)
    else:
        _reduce_as(values[0], bounds, count, how, out, how.largest, values.dtype)


cdef inline void route_to_largest(const Matrix* values, const char* largest, const char* grad,
                                  char* out) noexcept nogil:
    cdef Matrix rows = values[0]  # a copy, which stores cannot alias
    cdef int64_t vector, col, row, lanes
    cdef vec wanted, unclaimed
    cdef ivec found
    for vector in range(ceil_div(rows.cols, LANES)):
        col, lanes = vector * LANES, rows.cols - vector * LANES
        wanted, unclaimed = vload_up_to(largest, col, lanes, rows.dtype), vload_up_to(grad, col, lanes, rows.dtype)
        for row in range(rows.rows):
            found = vequal_or_nan(vload_up_to(rows.data, row * rows.row_stride + col, lanes, rows.dtype), wanted)
            vstore_up_to(out, row * rows.cols + col, vselect(found, unclaimed, vzero()), lanes, rows.dtype)
            unclaimed = vselect(found, vzero(), unclaimed)
