"""The keys in a segment's blocks: whose each record is, which rows were deleted, and when rows last changed."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, checksum
from hotrow.cpu.store.segment cimport KeyBlock, Segment, block_end, read_range
from hotrow.cpu.store.system cimport bit_length, lowest_bit
from hotrow.cpu.store.types cimport DAMAGED_KEYS, Fault, fail


cdef enum:
    NEW_TIME = 0  # the code that a time follows. A record's is 1 + 2 * table, and a deletion's one more
    LONGEST_KEY = 23  # with a time before it

cdef struct Key:
    int64_t table  # its number in the files
    int64_t id
    int64_t offset  # of its record, or -1 for a deletion

cdef struct Keys:
    # A place among a sealed segment's keys. All zeros is the start.
    char* allocation
    const uint8_t* next
    const uint8_t* end
    int64_t next_block
    int64_t left  # keys that this block may still have
    int64_t offset  # of the next record
    int64_t records_end
    double time


cdef inline int varint_bytes(uint64_t value) noexcept nogil:
    return (bit_length(value | 1) + 6) // 7


cdef inline int key_bytes(int64_t table, uint64_t id) noexcept nogil:
    return varint_bytes(1 + 2 * table) + varint_bytes(id)


cdef inline uint8_t* _put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    while value >= 128:
        out[0] = value | 128
        value >>= 7
        out += 1
    out[0] = value
    return out + 1


cdef inline uint8_t* put_key(uint8_t* out, int64_t table, int64_t id, bint deleted) noexcept nogil:
    return _put_varint(_put_varint(out, 1 + 2 * table + deleted), id)


cdef inline uint8_t* put_time(uint8_t* out, double time) noexcept nogil:
    out[0] = NEW_TIME
    memcpy(out + 1, &time, sizeof(double))
    return out + 1 + sizeof(double)


cdef inline int64_t _take_varint(Keys* keys) noexcept nogil:
    """The next number, or -1 if it is cut short or past 63 bits."""
    cdef uint64_t ends, word = 0
    if keys.end - keys.next >= 8:
        memcpy(&word, keys.next, 8)
        ends = ~word & 0x8080808080808080ULL
        if ends:
            keys.next += lowest_bit(ends) // 8 + 1
            word &= ends ^ (ends - 1)
            word = word & 0x007F007F007F007FULL | (word & 0x7F007F007F007F00ULL) >> 1
            word = word & 0x00003FFF00003FFFULL | (word & 0x3FFF00003FFF0000ULL) >> 2
            return word & 0x000000000FFFFFFFULL | (word & 0x0FFFFFFF00000000ULL) >> 4
    cdef int64_t value = 0
    cdef int shift = 0
    while keys.next < keys.end and shift < 63:
        word = keys.next[0]
        keys.next += 1
        value |= (word & 127) << shift
        if word < 128:
            return value
        shift += 7
    return -1


cdef inline int take_key(const Segment* segment, Keys* keys, Key* key) noexcept nogil:
    """Returns 1, or 0 at the block's end, or -1 for damage. The key's time is then that of `keys`."""
    if keys.next == keys.end:
        return 0 if keys.offset == keys.records_end else -1
    cdef int64_t code = keys.next[0]
    if code < 128:
        keys.next += 1
    else:
        code = _take_varint(keys)
    if segment.version == 1:
        code = 1 + 2 * code if 0 <= code < segment.tables else -1
    elif code == NEW_TIME and keys.end - keys.next > 8:
        memcpy(&keys.time, keys.next, sizeof(double))
        keys.next += sizeof(double)
        code = _take_varint(keys) if keys.time < INFINITY else -1
    key.table, key.id, key.offset = (code - 1) >> 1, _take_varint(keys), keys.offset if code & 1 else -1
    keys.left -= 1
    if key.id < 0 or not 0 <= key.table < segment.tables or keys.left < 0:
        return -1
    if code & 1:
        keys.offset += <int64_t>segment.record_bytes[key.table] + CHECKSUM_BYTES
    return 1 if keys.offset <= keys.records_end else -1


cdef inline int load_block(const Segment* segment, int64_t number, Keys* keys, Fault* fault) noexcept nogil:
    """Goes to the start of a block, and checks it. `keys` needs `free_keys` even after a fault."""
    cdef const KeyBlock* block = segment.blocks + number
    cdef int64_t size = (segment.size - CHECKSUM_BYTES if segment.version == 1 else block_end(block)) - block.start
    keys.next = keys.end = NULL
    cdef const uint8_t* data = <const uint8_t*>read_range(segment, block.start, size, &keys.allocation, fault)
    if data == NULL:
        return -1
    if checksum(<const char*>data, size) != block.checksum:
        return fail(fault, DAMAGED_KEYS, segment.number)
    keys[0] = Keys(keys.allocation, data, data + block.size, number + 1, block.count,
                   block_end(block - 1) if number else 0, block.start, -INFINITY)
    return 0


cdef inline bint has_more_keys(const Segment* segment, const Keys* keys) noexcept nogil:
    return keys.next != keys.end or keys.next_block < segment.block_count


cdef inline void free_keys(Keys* keys) noexcept nogil:
    free(keys.allocation)
    memset(keys, 0, sizeof(Keys))
