"""A replica's own copy of the rows: plain arrays, or a store in memory or on disk. Only its replica writes to it.

`add` is for a copy that nobody reads yet. `apply` needs `exclusive`, and may be repeated. `persist` runs beside
lookups.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import NoReturn

from hotrow.spec import Layout
from hotrow.store import Chunk, Json, Store
from hotrow.store.following import Position
from hotrow.tables.io.publishing.parts import Block
from hotrow.tables.storage.arrays import ArrayStorage
from hotrow.tables.storage.cached import CachedStorage


class ArrayCopy(ArrayStorage):
    at = Position()

    def position(self) -> Position:
        return self.at

    def row_arrays(self) -> None:  # type: ignore[override]
        """Nobody else may write to them."""

    def add(self, block: Block) -> None:
        if block.records is None:
            self.delete(block.table, block.ids)
        else:
            self.fill([Chunk(block.table, block.ids, block.records)])

    def apply(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self.add(block)

    def persist(self, state: Json, extra: bytes | None) -> None:
        """There is no disk."""

    def ruin(self) -> None:
        self._read = _ruined  # type: ignore[method-assign]


class StoreCopy(CachedStorage):
    at = Position()

    def __init__(self, layout: Layout, store: Store, cache_bytes: int | None) -> None:
        super().__init__(layout, store, cache_bytes)
        self.read_only = True

    @property
    def durable(self) -> bool:
        return False

    def position(self) -> Position:
        return self.at

    def add(self, block: Block) -> None:
        if block.records is None:
            self._store.delete(block.table, block.ids)
        else:
            self._store.append(block.table, block.ids, block.records)

    def apply(self, blocks: Iterable[Block]) -> None:
        """On disk, an error changes nothing."""
        with self._store.undoing(self._cache.discard) if self.path else nullcontext():
            for block in blocks:
                self._replace_rows(*block)

    def persist(self, state: Json, extra: bytes | None) -> None:
        self._store.log.catch_up()
        if self.path:
            self._store.commit(state, {} if extra is None else {"extra": extra})

    def ruin(self) -> None:
        self.close()


def _ruined(work: object, rows: object) -> NoReturn:
    raise RuntimeError("a refresh failed half way; refresh again")
