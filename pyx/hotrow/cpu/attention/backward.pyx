"""Attention's backward pass, which computes each block of scores again, once, and takes all three gradients from it.

A query's gradient is summed over the blocks of keys from last to first, and a key's over the blocks of queries from
first to last. Running a cut sequence's diagonals in turn keeps both orders, so its bits are those of an uncut one.
Between its cells, its float32 sums wait in memory of their own.
"""

from libc.stdint cimport int64_t

from hotrow.cpu.attention.blocks cimport score_columns, score_rows, strip_at
from hotrow.cpu.attention.plan cimport Cell, Heads, Plan, Problem, head_rows, new_plan, nth_range, scores_in
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport (
    TileRunner, Words, from_index, from_step, multiply, pace_fetching, pack_columns, pack_rows, start_runner, want,
)
from hotrow.cpu.kernels.activation cimport IDENTITY, ActivationKernels
from hotrow.cpu.kernels.attention cimport BLOCK, AttentionKernels, Scores, Softmax
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport FLOAT_WORDS, transposed
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div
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
    TileRunner runner
    Operands operands
    Sums sums
    float* scores
    float* grads
    float* words  # either of those two, narrowed
    float* mean_grads
    float* query_room
    float* key_room

cdef const GemmKernels* gemm = <const GemmKernels*>load_kernels("gemm")
cdef const ActivationKernels* activations = <const ActivationKernels*>load_kernels("activation")
cdef const AttentionKernels* kernels = <const AttentionKernels*>load_kernels("attention")


cdef inline int64_t _sums_floats(const Problem* problem) noexcept nogil:
    return problem.slice_rows * (2 * problem.key_width + problem.value_width)


cdef inline Sums _sums_at(const Problem* problem, float* memory) noexcept nogil:
    cdef int64_t size = problem.slice_rows * problem.key_width
    return Sums(memory, memory + size, memory + 2 * size)


cdef inline int64_t _scratch_floats(const Problem* problem) noexcept nogil:
    return BLOCK * (3 * BLOCK + 1 + 2 * (problem.key_width + problem.value_width)) + 2 * _sums_floats(problem)


cdef void _lay_out(const Job* job, const Cell* cell, int worker, Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef int64_t size = _sums_floats(problem)
    start_runner(&work.runner, gemm, problem.format)
    work.scores = job.scratch + worker * _scratch_floats(problem)
    work.grads = work.scores + BLOCK * BLOCK
    work.words = work.grads + BLOCK * BLOCK
    work.mean_grads = work.words + BLOCK * BLOCK
    work.query_room = work.mean_grads + BLOCK
    work.key_room = work.query_room + 2 * BLOCK * (problem.key_width + problem.value_width)
    if cell.key_slot < 0:
        work.sums = _sums_at(problem, work.key_room + size)
    else:
        work.sums = _sums_at(problem, job.slice_sums + cell.key_slot * size)
        work.sums.queries = job.slice_sums + cell.query_slot * size


cdef void _pack_keys(const Problem* problem, const Cell* cell, Work* work) noexcept nogil:
    cdef Matrix k = head_rows(&problem.k, cell, cell.keys)
    cdef Matrix v = head_rows(&problem.v, cell, cell.keys)
    cdef Sums room = _sums_at(problem, work.key_room)
    work.operands.k_by_dim = pack_rows(&work.runner, k, room.keys, problem.key_width)
    work.operands.v_by_dim = pack_rows(&work.runner, v, room.values, problem.value_width)
    if problem.format == FLOAT_WORDS:
        work.operands.k_by_key = Words(room.keys, 1, problem.key_width)
    else:
        work.operands.k_by_key = pack_columns(&work.runner, k, room.queries, problem.key_width)


cdef void _pack_queries(const Job* job, const Cell* cell, Range queries, Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef Matrix q = head_rows(&problem.q, cell, queries), out
    cdef Matrix grad = head_rows(&job.grad, cell, queries)
    cdef float* room = work.query_room
    work.operands.q_by_query = pack_columns(&work.runner, q, room, problem.key_width)
    work.operands.q_by_dim = pack_columns(&work.runner, transposed(q), room + BLOCK * problem.key_width, BLOCK)
    room += 2 * BLOCK * problem.key_width
    work.operands.grad_by_query = pack_columns(&work.runner, grad, room, problem.value_width)
    room += BLOCK * problem.value_width
    work.operands.grad_by_dim = pack_columns(&work.runner, transposed(grad), room, BLOCK)
    if problem.softmax:
        out = head_rows(&job.out, cell, queries)
        kernels.dot_rows(&grad, &out, work.mean_grads)


cdef inline float* _query_sums(const Problem* problem, const Cell* cell, Range queries, Work* work) noexcept nogil:
    return work.sums.queries + (queries.start - cell.queries.start) * problem.key_width


cdef void _add_strip(const Job* job, const Cell* cell, Range queries, int64_t first_key, Scores scores,
                     Work* work) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef TileRunner* runner = &work.runner
    cdef const Operands* operands = &work.operands
    cdef int64_t dim = problem.k.first.cols, value_dim = problem.v.first.cols
    cdef int64_t key = first_key - cell.keys.start, skipped = queries.stop - queries.start - scores.queries
    cdef bint keys_begun = first_key < queries.start if problem.causal else queries.start > 0
    cdef bint queries_begun = first_key != queries.start if problem.causal else first_key + BLOCK < cell.length
    cdef float* largest
    multiply(runner, from_index(operands.k_by_dim, key), scores.keys, from_index(operands.q_by_dim, skipped),
             scores.queries, dim, scores.data, BLOCK, False)
    multiply(runner, from_index(operands.v_by_dim, key), scores.keys, from_index(operands.grad_by_dim, skipped),
             scores.queries, value_dim, work.grads, BLOCK, False)
    if problem.softmax:
        largest = job.statistics + cell.head * problem.total + cell.start + queries.start + skipped
        kernels.softmax_backward(
            scores, work.grads, Softmax(largest, largest + problem.heads * problem.total), work.mean_grads + skipped
        )
    else:
        kernels.silu_backward(scores, work.grads)
    cdef Matrix rows = head_rows(&job.grad, cell, Range(queries.start + skipped, queries.stop))
    cdef float* sums = work.sums.values + key * problem.value_width
    if not kernels.masked_over_queries(&scores, scores.data, &rows, sums, problem.value_width, keys_begun):
        multiply(runner, score_rows(runner, scores, scores.data, work.words), scores.keys,
                 from_step(runner, operands.grad_by_query, skipped), value_dim, scores.queries,
                 sums, problem.value_width, keys_begun)
    rows = head_rows(&problem.q, cell, Range(queries.start + skipped, queries.stop))
    sums = work.sums.keys + key * problem.key_width
    if not kernels.masked_over_queries(&scores, work.grads, &rows, sums, problem.key_width, keys_begun):
        multiply(runner, score_rows(runner, scores, work.grads, work.words), scores.keys,
                 from_step(runner, operands.q_by_query, skipped), dim, scores.queries,
                 sums, problem.key_width, keys_begun)
    rows = head_rows(&problem.k, cell, Range(first_key, first_key + scores.keys))
    sums = _query_sums(problem, cell, queries, work) + skipped
    if not kernels.masked_over_keys(&scores, work.grads, &rows, sums, queries_begun):
        multiply(runner, from_step(runner, operands.k_by_key, key), dim,
                 score_columns(runner, scores, work.grads, work.words), scores.queries, scores.keys,
                 sums, BLOCK, queries_begun)


cdef void _store_rows(const Heads* target, const Cell* cell, const float* sums, int64_t width) noexcept nogil:
    cdef Matrix rows = head_rows(target, cell, cell.keys)
    activations.finish(sums, width, NULL, IDENTITY, &rows, NULL)


cdef void _look_ahead(const Job* job, const Cell* cell, const Cell* following, TileRunner* runner) noexcept nogil:
    cdef const Problem* problem = job.problem
    if cell.keys.start == 0:
        want(runner, head_rows(&job.grad_q, cell, cell.queries))
    if cell.queries.stop == cell.length:
        want(runner, head_rows(&job.grad_k, cell, cell.keys))
        want(runner, head_rows(&job.grad_v, cell, cell.keys))
    if following:
        want(runner, head_rows(&problem.k, following, following.keys))
        want(runner, head_rows(&problem.v, following, following.keys))
        want(runner, head_rows(&problem.q, following, following.queries))
        want(runner, head_rows(&job.grad, following, following.queries))
        if problem.softmax:
            want(runner, head_rows(&job.out, following, following.queries))
    cdef double scores = scores_in(problem, cell.queries, cell.keys)
    pace_fetching(runner, scores * (3 * problem.k.first.cols + 2 * problem.v.first.cols))


cdef void _add_cell(const void* context, const Cell* cell, const Cell* following, int worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Problem* problem = job.problem
    cdef Range queries = Range(0, cell.queries.start), left
    cdef int64_t seen, block
    cdef Scores scores
    cdef Matrix rows
    cdef Work work
    _lay_out(job, cell, worker, &work)
    _look_ahead(job, cell, following, &work.runner)
    _pack_keys(problem, cell, &work)
    while queries.stop < cell.queries.stop:
        queries = Range(queries.stop, min(queries.stop + BLOCK, cell.queries.stop))
        _pack_queries(job, cell, queries, &work)
        seen = min(cell.keys.stop, queries.stop) if problem.causal else cell.keys.stop
        for block in range(ceil_div(seen, BLOCK) - 1, cell.keys.start // BLOCK - 1, -1):
            left = nth_range(block, BLOCK, seen)
            while left.start < left.stop:
                scores = strip_at(problem, queries, left, work.scores)
                _add_strip(job, cell, queries, left.start, scores, &work)
                left.start += scores.keys
        if cell.keys.start == 0:
            rows = head_rows(&job.grad_q, cell, queries)
            kernels.store_transposed(_query_sums(problem, cell, queries, &work), NULL, &rows)
    if cell.queries.stop == cell.length:
        _store_rows(&job.grad_k, cell, work.sums.keys, problem.key_width)
        _store_rows(&job.grad_v, cell, work.sums.values, problem.value_width)


def jagged_attention_backward(grad, q, k, v, out, statistics, offsets, bint causal, str activation, float scale):
    cdef Plan plan = new_plan(q, k, v, offsets, causal, activation, scale)
    cdef const Problem* problem = &plan.problem
    cdef Block scratch = new_block(plan.team * _scratch_floats(problem) * sizeof(float))
    cdef Block slice_sums = new_block(plan.slots * _sums_floats(problem) * sizeof(float))
    cdef View saved
    statistics = contiguous(statistics, &saved)
    if problem.softmax and (saved.dtype != FLOAT32 or statistics.shape != (2, problem.heads, problem.total)):
        raise ValueError("the statistics are not those of this attention's forward pass")
    cdef int64_t value_dim = problem.v.first.cols
    cdef Job job = Job(
        problem, plan.describe(grad, value_dim), plan.describe(out if problem.softmax else grad, value_dim),
        problem.q, problem.k, problem.v, <float*>saved.data, <float*>scratch.data, <float*>slice_sums.data,
    )
    grads = plan.empty_like(q, &job.grad_q), plan.empty_like(k, &job.grad_k), plan.empty_like(v, &job.grad_v)
    cdef int64_t diagonal
    for diagonal in range(0 if causal else 1 - plan.most_slices, plan.most_slices):
        plan.run_diagonal(diagonal, False, _add_cell, &job)
    return grads
