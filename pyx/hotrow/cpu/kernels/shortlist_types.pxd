"""The arguments of the kernels that keep each query's best items."""

from libc.stdint cimport int64_t

from hotrow.cpu.kernels.id_set cimport IdSet


cdef enum:
    SEARCH_GROUP = 64  # scores that share one word of bits
    MOST_COLUMNS = 112  # queries of a tile that is `by_column`, in whole vectors
    MOST_ROW_GROUPS = 32
    MOST_TILE_ITEMS = MOST_ROW_GROUPS * SEARCH_GROUP

cdef struct Candidate:
    int64_t id
    float score

cdef struct Candidates:
    # The scores may be read a group beyond their end.
    float* scores
    int64_t* ids
    int64_t count

cdef struct Shortlist:
    # It has the best k of the items that one query was offered. Beyond the first `vetted`, it also has some that do
    # not beat `floor`, are excluded, or have the id -1.
    Candidate floor
    Candidates kept
    int64_t vetted
    const IdSet* excluded  # or NULL

cdef struct Limits:
    int64_t k
    int64_t full  # this many candidates are thinned out. It is more than k, and there is room for a group more.

cdef struct ScoreTile:
    # It is read in whole groups. `stride` is whole groups if a query has a row, and whole vectors if it has a column.
    const float* scores
    bint by_column
    int64_t stride
    int64_t queries
    int64_t items
    const int64_t* ids
