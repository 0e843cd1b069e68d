"""Tables in a store, behind a row cache. A checkpoint flushes the cache and commits the store."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.progress import Progress
from hotrow.spec import Layout, Query, Rows
from hotrow.store import UNNAMED, Chunk, Contents, Ids, Records, Store
from hotrow.store.chunks import by_table
from hotrow.store.following import FollowingStore, Move, Position
from hotrow.tables import changes, schema
from hotrow.tables.history import History, from_contents
from hotrow.tables.storage.admission import Admission
from hotrow.tables.storage.cache_access import CacheAccess
from hotrow.tables.storage.cache_planning import affordable_plan
from hotrow.tables.storage.expiry import expire
from hotrow.tables.storage.local import Access, Agree, LocalStorage
from hotrow.tables.storage.outgrown import RowsInRange, outgrown_tables
from hotrow.tables.storage.protocol import Ranks, Result, Source, Standing, Stats, Storage
from hotrow.tables.storage.stranded import StrandedRows


class CachedStorage(LocalStorage):
    scans_in_place = False

    def __init__(
        self, layout: Layout, store: Store, cache_bytes: int | None, admission: Admission | None = None
    ) -> None:
        super().__init__(layout, store.read_only, store.path)
        self._store, self._cache_bytes = store, cache_bytes
        self._following = store if isinstance(store, FollowingStore) else None
        self._admission = admission or Admission(layout)
        self._expired = Counter({table.name: 0 for table in layout.tables if table.ages})
        self._cache = CacheAccess(layout, affordable_plan(layout, cache_bytes), store, self._admission.waiting)

    @classmethod
    def open(cls, layout: Layout, path: str | None, cache_bytes: int | None, read_only: bool) -> "CachedStorage":
        """Makes the store, in host memory if there is no `path`, or resumes it."""
        affordable_plan(layout, cache_bytes)  # refuses a bad size before a directory is made
        store, layout = schema.resume(path, layout, read_only)
        try:
            storage = cls(layout, store, cache_bytes)
            storage._going_to(store.contents, Standing.COMMITTED, keeps_cache=True)()
        except BaseException:
            store.close()
            raise
        return storage

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result], agree: Agree = None) -> Result:
        writes = access is Access.UPDATE or access is Access.WRITE
        return self._cache.visit(query, access, partial(self._change, work) if writes else work, agree)

    def read_natively(self, work: Callable[..., Array | None]) -> Array | None:
        return self._cache.read_natively(work)

    def prefetch(self, query: Query) -> None:
        self._cache.prefetch(query)

    def unlock(self, query: Query) -> None:
        self._cache.unlock(query)

    def exclusive(self, afresh: bool = False) -> AbstractContextManager[object]:
        return self._cache.gate.afresh() if afresh else self._cache.gate

    def require_writable(self) -> None:
        super().require_writable()
        self._store.log.check_usable(True)

    def count_rows(self) -> list[int]:
        return self._all_rows().row_counts()

    def history(self) -> History:
        if self.read_only:  # they are left in their file
            waiting = from_contents(self._store, self._store.contents).waiting
            in_range = {n: its[its["id"] < self.layout.tables[n].rows] for n, its in waiting.items()}
            return replace(super().history(), waiting=in_range)
        return replace(super().history(), waiting=self._admission.entries())

    def contains(self, table: int, ids: Ids) -> Array:
        return self._cache.peek(table, ids, None)

    def peek(self, table: int, ids: Ids) -> tuple[Array, Records]:
        records = np.empty((len(ids), self.layout.record_bytes[table]), np.uint8)
        return self._cache.peek(table, ids, records), records

    def delete(self, table: int, ids: Ids) -> None:
        self.standing = Standing.CHANGED
        self._admission.forget(table, ids)
        self._replace_rows(table, ids, None)
        self._store.log.catch_up()

    def advance(self, time: int | float, ranks: Ranks | None = None) -> list[int]:
        """Rows are stamped as the store takes them, so it must have all that changed at the earlier time."""
        removed, earlier = [0] * len(self.layout.tables), self.clock

        def remove(table: int, ids: Ids) -> None:
            self._replace_rows(table, ids, None)
            removed[table] += len(ids)
            self._expired[self.layout.tables[table].name] += len(ids)

        with (ranks := ranks or self.ranks).together("advance()"):
            self.flush()
        self.standing = Standing.CHANGED
        self._admission.fade(earlier.time if earlier else time, time)
        try:
            super().advance(time)
        finally:
            self._store.set_clock(*self.clock or ())
        expire(self.layout, self._store, time, remove, ranks)
        self._store.log.catch_up()
        return removed

    def purge(self) -> bool:
        self.flush()
        return self._store.purge(self._cache.discard)

    def existing(self, table: int | None) -> Iterator[Chunk]:
        return self._all_rows().scan(None if table is None else [table])

    def scan(self, only_existing: bool = False) -> Iterator[Chunk]:
        return self._all_rows().scan()

    def scan_table(self, table: int) -> Iterator[Chunk]:
        """By the index, since a scan for each table in turn would read every segment again. Rows have no times."""
        if self._is_outgrown():
            return self.existing(table)
        with suppress(OSError):
            self.flush()
        return StrandedRows(self.layout, self._store, self._cache.dirty_rows()).scan([table])

    def reader(self) -> Callable[[int, Ids], Records]:
        stranded: StrandedRows | None = None

        def read(table: int, ids: Ids) -> Records:
            nonlocal stranded
            if stranded is None:
                with suppress(OSError):  # a miss may evict a row that the disk has no room for
                    return self._read_records(table, ids)
                stranded = StrandedRows(self.layout, self._store, self._cache.dirty_rows())
            return stranded.read(table, ids)

        return read

    def overwrite(self, table: int, chunks: Iterable[Chunk], steps: int | None) -> None:
        self._empty_cache()
        self.standing = Standing.CHANGED
        for chunk in chunks:
            self._note(table, chunk.ids.copy())
            self._store.append(*chunk)
            self._admission.forget(table, chunk.ids)
        if steps is not None:
            self.steps[table] = steps

    def replace(self, source: Source) -> None:
        with Progress(f"loading {source.name}", source.size) as progress:
            self._empty_cache()
            history = self._after_loading(source)
            then = partial(self._switch, history, Standing.LOADED, source.tables)
            time = history.clock.time if history.clock else -np.inf
            self._store.refill(source.chunks(progress), then, source.tables, time)

    def repair(self) -> dict[int, Ids]:
        with Progress("checking the rows", count=lambda: self._store.stats().bytes_read):
            if damaged := self._store.repair(partial(CPU.initial_records, self.layout)):
                self._empty_cache()
        for table, ids in damaged.items():
            self._note(table, ids.copy())
        return damaged

    @property
    def durable(self) -> bool:
        return self._store.durable and not self._cache.closed

    @property
    def store(self) -> Store:
        return self._store

    def flush(self) -> None:
        self._cache.flush()

    def restore(self, id: int | None, token: int | None) -> bytes | None:
        if self._following:
            return self._following.move_to(id, token, self._move)
        return self._store.restore(id, token, prepare=partial(self._going_to, standing=Standing.RESTORED))

    @property
    def follows(self) -> bool:
        return self._following is not None

    def position(self) -> Position:
        return self._following.position if self._following else Position()

    def refresh(self) -> bool:
        return self._following is not None and self._following.move_to_head(self._move)

    def stats(self) -> Stats:
        stored = self._store.stats()
        counts: dict[str, Any] = self._cache.counts() | self._admission.counts()
        if self.read_only:
            waiting = self._store.by_position(self._store.state.get("waiting", []))
            counts["waiting"] = Counter({self.layout.tables[n].name: waiting[n] for n in self.layout.admitting})
        return Stats(
            **counts,
            expired=self._expired.copy(),
            cache_bytes=self._cache.plan.bytes,
            lines=sum(bank.lines for bank in self._cache.plan.banks),
            bytes_read=stored.bytes_read,
            bytes_written=stored.bytes_written,
            bytes_held=stored.bytes_held,
            index_bytes=stored.index_bytes + self._admission.waiting.size_in_bytes * bool(self.layout.admitting),
            rows_stored=stored.rows,
        )

    def row_arrays(self) -> None:
        return None

    def moved_to(self, layout: Layout) -> Storage:
        self.flush()
        moved = CachedStorage(layout, self._store, self._cache_bytes, self._admission)
        moved.steps[:], moved.standing = self.steps, self.standing
        moved.clock, moved._expired = self.clock, self._expired
        self._cache.close()
        return moved

    def close(self) -> None:
        with self._cache.gate:
            self._cache.close()
        self._store.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._following:
            raise TypeError("tables in a store cannot be copied or pickled; use save(directory) and load(directory)")
        return reopen, (self.layout, self.path, self._cache_bytes, (UNNAMED, self._store.origin.fingerprint()))

    def _change(self, work: Callable[[Rows], Result], rows: Rows) -> Result:
        """Ctrl-C may come just after the rows have changed, and an error only before."""
        before, self.standing = self.standing, Standing.CHANGED
        try:
            return work(rows)
        except Exception:
            self.standing = before
            raise

    def _replace_rows(self, table: int, ids: Ids, records: Records | None) -> None:
        """Without `records` it deletes them. It compacts nothing."""
        self._note(table, ids)
        self._cache.replace(table, ids, records)

    def _going_to(self, contents: Contents, standing: Standing, keeps_cache: bool = False) -> Callable[[], None]:
        """Reads what goes with a snapshot's rows, and returns the step that adopts it."""
        history = from_contents(self._store, contents, with_waiting=not self.read_only and bool(self.layout.admitting))
        changed = {} if self.read_only else changes.from_contents(self._store, contents)

        def step() -> None:
            if keeps_cache:
                self._adopt(history)
            else:
                self._switch(history, standing)
            self.changes = changed

        return step

    def _move(self, move: Move) -> None:
        step = self._going_to(move.contents, Standing.RESTORED, keeps_cache=move.keeps_log)
        with self.hold.switching(), self._cache.gate.afresh():
            try:
                changed = move.finish()
                step()
                for table, rows in by_table(changed):
                    self._cache.forget(table, rows["id"].copy())
            except BaseException:
                self._cache.discard()
                raise

    def _adopt(self, history: History, tables: list[int] | None = None) -> None:
        super()._adopt(history)
        self._store.set_clock(*history.clock or ())
        self._admission.replace(history.waiting, self.layout.admitting if tables is None else tables)

    def _switch(self, history: History, standing: Standing, tables: list[int] | None = None) -> None:
        self._cache.discard()
        self._adopt(history, tables)
        self.standing = standing

    def _empty_cache(self) -> None:
        """Leaves the store with the only copy of each row."""
        self._cache.flush()
        self._cache.discard()

    def _is_outgrown(self) -> bool:
        return self.follows and bool(outgrown_tables(self.layout, self._store))

    def _all_rows(self) -> Store | StrandedRows | RowsInRange:
        if self._is_outgrown():
            return RowsInRange(self.layout, self._store)
        with suppress(OSError):
            self.flush()
            self._store.seal()
            return self._store
        return StrandedRows(self.layout, self._store, self._cache.dirty_rows())


def reopen(layout: Layout, path: str, cache_bytes: int | None, name: tuple[int, int]) -> CachedStorage:
    """A copy or a pickle of read-only tables on disk opens the same rows again."""
    storage = CachedStorage.open(layout, path, cache_bytes, read_only=True)
    if storage.store.origin.fingerprint() != name[1]:
        storage.restore(*name)
    return storage
