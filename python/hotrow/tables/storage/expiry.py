"""Which rows `advance` removes from a store: those that are too old, and then the oldest beyond a table's limit.

Rows of one age go in the order of a hash of their ids. So the choice is the same for any cache and any number of ranks.
"""

from collections.abc import Callable

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.store.walk import FOUND
from hotrow.spec import Layout
from hotrow.store import Ids, Store
from hotrow.store.chunks import Found, by_table
from hotrow.tables.storage.protocol import Ranks

_CALL = "advance()"
_PIVOTS = 64
Delete = Callable[[int, Ids], None]


def _tiebreaks(rows: Found) -> Array:
    return rows["id"].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _oldest_first(parts: list[Found], count: int) -> Found:
    rows = np.concatenate(parts)
    if len(rows) > count:  # most need no sorting to be ruled out
        rows = rows[rows["time"] <= np.partition(rows["time"], count - 1)[count - 1]]
    rows = rows[np.argsort(_tiebreaks(rows))]
    return rows[np.argsort(rows["time"], kind="stable")[:count]]


def _sum(ranks: Ranks, own: Array) -> Array:
    return np.sum(ranks.gather(_CALL, np.asarray(own).tolist), axis=0, dtype=np.int64)


def _nth(ranks: Ranks, own: Array, n: int) -> Array:
    """The n-th least, from 1, of all ranks' sorted values. Each round narrows it down among a few from every rank."""
    low, high, found = 0, len(own), None
    while True:
        offered = own[low : high : max((high - low) // _PIVOTS, 1)]
        pivots = np.unique(np.array([each for its in ranks.gather(_CALL, offered.tolist) for each in its], own.dtype))
        if not len(pivots):
            return found
        first = int(np.searchsorted(_sum(ranks, np.searchsorted(own, pivots, "right")), n))
        if first:
            low = int(np.searchsorted(own, pivots[first - 1], "right"))
        if first < len(pivots):
            found, high = pivots[first], int(np.searchsorted(own, pivots[first]))


def _count_own(ranks: Ranks, own: Found, count: int) -> int:
    """How many of this rank's rows, which are in order, are among the `count` oldest of all ranks."""
    if ranks.count == 1:
        return count
    time = _nth(ranks, own["time"], count)
    older, end = (int(np.searchsorted(own["time"], time, side)) for side in ("left", "right"))
    ties = _tiebreaks(own[older:end])
    return older + int(np.searchsorted(ties, _nth(ranks, ties, count - int(_sum(ranks, older))), "right"))


def _oldest_rows(store: Store, aging: list[int], excess: dict[int, int]) -> dict[int, Found]:
    """So many of each table's, or all. Once a table has enough candidates, only older rows are looked for."""
    limits = np.array([np.inf if table in excess else -np.inf for table in range(len(store.record_bytes))])
    candidates, sizes = {table: [np.empty(0, FOUND)] for table in excess}, dict.fromkeys(excess, 0)
    for found in store.rows_before(aging, limits):
        for table, rows in by_table(found):
            candidates[table].append(rows)
            sizes[table] += len(rows)
            if sizes[table] >= excess[table] * (1 if limits[table] == np.inf else 2):
                candidates[table], sizes[table] = [_oldest_first(candidates[table], excess[table])], excess[table]
                limits[table] = np.nextafter(candidates[table][0]["time"][-1], np.inf)
    return {table: _oldest_first(parts, excess[table]) for table, parts in candidates.items()}


def expire(layout: Layout, store: Store, time: float, delete: Delete, ranks: Ranks) -> None:
    """The store must have every row, and `delete` must not compact it."""
    if not (aging := [number for number, table in enumerate(layout.tables) if table.ages]):
        return
    limits = np.array([-np.inf if table.expire_after is None else time - table.expire_after for table in layout.tables])
    for found in store.rows_before(aging, limits):
        for table, rows in by_table(found):
            delete(table, rows["id"].copy())
    if limited := {number: table.max_rows for number, table in enumerate(layout.tables) if table.max_rows}:
        counts = _sum(ranks, store.row_counts()).tolist()
        excess = {table: counts[table] - most for table, most in limited.items() if counts[table] > most}
        for table, rows in _oldest_rows(store, aging, excess).items() if excess else ():
            delete(table, rows["id"][: _count_own(ranks, rows, excess[table])].copy())
