"""The index from a table's ids to the places of their records.

It is a linear hash of small open-addressed subindexes. A subindex grows by a quarter when it is 80% full, and one
subindex splits whenever the table has gained another subindex's worth of rows. So entries of 14 bytes cost 17.5 to 22
bytes a row at every moment, and no insertion moves more than a few thousand of them. Subindexes are made of equal
blocks, which can come from huge pages and leave no holes when they are reused.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memset

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport round_up_pow2


cdef enum:
    ROWS_PER_SUBINDEX = 4096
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


cdef int64_t _own_bytes(const Subindex* subindex) noexcept nogil:
    """A subindex's list of blocks, and its entries that are not in the arena, are one allocation."""
    cdef int64_t own_entries = subindex.capacity - <int64_t>subindex.arena_blocks * BLOCK_ENTRIES
    return (subindex.capacity // BLOCK_ENTRIES + 1) * sizeof(Entry*) + own_entries * sizeof(Entry)


cdef void _release(Index* index, Subindex* subindex) noexcept nogil:
    cdef int64_t i
    for i in range(subindex.arena_blocks):
        if subindex.blocks[i]:
            _free_block(index.arena, subindex.blocks[i])
    index.arena.bytes -= _own_bytes(subindex)
    free(subindex.blocks)


cdef bint _allocate(Index* index, Subindex* subindex, int64_t rows) noexcept nogil:
    """An empty subindex that `rows` will fill to about 64%."""
    subindex.count = 0
    subindex.capacity = rows * 25 // 16 + 4
    if index.subindex_count > 16:  # among many subindexes, rounding evens out
        subindex.capacity = BLOCK_ENTRIES * max(
            (subindex.capacity + BLOCK_ENTRIES // 2) // BLOCK_ENTRIES, rows // 384 + 1
        )
    cdef int64_t i, whole = subindex.capacity // BLOCK_ENTRIES
    subindex.arena_blocks = whole if index.arena.bytes >= FIRST_BLOCK_AT else 0
    subindex.blocks = <Entry**>calloc(_own_bytes(subindex), 1)
    if subindex.blocks == NULL:
        return False
    index.arena.bytes += _own_bytes(subindex)
    for i in range(subindex.arena_blocks, whole + 1):
        subindex.blocks[i] = <Entry*>(subindex.blocks + whole + 1) + (i - subindex.arena_blocks) * BLOCK_ENTRIES
    for i in range(subindex.arena_blocks):
        subindex.blocks[i] = _take_block(index.arena)
        if subindex.blocks[i] == NULL:
            _release(index, subindex)
            return False
    return True


cdef void _redistribute(Index* index, Subindex old) noexcept nogil:
    """Moves the entries of a subindex that has been replaced to where they now belong."""
    cdef Subindex* subindex
    cdef const Entry* entry
    cdef uint64_t hashed, position
    for position in range(old.capacity):
        entry = entry_at(&old, position)
        if entry.key:
            hashed = scramble(entry.key)
            subindex = subindex_of(index, hashed)
            probe(subindex, entry.key, hashed)[0] = entry[0]
            subindex.count += 1
    _release(index, &old)


cdef bint _grow(Index* index, Subindex* subindex) noexcept nogil:
    cdef Subindex old = subindex[0], larger
    if not _allocate(index, &larger, old.count):
        return False
    subindex[0] = larger
    _redistribute(index, old)
    return True


cdef bint _widen(Index* index, int64_t subindexes) noexcept nogil:
    """Makes room in the list of subindexes, whose length is a power of two."""
    cdef int64_t length = round_up_pow2(subindexes), before = index.mask + 1 if index.subindexes else 0
    if length == before:
        return True
    cdef Subindex* wider = <Subindex*>realloc(index.subindexes, length * sizeof(Subindex))
    if wider == NULL:
        return False
    index.subindexes = wider
    index.mask = length - 1
    index.arena.bytes += (length - before) * sizeof(Subindex)
    return True


cdef bint _split(Index* index) noexcept nogil:
    if not _widen(index, index.subindex_count + 1):
        return False
    cdef uint64_t bit = (index.mask + 1) >> 1
    cdef Subindex* source = index.subindexes + index.subindex_count - bit
    cdef Subindex old = source[0], low, high
    cdef uint64_t position, leaving = 0
    for position in range(old.capacity):
        leaving += (scramble(entry_at(&old, position).key) & bit) != 0  # the key of a free entry scrambles to 0
    if not _allocate(index, &low, old.count - leaving):
        return False
    if not _allocate(index, &high, leaving):
        _release(index, &low)
        return False
    source[0] = low
    index.subindexes[index.subindex_count] = high
    index.subindex_count += 1
    _redistribute(index, old)
    return True


cdef bint reserve(Index* index, int64_t rows) noexcept nogil:
    cdef int64_t number, expected, subindexes = rows // ROWS_PER_SUBINDEX + 1
    if not _widen(index, subindexes):
        return False
    cdef int64_t half = (index.mask + 1) >> 1
    for number in range(subindexes):
        expected = rows // (half if subindexes - half <= number < half else index.mask + 1)
        # Unequal headroom keeps the subindexes from all growing in the same step later on.
        if not _allocate(index, index.subindexes + number, expected - expected * (number % 8) // 64):
            clear(index)
            return False
        index.subindex_count += 1
    return True


cdef Entry* find_or_add(Index* index, int64_t id, bint* is_new) noexcept nogil:
    if index.subindex_count == 0 and not reserve(index, 0):
        return NULL
    cdef uint64_t key = <uint64_t>id + 1
    cdef uint64_t hashed = scramble(key)
    cdef Subindex* subindex = subindex_of(index, hashed)
    cdef Entry* entry = probe(subindex, key, hashed)
    is_new[0] = entry.key == 0
    if not is_new[0]:
        return entry
    if index.rows >= index.subindex_count * ROWS_PER_SUBINDEX:
        return find_or_add(index, id, is_new) if _split(index) else NULL
    if <int64_t>(subindex.count + 1) * 5 > <int64_t>subindex.capacity * 4:
        return find_or_add(index, id, is_new) if _grow(index, subindex) else NULL
    entry.key = key
    subindex.count += 1
    index.rows += 1
    return entry


cdef void clear(Index* index) noexcept nogil:
    cdef int64_t number
    for number in range(index.subindex_count):
        _release(index, index.subindexes + number)
    free(index.subindexes)
    index[0] = Index(index.arena, NULL, 0, 0, 0)
