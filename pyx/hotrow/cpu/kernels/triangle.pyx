"""A dot interaction's pairs: moved between a square matrix and their packed order, or computed from short rows."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_tiny cimport dot
from hotrow.cpu.kernels.gemm_types cimport float_matrix
from hotrow.cpu.kernels.simd cimport (
    LANES, load_as, prefetch_l2, store_as, vadd, vec, vfma, vload, vload_part, vload_part_as, vload_up_to, vsplat,
    vstore, vstore_part, vstore_part_as, vstore_up_to, vtranspose, vzero,
)
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    BAND_ROWS = 8  # enough independent sums to fill the FMA pipes


cdef void gather(const float* square, int64_t stride, int64_t side, char* pairs, int dtype) noexcept nogil:
    cdef int64_t row, vector, col
    for row in range(1, side):
        for vector in range(ceil_div(row, LANES)):
            col = vector * LANES
            vstore_part_as(pairs, row * (row - 1) // 2 + col, vload(square + row * stride + col),
                           min(row - col, <int64_t>LANES), dtype)


cdef inline void _multiply_few(Matrix x, char* pairs, int dtype) noexcept nogil:
    cdef int64_t row, col, row_bytes = x.row_stride * x.itemsize
    for row in range(1, x.rows):
        for col in range(row):
            store_as(pairs, row * (row - 1) // 2 + col,
                     dot(x.data + row * row_bytes, x.data + col * row_bytes, x.cols, dtype), dtype)


cdef void multiply_few(const Matrix* x, char* pairs) noexcept nogil:
    if x.dtype == FLOAT32:
        _multiply_few(x[0], pairs, FLOAT32)
    else:
        _multiply_few(x[0], pairs, x.dtype)


cdef inline void _differentiate_few(Matrix x, const char* pairs, char* out, int dtype) noexcept nogil:
    cdef int64_t row, other, vector, col, pair
    cdef vec total, values
    for vector in range(ceil_div(x.cols, LANES)):
        col = vector * LANES
        for row in range(x.rows):
            total = vzero()
            for other in range(x.rows):
                if other != row:
                    pair = max(row, other) * (max(row, other) - 1) // 2 + min(row, other)
                    values = vload_up_to(x.data, other * x.row_stride + col, x.cols - col, dtype)
                    total = vfma(vsplat(load_as(pairs, pair, dtype)), values, total)
            vstore_up_to(out, row * x.cols + col, total, x.cols - col, dtype)


cdef void differentiate_few(const Matrix* x, const char* pairs, char* out) noexcept nogil:
    if x.dtype == FLOAT32:
        _differentiate_few(x[0], pairs, out, FLOAT32)
    else:
        _differentiate_few(x[0], pairs, out, x.dtype)


cdef void multiply(const float* x, int64_t x_stride, int64_t side, int64_t dim, float* scratch,
                   float* pairs, Ahead ahead) noexcept nogil:
    cdef vec block[LANES]
    cdef vec sums[BAND_ROWS]
    cdef const float* band[BAND_ROWS]
    cdef int64_t vector, part, col, top, row, k
    cdef int i
    if side <= FEW_ROWS:
        _multiply_few(float_matrix(<void*>x, side, dim, x_stride), <char*>pairs, FLOAT32)
        return
    cdef int64_t bands = 0
    for vector in range(ceil_div(side - 1, LANES)):
        bands += ceil_div(side - 1 - vector * LANES, BAND_ROWS)
    cdef int64_t ahead_step = ceil_div(ahead.size, max(bands * dim, 1))
    for vector in range(ceil_div(side - 1, LANES)):
        col = vector * LANES
        for part in range(ceil_div(dim, LANES)):
            k = part * LANES
            for i in range(LANES):
                block[i] = vload_part(x + min(col + i, side - 1) * x_stride + k, min(dim - k, <int64_t>LANES))
            vtranspose(block)
            for i in range(LANES):
                vstore(scratch + (k + i) * LANES, block[i])
        top = col + 1
        while top < side:
            for i in range(BAND_ROWS):
                sums[i], band[i] = vzero(), x + min(top + i, side - 1) * x_stride
            for k in range(dim):
                prefetch_l2(ahead.start)
                ahead.start += ahead_step
                for i in range(BAND_ROWS):
                    sums[i] = vfma(vsplat(band[i][k]), vload(scratch + k * LANES), sums[i])
            for i in range(BAND_ROWS):
                row = top + i
                if row < side:
                    vstore_part(pairs + row * (row - 1) // 2 + col, sums[i], min(row - col, <int64_t>LANES))
            top += BAND_ROWS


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
kernels.multiply = multiply
kernels.multiply_few = multiply_few
kernels.differentiate_few = differentiate_few
kernels.spread = spread

table = PyCapsule_New(&kernels, NULL, NULL)
