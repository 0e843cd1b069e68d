"""Tables as plain arrays in one block of huge pages, where a row's place is its id.

Writers take a lock. Readers take none: one that finds that a write began meanwhile reads again, under the lock.
"""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.placement import Access, Result, Rows, Stats
from hotrow.embeddings.query import Query

CACHE_LINE = 64
MOST_BYTES = 2**56


class WriteLock:
    """A reentrant lock whose `version` is odd while it is held."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.version = 0
        self._depth = 0

    def __enter__(self) -> None:
        self.mutex.acquire()
        self._depth += 1
        self.version |= 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.version += 1
        self.mutex.release()


def _allocate(layout: Layout) -> list[Array]:
    """Every table's weights, and then every table's state."""
    shapes = [
        (table.rows, size)
        for sizes in (layout.weight_bytes, layout.state_bytes)
        for table, size in zip(layout.tables, sizes, strict=True)
    ]
    spans = [-(-rows * size // CACHE_LINE) * CACHE_LINE for rows, size in shapes]
    if sum(spans) > min(MOST_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(f"the tables take {sum(spans):,} bytes, more than this machine has; give them a path on disk")
    pieces = np.split(CPU.table_memory(sum(spans)), np.cumsum(spans[:-1]))
    return [piece[: rows * size].reshape(rows, size) for piece, (rows, size) in zip(pieces, shapes, strict=True)]


class MemoryPlacement:
    store = None

    def __init__(self, layout: Layout) -> None:
        arrays, tables = _allocate(layout), len(layout.tables)
        self.weights, self.state = arrays[:tables], arrays[tables:]  # for each table, uint8 [rows, bytes]
        self.steps = np.zeros(tables, np.int64)
        self._layout = layout
        self._lock = WriteLock()
        addressing = np.array([(array.ctypes.data, array.shape[1]) for array in arrays], np.int64)
        self._rows = Rows(np.hstack([addressing[:tables], addressing[tables:]]))
        CPU.initialize_tables(layout, self._rows.addressing)
        _placements.add(self)

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result]) -> Result:
        lock = self._lock
        if access is Access.WRITE or access is Access.SET:
            with lock:
                return work(self._rows)
        version = lock.version
        if not version & 1:
            result = work(self._rows)
            if lock.version == version:
                return result
        with lock.mutex:
            return work(self._rows)

    def prefetch(self, query: Query) -> None:
        """The rows are always at hand."""

    def release(self, query: Query) -> None:
        """No row is ever locked."""

    def stats(self) -> Stats:
        return Stats(bytes_held=sum(array.nbytes for array in self.weights + self.state))

    def writing(self) -> WriteLock:
        """A reentrant context that keeps out updates and lookups."""
        return self._lock

    def reset(self) -> None:
        """Back to the first values, with no steps taken."""
        with self._lock:
            for array in *self.state, self.steps:
                array.fill(0)
            CPU.initialize_tables(self._layout, self._rows.addressing)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPlacement, (self._layout,), (*self.weights, *self.state, self.steps)

    def __setstate__(self, arrays: tuple[Array, ...]) -> None:
        for own, given in zip((*self.weights, *self.state, self.steps), arrays, strict=True):
            own[...] = given

    def __deepcopy__(self, memo: dict[int, Any]) -> "MemoryPlacement":
        """Copies straight from these arrays, where the default would make a third set on the way."""
        twin = MemoryPlacement(copy.deepcopy(self._layout, memo))
        with self._lock.mutex:
            twin.__setstate__(self.__reduce__()[2])
        return twin


_placements: "weakref.WeakSet[MemoryPlacement]" = weakref.WeakSet()


def _renew_locks() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for placement in _placements:
        placement._lock = WriteLock()


os.register_at_fork(after_in_child=_renew_locks)
