"""The index from a table's ids to the places of their records.

It is a linear hash of small open-addressed shards. A shard grows by a quarter when it is 80% full, and one shard
splits whenever the table has gained another shard's worth of rows. So entries of 14 bytes cost 17.5 to 22 bytes a
row at every moment, and no insertion moves more than a few thousand of them. Shards are made of equal blocks, which
can come from huge pages and leave no holes when they are reused.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memset

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport round_up_pow2


cdef enum:
    ROWS_PER_SHARD = 4096
    HUGE_CHUNK = 2 << 20
    FIRST_BLOCK_AT = 4 << 20  # bytes of index, from which a few idle blocks hardly count
    FIRST_HUGE_AT = 32 << 20  # and from which an idle huge page hardly does
    CHUNK_HEADER = 64

cdef int64_t BLOCK_BYTES = BLOCK_ENTRIES * sizeof(Entry)


cdef void _free_block(Arena* arena, void* block) noexcept nogil:
    (<void**>block)[0] = arena.free_blocks
    arena.free_blocks = block


cdef Entry* _take_block(Arena* arena) noexcept nogil:
    cdef int64_t size, i
    cdef Chunk* chunk
    if arena.free_blocks == NULL:
        size = HUGE_CHUNK if arena.bytes >= FIRST_HUGE_AT else CHUNK_HEADER + BLOCK_BYTES
        chunk = <Chunk*>(map_huge_pages(size) if size == HUGE_CHUNK else malloc(size))
        if chunk == NULL:
            return NULL
        chunk[0] = Chunk(arena.newest, size)
        arena.newest = chunk
        arena.bytes += size
        for i in range((size - CHUNK_HEADER) // BLOCK_BYTES):
            _free_block(arena, <char*>chunk + <int>CHUNK_HEADER + i * BLOCK_BYTES)
    cdef void* block = arena.free_blocks
    arena.free_blocks = (<void**>block)[0]
    return <Entry*>memset(block, 0, BLOCK_BYTES)


cdef void free_arena(Arena* arena) noexcept nogil:
    cdef Chunk* chunk
    while arena.newest:
        chunk = arena.newest
        arena.newest = chunk.older
        if chunk.size == HUGE_CHUNK:
            unmap_huge_pages(chunk, chunk.size)
        else:
            free(chunk)
    memset(arena, 0, sizeof(Arena))


cdef int64_t _own_bytes(const Shard* shard) noexcept nogil:
    """A shard's list of blocks, and its entries that are not in the arena, are one allocation."""
    cdef int64_t own_entries = shard.capacity - <int64_t>shard.arena_blocks * BLOCK_ENTRIES
    return (shard.capacity // BLOCK_ENTRIES + 1) * sizeof(Entry*) + own_entries * sizeof(Entry)


cdef void _release(Index* index, Shard* shard) noexcept nogil:
    cdef int64_t i
    for i in range(shard.arena_blocks):
        if shard.blocks[i]:
            _free_block(index.arena, shard.blocks[i])
    index.arena.bytes -= _own_bytes(shard)
    free(shard.blocks)


cdef bint _allocate(Index* index, Shard* shard, int64_t rows) noexcept nogil:
    """An empty shard that `rows` will fill to about 64%."""
    shard.count = 0
    shard.capacity = rows * 25 // 16 + 4
    if index.shard_count > 16:  # among many shards, rounding evens out
        shard.capacity = max((shard.capacity + BLOCK_ENTRIES // 2) // BLOCK_ENTRIES, rows // 384 + 1) * BLOCK_ENTRIES
    cdef int64_t i, whole = shard.capacity // BLOCK_ENTRIES
    shard.arena_blocks = whole if index.arena.bytes >= FIRST_BLOCK_AT else 0
    shard.blocks = <Entry**>calloc(_own_bytes(shard), 1)
    if shard.blocks == NULL:
        return False
    index.arena.bytes += _own_bytes(shard)
    for i in range(shard.arena_blocks, whole + 1):
        shard.blocks[i] = <Entry*>(shard.blocks + whole + 1) + (i - shard.arena_blocks) * BLOCK_ENTRIES
    for i in range(shard.arena_blocks):
        shard.blocks[i] = _take_block(index.arena)
        if shard.blocks[i] == NULL:
            _release(index, shard)
            return False
    return True


cdef void _redistribute(Index* index, Shard old) noexcept nogil:
    """Moves the entries of a shard that has been replaced to where they now belong."""
    cdef Shard* shard
    cdef const Entry* entry
    cdef uint64_t hashed, position
    for position in range(old.capacity):
        entry = entry_at(&old, position)
        if entry.key:
            hashed = scramble(entry.key)
            shard = shard_of(index, hashed)
            probe(shard, entry.key, hashed)[0] = entry[0]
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
    index.arena.bytes += (length - before) * sizeof(Shard)
    return True


cdef bint _split(Index* index) noexcept nogil:
    if not _widen(index, index.shard_count + 1):
        return False
    cdef uint64_t bit = (index.mask + 1) >> 1
    cdef Shard* source = index.shards + index.shard_count - bit
    cdef Shard old = source[0], low, high
    cdef uint64_t position, leaving = 0
    for position in range(old.capacity):
        leaving += (scramble(entry_at(&old, position).key) & bit) != 0  # the key of a free entry scrambles to 0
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
        _release(index, index.shards + number)
    free(index.shards)
    index[0] = Index(index.arena, NULL, 0, 0, 0)
