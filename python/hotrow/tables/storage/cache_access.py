"""When a query's rows are locked in the row cache, by which thread, and for how long.

The back end's cache keeps the one live copy of each row and waits for the disk. The rules here:

- Rows are located, which may wait for the store, before the gate is entered. The gate only orders updates and lookups.
- A prefetch changes no row and needs no gate, so it overlaps with anything. It holds addresses, never values, and so
  cannot go stale.
- A lease that has ended, or whose cache was discarded, is simply made again.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import backend_on, groups_of
from hotrow.background import Background
from hotrow.cpu.cache.gate import Gate
from hotrow.cpu.cache.rowcache import Lease, RowCache
from hotrow.cpu.cache.waiting import Waiting
from hotrow.forking import renew_after_fork
from hotrow.spec import CachePlan, Layout, Query, Rows
from hotrow.store import Chunk, Ids, Records, Store
from hotrow.tables.storage.cache_planning import plan_for_traffic
from hotrow.tables.storage.local import Access, Agree
from hotrow.tables.storage.protocol import Result

# One prepares the next batch while the other waits for the disk.
PREFETCH_THREADS = 2


class Located(NamedTuple):
    lease: Any  # the back end's
    rows: Rows
    writable: bool


class Reservation:
    """What `Query.reservation` holds. Whoever takes the lock first, a prefetch or the caller, locates the rows."""

    __slots__ = ("error", "located", "lock", "maker")

    def __init__(self, maker: tuple[int, Gate]) -> None:
        # In a forked child, the lock may belong to a thread that is gone. In a replica, the rows may be an old copy's.
        self.maker = maker
        self.lock = threading.Lock()
        self.located: Located | None = None
        self.error: Exception | None = None


class LeaseEnded(Exception):
    """Another thread updated the same batch, or restored a checkpoint, while this one waited at the gate."""


class CacheAccess:
    def __init__(self, layout: Layout, plan: CachePlan, store: Store, waiting: Waiting) -> None:
        self.gate, self.plan = Gate(), plan
        self.closed = False
        self._layout, self._store, self._backend = layout, store, backend_on(layout.device)
        self._addressing = np.array([(0, 1, size, 1) for size in layout.weight_bytes], np.int64)
        self._training_tables, self._all_tables = bytes(layout.trains), bytes([1] * len(layout.tables))
        self._waiting = waiting if layout.admitting else None
        self._trains = any(layout.trains) and not store.read_only
        self._background = Background(PREFETCH_THREADS)
        self._earlier_counts = dict.fromkeys(("hits", "misses", "conflict_misses", "evictions"), 0)
        self._cache: RowCache = self._new_cache()
        renew_after_fork(self)

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result], agree: Agree = None) -> Result:
        try:
            if self._cache.sampler.due:
                self._follow_traffic()
            while True:
                try:
                    if access is Access.UPDATE or access is Access.WRITE:
                        return self._write(query, access, work, agree)
                    return self._read(query, access is Access.READ_AND_KEEP, work)
                except LeaseEnded:
                    continue
        finally:
            if access is not Access.READ_AND_KEEP:
                self.unlock(query)

    def read_natively(self, work: Callable[..., Result]) -> Result:
        if self._cache.sampler.due:
            self._follow_traffic()
        return work(self._addressing, self._cache, self.gate)

    def prefetch(self, query: Query) -> None:
        self._background.submit(partial(self._prefetch, self._current_cache(), query, self._reserve(query)))

    def unlock(self, query: Query) -> None:
        # The lease unlocks its rows as it dies, which is after any other thread has finished reading them.
        reservation, query.reservation = query.reservation, None
        if reservation is not None:
            reservation.located = None

    def counts(self) -> dict[str, int]:
        counts = (cache := self._cache).counts()
        now = {"locked_lines": 0 if cache.retired else counts["locked_lines"], "pad_bytes": counts["pad_bytes"]}
        return now | {name: earlier + counts[name] for name, earlier in self._earlier_counts.items()}

    # The caller holds the gate for the rest.

    def flush(self) -> None:
        """Gives the store every row that is newer in the cache."""
        self._require_open()
        self._cache.flush()

    def dirty_rows(self) -> list[Chunk]:
        return [Chunk(*rows) for rows in self._cache.dirty_rows()]

    def peek(self, table: int, ids: Ids, out: Records | None) -> Array:
        """Which rows exist, and their records in `out`. The cache keeps the rows that it has."""
        return self._current_cache().peek(table, ids, out)

    def forget(self, table: int, ids: Ids) -> None:
        """For rows that have changed in the store."""
        self._cache.forget(table, ids)

    def replace(self, table: int, ids: Ids, records: Records | None) -> None:
        """Gives the store these records, or without any deletes the rows. It compacts nothing."""
        self._require_open()
        self._cache.replace(table, ids, records)

    def discard(self) -> None:
        """Forgets the cache, dirty rows too. Other threads start a new one only once the caller leaves the gate."""
        if not self._cache.retired:
            self._cache.retire()

    def close(self) -> None:
        """Frees the cache without flushing it."""
        self.closed = True
        self._cache.retire()
        self._background.close()

    def after_fork(self) -> None:
        self.gate, self._background = Gate(), Background(PREFETCH_THREADS)

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("the tables are closed")

    def _new_cache(self) -> RowCache:
        """A reader's log may be a new one. A forked child may not use a store that its parent writes to."""
        return self._backend.row_cache(self._layout, self.plan, self._store.log, not self._store.durable)

    def _follow_traffic(self) -> None:
        cache = self._cache
        if plan := plan_for_traffic(self.plan, cache.sampler):
            with self.gate, suppress(OSError):  # while the disk is full, the dirty rows need their lines
                if not cache.retired:
                    cache.flush()
                    cache.retire()
                    self.plan = plan

    def _current_cache(self) -> RowCache:
        if self._cache.retired:
            with self.gate:
                self._require_open()
                if self._cache.retired:
                    counts = self._cache.counts()
                    self._cache = self._new_cache()
                    self._earlier_counts = {name: n + counts[name] for name, n in self._earlier_counts.items()}
        return self._cache

    def _reserve(self, query: Query) -> Reservation:
        reservation, maker = query.reservation, (os.getpid(), self.gate)
        if reservation is None or reservation.maker != maker:
            reservation = query.reservation = Reservation(maker)
        return reservation

    def _locate(self, cache: RowCache, query: Query, writable: bool, reads: bool, background: bool = False) -> Located:
        group = partial(groups_of, query, background) if writable else None
        return Located(*self._backend.locate_rows(cache, query, self._addressing, group, reads, background), writable)

    def _prefetch(self, cache: RowCache, query: Query, reservation: Reservation) -> None:
        with reservation.lock:
            if query.reservation is reservation and reservation.located is None and reservation.error is None:
                try:
                    reservation.located = self._locate(cache, query, self._trains, reads=True, background=True)
                except Exception as error:
                    reservation.error = error.with_traceback(None)

    def _reserved(self, query: Query, writable: bool, reads: bool) -> Located:
        """The query's rows, kept locked. A prefetch that failed raises its error here, once."""
        cache, reservation = self._current_cache(), self._reserve(query)
        with reservation.lock:
            if reservation.error is not None:
                self.unlock(query)
                raise reservation.error
            located = reservation.located
            if located is None or not located.lease.live or (writable and not located.writable):
                located = reservation.located = self._locate(cache, query, writable, reads)
            return located

    def _read(self, query: Query, keep: bool, work: Callable[[Rows], Result]) -> Result:
        if keep or query.reservation is not None:
            return self._read_located(self._reserved(query, keep and self._trains, reads=True), work)
        located = self._locate(self._current_cache(), query, writable=False, reads=True)
        try:
            return self._read_located(located, work)
        finally:
            located.lease.release()

    def _read_located(self, located: Located, work: Callable[[Rows], Result]) -> Result:
        """A GPU starts on the work before the host knows whether any row missed, and does it again if one did."""
        if located.lease.unconfirmed:
            result = self.gate.read(_work_if_live, located, work)
            if located.lease.confirm():
                return result
        return self.gate.read(_work_if_live, located, work)

    def _write(self, query: Query, access: Access, work: Callable[[Rows], Result], agree: Agree) -> Result:
        lease, rows, _ = located = self._reserved(query, writable=True, reads=False)
        if lease.unconfirmed:
            lease.confirm()
        if self._waiting is not None:
            admit = partial(lease.admit, self._waiting, access is Access.UPDATE, rows.groups, query.repeats)
            located = located._replace(rows=rows._replace(admit=admit))
        with self.gate:
            if agree:
                self.gate.read(_agree_if_live, lease, agree)
            changed = self._training_tables if access is Access.UPDATE else self._all_tables
            return self.gate.read(lease.write, changed, _work_if_live, located, work)


def _work_if_live(located: Located, work: Callable[[Rows], Result]) -> Result:
    if not located.lease.live:
        raise LeaseEnded
    return work(located.rows)


def _agree_if_live(lease: Lease, agree: Callable[[], object]) -> None:
    """Outside `Lease.write`, which takes the rows for changed whatever is raised."""
    if not lease.live:
        raise LeaseEnded
    try:
        agree()
    except BaseException:
        lease.release()  # or the traceback would keep the rows locked
        raise
