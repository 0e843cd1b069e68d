"""The row cache with its lines on a GPU. The device probes, ranks, locks and copies; the rest is the CPU's own cache.

Behind the lines stands a `RowCache` that has none, and keeps its pad in pinned memory, which kernels reach directly.
A batch's misses are a batch for that cache, which loads them into its pad. The device then moves each new row to a
line, and leaves any dirty row that makes way in its place. So loading, conflicts, write-back and admission are shared.

One thread at a time queues work on the slots, on its current stream. Whoever comes next first waits for that work and
takes in its results, so Ctrl-C may end any wait. Ending a lease only lists it. Its rows are unlocked by the next batch,
behind the lookups and updates queued so far, so that no line or pad row is reused under one that is still to come.
"""

import os
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memset

from hotrow.cpu.cache.directory cimport Counts, Directory, Member, Miss
from hotrow.cpu.cache.gate cimport lock_exclusive, unlock
from hotrow.cpu.cache.pad cimport PadRow, pad_row_bytes, row_of_record
from hotrow.cpu.cache.rowcache cimport Lease, RowCache, check_claims, check_runs
from hotrow.cpu.cache.sampler cimport Sample, SampledBank, Sampler
from hotrow.cpu.cache.slots cimport (SLOT_ABSENT, SLOT_DIRTY, SLOT_IN_PAD, SLOT_LOCKS, SLOT_ONE_LOCK, SLOT_READY,
                                     cache_spot, fetch_soon, spot_set, word_add, word_load)
from hotrow.cpu.embeddings.queries cimport data_of, new_vector
from hotrow.cpu.runtime.dtypes cimport INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport round_up_pow2

import numpy as np

from hotrow.cpu.runtime.pool import require_room
from hotrow.devices import to_host


cdef extern from "hotrow/cpu/cache/device.h":
    ctypedef struct DeviceMember:
        int64_t tags, slots, lines, sets, ways, line_bytes, window_bits, sampled_sets
        uint64_t first_key
    ctypedef struct Tally:
        uint64_t locked_lines, hits, misses, sampled_hits
    ctypedef struct Listed:
        int64_t position, value
    ctypedef struct Arrival:
        uint64_t key
        int64_t place, position
        int32_t table
        int16_t patience, outcome
    enum:
        CONFLICT, TOOK_EMPTY_LINE, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW

cdef extern from * nogil:
    int bits_set "__builtin_popcountll"(uint64_t mask)

cdef enum:
    ARRIVALS_PER_WARP = 2
    AHEAD = 16
    KEPT_BYTES = 64 << 20  # of pinned memory, however little the batches need
    BATCHES_PER_RENEWAL = 4  # renewing the pad costs about as much as so many batches of misses
    SMALL_BATCH = 256  # ids; no batch costs much less

cdef enum:
    # A pad row has no use for its slot's key, which so says where it stands with the device.
    NEW_ROW = 0
    STAYS_IN_PAD
    CAME_ABSENT  # and so stays too, even once it is admitted
    FIRST_ARRIVAL

cdef enum Awaited:
    NOTHING
    TALLY
    PROBE
    ASSIGNMENT

DIRTY = SLOT_DIRTY


@cython.final
cdef class Pinned:
    """Pinned memory that is kept from one batch to the next."""

    cdef object tensor
    cdef char* data
    cdef int64_t size

    cdef int fit(self, lines, int64_t size) except -1:
        if not size <= self.size <= max(8 * size, <int64_t>KEPT_BYTES):
            tensor = lines.pinned(round_up_pow2(size))
            self.tensor, self.data, self.size = tensor, <char*><int64_t>tensor.data_ptr(), round_up_pow2(size)
            memset(self.data, 0, min(self.size, <int64_t>sizeof(Tally)))
        return 0


@cython.final
cdef class Locks:
    """Those of one batch. They outlive its lease, until the device has undone them."""

    cdef object runs  # int64 [runs, 3]
    cdef object places
    cdef object held  # for each id, the address of the slot that it has locked, or 0
    cdef object positions  # of the misses, rising
    cdef Lease in_pad  # of the misses
    cdef bytes changed_tables
    cdef int64_t count  # of ids
    cdef uint64_t clock
    cdef long thread
    cdef bint background
    cdef bint counts_hits
    cdef bint missed
    cdef bint served  # every row has its place
    cdef bint abandoned  # another batch came before its misses were served


@cython.final
cdef class DeviceCache:
    """Offers what `RowCache` offers. `lines` is the back end's part: see gpu/cache_lines.py."""

    cdef object lines
    cdef object kernels
    cdef object log
    cdef object new_pad
    cdef RowCache pad
    cdef readonly Sampler sampler
    cdef readonly bint retired
    cdef object members  # a `DeviceMember` for each table
    cdef object members_on_device
    cdef object tally
    cdef Pinned report  # a `Tally`, and then the `Listed`
    cdef Pinned arrivals
    cdef int64_t slab_bytes
    cdef object mutex
    cdef object process
    cdef bint busy
    cdef uint64_t clock
    cdef int64_t claims  # batches with locks on the device
    cdef int64_t epoch  # rises when rows are forgotten, which ends every lease
    cdef long hitting_thread  # that of the last batch if it only hit, or 0
    cdef int64_t admitted_misses  # of rows that have been in the pad since before their admission
    cdef Counts settled_counts
    cdef object ended  # locks that are yet to be undone
    cdef list released  # those whose rows in the pad are still locked
    cdef Awaited awaited
    cdef object stream  # that does the awaited work
    cdef Locks latest

    def __cinit__(self, lines, plan, log, specs, admits):
        cdef const SampledBank* bank
        self.lines, self.kernels, self.log, self.sampler = lines, lines.kernels, log, Sampler(plan)
        without_lines = plan._replace(banks=[replace(planned, ways=0) for planned in plan.banks])
        self.new_pad = partial(RowCache, without_lines, log, specs, admits, False)
        self.pad = self.new_pad()
        self.pad.directory.borrow_pad(lines.slabs)
        self.members = np.empty((len(specs), sizeof(DeviceMember) // 8), np.int64)
        bank = self.sampler.banks
        for planned, (tags, slots, records) in zip(plan.banks, lines.addresses):
            for table, first_key in planned.first_keys.items():
                (<DeviceMember*>data_of(self.members))[<int64_t>table] = DeviceMember(
                    tags, slots, records, bank.sets, bank.ways, planned.line_bytes, bank.window_bits, bank.sampled_sets,
                    first_key,
                )
            bank += 1
        self.members_on_device = lines.lasting(self.members)
        self.tally = lines.lasting(np.zeros(sizeof(Tally) // 8, np.int64))
        self.report, self.arrivals, self.ended, self.released = Pinned(), Pinned(), deque(), []
        self.report.fit(lines, sizeof(Tally))
        self.mutex, self.process = threading.RLock(), os.getpid()

    cdef object _alone(self, work, tuple arguments):
        """Calls `work` with the slots to itself, unless the cache is retired."""
        if self.process != os.getpid():
            raise RuntimeError("tables on a GPU cannot be used in a forked process")
        with self.mutex:
            if self.busy:
                raise RuntimeError("this call came in the middle of another on the same tables")
            self.busy = True
            try:
                return None if self.retired else work(*arguments)
            finally:
                self.busy, self.settled_counts = False, self.pad.directory.counts

    cdef int _wait(self) except -1:
        """Waits for the queued work, and takes in what it found."""
        cdef Tally* tally = <Tally*>self.report.data
        cdef Counts* counts = &self.pad.directory.counts
        cdef Locks locks
        if self.awaited == NOTHING:
            return 0
        self.lines.wait_for(self.stream)
        awaited, self.awaited = self.awaited, NOTHING
        if awaited == ASSIGNMENT:
            with nogil:
                self._adopt_evicted(self.latest.in_pad)
            self.latest.served = not self.latest.abandoned
            return 0
        word_add(&counts.locked_lines, tally.locked_lines)
        tally.locked_lines = 0  # not all work ends with a report
        for locks in self.released:
            if locks.in_pad is not None:
                locks.in_pad.end(locks.changed_tables, 1)
        self.released.clear()
        if awaited == PROBE:
            self.latest.missed, self.latest.served = tally.misses != 0, tally.misses == 0
            self.hitting_thread = self.latest.thread if self.latest.served else 0
            if self.latest.counts_hits:
                word_add(&counts.hits, tally.hits)
                self._note_samples(self.latest)
        return 0

    cdef int _take_over(self) except -1:
        self._wait()
        if self.latest is not None:
            self.latest.abandoned, self.latest = not self.latest.served, None
        return 0

    cdef int _release(self, Py_ssize_t count, stream) except -1:
        """Queues the unlocking of the first leases that have ended. The stream must be behind their turns."""
        cdef Locks locks
        for _ in range(count):
            locks = self.ended[0]
            self.lines.announce(stream, locks.held)
            self.kernels.release_lines(locks.runs, locks.changed_tables, locks.held, self.tally)
            self.released.append(self.ended.popleft())
            self.claims -= 1
            self._expect_tally(stream)
        return 0

    cdef void _expect_tally(self, stream) noexcept:
        self.stream, self.awaited = stream, TALLY

    cdef int _settle(self) except -1:
        """Afterwards the device has done all that was queued on the tables, and no ended lease has locks."""
        self._take_over()
        count = len(self.ended)
        with self.lines.turn as stream:
            self._release(count, stream)
            self.kernels.report_tally(self.tally, <int64_t>self.report.data)
            self._expect_tally(stream)
        return self._wait()

    def acquire(self, ids, runs, bint distinct=False, bint counts_hits=True, bint background=False, bint hopeful=False):
        """As `RowCache.acquire`, for ids that are ready for the current stream.

        A `hopeful` caller can do its work again. If the last batch was its own and only hit, it then gets an
        `unconfirmed` lease at once, so that its kernels follow the probe without the host in between. Other threads'
        hits do not count, or they could overtake a batch that misses at every try.
        """
        cdef DeviceLease lease = DeviceLease.__new__(DeviceLease)
        lease.cache = self
        self._alone(self._probe, (lease, ids, runs, counts_hits, background, hopeful))
        self._write_back(lease)
        return lease

    def _probe(self, DeviceLease lease, ids, runs, bint counts_hits, bint background, bint hopeful):
        cdef Locks locks = Locks.__new__(Locks)
        locks.thread, locks.background = PyThread_get_thread_ident(), background
        check_runs(runs, len(ids), len(self.members))
        check_claims(self.claims)
        self._take_over()
        ids, locks.count, locks.counts_hits = self.lines.upload(ids), len(ids), counts_hits
        locks.runs, locks.changed_tables = np.array(runs, np.int64), bytes(len(self.members))
        locks.places, locks.held = ids.new_empty(locks.count), ids.new_empty(locks.count)
        self.report.fit(self.lines, sizeof(Tally) + locks.count * sizeof(Listed))
        count = len(self.ended)
        with self.lines.aside(count) if background else self.lines.turn as stream:
            self._release(count, stream)
            self.clock = locks.clock = self.clock + 1
            self.kernels.probe_lines(
                self.members, locks.runs, ids, <uint32_t>locks.clock, counts_hits, locks.places, locks.held,
                <int64_t>self.report.data + sizeof(Tally), self.tally, <int64_t>self.report.data,
            )
            self.stream, self.awaited, self.latest = stream, PROBE, locks
            self.claims += 1
            lease.locks, lease.places, lease.epoch = locks, locks.places, self.epoch
        if not (hopeful and self.hitting_thread == locks.thread):
            self._serve(lease)

    cdef inline const Listed* _listed(self) noexcept nogil:
        return <const Listed*>(self.report.data + sizeof(Tally))

    cdef int _note_samples(self, Locks locks) except -1:
        cdef const Tally* tally = <const Tally*>self.report.data
        cdef Block memory = new_block((tally.misses + tally.sampled_hits) * sizeof(Sample))
        cdef Sample* samples = <Sample*>memory.data
        cdef const DeviceMember* members = <const DeviceMember*>data_of(self.members)
        cdef const int64_t* runs = <const int64_t*>data_of(locks.runs)
        cdef int64_t i, table, count = 0, run_count = len(locks.runs), misses = tally.misses
        cdef const Listed* listed
        cdef uint64_t key
        with nogil:
            for i in range(misses + <int64_t>tally.sampled_hits):
                listed = self._listed() + (i if i < misses else locks.count - 1 - (i - misses))
                table = _table_at(runs, run_count, listed.position)
                key = members[table].first_key + listed.value
                samples[count] = Sample(key, self._bank_of(table))
                count += _set_of(members + table, key) < members[table].sampled_sets
            self.sampler.note(samples, count, locks.clock)
        return 0

    cdef inline int64_t _bank_of(self, int64_t table) noexcept nogil:
        return self.pad.directory.members[table].bank - self.pad.directory.banks

    def _serve(self, DeviceLease lease):
        """Gives the misses of the latest probe their places, with their rows in them."""
        cdef Locks locks = lease.locks
        if locks is None or locks is not self.latest:
            return
        self._wait()
        if locks.served or locks.abandoned:
            return
        locks.abandoned = True  # unless all goes well
        ids, runs = self._misses_in_order(locks)
        self._make_room(runs)
        locks.in_pad = self.pad.acquire(ids, runs, False, locks.counts_hits)
        cdef int64_t count = len(ids), shards = round_up_pow2(count // ARRIVALS_PER_WARP + 1)
        self.arrivals.fit(self.lines, count * sizeof(Arrival) + (shards + 1) * sizeof(int32_t))
        cdef int32_t* starts = <int32_t*>(self.arrivals.data + count * sizeof(Arrival))
        with self.lines.aside(False) if locks.background else self.lines.turn as stream:
            self.lines.announce(stream, locks.places, locks.held)
            self._list_arrivals(locks, starts, shards)
            self.stream, self.awaited = stream, ASSIGNMENT  # if the launch fails, every arrival is a conflict
            self.kernels.assign_lines(
                self.members_on_device, <int64_t>self.arrivals.data, <int64_t>starts, shards, <int64_t>self._listed(),
                count, <uint32_t>locks.clock, locks.places, locks.held,
            )
            locks.abandoned = False
        self._wait()

    cdef tuple _misses_in_order(self, Locks locks):
        """Their ids and runs, as a batch of their own. The device lists them in no order."""
        cdef int64_t i, count = (<const Tally*>self.report.data).misses, words = locks.count // 64 + 1, done = 0
        cdef Block memory = new_block(words * (sizeof(uint64_t) + sizeof(int64_t)))
        cdef uint64_t* missed = <uint64_t*>memory.data
        cdef int64_t* before = <int64_t*>(missed + words)
        cdef const Listed* listed = self._listed()
        cdef int64_t* ids
        cdef int64_t* positions
        ids_array, locks.positions = new_vector(count, INT64, &ids), new_vector(count, INT64, &positions)
        with nogil:
            memset(missed, 0, words * sizeof(uint64_t))
            for i in range(count):
                missed[listed[i].position // 64] |= <uint64_t>1 << listed[i].position % 64
            for i in range(words):
                before[i], done = done, done + bits_set(missed[i])
            for i in range(count):
                done = _count_before(missed, before, listed[i].position)
                positions[done], ids[done] = listed[i].position, listed[i].value
        return ids_array, [
            (_count_before(missed, before, start), _count_before(missed, before, stop), table)
            for start, stop, table in locks.runs.tolist()
        ]

    cdef int _make_room(self, list runs) except -1:
        """Lends the pad enough pinned rows for these misses."""
        cdef Directory directory = self.pad.directory
        cdef int64_t start, stop, table, bank, size, needed_bytes = 0
        needed = [0] * directory.bank_count
        for start, stop, table in runs:
            needed[self._bank_of(table)] += stop - start
            needed_bytes += (stop - start) * pad_row_bytes(directory.record_bytes[table])
        if self.slab_bytes > max(8 * needed_bytes, <int64_t>KEPT_BYTES) and directory.return_pad():
            self.lines.slabs.clear()
            self.slab_bytes = 0
        for bank in range(directory.bank_count):
            if (lacking := needed[bank] - directory.spares[bank].count) > 0:
                size = round_up_pow2(lacking * pad_row_bytes(directory.banks[bank].line_bytes))  # as torch would
                self.lines.slabs.append(slab := self.lines.pinned(size))
                directory.lend_rows(bank, <char*><int64_t>slab.data_ptr(), size)
                self.slab_bytes += size
        return 0

    cdef int _list_arrivals(self, Locks locks, int32_t* starts, int64_t shards) except -1:
        """Sorts the rows that are new in the pad into shards, and answers each miss."""
        cdef const DeviceMember* members = <const DeviceMember*>data_of(self.members)
        cdef const int64_t* positions = <const int64_t*>data_of(locks.positions)
        cdef const int64_t* places = locks.in_pad.claim.places
        cdef int64_t i, number, table, count = locks.in_pad.count
        cdef Block memory = new_block((count + shards) * sizeof(int32_t))
        cdef int32_t* shard_of = <int32_t*>memory.data
        cdef int32_t* cursors = shard_of + count
        cdef Listed* answers = <Listed*>self._listed()
        cdef PadRow* row
        cdef uint64_t state
        with nogil:
            memset(cursors, 0, shards * sizeof(int32_t))
            for i in range(count):
                fetch_soon(row_of_record(places[min(i + AHEAD, count - 1)]))
                row, shard_of[i] = row_of_record(places[i]), -1
                state, table = word_load(&row.slot.state), row.table
                if row.slot.key != NEW_ROW:
                    self.admitted_misses += row.slot.key == CAME_ABSENT and state & SLOT_READY != 0
                elif state & SLOT_ABSENT:  # it would only waste a line
                    row.slot.key = CAME_ABSENT
                    word_add(&self.pad.directory.counts.conflict_misses, -1)
                else:
                    row.slot.key = STAYS_IN_PAD
                    if state & SLOT_LOCKS == SLOT_ONE_LOCK:  # or else an interrupted batch still points to it
                        shard_of[i] = (_set_of(members + table, members[table].first_key + row.id)
                                       + self._bank_of(table)) & (shards - 1)
                        cursors[shard_of[i]] += 1
            starts[0] = 0
            for i in range(shards):
                starts[i + 1], cursors[i] = starts[i] + cursors[i], starts[i]
            for i in range(count):
                row = row_of_record(places[i])
                if shard_of[i] >= 0:
                    number, table = cursors[shard_of[i]], row.table
                    cursors[shard_of[i]] += 1
                    row.slot.key = FIRST_ARRIVAL + number
                    (<Arrival*>self.arrivals.data)[number] = Arrival(
                        members[table].first_key + row.id, places[i], positions[i], table,
                        self.sampler.banks[self._bank_of(table)].patience, CONFLICT,
                    )
                number = <int64_t>row.slot.key - FIRST_ARRIVAL
                answers[i] = Listed(positions[i], places[i] if number < 0 else ~number)
        return 0

    cdef void _adopt_evicted(self, Lease in_pad) noexcept nogil:
        """Each pad row whose row has moved to a line is free now, or holds the dirty row that made way."""
        cdef const Arrival* arrival
        cdef const Member* owner
        cdef Miss* miss
        cdef PadRow* row
        cdef int64_t i, moved = 0, evictions = 0
        lock_exclusive(&self.pad.directory.lock)
        for i in range(in_pad.claim.miss_count):
            fetch_soon(in_pad.claim.misses[min(i + AHEAD, in_pad.claim.miss_count - 1)].slot)
            miss = in_pad.claim.misses + i
            row = <PadRow*>miss.slot
            if row == NULL or row.slot.key < FIRST_ARRIVAL:
                continue
            arrival, row.slot.key = <const Arrival*>self.arrivals.data + (row.slot.key - FIRST_ARRIVAL), STAYS_IN_PAD
            if arrival.outcome == CONFLICT:
                continue
            miss.slot, row.slot.state = NULL, 0
            moved, evictions = moved + 1, evictions + (arrival.outcome >= EVICTED_CLEAN_ROW)
            if arrival.outcome == EVICTED_DIRTY_ROW:
                owner = self.pad.directory.member_at(self.pad.directory.members[row.table].bank, arrival.key)
                row.slot.state = SLOT_READY | SLOT_DIRTY | SLOT_IN_PAD
                row.id, row.table = arrival.key - owner.first_key, owner.table
        self.pad.directory.refile_pad()
        word_add(&self.pad.directory.counts.locked_lines, moved)
        word_add(&self.pad.directory.counts.locked_pad_rows, -moved)
        word_add(&self.pad.directory.counts.conflict_misses, -moved)
        word_add(&self.pad.directory.counts.evictions, evictions)
        unlock(&self.pad.directory.lock)

    cdef int _write_back(self, DeviceLease lease) except -1:
        """Outside the mutex, so that the next batch can load meanwhile."""
        cdef Locks locks = lease.locks
        if not self.retired and locks is not None and locks.in_pad is not None and locks.in_pad.claim.new_rows:
            try:
                locks.in_pad.cache.write_back()
            except BaseException:
                lease.release()
                raise
        return 0

    def _renew_pad(self):
        """Ends every lease, so that the pad's rows can come back to lines. The caller keeps lookups and updates out.

        A locked row cannot move, and one that every batch uses is never unlocked. Admission leaves just those here.
        """
        cdef RowCache pad = self.new_pad()
        cdef Counts* counts = &pad.directory.counts
        pad.directory.borrow_pad(self.lines.slabs)
        self.admitted_misses = 0
        self._settle()
        self.pad.flush()
        self.pad.retire()
        counts[0] = self.pad.directory.counts
        counts.pad_rows = counts.locked_pad_rows = counts.pad_bytes = counts.claims = 0
        self.pad, self.epoch, self.slab_bytes = pad, self.epoch + 1, 0
        self.lines.slabs.clear()

    def flush(self):
        self._alone(self._flush, ())

    def _flush(self):
        self._settle()
        self.pad.flush()
        self._expect_tally(self.stream)
        for rows in self.lines.dirty_rows(True):
            self.log.append_records(*rows)
        self._wait()

    def dirty_rows(self):
        return self._alone(self._dirty_rows, ()) or []

    def _dirty_rows(self):
        self._settle()
        by_table = {}
        for table, ids, records in chain(self.pad.dirty_rows(), self.lines.dirty_rows(False)):
            require_room(records.nbytes, "a copy of the cache's changed rows")
            by_table.setdefault(table, []).append((ids, records))
        return [(table, *map(np.concatenate, zip(*parts))) for table, parts in sorted(by_table.items())]

    def peek(self, int64_t table, ids, out):
        found = self._alone(self._peek, (table, ids, out))
        return self.pad.peek(table, ids, out) if found is None else found  # which raises, being retired

    def _peek(self, int64_t table, ids, out):
        self._settle()
        found = self.pad.peek(table, ids, None)
        places, states = self.lines.find(self.members[table], ids)
        states = to_host(states)
        if out is not None:
            in_lines, others = np.flatnonzero(states), np.flatnonzero(states == 0)
            for part, records in self.lines.download(places[self.lines.upload(in_lines)], out.shape[1]):
                out[in_lines[part]] = records
            records = np.empty((len(others), out.shape[1]), np.uint8)
            self.pad.peek(table, ids[others], records)
            out[others] = records
        return found | (states & DIRTY != 0)

    def forget(self, int64_t table, ids):
        self._alone(self._change, (self.pad.forget, table, ids))

    def replace(self, int64_t table, ids, records):
        if not self._alone(self._change, (self.pad.replace, table, ids, records)):
            self.pad.replace(table, ids, records)

    def _change(self, change, int64_t table, ids, *arguments):
        """Empties the rows' lines straight after the change, with no Python between that Ctrl-C could stop."""
        self._settle()
        member, spared = self.members[table], DIRTY
        places = self.lines.find(member, ids)[0]
        with self.lines.turn as stream:
            self.epoch += 1
            try:
                change(table, ids, *arguments)
                spared = 0
            finally:
                self.kernels.empty_lines(member, places, spared)
                self.kernels.report_tally(self.tally, <int64_t>self.report.data)
                self._expect_tally(stream)
        self._wait()
        return True

    def retire(self):
        """Waits for the calls in progress and for the device, and drops the lines."""
        try:
            if self.process == os.getpid():
                self._alone(self._drop, ())
        finally:
            self.retired = True

    def _drop(self):
        self._settle()
        self.retired = True
        self.pad.retire()
        self.ended.clear()
        self.lines.slabs.clear()
        self.lines = self.members_on_device = self.tally = self.report = self.arrivals = None

    def counts(self):
        """Those from before the batch that is being loaded, if there is one."""
        if self.process == os.getpid() and self.mutex.acquire(False):
            try:
                if not self.busy:
                    self._alone(self._count, ())
            finally:
                self.mutex.release()
        return self.settled_counts

    def _count(self):
        self._settle()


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


@cython.final
@cython.no_gc
cdef class DeviceLease:
    """As `Lease`. `places` is on the device."""

    cdef DeviceCache cache
    cdef Locks locks  # None once it has ended
    cdef readonly object places
    cdef int64_t epoch

    @property
    def live(self):
        return not (self.locks is None or self.locks.abandoned or self.cache.retired) and self.epoch == self.cache.epoch

    @property
    def unconfirmed(self):
        """Whether `places` may yet have -1 for rows that missed."""
        return self.locks is not None and not self.locks.served

    def confirm(self):
        """Serves the misses of an unconfirmed lease. Returns whether what was read through it is right as it is."""
        cdef Locks locks = self.locks
        self.cache._alone(self.cache._serve, (self,))
        self.cache._write_back(self)
        return locks is not None and locks.served and not locks.missed

    def admit(self, waiting, bint counts, groups, repeats):
        """As `Lease.admit`. Ids without a row are never in a line, so the pad has every occurrence."""
        cdef Lease in_pad = self.locks.in_pad
        if in_pad is None:
            return
        with self.cache.lines.turn as stream:
            self.cache.lines.wait_for(stream)  # the lookup must have read its zeros
        _, firsts, rows, occurrences = np.unique(in_pad.places, True, True, True)
        starts = np.zeros(in_pad.count + 1, np.int32)
        starts[firsts + 1] = occurrences
        in_pad.count_and_admit(waiting, starts.cumsum(dtype=np.int32) if counts else None, repeats if counts else None)
        self.places.index_fill_(0, self.cache.lines.upload(self.locks.positions[in_pad.places[firsts][rows] < 0]), -1)

    cdef void end(self) noexcept:
        if self.locks is not None and not self.cache.retired:
            self.cache.ended.append(self.locks)
        self.locks = None

    def release(self):
        self.end()

    def write(self, bytes changed_tables not None, work, *arguments):
        cdef Locks locks = self.locks
        if len(changed_tables) != len(self.cache.members):
            raise ValueError("there must be one flag for each table")
        if self.live:
            locks.changed_tables = changed_tables
        try:
            result = work(*arguments)
        except FloatingPointError:
            if locks is not None:
                locks.changed_tables = bytes(len(changed_tables))
            raise
        finally:
            self.end()
        if locks is not None and self.cache.admitted_misses > BATCHES_PER_RENEWAL * max(locks.count, SMALL_BATCH):
            with suppress(OSError, MemoryError):  # the rows have changed, so no error may say that they have not
                self.cache._alone(self.cache._renew_pad, ())
        return result

    def __dealloc__(self):
        self.end()
