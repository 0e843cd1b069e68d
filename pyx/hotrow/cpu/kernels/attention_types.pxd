"""The arguments of attention's kernels."""

from libc.stdint cimport int32_t, int64_t, uint64_t


cdef enum:
    BLOCK = 64  # queries that are handled together, and the row stride of every array with a column for each
    MOST_KEYS = 2 * BLOCK  # fewer rescalings and longer sums than one block, while the scores still fit in L1

cdef struct Columns:
    int32_t start
    int32_t stop

cdef struct Scores:
    # data[key * BLOCK + query] is q . k. It is read and written in whole vectors.
    float* data
    int64_t keys
    int64_t queries
    int64_t shift  # a key is masked if key > query + shift, which is never negative
    const Columns* seen_by  # where more than that is masked, the queries that see each key; otherwise NULL
    float scale

cdef struct Softmax:
    # For each query: its largest scaled score, and the sum of exp(scaled score - largest).
    float* largest
    float* total

cdef struct PositionTerms:
    # A position bias, or its gradient, for some scores. Queries before `first_target` have by_diagonal[query - key],
    # and the others by_key[key].
    float* by_diagonal
    float* by_key
    int64_t first_target

cdef struct TimeTerms:
    const float* bias
    int64_t entries
    const int64_t* query_times
    const int64_t* key_times
    bint keeps_entries  # otherwise the results mean nothing
    # Results: the entry that each score read, laid out like the scores, and a bound on those.
    int32_t* read
    int64_t entries_read

cdef struct WeightsMask:
    # Dropout's mask for some scores. Key i has its row `first_row + i * row_step`.
    double p
    uint64_t seed
    int64_t first_row
    int64_t row_step
    int64_t first_column


cdef inline int64_t keys_seen_by(Scores scores, int64_t query) noexcept nogil:
    """Later keys are masked for this query and those before it."""
    return min(scores.keys, query + scores.shift + 1)
