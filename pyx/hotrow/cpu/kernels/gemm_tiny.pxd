"""Products that take less time than setting up a tile."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.gemm_types cimport Batch, runs_along_k
from hotrow.cpu.kernels.simd cimport (
    LANES, load_as, store_as, vec, vfma, vload_as, vload_part_as, vmul, vsplat, vstore_part_as, vsum, vzero,
)
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    MOST_SCALAR_STEPS = 4  # for a row of the result; a masked load costs as much


cdef inline float dot(const char* x, const char* y, int64_t dim, int dtype) noexcept nogil:
    cdef int64_t vector, whole = dim // LANES, rest = dim % LANES
    cdef vec total = vmul(vload_part_as(x, dim - rest, rest, dtype), vload_part_as(y, dim - rest, rest, dtype))
    for vector in range(whole):
        total = vfma(vload_as(x, vector * LANES, dtype), vload_as(y, vector * LANES, dtype), total)
    return vsum(total)


cdef inline void _by_elements(Matrix a, Matrix b, char* c, int dtype) noexcept nogil:
    cdef int64_t row, col, k
    cdef float total
    for row in range(a.rows):
        for col in range(b.cols):
            total = 0
            for k in range(a.cols):
                total += (load_as(a.data, row * a.row_stride + k * a.col_stride, dtype)
                          * load_as(b.data, k * b.row_stride + col * b.col_stride, dtype))
            store_as(c, row * b.cols + col, total, dtype)


cdef inline void _by_dots(Matrix a, Matrix b, char* c, int dtype) noexcept nogil:
    cdef int64_t row, col, a_bytes = a.row_stride * a.itemsize, b_bytes = b.col_stride * b.itemsize
    for row in range(a.rows):
        for col in range(b.cols):
            store_as(c, row * b.cols + col, dot(a.data + row * a_bytes, b.data + col * b_bytes, a.cols, dtype), dtype)


cdef inline void _by_rows(Matrix a, Matrix b, char* c, int dtype) noexcept nogil:
    cdef int64_t row, k
    cdef vec total
    for row in range(a.rows):
        total = vzero()
        for k in range(a.cols):
            total = vfma(vsplat(load_as(a.data, row * a.row_stride + k * a.col_stride, dtype)),
                         vload_part_as(b.data, k * b.row_stride, b.cols, dtype), total)
        vstore_part_as(c, row * b.cols, total, b.cols, dtype)


cdef inline void _multiply_tiny(Batch batch, int dtype) noexcept nogil:
    cdef bint vectors = batch.a.cols * batch.b.cols > MOST_SCALAR_STEPS
    cdef bint dots = vectors and runs_along_k(&batch.a, &batch.b)
    cdef bint rows = vectors and batch.b.col_stride == 1 and batch.b.cols <= LANES
    cdef bint single = batch.a.rows * batch.a.cols * batch.b.cols == 1
    for _ in range(batch.count):
        if single:
            store_as(batch.c, 0, load_as(batch.a.data, 0, dtype) * load_as(batch.b.data, 0, dtype), dtype)
        elif dots:
            _by_dots(batch.a, batch.b, batch.c, dtype)
        elif rows:
            _by_rows(batch.a, batch.b, batch.c, dtype)
        else:
            _by_elements(batch.a, batch.b, batch.c, dtype)
        batch.a.data += batch.a_bytes
        batch.b.data += batch.b_bytes
        batch.c += batch.a.rows * batch.b.cols * batch.a.itemsize


cdef inline void multiply_tiny(const Batch* batch) noexcept nogil:
    if batch.a.dtype == FLOAT32:
        _multiply_tiny(batch[0], FLOAT32)
    else:
        _multiply_tiny(batch[0], batch.a.dtype)
