"""Between a row for each sequence and all of its rows: reducing them, repeating one, and numbering them.

A long sequence is cut into slices at boundaries that depend on its width alone. Threads share the slices, and a
reduction then reduces their float32 results in order.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from hotrow.cpu.jagged.offsets cimport ANY_TOTAL, Offsets, Part, Parts, checked_offsets, split_by_rows
from hotrow.cpu.jagged.runs cimport empty_with, jagged_values, kernels
from hotrow.cpu.kernels.gemm_types cimport block_of, float_matrix
from hotrow.cpu.kernels.jagged_types cimport Reduction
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
    SPLASH_WORDS = 8  # that a narrow row is repeated in at a time
    FEWEST_ROW_BYTES = 32  # to be worth a copy of their own

cdef struct Job

# Does the rows [bounds[i], bounds[i + 1]) of each of the part's `count` sequences.
ctypedef void (*PartTask)(const Job* job, const Part* part, const int64_t* bounds, int64_t count) noexcept nogil

cdef struct Job:
    Matrix source
    char* out
    bint mean
    bint largest
    float* slice_results
    const char* maxima
    const char* grad
    # Set by `_run`
    PartTask task
    const int64_t* starts
    const Part* parts


cdef inline int64_t _row_bytes(const Job* job) noexcept nogil:
    return job.source.cols * job.source.itemsize


cdef inline float _divisor(const Job* job, int64_t sequence) noexcept nogil:
    return max(job.starts[sequence + 1] - job.starts[sequence], 1) if job.mean else 1


cdef void _do_part(void* context, int64_t item, int _worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Part* part = job.parts + item
    cdef int64_t[2] slice_bounds = [part.begin, part.end]
    if part.slices > 1:
        job.task(job, part, slice_bounds, 1)
    else:
        job.task(job, part, job.starts + part.first, part.last - part.first)


cdef Parts _split(Offsets offsets, int64_t cols):
    return split_by_rows(offsets, safe_div(GROUP, cols), clamp(SLICE // cols, SHORTEST_SLICE, LONGEST_SLICE))


cdef int _run(PartTask task, Job* job, Offsets offsets, Parts parts) except -1:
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


cdef void _reduce(const Job* job, const Part* part, const int64_t* bounds, int64_t count) noexcept nogil:
    if part.slices == 1:
        kernels.reduce_sequences(&job.source, bounds, count, Reduction(job.largest, job.mean, 1, job.source.dtype),
                                 job.out + part.first * _row_bytes(job))
    else:
        kernels.reduce_sequences(&job.source, bounds, 1, Reduction(job.largest, False, 1, FLOAT32),
                                 <char*>(job.slice_results + part.slot * job.source.cols))


cdef void _reduce_for(const Job* job, int64_t sequence, Matrix rows, char* out) noexcept nogil:
    """All of `rows`, with the divisor of `sequence`."""
    cdef int64_t[2] bounds = [0, rows.rows]
    cdef Reduction how = Reduction(job.largest, False, _divisor(job, sequence), job.source.dtype)
    kernels.reduce_sequences(&rows, bounds, 1, how, out)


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
            _reduce_for(&job, part.first, slices, job.out + part.first * _row_bytes(&job))
    return out


cdef void _route(const Job* job, const Part* part, const int64_t* bounds, int64_t count) noexcept nogil:
    cdef int64_t size = _row_bytes(job), i, at
    cdef Matrix rows
    for i in range(count):
        rows, at = block_of(&job.source, bounds[i], bounds[i + 1] - bounds[i], 0, job.source.cols), part.first + i
        kernels.route_to_largest(&rows, job.maxima + at * size, job.grad + at * size, job.out + bounds[i] * size)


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


cdef inline void _fill(char* out, int64_t size, const char* row, int64_t row_bytes) noexcept nogil:
    cdef int64_t done = 0, step
    if row_bytes >= FEWEST_ROW_BYTES:
        while done < size:
            memcpy(out + done, row, row_bytes)
            done += row_bytes
        return
    memcpy(out, row, min(row_bytes, size))
    done = step = row_bytes
    while done < size:  # by doubling, so that narrow rows take few copies
        memcpy(out + done, out, min(step, size - done))
        done += step
        if done <= MOST_COPIED_BYTES:
            step = done


cdef inline void _splash(char* out, int64_t size, const char* row, int row_bytes) noexcept nogil:
    """For rows that divide a word. It writes past the end, so that a short sequence needs no branch on its length."""
    cdef uint64_t word
    cdef char* end = out + size
    cdef int i
    for i in range(8 // row_bytes):
        memcpy(<char*>&word + i * row_bytes, row, row_bytes)
    while True:
        for i in range(SPLASH_WORDS):
            memcpy(out + 8 * i, &word, 8)
        out += 8 * SPLASH_WORDS
        if out >= end:
            return


cdef void _repeat(const Job* job, const Part* part, const int64_t* bounds, int64_t count) noexcept nogil:
    cdef int64_t row_bytes = _row_bytes(job), i, size
    cdef const char* row
    cdef char* out
    cdef bint has_room
    for i in range(count):
        row, out = job.source.data + (part.first + i) * row_bytes, job.out + bounds[i] * row_bytes
        size = (bounds[i + 1] - bounds[i]) * row_bytes
        if job.mean and size:
            _reduce_for(job, part.first + i, block_of(&job.source, part.first + i, 1, 0, job.source.cols), out)
            row, out, size = out, out + row_bytes, size - row_bytes
        has_room = (bounds[count] - bounds[i + 1]) * row_bytes >= 8 * SPLASH_WORDS
        if has_room and row_bytes == 2:
            _splash(out, size, row, 2)
        elif has_room and row_bytes == 4:
            _splash(out, size, row, 4)
        elif has_room and row_bytes == 8:
            _splash(out, size, row, 8)
        else:
            _fill(out, size, row, row_bytes)


def jagged_repeat(rows, offsets, total, bint mean):
    cdef Job job
    cdef View whole
    rows = _as_matrix(rows, &whole, &job.source, mean)
    cdef Offsets checked = _offsets_ending_at(offsets, total)
    if job.source.rows != checked.count:
        raise ValueError(f"rows must have one row for each of the {checked.count} sequences, not {job.source.rows}")
    out = empty_with(rows, [checked.total], &whole, 1, &job.out)
    job.mean, job.largest = mean, False
    if whole.size:
        _run(_repeat, &job, checked, _split(checked, job.source.cols))
    return out


cdef void _number(const Job* job, const Part* part, const int64_t* bounds, int64_t count) noexcept nogil:
    cdef int64_t i, start, row
    cdef int dtype = job.source.dtype
    cdef char* out = job.out
    for i in range(count):
        start = job.starts[part.first + i]
        for row in range(bounds[i], bounds[i + 1]):
            store_index(out, row, row - start, dtype)


def jagged_positions(offsets, total):
    cdef Job job
    cdef Offsets checked = _offsets_ending_at(offsets, total)
    out = empty(offsets, 1, &checked.total, checked.dtype, &job.out)
    job.source = Matrix(NULL, checked.dtype, dtype_bytes(checked.dtype), checked.total, 1, 1, 1)
    _run(_number, &job, checked, _split(checked, 1))
    return out
