"""Segments: the files of a store, or blocks of host memory with the same bytes.

A segment is runs of records, each followed by a block of their keys, and then a footer that lists the blocks; see
docs/storage-format.md. Once sealed it never changes. Reads in flight hold references to it, so compaction can drop it
at any moment.
"""

from libc.errno cimport EINTR, EINVAL, errno
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset
from posix.fcntl cimport O_CREAT, O_EXCL, O_RDONLY, O_RDWR
from posix.stat cimport fstat, struct_stat
from posix.stdlib cimport posix_memalign
from posix.unistd cimport close, pread, pwrite

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, checksum
from hotrow.cpu.store.page_cache cimport close_mapping, copy_resident, is_kept, is_resident, note_write, open_mapping
from hotrow.cpu.store.system cimport (
    O_CLOEXEC,
    PAGE,
    Piece,
    atomic_add,
    direct_alignment,
    expect_random_reads,
    openat,
    pthread_atfork,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_create,
    pthread_detach,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
    set_direct,
    unlinkat,
)
from hotrow.cpu.store.types cimport DAMAGED_KEYS, OUT_OF_MEMORY, SYSTEM_ERROR, WRONG_SIZE, Fault, fail


cdef enum:
    VERSION = 2
    LARGEST_RECORD = 1 << 28
    SECTOR = 512
    NAME_BYTES = 32
    SMALLEST_MAPPED = 4 << 20

cdef struct Trailer:
    char magic[8]
    int64_t number
    uint32_t footer_start
    uint32_t footer_bytes
    uint32_t version
    uint32_t checksum

cdef const char* MAGIC = b"hotrowsg"

cdef pthread_mutex_t _closing_lock
cdef pthread_cond_t _closed
cdef int _closing, _waiting  # threads that close a deleted file, and that wait for those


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


cdef void _forgo_direct(Segment* segment) noexcept nogil:
    set_direct(segment.fd, False)
    expect_random_reads(segment.fd)
    segment.alignment = 1


cdef bint _open_file(Segment* segment, int directory, int flags, bint direct) noexcept nogil:
    cdef char name[NAME_BYTES]
    segment.fd = openat(directory, _name(name, segment.number), flags | O_CLOEXEC, 0o666)
    if segment.fd < 0:
        return False
    cdef int64_t alignment = direct_alignment(segment.fd) if direct else 0
    if alignment == 0 or alignment > PAGE or set_direct(segment.fd, True) < 0:
        _forgo_direct(segment)
    elif alignment > 0:
        segment.alignment = max(alignment, <int64_t>SECTOR)
    return True


cdef void _find_alignment(Segment* segment) noexcept nogil:
    """Where the file system does not say, a read is tried."""
    if segment.alignment:
        return
    cdef char* page = allocate_pages(PAGE)
    if page != NULL and pread(segment.fd, page, SECTOR, SECTOR) == SECTOR:
        segment.alignment = SECTOR
    elif page != NULL and pread(segment.fd, page, PAGE, 0) == PAGE:
        segment.alignment = PAGE
    else:
        _forgo_direct(segment)
    free(page)


cdef bint _set_sizes(Segment* segment, const void* record_bytes, int64_t tables) noexcept nogil:
    cdef int64_t table
    segment.record_bytes = <uint32_t*>malloc((tables + 1) * sizeof(uint32_t))
    if segment.record_bytes == NULL:
        return False
    memcpy(segment.record_bytes, record_bytes, tables * sizeof(uint32_t))
    segment.tables, segment.offset_shift = tables, 2
    for table in range(tables):
        segment.offset_shift = 0 if segment.record_bytes[table] % 4 else segment.offset_shift
    return True


cdef Segment* create_segment(int directory, int64_t number, int64_t capacity, bint direct, bint will_be_read,
                             Sizes sizes, Fault* fault) noexcept nogil:
    cdef Segment* segment = _new_segment(number, fault)
    if segment == NULL:
        return NULL
    segment.version = VERSION
    if not _set_sizes(segment, sizes.record_bytes, sizes.tables):
        return _abandon(segment, fault, OUT_OF_MEMORY)
    if directory != IN_MEMORY:
        if _open_file(segment, directory, O_RDWR | O_CREAT | O_EXCL, direct):
            open_mapping(&segment.mapping, segment.fd, 0, capacity, will_be_read)
            return segment
        return _abandon(segment, fault, SYSTEM_ERROR)
    segment.capacity = capacity
    segment.memory = <char*>(map_huge_pages(capacity) if capacity >= SMALLEST_MAPPED else malloc(capacity))
    return segment if segment.memory else _abandon(segment, fault, OUT_OF_MEMORY)


cdef Segment* open_segment(int directory, int64_t number, int64_t size, uint32_t crc, bint direct, Sizes of_version1,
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
    if _read_footer(segment, of_version1, fault) < 0:
        release_segment(segment)
        return NULL
    open_mapping(&segment.mapping, segment.fd, size, size, False)
    return segment


cdef void close_file(Segment* segment) noexcept nogil:
    close_mapping(&segment.mapping)
    if segment.fd >= 0:
        close(segment.fd)
    segment.fd = -1


cdef void _free_segment(Segment* segment) noexcept nogil:
    close_file(segment)
    free(segment.record_bytes)
    free(segment.blocks)
    if segment.memory and segment.capacity >= SMALLEST_MAPPED:
        unmap_huge_pages(segment.memory, segment.capacity)
    else:
        free(segment.memory)
    free(segment)


cdef void* _close_deleted(void* segment) noexcept nogil:
    global _closing
    _free_segment(<Segment*>segment)
    pthread_mutex_lock(&_closing_lock)
    _closing -= 1
    pthread_cond_broadcast(&_closed)
    pthread_mutex_unlock(&_closing_lock)
    return NULL


cdef bint _close_later(Segment* segment) noexcept nogil:
    """The last close of a deleted file frees its space. Even for a small one, a disk may take half a second."""
    global _closing
    cdef pthread_t thread
    pthread_mutex_lock(&_closing_lock)
    cdef bint started = _waiting == 0 and pthread_create(&thread, NULL, _close_deleted, segment) == 0
    _closing += started
    pthread_mutex_unlock(&_closing_lock)
    if started:
        pthread_detach(thread)
    return started


cdef void _lock_once_closed() noexcept nogil:
    global _waiting
    pthread_mutex_lock(&_closing_lock)
    _waiting += 1
    while _closing:
        pthread_cond_wait(&_closed, &_closing_lock)
    _waiting -= 1


cdef void _unlock_closing() noexcept nogil:
    pthread_mutex_unlock(&_closing_lock)


cdef void finish_closing() noexcept nogil:
    _lock_once_closed()
    _unlock_closing()


cdef void _reset_closing() noexcept nogil:
    global _closing, _waiting
    _closing = _waiting = 0
    pthread_mutex_init(&_closing_lock, NULL)
    pthread_cond_init(&_closed, NULL)


_reset_closing()
pthread_atfork(_lock_once_closed, _unlock_closing, _reset_closing)  # a child would keep their space for good


cdef void release_segment(Segment* segment) noexcept nogil:
    if atomic_add(&segment.references, -1) == 0 and not (segment.deleted and _close_later(segment)):
        _free_segment(segment)


cdef void delete_file(int directory, Segment* segment) noexcept nogil:
    cdef char name[NAME_BYTES]
    if directory != IN_MEMORY:  # a file that stays is swept up after the next checkpoint
        segment.deleted = unlinkat(directory, _name(name, segment.number), 0) == 0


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


cdef int _write_file(Segment* segment, const char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil:
    cdef int64_t written, done = 0
    while done < size:
        written = pwrite(segment.fd, data + done, size - done, offset + done)
        if written < 0 and errno == EINVAL and segment.alignment != 1:
            _forgo_direct(segment)  # the file system wants larger blocks, or a write was cut off inside one
        elif written < 0 and errno != EINTR:
            return fail(fault, SYSTEM_ERROR, segment.number, errno)
        done += max(written, 0)
    return 0


cdef int write_at(Segment* segment, const char* data, int64_t size, int64_t offset, Fault* fault) noexcept nogil:
    if segment.memory:
        memcpy(segment.memory + offset, data, size)
        return 0
    cdef bint buffered = is_kept(&segment.mapping)
    if buffered:
        set_direct(segment.fd, False)  # reads in flight are right either way
    cdef int status = _write_file(segment, data, size, offset, fault)
    if buffered and segment.alignment != 1:
        set_direct(segment.fd, True)
    if status == 0:
        _find_alignment(segment)
        note_write(&segment.mapping, offset, size)
    return status


cdef const char* read_range(const Segment* segment, int64_t start, int64_t size, char** allocation,
                            Fault* fault) noexcept nogil:
    cdef int64_t first = start - start % PAGE, length = round_up(start + size, PAGE) - first, faults = -1
    cdef Piece piece
    free(allocation[0])
    allocation[0] = allocate_pages(length)
    if allocation[0] == NULL:
        fail(fault, OUT_OF_MEMORY)
        return NULL
    if is_resident(&segment.mapping):
        piece = Piece(segment.mapping.address + first, length)
        if copy_resident(&piece, 1, allocation[0], length, &faults):
            return allocation[0] + start - first
    return allocation[0] + start - first if read_at(segment, allocation[0], length, first, fault) == 0 else NULL


cdef int64_t footer_bytes(int64_t tables, int64_t blocks) noexcept nogil:
    return (1 + tables) * sizeof(uint32_t) + blocks * sizeof(KeyBlock) + sizeof(Trailer)


cdef void finish_footer(Segment* segment, char* footer, int64_t start, int64_t size) noexcept nogil:
    cdef Trailer* trailer = <Trailer*>(footer + size - sizeof(Trailer))
    cdef uint32_t tables = segment.tables
    memset(footer, 0, size)
    memcpy(footer, &tables, 4)
    memcpy(footer + 4, segment.record_bytes, 4 * tables)
    if segment.block_count:
        memcpy(footer + 4 + 4 * tables, segment.blocks, segment.block_count * sizeof(KeyBlock))
    memcpy(trailer.magic, MAGIC, sizeof(trailer.magic))
    trailer.number, trailer.version = segment.number, VERSION
    trailer.footer_start, trailer.footer_bytes = start, footer_bytes(tables, segment.block_count) - sizeof(Trailer)
    segment.checksum = trailer.checksum = checksum(footer, size - CHECKSUM_BYTES)


cdef int _take_footer(Segment* segment, const char* footer, const Trailer* trailer) noexcept nogil:
    """Returns the kind of fault, if any. What passes is safe to read by."""
    cdef uint32_t tables = 0
    cdef int64_t i, end = 0
    cdef const KeyBlock* block
    memcpy(&tables, footer, 4)
    cdef int64_t listed = <int64_t>trailer.footer_bytes - 4 - 4 * <int64_t>tables
    if listed < 0 or listed % sizeof(KeyBlock):
        return DAMAGED_KEYS
    segment.blocks, segment.block_count = <KeyBlock*>malloc(listed + 1), listed // sizeof(KeyBlock)
    if segment.blocks == NULL or not _set_sizes(segment, footer + 4, tables):
        return OUT_OF_MEMORY
    memcpy(segment.blocks, footer + 4 + 4 * <int64_t>tables, listed)
    for i in range(tables):
        if not 1 <= segment.record_bytes[i] <= LARGEST_RECORD:
            return DAMAGED_KEYS
    for i in range(segment.block_count):
        block = segment.blocks + i
        if block.start < end or block.count > block.size // 2 or block.oldest != block.oldest:
            return DAMAGED_KEYS
        end = block_end(block)
    return 0 if end == trailer.footer_start else DAMAGED_KEYS


cdef int _take_version1(Segment* segment, Sizes sizes, const Trailer* trailer) noexcept nogil:
    """Its footer is its one block of keys."""
    cdef int64_t table, count = 0
    segment.blocks, segment.block_count = <KeyBlock*>malloc(sizeof(KeyBlock)), 1
    if segment.blocks == NULL or not _set_sizes(segment, sizes.record_bytes, sizes.tables):
        return OUT_OF_MEMORY
    for table in range(sizes.tables):
        count = max(count, trailer.footer_start // (<int64_t>sizes.record_bytes[table] + CHECKSUM_BYTES))
    count = min(count, <int64_t>trailer.footer_bytes // 2)
    segment.blocks[0] = KeyBlock(trailer.footer_start, trailer.footer_bytes, count, trailer.checksum, -INFINITY)
    return 0


cdef int _read_footer(Segment* segment, Sizes of_version1, Fault* fault) noexcept nogil:
    cdef char* allocation = NULL
    cdef const char* data = read_range(segment, segment.size - sizeof(Trailer), sizeof(Trailer), &allocation, fault)
    cdef Trailer trailer
    cdef int kind = DAMAGED_KEYS
    if data:
        trailer = (<Trailer*>data)[0]
        segment.version = trailer.version
    if (
        data
        and memcmp(trailer.magic, MAGIC, sizeof(trailer.magic)) == 0
        and (trailer.number == segment.number and trailer.checksum == segment.checksum)
        and 0 <= segment.size - <int64_t>sizeof(Trailer) - trailer.footer_start - trailer.footer_bytes < PAGE
    ):
        if trailer.version == 1:
            kind = _take_version1(segment, of_version1, &trailer)
        elif trailer.version == VERSION:
            data = read_range(segment, trailer.footer_start, segment.size - trailer.footer_start, &allocation, fault)
            if data and checksum(data, segment.size - trailer.footer_start - CHECKSUM_BYTES) == segment.checksum:
                kind = _take_footer(segment, data, &trailer)
    free(allocation)
    return -1 if data == NULL else fail(fault, kind, segment.number) if kind else 0
