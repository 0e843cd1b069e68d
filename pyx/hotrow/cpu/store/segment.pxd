from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from hotrow.cpu.store.types cimport Fault


cdef enum:
    IN_MEMORY = -1  # in place of a directory
    TRAILER_BYTES = 32
    LONGEST_KEY = 14

cdef struct Segment:
    int64_t number
    int64_t size  # while it is still being written, of its records and keys so far
    int64_t live  # the bytes of those records and keys that the index points to
    int64_t references
    uint32_t checksum  # of its keys and trailer
    int fd
    int alignment  # of reads: 1 through the page cache, 0 until it is known
    bint pinned  # whether the manifest may name it
    char* memory  # in place of a file
    int64_t capacity

cdef struct Keys:
    # A sealed segment's keys, read in order.
    char* allocation
    const uint8_t* next
    const uint8_t* end
    int64_t offset  # of the next key's record
    int64_t records_end

# These two return NULL after a fault, or else a segment with one reference.
cdef Segment* create_segment(int directory, int64_t number, int64_t capacity, bint direct, Fault* fault) noexcept nogil
cdef Segment* open_segment(int directory, int64_t number, int64_t size, uint32_t crc, bint direct,
                           Fault* fault) noexcept nogil
cdef void release_segment(Segment* segment) noexcept nogil
cdef void delete_file(int directory, int64_t number) noexcept nogil

# Addresses, sizes and offsets are aligned.
cdef int read_at(const Segment* segment, char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil
cdef int write_at(Segment* segment, const char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil
cdef char* allocate_pages(int64_t size) noexcept nogil

# Fills in the trailer that ends the `size` bytes of `footer`, which start with the keys. Returns their checksum.
cdef uint32_t finish_footer(char* footer, int64_t size, int64_t number, int64_t records_end,
                            int64_t keys_bytes) noexcept nogil
cdef int load_keys(const Segment* segment, Keys* keys, Fault* fault) noexcept nogil
cdef void free_keys(Keys* keys) noexcept nogil


cdef inline int varint_bytes(uint64_t value) noexcept nogil:
    cdef int size = 1
    while value >= 128:
        value >>= 7
        size += 1
    return size


cdef inline uint8_t* put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    while value >= 128:
        out[0] = value | 128
        value >>= 7
        out += 1
    out[0] = value
    return out + 1


cdef inline int64_t take_varint(Keys* keys) noexcept nogil:
    """The next number, or -1 if it is cut short, padded or past 63 bits."""
    cdef int64_t value = 0, byte
    cdef int shift = 0
    while keys.next < keys.end and shift < 63:
        byte = keys.next[0]
        keys.next += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value if byte or shift == 0 else -1
        shift += 7
    return -1


cdef inline int key_bytes(int32_t table, int64_t id) noexcept nogil:
    return varint_bytes(table) + varint_bytes(id)
