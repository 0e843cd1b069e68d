"""Where the CPU's tables live: one block of huge pages, or a row cache."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.cache.rowcache import Lease, RowCache
from hotrow.cpu.embeddings.queries import places_by_id, runs_of
from hotrow.cpu.embeddings.rows import table_memory
from hotrow.cpu.runtime.pool import require_room
from hotrow.cpu.store.control import Log
from hotrow.spec import CachePlan, Groups, Layout, Query, Rows

CPU_LINE = 64


def table_arrays(layout: Layout, shapes: Sequence[tuple[int, int]]) -> list[Array]:
    spans = [-(-rows * size // CPU_LINE) * CPU_LINE for rows, size in shapes]
    require_room(sum(spans), "the tables", "give them a path on disk")
    pieces = np.split(table_memory(sum(spans)), np.cumsum(spans[:-1]))
    return [piece[: rows * size].reshape(rows, size) for piece, (rows, size) in zip(pieces, shapes, strict=True)]


def row_cache(layout: Layout, plan: CachePlan, log: Log, inherited: bool) -> RowCache:
    return RowCache(plan, log, layout.specs, layout.admits, inherited)


def locate_rows(
    cache: RowCache, query: Query, addressing: Array, group: Callable[[], Groups] | None, reads: bool, background: bool
) -> tuple[Lease, Rows]:
    """An update needs the query's distinct rows anyway, and they are fewer to probe; a lookup does without."""
    if group is None:
        lease = cache.acquire(query.indices, runs_of(query), False, reads, background)
        return lease, Rows(addressing, id_places=lease.places)
    starts = (groups := group()).table_starts.tolist()
    lease = cache.acquire(groups.ids, list(zip(starts, starts[1:], count())), True, reads, background)
    id_places = places_by_id(query, groups, lease.places, background) if reads and lease.live else None
    return lease, Rows(addressing, groups, lease.places, id_places)


def turn(layout: Layout) -> AbstractContextManager[object]:
    return nullcontext()
