"""The jagged batched products: one product for each sequence, or for each slice of a long one.

Small products go straight to the GEMM's tiles, and large or thin ones through its cache-blocked loops.

Where a product sums over a sequence, each slice is summed on its own and the slices are then added in order. Slices
follow only the shapes, so the bits are the same on any number of threads.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.attention.runs cimport Piece, PieceTask, Runs, new_runs
from hotrow.cpu.dense.blocked_product cimport Product, compute, most_scratch_bytes, new_product
from hotrow.cpu.dense.blocking cimport Portion, Range, Split, portion_of, split_threads
from hotrow.cpu.dense.tile_runner cimport TileRunner, forget_wants, pace_fetching, start_runner, want, word_format
from hotrow.cpu.dense.unblocked_product cimport (
    SMALL_FLOATS, SMALL_ROOM_BYTES, end_if_contiguous, largest_operand, multiply_unblocked,
)
from hotrow.cpu.jagged.offsets cimport Offsets, Part, Parts, checked_offsets, split_by_rows
from hotrow.cpu.jagged.runs cimport kernels
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport block_of, float_matrix, transposed
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, empty, view, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT16
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    VECTOR_STEPS_PER_THREAD = 20_000
    SEQUENCE_COST = 8  # in rows
    MOST_SLICES = 64
    FEWEST_SLICE_ROWS = 256
    PARTS_PER_THREAD = 2
    MOST_THIN_COLS = 2

cdef struct Job:
    Matrix x
    Matrix y  # the other jagged array: the second factor, or the result
    Matrix dense  # the first sequence's
    int64_t dense_bytes  # from one to the next
    bint sums_over_rows  # whether the dense array is the result
    const char* b_end  # of the second factor's array, if that is contiguous; otherwise NULL
    const int64_t* starts
    const Part* parts
    int portions  # of each part
    char* scratch
    int64_t scratch_each
    float* slice_sums  # [slots, M, N]

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>machine.load_kernels("activation")


cdef inline Matrix _dense_of(const Job* job, int64_t sequence) noexcept nogil:
    cdef Matrix dense = job.dense
    dense.data += sequence * job.dense_bytes
    return dense


cdef inline Matrix _dense_in(const Job* job, const Part* part, int64_t sequence) noexcept nogil:
    """The dense matrix that `part` uses: the sequence's, unless a slice's own sums stand in for it."""
    cdef int64_t m = job.dense.rows, n = job.dense.cols
    if job.sums_over_rows and part.slices > 1:
        return float_matrix(job.slice_sums + part.slot * m * n, m, n, n)
    return _dense_of(job, sequence)


cdef inline Matrix _rows_of(const Job* job, const Matrix* whole, const Part* part, int64_t sequence) noexcept nogil:
    cdef int64_t begin = max(job.starts[sequence], part.begin)
    return block_of(whole, begin, min(job.starts[sequence + 1], part.end) - begin, 0, whole.cols)


cdef inline bint _is_small(const Job* job, Matrix a, Matrix b) noexcept nogil:
    cdef bint thin = b.cols <= MOST_THIN_COLS and job.dense.rows >= gemm.lanes
    return not thin and largest_operand(gemm, a, b) <= SMALL_FLOATS


cdef void _multiply_large(const Job* job, Matrix a, Matrix b, Matrix out, int index, char* scratch) noexcept nogil:
    cdef Product product = new_product(a, b, out)
    cdef Split split = split_threads(out.rows, out.cols, a.cols, 1, job.portions)
    cdef Portion portion = portion_of(out.rows, out.cols, 1, split, index)
    compute(&product, portion.rows, portion.cols, Range(0, a.cols), scratch)


cdef void _want_sequence(const Job* job, TileRunner* runner, const Part* part, int64_t sequence) noexcept nogil:
    if job.sums_over_rows or part.slice == 0:
        want(runner, _dense_in(job, part, sequence))
    want(runner, _rows_of(job, &job.x, part, sequence))
    want(runner, _rows_of(job, &job.y, part, sequence))


cdef void _multiply_part(const void* context, Piece piece, Piece following, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Part* part = piece.part
    cdef char* scratch = job.scratch + worker * job.scratch_each
    cdef int64_t sequence, row
    cdef Matrix a, b, out
    cdef TileRunner runner
    start_runner(&runner, gemm, word_format(gemm, job.x.dtype))
    for sequence in range(part.first, part.last):
        a, b = _rows_of(job, &job.x, part, sequence), _dense_in(job, part, sequence)
        out = _rows_of(job, &job.y, part, sequence)
        if job.sums_over_rows:
            a, b, out = transposed(a), out, b
        if not out.rows:
            continue
        if not _is_small(job, a, b):
            _multiply_large(job, a, b, out, piece.index, scratch)
        elif job.portions > 1:
            row = portion_start(a.rows, job.portions, piece.index)
            a = block_of(&a, row, portion_start(a.rows, job.portions, piece.index + 1) - row, 0, a.cols)
            out = block_of(&out, row, a.rows, 0, out.cols)
            multiply_unblocked(&runner, activations, a, b, job.b_end, out, <float*>scratch)
        else:
            forget_wants(&runner)
            if sequence + 1 < part.last:
                _want_sequence(job, &runner, part, sequence + 1)
            elif following.part:
                _want_sequence(job, &runner, following.part, following.part.first)
            pace_fetching(&runner, a.rows * a.cols * b.cols)
            multiply_unblocked(&runner, activations, a, b, job.b_end, out, <float*>scratch)


cdef void _multiply_columns(const void* context, Piece piece, Piece _following, int _worker) noexcept nogil:
    """`_multiply_part` where both jagged arrays are contiguous columns."""
    cdef const Job* job = <const Job*>context
    cdef const Part* part = piece.part
    cdef int64_t[2] slice_bounds = [part.begin, part.end]
    cdef const int64_t* bounds = job.starts + part.first
    if part.slices > 1:
        bounds = slice_bounds
    cdef Matrix dense = _dense_in(job, part, part.first)
    if job.sums_over_rows:
        kernels.dot_sequences(job.x.data, job.y.data, bounds, part.last - part.first, job.x.dtype, &dense)
    else:
        dense.row_stride = job.dense_bytes // dense.itemsize
        kernels.scale_sequences(job.x.data, bounds, part.last - part.first, &dense, job.y.data)


cdef void _add_slices(void* context, int64_t item, int _worker) noexcept nogil:
    """Each slice of a sequence adds up its portion of the rows of all that sequence's sums."""
    cdef const Job* job = <Job*>context
    cdef const Part* part = job.parts + item
    if part.slices == 1:
        return
    cdef Matrix out = _dense_of(job, part.first)
    cdef int64_t row = portion_start(out.rows, part.slices, part.slice), size = out.rows * out.cols, index
    cdef float* total = job.slice_sums + (part.slot - part.slice) * size + row * out.cols
    out = block_of(&out, row, portion_start(out.rows, part.slices, part.slice + 1) - row, 0, out.cols)
    for index in range(1, part.slices if out.rows else 0):
        activations.add(total, total + index * size, out.rows * out.cols)
    activations.finish(total, out.cols, NULL, IDENTITY, &out, NULL)


cdef int _run(Job* job, Offsets offsets) except -1:
    cdef int64_t m = job.dense.rows, n = job.dense.cols, index
    cdef bint one_column = m == 1 and n == 1 and job.x.row_stride == 1 and job.y.row_stride == 1
    cdef double row_steps = 1.0 if one_column else (m + 4.0) * ceil_div(n, gemm.lanes)
    cdef int team = team_size((offsets.total + SEQUENCE_COST * offsets.count) * row_steps, VECTOR_STEPS_PER_THREAD)
    cdef int64_t rows = <int64_t>(VECTOR_STEPS_PER_THREAD / row_steps / 4)
    # A slice is long enough to pay for packing its dense factor, or for storing and adding its sums.
    cdef int64_t slice_rows = max(rows, <int64_t>FEWEST_SLICE_ROWS)
    if job.sums_over_rows:
        slice_rows = max(slice_rows, min(m, n), offsets.total // MOST_SLICES)
    cdef Parts parts = split_by_rows(offsets, rows, round_up(slice_rows, 64))
    cdef Runs runs = new_runs(parts.count)
    cdef const Part* part
    cdef double cost, heaviest = 0
    for index in range(parts.count):
        part = parts.items + index
        cost = (part.end - part.begin + SEQUENCE_COST * (part.last - part.first)) * row_steps
        heaviest = max(heaviest, cost)
        runs.add(part, cost)
    job.starts, job.parts = offsets.starts, parts.items
    # Products are split further where one would keep the other threads waiting.
    job.portions = team if heaviest * PARTS_PER_THREAD * team > runs.cost and not one_column else 1
    job.scratch_each = round_up(max(most_scratch_bytes(), <int64_t>SMALL_ROOM_BYTES), 64)
    cdef int64_t sums = parts.slots * m * n if job.sums_over_rows else 0
    cdef Block scratch = new_block(team * job.scratch_each + sums * sizeof(float))
    job.scratch, job.slice_sums = scratch.data, <float*>(scratch.data + team * job.scratch_each)
    cdef int adding_team = team_size(sums, 2 * VECTOR_STEPS_PER_THREAD)
    runs.run(<PieceTask>_multiply_columns if one_column else <PieceTask>_multiply_part, job, job.portions, team)
    if sums:
        with nogil:
            for_each(_add_slices, job, parts.count, adding_team)
    return 0


cdef object _two_axes(object array, Matrix* out):
    cdef View whole
    array = view_and_matrix(array, &whole, out)
    if whole.ndim != 2:
        raise ValueError("a jagged factor must have two axes")
    return array


cdef int _check_dtypes(int first, int second) except -1:
    if first != second or first > FLOAT16:
        raise TypeError("the factors must both be float32, both bfloat16 or both float16")
    return 0


def jagged_dense_bmm(values, offsets, dense):
    cdef Job job
    cdef View factors
    values = _two_axes(values, &job.x)
    dense = view(dense, &factors)
    cdef Offsets checked = checked_offsets(offsets, job.x.rows)
    _check_dtypes(job.x.dtype, factors.dtype)
    if factors.ndim != 3 or factors.shape[0] != checked.count or factors.shape[1] != job.x.cols:
        raise ValueError(f"dense must have the shape [{checked.count}, {job.x.cols}, N], one matrix for each sequence, "
                         f"not {list(dense.shape)}")
    cdef int64_t[2] shape = [job.x.rows, factors.shape[2]]
    job.dense = Matrix(factors.data, factors.dtype, factors.itemsize, factors.shape[1], shape[1], factors.strides[1],
                       factors.strides[2] if shape[1] > 1 else 1)
    job.dense_bytes = factors.strides[0] * factors.itemsize
    job.y = Matrix(NULL, job.x.dtype, job.x.itemsize, shape[0], shape[1], shape[1], 1)
    out = empty(values, 2, shape, SAME_DTYPE, &job.y.data)
    if shape[0] and shape[1]:
        job.sums_over_rows, job.b_end = False, end_if_contiguous(job.dense, checked.count, job.dense_bytes)
        _run(&job, checked)
    return out


def jagged_jagged_bmm(x, y, offsets):
    cdef Job job
    x = _two_axes(x, &job.x)
    y = _two_axes(y, &job.y)
    _check_dtypes(job.x.dtype, job.y.dtype)
    if job.x.rows != job.y.rows:
        raise ValueError(f"x and y must have the same number of rows, not {job.x.rows} and {job.y.rows}")
    cdef Offsets checked = checked_offsets(offsets, job.x.rows)
    cdef int64_t[3] shape = [checked.count, job.x.cols, job.y.cols]
    job.dense = Matrix(NULL, job.x.dtype, job.x.itemsize, shape[1], shape[2], shape[2], 1)
    out = empty(x, 3, shape, SAME_DTYPE, &job.dense.data)
    job.dense_bytes = shape[1] * shape[2] * job.x.itemsize
    if shape[0] and job.dense_bytes:
        job.sums_over_rows, job.b_end = True, end_if_contiguous(job.y, 1, 0)
        _run(&job, checked)
    return out
