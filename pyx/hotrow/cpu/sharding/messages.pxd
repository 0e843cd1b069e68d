"""Which rank owns a row, and the request that one rank sends another.

A request is int32 words: a `Header`, an `Ask` for each feature that the owner is to look up, and then each one's ids,
the ends of its bags if it is pooled, and its weights if it has any. The reply is float32: `STATUS_FLOATS` for the
facade, and then each one's rows.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t

from hotrow.cpu.embeddings.queries cimport QueryView
from hotrow.cpu.embeddings.specs cimport POOL_NONE, TableSpec
from hotrow.cpu.runtime.rounding cimport round_up


cdef enum:
    SPREAD = -1  # the owner of a table whose rows are spread over all ranks
    CPU_LINE_FLOATS = 16
    STATUS_FLOATS = 16
    HEADER_WORDS = 2
    ASK_WORDS = 4

cdef struct Header:
    int32_t asks
    int32_t weighted

cdef struct Ask:
    int32_t table
    int32_t pooling
    int32_t rows  # in the reply
    int32_t ids

cdef struct Body:
    int32_t* ids
    bint wide  # two words for an id
    int32_t* ends
    float* weights
    int32_t* next


cdef inline uint64_t first_owner(uint64_t block, uint64_t ranks) noexcept nogil:
    """Each block of `ranks` ids gives every rank one, starting at a hashed rank so that strided ids spread too."""
    return (block * 0x9e3779b97f4a7c15ULL >> 32) * ranks >> 32


cdef inline int64_t owner_of(uint64_t id, uint64_t ranks) noexcept nogil:
    """This is part of the storage format."""
    cdef uint64_t block = id // ranks
    cdef uint64_t owner = id - block * ranks + first_owner(block, ranks)
    return owner - (ranks if owner >= ranks else 0)


cdef inline int64_t body_words(const Ask* ask, const TableSpec* specs, bint weighted) noexcept nogil:
    cdef int64_t words = <int64_t>ask.ids * (1 + (specs[ask.table].rows > INT32_MAX))
    if ask.pooling != POOL_NONE:
        words += ask.rows + <int64_t>ask.ids * weighted
    return round_up(words, 2)


cdef inline Body body_at(int32_t* words, const Ask* ask, const TableSpec* specs, bint weighted) noexcept nogil:
    cdef int32_t* end = words + body_words(ask, specs, weighted)
    cdef Body body = Body(words, specs[ask.table].rows > INT32_MAX, NULL, NULL, end)
    if ask.pooling != POOL_NONE:
        body.ends = words + <int64_t>ask.ids * (1 + body.wide)
        if weighted:
            body.weights = <float*>(body.ends + ask.rows)
    return body


cdef inline int64_t reply_floats(const Ask* ask, const TableSpec* specs) noexcept nogil:
    return round_up(ask.rows * specs[ask.table].dim, CPU_LINE_FLOATS)


cdef inline int64_t table_end(const QueryView* query, int64_t first) noexcept nogil:
    cdef int64_t last = first + 1
    while last < query.feature_count and query.features[last].table == query.features[first].table:
        last += 1
    return last
