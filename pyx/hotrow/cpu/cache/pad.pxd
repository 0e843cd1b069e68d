"""The scratch pad: the rows that are in memory but not in a line.

They are conflict misses, and dirty rows that were evicted and are not in the store yet. All batches share the pad, so a
row has one live copy. Each stripe serves its own sets, and is a list of rows with an open-addressed index.
Rows come from malloc, unless the pad has been lent memory that a GPU can reach.
"""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from hotrow.cpu.cache.slots cimport Slot, fetch_soon, word_load


cdef struct PadRow:
    # The record follows.
    Slot slot
    int64_t id
    int64_t table

cdef struct Spares:
    # Lent rows of one size that are not in use. Each one's key points to the next.
    PadRow* first
    int64_t count

cdef struct PadStripe:
    PadRow** rows
    int32_t* index  # twice the capacity; each is a position in `rows` plus one, or zero
    int64_t count
    int64_t capacity  # a power of two, or zero
    int64_t padding[4]  # threads fill neighbouring stripes

cdef enum:
    SMALLEST_STRIPE = 64


cdef inline char* pad_record(PadRow* row) noexcept nogil:
    return <char*>(row + 1)


cdef inline PadRow* row_of_record(int64_t place) noexcept nogil:
    return <PadRow*>place - 1


cdef inline int64_t pad_row_bytes(int64_t record_bytes) noexcept nogil:
    """Records stay aligned for a GPU's widest loads."""
    return sizeof(PadRow) + (record_bytes + 15) // 16 * 16


cdef inline PadRow* _take_row(Spares* spares, int64_t record_bytes) noexcept nogil:
    if spares == NULL:
        return <PadRow*>malloc(sizeof(PadRow) + record_bytes)
    cdef PadRow* row = spares.first
    if row != NULL:
        spares[0] = Spares(<PadRow*>row.slot.key, spares.count - 1)
        fetch_soon(spares.first)
    return row


cdef inline void give_row(Spares* spares, PadRow* row) noexcept nogil:
    if spares == NULL:
        free(row)
    else:
        row.slot.key = <uint64_t>spares.first
        spares[0] = Spares(row, spares.count + 1)


cdef inline int32_t* _pad_entry(const PadStripe* stripe, int64_t table, int64_t row_id) noexcept nogil:
    """The index's entry for a row, or the empty one where it would go."""
    cdef uint64_t mixed = (<uint64_t>row_id + <uint64_t>table * 0xff51afd7ed558ccdULL) * 0xc4ceb9fe1a85ec53ULL
    cdef uint64_t mask = 2 * stripe.capacity - 1
    cdef uint64_t position = ((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ULL >> 32) & mask
    cdef PadRow* row
    while stripe.index[position]:
        row = stripe.rows[stripe.index[position] - 1]
        if row.id == row_id and row.table == table:
            break
        position = (position + 1) & mask
    return stripe.index + position


cdef inline void pad_reindex(PadStripe* stripe) noexcept nogil:
    cdef int64_t i
    if not stripe.capacity:
        return
    memset(stripe.index, 0, 2 * stripe.capacity * sizeof(int32_t))
    for i in range(stripe.count):
        _pad_entry(stripe, stripe.rows[i].table, stripe.rows[i].id)[0] = i + 1


cdef inline bint _pad_resize(PadStripe* stripe, int64_t capacity) noexcept nogil:
    cdef PadRow** rows = <PadRow**>malloc(capacity * (sizeof(PadRow*) + 2 * sizeof(int32_t)))
    if rows == NULL:
        return False
    if stripe.count:
        memcpy(rows, stripe.rows, stripe.count * sizeof(PadRow*))
    free(stripe.rows)
    stripe.rows = rows
    stripe.index = <int32_t*>(rows + capacity)
    stripe.capacity = capacity
    pad_reindex(stripe)
    return True


cdef inline PadRow* pad_find(const PadStripe* stripe, int64_t table, int64_t row_id) noexcept nogil:
    cdef int32_t entry = _pad_entry(stripe, table, row_id)[0] if stripe.count else 0
    return stripe.rows[entry - 1] if entry else NULL


cdef inline PadRow* pad_add(PadStripe* stripe, Spares* spares, int64_t table, int64_t row_id, int64_t record_bytes,
                            uint64_t state) noexcept nogil:
    """Makes room for a row that is not in the pad. NULL if memory ran out."""
    if stripe.count == stripe.capacity and not _pad_resize(stripe, max(2 * stripe.capacity, <int64_t>SMALLEST_STRIPE)):
        return NULL
    cdef PadRow* row = _take_row(spares, record_bytes)
    if row != NULL:
        row[0] = PadRow(Slot(0, state), row_id, table)
        stripe.rows[stripe.count] = row
        stripe.count += 1
        _pad_entry(stripe, table, row_id)[0] = stripe.count
    return row


cdef inline bint pad_sweep(PadStripe* stripe, uint64_t kept, Spares** spares, const int64_t* record_bytes,
                           uint64_t* bytes_held) noexcept nogil:
    """Frees the rows that have no bit of `kept`, and says whether the index is out of date. Arrays are by table."""
    cdef int64_t before = stripe.count, i
    cdef PadRow* row
    stripe.count = 0
    for i in range(before):
        fetch_soon(stripe.rows[min(i + 8, before - 1)])
        row = stripe.rows[i]
        if word_load(&row.slot.state) & kept:
            stripe.rows[stripe.count] = row
            stripe.count += 1
        else:
            bytes_held[0] -= sizeof(PadRow) + record_bytes[row.table]
            give_row(spares[row.table], row)
    if stripe.capacity > max(8 * before, <int64_t>SMALLEST_STRIPE) and _pad_resize(stripe, stripe.capacity // 2):
        return False
    return stripe.count < before


cdef inline void pad_free(PadStripe* stripe, bint lent) noexcept nogil:
    cdef int64_t i
    for i in range(0 if lent else stripe.count):
        free(stripe.rows[i])
    free(stripe.rows)
