"""Adds the position and time biases to a strip of scores."""

from libc.stdint cimport int32_t, int64_t

from hotrow.cpu.attention.blocks cimport QUERY_STEP, Strip
from hotrow.cpu.attention.plan cimport Cell, Problem
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.attention_rules cimport AttentionOptions, capped_position, position_entry, query_position
from hotrow.cpu.kernels.attention_types cimport BLOCK, MOST_KEYS, PositionTerms, Scores, TimeTerms
from hotrow.cpu.runtime.rounding cimport clamp, round_up


cdef enum:
    POSITION_FLOATS = 2 * MOST_KEYS + BLOCK + QUERY_STEP


cdef inline bint has_biases(const Problem* problem) noexcept nogil:
    return problem.options.position_bias.entries != NULL or problem.options.time_bias.entries != NULL


cdef inline PositionTerms position_terms(const Cell* cell, const Strip* strip, float* room) noexcept nogil:
    """`room` has POSITION_FLOATS."""
    cdef int64_t first_target = cell.lengths.history - query_position(cell.lengths, strip.queries.start)
    return PositionTerms(room + 2 * MOST_KEYS, room, clamp(first_target, 0, strip.queries.stop - strip.queries.start))


cdef inline int64_t diagonal_entry(int64_t entries, const Cell* cell, const Strip* strip,
                                   int64_t diagonal) noexcept nogil:
    return position_entry(entries, strip.keys.start - query_position(cell.lengths, strip.queries.start) - diagonal)


cdef inline int64_t target_entry(int64_t entries, const Cell* cell, const Strip* strip, int64_t key) noexcept nogil:
    return position_entry(entries, capped_position(cell.lengths, strip.keys.start + key) - cell.lengths.history)


cdef inline TimeTerms add_biases(const AttentionKernels* kernels, const Problem* problem, const Cell* cell,
                                 const Strip* strip, Scores* scores, int32_t* entries_read,
                                 bint keeps_entries) noexcept nogil:
    """Leaves the scores scaled, and their scale 1. `entries_read` has room for a block like theirs."""
    cdef const AttentionOptions* options = &problem.options
    cdef float room[POSITION_FLOATS]
    cdef PositionTerms positions
    cdef TimeTerms times = TimeTerms(NULL, options.time_bias.count, NULL, NULL, keeps_entries, entries_read, 0)
    cdef int64_t entries = options.position_bias.count, i
    cdef const float* bias
    if options.position_bias.entries:
        bias = options.position_bias.entries + cell.head * options.position_bias.head_stride
        positions = position_terms(cell, strip, room)
        for i in range(1 - scores.keys if positions.first_target else 0, round_up(positions.first_target, QUERY_STEP)):
            positions.by_diagonal[i] = bias[diagonal_entry(entries, cell, strip, i)]
        for i in range(scores.keys if positions.first_target < scores.queries else 0):
            positions.by_key[i] = bias[target_entry(entries, cell, strip, i)]
        kernels.add_position_bias(scores[0], positions)
        scores.scale = 1
    if options.time_bias.entries:
        times.bias = options.time_bias.entries + cell.head * options.time_bias.head_stride
        times.query_times = options.query_times + cell.query_start + strip.queries.start
        times.key_times = options.key_times + cell.key_start + strip.keys.start
        kernels.add_time_bias(scores[0], &times)
        scores.scale = 1
    return times
