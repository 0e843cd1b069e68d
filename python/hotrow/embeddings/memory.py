"""Tables as plain arrays on their device, where a row's place is its id.

Writers take a lock. Readers take none: one that finds that a write began meanwhile reads again, under the lock.
"""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hotrow.arrays import Array, is_tensor
from hotrow.embeddings.kinds import beside, to_host
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.placement import Access, Result, Rows, Standing, Stats
from hotrow.embeddings.query import Query
from hotrow.embeddings.table import QUANTIZED_DTYPES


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


def _allocate(layout: Layout) -> tuple[list[Array], list[Array]]:
    """Every table's weights, and every table's state.

    A lookup of quantized rows reads both, so on the CPU they lie side by side, where they often share a cache line.
    """
    joined = [table.dtype in QUANTIZED_DTYPES and layout.device == "cpu" for table in layout.tables]
    sizes = list(zip(layout.tables, layout.weight_bytes, layout.state_bytes, joined, strict=True))
    shapes = [(table.rows, weights + state * join) for table, weights, state, join in sizes]
    shapes += [(table.rows, 0 if join else state) for table, _, state, join in sizes]
    arrays = layout.backend.table_arrays(layout, shapes)
    weights, states = arrays[: len(sizes)], arrays[len(sizes) :]
    for number in np.flatnonzero(joined):
        weights[number], states[number] = np.hsplit(weights[number], [layout.weight_bytes[number]])
    return weights, states


def _base_and_stride(array: Array) -> tuple[int, int]:
    return (array.data_ptr(), array.shape[1]) if is_tensor(array) else (array.ctypes.data, array.strides[0])


class MemoryPlacement:
    store = None
    standing = Standing.COMMITTED

    def __init__(self, layout: Layout) -> None:
        self.weights, self.state = _allocate(layout)  # for each table, uint8 [rows, bytes]
        self.steps = np.zeros(len(layout.tables), np.int64)
        self._layout = layout
        self._lock = WriteLock()
        pairs = zip(map(_base_and_stride, self.weights), map(_base_and_stride, self.state), strict=True)
        self._rows = Rows(np.array([weights + state for weights, state in pairs], np.int64))
        layout.backend.initialize_tables(layout, self._rows.addressing)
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
        with self._lock, self.turn():
            for array in *self.state, self.steps:
                array[...] = 0
            self._layout.backend.initialize_tables(self._layout, self._rows.addressing)

    def turn(self) -> AbstractContextManager[object]:
        """A context for touching `weights` and `state`, which on a GPU may have kernels still to run."""
        return self._layout.backend.turn(self._layout)

    def _arrays(self) -> tuple[Array, ...]:
        return *self.weights, *self.state, self.steps

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock.mutex, self.turn():  # copies, since the pickler reads them later
            return MemoryPlacement, (self._layout,), tuple(np.array(to_host(array)) for array in self._arrays())

    def __setstate__(self, arrays: tuple[Array, ...]) -> None:
        with self.turn():
            for own, given in zip(self._arrays(), arrays, strict=True):
                own[...] = beside(given, own)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MemoryPlacement":
        """Copies straight from these arrays, where the default would make a third set on the way."""
        twin = MemoryPlacement(copy.deepcopy(self._layout, memo))
        with self._lock.mutex, self.turn():
            twin.__setstate__(self._arrays())
        return twin


_placements: "weakref.WeakSet[MemoryPlacement]" = weakref.WeakSet()


def _renew_locks() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for placement in _placements:
        placement._lock = WriteLock()


os.register_at_fork(after_in_child=_renew_locks)
