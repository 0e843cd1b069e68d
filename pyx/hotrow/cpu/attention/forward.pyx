"""Attention's forward pass, a block of keys against a block of queries at a time.

Both products are computed transposed, scores as K Q^T and results as V^T weights, so that queries run along the lanes.
Tiles are then full for any head size, and the running softmax needs no reduction across a vector.
"""

from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.attention.biases cimport add_biases, has_biases
from hotrow.cpu.attention.blocks cimport STRIP, Strip, dropout_mask, score_columns, scores_of, take_strip
from hotrow.cpu.attention.plan cimport (
    Cell, Heads, Plan, Problem, is_empty, key_rows, keys_seen, new_plan, nth_range, queries_that_see, query_rows,
    scores_in,
)
from hotrow.cpu.attention.targets cimport add_own_biases, drop_own_weights, own_keys, own_scores, targets_among
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport (
    TileRunner, Words, from_index, from_step, multiply, pace_fetching, pack_columns, pack_rows, want,
)
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.attention_types cimport BLOCK, MOST_KEYS, Columns, Scores, Softmax
from hotrow.cpu.kernels.gemm_types cimport block_of, transposed
from hotrow.cpu.runtime.arrays cimport empty
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.views cimport Matrix


cdef struct Job:
    const Problem* problem
    Heads out
    float* statistics
    float* scratch

cdef struct Scratch:
    # For one block of keys
    float* scores
    float* weight_words  # and before those, the entries of the time bias
    float* keys
    float* values
    # For each block of the cell's queries
    float* queries  # [key_width, BLOCK]
    float* sums  # [value_width, BLOCK]
    Softmax running

cdef const AttentionKernels* kernels = <const AttentionKernels*>load_kernels("attention")


cdef inline int64_t _scratch_floats(const Problem* problem) noexcept nogil:
    return 2 * MOST_KEYS * BLOCK + (MOST_KEYS + problem.slice_rows) * (problem.key_width + problem.value_width + 2)


cdef inline Scratch _lay_out(const Problem* problem, float* memory) noexcept nogil:
    cdef Scratch scratch
    scratch.scores = memory
    scratch.weight_words = scratch.scores + MOST_KEYS * BLOCK
    scratch.keys = scratch.weight_words + MOST_KEYS * BLOCK
    scratch.values = scratch.keys + MOST_KEYS * problem.key_width
    scratch.queries = scratch.values + MOST_KEYS * problem.value_width
    scratch.sums = scratch.queries + problem.slice_rows * problem.key_width
    scratch.running.largest = scratch.sums + problem.slice_rows * problem.value_width
    scratch.running.total = scratch.running.largest + problem.slice_rows
    return scratch


cdef inline void _activate(const Problem* problem, const Scores* scores, int64_t query, bint first, float* sums,
                           const Scratch* scratch) noexcept nogil:
    """`query` is the first of `scores`, counted within the cell."""
    cdef Softmax running = Softmax(scratch.running.largest + query, scratch.running.total + query)
    if problem.options.softmax:
        kernels.softmax(scores, running, first, sums, problem.v.first.cols)
    else:
        kernels.silu(scores)


cdef inline void _add_strip(const Problem* problem, const Cell* cell, const Strip* strip, Words k, Words v,
                            const Scratch* scratch, TileRunner* runner) noexcept nogil:
    """`k` and `v` start at the strip's keys."""
    cdef Columns seen_by[MOST_KEYS]
    cdef Scores scores = scores_of(problem, cell, strip, scratch.scores, seen_by)
    cdef int64_t query = strip.queries.start - cell.queries.start, skipped = query % BLOCK, block = query - skipped
    cdef int64_t value_dim = problem.v.first.cols
    cdef float* sums = scratch.sums + block * problem.value_width + skipped
    cdef bint begun = strip.keys.start > 0 or not problem.square
    multiply(runner, k, scores.keys, Words(scratch.queries + block * problem.key_width + skipped, 1, BLOCK),
             scores.queries, problem.k.first.cols, scores.data, BLOCK, False)
    if has_biases(problem):
        add_biases(kernels, problem, cell, strip, &scores, <int32_t*>scratch.weight_words, False)
    _activate(problem, &scores, query, not begun, sums, scratch)
    if problem.options.dropout:
        kernels.drop(scores, scores.data, dropout_mask(problem, cell, strip), NULL)
    cdef Matrix values = key_rows(&problem.v, cell, strip.keys)
    if not kernels.masked_over_keys(&scores, scores.data, &values, sums, begun):
        multiply(runner, v, value_dim, score_columns(runner, scores, scores.data, scratch.weight_words),
                 scores.queries, scores.keys, sums, BLOCK, begun)


cdef void _attend_to_block(const Problem* problem, const Cell* cell, Range keys, const Scratch* scratch,
                           TileRunner* runner) noexcept nogil:
    cdef Range seeing = queries_that_see(problem, cell, cell.queries, keys), left
    if is_empty(seeing):
        return
    cdef Words k = pack_rows(runner, key_rows(&problem.k, cell, keys), scratch.keys, problem.key_width)
    cdef Words v = pack_columns(runner, key_rows(&problem.v, cell, keys), scratch.values, problem.value_width)
    cdef int64_t block, key
    cdef Strip strip
    for block in range(seeing.start // BLOCK, ceil_div(seeing.stop, BLOCK)):
        left = keys
        while take_strip(problem, cell, nth_range(block, BLOCK, cell.queries.stop), &left, &strip):
            key = strip.keys.start - keys.start
            _add_strip(problem, cell, &strip, from_index(k, key), from_step(runner, v, key), scratch, runner)


cdef void _attend_to_themselves(const Problem* problem, const Cell* cell, Range queries, const Scratch* scratch,
                                TileRunner* runner) noexcept nogil:
    """The targets among one block of queries."""
    cdef int64_t block = queries.start - cell.queries.start
    cdef float* sums = scratch.sums + block * problem.value_width
    cdef Columns seen_by
    cdef Words q = Words(scratch.queries + block * problem.key_width, 1, BLOCK)
    cdef Scores scores = own_scores(problem, cell, queries, q, scratch.scores, scratch.keys, &seen_by, runner)
    add_own_biases(kernels, problem, cell, queries, &scores)
    _activate(problem, &scores, block, False, sums, scratch)
    if problem.options.dropout:
        drop_own_weights(kernels, problem, cell, queries, scores.data)
    cdef Matrix values = key_rows(&problem.v, cell, own_keys(cell, targets_among(cell, queries)))
    kernels.add_own_values(sums, scores.data, seen_by.start, &values)


cdef void _clear_sums(const Problem* problem, const Cell* cell, const Scratch* scratch) noexcept nogil:
    cdef int64_t rows = round_up(cell.queries.stop - cell.queries.start, BLOCK), query
    memset(scratch.sums, 0, rows * problem.value_width * sizeof(float))
    for query in range(rows):
        scratch.running.largest[query], scratch.running.total[query] = -FLT_MAX, 0


cdef void _settle_masked_queries(const Problem* problem, const Cell* cell, const Scratch* scratch) noexcept nogil:
    """Only the first queries of a sequence can see no key. Their results are to be 0, and not 0 / 0."""
    cdef Range seeing = queries_that_see(problem, cell, cell.queries, Range(0, cell.lengths.keys))
    cdef int64_t query
    for query in range((cell.queries.stop if is_empty(seeing) else seeing.start) - cell.queries.start):
        scratch.running.total[query] = 1


cdef void _look_ahead(const Job* job, const Cell* cell, const Cell* following, TileRunner* runner) noexcept nogil:
    cdef const Problem* problem = job.problem
    want(runner, query_rows(&job.out, cell, cell.queries))
    if following:
        want(runner, query_rows(&problem.q, following, following.queries))
    if following and not is_empty(following.keys):
        want(runner, key_rows(&problem.k, following, following.keys))
        want(runner, key_rows(&problem.v, following, following.keys))
    cdef int64_t steps = problem.k.first.cols + problem.v.first.cols
    if runner.wanted_bytes:
        pace_fetching(runner, steps * scores_in(problem, cell, Range(0, cell.lengths.keys)))


cdef void _attend(const void* context, const Cell* cell, const Cell* following, TileRunner* runner,
                  int worker) noexcept nogil:
    """The cell's queries against all the keys that they see."""
    cdef const Job* job = <const Job*>context
    cdef const Problem* problem = job.problem
    cdef Scratch scratch = _lay_out(problem, job.scratch + worker * _scratch_floats(problem))
    cdef int64_t count = cell.queries.stop - cell.queries.start, index, block
    cdef Range seen = keys_seen(problem, cell, cell.queries), targets = targets_among(cell, cell.queries)
    seen.stop = min(round_up(seen.stop, STRIP), cell.lengths.history)
    cdef Matrix q = query_rows(&problem.q, cell, cell.queries), out = query_rows(&job.out, cell, cell.queries), rows
    cdef float* totals
    cdef float* statistics
    _look_ahead(job, cell, following, runner)
    for index in range(ceil_div(count, BLOCK)):
        block = index * BLOCK
        rows = block_of(&q, block, min(count - block, <int64_t>BLOCK), 0, q.cols)
        pack_columns(runner, transposed(rows), scratch.queries + block * problem.key_width, BLOCK)
    if not problem.square:
        _clear_sums(problem, cell, &scratch)
    for index in range(seen.start // MOST_KEYS, ceil_div(seen.stop, MOST_KEYS)):
        _attend_to_block(problem, cell, nth_range(index, MOST_KEYS, seen.stop), &scratch, runner)
    for index in range(targets.start // BLOCK, 0 if is_empty(targets) else ceil_div(targets.stop, BLOCK)):
        _attend_to_themselves(problem, cell, nth_range(index, BLOCK, targets.stop), &scratch, runner)
    if not problem.square:
        _settle_masked_queries(problem, cell, &scratch)
    for index in range(ceil_div(count, BLOCK)):
        block = index * BLOCK
        rows = block_of(&out, block, min(count - block, <int64_t>BLOCK), 0, out.cols)
        totals = scratch.running.total + block if problem.options.softmax else NULL
        kernels.store_transposed(scratch.sums + block * problem.value_width, totals, &rows)
    if problem.options.softmax:
        statistics = job.statistics + cell.head * problem.total + cell.query_start + cell.queries.start
        memcpy(statistics, scratch.running.largest, count * sizeof(float))
        memcpy(statistics + problem.heads * problem.total, scratch.running.total, count * sizeof(float))


def jagged_attention(q, k, v, offsets, bint causal, str activation, float scale, *options):
    cdef Plan plan = new_plan(q, k, v, offsets, causal, activation, scale, options)
    cdef const Problem* problem = &plan.problem
    cdef Block scratch = new_block(plan.team * _scratch_floats(problem) * sizeof(float))
    cdef Job job = Job(problem, problem.v, NULL, <float*>scratch.data)
    cdef int64_t[3] shape = [2 if problem.options.softmax else 0, problem.heads, problem.total]
    job.out.first.rows = problem.total
    out = plan.empty_like(v, &job.out)
    statistics = empty(q, 3, shape, FLOAT32, <char**>&job.statistics)
    plan.run_diagonal(0, True, _attend, &job)
    return out, statistics
