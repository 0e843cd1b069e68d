"""Divides an output that is a series of runs. Threads get equal windows of its bytes, wherever the runs end."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.jagged.offsets cimport sequence_of_row
from hotrow.cpu.kernels.jagged cimport COPY, PATTERN_BYTES, Kernels, Runs
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, contiguous, empty
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.traffic cimport bypasses_caches
from hotrow.cpu.runtime.views cimport MAX_DIMS, View

kernels = <const Kernels*>load_kernels("jagged")

# In bytes.
cdef enum:
    GRAIN = 64 << 10  # worth waking a thread for
    RUN_COST = 64
    LONGEST_SHORT_RUN = 1024
    LONGEST_SHORT_COMBINATION = 256  # which has twice as much to read in vain

cdef struct Job:
    const Runs* runs
    int64_t count
    int64_t size
    int64_t window


cdef object jagged_values(object values, View* out, int64_t* row_bytes):
    values = contiguous(values, out)
    if out.ndim == 0:
        raise ValueError("jagged values must have at least one axis")
    row_bytes[0] = out.itemsize
    for axis in range(1, out.ndim):
        row_bytes[0] *= out.shape[axis]
    return values


cdef object empty_with(object like, list leading, const View* trailing, int first_axis, char** data):
    cdef int64_t shape[MAX_DIMS]
    cdef int axis, ndim = len(leading) + trailing.ndim - first_axis
    if ndim > MAX_DIMS:
        raise ValueError(f"arrays may have at most {<int>MAX_DIMS} axes, but the result would have {ndim}")
    for axis in range(ndim):
        shape[axis] = leading[axis] if axis < len(leading) else trailing.shape[axis - ndim + trailing.ndim]
    return empty(like, ndim, shape, SAME_DTYPE, data)


cdef void _write_window(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Runs* runs = job.runs
    cdef int64_t begin = item * job.window, first
    if runs.to_dense:
        first = begin // runs.dense_bytes
    else:
        first = sequence_of_row(runs.begins, job.count, begin // runs.row_bytes)
    kernels.write_runs(runs, first, begin, min(begin + job.window, job.size))


cdef int write_all(Runs* runs, int64_t count, int64_t longest, object padding) except -1:
    cdef int64_t size = count * runs.dense_bytes if runs.to_dense else runs.begins[count] * runs.row_bytes
    if size == 0:
        return 0

    cdef char pattern[PATTERN_BYTES]
    cdef View element
    cdef int at
    padding = contiguous(padding, &element)
    runs.padding, runs.odd_padding_bytes = pattern, 0
    if padding is None:
        memset(pattern, 0, PATTERN_BYTES)
    elif 16 % element.itemsize:
        runs.padding, runs.odd_padding_bytes = element.data, element.itemsize
    else:
        for at in range(<int>PATTERN_BYTES // element.itemsize):
            memcpy(pattern + at * element.itemsize, element.data, element.itemsize)

    runs.short_bytes = min(longest * runs.row_bytes, 2 * ceil_div(size, count))
    if runs.short_bytes > LONGEST_SHORT_RUN or runs.odd_padding_bytes:
        runs.short_bytes = 0
    runs.stream = bypasses_caches(size)
    if runs.operation != COPY and runs.short_bytes > LONGEST_SHORT_COMBINATION:
        runs.short_bytes = 0

    cdef int team = team_size(size + <double>count * <int>RUN_COST, GRAIN)
    cdef Job job = Job(runs, count, size, round_up(ceil_div(size, team), 64))
    with nogil:
        for_each_static(_write_window, &job, ceil_div(size, job.window), team)
    return 0
