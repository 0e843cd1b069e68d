"""Tables in a store, behind a row cache. A checkpoint flushes the cache and commits the store."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import numpy as np

from hotrow.backend import CPU
from hotrow.progress import Progress
from hotrow.spec import Layout, Query, Rows
from hotrow.store import UNNAMED, Ids, Records, Store
from hotrow.tables import schema
from hotrow.tables.records import Chunk, row_ranges
from hotrow.tables.storage.cache_access import CacheAccess
from hotrow.tables.storage.cache_planning import affordable_plan
from hotrow.tables.storage.local import Access, LocalStorage, Result
from hotrow.tables.storage.protocol import Source, Standing, Stats, Storage


class StrandedRows:
    """The way out of a full disk: a store's rows, and the newer ones that it had no room for. Nothing here writes."""

    def __init__(self, layout: Layout, store: Store, newer: Iterable[Chunk]) -> None:
        self._layout, self._store = layout, store
        self._newer: dict[int, list[tuple[Ids, Records]]] = {}
        for table, ids, records in newer:
            order = np.argsort(ids)
            self._newer.setdefault(table, []).append((ids[order], records[order]))

    def read(self, table: int, ids: Ids) -> Records:
        records = np.empty((len(ids), self._layout.record_bytes[table]), np.uint8)
        unwritten = ~self._store.read(table, ids, records)
        records[unwritten] = CPU.initial_records(self._layout, table, ids[unwritten])
        for newer_ids, newer in self._newer.get(table, ()):
            at = np.minimum(np.searchsorted(newer_ids, ids), len(newer_ids) - 1)
            found = newer_ids[at] == ids
            records[found] = newer[at[found]]
        return records

    def row_counts(self) -> list[int]:
        return [len(self._ids(table)) for table in range(len(self._layout.tables))]

    def scan(self, tables: Iterable[int] | None = None) -> Iterator[Chunk]:
        for table in tables or range(len(self._layout.tables)):
            ids = self._ids(table)
            for start, end in row_ranges(self._layout, table, len(ids)):
                yield table, ids[start:end], self.read(table, ids[start:end])

    def _ids(self, table: int) -> Ids:
        stored = self._store.log.stored_ids(table)
        return np.concatenate([stored, *(ids[~np.isin(ids, stored)] for ids, _ in self._newer.get(table, ()))])


class CachedStorage(LocalStorage):
    def __init__(self, layout: Layout, store: Store, cache_bytes: int | None) -> None:
        super().__init__(layout, store.read_only, store.path)
        self._store, self._cache_bytes = store, cache_bytes
        self._plan = affordable_plan(layout, cache_bytes)
        self._cache = CacheAccess(layout, self._plan, store)

    @classmethod
    def open(cls, layout: Layout, path: str | None, cache_bytes: int | None, read_only: bool) -> "CachedStorage":
        """Makes the store, in host memory if there is no `path`, or resumes it."""
        affordable_plan(layout, cache_bytes)  # refuses a bad size before a directory is made
        store = schema.resume(path, layout, read_only)
        try:
            storage = cls(layout, store, cache_bytes)
            storage._adopt(schema.interpret(store))
        except BaseException:
            store.close()
            raise
        return storage

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result]) -> Result:
        changes = access is Access.UPDATE or access is Access.WRITE
        return self._cache.visit(query, access, partial(self._change, work) if changes else work)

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

    def scan(self) -> Iterator[Chunk]:
        return self._all_rows().scan()

    def scan_table(self, table: int) -> Iterator[Chunk]:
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
            self._store.append(*chunk)
        if steps is not None:
            self.steps[table] = steps

    def replace(self, source: Source) -> None:
        with Progress(f"loading {source.name}", source.size) as progress:
            self._empty_cache()
            self._store.refill(source.chunks(progress), then=partial(self._switch, source.stored, Standing.LOADED))

    def repair(self) -> dict[int, Ids]:
        with Progress("checking the rows", count=lambda: self._store.stats().bytes_read):
            if damaged := self._store.repair(partial(CPU.initial_records, self.layout)):
                self._empty_cache()
        return damaged

    @property
    def durable(self) -> bool:
        return self._store.commits and not self._cache.closed

    @property
    def store(self) -> Store:
        return self._store

    def flush(self) -> None:
        self._cache.flush()

    def restore(self, id: int | None, token: int | None) -> bytes | None:
        def prepare(state: Any) -> Callable[[], None]:
            return partial(self._switch, schema.interpret(self._store, state), Standing.RESTORED)

        return self._store.restore(id, token, prepare=prepare)

    def stats(self) -> Stats:
        stored = self._store.stats()
        return Stats(
            **self._cache.counts(),
            cache_bytes=self._plan.bytes,
            lines=sum(bank.lines for bank in self._plan.banks),
            bytes_read=stored.bytes_read,
            bytes_written=stored.bytes_written,
            bytes_held=stored.bytes_held,
            index_bytes=stored.index_bytes,
            rows_stored=stored.rows,
        )

    def row_arrays(self) -> None:
        return None

    def moved_to(self, layout: Layout) -> Storage:
        self.flush()
        moved = CachedStorage(layout, self._store, self._cache_bytes)
        moved.steps[:], moved.standing = self.steps, self.standing
        self._cache.close()
        return moved

    def close(self) -> None:
        with self._cache.gate:
            self._cache.close()
        self._store.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if not (self.read_only and self.path):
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

    def _switch(self, stored: schema.Stored, standing: Standing) -> None:
        self._cache.discard()
        self._adopt(stored)
        self.standing = standing

    def _empty_cache(self) -> None:
        """Leaves the store with the only copy of each row."""
        self._cache.flush()
        self._cache.discard()

    def _all_rows(self) -> Store | StrandedRows:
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
