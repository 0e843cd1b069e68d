"""Softmax along each sequence, per column, and its gradient.

A sequence that fits in cache is measured and written by one thread. A longer one is cut into slices: they are measured
beside the whole sequences, merged, and written in a second round.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.jagged.offsets cimport Offsets, Part, Parts, checked_offsets, split_by_rows
from hotrow.cpu.jagged.runs cimport jagged_values
from hotrow.cpu.kernels.jagged_softmax cimport EMIT, MEASURE, Columns, Kernels
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, empty, view
from hotrow.cpu.runtime.dtypes cimport FLOAT16
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport clamp, portion_start, round_up, safe_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.traffic cimport bypasses_caches
from hotrow.cpu.runtime.views cimport View

cdef const Kernels* kernels = <const Kernels*>load_kernels("jagged_softmax")

# In elements.
cdef enum:
    GROUP = 8192  # of short sequences
    SLICE = 65536
    GRAIN = 8192  # worth waking a thread for
    SEQUENCE_COST = 64

# In rows.
cdef enum:
    SHORTEST_SLICE = 32  # its moments take as much memory as two
    LONGEST_SLICE = 4096  # bounds the terms of a float32 sum

cdef struct Job:
    Columns columns
    const int64_t* starts
    const Part* parts
    int64_t count  # of parts
    int64_t slots
    int team
    float* moments  # one for each slice, then one for each thread


cdef inline float* _moments(const Job* job, int64_t slot) noexcept nogil:
    return job.moments + 2 * slot * job.columns.padded_cols


cdef void _run_slice(const Job* job, const Part* part, int step, int64_t slot) noexcept nogil:
    cdef int64_t[2] bounds = [part.begin, part.end]
    kernels.run(&job.columns, step, bounds, 1, _moments(job, slot))


cdef void _first_round(void* context, int64_t portion, int worker) noexcept nogil:
    """Does the parts whose middle is in a portion of the rows."""
    cdef const Job* job = <const Job*>context
    cdef int64_t total = job.parts[job.count - 1].end, item
    cdef int64_t begin = portion_start(total, job.team, portion), end = portion_start(total, job.team, portion + 1)
    cdef const Part* part
    for item in range(job.count):
        part = job.parts + item
        if not begin <= (part.begin + part.end) // 2 < end:
            continue
        if part.slices > 1:
            _run_slice(job, part, MEASURE, part.slot)
        else:
            kernels.run(&job.columns, MEASURE | EMIT, job.starts + part.first, part.last - part.first,
                        _moments(job, job.slots + worker))


cdef void _second_round(void* context, int64_t portion, int worker) noexcept nogil:
    """Writes a portion of the slices."""
    cdef const Job* job = <const Job*>context
    cdef int64_t begin = portion_start(job.slots, job.team, portion)
    cdef int64_t end = portion_start(job.slots, job.team, portion + 1)
    cdef int64_t item
    cdef const Part* part
    for item in range(job.count):
        part = job.parts + item
        if part.slices > 1 and begin <= part.slot < end:
            _run_slice(job, part, EMIT, part.slot - part.slice)


cdef object _rows(object array, View* out, int64_t* stride):
    """Describes values whose rows are contiguous, and adjacent too if they are narrow enough to share a vector."""
    array = view(array, out)
    if out.dtype > FLOAT16:
        raise TypeError("softmax needs float32, bfloat16 or float16")
    if out.ndim == 2 and out.strides[1] == 1 and 2 * out.shape[1] > kernels.lanes:
        stride[0] = out.strides[0]
        return array
    array = jagged_values(array, out, stride)
    stride[0] //= out.itemsize
    return array


cdef object _softmax(object x, object grad, object offsets):
    cdef Job job
    cdef View values, grads
    cdef Columns* columns = &job.columns
    memset(&job, 0, sizeof(job))
    x = _rows(x, &values, &columns.x_stride)
    cdef Offsets checked = checked_offsets(offsets, values.shape[0])
    if grad is not None:
        grad = _rows(grad, &grads, &columns.grad_stride)
        if grads.dtype != values.dtype or grads.shape[0] != values.shape[0] or grads.size != values.size:
            raise ValueError("the gradient must have the shape and dtype of the result")
        columns.grad = grads.data
    out = empty(x, values.ndim, values.shape, SAME_DTYPE, &columns.out)
    if values.size == 0:
        return out

    cdef int64_t cols = values.size // checked.total, size = values.size * values.itemsize, item
    columns.x, columns.dtype, columns.cols, columns.padded_cols = values.data, values.dtype, cols, round_up(cols, 16)
    columns.stream = bypasses_caches(size) and cols * values.itemsize % 64 == 0
    cdef int64_t slice_rows = clamp(SLICE // cols, SHORTEST_SLICE, LONGEST_SLICE)
    cdef Parts parts = split_by_rows(checked, safe_div(GROUP, cols), slice_rows)
    cdef int team = team_size(values.size + <double>checked.count * <int>SEQUENCE_COST, GRAIN)
    cdef Block moments = new_block(2 * (parts.slots + team) * columns.padded_cols * sizeof(float))
    job.starts, job.parts, job.slots, job.moments = checked.starts, parts.items, parts.slots, <float*>moments.data
    job.count, job.team = parts.count, team
    with nogil:
        for_each_static(_first_round, &job, team, team)
        if parts.slots:
            for item in range(parts.count):
                if job.parts[item].slices > 1 and job.parts[item].slice == 0:
                    kernels.merge(columns, _moments(&job, job.parts[item].slot), job.parts[item].slices)
            for_each_static(_second_round, &job, team, team)
    return out


def jagged_softmax(values, offsets):
    return _softmax(values, None, offsets)


def jagged_softmax_backward(grad not None, output, offsets):
    return _softmax(output, grad, offsets)
