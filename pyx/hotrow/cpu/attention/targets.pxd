"""A target's score with its own key, which no other query sees.

Those scores lie on a diagonal, so in strips nearly all would be masked. The forward pass lines them up instead, as if
they were of one key. They have the bits that the backward pass finds in its strips.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.attention.blocks cimport QUERY_STEP, Strip, dropout_mask
from hotrow.cpu.attention.plan cimport Cell, Problem, key_rows, nth_range, overlap
from hotrow.cpu.dense.blocking cimport Range
from hotrow.cpu.dense.tile_runner cimport TileRunner, Words, from_index, multiply
from hotrow.cpu.dense.unblocked_product cimport left_operand
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.attention_rules cimport AttentionOptions, position_entry, query_position, time_entry
from hotrow.cpu.kernels.attention_types cimport BLOCK, Columns, PositionTerms, Scores
from hotrow.cpu.runtime.rounding cimport ceil_div


cdef inline Range targets_among(const Cell* cell, Range queries) noexcept nogil:
    return overlap(queries, cell.lengths.history - query_position(cell.lengths, 0), queries.stop)


cdef inline Range own_keys(const Cell* cell, Range targets) noexcept nogil:
    return Range(query_position(cell.lengths, targets.start), query_position(cell.lengths, targets.stop))


cdef inline Scores own_scores(const Problem* problem, const Cell* cell, Range queries, Words q, float* room,
                              float* key_room, Columns* seen_by, TileRunner* runner) noexcept nogil:
    """For one block of `queries`, which `q` holds. `room` has 1 + QUERY_STEP rows of scores."""
    cdef Range targets = targets_among(cell, queries), run
    cdef int64_t step, first, query
    cdef Words k
    memset(room, 0, BLOCK * sizeof(float))
    for step in range(targets.start // QUERY_STEP, ceil_div(targets.stop, QUERY_STEP)):
        first, run = step * QUERY_STEP, overlap(nth_range(step, QUERY_STEP, targets.stop), targets.start, targets.stop)
        k = left_operand(runner, key_rows(&problem.k, cell, own_keys(cell, run)), key_room)
        multiply(runner, k, run.stop - run.start, from_index(q, first - queries.start), run.stop - first,
                 problem.k.first.cols, room + BLOCK, QUERY_STEP, False)
        for query in range(run.start, run.stop):
            room[query - queries.start] = room[BLOCK + (query - run.start) * QUERY_STEP + query - first]
    seen_by[0] = Columns(targets.start - queries.start, targets.stop - queries.start)
    return Scores(room, 1, queries.stop - queries.start, 0, seen_by, problem.options.scale)


cdef inline void add_own_biases(const AttentionKernels* kernels, const Problem* problem, const Cell* cell,
                                Range queries, Scores* scores) noexcept nogil:
    """Against one key, a term for each diagonal is a term for each query."""
    cdef const AttentionOptions* options = &problem.options
    cdef const float* bias
    cdef float terms[BLOCK]
    cdef int64_t query, time
    if options.position_bias.entries:
        bias = options.position_bias.entries + cell.head * options.position_bias.head_stride
        for query in range(BLOCK):
            terms[query] = bias[position_entry(options.position_bias.count, 0)]
        kernels.add_position_bias(scores[0], PositionTerms(&terms[0], NULL, scores.queries))
        scores.scale = 1
    if options.time_bias.entries:
        bias = options.time_bias.entries + cell.head * options.time_bias.head_stride
        memset(terms, 0, sizeof(terms))
        for query in range(targets_among(cell, queries).start, queries.stop):
            time = options.key_times[cell.key_start + query_position(cell.lengths, query)]
            terms[query - queries.start] = bias[
                time_entry(options.time_bias.count, options.query_times[cell.query_start + query], time)
            ]
        kernels.add_position_bias(scores[0], PositionTerms(&terms[0], NULL, scores.queries))
        scores.scale = 1


cdef inline void drop_own_weights(const AttentionKernels* kernels, const Problem* problem, const Cell* cell,
                                  Range queries, float* weights) noexcept nogil:
    """One at a time, since each has a row of its own in the mask."""
    cdef float lanes[QUERY_STEP]
    cdef Strip strip
    cdef int64_t query
    memset(lanes, 0, sizeof(lanes))
    for query in range(targets_among(cell, queries).start, queries.stop):
        strip = Strip(own_keys(cell, Range(query, query + 1)), Range(query, query + 1), False)
        lanes[0] = weights[query - queries.start]
        kernels.drop(Scores(NULL, 1, 1, 0, NULL, 1), lanes, dropout_mask(problem, cell, &strip), NULL)
        weights[query - queries.start] = lanes[0]
