"""Tables in a store, behind a row cache.

The back end's cache keeps the one live copy of each row and waits for the disk. This module decides when a
query's rows are locked, by which thread, and for how long. Its rules:

- Rows are located, which may wait for the store, before the gate is entered. The gate only orders updates and lookups.
- A prefetch changes no row and needs no gate, so it overlaps with anything. It holds addresses, never values, and so
  cannot go stale.
- A lease that has ended, or whose cache was discarded, is simply made again.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from hotrow.cpu.cache.gate import Gate
from hotrow.cpu.cache.rowcache import Lease, RowCache
from hotrow.embeddings.background import Background
from hotrow.embeddings.cache_plan import affordable_plan, cache_budget
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.placement import Access, Result, Rows, Standing, Stats
from hotrow.embeddings.query import Query
from hotrow.embeddings.records import StoredRows
from hotrow.store import Store

# One prepares the next batch while the other waits for the disk.
PREFETCH_THREADS = 2


class Located(NamedTuple):
    lease: Lease
    rows: Rows


class Reservation:
    """What `Query.lease` holds. Whoever takes the lock first, a prefetch or the caller, locates the rows."""

    __slots__ = ("error", "located", "lock", "process")

    def __init__(self) -> None:
        self.process = os.getpid()  # in a forked child, the lock may belong to a thread that is gone
        self.lock = threading.Lock()
        self.located: Located | None = None
        self.error: Exception | None = None


class LeaseEnded(Exception):
    """Another thread updated the same batch, or restored a checkpoint, while this one waited at the gate."""


class CachedPlacement:
    def __init__(self, layout: Layout, store: Store, cache_bytes: int | None) -> None:
        self.store = store
        self.cache_bytes = cache_budget(cache_bytes)
        self.steps = np.zeros(len(layout.tables), np.int64)
        self._layout = layout
        self._plan = affordable_plan(layout, self.cache_bytes)
        self._addressing = np.array([(0, 1, size, 1) for size in layout.weight_bytes], np.int64)
        self._changed_by = {Access.WRITE: bytes(layout.trains), Access.SET: bytes([1] * len(layout.tables))}
        self._trains = any(layout.trains) and not store.read_only
        self._gate = Gate()
        self._background = Background(PREFETCH_THREADS)
        self.closed = False
        self.standing = Standing.COMMITTED
        self._earlier_counts = dict.fromkeys(("hits", "misses", "conflict_misses", "evictions"), 0)
        self._cache = self._new_cache()
        _placements.add(self)

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result]) -> Result:
        try:
            while True:
                try:
                    if access in self._changed_by:
                        return self._write(query, self._changed_by[access], work)
                    return self._read(query, access is Access.READ_AND_KEEP, work)
                except LeaseEnded:
                    continue
        finally:
            if access is not Access.READ_AND_KEEP:
                self.release(query)

    def prefetch(self, query: Query) -> None:
        self._background.submit(partial(self._prefetch, self._current_cache(), query, self._reserve(query)))

    def release(self, query: Query) -> None:
        # The lease unlocks its rows as it dies, which is after any other thread has finished reading them.
        reservation, query.lease = query.lease, None
        if reservation is not None:
            reservation.located = None

    def stats(self) -> Stats:
        cache, stored = self._cache, self.store.stats()
        counts = cache.counts()
        return Stats(
            **{name: earlier + counts[name] for name, earlier in self._earlier_counts.items()},
            locked_lines=0 if cache.retired else counts["locked_lines"],
            pad_bytes=counts["pad_bytes"],
            cache_bytes=self._plan.bytes,
            lines=sum(bank.lines for bank in self._plan.banks),
            bytes_read=stored.bytes_read,
            bytes_written=stored.bytes_written,
            bytes_held=stored.bytes_held,
            index_bytes=stored.index_bytes,
            rows_stored=stored.rows,
        )

    def writing(self) -> Gate:
        """A reentrant context that keeps out updates and lookups. After a `flush` in it, the store stands still."""
        return self._gate

    def flush(self) -> None:
        """Gives the store every row that is newer in the cache."""
        with self._gate:
            self._current_cache().flush()

    def stranded_rows(self) -> StoredRows | None:
        """Flushes. If the disk takes nothing, gives all rows by a slower way that writes nothing."""
        try:
            self.flush()
            self.store.row_counts()
        except OSError:
            return StoredRows(self._layout, self.store, self._cache.dirty_rows())
        return None

    def bypass(self) -> None:
        """Leaves the store with the only copy of each row."""
        if not self._cache.retired:
            self.flush()
            self.discard()

    def discard(self) -> None:
        """Forgets the cache, dirty rows too. Other threads start a new one only once the caller leaves `writing`."""
        with self._gate:
            self._cache.retire()

    def close(self) -> None:
        """Frees the cache without flushing it, and leaves the store open."""
        with self._gate:
            self.closed = True
            self._cache.retire()
            self._background.close()

    def _new_cache(self) -> RowCache:
        return self._layout.backend.row_cache(self._layout, self._plan, self.store)

    def _current_cache(self) -> RowCache:
        if self._cache.retired:
            with self._gate:
                if self.closed:
                    raise ValueError("the tables are closed")
                if self._cache.retired:
                    counts = self._cache.counts()
                    self._cache = self._new_cache()
                    self._earlier_counts = {name: n + counts[name] for name, n in self._earlier_counts.items()}
        return self._cache

    def _reserve(self, query: Query) -> Reservation:
        reservation = query.lease
        if reservation is None or reservation.process != os.getpid():
            reservation = query.lease = Reservation()
        return reservation

    def _locate(self, cache: RowCache, query: Query, grouped: bool, reads: bool, alone: bool = False) -> Located:
        """An update needs the query's distinct rows anyway, and they are fewer to probe; a lookup does without."""
        if not grouped:
            runs = sorted(zip(*query.spans().T.tolist(), query.features[:, 0].tolist(), strict=True))
            lease = cache.acquire(query.indices, runs, False, reads, alone)
            return Located(lease, Rows(self._addressing, id_places=lease.places))
        groups = query.groups(alone)
        starts = groups.table_starts.tolist()
        lease = cache.acquire(groups.ids, list(zip(starts, starts[1:], count())), True, reads, alone)
        spread = self._layout.backend.places_by_id
        id_places = spread(query, groups, lease.places, alone) if reads and lease.live else None
        return Located(lease, Rows(self._addressing, lease.places, id_places, groups))

    def _prefetch(self, cache: RowCache, query: Query, reservation: Reservation) -> None:
        with reservation.lock:
            if query.lease is reservation and reservation.located is None and reservation.error is None:
                try:
                    reservation.located = self._locate(cache, query, self._trains, reads=True, alone=True)
                except Exception as error:
                    reservation.error = error.with_traceback(None)

    def _reserved(self, query: Query, grouped: bool, reads: bool) -> Located:
        """The query's rows, kept locked. A prefetch that failed raises its error here, once."""
        cache, reservation = self._current_cache(), self._reserve(query)
        with reservation.lock:
            if reservation.error is not None:
                self.release(query)
                raise reservation.error
            located = reservation.located
            if located is None or not located.lease.live or (grouped and located.rows.places is None):
                located = reservation.located = self._locate(cache, query, grouped, reads)
            return located

    def _read(self, query: Query, keep: bool, work: Callable[[Rows], Result]) -> Result:
        if keep or query.lease is not None:
            return self._gate.read(_work_if_live, self._reserved(query, keep and self._trains, reads=True), work)
        located = self._locate(self._current_cache(), query, grouped=False, reads=True)
        try:
            return self._gate.read(_work_if_live, located, work)
        finally:
            located.lease.release()

    def _write(self, query: Query, changed: bytes, work: Callable[[Rows], Result]) -> Result:
        located = self._reserved(query, grouped=True, reads=False)
        with self._gate:
            before, self.standing = self.standing, Standing.CHANGED
            try:
                return self._gate.read(located.lease.write, changed, _work_if_live, located, work)
            except Exception:
                self.standing = before
                raise

    def _after_fork(self) -> None:
        self._gate = Gate()
        self._background = Background(PREFETCH_THREADS)


def _work_if_live(located: Located, work: Callable[[Rows], Result]) -> Result:
    if not located.lease.live:
        raise LeaseEnded
    return work(located.rows)


_placements: "weakref.WeakSet[CachedPlacement]" = weakref.WeakSet()


def _renew_in_child() -> None:
    for placement in _placements:
        placement._after_fork()


os.register_at_fork(after_in_child=_renew_in_child)
