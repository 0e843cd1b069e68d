"""How one call of attention is cut into cells and assigned to threads.

Long sequences are cut into slices, which makes a square of cells: a slice of queries against a slice of keys. The cells
of one diagonal share neither queries nor keys, so they run side by side without locks. Slices are whole blocks, and
every sum takes its blocks in an order that the cuts do not change. So the cuts may follow the thread count while the
bits do not.
"""

cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.attention.runs cimport Piece, new_runs
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport word_format
from hotrow.cpu.jagged.offsets cimport Offsets, Part, checked_offsets, split_by_rows
from hotrow.cpu.kernels.attention cimport BLOCK
from hotrow.cpu.kernels.gemm cimport GemmKernels
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, contiguous, empty, view
from hotrow.cpu.runtime.dtypes cimport FLOAT16
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.threads cimport team_size
from hotrow.cpu.runtime.views cimport Matrix, View


cdef enum:
    ROW_COST = 48  # of packing and storing a row, in scores
    CELL_COST = 256
    VECTOR_STEPS_PER_THREAD = 30_000
    LIGHT_CELLS_PER_THREAD = 64
    FEWEST_SLICES_PER_THREAD = 2
    SLICES_PER_THREAD = 8  # since every diagonal ends with some threads waiting
    FEWEST_SLICE_ROWS = 2 * BLOCK
    CHEAP_SLICE_ROWS = 4 * BLOCK  # from here on, packing anew for each cell costs little

cdef struct Diagonal:
    const Problem* problem
    const int64_t* starts
    int64_t diagonal
    CellTask task
    const void* job

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")


cdef inline double _cost(const Problem* problem, Range queries, Range keys) noexcept nogil:
    return scores_in(problem, queries, keys) + ROW_COST * <double>(queries.stop - queries.start) + CELL_COST


cdef inline double _steps_per_score(const Problem* problem) noexcept nogil:
    return <double>problem.heads * (problem.key_width + problem.value_width) / gemm.lanes


cdef inline Cell _cell(const Diagonal* run, Piece piece) noexcept nogil:
    cdef const Part* part = piece.part
    cdef int64_t start = run.starts[part.first], length = run.starts[part.last] - start, heads = run.problem.heads
    cdef Range keys = nth_range(part.slice - run.diagonal, run.problem.slice_rows, length)
    cdef Cell cell = Cell(start, length, piece.index, Range(part.begin - start, part.end - start), keys, -1, -1)
    if part.slices > 1:
        cell.query_slot = part.slot * heads + cell.head
        cell.key_slot = cell.query_slot - run.diagonal * heads
    return cell


cdef void _run_cell(const void* context, Piece piece, Piece following, int worker) noexcept nogil:
    cdef const Diagonal* run = <const Diagonal*>context
    cdef Cell cell = _cell(run, piece), next_cell
    if following.part:
        next_cell = _cell(run, following)
    run.task(run.job, &cell, &next_cell if following.part else NULL, worker)


@cython.final
@cython.no_gc
cdef class Plan:
    cdef Heads describe(self, object array, int64_t cols):
        cdef View whole
        array = view(array, &whole)
        if whole.dtype != self.dtype or whole.dtype > FLOAT16:
            raise TypeError("the operands of attention must all be float32, all bfloat16 or all float16")
        if whole.ndim != 3 or (
            whole.shape[0] != self.problem.total or whole.shape[1] != self.problem.heads or whole.shape[2] != cols
        ):
            expected = [self.problem.total, self.problem.heads, cols]
            raise ValueError(f"an operand of attention must have the shape {expected}, not {list(array.shape)}")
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

    cdef void run_diagonal(self, int64_t diagonal, bint whole_rows, CellTask task, const void* job) noexcept:
        cdef Diagonal run = Diagonal(&self.problem, self.offsets.starts, diagonal, task, job)
        cdef double steps = _steps_per_score(&self.problem), cost
        cdef int64_t index, sweep
        cdef const Part* part
        cdef Cell cell
        cdef Range keys
        # Heavy parts go first, and backwards, since a causal sequence's last slice has the most keys.
        for sweep in range(2):
            for index in range(self.parts.count):
                part = self.parts.items + (index if sweep else self.parts.count - 1 - index)
                if part.begin < part.end and 0 <= part.slice - diagonal < part.slices:
                    cell = _cell(&run, Piece(part, 0))
                    keys = keys_seen(&self.problem, &cell) if whole_rows else cell.keys
                    cost = _cost(&self.problem, cell.queries, keys)
                    if (cost <= self.heavy_cost) == sweep:
                        self.runs.add(part, cost * steps)
        self.runs.run(_run_cell, &run, self.problem.heads, self.team)


cdef int64_t _slice_rows(const Problem* problem, int64_t longest, double cost, int team) noexcept:
    # The backward pass holds a slice's keys and values, and their gradients, in L2.
    cdef int64_t rows = machine.l2_bytes // (8 * (problem.key_width + problem.value_width) + 1)
    cdef double portion = cost / (team * (longest + 1.0))  # a thread's work, in rows of the longest sequence
    if team > 1 and longest > portion / FEWEST_SLICES_PER_THREAD:
        portion = min(portion / FEWEST_SLICES_PER_THREAD, max(portion / SLICES_PER_THREAD, <double>CHEAP_SLICE_ROWS))
        rows = min(rows, <int64_t>portion)
    rows = round_up(max(rows, <int64_t>FEWEST_SLICE_ROWS), BLOCK)
    # The longest sequence is cut evenly.
    return round_up(ceil_div(longest, max(ceil_div(longest, rows), 1)), BLOCK)


cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale):
    cdef Plan plan = Plan.__new__(Plan)
    cdef Problem* problem = &plan.problem
    cdef View queries
    q = view(q, &queries)
    if queries.ndim != 3 or v.ndim != 3:
        raise ValueError("the operands of attention must have the shape [total, heads, dim]")
    plan.owners, plan.dtype, problem.total, problem.heads = [], queries.dtype, queries.shape[0], queries.shape[1]
    problem.q, problem.k = plan.describe(q, queries.shape[2]), plan.describe(k, queries.shape[2])
    problem.v = plan.describe(v, v.shape[2])
    problem.causal, problem.softmax, problem.scale = causal, activation == "softmax", scale
    problem.format = word_format(gemm, problem.q.first.dtype)
    problem.key_width = round_up(max(problem.k.first.cols, 1), gemm.lanes)
    problem.value_width = round_up(max(problem.v.first.cols, 1), gemm.lanes)

    cdef Offsets checked = checked_offsets(offsets, problem.total)
    cdef double cost = 0
    cdef int64_t sequence
    cdef Range rows
    for sequence in range(checked.count):
        rows = Range(checked.starts[sequence], checked.starts[sequence + 1])
        cost += _cost(problem, rows, rows)
    plan.offsets, plan.team = checked, team_size(cost * _steps_per_score(problem), VECTOR_STEPS_PER_THREAD)
    cost *= problem.heads
    plan.heavy_cost = cost / (LIGHT_CELLS_PER_THREAD * plan.team)
    problem.slice_rows = max(_slice_rows(problem, checked.longest, cost, plan.team), <int64_t>BLOCK)
    plan.parts = split_by_rows(checked, 1, problem.slice_rows)
    plan.slots, plan.most_slices = plan.parts.slots * problem.heads, ceil_div(checked.longest, problem.slice_rows)
    plan.runs = new_runs(plan.parts.count)
    return plan
