from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from hotrow.cpu.store.system cimport prefetch


cdef enum:
    BLOCK_ENTRIES = 512

cdef packed struct Entry:
    uint64_t key  # the id plus one; 0 marks a free entry
    uint32_t offset
    uint16_t slot  # stands for a segment

cdef struct Subindex:
    Entry** blocks  # its entries, BLOCK_ENTRIES to a block but for the last
    uint32_t capacity
    uint32_t count
    uint32_t arena_blocks

cdef struct Chunk:
    Chunk* older
    int64_t size

cdef struct Arena:
    # The whole blocks of all of a store's indexes. All zeros is an empty arena.
    Chunk* newest
    void* free_blocks  # each starts with a pointer to the next
    int64_t bytes  # of the indexes, with all that they hold outside the arena

cdef struct Index:
    # One table's.
    Arena* arena
    Subindex* subindexes
    int64_t subindex_count
    uint64_t mask  # covers the subindex numbers
    int64_t rows

# The id's entry, made if it is missing, which sets `is_new`. NULL when memory runs out.
cdef Entry* find_or_add(Index* index, int64_t id, bint* is_new) noexcept nogil
# Sizes an empty index for `rows`. Returns False when memory runs out.
cdef bint reserve(Index* index, int64_t rows) noexcept nogil
cdef void clear(Index* index) noexcept nogil
# Once every index of the arena is clear.
cdef void free_arena(Arena* arena) noexcept nogil


cdef inline uint64_t scramble(uint64_t key) noexcept nogil:
    key = (key ^ (key >> 32)) * 0x9E3779B97F4A7C15ULL
    key = (key ^ (key >> 29)) * 0xD6E8FEB86659FD93ULL
    return key ^ (key >> 32)


cdef inline Subindex* subindex_of(const Index* index, uint64_t hashed) noexcept nogil:
    cdef int64_t number = hashed & index.mask
    return index.subindexes + (number if number < index.subindex_count else number & (index.mask >> 1))


cdef inline uint64_t bucket_of(const Subindex* subindex, uint64_t hashed) noexcept nogil:
    return (hashed >> 32) * subindex.capacity >> 32


cdef inline Entry* entry_at(const Subindex* subindex, uint64_t position) noexcept nogil:
    return subindex.blocks[position // BLOCK_ENTRIES] + position % BLOCK_ENTRIES


cdef inline Entry* probe(const Subindex* subindex, uint64_t key, uint64_t hashed) noexcept nogil:
    """The key's entry, or the free one where it would go."""
    cdef uint64_t position = bucket_of(subindex, hashed)
    cdef Entry* entry = entry_at(subindex, position)
    while entry.key != key and entry.key != 0:
        position = position + 1 if position + 1 < subindex.capacity else 0
        entry = entry_at(subindex, position)
    return entry


cdef inline Entry* find(const Index* index, int64_t id) noexcept nogil:
    if index.subindex_count == 0:
        return NULL
    cdef uint64_t key = <uint64_t>id + 1
    cdef uint64_t hashed = scramble(key)
    cdef Entry* entry = probe(subindex_of(index, hashed), key, hashed)
    return entry if entry.key else NULL


cdef inline void prefetch_entry(const Index* index, int64_t id) noexcept nogil:
    if index.subindex_count == 0:
        return
    cdef uint64_t hashed = scramble(<uint64_t>id + 1)
    cdef const Subindex* subindex = subindex_of(index, hashed)
    cdef const char* bucket = <const char*>entry_at(subindex, bucket_of(subindex, hashed))
    prefetch(bucket)
    prefetch(bucket + 64)
