"""Tables as plain arrays on their device, where a row's place is its id. Their checkpoints are copies in host memory.

Writers take a lock. Readers take none: one that finds that a write began meanwhile reads again, under the lock.
"""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

import numpy as np

from hotrow.arrays import Array, is_tensor, loaded_torch
from hotrow.backend import CPU, groups_of
from hotrow.devices import beside, to_host, writable_addresses
from hotrow.forking import renew_after_fork
from hotrow.progress import Progress
from hotrow.spec import QUANTIZED_DTYPES, Layout, Query, Rows
from hotrow.store import Chunk, Ids, Records, Store
from hotrow.tables import changes, schema
from hotrow.tables.changes import Changes
from hotrow.tables.history import Clock, History, from_contents
from hotrow.tables.records import row_ranges, total_bytes
from hotrow.tables.storage.local import Access, Agree, LocalStorage
from hotrow.tables.storage.protocol import Result, RowArrays, Source, Stats, Storage

GPU_CHUNK_BYTES = 64 << 20


class WriteLock:
    """A reentrant lock whose `version` is odd while it is held."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.version = 0
        self._depth = 0
        self.waiting: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()

    def before_next_write(self, owner: Any, call: Callable[[Any], None]) -> None:
        with self.mutex:
            self.waiting[owner] = call

    def __enter__(self) -> None:
        with self.mutex:
            for owner, call in list(self.waiting.items()) if self.waiting else ():
                call(owner)
                del self.waiting[owner]
            self.mutex.acquire()
        self._depth += 1
        self.version |= 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.version += 1
        self.mutex.release()


def _base_and_stride(array: Array) -> tuple[int, int]:
    return (array.data_ptr(), array.shape[1]) if is_tensor(array) else (array.ctypes.data, array.strides[0])


class ArrayStorage(LocalStorage):
    """It keeps no list of the rows that exist. Those are the ones that differ from their first values."""

    scans_in_place = True

    def __init__(
        self,
        layout: Layout,
        read_only: bool = False,
        row_counts: Sequence[int] | None = None,
        clock: Clock | None = None,
    ) -> None:
        if names := [table.name for table in layout.tables if table.admit_after or table.ages]:
            raise ValueError(
                f"table {names[0]!r} has admit_after, expire_after or max_rows, which need a store; "
                "give the tables a path, or cache_bytes for one in memory"
            )
        super().__init__(layout, read_only)
        self.clock = clock
        self._row_counts = list(row_counts or (table.rows for table in layout.tables))
        self._weights, self._state = self._allocate()  # for each table, uint8 [rows, bytes]
        self._lock = WriteLock()
        self._store: Store | None = None
        pairs = zip(map(_base_and_stride, self._weights), map(_base_and_stride, self._state), strict=True)
        self._rows = Rows(np.array([weights + state for weights, state in pairs], np.int64))
        self._initialize()
        renew_after_fork(self)

    def _allocate(self) -> tuple[list[Array], list[Array]]:
        """A lookup of quantized rows reads their state too, so on the CPU it lies beside their weights."""
        layout, row_counts = self.layout, [max(count, 1) for count in self._row_counts]
        joined = [table.dtype in QUANTIZED_DTYPES and layout.device == "cpu" for table in layout.tables]
        sizes = list(zip(row_counts, layout.weight_bytes, layout.state_bytes, joined, strict=True))
        shapes = [(rows, weights + state * join) for rows, weights, state, join in sizes]
        shapes += [(rows, 0 if join else state) for rows, _, state, join in sizes]
        arrays = self.backend.table_arrays(layout, shapes)
        weights, states = arrays[: len(sizes)], arrays[len(sizes) :]
        for number in np.flatnonzero(joined):
            weights[number], states[number] = np.hsplit(weights[number], [layout.weight_bytes[number]])
        return weights, states

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result], agree: Agree = None) -> Result:
        rows = self._locate(query, access)
        if access is Access.UPDATE or access is Access.WRITE:
            with self._lock:
                if agree:
                    agree()
                return work(rows)
        return self._read(work, rows)

    def read_natively(self, work: Callable[..., Array | None]) -> Array | None:
        return self._read(work, self._rows.addressing)

    def read_in_place(self, table: int, work: Callable[[Iterator[Chunk]], Result]) -> Result:
        def chunks(weights: Array) -> Iterator[Chunk]:
            in_place, rows = self.backend is CPU, self._row_counts[table]
            quantized = self.layout.tables[table].dtype in QUANTIZED_DTYPES
            for start, end in row_ranges(self.layout, table, rows, None if in_place else GPU_CHUNK_BYTES):
                with self.backend.turn(self.layout):
                    records = weights[start:end]
                    if not in_place:  # a copy, where as on the CPU a quantized row's state lies beside its weights
                        records = loaded_torch().cat([records, self._state[table][start:end]][: 1 + quantized], 1)
                yield Chunk(table, self._ids_at(table, start, end), records)

        return self._read(lambda weights: work(chunks(weights)), self._weights[table])

    def _read(self, work: Callable[[Any], Result], rows: Any) -> Result:
        lock = self._lock
        version = lock.version
        if not version & 1:
            result = work(rows)
            if lock.version == version:
                return result
        with lock.mutex:
            return work(rows)

    def prefetch(self, query: Query) -> None:
        """The rows are always at hand."""

    def unlock(self, query: Query) -> None:
        """No row is ever locked."""

    def exclusive(self, afresh: bool = False) -> AbstractContextManager[object]:
        return self._lock

    def count_rows(self) -> list[int]:
        return self._row_counts

    def contains(self, table: int, ids: Ids) -> Array:
        parts = (ids[start:end] for start, end in row_ranges(self.layout, table, len(ids)))
        return np.concatenate([ids[:0] < 0, *(self.peek(table, its)[0] for its in parts)])

    def peek(self, table: int, ids: Ids) -> tuple[Array, Records]:
        return self._differ(table, ids, records := self._read_records(table, ids)), records

    def delete(self, table: int, ids: Ids) -> None:
        self.fill(self._first_rows(table, ids[start:end]) for start, end in row_ranges(self.layout, table, len(ids)))

    def purge(self) -> bool:
        """A deleted row is overwritten at once."""
        return False

    def existing(self, table: int | None) -> Iterator[Chunk]:
        for chunk in self.scan() if table is None else self.scan_table(table):
            if (exists := self._differ(chunk.table, chunk.ids, chunk.records)).any():
                yield chunk.at(exists)

    def scan(self, only_existing: bool = False) -> Iterator[Chunk]:
        if only_existing:
            return self.existing(None)
        return chain.from_iterable(map(self.scan_table, range(len(self._weights))))

    def scan_table(self, table: int) -> Iterator[Chunk]:
        for start, end in row_ranges(self.layout, table, self._row_counts[table]):
            with self._access():
                parts = [to_host(array[table][start:end]) for array in (self._weights, self._state)]
                records = np.concatenate(parts, axis=1)
            yield Chunk(table, self._ids_at(table, start, end), records)

    def overwrite(self, table: int, chunks: Iterable[Chunk], steps: int | None) -> None:
        self.fill(chunks)
        if steps is not None:
            self.steps[table] = steps

    def fill(self, chunks: Iterable[Chunk]) -> None:
        for table, ids, records, _ in chunks:
            weights, state, size = self._weights[table], self._state[table], self.layout.weight_bytes[table]
            if is_tensor(weights):
                # Of an id that comes twice, NumPy keeps the last record, and torch any.
                ids, from_end = np.unique(ids[::-1], return_index=True)
                records = records[::-1][from_end]
            with self._access():
                self._note(table, ids.copy())
                places, given = beside(self._places_of(table, ids), weights), beside(records, weights)
                weights[places], state[places] = given[:, :size], given[:, size:]

    def replace(self, source: Source) -> None:
        # Arrays cannot roll back, so damage must be found before the first row changes.
        with Progress(f"checking {source.name}", source.size) as progress:
            for _ in source.chunks(progress):
                pass
        with Progress(f"loading {source.name}", source.size) as progress:
            self._refill(self._after_loading(source), source.tables, source.row_counts, source.chunks(progress))

    def repair(self) -> dict[int, Ids]:
        return {}

    @property
    def durable(self) -> bool:
        return False

    @property
    def store(self) -> Store:
        with self._lock:
            if self._store is None:
                self._store = schema.new_copy(None, self.layout, total_bytes(self.layout, self._row_counts))
            return self._store

    def flush(self) -> None:
        self.store.refill(self.scan())

    def restore(self, id: int | None, token: int | None) -> bytes | None:
        extra = self.store.restore(id, token)
        self._refill(from_contents(self.store, self.store.contents), None, self.store.row_counts(), self.store.scan())
        self.changes = changes.from_contents(self.store, self.store.contents)
        self._forget_changes_if_lent()
        return extra

    def release(self, id: int) -> None:
        super().release(id)
        self.store.refill([])  # it still has the rows that were last checkpointed or restored

    def stats(self) -> Stats:
        return Stats(bytes_held=sum(array.nbytes for array in self._weights + self._state))

    def track_changes(self, publication: str) -> Changes:
        tracked = super().track_changes(publication)
        self._forget_changes_if_lent()
        return tracked

    def _forget_changes_if_lent(self) -> None:
        spans = [(start := _base_and_stride(array)[0], start + array.nbytes) for array in self._weights]
        if any(start <= address < end for address in writable_addresses() for start, end in spans):
            self._forget_changes()

    def _forget_changes(self) -> None:
        with self._lock.mutex:
            for its in self.changes.values():
                its.forget()

    def row_arrays(self) -> RowArrays:
        """Whoever has them may change any row unseen."""
        if self.changes:
            self._forget_changes()
        hooks = self._all_ids, self._access, self._lock.before_next_write
        return RowArrays(self._weights, self._state, self.steps, *hooks)

    def moved_to(self, layout: Layout) -> Storage:
        moved = ArrayStorage(layout, self.read_only, clock=self.clock)
        moved.fill(self.scan())
        moved.steps[:], moved._store = self.steps, self._store
        return moved

    def close(self) -> None:
        """There are no files."""

    # These four say which row is where. One rank's arrays say otherwise.

    def _locate(self, query: Query, access: Access) -> Rows:
        """A GPU groups the ids as part of its update."""
        grouped = access is Access.UPDATE and self.backend is CPU
        return Rows(self._rows.addressing, groups_of(query)) if grouped else self._rows

    def _places_of(self, table: int, ids: Ids) -> Ids:
        return ids

    def _ids_at(self, table: int, start: int, end: int) -> Ids:
        return np.arange(start, end)

    def _initialize(self) -> None:
        self.backend.initialize_tables(self.layout, self._rows.addressing)

    def _all_ids(self, table: int) -> Ids:
        return self._ids_at(table, 0, self._row_counts[table])

    @contextmanager
    def _access(self) -> Iterator[None]:
        """For touching the arrays directly, which on a GPU may have kernels still to run."""
        with self._lock, self.backend.turn(self.layout):
            yield

    def _differ(self, table: int, ids: Ids, records: Records) -> Array:
        first = self._first_rows(table, ids).records
        differs = records.view(np.uint32) != first.view(np.uint32)
        if self.layout.tables[table].dtype in QUANTIZED_DTYPES:  # a bias of zero has either sign, by back end
            differs[:, -2:] = records.view(np.float32)[:, -2:] != first.view(np.float32)[:, -2:]
        return differs.any(axis=1)

    def _first_rows(self, table: int, ids: Ids) -> Chunk:
        return Chunk(table, ids, CPU.initial_records(self.layout, table, ids))

    def _reset(self, table: int) -> None:
        ranges = row_ranges(self.layout, table, self._row_counts[table])
        self.fill(self._first_rows(table, self._ids_at(table, start, end)) for start, end in ranges)

    def _refill(
        self, history: History, tables: list[int] | None, row_counts: list[int], chunks: Iterator[Chunk]
    ) -> None:
        self._adopt(history)
        for table in tables or ():
            if row_counts[table] != self.layout.tables[table].rows:
                self._reset(table)
        if tables is None and row_counts != [table.rows for table in self.layout.tables]:
            with self._access():
                for array in self._state:
                    array[...] = 0
                self._initialize()
        self.fill(chunks)

    def _arrays(self) -> tuple[Array, ...]:
        return *self._weights, *self._state, self.steps

    def __reduce__(self) -> tuple[Any, ...]:
        with self._access():  # copies, since the pickler reads them later
            arrays = tuple(np.array(to_host(array)) for array in self._arrays())
        return ArrayStorage, (self.layout, self.read_only, None, self.clock), arrays

    def __setstate__(self, arrays: tuple[Array, ...]) -> None:
        with self._access():
            for own, given in zip(self._arrays(), arrays, strict=True):
                own[...] = beside(given, own)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ArrayStorage":
        """Copies straight from these arrays, where the default would make a third set on the way."""
        twin = ArrayStorage(copy.deepcopy(self.layout, memo), self.read_only, clock=self.clock)
        with self._access():
            twin.__setstate__(self._arrays())
        return twin

    def after_fork(self) -> None:
        waiting, self._lock = self._lock.waiting, WriteLock()
        self._lock.waiting = waiting
