"""The sum or the maximum of each column of some rows, and the gradient of the maximum."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport (
    LANES, ivec, store_as, vadd, vdiv, vec, vload_up_to, vmax, vselect, vsplat, vstore_up_to, vsum, vzero,
)
from hotrow.cpu.kernels.simd_indices cimport vequal_or_nan
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    COLUMN_VECTORS = 4  # that are reduced side by side, to hide the latency of each step


cdef inline void _reduce_vectors(Matrix rows, int64_t col, int vectors, int64_t lanes, bint largest, vec divisor,
                                 char* out, int out_dtype, int dtype) noexcept nogil:
    cdef vec totals[COLUMN_VECTORS]
    cdef vec values
    cdef int64_t row
    cdef int v
    for v in range(vectors):
        totals[v] = vsplat(-INFINITY if largest and rows.rows else 0)
    for row in range(rows.rows):
        for v in range(vectors):
            values = vload_up_to(rows.data, row * rows.row_stride + col + v * LANES, lanes, dtype)
            if largest:  # vmax keeps a NaN that is already there, and the selection takes in a new one
                totals[v] = vselect(vequal_or_nan(values, totals[v]), values, vmax(values, totals[v]))
            else:
                totals[v] = vadd(totals[v], values)
    for v in range(vectors):
        vstore_up_to(out, col + v * LANES, vdiv(totals[v], divisor), lanes, out_dtype)


cdef inline void _reduce_as(Matrix rows, bint largest, float divisor, char* out, int out_dtype,
                            int dtype) noexcept nogil:
    cdef int64_t at = 0
    cdef vec total = vzero()
    if rows.cols == rows.row_stride == 1 and not largest:  # one column runs along the lanes
        while at < rows.rows:
            total = vadd(total, vload_up_to(rows.data, at, rows.rows - at, dtype))
            at += LANES
        store_as(out, 0, vsum(total) / divisor, out_dtype)
        return
    while at + COLUMN_VECTORS * LANES <= rows.cols:
        _reduce_vectors(rows, at, COLUMN_VECTORS, LANES, largest, vsplat(divisor), out, out_dtype, dtype)
        at += COLUMN_VECTORS * LANES
    while at < rows.cols:
        _reduce_vectors(rows, at, 1, rows.cols - at, largest, vsplat(divisor), out, out_dtype, dtype)
        at += LANES


cdef inline void reduce_rows(const Matrix* rows, bint largest, float divisor, char* out, int out_dtype) noexcept nogil:
    if rows.dtype == FLOAT32:
        _reduce_as(rows[0], largest, divisor, out, out_dtype, FLOAT32)
    else:
        _reduce_as(rows[0], largest, divisor, out, out_dtype, rows.dtype)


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
