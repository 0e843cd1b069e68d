"""Segments: the files of a store, or blocks of host memory with the same bytes.

A segment is records, their keys, zeros up to the end of a page, and a trailer in that page's last bytes; see
docs/storage-format.md. Once sealed it never changes. Reads in flight hold references to it, so compaction can drop it
at any moment.
"""

from libc.errno cimport EINTR, EINVAL, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset
from posix.fcntl cimport O_CREAT, O_EXCL, O_RDONLY, O_RDWR
from posix.stat cimport fstat, struct_stat
from posix.stdlib cimport posix_memalign
from posix.unistd cimport close, pread, pwrite

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, checksum
from hotrow.cpu.store.system cimport O_CLOEXEC, PAGE, atomic_add, expect_random_reads, openat, set_direct, unlinkat
from hotrow.cpu.store.types cimport DAMAGED_KEYS, OUT_OF_MEMORY, SYSTEM_ERROR, WRONG_SIZE, Fault, fail


cdef enum:
    VERSION = 1
    SECTOR = 512
    NAME_BYTES = 32
    SMALLEST_MAPPED = 4 << 20

cdef struct Trailer:
    char magic[8]
    int64_t number
    uint32_t records_bytes
    uint32_t keys_bytes
    uint32_t version
    uint32_t checksum

cdef const char* MAGIC = b"hotrowsg"


cdef char* _name(char* name, int64_t number) noexcept nogil:
    snprintf(name, NAME_BYTES, "%08lld.rows", <long long>number)
    return name


def segment_name(int64_t number):
    cdef char name[NAME_BYTES]
    return _name(name, number).decode()


cdef char* allocate_pages(int64_t size) noexcept nogil:
    cdef void* memory = NULL
    return <char*>memory if posix_memalign(&memory, PAGE, size) == 0 else NULL


cdef Segment* _new_segment(int64_t number, Fault* fault) noexcept nogil:
    cdef Segment* segment = <Segment*>calloc(1, sizeof(Segment))
    if segment == NULL:
        fail(fault, OUT_OF_MEMORY)
        return NULL
    segment.number = number
    segment.references = 1
    segment.fd = -1
    return segment


cdef Segment* _abandon(Segment* segment, Fault* fault, int kind) noexcept nogil:
    fail(fault, kind, segment.number, errno)
    release_segment(segment)
    return NULL


cdef void _use_page_cache(Segment* segment) noexcept nogil:
    set_direct(segment.fd, False)
    expect_random_reads(segment.fd)
    segment.alignment = 1


cdef bint _open_file(Segment* segment, int directory, int flags, bint direct) noexcept nogil:
    cdef char name[NAME_BYTES]
    segment.fd = openat(directory, _name(name, segment.number), flags | O_CLOEXEC, 0o666)
    if segment.fd >= 0 and (not direct or set_direct(segment.fd, True) < 0):
        _use_page_cache(segment)
    return segment.fd >= 0


cdef void _find_alignment(Segment* segment) noexcept nogil:
    """Trying a read is the one way to ask that every kernel and file system understands."""
    if segment.alignment:
        return
    cdef char* page = allocate_pages(PAGE)
    if page != NULL and pread(segment.fd, page, SECTOR, SECTOR) == SECTOR:
        segment.alignment = SECTOR
    elif page != NULL and pread(segment.fd, page, PAGE, 0) == PAGE:
        segment.alignment = PAGE
    else:
        _use_page_cache(segment)
    free(page)


cdef Segment* create_segment(int directory, int64_t number, int64_t capacity, bint direct, Fault* fault) noexcept nogil:
    cdef Segment* segment = _new_segment(number, fault)
    if segment == NULL:
        return NULL
    if directory != IN_MEMORY:
        if _open_file(segment, directory, O_RDWR | O_CREAT | O_EXCL, direct):
            return segment
        return _abandon(segment, fault, SYSTEM_ERROR)
    segment.capacity = capacity
    segment.memory = <char*>(map_huge_pages(capacity) if capacity >= SMALLEST_MAPPED else malloc(capacity))
    return segment if segment.memory else _abandon(segment, fault, OUT_OF_MEMORY)


cdef Segment* open_segment(int directory, int64_t number, int64_t size, uint32_t crc, bint direct,
                           Fault* fault) noexcept nogil:
    cdef struct_stat status
    cdef Segment* segment = _new_segment(number, fault)
    if segment == NULL:
        return NULL
    if not _open_file(segment, directory, O_RDONLY, direct) or fstat(segment.fd, &status) < 0:
        return _abandon(segment, fault, SYSTEM_ERROR)
    if status.st_size != size or size < PAGE or size % PAGE or size >> 32:
        return _abandon(segment, fault, WRONG_SIZE)
    segment.size = size
    segment.checksum = crc
    _find_alignment(segment)
    return segment


cdef void release_segment(Segment* segment) noexcept nogil:
    if atomic_add(&segment.references, -1):
        return
    if segment.fd >= 0:
        close(segment.fd)
    if segment.memory and segment.capacity >= SMALLEST_MAPPED:
        unmap_huge_pages(segment.memory, segment.capacity)
    else:
        free(segment.memory)
    free(segment)


cdef void delete_file(int directory, int64_t number) noexcept nogil:
    cdef char name[NAME_BYTES]
    if directory != IN_MEMORY:
        unlinkat(directory, _name(name, number), 0)  # a file that stays is swept up after the next checkpoint


cdef int read_at(const Segment* segment, char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil:
    if segment.memory:
        memcpy(data, segment.memory + offset, size)
        return 0
    cdef int64_t got, done = 0
    while done < size:
        got = pread(segment.fd, data + done, size - done, offset + done)
        if got < 0 and errno != EINTR:
            return fail(fault, SYSTEM_ERROR, segment.number, errno)
        if got == 0 or (got > 0 and got % segment.alignment):
            return fail(fault, WRONG_SIZE, segment.number)
        done += max(got, 0)
    return 0


cdef int write_at(Segment* segment, const char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil:
    if segment.memory:
        memcpy(segment.memory + offset, data, size)
        return 0
    cdef int64_t written, done = 0
    while done < size:
        written = pwrite(segment.fd, data + done, size - done, offset + done)
        if written < 0 and errno == EINVAL and segment.alignment != 1:
            _use_page_cache(segment)  # the file system wants larger blocks, or a write was cut off inside one
        elif written < 0 and errno != EINTR:
            return fail(fault, SYSTEM_ERROR, segment.number, errno)
        done += max(written, 0)
    _find_alignment(segment)
    return 0


cdef uint32_t finish_footer(char* footer, int64_t size, int64_t number, int64_t records_end,
                            int64_t keys_bytes) noexcept nogil:
    cdef Trailer* trailer = <Trailer*>(footer + size - TRAILER_BYTES)
    memset(footer + keys_bytes, 0, size - keys_bytes)
    memcpy(trailer.magic, MAGIC, sizeof(trailer.magic))
    trailer.number = number
    trailer.records_bytes = records_end
    trailer.keys_bytes = keys_bytes
    trailer.version = VERSION
    trailer.checksum = checksum(footer, size - CHECKSUM_BYTES)
    return trailer.checksum


cdef int _read_end(const Segment* segment, Keys* keys, int64_t start, Fault* fault) noexcept nogil:
    free_keys(keys)
    keys.allocation = allocate_pages(segment.size - start)
    if keys.allocation == NULL:
        return fail(fault, OUT_OF_MEMORY)
    return read_at(segment, keys.allocation, segment.size - start, start, fault)


cdef int load_keys(const Segment* segment, Keys* keys, Fault* fault) noexcept nogil:
    """`keys` is zeroed or was loaded before, and needs `free_keys` even after a fault."""
    if _read_end(segment, keys, segment.size - PAGE, fault) < 0:
        return -1
    cdef Trailer trailer = (<Trailer*>(keys.allocation + PAGE - TRAILER_BYTES))[0]
    cdef int64_t records_end = trailer.records_bytes
    if (
        memcmp(trailer.magic, MAGIC, sizeof(trailer.magic))
        or trailer.version != VERSION
        or trailer.number != segment.number
        or trailer.checksum != segment.checksum
        or not 0 <= segment.size - TRAILER_BYTES - records_end - trailer.keys_bytes < PAGE
    ):
        return fail(fault, DAMAGED_KEYS, segment.number)
    cdef int64_t start = records_end - records_end % PAGE
    if start < segment.size - PAGE and _read_end(segment, keys, start, fault) < 0:
        return -1
    cdef const char* footer = keys.allocation + records_end - start
    if checksum(footer, segment.size - records_end - CHECKSUM_BYTES) != segment.checksum:
        return fail(fault, DAMAGED_KEYS, segment.number)
    keys.next = <const uint8_t*>footer
    keys.end = keys.next + trailer.keys_bytes
    keys.records_end = records_end
    return 0


cdef void free_keys(Keys* keys) noexcept nogil:
    free(keys.allocation)
    memset(keys, 0, sizeof(Keys))
