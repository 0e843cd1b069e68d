"""Between a row for each sequence and all of its rows: reducing them, repeating one, and numbering them.

A long sequence is cut into slices at boundaries that depend on its width alone. Threads share the slices, and a
reduction then reduces their float32 results in order.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hotrow.cpu.jagged.offsets cimport ANY_TOTAL, Offsets, Part, Parts, checked_offsets, split_by_rows
from hotrow.cpu.jagged.runs cimport empty_with, jagged_values, kernels
from hotrow.cpu.kernels.gemm_types cimport block_of, float_matrix
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, empty
from hotrow.cpu.runtime.dtypes cimport FLOAT16, FLOAT32, dtype_bytes, store_index
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport clamp, safe_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


# In elements.
cdef enum:
    GROUP = 8192  # of short sequences
    SLICE = 65536
    GRAIN = 32768  # worth waking a thread for
    SEQUENCE_COST = 64

# In rows.
cdef enum:
    SHORTEST_SLICE = 32
    LONGEST_SLICE = 1024  # bounds the terms of a float32 sum

cdef enum:
    MOST_COPIED_BYTES = 8192  # at a time, so that their source stays in L1

cdef struct Job

# Does rows [begin, end) of a sequence. `slot` numbers that slice, and is -1 for a whole sequence.
ctypedef void (*SequenceTask)(const Job* job, int64_t sequence, int64_t begin, int64_t end, int64_t slot) noexcept nogil

cdef struct Job:
    Matrix source
    char* out
    bint mean
    bint largest
    float* slice_results
    const char* maxima
    const char* grad
    # Set by `_run`
    SequenceTask task
    const int64_t* starts
    const Part* parts


cdef inline int64_t _row_bytes(const Job* job) noexcept nogil:
    return job.source.cols * job.source.itemsize


cdef inline float _divisor(const Job* job, int64_t sequence) noexcept nogil:
    return max(job.starts[sequence + 1] - job.starts[sequence], 1) if job.mean else 1


cdef void _do_part(void* context, int64_t item, int _worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Part* part = job.parts + item
    cdef int64_t sequence
    if part.slices > 1:
        job.task(job, part.first, part.begin, part.end, part.slot)
        return
    for sequence in range(part.first, part.last):
        job.task(job, sequence, job.starts[sequence], job.starts[sequence + 1], -1)


cdef Parts _split(Offsets offsets, int64_t cols):
    return split_by_rows(offsets, safe_div(GROUP, cols), clamp(SLICE // cols, SHORTEST_SLICE, LONGEST_SLICE))


cdef int _run(SequenceTask task, Job* job, Offsets offsets, Parts parts) except -1:
    cdef double work = <double>offsets.total * job.source.cols + <double>offsets.count * <int>SEQUENCE_COST
    cdef int team = team_size(work, GRAIN)
    job.task, job.starts, job.parts = task, offsets.starts, parts.items
    with nogil:
        for_each_static(_do_part, job, parts.count, team)
    return 0


cdef object _as_matrix(object array, View* whole, Matrix* rows, bint floating):
    cdef int64_t row_bytes
    array = jagged_values(array, whole, &row_bytes)
    if floating and whole.dtype > FLOAT16:
        raise TypeError("a reduction needs float32, bfloat16 or float16")
    cdef int64_t cols = row_bytes // whole.itemsize
    rows[0] = Matrix(whole.data, whole.dtype, whole.itemsize, whole.shape[0], cols, cols, 1)
    return array


cdef Offsets _offsets_ending_at(object offsets, object total):
    if total is not None and total < 0:
        raise ValueError(f"total must not be negative, but is {total}")
    return checked_offsets(offsets, ANY_TOTAL if total is None else total)


cdef void _reduce(const Job* job, int64_t sequence, int64_t begin, int64_t end, int64_t slot) noexcept nogil:
    cdef Matrix rows = block_of(&job.source, begin, end - begin, 0, job.source.cols)
    cdef char* out = job.out + sequence * _row_bytes(job)
    if slot < 0:
        kernels.reduce_rows(&rows, job.largest, _divisor(job, sequence), out, rows.dtype)
    else:
        kernels.reduce_rows(&rows, job.largest, 1, <char*>(job.slice_results + slot * rows.cols), FLOAT32)


def jagged_reduce(values, offsets, str mode):
    cdef Job job
    cdef View whole
    values = _as_matrix(values, &whole, &job.source, True)
    cdef Offsets checked = checked_offsets(offsets, job.source.rows)
    out = empty_with(values, [checked.count], &whole, 1, &job.out)
    cdef int64_t cols = job.source.cols, item
    if not cols:
        return out
    cdef Parts parts = _split(checked, cols)
    cdef Block slice_results = new_block(parts.slots * cols * sizeof(float))
    job.mean, job.largest, job.slice_results = mode == "mean", mode == "max", <float*>slice_results.data
    _run(_reduce, &job, checked, parts)
    cdef Part part
    cdef Matrix slices
    for item in range(parts.count):
        part = parts.items[item]
        if part.slices > 1 and part.slice == 0:
            slices = float_matrix(job.slice_results + part.slot * cols, part.slices, cols, cols)
            kernels.reduce_rows(
                &slices, job.largest, _divisor(&job, part.first), job.out + part.first * _row_bytes(&job), whole.dtype
            )
    return out


cdef void _route(const Job* job, int64_t sequence, int64_t begin, int64_t end, int64_t _slot) noexcept nogil:
    cdef Matrix rows = block_of(&job.source, begin, end - begin, 0, job.source.cols)
    cdef int64_t size = _row_bytes(job)
    kernels.route_to_largest(&rows, job.maxima + sequence * size, job.grad + sequence * size, job.out + begin * size)


def jagged_max_backward(grad, values, maxima, offsets):
    cdef Job job
    cdef View whole, other
    cdef Matrix rows[2]
    grad, maxima = _as_matrix(grad, &other, &rows[0], True), _as_matrix(maxima, &other, &rows[1], True)
    values = _as_matrix(values, &whole, &job.source, True)
    cdef Offsets checked = checked_offsets(offsets, job.source.rows)
    for i in range(2):
        if rows[i].dtype != whole.dtype or rows[i].rows != checked.count or rows[i].cols != job.source.cols:
            raise ValueError("the maxima and their gradient must have one row like the values' for each sequence")
    out = empty(values, whole.ndim, whole.shape, SAME_DTYPE, &job.out)
    job.grad, job.maxima = rows[0].data, rows[1].data
    if whole.size:  # Sequences stay whole, since a slice cannot tell whether it has the first of equal maxima.
        _run(_route, &job, checked, split_by_rows(checked, safe_div(GROUP, job.source.cols), checked.longest))
    return out


cdef void _repeat(const Job* job, int64_t sequence, int64_t begin, int64_t end, int64_t _slot) noexcept nogil:
    if begin == end:
        return
    cdef Matrix row = block_of(&job.source, sequence, 1, 0, job.source.cols)
    cdef int64_t done = _row_bytes(job), step = done, size = (end - begin) * done
    cdef char* out = job.out + begin * done
    if job.mean:
        kernels.reduce_rows(&row, False, _divisor(job, sequence), out, row.dtype)
    else:
        memcpy(out, row.data, done)
    while done < size:  # by doubling, so that narrow rows take few copies
        memcpy(out + done, out, min(step, size - done))
        done += step
        if done <= MOST_COPIED_BYTES:
            step = done


def jagged_repeat(rows, offsets, total, bint mean):
    cdef Job job
    cdef View whole
    rows = _as_matrix(rows, &whole, &job.source, mean)
    cdef Offsets checked = _offsets_ending_at(offsets, total)
    if job.source.rows != checked.count:
        raise ValueError(f"rows must have one row for each of the {checked.count} sequences, not {job.source.rows}")
    out = empty_with(rows, [checked.total], &whole, 1, &job.out)
    job.mean = mean
    if whole.size:
        _run(_repeat, &job, checked, _split(checked, job.source.cols))
    return out


cdef void _number(const Job* job, int64_t sequence, int64_t begin, int64_t end, int64_t _slot) noexcept nogil:
    cdef int64_t start = job.starts[sequence], row
    cdef int dtype = job.source.dtype
    cdef char* out = job.out
    for row in range(begin, end):
        store_index(out, row, row - start, dtype)


def jagged_positions(offsets, total):
    cdef Job job
    cdef Offsets checked = _offsets_ending_at(offsets, total)
    out = empty(offsets, 1, &checked.total, checked.dtype, &job.out)
    job.source = Matrix(NULL, checked.dtype, dtype_bytes(checked.dtype), checked.total, 1, 1, 1)
    _run(_number, &job, checked, _split(checked, 1))
    return out
