from libc.stdint cimport int64_t, uint64_t

from hotrow.cpu.store.pages cimport Arena, Page
from hotrow.cpu.store.system cimport bit_length


cdef enum:
    ABSENT = -1  # in place of a value
    MOST_ENTRIES = 2048  # in a page

cdef struct PageList:
    # One table's.
    Page** pages
    int64_t count
    int64_t capacity
    int level  # of the pages that have split in this round; the others have one less
    int hash_bits  # enough for every id so far
    int64_t rows
    int64_t expected  # rows, while the index is being filled

cdef struct Index:
    PageList* tables
    int64_t table_count
    uint64_t salt
    int value_bits  # enough for every value so far, and a little more
    int64_t list_bytes
    Arena arena

cdef struct Probe:
    uint64_t hash
    int64_t value  # below 2**56
    int64_t table

cdef int open_index(Index* index, int64_t tables) except -1
cdef void close_index(Index* index) noexcept nogil
cdef void clear(Index* index) noexcept nogil

# Gives each probe its id's value.
cdef void find_all(const Index* index, Probe* probes, int64_t count) noexcept nogil
# In order, gives each id its probe's value, and the probe the id's old one. Returns how many, before memory ran out.
cdef int64_t exchange_all(Index* index, Probe* probes, int64_t count) noexcept nogil
# The entries of one page, at most MOST_ENTRIES. Returns how many.
cdef int list_page(const Index* index, int64_t table, int64_t number, Probe* entries) noexcept nogil

# For filling an index on several threads. `expect` sizes an empty table. `make_room` comes before a wave of probes,
# given their greatest hash and value. `exchange_part` is `exchange_all` for probes that have the same `part_of`, best
# with those of a page together, except that the caller counts the rows. These return False if memory ran out.
cdef bint expect(Index* index, int64_t table, int64_t rows) noexcept nogil
cdef bint make_room(Index* index, int64_t table, int64_t probes, uint64_t hash, uint64_t value) noexcept nogil
cdef bint exchange_part(Index* index, Probe* probes, int64_t count) noexcept nogil
# Between parts, on one thread: wins back the memory of the pages that were replaced.
cdef void settle(Index* index) noexcept nogil


cdef inline int level_of(const PageList* table, uint64_t hash) noexcept nogil:
    """Of the page that has this hash, or this number."""
    cdef int64_t mask = (<int64_t>1 << table.level) - 1
    return table.level - (<int64_t>(hash & mask | (mask + 1) >> 1) >= table.count)


cdef inline int part_of(const Index* index, int64_t table, uint64_t hash, int bits) noexcept nogil:
    """A part has runs of whole pages, however they split later."""
    cdef int level = max(index.tables[table].level - 1, 0)
    return (((hash & ((<uint64_t>1 << level) - 1)) >> max(level - bits, 0)) + table) & ((1 << bits) - 1)


cdef inline uint64_t page_key(const Index* index, int64_t table, uint64_t hash) noexcept nogil:
    """The same for all ids of a page. Within a part, its low bits mostly tell pages apart."""
    cdef int level = level_of(index.tables + table, hash)
    cdef uint64_t number = hash & ((<uint64_t>1 << level) - 1)
    return 2 * number + (2 * number >> level) + 997 * table


cdef inline int64_t index_bytes(const Index* index) noexcept nogil:
    return index.arena.bytes + index.list_bytes


cdef inline uint64_t _mixed(uint64_t x, uint64_t before, uint64_t first, uint64_t second,
                            uint64_t after) noexcept nogil:
    cdef int bits = bit_length(x | 1) - 1, half = bits // 2 + 1
    cdef uint64_t mask = (<uint64_t>1 << bits) - 1, leading = x & ~mask
    x = (x ^ before) & mask
    x = (x ^ x >> half) * first & mask
    x = (x ^ x >> half) * second & mask
    return (x ^ x >> half ^ after) & mask | leading


cdef inline uint64_t hash_of(const Index* index, int64_t id) noexcept nogil:
    """A bijection that keeps the leading bit, so small ids have short hashes."""
    return _mixed(id, index.salt, 0xBF58476D1CE4E5B9ULL, 0x94D049BB133111EBULL, 0)


cdef inline int64_t id_of(const Index* index, uint64_t hash) noexcept nogil:
    return _mixed(hash, 0, 0x319642B2D24D8EC3ULL, 0x96DE1B173F119089ULL, index.salt)


cdef inline Probe probe_for(const Index* index, int64_t table, int64_t id, int64_t value) noexcept nogil:
    return Probe(hash_of(index, id), value, table)
