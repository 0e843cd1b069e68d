"""The segment being written: records collect in a buffer that leaves in one write, and keys join them in blocks."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memmove, memset

from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, checksum, pack_record
from hotrow.cpu.store.keys cimport LONGEST_KEY, put_key, put_time
from hotrow.cpu.store.segment cimport KeyBlock, allocate_pages, block_end, finish_footer, footer_bytes, write_at
from hotrow.cpu.store.system cimport PAGE
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, fail


cdef enum:
    WRITE_BYTES = 2 << 20  # writes end on its multiples, so that the page cache can hold them in huge pages
    LONGEST_BLOCK = 128 << 10  # long enough to read at the disk's full speed


cdef bint open_tail(Tail* tail, int64_t largest_record, int64_t smallest_segment) noexcept nogil:
    tail.full_block = min(smallest_segment // 2, <int64_t>LONGEST_BLOCK)
    tail.least_room = round_up(largest_record + CHECKSUM_BYTES + PAGE, PAGE)
    tail.buffer = allocate_pages(WRITE_BYTES + tail.least_room + round_up(tail.full_block + 2 * LONGEST_KEY, PAGE))
    tail.keys = <uint8_t*>malloc(tail.full_block + LONGEST_KEY)
    return tail.buffer != NULL and tail.keys != NULL


cdef void close_tail(Tail* tail) noexcept nogil:
    free(tail.buffer)
    free(tail.keys)


cdef inline int64_t _most_blocks(const Tail* tail, int64_t full_size) noexcept nogil:
    return full_size // tail.full_block + 2


cdef int64_t segment_capacity(const Tail* tail, int64_t full_size, int64_t largest_record,
                              int64_t tables) noexcept nogil:
    return full_size + largest_record + footer_bytes(tables, _most_blocks(tail, full_size)) + 2 * PAGE


cdef void _start_block(Tail* tail) noexcept nogil:
    tail.keys_bytes = tail.key_count = 0
    tail.time, tail.oldest = -INFINITY, INFINITY


cdef bint start_segment(Tail* tail, Segment* segment, int64_t full_size) noexcept nogil:
    segment.blocks = <KeyBlock*>malloc(_most_blocks(tail, full_size) * sizeof(KeyBlock))
    if segment.blocks:
        tail.segment, tail.full_size = segment, full_size
        _start_block(tail)
    return segment.blocks != NULL


cdef void _finish_block(Tail* tail) noexcept nogil:
    cdef KeyBlock* block = tail.segment.blocks + tail.segment.block_count
    cdef char* keys = tail.buffer + tail.end - tail.buffer_start
    block[0] = KeyBlock(tail.end, tail.keys_bytes, tail.key_count, 0, tail.oldest)
    tail.end = block_end(block)
    memset(keys, 0, tail.end - block.start)
    memcpy(keys, tail.keys, tail.keys_bytes)
    block.checksum = checksum(keys, tail.end - block.start)
    tail.segment.block_count += 1
    _start_block(tail)


cdef bint has_room(const Tail* tail, int64_t record_bytes) noexcept nogil:
    return (
        tail.segment != NULL
        and tail.segment.size < tail.full_size
        and tail.end + record_bytes + CHECKSUM_BYTES <= round_up(tail.buffer_start + tail.least_room, WRITE_BYTES)
    )


cdef int64_t add_row(Tail* tail, const Row* row, const Table* table, double time) noexcept nogil:
    cdef int64_t offset = tail.end
    cdef uint8_t* key = tail.keys + tail.keys_bytes
    if row.data:
        pack_record(row, table, tail.buffer + offset - tail.buffer_start)
        tail.end += table.record_bytes + CHECKSUM_BYTES
        key = key if time == tail.time else put_time(key, time)
        tail.time, tail.oldest = time, min(tail.oldest, time)
    tail.keys_bytes = put_key(key, table.number, row.id, row.data == NULL) - tail.keys
    tail.key_count += 1
    if tail.keys_bytes >= tail.full_block:
        _finish_block(tail)
    tail.segment.size = tail.end + tail.keys_bytes
    return offset


cdef int64_t write_buffer(Tail* tail, Fault* fault) noexcept nogil:
    cdef int64_t filled = tail.end - tail.buffer_start
    cdef int64_t size = round_up(filled, PAGE)
    memset(tail.buffer + filled, 0, size - filled)
    return size if write_at(tail.segment, tail.buffer, size, tail.buffer_start, fault) == 0 else -1


cdef void empty_buffer(Tail* tail) noexcept nogil:
    cdef int64_t start = tail.end - tail.end % PAGE
    memmove(tail.buffer, tail.buffer + start - tail.buffer_start, tail.end - start)
    tail.buffer_start = start


cdef int64_t write_footer(Tail* tail, Fault* fault) noexcept nogil:
    """Writes what is left in the buffer too. On success the segment has its final size and checksum."""
    cdef Segment* segment = tail.segment
    cdef Tail last = tail[0]  # so that a failure leaves the block unfinished
    cdef int64_t blocks = segment.block_count
    if last.key_count:
        _finish_block(&last)
    cdef int64_t filled = last.end - last.buffer_start
    cdef int64_t size = round_up(filled + footer_bytes(segment.tables, segment.block_count), PAGE)
    cdef char* pages = allocate_pages(size)
    cdef int status = fail(fault, OUT_OF_MEMORY) if pages == NULL else 0
    if pages:
        memcpy(pages, tail.buffer, filled)
        finish_footer(segment, pages + filled, last.end, size - filled)
        status = write_at(segment, pages, size, tail.buffer_start, fault)
    free(pages)
    if status < 0:
        segment.block_count = blocks
        return -1
    segment.size = tail.buffer_start + size
    return size


cdef void forget_segment(Tail* tail) noexcept nogil:
    tail.segment = NULL
    tail.buffer_start = tail.end = 0
