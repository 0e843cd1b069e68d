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
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from hotrow.cpu.cache.directory cimport Counts
from hotrow.cpu.cache.handover cimport Arrival, Handover, Listed, Tally
from hotrow.cpu.cache.rowcache cimport Lease, RowCache, check_leases, check_runs
from hotrow.cpu.cache.sampler cimport Sampler
from hotrow.cpu.cache.slots cimport SLOT_DIRTY, word_add
from hotrow.cpu.runtime.rounding cimport round_up_pow2

import numpy as np

from hotrow.cpu.runtime.pool import require_room
from hotrow.devices import to_host


cdef enum:
    ARRIVALS_PER_WARP = 2
    BATCHES_PER_RENEWAL = 4  # renewing the pad costs about as much as so many batches of misses
    SMALL_BATCH = 256  # ids; no batch costs much less

cdef enum Awaited:
    NOTHING
    TALLY
    PROBE
    ASSIGNMENT

DIRTY = SLOT_DIRTY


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
    cdef Handover handover
    cdef object members_on_device
    cdef object tally
    cdef object mutex
    cdef object process
    cdef bint busy
    cdef uint64_t clock
    cdef int64_t leases  # batches with locks on the device
    cdef int64_t epoch  # rises when rows are forgotten, which ends every lease
    cdef long hitting_thread  # that of the last batch if it only hit, or 0
    cdef Counts settled_counts
    cdef object ended  # locks that are yet to be undone
    cdef list released  # those whose rows in the pad are still locked
    cdef Awaited awaited
    cdef object stream  # that does the awaited work
    cdef Locks latest

    def __cinit__(self, lines, plan, log, specs, admits):
        self.lines, self.kernels, self.log, self.sampler = lines, lines.kernels, log, Sampler(plan)
        without_lines = plan._replace(banks=[replace(planned, ways=0) for planned in plan.banks])
        self.new_pad = partial(RowCache, without_lines, log, specs, admits, False)
        self.pad = self.new_pad()
        self.pad.directory.borrow_pad(lines.slabs)
        self.handover = Handover(lines, plan, self.sampler, len(specs))
        self.members_on_device = lines.lasting(self.handover.members)
        self.tally = lines.lasting(np.zeros(sizeof(Tally) // 8, np.int64))
        self.ended, self.released = deque(), []
        self.mutex, self.process = threading.RLock(), os.getpid()

    cdef object _exclusively(self, work, tuple arguments):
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
        cdef Tally* tally = self.handover.tally()
        cdef Counts* counts = &self.pad.directory.counts
        cdef Locks locks
        if self.awaited == NOTHING:
            return 0
        self.lines.wait_for(self.stream)
        awaited, self.awaited = self.awaited, NOTHING
        if awaited == ASSIGNMENT:
            with nogil:
                self.handover.adopt_evicted(self.pad.directory, self.latest.in_pad)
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
                self.handover.note_samples(self.pad.directory, self.latest.runs, self.latest.count, self.latest.clock)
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
            self.leases -= 1
            self._expect_tally(stream)
        return 0

    cdef void _expect_tally(self, stream) noexcept:
        self.stream, self.awaited = stream, TALLY

    cdef int _report(self, stream) except -1:
        self.kernels.report_tally(self.tally, <int64_t>self.handover.tally())
        self._expect_tally(stream)
        return 0

    cdef int _settle(self) except -1:
        """Afterwards the device has done all that was queued on the tables, and no ended lease has locks."""
        self._take_over()
        count = len(self.ended)
        with self.lines.turn as stream:
            self._release(count, stream)
            self._report(stream)
        return self._wait()

    def acquire(self, ids, runs, bint distinct=False, bint counts_hits=True, bint background=False, bint hopeful=False):
        """As `RowCache.acquire`, for ids that are ready for the current stream.

        A `hopeful` caller can do its work again. If the last batch was its own and only hit, it then gets an
        `unconfirmed` lease at once, so that its kernels follow the probe without the host in between. Other threads'
        hits do not count, or they could overtake a batch that misses at every try.
        """
        cdef DeviceLease lease = DeviceLease.__new__(DeviceLease)
        lease.cache = self
        self._exclusively(self._probe, (lease, ids, runs, counts_hits, background, hopeful))
        self._write_back(lease)
        return lease

    def _probe(self, DeviceLease lease, ids, runs, bint counts_hits, bint background, bint hopeful):
        cdef Locks locks = Locks.__new__(Locks)
        locks.thread, locks.background = PyThread_get_thread_ident(), background
        check_runs(runs, len(ids), len(self.handover.members))
        check_leases(self.leases)
        self._take_over()
        ids, locks.count, locks.counts_hits = self.lines.upload(ids), len(ids), counts_hits
        locks.runs, locks.changed_tables = np.array(runs, np.int64), bytes(len(self.handover.members))
        locks.places, locks.held = ids.new_empty(locks.count), ids.new_empty(locks.count)
        self.handover.report.fit(self.lines, sizeof(Tally) + locks.count * sizeof(Listed))
        count = len(self.ended)
        with self.lines.aside(count) if background else self.lines.turn as stream:
            self._release(count, stream)
            self.clock = locks.clock = self.clock + 1
            self.kernels.probe_lines(
                self.handover.members, locks.runs, ids, <uint32_t>locks.clock, counts_hits, locks.places, locks.held,
                <int64_t>self.handover.listed(), self.tally, <int64_t>self.handover.tally(),
            )
            self.stream, self.awaited, self.latest = stream, PROBE, locks
            self.leases += 1
            lease.locks, lease.places, lease.epoch = locks, locks.places, self.epoch
        if not (hopeful and self.hitting_thread == locks.thread):
            self._serve(lease)

    def _serve(self, DeviceLease lease):
        """Gives the misses of the latest probe their places, with their rows in them."""
        cdef Locks locks = lease.locks
        if locks is None or locks is not self.latest:
            return
        self._wait()
        if locks.served or locks.abandoned:
            return
        locks.abandoned = True  # unless all goes well
        locks.positions, ids, runs = self.handover.misses_in_order(locks.runs, locks.count)
        self.handover.make_room(self.pad.directory, self.lines, runs)
        locks.in_pad = self.pad.acquire(ids, runs, False, locks.counts_hits)
        cdef int64_t count = len(ids), stripes = round_up_pow2(count // ARRIVALS_PER_WARP + 1)
        self.handover.arrivals.fit(self.lines, count * sizeof(Arrival) + (stripes + 1) * sizeof(int32_t))
        cdef int32_t* starts = <int32_t*>(self.handover.arrivals.data + count * sizeof(Arrival))
        with self.lines.aside(False) if locks.background else self.lines.turn as stream:
            self.lines.announce(stream, locks.places, locks.held)
            self.handover.list_arrivals(locks.in_pad, locks.positions, starts, stripes)
            self.stream, self.awaited = stream, ASSIGNMENT  # if the launch fails, every arrival is a conflict
            self.kernels.assign_lines(
                self.members_on_device, <int64_t>self.handover.arrivals.data, <int64_t>starts, stripes,
                <int64_t>self.handover.listed(), count, <uint32_t>locks.clock, locks.places, locks.held,
            )
            locks.abandoned = False
        self._wait()

    cdef int _write_back(self, DeviceLease lease) except -1:
        """Outside the mutex, so that the next batch can load meanwhile."""
        cdef Locks locks = lease.locks
        if not self.retired and locks is not None and locks.in_pad is not None and locks.in_pad.leased.new_rows:
            try:
                locks.in_pad.cache.write_back()
            except BaseException:
                lease.release()
                raise
        return 0

    cdef bint _is_due_for_renewal(self, Locks locks) noexcept:
        return self.handover.admitted_misses > BATCHES_PER_RENEWAL * max(locks.count, SMALL_BATCH)

    def _renew_pad(self):
        """Ends every lease, so that the pad's rows can come back to lines. The caller keeps lookups and updates out.

        A locked row cannot move, and one that every batch uses is never unlocked. Admission leaves just those here.
        """
        cdef RowCache pad = self.new_pad()
        cdef Counts* counts = &pad.directory.counts
        pad.directory.borrow_pad(self.lines.slabs)
        self.handover.admitted_misses = 0
        self._settle()
        self.pad.flush()
        self.pad.retire()
        counts[0] = self.pad.directory.counts
        counts.pad_rows = counts.locked_pad_rows = counts.pad_bytes = counts.leases = 0
        self.pad, self.epoch, self.handover.slab_bytes = pad, self.epoch + 1, 0
        self.lines.slabs.clear()

    def flush(self):
        self._exclusively(self._flush, ())

    def _flush(self):
        self._settle()
        self.pad.flush()
        self._expect_tally(self.stream)
        for rows in self.lines.dirty_rows(True):
            self.log.append_records(*rows)
        self._wait()

    def dirty_rows(self):
        return self._exclusively(self._dirty_rows, ()) or []

    def _dirty_rows(self):
        self._settle()
        by_table = {}
        for table, ids, records in chain(self.pad.dirty_rows(), self.lines.dirty_rows(False)):
            require_room(records.nbytes, "a copy of the cache's changed rows")
            by_table.setdefault(table, []).append((ids, records))
        return [(table, *map(np.concatenate, zip(*parts))) for table, parts in sorted(by_table.items())]

    def peek(self, int64_t table, ids, out):
        found = self._exclusively(self._peek, (table, ids, out))
        return self.pad.peek(table, ids, out) if found is None else found  # which raises, being retired

    def _peek(self, int64_t table, ids, out):
        self._settle()
        found = self.pad.peek(table, ids, None)
        places, states = self.lines.find(self.handover.members[table], ids)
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
        self._exclusively(self._change, (self.pad.forget, table, ids))

    def replace(self, int64_t table, ids, records):
        if not self._exclusively(self._change, (self.pad.replace, table, ids, records)):
            self.pad.replace(table, ids, records)

    def _change(self, change, int64_t table, ids, *arguments):
        """Empties the rows' lines straight after the change, with no Python between that Ctrl-C could stop."""
        self._settle()
        member, spared = self.handover.members[table], DIRTY
        places = self.lines.find(member, ids)[0]
        with self.lines.turn as stream:
            self.epoch += 1
            try:
                change(table, ids, *arguments)
                spared = 0
            finally:
                self.kernels.empty_lines(member, places, spared)
                self._report(stream)
        self._wait()
        return True

    def retire(self):
        """Waits for the calls in progress and for the device, and drops the lines."""
        try:
            if self.process == os.getpid():
                self._exclusively(self._drop, ())
        finally:
            self.retired = True

    def _drop(self):
        self._settle()
        self.retired = True
        self.pad.retire()
        self.ended.clear()
        self.lines.slabs.clear()
        self.lines = self.members_on_device = self.tally = self.handover.report = self.handover.arrivals = None

    def counts(self):
        """Those from before the batch that is being loaded, if there is one."""
        if self.process == os.getpid() and self.mutex.acquire(False):
            try:
                if not self.busy:
                    self._exclusively(self._count, ())
            finally:
                self.mutex.release()
        return self.settled_counts

    def _count(self):
        self._settle()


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
        self.cache._exclusively(self.cache._serve, (self,))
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
        in_pad.count_and_admit(waiting, starts.cumsum(dtype=np.int32) if counts else None, repeats)
        self.places.index_fill_(0, self.cache.lines.upload(self.locks.positions[in_pad.places[firsts][rows] < 0]), -1)

    cdef void end(self) noexcept:
        if self.locks is not None and not self.cache.retired:
            self.cache.ended.append(self.locks)
        self.locks = None

    def release(self):
        self.end()

    def write(self, bytes changed_tables not None, work, *arguments):
        cdef Locks locks = self.locks
        if len(changed_tables) != len(self.cache.handover.members):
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
        if locks is not None and self.cache._is_due_for_renewal(locks):
            with suppress(OSError, MemoryError):  # the rows have changed, so no error may say that they have not
                self.cache._exclusively(self.cache._renew_pad, ())
        return result

    def __dealloc__(self):
        self.end()
