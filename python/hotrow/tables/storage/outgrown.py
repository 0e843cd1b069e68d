"""A reader's part of a store whose writer has since given some tables more `rows`."""

from collections.abc import Collection, Iterator

from hotrow.spec import Layout
from hotrow.store import Chunk, Store


def outgrown_tables(layout: Layout, store: Store) -> list[int]:
    stored = {fields["name"]: fields["rows"] for fields in store.manifest.schema.get("tables", ())}
    return [number for number, table in enumerate(layout.tables) if stored.get(table.name, 0) > table.rows]


class RowsInRange:
    def __init__(self, layout: Layout, store: Store) -> None:
        self._layout, self._store = layout, store

    def row_counts(self) -> list[int]:
        counts = self._store.row_counts()
        for table in outgrown_tables(self._layout, self._store):
            counts[table] = sum(len(chunk.ids) for chunk in self.scan([table]))
        return counts

    def scan(self, tables: Collection[int] | None = None) -> Iterator[Chunk]:
        chunks = (chunk.at(chunk.ids < self._layout.tables[chunk.table].rows) for chunk in self._store.scan(tables))
        return (chunk for chunk in chunks if len(chunk.ids))
