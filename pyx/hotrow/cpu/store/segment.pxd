from libc.stdint cimport int64_t, uint32_t

from hotrow.cpu.store.page_cache cimport Mapping
from hotrow.cpu.store.types cimport Fault


cdef enum:
    IN_MEMORY = -1  # in place of a directory

cdef struct KeyBlock:
    # As in the footer. Its records begin where the block before it ends.
    uint32_t start
    uint32_t size
    uint32_t count  # at least that of its keys
    uint32_t checksum
    double oldest  # the least time of its records

cdef struct Sizes:
    const uint32_t* record_bytes  # by the tables' numbers in the files
    int64_t tables

cdef struct Segment:
    int64_t number
    int64_t size  # while it is still being written, of its records and keys so far
    int64_t references
    uint32_t checksum  # of its footer and trailer
    int version
    int fd
    int alignment  # of reads of `fd`: 1 without direct I/O, 0 until it is known
    Mapping mapping
    bint pinned  # whether the manifest may name it
    bint deleted
    char* memory  # in place of a file
    int64_t capacity
    uint32_t* record_bytes  # these two as in `Sizes`
    int64_t tables
    int offset_shift  # so many low bits of every record's offset are zero
    KeyBlock* blocks
    int64_t block_count

# These two return NULL after a fault, or else a segment with one reference. One of version 1 lacks its sizes.
cdef Segment* create_segment(int directory, int64_t number, int64_t capacity, bint direct, bint will_be_read,
                             Sizes sizes, Fault* fault) noexcept nogil
cdef Segment* open_segment(int directory, int64_t number, int64_t size, uint32_t crc, bint direct, Sizes of_version1,
                           Fault* fault) noexcept nogil
cdef void release_segment(Segment* segment) noexcept nogil
# Waits for the deleted files that other threads are closing.
cdef void finish_closing() noexcept nogil
cdef void close_file(Segment* segment) noexcept nogil
cdef void delete_file(int directory, Segment* segment) noexcept nogil

# Addresses, sizes and offsets are aligned.
cdef int read_at(const Segment* segment, char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil
cdef int write_at(Segment* segment, const char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil
cdef char* allocate_pages(int64_t size) noexcept nogil
# Any bytes of a sealed segment, or NULL. They lie in `allocation`, which is replaced, and is the caller's to free.
cdef const char* read_range(const Segment* segment, int64_t start, int64_t size, char** allocation,
                            Fault* fault) noexcept nogil

# With its trailer, and without padding.
cdef int64_t footer_bytes(int64_t tables, int64_t blocks) noexcept nogil
# Fills in the last `size` bytes of a segment, which begin at `start`, and sets its checksum.
cdef void finish_footer(Segment* segment, char* footer, int64_t start, int64_t size) noexcept nogil


cdef inline int64_t block_end(const KeyBlock* block) noexcept nogil:
    """Keys are padded, which keeps the records after them aligned."""
    return block.start + (<int64_t>block.size + 3) // 4 * 4
