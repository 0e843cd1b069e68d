"""Moves rows between the cache and the store. The directory is never locked while the store is at work.

Whoever needs a row that has a place but is not ready may load it: the first to ask marks it as loading, and the others
wait. So a failed read leaves nothing to undo, and the next batch tries again. A row stays dirty, and in memory, until
the store has taken it.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.cache.directory cimport STRIPES, Member, member_at
from hotrow.cpu.cache.gate cimport lock_exclusive, lock_shared, unlock
from hotrow.cpu.cache.locking cimport Miss
from hotrow.cpu.cache.pad cimport PadRow, PadStripe, pad_record
from hotrow.cpu.cache.slots cimport (SLOT_ABSENT, SLOT_DIRTY, SLOT_LOADING, SLOT_LOCKS, SLOT_READY, Bank, Slot,
                                     fetch_soon, line_of, slots_of, word_add, word_clear_bits, word_load, word_replace,
                                     word_set_bits)
from hotrow.cpu.embeddings.rows cimport initialize_record
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.pool cimport give_back, take
from hotrow.cpu.runtime.rounding cimport portion_start
from hotrow.cpu.runtime.threads cimport for_each
from hotrow.cpu.runtime.views cimport View
from hotrow.cpu.store.system cimport (pthread_cond_broadcast, pthread_cond_init, pthread_cond_wait, pthread_mutex_init,
                                      pthread_mutex_lock, pthread_mutex_unlock)
from hotrow.cpu.store.types cimport OUT_OF_MEMORY, fail

cdef enum:
    AHEAD = 8
    PARTS_PER_THREAD = 3  # so that the thread that writes back can still take some
    FLUSHED_AT_ONCE = 1 << 16

cdef struct Parcel:
    # Rows on their way to or from the store, and their slots.
    Row* rows
    Slot** slots
    int64_t count

cdef struct Loading:
    void* mover
    const LeasedRows* leased
    int64_t parts
    int64_t writing_item  # the one that writes back
    bint writes_back
    uint64_t faults
    Fault* fault


cdef inline bint _open_parcel(Parcel* parcel, int64_t capacity) noexcept nogil:
    parcel.rows = <Row*>take(capacity * (sizeof(Row) + sizeof(Slot*)))
    parcel.slots = <Slot**>(parcel.rows + capacity)
    parcel.count = 0
    return parcel.rows != NULL


cdef inline void _pack(Parcel* parcel, Slot* slot, int table, int64_t row_id, char* record) noexcept nogil:
    parcel.rows[parcel.count] = Row(row_id, record, table, 0, 0)
    parcel.slots[parcel.count] = slot
    parcel.count += 1


cdef inline bint _start_loading(Slot* slot, bint* busy) noexcept nogil:
    """Whether it falls to us to load a row. Sets `busy` if somebody else is doing so."""
    cdef uint64_t state = word_load(&slot.state)
    while not state & (SLOT_READY | SLOT_ABSENT | SLOT_LOADING):
        if word_replace(&slot.state, &state, state | SLOT_LOADING):
            return True
    busy[0] |= state & SLOT_LOADING != 0
    return False


cdef int _read(Mover mover, Parcel* parcel, Fault* fault) noexcept nogil:
    cdef int status = mover.log.read(parcel.rows, parcel.count, fault)
    cdef uint64_t loaded
    cdef const Row* row
    cdef int64_t i
    for i in range(0 if status else parcel.count):
        row = parcel.rows + i
        if not row.found:
            fetch_soon(parcel.rows[min(i + AHEAD, parcel.count - 1)].data)
            if mover.admits[row.table]:
                memset(row.data, 0, mover.directory.record_bytes[row.table])
            else:
                initialize_record(&mover.specs[row.table], row.id, row.data)
    for i in range(parcel.count):
        fetch_soon(parcel.slots[min(i + 4 * AHEAD, parcel.count - 1)])
        loaded = SLOT_READY if parcel.rows[i].found or not mover.admits[parcel.rows[i].table] else SLOT_ABSENT
        word_add(&parcel.slots[i].state, (0 if status else loaded) - SLOT_LOADING)
    pthread_mutex_lock(&mover.arrival_mutex)
    pthread_cond_broadcast(&mover.arrival)
    pthread_mutex_unlock(&mover.arrival_mutex)
    return status


cdef void _await_others(Mover mover, const Miss* misses, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        if misses[i].slot != NULL and word_load(&misses[i].slot.state) & SLOT_LOADING:
            pthread_mutex_lock(&mover.arrival_mutex)
            while word_load(&misses[i].slot.state) & SLOT_LOADING:
                pthread_cond_wait(&mover.arrival, &mover.arrival_mutex)
            pthread_mutex_unlock(&mover.arrival_mutex)


cdef int _load(Mover mover, const LeasedRows* leased, const Miss* misses, int64_t count, Fault* fault) noexcept nogil:
    cdef Parcel parcel
    cdef bint busy = True
    cdef int status = 0
    cdef int64_t i, position
    if not _open_parcel(&parcel, count):
        return fail(fault, OUT_OF_MEMORY)
    while busy and not status:  # once more after waiting, because the others may have failed
        busy = False
        parcel.count = 0
        for i in range(count):
            fetch_soon(misses[min(i + 4 * AHEAD, count - 1)].slot)
            if misses[i].slot != NULL and _start_loading(misses[i].slot, &busy):
                position = misses[i].position
                _pack(&parcel, misses[i].slot, misses[i].table, leased.ids[position], <char*>leased.places[position])
        if parcel.count:
            status = _read(mover, &parcel, fault)
        if busy and not status:
            _await_others(mover, misses, count)
    give_back(parcel.rows)
    return status


cdef void _serve_item(void* argument, int64_t item, int worker) noexcept nogil:
    cdef Loading* job = <Loading*>argument
    cdef int64_t part = item - (item > job.writing_item), start, stop
    cdef Fault fault
    cdef int status = 0
    if item != job.writing_item:
        start = portion_start(job.leased.miss_count, job.parts, part)
        stop = portion_start(job.leased.miss_count, job.parts, part + 1)
        status = _load(<Mover>job.mover, job.leased, job.leased.misses + start, stop - start, &fault)
    elif job.writes_back and not word_load(&job.faults):
        status = (<Mover>job.mover).write_back(&fault)
    if status and word_add(&job.faults, 1) == 1:
        job.fault[0] = fault


cdef inline void _pack_dirty(Parcel* parcel, Slot* slot, int table, int64_t row_id, char* record) noexcept nogil:
    # It is marked clean before it is copied, so that an update in between makes it dirty again.
    word_clear_bits(&slot.state, SLOT_DIRTY)
    _pack(parcel, slot, table, row_id, record)


cdef int _append(Mover mover, Parcel* parcel, Fault* fault) noexcept nogil:
    cdef int status = mover.log.append(parcel.rows, parcel.count, fault) if parcel.count else 0
    cdef int64_t i
    for i in range(parcel.count if status else 0):
        word_set_bits(&parcel.slots[i].state, SLOT_DIRTY)
    parcel.count = 0
    return status


cdef int _empty_pad(Mover mover, uint64_t spared, Fault* fault) noexcept nogil:
    """Appends the pad's dirty rows, except those with any bit of `spared`, and frees what is then of no use."""
    cdef Parcel parcel
    cdef const PadStripe* stripe
    cdef PadRow* row
    cdef int64_t number, i
    lock_exclusive(&mover.directory.lock)
    cdef bint opened = _open_parcel(&parcel, mover.directory.counts.pad_rows)
    for number in range(STRIPES if opened else 0):
        stripe = &mover.directory.pad[number]
        for i in range(stripe.count):
            fetch_soon(stripe.rows[min(i + AHEAD, stripe.count - 1)])
            row = stripe.rows[i]
            if word_load(&row.slot.state) & (SLOT_DIRTY | spared) == SLOT_DIRTY:
                _pack_dirty(&parcel, &row.slot, row.table, row.id, pad_record(row))
    unlock(&mover.directory.lock)
    cdef int status = _append(mover, &parcel, fault) if opened else fail(fault, OUT_OF_MEMORY)
    give_back(parcel.rows)
    mover.directory.sweep_pad()
    mover.behind = status != 0
    return status


cdef int _flush_bank(Mover mover, const Bank* bank, Parcel* parcel, Fault* fault) noexcept nogil:
    cdef const Member* owner
    cdef Slot* slot
    cdef int64_t set_number
    cdef int way
    for set_number in range(bank.sets):
        if parcel.count + bank.ways > FLUSHED_AT_ONCE and _append(mover, parcel, fault):
            return -1
        for way in range(bank.ways):
            slot = slots_of(bank, set_number) + way
            if word_load(&slot.state) & SLOT_DIRTY:
                owner = member_at(mover.directory, bank, slot.key)
                _pack_dirty(parcel, slot, owner.table, slot.key - owner.first_key,
                            line_of(bank, set_number, slot.state))
    return _append(mover, parcel, fault)


cdef inline void _copy_row(Copies* copies, int64_t row_id, const char* record, int64_t size) noexcept nogil:
    if copies.count < copies.capacity:
        copies.ids[copies.count] = row_id
        memcpy(copies.records + copies.count * size, record, size)
    copies.count += 1


cdef void _copy_dirty_lines(Mover mover, const Bank* bank, Copies* by_table) noexcept nogil:
    cdef const Member* owner
    cdef Slot* slot
    cdef int64_t set_number
    cdef int way
    for set_number in range(bank.sets):
        for way in range(bank.ways):
            slot = slots_of(bank, set_number) + way
            if word_load(&slot.state) & SLOT_DIRTY:
                owner = member_at(mover.directory, bank, slot.key)
                _copy_row(by_table + owner.table, slot.key - owner.first_key, line_of(bank, set_number, slot.state),
                          bank.line_bytes)


@cython.final
cdef class Mover:
    def __cinit__(self, Directory directory not None, RowLog log not None, specs, bytes admits not None):
        cdef View view
        self.directory = directory
        self.log = log
        self.specs_array = contiguous(specs, &view)
        self.specs = <const TableSpec*>view.data
        if len(admits) != directory.table_count:
            raise ValueError("there must be one flag for each table")
        self.admits_bytes = admits
        self.admits = self.admits_bytes
        pthread_mutex_init(&self.writing_back, NULL)
        pthread_mutex_init(&self.arrival_mutex, NULL)
        pthread_cond_init(&self.arrival, NULL)

    cdef void copy_dirty(self, Copies* by_table) noexcept nogil:
        """Nothing else may be assigning, moving or changing rows."""
        cdef PadRow* row
        cdef int64_t number, i
        for number in range(STRIPES):
            for i in range(self.directory.pad[number].count):
                row = self.directory.pad[number].rows[i]
                if word_load(&row.slot.state) & SLOT_DIRTY:
                    _copy_row(by_table + row.table, row.id, pad_record(row), self.directory.record_bytes[row.table])
        for number in range(self.directory.bank_count):
            _copy_dirty_lines(self, &self.directory.banks[number], by_table)

    cdef bint forget(self, const Row* rows, int64_t count, uint64_t spared) noexcept nogil:
        """Empties the rows' slots, except those with any bit of `spared`. Returns whether any of them is locked.

        Nothing else may be assigning, moving, reading or changing rows.
        """
        cdef bint locked = False
        cdef char* record
        cdef Slot* slot
        cdef int64_t i
        lock_shared(&self.directory.states)  # a lease can end on any thread, at any time
        for i in range(count):
            self.directory.prefetch_set(rows[min(i + AHEAD, count - 1)].table, rows[min(i + AHEAD, count - 1)].id)
            slot = self.directory.slot_of(rows[i].table, rows[i].id, &record)
            if slot and not word_load(&slot.state) & spared:
                locked |= word_load(&slot.state) & SLOT_LOCKS != 0
                word_clear_bits(&slot.state, SLOT_READY | SLOT_ABSENT | SLOT_DIRTY)
        unlock(&self.directory.states)
        return locked

    cdef int peek(self, Row* rows, int64_t count, char* found, Fault* fault) noexcept nogil:
        """Says which rows exist, and copies those that have `data`, without changing what the cache holds.

        Nothing else may be assigning, moving or changing rows.
        """
        cdef const Slot* slot
        cdef char* record
        cdef int64_t i
        for i in range(count):
            self.directory.prefetch_set(rows[min(i + AHEAD, count - 1)].table, rows[min(i + AHEAD, count - 1)].id)
            slot = self.directory.slot_of(rows[i].table, rows[i].id, &record)
            found[i] = slot != NULL and word_load(&slot.state) & SLOT_DIRTY != 0
            if slot != NULL and rows[i].data != NULL and word_load(&slot.state) & SLOT_READY != 0:
                memcpy(rows[i].data, record, self.directory.record_bytes[rows[i].table])
                rows[i].data = NULL
        cdef int status = self.log.read(rows, count, fault)
        for i in range(0 if status else count):
            found[i] |= rows[i].found
        return status

    cdef int load(self, const LeasedRows* leased, int team, bint writes_back, Fault* fault) noexcept nogil:
        """Returns when all of the leased rows are ready. A team writes back meanwhile, and one thread afterwards."""
        cdef int64_t parts = PARTS_PER_THREAD * team if team > 1 else 1
        cdef Loading job = Loading(<void*>self, leased, parts, team == 1, writes_back, 0, fault)
        for_each(_serve_item, &job, parts + 1, team)
        return -1 if job.faults else 0

    cdef int write_back(self, Fault* fault) noexcept nogil:
        """Sends the pad's unlocked rows to the store, once they are a quarter of it: that pays for walking it."""
        cdef int64_t rows = word_load(&self.directory.counts.pad_rows)
        cdef int64_t idle = rows - <int64_t>word_load(&self.directory.counts.locked_pad_rows)
        if not self.behind and (idle <= 0 or 4 * idle < rows):
            return 0
        pthread_mutex_lock(&self.writing_back)
        cdef int status = _empty_pad(self, SLOT_LOCKS, fault)
        pthread_mutex_unlock(&self.writing_back)
        return status

    cdef int flush(self, Fault* fault) noexcept nogil:
        """Sends every dirty row to the store. Nothing else may be assigning, moving or changing rows."""
        cdef Parcel parcel
        cdef int64_t bank
        if not _open_parcel(&parcel, FLUSHED_AT_ONCE):
            return fail(fault, OUT_OF_MEMORY)
        lock_shared(&self.directory.states)
        cdef int status = _empty_pad(self, 0, fault)
        for bank in range(self.directory.bank_count):
            status = status or _flush_bank(self, &self.directory.banks[bank], &parcel, fault)
        unlock(&self.directory.states)
        give_back(parcel.rows)
        return status
