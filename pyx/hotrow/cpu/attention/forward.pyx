"""Attention's forward pass, a block of keys against a block of queries at a time.

Both products are computed transposed, scores as K Q^T and results as V^T weights, so that queries run along the lanes.
Tiles are then full for any head size, and the running softmax needs no reduction across a vector.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hotrow.cpu.attention.blocks cimport score_columns, strip_at
from hotrow.cpu.attention.plan cimport Cell, Heads, Plan, Problem, head_rows, keys_seen, new_plan, nth_range, scores_in
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport (
    TileRunner, Words, from_index, from_step, multiply, pace_fetching, pack_columns, pack_rows, start_runner, want,
)
from hotrow.cpu.kernels.attention cimport BLOCK, AttentionKernels, Scores, Softmax
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport block_of, transposed
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.views cimport Matrix


cdef enum:
    KEY_BLOCK = 2 * BLOCK  # fewer rescalings and longer sums, while the scores still fit in L1

cdef struct Job:
    const Problem* problem
    Heads out
    float* statistics
    float* scratch

cdef struct Scratch:
    # For one block of keys
    float* scores
    float* weight_words
    float* keys
    float* values
    # For each block of the cell's queries
    float* queries  # [key_width, BLOCK]
    float* sums  # [value_width, BLOCK]
    Softmax running

cdef const GemmKernels* gemm = <const GemmKernels*>load_kernels("gemm")
cdef const AttentionKernels* kernels = <const AttentionKernels*>load_kernels("attention")


cdef inline int64_t _scratch_floats(const Problem* problem) noexcept nogil:
    return 2 * KEY_BLOCK * BLOCK + (KEY_BLOCK + problem.slice_rows) * (problem.key_width + problem.value_width + 2)


cdef inline Scratch _lay_out(const Problem* problem, float* memory) noexcept nogil:
    cdef Scratch scratch
    scratch.scores = memory
    scratch.weight_words = scratch.scores + KEY_BLOCK * BLOCK
    scratch.keys = scratch.weight_words + KEY_BLOCK * BLOCK
    scratch.values = scratch.keys + KEY_BLOCK * problem.key_width
    scratch.queries = scratch.values + KEY_BLOCK * problem.value_width
    scratch.sums = scratch.queries + problem.slice_rows * problem.key_width
    scratch.running.largest = scratch.sums + problem.slice_rows * problem.value_width
    scratch.running.total = scratch.running.largest + problem.slice_rows
    return scratch


cdef void _attend_to_block(const Problem* problem, const Cell* cell, Range keys, const Scratch* scratch,
                           TileRunner* runner) noexcept nogil:
    cdef int64_t dim = problem.k.first.cols, value_dim = problem.v.first.cols
    cdef Words k = pack_rows(runner, head_rows(&problem.k, cell, keys), scratch.keys, problem.key_width)
    cdef Words v = pack_columns(
        runner, head_rows(&problem.v, cell, keys), scratch.values, problem.value_width
    )
    cdef Range queries = Range(0, max(cell.queries.start, keys.start if problem.causal else 0)), left
    cdef int64_t block, skipped
    cdef Scores scores
    cdef Softmax running
    cdef Matrix values
    cdef float* sums
    while queries.stop < cell.queries.stop:
        queries = Range(queries.stop, min(queries.stop + BLOCK, cell.queries.stop))
        block = queries.start - cell.queries.start
        left = Range(keys.start, min(keys.stop, queries.stop) if problem.causal else keys.stop)
        while left.start < left.stop:
            scores = strip_at(problem, queries, left, scratch.scores)
            skipped = queries.stop - queries.start - scores.queries
            sums = scratch.sums + block * problem.value_width + skipped
            multiply(runner, from_index(k, left.start - keys.start), scores.keys,
                     Words(scratch.queries + block * problem.key_width + skipped, 1, BLOCK), scores.queries, dim,
                     scores.data, BLOCK, False)
            if problem.softmax:
                running = Softmax(scratch.running.largest + block + skipped, scratch.running.total + block + skipped)
                kernels.softmax(scores, running, left.start == 0, sums, value_dim)
            else:
                kernels.silu(scores)
            values = head_rows(&problem.v, cell, left)
            if not kernels.masked_over_keys(&scores, scores.data, &values, sums, left.start > 0):
                multiply(runner, from_step(runner, v, left.start - keys.start), value_dim,
                         score_columns(runner, scores, scores.data, scratch.weight_words), scores.queries,
                         scores.keys, sums, BLOCK, left.start > 0)
            left.start += scores.keys


cdef void _look_ahead(const Job* job, const Cell* cell, const Cell* following, TileRunner* runner) noexcept nogil:
    cdef const Problem* problem = job.problem
    want(runner, head_rows(&job.out, cell, cell.queries))
    if following:
        want(runner, head_rows(&problem.q, following, following.queries))
        want(runner, head_rows(&problem.k, following, following.keys))
        want(runner, head_rows(&problem.v, following, following.keys))
    cdef double scores = scores_in(problem, cell.queries, keys_seen(problem, cell))
    pace_fetching(runner, scores * (problem.k.first.cols + problem.v.first.cols))


cdef void _attend(const void* context, const Cell* cell, const Cell* following, int worker) noexcept nogil:
    """The cell's queries against all the keys that they see."""
    cdef const Job* job = <const Job*>context
    cdef const Problem* problem = job.problem
    cdef Scratch scratch = _lay_out(problem, job.scratch + worker * _scratch_floats(problem))
    cdef int64_t count = cell.queries.stop - cell.queries.start, seen = keys_seen(problem, cell).stop, index, block
    cdef Matrix q = head_rows(&problem.q, cell, cell.queries), out = head_rows(&job.out, cell, cell.queries), rows
    cdef TileRunner runner
    cdef float* totals
    cdef float* statistics
    start_runner(&runner, gemm, problem.format)
    _look_ahead(job, cell, following, &runner)
    for index in range(ceil_div(count, BLOCK)):
        block = index * BLOCK
        rows = block_of(&q, block, min(count - block, <int64_t>BLOCK), 0, q.cols)
        pack_columns(&runner, transposed(rows), scratch.queries + block * problem.key_width, BLOCK)
    for index in range(ceil_div(seen, KEY_BLOCK)):
        _attend_to_block(problem, cell, nth_range(index, KEY_BLOCK, seen), &scratch, &runner)
    for index in range(ceil_div(count, BLOCK)):
        block = index * BLOCK
        rows = block_of(&out, block, min(count - block, <int64_t>BLOCK), 0, out.cols)
        totals = scratch.running.total + block if problem.softmax else NULL
        kernels.store_transposed(scratch.sums + block * problem.value_width, totals, &rows)
    if problem.softmax:
        statistics = job.statistics + cell.head * problem.total + cell.start + cell.queries.start
        memcpy(statistics, scratch.running.largest, count * sizeof(float))
        memcpy(statistics + problem.heads * problem.total, scratch.running.total, count * sizeof(float))


def jagged_attention(q, k, v, offsets, bint causal, str activation, float scale):
    cdef Plan plan = new_plan(q, k, v, offsets, causal, activation, scale)
    cdef const Problem* problem = &plan.problem
    cdef Block scratch = new_block(plan.team * _scratch_floats(problem) * sizeof(float))
    cdef Job job = Job(problem, problem.v, NULL, <float*>scratch.data)
    cdef int64_t[3] shape = [2 if problem.softmax else 0, problem.heads, problem.total]
    out = plan.empty_like(v, &job.out)
    statistics = empty(q, 3, shape, FLOAT32, <char**>&job.statistics)
    plan.run_diagonal(0, True, _attend, &job)
    return out, statistics
