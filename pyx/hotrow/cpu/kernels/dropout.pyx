"""Multiplies elements by dropout's mask, which exists only in registers."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint64_t

from hotrow.cpu.kernels.simd cimport LANES, load_as, store_as, vec, vload_up_to, vmul
from hotrow.cpu.kernels.simd_dropout cimport MASK_COLUMNS, DropoutSpec, dropout_factor, mask_row_key, plan_dropout
from hotrow.cpu.kernels.simd_rows cimport columns_from
from hotrow.cpu.kernels.simd_stream cimport stream_fence, vwrite

from hotrow.cpu.runtime.dtypes cimport BFLOAT16, FLOAT16, FLOAT32


cdef inline void _drop_vector(const Dropout* job, DropoutSpec spec, uint64_t key, int64_t at, int count,
                              int dtype) noexcept nogil:
    cdef vec factor = dropout_factor(spec, key, columns_from(at & (MASK_COLUMNS - 1)))
    vwrite(job.out, at, vmul(vload_up_to(job.x, at, count, dtype), factor), count, dtype, job.stream)


cdef inline void _drop_as(const Dropout* given, int64_t at, int64_t end, int dtype) noexcept nogil:
    cdef Dropout job = given[0]  # a copy, which stores cannot alias
    cdef DropoutSpec spec = plan_dropout(job.p)
    cdef int64_t stop
    cdef uint64_t key
    cdef float rounded
    store_as(&rounded, 0, spec.scale, dtype)  # torch's mask has the dtype of its input
    spec.scale = load_as(&rounded, 0, dtype)
    while at < end:
        key, stop = mask_row_key(job.seed, at // MASK_COLUMNS), min(end, (at | (MASK_COLUMNS - 1)) + 1)
        while at + LANES <= stop:
            _drop_vector(&job, spec, key, at, LANES, dtype)
            at += LANES
        if at < stop:
            _drop_vector(&job, spec, key, at, stop - at, dtype)
        at = stop


cdef void drop(const Dropout* job, int64_t begin, int64_t end) noexcept nogil:
    if job.dtype == FLOAT32:
        _drop_as(job, begin, end, FLOAT32)
    elif job.dtype == BFLOAT16:
        _drop_as(job, begin, end, BFLOAT16)
    else:
        _drop_as(job, begin, end, FLOAT16)
    if job.stream:
        stream_fence()


cdef DropoutKernels kernels = DropoutKernels(drop)
table = PyCapsule_New(&kernels, NULL, NULL)
