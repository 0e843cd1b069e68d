"""The segment being written: records collect in a buffer that leaves in one write, and keys wait for the seal."""

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove, memset

from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, pack_record
from hotrow.cpu.store.segment cimport LONGEST_KEY, TRAILER_BYTES, allocate_pages, finish_footer, put_varint, write_at
from hotrow.cpu.store.system cimport PAGE
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, Fault, Row, fail


cdef bint has_room(const Tail* tail, int64_t record_bytes) noexcept nogil:
    return (
        tail.segment != NULL
        and tail.segment.size < tail.full_size
        and tail.records_end - tail.buffer_start + record_bytes + CHECKSUM_BYTES <= tail.buffer_bytes
    )


cdef int64_t add_record(Tail* tail, const Row* row, int64_t record_bytes) noexcept nogil:
    cdef uint8_t* keys
    if tail.keys_bytes + LONGEST_KEY > tail.keys_capacity:
        keys = <uint8_t*>realloc(tail.keys, tail.keys_capacity * 3 // 2 + PAGE)
        if keys == NULL:
            return -1
        tail.keys = keys
        tail.keys_capacity = tail.keys_capacity * 3 // 2 + PAGE
    cdef int64_t offset = tail.records_end
    pack_record(row, record_bytes, tail.buffer + offset - tail.buffer_start)
    tail.records_end += record_bytes + CHECKSUM_BYTES
    tail.keys_bytes = put_varint(put_varint(tail.keys + tail.keys_bytes, row.table), row.id) - tail.keys
    tail.segment.size = tail.records_end + tail.keys_bytes
    return offset


cdef int64_t write_buffer(Tail* tail, Fault* fault) noexcept nogil:
    cdef int64_t filled = tail.records_end - tail.buffer_start
    cdef int64_t size = round_up(filled, PAGE)
    memset(tail.buffer + filled, 0, size - filled)
    return size if write_at(tail.segment, tail.buffer, size, tail.buffer_start, fault) == 0 else -1


cdef void empty_buffer(Tail* tail) noexcept nogil:
    cdef int64_t start = tail.records_end - tail.records_end % PAGE
    memmove(tail.buffer, tail.buffer + start - tail.buffer_start, tail.records_end - start)
    tail.buffer_start = start


cdef int64_t write_footer(Tail* tail, Fault* fault) noexcept nogil:
    """Writes what is left in the buffer too. On success the segment has its final size and checksum."""
    cdef Segment* segment = tail.segment
    cdef int64_t filled = tail.records_end - tail.buffer_start
    cdef int64_t size = round_up(filled + tail.keys_bytes + TRAILER_BYTES, PAGE)
    cdef char* pages = allocate_pages(size)
    if pages == NULL:
        return fail(fault, OUT_OF_MEMORY)
    memcpy(pages, tail.buffer, filled)
    memcpy(pages + filled, tail.keys, tail.keys_bytes)
    segment.checksum = finish_footer(pages + filled, size - filled, segment.number, tail.records_end, tail.keys_bytes)
    cdef int status = write_at(segment, pages, size, tail.buffer_start, fault)
    free(pages)
    if status < 0:
        return -1
    segment.size = tail.buffer_start + size
    return size


cdef void forget_segment(Tail* tail) noexcept nogil:
    free(tail.keys)
    tail.keys = NULL
    tail.segment = NULL
    tail.buffer_start = tail.records_end = tail.keys_bytes = tail.keys_capacity = 0
