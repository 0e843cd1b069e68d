"""Rows in bulk, and how a snapshot's are read."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrow.cpu.store.control import Log
from hotrow.cpu.store.walk import FOUND, LogChanged, Sealed, Walk

Ids = NDArray[np.int64]
Records = NDArray[np.uint8]
Found = NDArray[Any]  # of `FOUND`

SCANNED_BYTES, SCANNED_BYTES_A_TABLE = 256 << 10, 8 << 10


class Chunk(NamedTuple):
    """Some rows of one table."""

    table: int
    ids: Ids
    records: Records
    times: NDArray[np.float64] | None = None  # of their last changes; without them, that is now

    def at(self, chosen: Any) -> "Chunk":
        times = None if self.times is None else self.times[chosen]
        return Chunk(self.table, self.ids[chosen], self.records[chosen], times)


class Sealing(NamedTuple):
    """A log at one moment. It keeps its segments readable, whatever becomes of the log."""

    segments: list[Sealed]
    rows: list[int]
    changes: int


def by_table(found: Found) -> Iterator[tuple[int, Found]]:
    tables = found["table"]
    if len(tables) and tables.min() == tables.max():
        yield tables.item(0), found
    elif len(tables):
        order = np.argsort(tables, kind="stable")
        for its in np.split(order, np.flatnonzero(np.diff(tables[order])) + 1):
            yield tables.item(its[0]), found[its]


def _chunks(steps: list[tuple[Found, bytes]], record_bytes: Sequence[int], timed: bool) -> Iterator[Chunk]:
    data = b"".join(part for _, part in steps)
    for table, its in by_table(np.concatenate([found for found, _ in steps])) if data else ():
        size = record_bytes[table]
        at_every_byte: Records = np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))
        yield Chunk(table, its["id"].copy(), at_every_byte[its["start"]], its["time"].copy() if timed else None)


def scan(
    log: Log | None,
    new_reader: Callable[[], Log],
    sealing: Sealing,
    record_bytes: Sequence[int],
    tables: Collection[int],
    start: float,
) -> Iterator[Chunk]:
    """The rows of `sealing`, each once, a table's in the order on disk.

    While `log` stays as it was, its index says which records are the latest. Otherwise the scan makes its own index.
    """
    limits = [np.inf if table in tables else -np.inf for table in range(len(record_bytes))]
    # Tables lie interleaved, so the more there are, the more must be read for each to have a chunk's worth.
    enough, changes = max(SCANNED_BYTES, SCANNED_BYTES_A_TABLE * len(tables)), sealing.changes
    steps: list[tuple[Found, bytes]] = []
    size = 0
    for walk in (Walk(segment, limits, start) for segment in sealing.segments):
        while True:
            if log is None:
                (log := new_reader()).load(sealing.segments, sealing.rows, tables)
                changes = log.changes
            try:
                if not (step := walk.read(log, changes)):
                    break
            except LogChanged:
                log = None
                continue
            step[0]["start"] += size
            steps.append(step)
            if (size := size + len(step[1])) >= enough:
                yield from _chunks(steps, record_bytes, start > -np.inf)
                steps, size = [], 0
    yield from _chunks(steps, record_bytes, start > -np.inf)


def damaged_rows(log: Log, segment: Sealed) -> Found:
    """Those of the segment's rows whose records do not match their checksums. Without an index, dead ones too."""
    walk, parts = Walk(segment, None, -np.inf), [np.empty(0, FOUND)]
    while step := walk.read(log, strict=False):
        parts.append(step[0][step[0]["sound"] == 0])
    return np.concatenate(parts)
