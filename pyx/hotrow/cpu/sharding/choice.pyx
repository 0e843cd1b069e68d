"""Decides, table by table, whether a rank asks for distinct rows or has their owners pool its bags."""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.embeddings.max_pooling cimport POOL_MAX
from hotrow.cpu.embeddings.queries cimport QueryView, data_of, first_position, id_count, view_query
from hotrow.cpu.embeddings.specs cimport POOL_NONE
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.sharding.messages cimport SPREAD, table_end

import numpy as np


cdef enum:
    MARKS_PER_ROW = 8


cdef int _pooling_pays(const QueryView* query, int64_t first, int64_t last, int64_t holders) except -1:
    """Whether the table has more distinct rows than its bags have parts. Hashed marks bound the rows from below."""
    cdef int64_t feature, bag, position, parts = 0, ids = 0, marked = 0
    cdef const int64_t* offsets
    for feature in range(first, last):
        if query.features[feature].pooling in (POOL_NONE, POOL_MAX):  # the asker needs a max's winners
            return False
        offsets = query.offsets + query.features[feature].first_bag
        ids += id_count(query, feature)
        if holders == 1:
            parts += query.features[feature].bags
        for bag in range(query.features[feature].bags if holders > 1 else 0):
            parts += min(offsets[bag + 1] - offsets[bag], holders)
    if ids <= parts:
        return False
    cdef int bits = 6
    while <int64_t>1 << bits < MARKS_PER_ROW * parts:
        bits += 1
    cdef Block memory = new_block(<int64_t>1 << bits)
    cdef uint8_t* marks = <uint8_t*>memory.data
    cdef uint64_t mark
    cdef const int64_t* its_ids
    memset(marks, 0, <int64_t>1 << bits)
    for feature in range(first, last):
        its_ids = query.indices + first_position(query, feature)
        for position in range(id_count(query, feature)):
            mark = <uint64_t>its_ids[position] * 0x9e3779b97f4a7c15ULL >> (64 - bits)
            marked += 1 - marks[mark]
            marks[mark] = 1
            if marked > parts:
                return True
    return False


def choose_pooled(query, table_owners, int64_t ranks):
    """For each feature, whether fewer rows come back if the owners pool its table's bags."""
    cdef QueryView seen = view_query(query)
    cdef const int64_t* owner = <int64_t*>data_of(table_owners)
    chosen = np.empty(seen.feature_count, np.bool_)
    cdef uint8_t* out = <uint8_t*>data_of(chosen)
    cdef int64_t last, holders, first = 0
    while first < seen.feature_count:
        last, holders = table_end(&seen, first), ranks if owner[seen.features[first].table] == SPREAD else 1
        memset(out + first, _pooling_pays(&seen, first, last, holders), last - first)
        first = last
    return chosen
