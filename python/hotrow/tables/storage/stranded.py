"""The way out of a full disk: a store's rows, and the newer ones that it had no room for. Nothing here writes."""

from collections.abc import Iterable, Iterator

import numpy as np

from hotrow.spec import Layout
from hotrow.store import Chunk, Ids, Records, Store
from hotrow.tables.records import absent_records, row_ranges


class StrandedRows:
    def __init__(self, layout: Layout, store: Store, newer: Iterable[Chunk]) -> None:
        self._layout, self._store = layout, store
        self._newer: dict[int, list[tuple[Ids, Records]]] = {}
        for table, ids, records, _ in newer:
            order = np.argsort(ids)
            self._newer.setdefault(table, []).append((ids[order], records[order]))

    def read(self, table: int, ids: Ids) -> Records:
        records = np.empty((len(ids), self._layout.record_bytes[table]), np.uint8)
        unwritten = ~self._store.read(table, ids, records)
        records[unwritten] = absent_records(self._layout, table, ids[unwritten])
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
                yield Chunk(table, ids[start:end], self.read(table, ids[start:end]))

    def _ids(self, table: int) -> Ids:
        stored = self._store.log.stored_ids(table)
        return np.concatenate([stored, *(ids[~np.isin(ids, stored)] for ids, _ in self._newer.get(table, ()))])
