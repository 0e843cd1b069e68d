"""How one call of attention is cut into cells and dealt out to threads.

Short sequences are grouped, and long ones are cut into slices, which makes a square of cells: a slice of queries
against a slice of keys. The cells of one diagonal share neither queries nor keys, so they run side by side without
locks. Slices are whole blocks, and every sum takes its blocks in an order that the cuts do not change. So the cuts may
follow the thread count while the bits do not.
"""

cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.jagged.offsets cimport Offsets, Part, checked_offsets, split_by_rows
from hotrow.cpu.kernels.attention cimport BLOCK
from hotrow.cpu.kernels.gemm cimport BFLOAT16_WORDS, FLOAT_WORDS, GemmKernels
from hotrow.cpu.runtime cimport machine
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, Matrix, View, contiguous, empty, view
from hotrow.cpu.runtime.dtypes cimport BFLOAT16
from hotrow.cpu.runtime.pool cimport new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up
from hotrow.cpu.runtime.threads cimport for_each, team_size


cdef enum:
    ROW_COST = 48  # of packing and storing a row, in scores
    VECTOR_STEPS_PER_THREAD = 30_000
    ITEMS_PER_THREAD = 32
    SLICES_PER_THREAD = 4
    FEWEST_SLICE_ROWS = 2 * BLOCK  # below this, packing for each cell costs more than the balance gains

cdef struct Item:
    const Part* part
    Range heads

cdef struct Diagonal:
    const Problem* problem
    const int64_t* starts
    const Item* items
    int64_t diagonal
    CellTask task
    const void* job

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")


cdef inline double _cost(int64_t queries, int64_t keys) noexcept nogil:
    return <double>queries * (keys + ROW_COST)


cdef inline Range _slice(int64_t index, int64_t rows, int64_t length) noexcept nogil:
    return Range(index * rows, min((index + 1) * rows, length))


cdef void _run_item(void* context, int64_t index, int worker) noexcept nogil:
    cdef const Diagonal* run = <Diagonal*>context
    cdef Item item = run.items[index]
    cdef int64_t sequence, head
    cdef Cell cell
    cell.query_slot = cell.key_slot = -1
    for sequence in range(item.part.first, item.part.last):
        cell.start, cell.length = run.starts[sequence], run.starts[sequence + 1] - run.starts[sequence]
        cell.queries = _slice(item.part.slice, run.problem.slice_rows, cell.length)
        cell.keys = _slice(item.part.slice - run.diagonal, run.problem.slice_rows, cell.length)
        for head in range(item.heads.start, item.heads.stop if cell.length else 0):
            cell.head = head
            if item.part.slices > 1:
                cell.query_slot = item.part.slot * run.problem.heads + head
                cell.key_slot = cell.query_slot - run.diagonal * run.problem.heads
            run.task(run.job, &cell, worker)


@cython.final
@cython.no_gc
cdef class Plan:
    cdef Heads describe(self, object array):
        cdef View whole
        array = view(array, &whole)
        if whole.shape[2] > 1 and whole.strides[2] != 1:
            array = contiguous(array, &whole)
        self.owners.append(array)
        cdef Matrix first = Matrix(
            whole.data, whole.dtype, whole.itemsize, whole.shape[0], whole.shape[2], whole.strides[0], 1
        )
        return Heads(first, whole.strides[1] * whole.itemsize)

    cdef object empty_like(self, object like, Heads* heads):
        cdef int64_t[3] shape = [heads.first.rows, self.problem.heads, heads.first.cols]
        heads.first.row_stride, heads.head_bytes = shape[1] * shape[2], shape[2] * heads.first.itemsize
        return empty(like, 3, shape, SAME_DTYPE, &heads.first.data)

    cdef void run_diagonal(self, int64_t diagonal, CellTask task, const void* job) noexcept:
        cdef Item* items = <Item*>self.items.data
        cdef const int64_t* starts = self.offsets.starts
        cdef int64_t count = 0, heads = self.problem.heads, index, head, sweep
        cdef const Part* part
        cdef bint heavy
        # Heavy parts go first, a head at a time, and backwards, since a causal sequence's last slice costs the most.
        # Light ones then even out the threads. They keep their heads together, for those share cache lines.
        for sweep in range(2):
            for index in range(self.parts.count):
                part = self.parts.items + (index if sweep else self.parts.count - 1 - index)
                if not 0 <= part.slice - diagonal < part.slices:
                    continue
                heavy = part.slices > 1 or (
                    heads * _cost(part.end - part.begin, starts[part.last] - starts[part.last - 1]) > self.heavy_cost
                )
                if heavy and not sweep:
                    for head in range(heads):
                        items[count] = Item(part, Range(head, head + 1))
                        count += 1
                elif sweep and not heavy and heads:
                    items[count] = Item(part, Range(0, heads))
                    count += 1
        cdef Diagonal run = Diagonal(&self.problem, starts, items, diagonal, task, job)
        with nogil:
            for_each(_run_item, &run, count, self.team)


cdef int64_t _slice_rows(const Problem* problem, int64_t longest, double cost, int team) noexcept:
    # The backward pass holds a slice's keys and values, and their gradients, in L2.
    cdef int64_t rows = machine.l2_bytes // (8 * (problem.key_width + problem.value_width) + 1)
    if team > 1:
        rows = <int64_t>min(<double>rows, cost / (SLICES_PER_THREAD * team * _cost(1, longest)))
    rows = round_up(max(rows, <int64_t>FEWEST_SLICE_ROWS), BLOCK)
    # The longest sequence is cut evenly.
    return round_up(ceil_div(longest, max(ceil_div(longest, rows), 1)), BLOCK)


cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale):
    cdef Plan plan = Plan.__new__(Plan)
    cdef Problem* problem = &plan.problem
    plan.owners = []
    problem.q, problem.k, problem.v = plan.describe(q), plan.describe(k), plan.describe(v)
    problem.total, problem.heads = problem.q.first.rows, q.shape[1]
    problem.causal, problem.softmax, problem.scale = causal, activation == "softmax", scale
    problem.format = BFLOAT16_WORDS if gemm.native_dot and problem.q.first.dtype == BFLOAT16 else FLOAT_WORDS
    problem.key_width = round_up(max(problem.k.first.cols, 1), gemm.lanes)
    problem.value_width = round_up(max(problem.v.first.cols, 1), gemm.lanes)

    cdef Offsets checked = checked_offsets(offsets, problem.total)
    cdef double cost = 0
    cdef int64_t sequence, length
    for sequence in range(checked.count):
        length = checked.starts[sequence + 1] - checked.starts[sequence]
        cost += _cost(length, length)
    cost *= problem.heads
    plan.offsets = checked
    plan.team = team_size(cost * (problem.key_width + problem.value_width) / gemm.lanes, VECTOR_STEPS_PER_THREAD)
    plan.heavy_cost = cost / (ITEMS_PER_THREAD * plan.team) if plan.team > 1 else cost
    problem.slice_rows = max(_slice_rows(problem, checked.longest, cost, plan.team), <int64_t>BLOCK)
    plan.parts = split_by_rows(checked, clamp(problem.total // (ITEMS_PER_THREAD * plan.team), 1, 256), problem.slice_rows)
    plan.slots, plan.most_slices = plan.parts.slots * problem.heads, ceil_div(checked.longest, problem.slice_rows)
    plan.items = new_block(plan.parts.count * problem.heads * sizeof(Item))
    return plan
