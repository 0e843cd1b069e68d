"""Divides a product, or a batch of them, among threads.

Where M and N are too small to feed many threads, K is cut into slices. Each slice is summed into a buffer of its own,
and the buffers are then added in order, so the bits are the same whichever thread took which slice.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocked_product cimport Product, compute, finish, new_product, scratch_bytes
from hotrow.cpu.dense.blocking cimport Portion, Range, Split, count_slices, portion_of, slice_of, split_threads
from hotrow.cpu.dense.tile_runner cimport TileRunner, start_runner
from hotrow.cpu.dense.unblocked_product cimport (
    MOST_UNPLANNED_FLOATS, SMALL_ROOM_BYTES, end_if_contiguous, largest_operand, multiply_unblocked,
)
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport Batch, float_matrix, runs_along_k, transposed, word_depth
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport allocate, give_back
from hotrow.cpu.runtime.rounding cimport portion_start, round_up
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    VECTOR_STEPS_PER_THREAD = 40_000  # some five microseconds, which is what a thread on another chiplet costs
    ADDITIONS_PER_THREAD = 40_000
    MOST_TINY_STEPS = 64  # of a product that takes less time than setting up its tiles
    SCRATCH_SPACING = 4 << 20

cdef struct Job:
    const Product* first
    const View* a
    const View* b
    int64_t batch
    int64_t slices
    Split split
    int portions  # of each product
    char* scratch
    int64_t scratch_each
    float* slice_sums  # [batch, slices, m, n]

cdef const GemmKernels* kernels = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")


cdef int64_t _batch_offset(const View* operand, int64_t index) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(operand.ndim - 3, 0, -1):
        offset += index % operand.shape[axis] * operand.strides[axis]
        index //= operand.shape[axis]
    return (offset + index * operand.strides[0]) * operand.itemsize


cdef Product _member(const Job* job, int64_t index) noexcept nogil:
    cdef Product product = job.first[0]
    if index:
        product.a.data += _batch_offset(job.a, index)
        product.b.data += _batch_offset(job.b, index)
        product.out.data += index * product.out.rows * product.out.cols * product.out.itemsize
    return product


cdef void _compute_portion(void* context, int64_t item, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t member = item // job.portions, index
    cdef Product product = _member(job, member)
    cdef int64_t m = product.out.rows, n = product.out.cols, k = product.b.rows
    cdef Portion portion = portion_of(m, n, job.slices, job.split, item % job.portions)
    cdef char* scratch = job.scratch + worker * job.scratch_each
    if job.slices > 1:
        product.bias, product.activation, product.before_activation = NULL, IDENTITY, NULL
    for index in range(portion.slices.start, portion.slices.stop):
        if job.slices > 1:
            product.out = float_matrix(job.slice_sums + (member * job.slices + index) * m * n, m, n, n)
        compute(&product, portion.rows, portion.cols, slice_of(k, job.slices, index), scratch)


cdef void _add_slices(void* context, int64_t item, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int64_t member = item // job.portions, portion = item % job.portions, index
    cdef Product product = _member(job, member)
    cdef int64_t m = product.out.rows, n = product.out.cols
    cdef Range rows = Range(portion_start(m, job.portions, portion), portion_start(m, job.portions, portion + 1))
    cdef float* total = job.slice_sums + (member * job.slices * m + rows.start) * n
    for index in range(1, job.slices):
        activations.add(total, total + index * m * n, (rows.stop - rows.start) * n)
    finish(&product, rows, Range(0, n), total, n)


cdef bint _is_tiny(const Product* product) noexcept nogil:
    cdef double m = product.a.rows, n = product.b.cols, k = product.a.cols
    if runs_along_k(&product.a, &product.b):
        return m * n * (k / kernels.lanes + 2) <= MOST_TINY_STEPS
    return m * k * (1 if product.b.col_stride == 1 and n <= kernels.lanes else n) <= MOST_TINY_STEPS


cdef void _multiply_each(const Product* first, Batch batch, float* room) noexcept nogil:
    cdef const char* b_end = end_if_contiguous(batch.b, batch.count, batch.b_bytes)
    cdef Matrix out = first.out, columns
    cdef TileRunner runner
    cdef float* sums
    start_runner(&runner, kernels, first.format)
    out.data = batch.c
    for _ in range(batch.count):
        if first.by_rows:
            columns, sums = transposed(batch.b), <float*>out.data if out.dtype == FLOAT32 else room
            kernels.multiply_rows(&batch.a, &columns, sums, out.cols)
            if out.dtype != FLOAT32:
                activations.finish(sums, out.cols, NULL, IDENTITY, &out, NULL)
        else:
            multiply_unblocked(&runner, activations, batch.a, batch.b, b_end, out, room)
        batch.a.data += batch.a_bytes
        batch.b.data += batch.b_bytes
        out.data += out.rows * out.cols * out.itemsize


cdef void _compute_whole_members(void* context, int64_t portion, int worker) noexcept nogil:
    """A portion of the batch, in runs along its last axis."""
    cdef const Job* job = <Job*>context
    cdef int64_t member = portion_start(job.batch, job.portions, portion)
    cdef int64_t end = portion_start(job.batch, job.portions, portion + 1)
    cdef int axis = max(job.a.ndim - 3, 0)
    cdef int64_t length = job.a.shape[axis] if job.batch > 1 else 1, size = job.a.itemsize
    cdef Product product
    cdef Batch batch
    while member < end:
        product = _member(job, member)
        batch = Batch(product.a, product.b, product.out.data, min(end - member, length - member % length),
                      job.a.strides[axis] * size, job.b.strides[axis] * size)
        if _is_tiny(&product):
            kernels.multiply_tiny(&batch)
        else:
            _multiply_each(&product, batch, <float*>(job.scratch + worker * SMALL_ROOM_BYTES))
        member += batch.count


cdef int _team_for(const Product* product, int64_t batch) except -1:
    # Even one row costs as much as a few, because B has to be fetched.
    cdef double vectors = product.out.cols / <double>kernels.lanes + 1
    cdef double steps = product.b.rows // word_depth(product.format) + 8
    return team_size(batch * (product.out.rows + 4.0) * vectors * steps, VECTOR_STEPS_PER_THREAD)


cdef int _run(Job* job, bint slice_k, int team) except -1:
    cdef int64_t m = job.first.out.rows, n = job.first.out.cols
    if job.batch == 0 or m == 0 or n == 0:
        return 0
    job.slices = count_slices(job.batch, m, n, job.first.b.rows) if slice_k else 1
    # Products are split only as far as it takes to give every thread an equal part.
    job.portions = 1
    while job.batch < 8 * team and job.batch * job.portions % team:
        job.portions += 1
    job.split = split_threads(m, n, job.first.b.rows, job.slices, job.portions)
    # Equal spacing from call to call keeps each thread on memory that its own cache holds.
    job.scratch_each = round_up(scratch_bytes(job.first), SCRATCH_SPACING if team > 1 else 64)
    cdef int64_t sums = job.batch * job.slices * m * n if job.slices > 1 else 0
    cdef int adding_team = min(team, team_size(sums, ADDITIONS_PER_THREAD))
    job.scratch = <char*>allocate(team * job.scratch_each + 4 * sums)
    job.slice_sums = <float*>(job.scratch + team * job.scratch_each)
    with nogil:
        for_each_static(_compute_portion, job, job.batch * job.portions, team)
        if sums:
            for_each_static(_add_slices, job, job.batch * job.portions, adding_team)
        give_back(job.scratch)
    return 0


cdef void run_on_team(const Product* product, int team, char* scratch, int64_t scratch_each) noexcept nogil:
    if not (product.out.rows and product.out.cols):
        return
    cdef Split split = split_threads(product.out.rows, product.out.cols, product.b.rows, 1, team)
    cdef Job job = Job(product, NULL, NULL, 1, 1, split, team, scratch, scratch_each, NULL)
    for_each_static(_compute_portion, &job, team, team)


cdef int run(const Product* product, bint slice_k) except -1:
    cdef Job job
    job.first, job.batch = product, 1
    return _run(&job, slice_k, _team_for(product, 1))


cdef int run_batch(const Product* first, const View* a, const View* b) except -1:
    cdef Job job
    job.first, job.a, job.b, job.batch = first, a, b, 1
    for axis in range(a.ndim - 2):
        job.batch *= a.shape[axis]
    cdef int team = _team_for(first, job.batch)
    cdef bint is_empty = not (job.batch and first.out.rows and first.out.cols and first.a.cols)
    if is_empty or largest_operand(kernels, first.a, first.b) > MOST_UNPLANNED_FLOATS:
        return _run(&job, True, team)
    job.portions = team = min(<int64_t>team, job.batch)
    job.scratch = <char*>allocate(team * SMALL_ROOM_BYTES)
    with nogil:
        for_each_static(_compute_whole_members, &job, team, team)
        give_back(job.scratch)
    return 0


def plan_gemm(int64_t m, int64_t n, int64_t k, int threads):
    """The fields of `hotrow.GemmPlan` for a contiguous float32 `linear`."""
    cdef Matrix x = float_matrix(NULL, m, k, k), weight = float_matrix(NULL, n, k, k)
    cdef Product product = new_product(x, transposed(weight), float_matrix(NULL, m, n, n))
    cdef int64_t slices = count_slices(1, m, n, k)
    cdef Split split = split_threads(m, n, k, slices, threads)
    cdef Portion portion
    portions = []
    for thread in range(threads):
        portion = portion_of(m, n, slices, split, thread)
        portions.append((
            range(portion.rows.start, portion.rows.stop),
            range(portion.cols.start, portion.cols.stop),
            range(slice_of(k, slices, portion.slices.start).start, slice_of(k, slices, portion.slices.stop - 1).stop)
            if portion.slices.stop > portion.slices.start else range(0),
        ))
    return {
        "tile": (kernels.tile_rows, kernels.tile_cols),
        "threads": (split.m, split.n, split.k),
        "cache_blocks": (product.blocks.rows, product.blocks.cols, product.blocks.depth),
        "k_slices": slices,
        "shares": tuple(portions),
    }
