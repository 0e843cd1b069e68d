"""What passes between a GPU's lines and the pad behind them: a probe's misses one way, and their rows the other.

It only reads and writes host memory. When the device may touch that memory is decided in device_cache.pyx.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.cache.directory cimport Directory, Member, member_at
from hotrow.cpu.cache.gate cimport lock_exclusive, unlock
from hotrow.cpu.cache.locking cimport Miss
from hotrow.cpu.cache.pad cimport PadRow, pad_row_bytes, row_of_record
from hotrow.cpu.cache.rowcache cimport Lease
from hotrow.cpu.cache.sampler cimport Sample, SampledBank, Sampler
from hotrow.cpu.cache.slots cimport (SLOT_ABSENT, SLOT_DIRTY, SLOT_IN_PAD, SLOT_LOCKS, SLOT_ONE_LOCK, SLOT_READY,
                                     cache_spot, fetch_soon, spot_set, word_add, word_load)
from hotrow.cpu.embeddings.queries cimport data_of, new_vector
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up_pow2

import numpy as np


cdef extern from * nogil:
    int bits_set "__builtin_popcountll"(uint64_t mask)

cdef enum:
    AHEAD = 16
    KEPT_BYTES = 64 << 20  # of pinned memory, however little the batches need

cdef enum:
    # A pad row has no use for its slot's key, which so says where it stands with the device.
    NEW_ROW = 0
    STAYS_IN_PAD
    CAME_ABSENT  # and so stays too, even once it is admitted
    FIRST_ARRIVAL


@cython.final
cdef class Pinned:
    """Pinned memory that is kept from one batch to the next."""

    cdef int fit(self, lines, int64_t size) except -1:
        if not size <= self.size <= max(8 * size, <int64_t>KEPT_BYTES):
            tensor = lines.pinned(round_up_pow2(size))
            self.tensor, self.data, self.size = tensor, <char*><int64_t>tensor.data_ptr(), round_up_pow2(size)
            memset(self.data, 0, min(self.size, <int64_t>sizeof(Tally)))
        return 0


@cython.final
cdef class Handover:
    def __cinit__(self, lines, plan, Sampler sampler not None, Py_ssize_t table_count):
        cdef const SampledBank* bank
        self.sampler, self.report, self.arrivals = sampler, Pinned(), Pinned()
        self.report.fit(lines, sizeof(Tally))
        self.members = np.empty((table_count, sizeof(DeviceMember) // 8), np.int64)
        bank = self.sampler.banks
        for planned, (tags, slots, records) in zip(plan.banks, lines.addresses):
            for table, first_key in planned.first_keys.items():
                (<DeviceMember*>data_of(self.members))[<int64_t>table] = DeviceMember(
                    tags, slots, records, bank.sets, bank.ways, planned.line_bytes, bank.window_bits, bank.sampled_sets,
                    first_key,
                )
            bank += 1

    cdef int note_samples(self, Directory directory, batch_runs, int64_t id_count, uint64_t clock) except -1:
        cdef const Tally* tally = self.tally()
        cdef Block memory = new_block((tally.misses + tally.sampled_hits) * sizeof(Sample))
        cdef Sample* samples = <Sample*>memory.data
        cdef const DeviceMember* members = <const DeviceMember*>data_of(self.members)
        cdef const int64_t* runs = <const int64_t*>data_of(batch_runs)
        cdef int64_t i, table, count = 0, run_count = len(batch_runs), misses = tally.misses
        cdef const Listed* listed
        cdef uint64_t key
        with nogil:
            for i in range(misses + <int64_t>tally.sampled_hits):
                listed = self.listed() + (i if i < misses else id_count - 1 - (i - misses))
                table = _table_at(runs, run_count, listed.position)
                key = members[table].first_key + listed.value
                samples[count] = Sample(key, _bank_of(directory, table))
                count += _set_of(members + table, key) < members[table].sampled_sets
            self.sampler.note(samples, count, clock)
        return 0

    cdef tuple misses_in_order(self, batch_runs, int64_t id_count):
        """Their positions, and their ids and runs as a batch of their own. The device lists them in no order."""
        cdef int64_t i, count = self.tally().misses, words = id_count // 64 + 1, done = 0
        cdef Block memory = new_block(words * (sizeof(uint64_t) + sizeof(int64_t)))
        cdef uint64_t* missed = <uint64_t*>memory.data
        cdef int64_t* before = <int64_t*>(missed + words)
        cdef const Listed* listed = self.listed()
        cdef int64_t* ids
        cdef int64_t* positions
        ids_array, positions_array = new_vector(count, INT64, &ids), new_vector(count, INT64, &positions)
        with nogil:
            memset(missed, 0, words * sizeof(uint64_t))
            for i in range(count):
                missed[listed[i].position // 64] |= <uint64_t>1 << listed[i].position % 64
            for i in range(words):
                before[i], done = done, done + bits_set(missed[i])
            for i in range(count):
                done = _count_before(missed, before, listed[i].position)
                positions[done], ids[done] = listed[i].position, listed[i].value
        return positions_array, ids_array, [
            (_count_before(missed, before, start), _count_before(missed, before, stop), table)
            for start, stop, table in batch_runs.tolist()
        ]

    cdef int make_room(self, Directory directory, lines, list runs) except -1:
        """Lends the pad enough pinned rows for these misses."""
        cdef int64_t start, stop, table, bank, size, needed_bytes = 0
        needed = [0] * directory.bank_count
        for start, stop, table in runs:
            needed[_bank_of(directory, table)] += stop - start
            needed_bytes += (stop - start) * pad_row_bytes(directory.record_bytes[table])
        if self.slab_bytes > max(8 * needed_bytes, <int64_t>KEPT_BYTES) and directory.return_pad():
            lines.slabs.clear()
            self.slab_bytes = 0
        for bank in range(directory.bank_count):
            if (lacking := needed[bank] - directory.spares[bank].count) > 0:
                size = round_up_pow2(lacking * pad_row_bytes(directory.banks[bank].line_bytes))  # as torch would
                lines.slabs.append(slab := lines.pinned(size))
                directory.lend_rows(bank, <char*><int64_t>slab.data_ptr(), size)
                self.slab_bytes += size
        return 0

    cdef int list_arrivals(self, Lease in_pad, miss_positions, int32_t* starts, int64_t stripes) except -1:
        """Sorts the rows that are new in the pad into stripes, and answers each miss."""
        cdef Directory directory = in_pad.cache.directory
        cdef const DeviceMember* members = <const DeviceMember*>data_of(self.members)
        cdef const int64_t* positions = <const int64_t*>data_of(miss_positions)
        cdef const int64_t* places = in_pad.leased.places
        cdef int64_t i, number, table, count = in_pad.count
        cdef Block memory = new_block((count + stripes) * sizeof(int32_t))
        cdef int32_t* stripe_of = <int32_t*>memory.data
        cdef int32_t* cursors = stripe_of + count
        cdef Listed* answers = self.listed()
        cdef PadRow* row
        cdef uint64_t state
        with nogil:
            memset(cursors, 0, stripes * sizeof(int32_t))
            for i in range(count):
                fetch_soon(row_of_record(places[min(i + AHEAD, count - 1)]))
                row, stripe_of[i] = row_of_record(places[i]), -1
                state, table = word_load(&row.slot.state), row.table
                if row.slot.key != NEW_ROW:
                    self.admitted_misses += row.slot.key == CAME_ABSENT and state & SLOT_READY != 0
                elif state & SLOT_ABSENT:  # it would only waste a line
                    row.slot.key = CAME_ABSENT
                    word_add(&directory.counts.conflict_misses, -1)
                else:
                    row.slot.key = STAYS_IN_PAD
                    if state & SLOT_LOCKS == SLOT_ONE_LOCK:  # or else an interrupted batch still points to it
                        stripe_of[i] = (_set_of(members + table, members[table].first_key + row.id)
                                        + _bank_of(directory, table)) & (stripes - 1)
                        cursors[stripe_of[i]] += 1
            starts[0] = 0
            for i in range(stripes):
                starts[i + 1], cursors[i] = starts[i] + cursors[i], starts[i]
            for i in range(count):
                row = row_of_record(places[i])
                if stripe_of[i] >= 0:
                    number, table = cursors[stripe_of[i]], row.table
                    cursors[stripe_of[i]] += 1
                    row.slot.key = FIRST_ARRIVAL + number
                    (<Arrival*>self.arrivals.data)[number] = Arrival(
                        members[table].first_key + row.id, places[i], positions[i], table,
                        self.sampler.banks[_bank_of(directory, table)].patience, CONFLICT,
                    )
                number = <int64_t>row.slot.key - FIRST_ARRIVAL
                answers[i] = Listed(positions[i], places[i] if number < 0 else ~number)
        return 0

    cdef void adopt_evicted(self, Directory directory, Lease in_pad) noexcept nogil:
        """Each pad row whose row has moved to a line is free now, or holds the dirty row that made way."""
        cdef const Arrival* arrival
        cdef const Member* owner
        cdef Miss* miss
        cdef PadRow* row
        cdef int64_t i, moved = 0, evictions = 0
        lock_exclusive(&directory.lock)
        for i in range(in_pad.leased.miss_count):
            fetch_soon(in_pad.leased.misses[min(i + AHEAD, in_pad.leased.miss_count - 1)].slot)
            miss = in_pad.leased.misses + i
            row = <PadRow*>miss.slot
            if row == NULL or row.slot.key < FIRST_ARRIVAL:
                continue
            arrival, row.slot.key = <const Arrival*>self.arrivals.data + (row.slot.key - FIRST_ARRIVAL), STAYS_IN_PAD
            if arrival.outcome == CONFLICT:
                continue
            miss.slot, row.slot.state = NULL, 0
            moved, evictions = moved + 1, evictions + (arrival.outcome >= EVICTED_CLEAN_ROW)
            if arrival.outcome == EVICTED_DIRTY_ROW:
                owner = member_at(directory, directory.members[row.table].bank, arrival.key)
                row.slot.state = SLOT_READY | SLOT_DIRTY | SLOT_IN_PAD
                row.id, row.table = arrival.key - owner.first_key, owner.table
        directory.refile_pad()
        word_add(&directory.counts.locked_lines, moved)
        word_add(&directory.counts.locked_pad_rows, -moved)
        word_add(&directory.counts.conflict_misses, -moved)
        word_add(&directory.counts.evictions, evictions)
        unlock(&directory.lock)


cdef inline int64_t _bank_of(Directory directory, int64_t table) noexcept nogil:
    return directory.members[table].bank - directory.banks


cdef inline int64_t _table_at(const int64_t* runs, int64_t count, int64_t position) noexcept nogil:
    """The table of the first run that ends after the position."""
    while count > 1:
        runs += 3 * (count // 2) * (runs[3 * (count // 2) - 2] <= position)
        count -= count // 2
    return runs[2]


cdef inline int64_t _set_of(const DeviceMember* member, uint64_t key) noexcept nogil:
    return spot_set(cache_spot(key, member.sets, member.window_bits))


cdef inline int64_t _count_before(const uint64_t* missed, const int64_t* before, int64_t position) noexcept nogil:
    return before[position // 64] + bits_set(missed[position // 64] & ((<uint64_t>1 << position % 64) - 1))
