"""A replica's own copy of the rows: plain arrays, or a store in memory or on disk. Only its replica writes to it.

`add` is for a copy that nobody reads yet. `apply` needs `exclusive`, and may be repeated. `keep` runs beside lookups.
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
        table, ids, records = block
        self.delete(table, ids) if records is None else self.fill([Chunk(table, ids, records)])

    def apply(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self.add(block)

    def keep(self, state: Json, extra: bytes | None) -> None:
        """There is nowhere to keep it."""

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
        table, ids, records = block
        self._store.delete(table, ids) if records is None else self._store.append(table, ids, records)

    def apply(self, blocks: Iterable[Block]) -> None:
        """On disk, an error changes nothing."""
        with self._store.undoing(self._cache.discard) if self.path else nullcontext():
            for block in blocks:
                self._replace_rows(*block)

    def keep(self, state: Json, extra: bytes | None) -> None:
        self._store.log.catch_up()
        if self.path:
            self._store.commit(state, {} if extra is None else {"extra": extra})

    def ruin(self) -> None:
        self.close()


def _ruined(work: object, rows: object) -> NoReturn:
    raise RuntimeError("a refresh failed half way; refresh again")
