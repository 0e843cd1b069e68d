"""Dropout, which is its own gradient: the same seed gives the same mask."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t

from hotrow.cpu.dense.operands cimport check_operand
from hotrow.cpu.kernels.dropout cimport Dropout, DropoutKernels
from hotrow.cpu.runtime.arrays cimport contiguous, empty
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.seeds cimport read_seed
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.traffic cimport bypasses_caches
from hotrow.cpu.runtime.views cimport MAX_DIMS, View


cdef enum:
    ELEMENTS_PER_THREAD = 24_000
    ELEMENTS_PER_PORTION = 8192

cdef const DropoutKernels* kernels = <const DropoutKernels*>load_kernels("dropout")


cdef void _drop_portion(void* context, int64_t portion, int _worker) noexcept nogil:
    cdef const Dropout* job = <const Dropout*>context
    cdef int64_t begin = portion * ELEMENTS_PER_PORTION
    kernels.drop(job, begin, min(begin + ELEMENTS_PER_PORTION, job.size))


def dropout(x, seed, double p):
    cdef View whole
    cdef uint64_t number = read_seed(seed)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    x = contiguous(x, &whole)
    check_operand(&whole, 0, MAX_DIMS)
    cdef Dropout job = Dropout(whole.data, NULL, whole.size, whole.dtype, number, p, False)
    out = empty(x, whole.ndim, whole.shape, whole.dtype, &job.out)
    job.stream = bypasses_caches(whole.size * whole.itemsize) and <uintptr_t>job.out % 64 == 0
    cdef int team = team_size(whole.size, ELEMENTS_PER_THREAD)
    with nogil:
        for_each_static(_drop_portion, &job, ceil_div(job.size, ELEMENTS_PER_PORTION), team)
    return out
