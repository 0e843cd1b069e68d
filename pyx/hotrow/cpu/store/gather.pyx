"""From the places of records to their checked bytes.

Those in the page cache are copied, a bundle at a time. The others become as few reads as pay: they are sorted, and
neighbours are merged.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.rounding cimport round_up
from hotrow.cpu.store.checksum cimport CHECKSUM_BYTES, prefetch_record, unpack_record
from hotrow.cpu.store.page_cache cimport MOST_PIECES, copy_resident, is_resident
from hotrow.cpu.store.reads cimport Extent, read_extents
from hotrow.cpu.store.system cimport Piece, prefetch
from hotrow.cpu.store.types cimport DAMAGED_RECORD, OUT_OF_MEMORY, Fault, Table, fail


cdef enum:
    WIDEST_GAP = 16 << 10  # reading this much costs a device and the kernel about what one more request does
    LONGEST_EXTENT = 64 << 10
    DIGIT_BITS = 8
    DIGITS = 1 << DIGIT_BITS
    BUNDLE_BYTES = 24 << 10  # stays in L1
    BURST = 8
    NEAR = 4
    BUNDLE_RECORDS = 512
    WIDEST_COPIED_GAP = 512  # copying this much costs about what one more piece does

cdef struct Bundle:
    # Records that one system call copies.
    Piece pieces[MOST_PIECES]
    int piece_count
    int64_t size
    int64_t count
    int64_t starts[BUNDLE_RECORDS]  # in the copy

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


cdef inline char* _record(const Wanted* wanted) noexcept nogil:
    return (wanted.segment.memory if wanted.segment.memory else wanted.segment.mapping.address) + wanted.offset


cdef inline void _prefetch(const Wanted* wanted, int64_t turn, int64_t lead, int64_t count,
                           const Table* tables) noexcept nogil:
    """The record that is `lead` places on, and rows that will soon be filled. A prefetch never faults.

    It does wait for its address to be translated, but neighbours wait together. So first lines go ahead, in bursts.
    """
    cdef int64_t i
    if turn % BURST == 0:
        for i in range(turn + lead + BURST, min(turn + lead + 2 * BURST, count)):
            prefetch(_record(wanted + i))
        for i in range(turn + BURST, min(turn + 2 * BURST, count)):
            prefetch(wanted[i].row.data)
    if turn + lead < count:
        prefetch_record(_record(wanted + turn + lead), _size(wanted + turn + lead, tables) + CHECKSUM_BYTES)
    if turn + NEAR < count:
        prefetch_record(wanted[turn + NEAR].row.data, tables[wanted[turn + NEAR].row.table].record_bytes)


cdef int64_t _copy_from_memory(const Wanted* wanted, int64_t count, const Table* tables) noexcept nogil:
    cdef int64_t i, total = 0
    for i in range(count):
        _prefetch(wanted, i, NEAR, count, tables)
        _unpack(wanted + i, tables, _record(wanted + i))
        total += _size(wanted + i, tables)
    return total


cdef void _fill_bundle(Bundle* bundle, const Wanted* wanted, int64_t count, const Table* tables) noexcept nogil:
    """With the first few records. It has none if the first one's file has ceased to be resident."""
    cdef char* start
    cdef char* end = NULL
    cdef int64_t size, copied = 0, taken = 0
    cdef int pieces = 0
    while taken < min(count, <int64_t>BUNDLE_RECORDS) and pieces < MOST_PIECES and copied < BUNDLE_BYTES:
        if not is_resident(&wanted[taken].segment.mapping):
            break
        start, size = _record(wanted + taken), _size(wanted + taken, tables) + CHECKSUM_BYTES
        if pieces and <uint64_t>(start - end) <= WIDEST_COPIED_GAP:
            bundle.pieces[pieces - 1].size += start - end + size
            copied += start - end
        else:
            bundle.pieces[pieces] = Piece(start, size)
            pieces += 1
        bundle.starts[taken], end = copied, start + size
        copied += size
        taken += 1
    bundle.piece_count, bundle.size, bundle.count = pieces, copied, taken


cdef int64_t _copy_from_page_cache(Wanted* wanted, int64_t count, const Table* tables, int64_t* total) noexcept nogil:
    """Leaves the records that it could not copy, or found damaged, at the front. Returns how many."""
    cdef Wanted* resident = wanted + count
    cdef int64_t i, left = 0, waiting = 0, largest = 0, faults = -1
    for i in range(count):
        if is_resident(&wanted[i].segment.mapping):
            resident[waiting], largest = wanted[i], max(largest, _size(wanted + i, tables))
            waiting += 1
        else:
            wanted[left] = wanted[i]
            left += 1
    cdef char* copy = <char*>take(BUNDLE_BYTES + WIDEST_COPIED_GAP + largest + CHECKSUM_BYTES) if waiting else NULL
    cdef Bundle bundle
    cdef bint copied
    while waiting and copy:
        _fill_bundle(&bundle, resident, waiting, tables)
        if bundle.count == 0:
            break
        copied = copy_resident(bundle.pieces, bundle.piece_count, copy, bundle.size, &faults)
        total[0] += bundle.size
        for i in range(bundle.count):
            _prefetch(resident, i, bundle.count, waiting, tables)  # the next bundle, since the kernel will not
            if copied:
                _unpack(resident + i, tables, copy + bundle.starts[i])
            if not (copied and resident[i].row.found):
                wanted[left] = resident[i]
                left += 1
        resident += bundle.count
        waiting -= bundle.count
    give_back(copy)
    memmove(wanted + left, resident, waiting * sizeof(Wanted))
    return left + waiting


cdef int64_t _read_from_disk(Wanted* wanted, int64_t count, const Table* tables, Fault* fault) noexcept nogil:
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


cdef int64_t gather(Wanted* wanted, int64_t count, const Table* tables, bint strict, Fault* fault) noexcept nogil:
    cdef int64_t i, copied = 0, fetched = 0
    if wanted.segment.memory:
        copied = _copy_from_memory(wanted, count, tables)
    else:
        count = _copy_from_page_cache(wanted, count, tables, &copied) if strict else count
        fetched = _read_from_disk(wanted, count, tables, fault) if count else 0
    if fetched < 0:
        return -1
    for i in range(count if strict else 0):
        if not wanted[i].row.found:
            return fail(fault, DAMAGED_RECORD, wanted[i].segment.number)
    return copied + fetched
