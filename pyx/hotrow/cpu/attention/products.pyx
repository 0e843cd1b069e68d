"""The jagged batched products: one of the GEMM's one-thread products for each sequence, or slice of a long one.

Where a product sums over a sequence, each slice is summed on its own and the slices are then added in order. Slices
follow the shapes alone, so the bits are the same on any number of threads.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocking cimport Range, Share, share_of, split_threads
from hotrow.cpu.dense.product cimport Product, compute, most_scratch_bytes, new_product
from hotrow.cpu.jagged.offsets cimport Offsets, Part, Parts, checked_offsets, split_by_rows
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels, block_of, transposed
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, Matrix, View, empty, matrix, view
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up, share_start
from hotrow.cpu.runtime.threads cimport Task, for_each, team_size


cdef enum:
    VECTOR_STEPS_PER_THREAD = 20_000
    SEQUENCE_COST = 8  # in rows
    MOST_PARTS = 128
    PARTS_PER_THREAD = 2

cdef struct Job:
    Matrix x
    Matrix y  # the other jagged array: the second factor, or the result
    Matrix dense  # the first sequence's
    int64_t dense_bytes  # from one to the next
    bint one_column
    const int64_t* starts
    const Part* parts
    int shares  # of each part
    char* scratch
    int64_t scratch_each
    float* slice_sums  # [slots, M, N]

cdef const GemmKernels* gemm = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const AttentionKernels* kernels = <const AttentionKernels*>load_kernels("attention")


cdef inline Matrix _dense_of(const Job* job, int64_t sequence) noexcept nogil:
    cdef Matrix dense = job.dense
    dense.data += sequence * job.dense_bytes
    return dense


cdef inline Matrix _sums_of(const Job* job, int64_t slot) noexcept nogil:
    cdef int64_t m = job.dense.rows, n = job.dense.cols
    return Matrix(<char*>(job.slice_sums + slot * m * n), FLOAT32, 4, m, n, n, 1)


cdef inline Matrix _rows_of(const Job* job, const Matrix* whole, const Part* part, int64_t sequence) noexcept nogil:
    cdef int64_t begin = max(job.starts[sequence], part.begin)
    return block_of(whole, begin, min(job.starts[sequence + 1], part.end) - begin, 0, whole.cols)


cdef void _compute_share(const Job* job, Matrix a, Matrix b, Matrix out, int64_t item, int worker) noexcept nogil:
    cdef Product product = new_product(a, b, out)
    cdef Share share = Share(Range(0, out.rows), Range(0, out.cols), Range(0, 1))
    if job.shares > 1:
        split = split_threads(out.rows, out.cols, a.cols, 1, job.shares)
        share = share_of(out.rows, out.cols, 1, split, item % job.shares)
    compute(&product, share.rows, share.cols, Range(0, a.cols), job.scratch + worker * job.scratch_each)


cdef void _multiply_by_dense(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Part* part = job.parts + item // job.shares
    cdef int64_t sequence
    cdef Matrix rows
    if job.one_column:
        rows = _dense_of(job, part.first)
        rows.row_stride = job.dense_bytes // rows.itemsize
        kernels.scale_sequences(job.x.data, _bounds(job, part), part.last - part.first, &rows, job.y.data)
        return
    for sequence in range(part.first, part.last):
        rows = _rows_of(job, &job.x, part, sequence)
        if rows.rows:
            _compute_share(job, rows, _dense_of(job, sequence), _rows_of(job, &job.y, part, sequence), item, worker)


cdef void _multiply_by_jagged(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Part* part = job.parts + item // job.shares
    cdef int64_t sequence
    cdef Matrix out = _sums_of(job, part.slot) if part.slices > 1 else _dense_of(job, part.first)
    if job.one_column:
        kernels.dot_sequences(job.x.data, job.y.data, _bounds(job, part), part.last - part.first, job.x.dtype, &out)
        return
    for sequence in range(part.first, part.last):
        _compute_share(
            job, transposed(_rows_of(job, &job.x, part, sequence)), _rows_of(job, &job.y, part, sequence), out, item, worker
        )
        out.data += job.dense_bytes


cdef inline const int64_t* _bounds(const Job* job, const Part* part) noexcept nogil:
    """Where the part's sequences begin and end. A slice has one, and `end` follows `begin` in its struct."""
    return &part.begin if part.slices > 1 else job.starts + part.first


cdef void _add_slices(void* context, int64_t item, int _worker) noexcept nogil:
    """Each slice of a sequence adds up its share of the rows of all that sequence's sums."""
    cdef const Job* job = <Job*>context
    cdef const Part* part = job.parts + item
    if part.slices == 1:
        return
    cdef Matrix out = _dense_of(job, part.first)
    cdef int64_t row = share_start(out.rows, part.slices, part.slice), size = out.rows * out.cols, index
    cdef float* total = job.slice_sums + (part.slot - part.slice) * size + row * out.cols
    out = block_of(&out, row, share_start(out.rows, part.slices, part.slice + 1) - row, 0, out.cols)
    for index in range(1, part.slices if out.rows else 0):
        activations.add(total, total + index * size, out.rows * out.cols)
    activations.finish(total, out.cols, NULL, IDENTITY, &out, NULL)


cdef int _run(Job* job, Offsets offsets, Task task) except -1:
    cdef int64_t m = job.dense.rows, n = job.dense.cols
    cdef bint sums_over_rows = task == _multiply_by_jagged
    job.one_column = m == 1 and n == 1 and job.x.row_stride == 1 and job.y.row_stride == 1
    cdef double row_steps = 1.0 if job.one_column else (m + 4.0) * ceil_div(n, gemm.lanes)
    cdef int team = team_size((offsets.total + SEQUENCE_COST * offsets.count) * row_steps, VECTOR_STEPS_PER_THREAD)
    cdef int64_t rows = max(<int64_t>(VECTOR_STEPS_PER_THREAD / (row_steps + 1)), offsets.total // MOST_PARTS)
    # A slice is long enough to pay for packing its dense factor, or for storing and adding its sums.
    cdef Parts parts = split_by_rows(offsets, rows, round_up(max(rows, 256, 4 * min(m, n)), 64))
    job.starts, job.parts = offsets.starts, parts.items
    # Products are split further only where there are too few to go round.
    job.shares = team if parts.count < PARTS_PER_THREAD * team and not job.one_column else 1
    job.scratch_each = round_up(most_scratch_bytes(), 64)
    cdef int64_t sums = parts.slots * m * n if sums_over_rows else 0
    cdef Block scratch = new_block(team * job.scratch_each + sums * sizeof(float))
    job.scratch, job.slice_sums = scratch.data, <float*>(scratch.data + team * job.scratch_each)
    cdef int adding_team = team_size(sums, 2 * VECTOR_STEPS_PER_THREAD)
    with nogil:
        for_each(task, job, parts.count * job.shares, team)
        if sums:
            for_each(_add_slices, job, parts.count, adding_team)
    return 0


def jagged_dense_bmm(values, offsets, dense):
    cdef Job job
    cdef View factors
    values = matrix(values, &job.x)
    dense = view(dense, &factors)
    cdef Offsets checked = checked_offsets(offsets, job.x.rows)
    cdef int64_t[2] shape = [job.x.rows, factors.shape[2]]
    job.dense = Matrix(factors.data, factors.dtype, factors.itemsize, factors.shape[1], shape[1], factors.strides[1],
                       factors.strides[2] if shape[1] > 1 else 1)
    job.dense_bytes = factors.strides[0] * factors.itemsize
    job.y = Matrix(NULL, job.x.dtype, job.x.itemsize, shape[0], shape[1], shape[1], 1)
    out = empty(values, 2, shape, SAME_DTYPE, &job.y.data)
    if shape[0] and shape[1]:
        _run(&job, checked, _multiply_by_dense)
    return out


def jagged_jagged_bmm(x, y, offsets):
    cdef Job job
    x = matrix(x, &job.x)
    y = matrix(y, &job.y)
    cdef Offsets checked = checked_offsets(offsets, job.x.rows)
    cdef int64_t[3] shape = [checked.count, job.x.cols, job.y.cols]
    job.dense = Matrix(NULL, job.x.dtype, job.x.itemsize, shape[1], shape[2], shape[2], 1)
    out = empty(x, 3, shape, SAME_DTYPE, &job.dense.data)
    job.dense_bytes = shape[1] * shape[2] * job.x.itemsize
    if shape[0] and job.dense_bytes:
        _run(&job, checked, _multiply_by_jagged)
    return out
