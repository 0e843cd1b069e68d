"""The jagged products of one column, for which a tile would use one of its lanes."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_tiny cimport dot
from hotrow.cpu.kernels.simd cimport (
    LANES, load_as, store_as, vec, vload_as, vload_part_as, vmul, vsplat, vstore_as, vstore_part_as,
)
from hotrow.cpu.runtime.dtypes cimport FLOAT32, dtype_bytes
from hotrow.cpu.runtime.views cimport Matrix


cdef inline void _scale_sequences(const char* values, const int64_t* bounds, int64_t count, Matrix factors, char* out,
                                  int dtype) noexcept nogil:
    cdef int64_t sequence, row, stop
    cdef vec factor
    for sequence in range(count):
        row, stop = bounds[sequence], bounds[sequence + 1]
        factor = vsplat(load_as(factors.data, sequence * factors.row_stride, dtype))
        while row + LANES <= stop:
            vstore_as(out, row, vmul(vload_as(values, row, dtype), factor), dtype)
            row += LANES
        vstore_part_as(out, row, vmul(vload_part_as(values, row, stop - row, dtype), factor), stop - row, dtype)


cdef inline void scale_sequences(const char* values, const int64_t* bounds, int64_t count, const Matrix* factors,
                                 char* out) noexcept nogil:
    if factors.dtype == FLOAT32:
        _scale_sequences(values, bounds, count, factors[0], out, FLOAT32)
    else:
        _scale_sequences(values, bounds, count, factors[0], out, factors.dtype)


cdef inline void _dot_sequences(const char* x, const char* y, const int64_t* bounds, int64_t count, int dtype,
                                Matrix out) noexcept nogil:
    cdef int64_t sequence, start, length
    for sequence in range(count):
        start, length = bounds[sequence] * dtype_bytes(dtype), bounds[sequence + 1] - bounds[sequence]
        store_as(out.data, sequence, dot(x + start, y + start, length, dtype), out.dtype)


cdef inline void dot_sequences(const char* x, const char* y, const int64_t* bounds, int64_t count, int dtype,
                               const Matrix* out) noexcept nogil:
    if dtype == FLOAT32:
        _dot_sequences(x, y, bounds, count, FLOAT32, out[0])
    else:
        _dot_sequences(x, y, bounds, count, dtype, out[0])
