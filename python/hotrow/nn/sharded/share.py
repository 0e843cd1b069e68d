"""One rank's rows. They keep their ids, so their first values and their rounding do not depend on the number of ranks.

A store is sparse, and holds a share as it would any rows. Plain arrays hold one row of each block of `ranks` ids.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.cpu.sharding.owners import owned_ids, owners_of
from hotrow.embeddings import copies, schema
from hotrow.embeddings.cached import CachedPlacement
from hotrow.embeddings.collection import Embeddings
from hotrow.embeddings.exchange import Path
from hotrow.embeddings.kinds import beside, copy_of
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.optimizers import Optimizer
from hotrow.embeddings.placement import Access, Result, Rows
from hotrow.embeddings.query import Query
from hotrow.embeddings.records import Chunk, row_ranges
from hotrow.embeddings.table import Table

SPREAD = -1
SHARDINGS = ("auto", "rows")
WHOLE_TABLES_IN_A_SHARE = 4
FEWEST_HASHED_ROWS = 2**32  # how much such a table will hold is not known


def choose_homes(layout: Layout, ranks: int, sharding: str) -> Array:
    """For each table, the rank that holds it whole, or SPREAD.

    A bag of a whole table makes one row travel, where a spread one makes a row for each rank. So tables stay whole if
    they are small enough for the shares to even out; dealt in order of size, shares differ by at most one such table.
    """
    if sharding not in SHARDINGS:
        raise ValueError(f"sharding must be 'auto' or 'rows', not {sharding!r}")
    sizes = {n: table.rows * table.dim for n, table in enumerate(layout.tables) if table.rows < FEWEST_HASHED_ROWS}
    largest = sum(sizes.values()) // (WHOLE_TABLES_IN_A_SHARE * ranks) if sharding == "auto" else 0
    whole = sorted((number for number, size in sizes.items() if size <= largest), key=sizes.__getitem__, reverse=True)
    homes = np.full(len(layout.tables), SPREAD if ranks > 1 else 0, np.int64)
    homes[whole] = np.arange(len(whole)) % ranks
    return homes


@dataclasses.dataclass(frozen=True)
class Share:
    homes: Array
    rank: int
    ranks: int

    def owners(self, table: int, ids: Array) -> Array:
        return owners_of(ids, self.ranks) if self.homes[table] == SPREAD else np.full(len(ids), self.homes[table])

    def holds(self, table: int, ids: Array) -> Array:
        return self.owners(table, ids) == self.rank


class MemoryShare(MemoryPlacement):
    def __init__(self, layout: Layout, share: Share) -> None:
        self._whole_layout, self._share = layout, share
        self._spread = np.flatnonzero(share.homes == SPREAD).tolist()
        self.row_counts = [self._count_rows(number, table.rows) for number, table in enumerate(layout.tables)]
        pairs = zip(layout.tables, self.row_counts, strict=True)
        tables = [dataclasses.replace(table, rows=max(count, 1)) for table, count in pairs]
        super().__init__(Layout(tables, layout.optimizer, layout.seed, layout.device))
        self._initialize(self._spread)

    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result]) -> Result:
        if not self._spread:
            return super().visit(query, access, work)
        if access is Access.WRITE or access is Access.SET:
            groups = query.groups()
            bounds = groups.table_starts.tolist()
            places = self._places(groups.ids, [bounds[table : table + 2] for table in self._spread])
            rows = self._rows._replace(places=places, groups=groups)
        else:
            runs = query.spans()[self._share.homes[query.features[:, 0]] == SPREAD].tolist()
            rows = self._rows._replace(id_places=beside(self._places(query.indices, runs), self.weights[0]))
        return super().visit(query, access, lambda _: work(rows))

    def reset(self) -> None:
        with self.writing():
            self.steps.fill(0)
            self._initialize(range(len(self.row_counts)))

    def turn(self) -> AbstractContextManager[object]:
        return self._whole_layout.backend.turn(self._whole_layout)

    def chunks(self) -> Iterator[Chunk]:
        for table, places, records in copies.memory_chunks(self._layout, self):
            if self.row_counts[table]:
                yield table, self._ids(table, places[0], places[-1] + 1), records

    def by_place(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for table, ids, records in chunks:
            yield table, ids // self._share.ranks if table in self._spread else ids, records

    def _places(self, ids: Array, runs: Iterable[Iterable[int]]) -> Array:
        """The ids, but for these runs of them, which are of spread tables. -1 stays."""
        places = copy_of(ids)
        for begin, end in runs:
            places[begin:end] //= self._share.ranks
        return places

    def _ids(self, table: int, begin: int, end: int) -> Array:
        if self._share.homes[table] != SPREAD:
            return np.arange(begin, end)
        return owned_ids(begin, end, self._share.rank, self._share.ranks)

    def _count_rows(self, table: int, rows: int) -> int:
        if self._share.homes[table] != SPREAD:
            return rows if self._share.homes[table] == self._share.rank else 0
        blocks = rows // self._share.ranks
        return blocks + int(self._ids(table, blocks, blocks + 1)[0] < rows)

    def _initialize(self, tables: Iterable[int]) -> None:
        for table in tables:
            weights, state, size = self.weights[table], self.state[table], self._layout.weight_bytes[table]
            for begin, end in row_ranges(self._layout, table):
                records = CPU.initial_records(self._whole_layout, table, self._ids(table, begin, end))
                with self.turn():
                    records = beside(records, weights)
                    weights[begin:end], state[begin:end] = records[:, :size], records[:, size:]


class OwnTables(Embeddings):
    """Ordinary tables that are only ever asked for this rank's rows."""

    def __init__(self, tables: Iterable[Table], optimizer: Optimizer | None, share: Share, **options: Any) -> None:
        self._share = share
        super().__init__(tables, optimizer, **options)

    def _place(self, path: Path | None, cache_bytes: int | None) -> MemoryPlacement | CachedPlacement:
        if path is None and cache_bytes is None:
            return MemoryShare(self._layout, self._share)
        return super()._place(path, cache_bytes)

    def _finish_unless_closed(self) -> None:
        """Only the sharded tables know when to commit."""

    def _has_training_to_keep(self) -> bool:
        return False

    def read_into(self, query: Query, out: Array, starts: Array, keep: bool) -> None:
        """Each feature's rows go to the flat float32 ndarray `out`, from its entry of `starts` on."""
        if self.device == "cpu":
            access = Access.READ_AND_KEEP if keep else Access.READ
            self._placement.visit(query, access, partial(CPU.lookup_into, query, out, starts))
        else:
            for start, rows in zip(starts.tolist(), self._read(query, False, False, keep), strict=True):
                out[start : start + rows.size] = rows.reshape(-1)

    def _row_counts(self) -> list[int]:
        return self._placement.row_counts if isinstance(self._placement, MemoryShare) else super()._row_counts()

    def _chunks(self) -> Iterator[Chunk]:
        return self._placement.chunks() if isinstance(self._placement, MemoryShare) else super()._chunks()

    def _refill(
        self, placement: MemoryPlacement, stored: schema.Stored, row_counts: list[int], chunks: Iterator[Chunk]
    ) -> None:
        assert isinstance(placement, MemoryShare)
        # The counts do not say whether every row of this share is among them, so it is always reset first.
        super()._refill(placement, stored, [], placement.by_place(chunks))

    def _rows_to_load(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for table, ids, records in chunks:
            if (own := self._share.holds(table, ids)).any():
                yield table, ids[own], records[own]

    def _set_afresh(self, table: int, ids: Array, rows: Array) -> None:
        own = self._share.holds(table, ids)
        super()._set_afresh(table, ids[own], rows[own])
