"""The owner's side of sharded tables: which rows are its own, and all ranks' requests as one query."""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from hotrow.cpu.embeddings.queries cimport Feature, data_of, new_vector
from hotrow.cpu.embeddings.specs cimport POOL_NONE, TableSpec
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.sharding.messages cimport (
    ASK_WORDS, HEADER_WORDS, STATUS_FLOATS, Ask, Body, Header, body_at, first_owner, owner_of, reply_floats,
)

import numpy as np


cdef struct Reader:
    # What is left of one rank's request.
    const Ask* ask
    const Ask* end
    int32_t* body
    bint weighted
    int64_t start  # of the next rows in the replies

cdef struct Merged:
    Feature* features
    int64_t* starts
    int64_t* indices
    int64_t* offsets
    float* weights
    int64_t feature_count
    int64_t bags
    int64_t size


def new_floats(int64_t size):
    """Uninitialized, from the pool."""
    cdef float* data
    return new_vector(size, FLOAT32, &data)


def owners_of(ids, int64_t ranks):
    """The rank that holds each of a spread table's rows."""
    ids = np.ascontiguousarray(ids, np.int64)
    cdef const int64_t* given = <int64_t*>data_of(ids)
    cdef int64_t* out
    cdef int64_t index, count = len(ids)
    owners = new_vector(count, INT64, &out)
    for index in range(count):
        out[index] = owner_of(given[index], ranks)
    return owners


def owned_ids(int64_t begin, int64_t end, int64_t rank, int64_t ranks):
    """The ids that a rank holds of the blocks [begin, end) of a spread table. The last block's may be past its end."""
    cdef int64_t* out
    cdef int64_t block
    ids = new_vector(end - begin, INT64, &out)
    for block in range(begin, end):
        out[block - begin] = block * ranks + (rank + ranks - <int64_t>first_owner(block, ranks)) % ranks
    return ids


cdef void _append(Merged* merged, Reader* reader, const TableSpec* specs) noexcept nogil:
    cdef Ask ask = reader.ask[0]
    cdef Body body = body_at(reader.body, &ask, specs, reader.weighted)
    cdef int64_t index, size = merged.size, bags = 1 if ask.pooling == POOL_NONE else ask.rows
    cdef int64_t* indices = merged.indices + size
    cdef int64_t* ends = merged.offsets + merged.bags + 1
    if body.wide:
        memcpy(indices, body.ids, ask.ids * sizeof(int64_t))
    else:
        for index in range(ask.ids):
            indices[index] = body.ids[index]
    if body.ends:
        for index in range(bags):
            ends[index] = size + body.ends[index]
    else:
        ends[0] = size + ask.ids
    if body.weights:
        memcpy(merged.weights + size, body.weights, ask.ids * sizeof(float))
    elif merged.weights:
        for index in range(ask.ids):
            merged.weights[size + index] = 1
    merged.features[merged.feature_count] = Feature(ask.table, ask.pooling, merged.bags, bags)
    merged.starts[merged.feature_count] = reader.start
    merged.feature_count += 1
    merged.bags += bags
    merged.size += ask.ids
    reader.ask += 1
    reader.body = body.next
    reader.start += reply_floats(&ask, specs)


def merge_requests(layout, words, list word_counts, int64_t own):
    """The fields of a `Query` in order of table and then of rank; where each feature's rows start in the replies; and
    the size of each rank's reply. The replies lie in order of rank, but with the owner's own last.
    """
    cdef const TableSpec* specs = <TableSpec*>data_of(layout.specs)
    cdef int32_t* unread = <int32_t*>data_of(words)
    cdef int64_t rank, table, floats, start = 0, asks = 0, bags = 0, size = 0, ranks = len(word_counts)
    cdef Block memory = new_block(ranks * sizeof(Reader))
    cdef Reader* readers = <Reader*>memory.data
    cdef const Header* header
    cdef const Ask* ask
    cdef bint weighted = False
    reply_sizes = []
    for rank in range(ranks):
        header, ask, floats = <Header*>unread, <Ask*>(unread + HEADER_WORDS), STATUS_FLOATS
        readers[rank] = Reader(
            ask, ask + header.asks, unread + HEADER_WORDS + header.asks * ASK_WORDS, header.weighted, start + floats
        )
        while ask < readers[rank].end:
            bags += 1 if ask.pooling == POOL_NONE else ask.rows
            size += ask.ids
            floats += reply_floats(ask, specs)
            ask += 1
        asks += header.asks
        weighted |= header.weighted
        start += floats if rank != own else 0
        unread += <int64_t>word_counts[rank]
        reply_sizes.append(floats)
    readers[own].start = start + STATUS_FLOATS

    cdef Merged merged = Merged(NULL, NULL, NULL, NULL, NULL, 0, 0, 0)
    fields = (
        new_vector(4 * asks, INT64, &merged.features).reshape(asks, 4),
        new_vector(size, INT64, &merged.indices),
        new_vector(bags + 1, INT64, &merged.offsets),
        new_vector(size, FLOAT32, &merged.weights) if weighted else None,
    )
    starts = new_vector(asks, INT64, &merged.starts)
    merged.offsets[0] = 0
    cdef int64_t tables = len(layout.specs)
    with nogil:
        for table in range(tables):
            for rank in range(ranks):
                while readers[rank].ask < readers[rank].end and readers[rank].ask.table == table:
                    _append(&merged, readers + rank, specs)
    return fields, starts, reply_sizes
