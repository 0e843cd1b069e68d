"""Each row's products with items of its own.

Both gradients are weighted sums of gathered rows. For the items' gradient the pairs are first sorted by item, so that
one thread makes each sum, in an order that does not depend on the others.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.dense.blocking cimport Range, run_of
from hotrow.cpu.dense.operands cimport refuse_shapes
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport Panels, block_of
from hotrow.cpu.kernels.retrieval cimport RetrievalKernels
from hotrow.cpu.retrieval.operands cimport copy_ids, float_rows
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up
from hotrow.cpu.runtime.threads cimport Task, for_each, team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    ELEMENTS_PER_THREAD = 60_000
    PAIRS_PER_THREAD = 5000
    PORTIONS_PER_THREAD = 16
    WIDENED_ROWS = 8

cdef struct Job:
    # Row i of `out` goes with the rows of `source` that are listed in bag i of `ids`.
    Matrix source
    Matrix x
    Matrix out
    const int64_t* ids
    const int64_t* starts  # of the bags; NULL where each has `bag` ids
    int64_t bag
    const float* weights  # the bags' are `weights_stride` apart, or follow `starts`
    int64_t weights_stride
    int64_t portion_rows
    float* scratch  # WIDENED_ROWS rows of `width` for each thread
    int64_t width

cdef struct Sorting:
    const Job* job
    int64_t portions  # of the rows
    int64_t* places  # for each portion and item, the number of its pairs, and later where the next one goes
    int64_t* rows
    float* weights

cdef const GemmKernels* gemm = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const RetrievalKernels* kernels = <const RetrievalKernels*>load_kernels("retrieval")


cdef void _dot_portion(void* context, int64_t portion, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef float* widened = job.scratch + worker * job.width * WIDENED_ROWS
    cdef int64_t first = portion * job.portion_rows, end = min(first + job.portion_rows, job.out.rows), row, place
    cdef Matrix x
    for row in range(first, end):
        place = (row - first) % WIDENED_ROWS
        if not place:
            x = block_of(&job.x, row, min(end - row, <int64_t>WIDENED_ROWS), 0, job.x.cols)
            gemm.pack(&x, Panels(widened, job.width, 0))
        kernels.dot_rows(widened + place * job.width, &job.source, job.ids + row * job.bag, job.bag,
                         job.ids + end * job.bag, block_of(&job.out, row, 1, 0, 0).data, job.out.dtype)


cdef void _sum_portion(void* context, int64_t portion, int worker) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef float* sums = job.scratch + worker * job.width * WIDENED_ROWS
    cdef int64_t row = portion * job.portion_rows, end = min(row + job.portion_rows, job.out.rows), first, start
    cdef Matrix out
    while row < end:
        first = row
        while job.starts and row < end and job.starts[row] == job.starts[row + 1]:  # most items of a large catalogue
            row += 1
        out = block_of(&job.out, first, row - first, 0, job.out.cols)
        if out.rows:
            memset(out.data, 0, out.rows * out.cols * out.itemsize)
            continue
        memset(sums, 0, 4 * job.width)
        if job.starts:
            start = job.starts[row]
            kernels.add_rows(sums, &job.source, job.ids + start, job.weights + start, job.starts[row + 1] - start)
        else:
            start = row * job.bag
            kernels.add_rows(sums, &job.source, job.ids + start, job.weights + row * job.weights_stride, job.bag)
        out.rows = 1
        activations.finish(sums, 0, NULL, IDENTITY, &out, NULL)
        row += 1


cdef object _run(Task task, Job* job, object like, Matrix form, int64_t pairs):
    """Returns the result, which has the shape and dtype of `form`."""
    cdef int64_t[2] shape = [form.rows, form.cols]
    job.out = form
    job.out.row_stride = form.cols
    result = empty(like, 2, shape, form.dtype, &job.out.data)
    if not (form.rows and form.cols):
        return result
    cdef int team = team_size((<double>pairs + form.rows) * (job.source.cols + 16), ELEMENTS_PER_THREAD)
    job.width = round_up(job.source.cols + 1, 32)  # whole vectors, and CPU cache lines that no two threads share
    job.portion_rows = ceil_div(form.rows, team * PORTIONS_PER_THREAD)
    cdef Block scratch = new_block(4 * team * job.width * WIDENED_ROWS)
    job.scratch = <float*>scratch.data
    with nogil:
        for_each(task, job, ceil_div(job.out.rows, job.portion_rows), team)
    return result


cdef tuple _describe(Job* job, x, weight, ids):
    """Returns what must stay alive while the job is in use."""
    cdef View pairs
    memset(job, 0, sizeof(Job))
    x, weight = float_rows(x, 2, &job.x), float_rows(weight, 2, &job.source)
    if job.x.cols != job.source.cols:
        refuse_shapes(x, weight)
    copy = copy_ids("ids", ids, 2, job.source.rows, -1, &pairs)
    if pairs.shape[0] != job.x.rows:
        refuse_shapes(x, ids)
    job.ids, job.bag = <int64_t*>pairs.data, pairs.shape[1]
    return x, weight, copy


def gather_dot(x, weight, ids):
    cdef Job job
    _held = _describe(&job, x, weight, ids)
    return _run(_dot_portion, &job, x, block_of(&job.x, 0, job.x.rows, 0, job.bag), job.x.rows * job.bag)


cdef void _count_portion(void* context, int64_t portion, int _worker) noexcept nogil:
    cdef const Sorting* sorting = <Sorting*>context
    cdef const Job* job = sorting.job
    cdef Range rows = run_of(job.x.rows, 1, sorting.portions, portion)
    cdef int64_t* counts = sorting.places + portion * job.source.rows
    cdef int64_t i
    memset(counts, 0, 8 * job.source.rows)
    for i in range(rows.start * job.bag, rows.stop * job.bag):
        if job.ids[i] >= 0:
            counts[job.ids[i]] += 1


cdef void _place_portion(void* context, int64_t portion, int _worker) noexcept nogil:
    cdef Sorting sorting = (<Sorting*>context)[0]  # copies, which the stores cannot alias
    cdef Job job = sorting.job[0]
    cdef Range rows = run_of(job.x.rows, 1, sorting.portions, portion)
    cdef int64_t* places = sorting.places + portion * job.source.rows
    cdef int64_t row, i, item, place
    for row in range(rows.start, rows.stop):
        for i in range(job.bag):
            item = job.ids[row * job.bag + i]
            if item >= 0:
                place = places[item]
                places[item] = place + 1
                sorting.rows[place], sorting.weights[place] = row, job.weights[row * job.weights_stride + i]


cdef Block _sort_by_item(Job* job):
    """Turns each row's bag of items into each item's bag of rows, by counting. The rows stay in order."""
    cdef int64_t items = job.source.rows, pairs = job.x.rows * job.bag, total = 0, item, portion, count
    # Each thread counts every item, which should not outweigh its part of the pairs.
    cdef int team = clamp(pairs // (items + 1), 1, team_size(pairs, PAIRS_PER_THREAD))
    cdef Block memory = new_block(8 * ((team + 1) * items + 1) + 12 * pairs)
    cdef int64_t* starts = <int64_t*>memory.data
    cdef int64_t* rows = starts + (team + 1) * items + 1
    cdef Sorting sorting = Sorting(job, team, starts + items + 1, rows, <float*>(rows + pairs))
    with nogil:
        for_each(_count_portion, &sorting, team, team)
        for item in range(items):
            starts[item] = total
            for portion in range(team):
                count = sorting.places[portion * items + item]
                sorting.places[portion * items + item] = total
                total += count
        starts[items] = total
        for_each(_place_portion, &sorting, team, team)
    job.source, job.starts, job.ids, job.weights = job.x, starts, rows, sorting.weights
    return memory


def gather_dot_backward(grad, x, weight, ids, bint for_x, bint for_weight):
    cdef Job job
    cdef Matrix grads
    _held = _describe(&job, x, weight, ids)
    grad = float_rows(grad, 2, &grads)
    if grads.rows != job.x.rows or grads.cols != job.bag:
        refuse_shapes(grad, ids)
    job.weights_stride = round_up(job.bag, gemm.lanes)
    cdef Block widened = new_block(4 * grads.rows * job.weights_stride)
    gemm.pack(&grads, Panels(<float*>widened.data, job.weights_stride, 0))
    job.weights = <float*>widened.data
    cdef Matrix items = job.source
    grad_x = _run(_sum_portion, &job, x, job.x, grads.rows * job.bag) if for_x else None
    if not for_weight:
        return grad_x, None
    _sorted = _sort_by_item(&job)
    return grad_x, _run(_sum_portion, &job, x, items, grads.rows * job.bag)
