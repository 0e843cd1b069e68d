"""How one call of attention is cut into cells and assigned to threads.

Long sequences are cut into slices, which makes a square of cells: a slice of queries against a slice of keys. The cells
of one diagonal share neither queries nor keys, so they run side by side without locks. Slices are whole blocks, and
every sum takes its blocks in an order that the cuts do not change. So the cuts may follow the thread count while the
bits do not.

Where the keys have offsets of their own, the side of the square is the longer of the two lengths, and the cells
beyond the shorter one are left out.
"""

cimport cython
from libc.stdint cimport int64_t

from hotrow.cpu.attention.options cimport read_bias, read_integers, read_targets
from hotrow.cpu.attention.runs cimport Piece, new_runs
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport (
    CPU_LINE, FEWEST_FETCHED_BYTES, TileRunner, forget_wants, start_runner, word_format,
)
from hotrow.cpu.jagged.offsets cimport Offsets, Part, checked_offsets, split_by_rows
from hotrow.cpu.kernels.attention_rules cimport NO_WINDOW, AttentionOptions, Lengths
from hotrow.cpu.kernels.attention_types cimport BLOCK
from hotrow.cpu.kernels.gemm cimport GemmKernels
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.arrays cimport SAME_DTYPE, contiguous, empty, view
from hotrow.cpu.runtime.dtypes cimport FLOAT16
from hotrow.cpu.runtime.pool cimport new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.seeds cimport read_seed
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

cdef struct Sequences:
    const int64_t* query_starts
    const int64_t* key_starts
    const int64_t* targets

cdef struct Worker:
    TileRunner runner
    char apart[2 * CPU_LINE]  # from the next one

cdef struct Diagonal:
    const Problem* problem
    Sequences sequences
    int64_t diagonal
    CellTask task
    const void* job
    Worker* workers

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")


cdef inline double _cost(const Problem* problem, const Cell* cell, Range keys) noexcept nogil:
    cdef double rows = max(cell.queries.stop - cell.queries.start, cell.keys.stop - cell.keys.start)
    return scores_in(problem, cell, keys) + ROW_COST * rows + CELL_COST


cdef inline double _steps_per_score(const Problem* problem) noexcept nogil:
    return <double>problem.heads * (problem.key_width + problem.value_width) / gemm.lanes


cdef inline Sequences _sequences(Plan plan) noexcept:
    return Sequences(plan.query_offsets.starts, plan.key_offsets.starts, plan.targets)


cdef inline Cell _whole_sequence(Sequences sequences, int64_t index) noexcept nogil:
    cdef int64_t query_start = sequences.query_starts[index], queries = sequences.query_starts[index + 1] - query_start
    cdef int64_t key_start = sequences.key_starts[index], keys = sequences.key_starts[index + 1] - key_start
    cdef Lengths lengths = Lengths(queries, keys, keys - sequences.targets[index] if sequences.targets else keys)
    return Cell(query_start, key_start, lengths, 0, Range(0, queries), Range(0, keys), -1, -1)


cdef inline Cell _cell(const Diagonal* run, Piece piece) noexcept nogil:
    cdef const Part* part = piece.part
    cdef int64_t heads = run.problem.heads
    cdef Cell cell = _whole_sequence(run.sequences, part.first)
    cell.head = piece.index
    cell.queries = nth_range(part.slice, run.problem.slice_rows, cell.lengths.queries)
    cell.keys = nth_range(part.slice - run.diagonal, run.problem.slice_rows, cell.lengths.keys)
    if part.slices > 1:
        cell.query_slot = part.slot * heads + cell.head
        cell.key_slot = cell.query_slot - run.diagonal * heads
    return cell


cdef inline bint _has_work(const Problem* problem, const Cell* cell) noexcept nogil:
    """Masked or not, a cell at an edge begins or ends some sums. A side without rows has one, empty, slice."""
    if (cell.queries.start and is_empty(cell.queries)) or (cell.keys.start and is_empty(cell.keys)):
        return False
    if cell.queries.start == 0 or cell.queries.stop == cell.lengths.queries:
        return True
    if cell.keys.start == 0 or cell.keys.stop == cell.lengths.keys:
        return True
    return not is_empty(queries_that_see(problem, cell, cell.queries, cell.keys))


cdef void _run_cell(const void* context, Piece piece, Piece following, int worker) noexcept nogil:
    cdef const Diagonal* run = <const Diagonal*>context
    cdef Cell cell = _cell(run, piece), next_cell
    cdef int64_t row_bytes = max(run.problem.k.first.cols, run.problem.v.first.cols) * run.problem.k.first.itemsize
    cdef int64_t next_rows = following.part.end - following.part.begin if following.part else 0
    cdef bint fetches = next_rows * row_bytes >= FEWEST_FETCHED_BYTES
    if fetches:
        next_cell = _cell(run, following)
    forget_wants(&run.workers[worker].runner)
    run.task(run.job, &cell, &next_cell if fetches else NULL, &run.workers[worker].runner, worker)


@cython.final
@cython.no_gc
cdef class Plan:
    cdef Heads describe(self, object array, int64_t rows, int64_t cols):
        cdef View whole
        array = view(array, &whole)
        if whole.dtype != self.dtype or whole.dtype > FLOAT16:
            raise TypeError("the operands of attention must all be float32, all bfloat16 or all float16")
        if whole.ndim != 3 or whole.shape[0] != rows or whole.shape[1] != self.problem.heads or whole.shape[2] != cols:
            expected = [rows, self.problem.heads, cols]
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
        cdef Diagonal run = Diagonal(&self.problem, _sequences(self), diagonal, task, job, <Worker*>self.workers.data)
        cdef double steps = _steps_per_score(&self.problem), cost
        cdef int64_t index, sweep
        cdef const Part* part
        cdef Cell cell
        cdef Range keys
        cdef bint needed
        # Heavy parts go first, and backwards, since a causal sequence's last slice has the most keys.
        for sweep in range(2):
            for index in range(self.parts.count):
                part = self.parts.items + (index if sweep else self.parts.count - 1 - index)
                if part.begin < part.end and 0 <= part.slice - diagonal < part.slices:
                    cell = _cell(&run, Piece(part, 0))
                    if whole_rows:
                        keys, needed = Range(0, cell.lengths.keys), not is_empty(cell.queries)
                    else:
                        keys, needed = cell.keys, self.problem.square or _has_work(&self.problem, &cell)
                    cost = _cost(&self.problem, &cell, keys)
                    if needed and (cost <= self.heavy_cost) == sweep:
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


cdef Offsets _longer_sides(Offsets queries, Offsets keys):
    """The offsets of sequences that each have the longer of two lengths."""
    if keys.count != queries.count:
        raise ValueError(f"kv_offsets must have {queries.count + 1} entries, as offsets has, not {keys.count + 1}")
    if max(queries.total, keys.total) > NO_WINDOW:  # a broadcast array can have that many rows
        raise MemoryError(f"cannot allocate a plan for {max(queries.total, keys.total):,} rows")
    cdef Offsets sides = Offsets.__new__(Offsets)
    sides.memory = new_block((queries.count + 1) * sizeof(int64_t))
    cdef int64_t* starts = <int64_t*>sides.memory.data
    cdef int64_t i
    starts[0] = 0
    for i in range(queries.count):
        starts[i + 1] = starts[i] + max(queries.starts[i + 1] - queries.starts[i], keys.starts[i + 1] - keys.starts[i])
    sides.starts, sides.count, sides.total = starts, queries.count, starts[queries.count]
    sides.longest = max(queries.longest, keys.longest)
    return sides


cdef Offsets _read_options(Plan plan, tuple given):
    """Returns the sides of the sequences' squares."""
    kv_offsets, num_targets, position_bias, time_bias, query_times, key_times, seed, window, dropout = given
    cdef Problem* problem = &plan.problem
    cdef AttentionOptions* options = &problem.options
    problem.square = kv_offsets is None and num_targets is None and window is None
    if kv_offsets is not None:
        plan.key_offsets = checked_offsets(kv_offsets, problem.k.first.rows, "kv_offsets")
    cdef Offsets sides = _longer_sides(plan.query_offsets, plan.key_offsets)
    if num_targets is not None:
        plan.targets = read_targets(num_targets, plan.key_offsets, plan.owners)
    if window is not None:
        options.window = min(<int64_t>window, NO_WINDOW)
    if position_bias is not None:
        options.position_bias = read_bias(position_bias, True, problem.heads, sides.longest, gemm, plan.owners)
    if time_bias is not None:
        options.time_bias = read_bias(time_bias, False, problem.heads, sides.longest, gemm, plan.owners)
        options.query_times = read_integers(query_times, "query_times", problem.total, plan.owners)
        options.key_times = read_integers(key_times, "key_times", problem.k.first.rows, plan.owners)
    options.dropout = dropout
    if options.window < 0 or not 0 <= options.dropout <= 1:
        raise ValueError(f"window must not be negative, and dropout must be from 0 to 1, not {window} and {dropout}")
    if options.dropout:
        options.seed = read_seed(seed)
    return sides


cdef Plan new_plan(object q, object k, object v, object offsets, bint causal, str activation, float scale,
                   tuple options):
    cdef Plan plan = Plan.__new__(Plan)
    cdef Problem* problem = &plan.problem
    cdef View queries
    q = view(q, &queries)
    if queries.ndim != 3 or v.ndim != 3:
        raise ValueError("the operands of attention must have the shape [total, heads, dim]")
    plan.owners, plan.dtype, problem.total, problem.heads = [], queries.dtype, queries.shape[0], queries.shape[1]
    cdef int64_t keys = v.shape[0] if options and options[0] is not None else problem.total
    problem.q, problem.k = plan.describe(q, problem.total, queries.shape[2]), plan.describe(k, keys, queries.shape[2])
    problem.v = plan.describe(v, keys, v.shape[2])
    problem.options.causal, problem.options.softmax, problem.options.scale = causal, activation == "softmax", scale
    problem.options.window, problem.square = NO_WINDOW, True
    problem.format = word_format(gemm, problem.q.first.dtype)
    problem.key_width = round_up(max(problem.k.first.cols, 1), gemm.lanes)
    problem.value_width = round_up(max(problem.v.first.cols, 1), gemm.lanes)

    plan.query_offsets = plan.key_offsets = checked_offsets(offsets, problem.total)
    cdef Offsets sides = _read_options(plan, options) if options else plan.query_offsets
    cdef double cost = 0
    cdef int64_t sequence
    cdef Cell whole
    for sequence in range(sides.count):
        whole = _whole_sequence(_sequences(plan), sequence)
        cost += _cost(problem, &whole, whole.keys)
    plan.team = team_size(cost * _steps_per_score(problem), VECTOR_STEPS_PER_THREAD)
    cost *= problem.heads
    plan.heavy_cost = cost / (LIGHT_CELLS_PER_THREAD * plan.team)
    problem.slice_rows = max(_slice_rows(problem, sides.longest, cost, plan.team), <int64_t>BLOCK)
    plan.parts = split_by_rows(sides, 1, problem.slice_rows)
    plan.slots, plan.most_slices = plan.parts.slots * problem.heads, ceil_div(sides.longest, problem.slice_rows)
    plan.runs = new_runs(plan.parts.count)
    plan.workers = new_block(plan.team * sizeof(Worker))
    for worker in range(plan.team):
        start_runner(&(<Worker*>plan.workers.data)[worker].runner, gemm, problem.format)
    return plan
