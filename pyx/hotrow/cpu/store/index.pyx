"""The index from a table's ids to the places of their records.

It is a linear hash of small open-addressed shards. A shard grows by a quarter when it is 80% full, and one shard
splits whenever the table has gained another shard's worth of rows. So entries of 14 bytes cost 17.5 to 22 bytes a
row at every moment, and no insertion moves more than a few thousand of them.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memset

from hotrow.cpu.runtime.rounding cimport round_up_pow2


cdef enum:
    ROWS_PER_SHARD = 2048


cdef bint _allocate(Index* index, Shard* shard, int64_t rows) noexcept nogil:
    """An empty shard that `rows` will fill to 64%."""
    shard.count = 0
    shard.capacity = rows * 25 // 16 + 4
    shard.entries = <Entry*>calloc(shard.capacity, sizeof(Entry))
    if shard.entries == NULL:
        return False
    index.bytes += shard.capacity * sizeof(Entry)
    return True


cdef void _release(Index* index, Shard* shard) noexcept nogil:
    index.bytes -= shard.capacity * sizeof(Entry)
    free(shard.entries)


cdef void _redistribute(Index* index, Shard old) noexcept nogil:
    """Moves the entries of a shard that has been replaced to where they now belong."""
    cdef Shard* shard
    cdef uint64_t hashed
    cdef int64_t position
    for position in range(old.capacity):
        if old.entries[position].key:
            hashed = scramble(old.entries[position].key)
            shard = shard_of(index, hashed)
            probe(shard, old.entries[position].key, hashed)[0] = old.entries[position]
            shard.count += 1
    _release(index, &old)


cdef bint _grow(Index* index, Shard* shard) noexcept nogil:
    cdef Shard old = shard[0], larger
    if not _allocate(index, &larger, old.count):
        return False
    shard[0] = larger
    _redistribute(index, old)
    return True


cdef bint _widen(Index* index, int64_t shards) noexcept nogil:
    """Makes room in the list of shards, whose length is a power of two."""
    cdef int64_t length = round_up_pow2(shards), before = index.mask + 1 if index.shards else 0
    if length == before:
        return True
    cdef Shard* wider = <Shard*>realloc(index.shards, length * sizeof(Shard))
    if wider == NULL:
        return False
    index.shards = wider
    index.mask = length - 1
    index.bytes += (length - before) * sizeof(Shard)
    return True


cdef bint _split(Index* index) noexcept nogil:
    if not _widen(index, index.shard_count + 1):
        return False
    cdef uint64_t bit = (index.mask + 1) >> 1
    cdef Shard* source = index.shards + index.shard_count - bit
    cdef Shard old = source[0], low, high
    cdef int64_t position, leaving = 0
    for position in range(old.capacity):
        leaving += (old.entries[position].key != 0) & ((scramble(old.entries[position].key) & bit) != 0)
    if not _allocate(index, &low, old.count - leaving):
        return False
    if not _allocate(index, &high, leaving):
        _release(index, &low)
        return False
    source[0] = low
    index.shards[index.shard_count] = high
    index.shard_count += 1
    _redistribute(index, old)
    return True


cdef bint reserve(Index* index, int64_t rows) noexcept nogil:
    cdef int64_t number, share, shards = rows // ROWS_PER_SHARD + 1
    if not _widen(index, shards):
        return False
    cdef int64_t half = (index.mask + 1) >> 1
    for number in range(shards):
        share = rows // (half if shards - half <= number < half else index.mask + 1)
        # Unequal headroom keeps the shards from all growing in the same step later on.
        if not _allocate(index, index.shards + number, share - share * (number % 8) // 64):
            clear(index)
            return False
        index.shard_count += 1
    return True


cdef Entry* find_or_add(Index* index, int64_t id, bint* is_new) noexcept nogil:
    if index.shard_count == 0 and not reserve(index, 0):
        return NULL
    cdef uint64_t key = <uint64_t>id + 1
    cdef uint64_t hashed = scramble(key)
    cdef Shard* shard = shard_of(index, hashed)
    cdef Entry* entry = probe(shard, key, hashed)
    is_new[0] = entry.key == 0
    if not is_new[0]:
        return entry
    if index.rows >= index.shard_count * ROWS_PER_SHARD:
        return find_or_add(index, id, is_new) if _split(index) else NULL
    if <int64_t>(shard.count + 1) * 5 > <int64_t>shard.capacity * 4:
        return find_or_add(index, id, is_new) if _grow(index, shard) else NULL
    entry.key = key
    shard.count += 1
    index.rows += 1
    return entry


cdef void clear(Index* index) noexcept nogil:
    cdef int64_t number
    for number in range(index.shard_count):
        free(index.shards[number].entries)
    free(index.shards)
    memset(index, 0, sizeof(Index))
