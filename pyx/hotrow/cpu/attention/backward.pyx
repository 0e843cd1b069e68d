"""Attention's backward pass, which computes each block of scores again, once, and takes all three gradients from it.

A query's gradient is summed over the blocks of keys from last to first, and a key's over the blocks of queries from
first to last. Running a cut sequence's diagonals in turn keeps both orders, so its bits are those of an uncut one.
Between its cells, its float32 sums wait in memory of their own.
"""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from hotrow.cpu.attention.bias_gradients cimport (
    BiasSums, add_position_gradient, add_time_gradient, bias_gradient, new_bias_sums,
)
from hotrow.cpu.attention.biases cimport add_biases, has_biases
from hotrow.cpu.attention.blocks cimport Strip, dropout_mask, score_columns, score_rows, scores_of, take_strip
from hotrow.cpu.attention.plan cimport (
    Cell, Heads, Plan, Problem, is_empty, key_rows, keys_seen, new_plan, nth_range, overlap, queries_that_see,
    query_rows, scores_in,
)
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport (
    TileRunner, Words, from_index, from_step, multiply, pace_fetching, pack_columns, pack_rows, want,
)
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.attention_types cimport BLOCK, Columns, Scores, Softmax, TimeTerms
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, transposed
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.runtime.views cimport Matrix, View


cdef struct Job:
    const Problem* problem
    Heads grad
    Heads out
    Heads grad_q
    Heads grad_k
    Heads grad_v
    float* statistics
    float* scratch
    float* slice_sums
    BiasSums position_sums
    BiasSums time_sums

cdef struct Sums:
    # The gradients of one slice of one head.
    float* queries  # [key_width, BLOCK] for each block
    float* keys  # [slice_rows, key_width]
    float* values  # [slice_rows, value_width]

cdef struct Operands:
    # Each is named after what its products sum over: the head's dimensions, the keys or the queries.
    Words k_by_dim
    Words k_by_key
    Words v_by_dim
    Words q_by_dim
    Words q_by_query
    Words grad_by_dim
    Words grad_by_query

cdef struct Work:
    int worker
    TileRunner* runner
    Operands operands
    Sums sums
    float* scores
    float* grads
    float* words  # either of those two, narrowed; and before that, dropout's factors
    int32_t* time_entries
    float* mean_grads
    float* query_room
    float* key_room

cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const AttentionKernels* kernels = <const AttentionKernels*>load_kernels("attention")


cdef inline int64_t _sums_floats(const Problem* problem) noexcept nogil:
    return problem.slice_rows * (2 * problem.key_width + problem.value_width)


cdef inline Sums _sums_at(const Problem* problem, float* memory) noexcept nogil:
    cdef int64_t size = problem.slice_rows * problem.key_width
    return Sums(memory, memory + size, memory + 2 * size)


cdef inline int64_t _scratch_floats(const Problem* problem) noexcept nogil:
    return BLOCK * (4 * BLOCK + 1 + 2 * (problem.key_width + problem.value_width)) + 2 * _sums_floats(problem)


cdef void _lay_out(const Job* job, const Cell* cell, TileRunner* runner, int worker, Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef int64_t size = _sums_floats(problem)
    work.worker, work.runner = worker, runner
    work.scores = job.scratch + worker * _scratch_floats(problem)
    work.grads = work.scores + BLOCK * BLOCK
    work.words = work.grads + BLOCK * BLOCK
    work.time_entries = <int32_t*>(work.words + BLOCK * BLOCK)
    work.mean_grads = work.words + 2 * BLOCK * BLOCK
    work.query_room = work.mean_grads + BLOCK
    work.key_room = work.query_room + 2 * BLOCK * (problem.key_width + problem.value_width)
    if cell.key_slot < 0:
        work.sums = _sums_at(problem, work.key_room + size)
    else:
        work.sums = _sums_at(problem, job.slice_sums + cell.key_slot * size)
        work.sums.queries = job.slice_sums + cell.query_slot * size


cdef void _pack_keys(const Problem* problem, const Cell* cell, Range keys, Work* work) noexcept nogil:
    cdef Matrix k = key_rows(&problem.k, cell, keys)
    cdef Matrix v = key_rows(&problem.v, cell, keys)
    cdef Sums room = _sums_at(problem, work.key_room)
    work.operands.k_by_dim = pack_rows(work.runner, k, room.keys, problem.key_width)
    work.operands.v_by_dim = pack_rows(work.runner, v, room.values, problem.value_width)
    if problem.format == FLOAT_WORDS:
        work.operands.k_by_key = Words(room.keys, 1, problem.key_width)
    else:
        work.operands.k_by_key = pack_columns(work.runner, k, room.queries, problem.key_width)


cdef void _pack_queries(const Job* job, const Cell* cell, Range queries, Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef Matrix q = query_rows(&problem.q, cell, queries), out
    cdef Matrix grad = query_rows(&job.grad, cell, queries)
    cdef float* room = work.query_room
    work.operands.q_by_query = pack_columns(work.runner, q, room, problem.key_width)
    work.operands.q_by_dim = pack_columns(work.runner, transposed(q), room + BLOCK * problem.key_width, BLOCK)
    room += 2 * BLOCK * problem.key_width
    work.operands.grad_by_query = pack_columns(work.runner, grad, room, problem.value_width)
    room += BLOCK * problem.value_width
    work.operands.grad_by_dim = pack_columns(work.runner, transposed(grad), room, BLOCK)
    if problem.options.softmax:
        out = query_rows(&job.out, cell, queries)
        kernels.dot_rows(&grad, &out, work.mean_grads)


cdef inline float* _query_sums(const Problem* problem, const Cell* cell, Range queries, Work* work) noexcept nogil:
    return work.sums.queries + (queries.start - cell.queries.start) * problem.key_width


cdef inline void _differentiate(const Job* job, const Cell* cell, const Strip* strip, Scores* scores,
                                Work* work) noexcept nogil:
    """Turns the scores into weights, and the weights' gradients into those of q . k."""
    cdef const Problem* problem = job.problem
    cdef TimeTerms times
    cdef float* largest
    if has_biases(problem):
        times = add_biases(kernels, problem, cell, strip, scores, work.time_entries, job.time_sums.sums != NULL)
    if problem.options.dropout:
        kernels.drop(scores[0], work.grads, dropout_mask(problem, cell, strip), work.words)
    if problem.options.softmax:
        largest = job.statistics + cell.head * problem.total + cell.query_start + strip.queries.start
        kernels.softmax_backward(scores, work.grads, Softmax(largest, largest + problem.heads * problem.total),
                                 work.mean_grads + strip.queries.start % BLOCK)
    else:
        kernels.silu_backward(scores, work.grads)
    if problem.options.dropout:
        kernels.scale_block(scores[0], scores.data, work.words)
    if job.position_sums.sums:
        add_position_gradient(kernels, &job.position_sums, cell, strip, scores[0], work.grads, work.worker)
    if job.time_sums.sums:
        add_time_gradient(kernels, &job.time_sums, cell, &times, scores[0], work.grads, work.worker)
    if scores.scale != problem.options.scale:  # the gradients are those of the biased scores
        scores.scale = problem.options.scale
        kernels.scale_block(scores[0], work.grads, NULL)


cdef void _add_strip(const Job* job, const Cell* cell, Range queries, const Strip* strip, Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef TileRunner* runner = work.runner
    cdef const Operands* operands = &work.operands
    cdef Columns seen_by[BLOCK]
    cdef Scores scores = scores_of(problem, cell, strip, work.scores, seen_by)
    cdef int64_t dim = problem.k.first.cols, value_dim = problem.v.first.cols, first_key = strip.keys.start
    cdef int64_t key = first_key - cell.keys.start, skipped = strip.queries.start - queries.start
    cdef bint keys_begun = True, queries_begun = True
    if problem.square and problem.options.causal:
        keys_begun, queries_begun = first_key < queries.start, first_key != queries.start
    elif problem.square:
        keys_begun, queries_begun = queries.start > 0, first_key + BLOCK < cell.lengths.keys
    multiply(runner, from_index(operands.k_by_dim, key), scores.keys, from_index(operands.q_by_dim, skipped),
             scores.queries, dim, scores.data, BLOCK, False)
    multiply(runner, from_index(operands.v_by_dim, key), scores.keys, from_index(operands.grad_by_dim, skipped),
             scores.queries, value_dim, work.grads, BLOCK, False)
    _differentiate(job, cell, strip, &scores, work)
    cdef Matrix rows = query_rows(&job.grad, cell, strip.queries)
    cdef float* sums = work.sums.values + key * problem.value_width
    if not kernels.masked_over_queries(&scores, scores.data, &rows, sums, problem.value_width, keys_begun):
        multiply(runner, score_rows(runner, scores, scores.data, work.words), scores.keys,
                 from_step(runner, operands.grad_by_query, skipped), value_dim, scores.queries,
                 sums, problem.value_width, keys_begun)
    rows = query_rows(&problem.q, cell, strip.queries)
    sums = work.sums.keys + key * problem.key_width
    if not kernels.masked_over_queries(&scores, work.grads, &rows, sums, problem.key_width, keys_begun):
        multiply(runner, score_rows(runner, scores, work.grads, work.words), scores.keys,
                 from_step(runner, operands.q_by_query, skipped), dim, scores.queries,
                 sums, problem.key_width, keys_begun)
    rows = key_rows(&problem.k, cell, strip.keys)
    sums = _query_sums(problem, cell, queries, work) + skipped
    if not kernels.masked_over_keys(&scores, work.grads, &rows, sums, queries_begun):
        multiply(runner, from_step(runner, operands.k_by_key, key), dim,
                 score_columns(runner, scores, work.grads, work.words), scores.queries, scores.keys,
                 sums, BLOCK, queries_begun)


cdef void _store_rows(const Heads* target, const Cell* cell, const float* sums, int64_t width) noexcept nogil:
    cdef Matrix rows = key_rows(target, cell, cell.keys)
    activations.finish(sums, width, NULL, IDENTITY, &rows, NULL)


cdef void _look_ahead(const Job* job, const Cell* cell, const Cell* following, TileRunner* runner) noexcept nogil:
    cdef const Problem* problem = job.problem
    if cell.keys.start == 0:
        want(runner, query_rows(&job.grad_q, cell, cell.queries))
    if cell.queries.stop == cell.lengths.queries:
        want(runner, key_rows(&job.grad_k, cell, cell.keys))
        want(runner, key_rows(&job.grad_v, cell, cell.keys))
    if following:
        want(runner, key_rows(&problem.k, following, following.keys))
        want(runner, key_rows(&problem.v, following, following.keys))
        want(runner, query_rows(&problem.q, following, following.queries))
        want(runner, query_rows(&job.grad, following, following.queries))
        if problem.options.softmax:
            want(runner, query_rows(&job.out, following, following.queries))
    cdef int64_t steps = 3 * problem.k.first.cols + 2 * problem.v.first.cols
    if runner.wanted_bytes:
        pace_fetching(runner, steps * scores_in(problem, cell, cell.keys))


cdef void _clear_new_sums(const Problem* problem, const Cell* cell, Sums sums) noexcept nogil:
    cdef int64_t queries = round_up(cell.queries.stop - cell.queries.start, BLOCK)
    cdef int64_t keys = cell.keys.stop - cell.keys.start
    if cell.keys.stop == cell.lengths.keys:
        memset(sums.queries, 0, queries * problem.key_width * sizeof(float))
    if cell.queries.start == 0:
        memset(sums.keys, 0, keys * problem.key_width * sizeof(float))
        memset(sums.values, 0, keys * problem.value_width * sizeof(float))


cdef inline void _add_queries(const Job* job, const Cell* cell, Range queries, Work* work) noexcept nogil:
    """One block of queries against the cell's keys."""
    cdef Range seen = overlap(keys_seen(job.problem, cell, queries), cell.keys.start, cell.keys.stop), left
    cdef int64_t block
    cdef Strip strip
    _pack_queries(job, cell, queries, work)
    for block in range(ceil_div(seen.stop, BLOCK) - 1, seen.start // BLOCK - 1, -1):
        left = nth_range(block, BLOCK, cell.keys.stop)
        while take_strip(job.problem, cell, queries, &left, &strip):
            _add_strip(job, cell, queries, &strip, work)


cdef void _add_cell(const void* context, const Cell* cell, const Cell* following, TileRunner* runner,
                    int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Problem* problem = job.problem
    cdef Range queries = Range(0, cell.queries.start), seeing = queries_that_see(problem, cell, cell.queries, cell.keys)
    cdef Matrix rows
    cdef Work work
    _lay_out(job, cell, runner, worker, &work)
    _look_ahead(job, cell, following, work.runner)
    if not problem.square:
        _clear_new_sums(problem, cell, work.sums)
    _pack_keys(problem, cell, Range(cell.keys.start, cell.keys.start if is_empty(seeing) else cell.keys.stop), &work)
    while queries.stop < cell.queries.stop:
        queries = Range(queries.stop, min(queries.stop + BLOCK, cell.queries.stop))
        if not is_empty(overlap(queries, seeing.start, seeing.stop)):
            _add_queries(job, cell, queries, &work)
        if cell.keys.start == 0:
            rows = query_rows(&job.grad_q, cell, queries)
            kernels.store_transposed(_query_sums(problem, cell, queries, &work), NULL, &rows)
    if cell.queries.stop == cell.lengths.queries:
        _store_rows(&job.grad_k, cell, work.sums.keys, problem.key_width)
        _store_rows(&job.grad_v, cell, work.sums.values, problem.value_width)


def jagged_attention_backward(grad, q, k, v, out, statistics, offsets, bint causal, str activation, float scale):
    return jagged_attention_with_options_backward(
        grad, q, k, v, out, statistics, offsets, causal, activation, scale, False
    )[:3]


def jagged_attention_with_options_backward(grad, q, k, v, out, statistics, offsets, bint causal, str activation,
                                           float scale, bint with_biases, *options):
    cdef Plan plan = new_plan(q, k, v, offsets, causal, activation, scale, options)
    cdef const Problem* problem = &plan.problem
    cdef Block scratch = new_block(plan.team * _scratch_floats(problem) * sizeof(float))
    cdef Block slice_sums = new_block(plan.slots * _sums_floats(problem) * sizeof(float))
    cdef View saved
    statistics = contiguous(statistics, &saved)
    if problem.options.softmax and (saved.dtype != FLOAT32 or statistics.shape != (2, problem.heads, problem.total)):
        raise ValueError("the statistics are not those of this attention's forward pass")
    cdef int64_t value_dim = problem.v.first.cols
    cdef Job job = Job(
        problem, plan.describe(grad, problem.total, value_dim),
        plan.describe(out if problem.options.softmax else grad, problem.total, value_dim),
        problem.q, problem.k, problem.v, <float*>saved.data, <float*>scratch.data, <float*>slice_sums.data,
        new_bias_sums(plan, problem.options.position_bias, with_biases),
        new_bias_sums(plan, problem.options.time_bias, with_biases),
    )
    grads = plan.empty_like(q, &job.grad_q), plan.empty_like(k, &job.grad_k), plan.empty_like(v, &job.grad_v)
    cdef int64_t diagonal
    for diagonal in range(0 if causal and problem.square else 1 - plan.most_slices, plan.most_slices):
        plan.run_diagonal(diagonal, False, _add_cell, &job)
    position_bias, time_bias = options[2:4] or (None, None)
    return grads + (
        bias_gradient(&job.position_sums, position_bias, True, plan.team),
        bias_gradient(&job.time_sums, time_bias, False, plan.team),
    )
