"""Records in bulk, on the host: in chunks, and to and from float32 weights."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.embeddings.layout import UNPOOLED, Layout
from hotrow.embeddings.placement import Rows
from hotrow.embeddings.query import Query
from hotrow.store import Store
from hotrow.store.store import Ids, Records

Chunk = tuple[int, Ids, Records]  # a table's number, ids, and their records

CHUNK_BYTES = 4 << 20
_ONE_BAG = np.array([[0, UNPOOLED, 0, 1]], np.int64)


def row_ranges(layout: Layout, table: int, rows: int | None = None) -> Iterator[tuple[int, int]]:
    """Cuts all of a table's rows, or this many, into chunks."""
    rows = layout.tables[table].rows if rows is None else rows
    step = max(CHUNK_BYTES // max(layout.record_bytes[table], 64), 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _as_table(layout: Layout, table: int, records: Records) -> tuple[Query, Rows]:
    """A query for each record in turn, which leaves the other tables out so that it costs nothing for them."""
    alone: Any = SimpleNamespace(specs=layout.specs[table : table + 1])
    start, stride = records.ctypes.data, records.strides[0]
    query = Query(alone, _ONE_BAG, np.arange(len(records)), np.array([0, len(records)]))
    return query, Rows(np.array([[start, stride, start + layout.weight_bytes[table], stride]]))


def decode(layout: Layout, table: int, records: Records) -> Array:
    query, rows = _as_table(layout, table, records)
    return CPU.lookup_rows(query, records, True, rows)


def encode(layout: Layout, table: int, weights: Array) -> Records:
    """With the optimizer's state of a new row."""
    records = np.zeros((len(weights), layout.record_bytes[table]), np.uint8)
    query, rows = _as_table(layout, table, records)
    CPU.write_rows(query, weights.astype(np.float32, copy=False), rows)
    return records


class StoredRows:
    """A store's rows, and `newer` ones that it had no room for. Nothing here writes to the disk."""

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

    def counts(self) -> list[int]:
        return [len(self._ids(table)) for table in range(len(self._layout.tables))]

    def scan(self) -> Iterator[Chunk]:
        for table in range(len(self._layout.tables)):
            ids = self._ids(table)
            for start, end in row_ranges(self._layout, table, len(ids)):
                yield table, ids[start:end], self.read(table, ids[start:end])

    def _ids(self, table: int) -> Ids:
        stored = self._store.log.stored_ids(table)
        return np.concatenate([stored, *(ids[~np.isin(ids, stored)] for ids, _ in self._newer.get(table, ()))])
