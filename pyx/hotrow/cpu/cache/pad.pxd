"""The scratch pad: the rows that are in memory but not in a line.

They are conflict misses, and dirty rows that were evicted and are not in the store yet. All batches share the pad, so a
row has one live copy. Each shard serves its own sets, and is a list of rows with an open-addressed index.
"""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from hotrow.cpu.cache.slots cimport SLOT_DIRTY, SLOT_LOCKS, Slot, fetch_soon, word_load


cdef struct PadRow:
    # The record follows.
    Slot slot
    int64_t id
    int64_t table

cdef struct PadShard:
    PadRow** rows
    int32_t* index  # twice the capacity; each is a position in `rows` plus one, or zero
    int64_t count
    int64_t capacity  # a power of two, or zero
    int64_t padding[4]  # threads fill neighbouring shards

cdef enum:
    SMALLEST_SHARD = 64


cdef inline char* pad_record(PadRow* row) noexcept nogil:
    return <char*>(row + 1)


cdef inline int32_t* _pad_entry(const PadShard* shard, int64_t table, int64_t row_id) noexcept nogil:
    """The index's entry for a row, or the empty one where it would go."""
    cdef uint64_t mixed = (<uint64_t>row_id + <uint64_t>table * 0xff51afd7ed558ccdULL) * 0xc4ceb9fe1a85ec53ULL
    cdef uint64_t mask = 2 * shard.capacity - 1, position = ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ULL >> 32) & mask
    cdef PadRow* row
    while shard.index[position]:
        row = shard.rows[shard.index[position] - 1]
        if row.id == row_id and row.table == table:
            break
        position = (position + 1) & mask
    return shard.index + position


cdef inline void _pad_reindex(PadShard* shard) noexcept nogil:
    cdef int64_t i
    memset(shard.index, 0, 2 * shard.capacity * sizeof(int32_t))
    for i in range(shard.count):
        _pad_entry(shard, shard.rows[i].table, shard.rows[i].id)[0] = i + 1


cdef inline bint _pad_resize(PadShard* shard, int64_t capacity) noexcept nogil:
    cdef PadRow** rows = <PadRow**>malloc(capacity * (sizeof(PadRow*) + 2 * sizeof(int32_t)))
    if rows == NULL:
        return False
    if shard.count:
        memcpy(rows, shard.rows, shard.count * sizeof(PadRow*))
    free(shard.rows)
    shard.rows = rows
    shard.index = <int32_t*>(rows + capacity)
    shard.capacity = capacity
    _pad_reindex(shard)
    return True


cdef inline PadRow* pad_find(const PadShard* shard, int64_t table, int64_t row_id) noexcept nogil:
    cdef int32_t entry = _pad_entry(shard, table, row_id)[0] if shard.count else 0
    return shard.rows[entry - 1] if entry else NULL


cdef inline PadRow* pad_add(PadShard* shard, int64_t table, int64_t row_id, int64_t record_bytes,
                            uint64_t state) noexcept nogil:
    """Makes room for a row that is not in the pad. NULL if memory ran out."""
    if shard.count == shard.capacity and not _pad_resize(shard, max(2 * shard.capacity, <int64_t>SMALLEST_SHARD)):
        return NULL
    cdef PadRow* row = <PadRow*>malloc(sizeof(PadRow) + record_bytes)
    if row != NULL:
        row[0] = PadRow(Slot(0, state), row_id, table)
        shard.rows[shard.count] = row
        shard.count += 1
        _pad_entry(shard, table, row_id)[0] = shard.count
    return row


cdef inline void pad_sweep(PadShard* shard, const int64_t* record_bytes, uint64_t* bytes_held) noexcept nogil:
    """Frees the rows that are neither locked nor dirty."""
    cdef int64_t before = shard.count, i
    cdef PadRow* row
    shard.count = 0
    for i in range(before):
        fetch_soon(shard.rows[min(i + 8, before - 1)])
        row = shard.rows[i]
        if word_load(&row.slot.state) & (SLOT_LOCKS | SLOT_DIRTY):
            shard.rows[shard.count] = row
            shard.count += 1
        else:
            bytes_held[0] -= sizeof(PadRow) + record_bytes[row.table]
            free(row)
    if shard.capacity > max(8 * before, <int64_t>SMALLEST_SHARD) and _pad_resize(shard, shard.capacity // 2):
        return
    if shard.count < before:
        _pad_reindex(shard)


cdef inline void pad_free(PadShard* shard) noexcept nogil:
    cdef int64_t i
    for i in range(shard.count):
        free(shard.rows[i])
    free(shard.rows)
