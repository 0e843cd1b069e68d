"""float32 products that take less time than setting up a tile."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm cimport runs_along_k
from hotrow.cpu.kernels.simd cimport LANES, vec, vfma, vload, vload_part, vsplat, vstore_part, vsum, vzero
from hotrow.cpu.runtime.arrays cimport Matrix


cdef inline float dot(const float* x, const float* y, int64_t dim) noexcept nogil:
    cdef int64_t vector, whole = dim // LANES, rest = dim % LANES
    cdef vec total = vzero()
    for vector in range(whole):
        total = vfma(vload(x + vector * LANES), vload(y + vector * LANES), total)
    if rest:
        total = vfma(vload_part(x + whole * LANES, rest), vload_part(y + whole * LANES, rest), total)
    return vsum(total)


cdef inline void multiply_small(const Matrix* a, const Matrix* b, float* c) noexcept nogil:
    cdef const float* left = <const float*>a.data
    cdef const float* right = <const float*>b.data
    cdef int64_t row, col, k, cols = b.cols
    cdef vec total
    if runs_along_k(a, b):
        for row in range(a.rows):
            for col in range(cols):
                c[row * cols + col] = dot(left + row * a.row_stride, right + col * b.col_stride, a.cols)
        return
    for row in range(a.rows):
        total = vzero()
        for k in range(a.cols):
            total = vfma(vsplat(left[row * a.row_stride + k * a.col_stride]),
                         vload_part(right + k * b.row_stride, cols), total)
        vstore_part(c + row * cols, total, cols)
