"""The gradients of the biases.

Every sequence adds to the same few entries. Each strip's sums are added exactly to its thread's, so it does not matter
which thread gets which strip.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from hotrow.cpu.attention.biases cimport POSITION_FLOATS, diagonal_entry, position_terms, target_entry
from hotrow.cpu.attention.blocks cimport Strip
from hotrow.cpu.attention.options cimport first_entry_kept, owned_memory
from hotrow.cpu.attention.plan cimport Cell, Plan
from hotrow.cpu.kernels.attention cimport AttentionKernels
from hotrow.cpu.kernels.attention_rules cimport TIME_BUCKETS, Bias
from hotrow.cpu.kernels.attention_types cimport PositionTerms, Scores, TimeTerms
from hotrow.cpu.runtime.arrays cimport empty, view
from hotrow.cpu.runtime.dtypes cimport FLOAT32
from hotrow.cpu.runtime.exact_sum cimport ExactSum, add_term, rounded_total
from hotrow.cpu.runtime.views cimport View


cdef struct BiasSums:
    ExactSum* sums  # [team, rows, entries], or NULL if there is no gradient to take
    int64_t rows  # one for each head, or one for all
    int64_t entries


cdef inline BiasSums new_bias_sums(Plan plan, Bias bias, bint wanted):
    cdef BiasSums new = BiasSums(NULL, plan.problem.heads if bias.head_stride else 1, bias.count)
    cdef double size = <double>plan.team * new.rows * new.entries * sizeof(ExactSum)
    if wanted and bias.entries:
        new.sums = <ExactSum*>owned_memory(size, plan.owners)
        memset(new.sums, 0, <size_t>size)
    return new


cdef inline ExactSum* _row(const BiasSums* bias, const Cell* cell, int worker) noexcept nogil:
    return bias.sums + (worker * bias.rows + (cell.head if bias.rows > 1 else 0)) * bias.entries


cdef inline void add_position_gradient(const AttentionKernels* kernels, const BiasSums* bias, const Cell* cell,
                                       const Strip* strip, Scores scores, const float* grads,
                                       int worker) noexcept nogil:
    cdef float room[POSITION_FLOATS]
    cdef PositionTerms terms = position_terms(cell, strip, room)
    cdef ExactSum* sums = _row(bias, cell, worker)
    cdef int64_t i
    kernels.sum_by_position(scores, grads, terms)
    for i in range(max(1 - scores.keys, -scores.shift), terms.first_target):
        add_term(sums + diagonal_entry(bias.entries, cell, strip, i), terms.by_diagonal[i])
    for i in range(scores.keys if terms.first_target < scores.queries else 0):
        add_term(sums + target_entry(bias.entries, cell, strip, i), terms.by_key[i])


cdef inline void add_time_gradient(const AttentionKernels* kernels, const BiasSums* bias, const Cell* cell,
                                   const TimeTerms* times, Scores scores, const float* grads,
                                   int worker) noexcept nogil:
    cdef float terms[TIME_BUCKETS]
    cdef ExactSum* sums = _row(bias, cell, worker)
    cdef int64_t entry
    kernels.sum_by_time(scores, grads, times, terms)
    for entry in range(times.entries_read):
        add_term(sums + entry, terms[entry])


cdef inline object bias_gradient(const BiasSums* bias, object given, bint by_position, int team):
    """A float32 array in the shape of the bias as it was `given`, or None."""
    if not bias.sums:
        return None
    cdef View whole
    cdef float* data
    given = view(given, &whole)
    gradient = empty(given, whole.ndim, whole.shape, FLOAT32, <char**>&data)
    memset(data, 0, whole.size * sizeof(float))
    cdef int64_t width = whole.shape[whole.ndim - 1], first = first_entry_kept(by_position, width, bias.entries)
    cdef int64_t row, entry
    for row in range(bias.rows):
        for entry in range(bias.entries):
            data[row * width + first + entry] = rounded_total(
                bias.sums + row * bias.entries + entry, team, bias.rows * bias.entries
            )
    return gradient
