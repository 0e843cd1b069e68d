"""Where the CPU's tables live: one block of huge pages, or a row cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.cache.rowcache import RowCache
from hotrow.cpu.embeddings.rows import table_memory
from hotrow.cpu.runtime.pool import require_room
from hotrow.cpu.store.control import Log
from hotrow.spec import CachePlan, Layout

CPU_LINE = 64


def table_arrays(layout: Layout, shapes: Sequence[tuple[int, int]]) -> list[Array]:
    spans = [-(-rows * size // CPU_LINE) * CPU_LINE for rows, size in shapes]
    require_room(sum(spans), "the tables", "give them a path on disk")
    pieces = np.split(table_memory(sum(spans)), np.cumsum(spans[:-1]))
    return [piece[: rows * size].reshape(rows, size) for piece, (rows, size) in zip(pieces, shapes, strict=True)]


def row_cache(layout: Layout, plan: CachePlan, log: Log, inherited: bool) -> RowCache:
    return RowCache(plan, log, layout.specs, bytes(bool(table.admit_after) for table in layout.tables), inherited)


def turn(layout: Layout) -> AbstractContextManager[object]:
    return nullcontext()
