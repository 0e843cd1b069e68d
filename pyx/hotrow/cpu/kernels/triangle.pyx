"""Moves the pairs of a dot interaction between a square matrix and their packed order."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.simd cimport LANES, vadd, vec, vload, vload_part_as, vstore, vstore_part_as, vtranspose, vzero
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp


cdef void gather(const float* square, int64_t stride, int64_t side, char* pairs, int dtype) noexcept nogil:
    cdef int64_t row, vector, col
    for row in range(1, side):
        for vector in range(ceil_div(row, LANES)):
            col = vector * LANES
            vstore_part_as(pairs, row * (row - 1) // 2 + col, vload(square + row * stride + col),
                           min(row - col, <int64_t>LANES), dtype)


cdef void spread(const char* pairs, int dtype, int64_t side, float* square, int64_t stride) noexcept nogil:
    cdef vec block[LANES]
    cdef int64_t band, vector, top, col, row
    cdef float* mirror
    cdef int i
    for band in range(ceil_div(side, LANES)):
        for vector in range(band + 1):
            top, col = band * LANES, vector * LANES
            for i in range(LANES):
                row = top + i
                block[i] = vzero()
                if row < side:
                    block[i] = vload_part_as(pairs, row * (row - 1) // 2 + col, clamp(row - col, 0, LANES), dtype)
                vstore(square + row * stride + col, block[i])
            vtranspose(block)
            for i in range(LANES):
                mirror = square + (col + i) * stride + top
                vstore(mirror, vadd(block[i], vload(mirror)) if vector == band else block[i])


cdef TriangleKernels kernels
kernels.gather = gather
kernels.spread = spread

table = PyCapsule_New(&kernels, NULL, NULL)
