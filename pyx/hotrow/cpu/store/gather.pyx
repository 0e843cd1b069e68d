"""From the places of records to as few reads as pay: sorts them, merges neighbours, and checks what comes back."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, prefetch_record, unpack_record
from hotrow.cpu.store.reads cimport Extent, read_extents
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, Fault, Table, fail


cdef enum:
    WIDEST_GAP = 16 << 10  # reading this much costs a device and the kernel about what one more request does
    LONGEST_EXTENT = 64 << 10
    DIGIT_BITS = 8
    DIGITS = 1 << DIGIT_BITS

cdef struct Job:
    const Wanted* wanted
    const Table* tables


cdef inline int64_t _size(const Wanted* wanted, const Table* tables) noexcept nogil:
    return wanted.segment.record_bytes[tables[wanted.row.table].number]


cdef inline void _unpack(const Wanted* wanted, const Table* tables, const char* record) noexcept nogil:
    wanted.row.found = unpack_record(record, _size(wanted, tables), tables + wanted.row.table, wanted.row)


cdef inline uint64_t _page(const Wanted* wanted) noexcept nogil:
    return (<uint64_t>wanted.slot << 32 | wanted.offset) >> 12


cdef void _sort_by_page(Wanted* wanted, int64_t count) noexcept nogil:
    """A radix sort that skips the digits on which all agree."""
    cdef int64_t starts[DIGITS + 1]
    cdef Wanted* source = wanted
    cdef Wanted* target = wanted + count
    cdef uint64_t differing = 0
    cdef int64_t i, digit
    cdef int shift = 0
    for i in range(count):
        differing |= _page(wanted + i) ^ _page(wanted)
    while differing >> shift:
        if not differing >> shift & 1:
            shift += 1
            continue
        memset(starts, 0, sizeof(starts))
        for i in range(count):
            starts[(_page(source + i) >> shift) % DIGITS + 1] += 1
        for digit in range(DIGITS):
            starts[digit + 1] += starts[digit]
        for i in range(count):
            digit = (_page(source + i) >> shift) % DIGITS
            target[starts[digit]] = source[i]
            starts[digit] += 1
        source, target = target, source
        shift += DIGIT_BITS
    if source != wanted:
        memcpy(wanted, source, count * sizeof(Wanted))


cdef int64_t _merge(const Job* job, int64_t count, Extent* extents) noexcept nogil:
    cdef Extent* last = NULL
    cdef const Wanted* wanted
    cdef int64_t i, start, end, made = 0
    for i in range(count):
        wanted = job.wanted + i
        start = wanted.offset - wanted.offset % wanted.segment.alignment
        end = round_up(wanted.offset + _size(wanted, job.tables) + CHECKSUM_BYTES, wanted.segment.alignment)
        if (
            last != NULL
            and last.segment == wanted.segment
            and start <= last.offset + last.size + WIDEST_GAP
            and end <= last.offset + LONGEST_EXTENT
        ):
            end = max(end, last.offset + last.size)
            last.offset = min(start, last.offset)  # within a page, records are in no order
            last.size = end - last.offset
            last.end = i + 1
        else:
            last = extents + made
            last[0] = Extent(wanted.segment, start, end - start, i, i + 1)
            made += 1
    return made


cdef void _deliver(void* argument, const Extent* extent, const char* data) noexcept nogil:
    cdef const Job* job = <const Job*>argument
    cdef int64_t i
    for i in range(extent.first, extent.end):
        _unpack(job.wanted + i, job.tables, data + (job.wanted[i].offset - extent.offset))


cdef int64_t _copy_from_memory(const Wanted* wanted, int64_t count, const Table* tables) noexcept nogil:
    cdef const Wanted* ahead
    cdef int64_t i, total = 0
    for i in range(count):
        ahead = wanted + min(i + 4, count - 1)
        prefetch_record(ahead.segment.memory + ahead.offset, _size(ahead, tables))
        _unpack(wanted + i, tables, wanted[i].segment.memory + wanted[i].offset)
        total += _size(wanted + i, tables)
    return total


cdef int64_t gather(Wanted* wanted, int64_t count, const Table* tables, Fault* fault) noexcept nogil:
    if wanted.segment.memory:
        return _copy_from_memory(wanted, count, tables)
    cdef Job job = Job(wanted, tables)
    cdef Extent* extents = <Extent*>take(count * sizeof(Extent))
    if extents == NULL:
        return fail(fault, OUT_OF_MEMORY)
    _sort_by_page(wanted, count)
    cdef int64_t i, total = 0, made = _merge(&job, count, extents)
    for i in range(made):
        total += extents[i].size
    if read_extents(extents, made, _deliver, &job, fault) < 0:
        total = -1
    give_back(extents)
    return total
