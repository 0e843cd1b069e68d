"""Which rank owns a row. Rows keep their ids, so their values do not depend on the number of ranks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.sharding.owners import owners_of
from hotrow.spec import Layout
from hotrow.store import Chunk

SPREAD = -1
SHARDINGS = ("auto", "rows")
WHOLE_TABLES_IN_A_SHARD = 4
FEWEST_HASHED_ROWS = 2**32  # how much such a table will hold is not known


def choose_table_owners(layout: Layout, ranks: int, sharding: str) -> Array:
    """For each table, the rank that holds it whole, or SPREAD.

    A bag of a whole table makes one row travel, where a spread one makes a row for each rank. So tables stay whole if
    they are small enough for the shards to even out; given out in order of size, shards differ by at most one of them.
    """
    if sharding not in SHARDINGS:
        raise ValueError(f"sharding must be 'auto' or 'rows', not {sharding!r}")
    sizes = {n: table.rows * table.dim for n, table in enumerate(layout.tables) if table.rows < FEWEST_HASHED_ROWS}
    largest = sum(sizes.values()) // (WHOLE_TABLES_IN_A_SHARD * ranks) if sharding == "auto" else 0
    whole = sorted((number for number, size in sizes.items() if size <= largest), key=sizes.__getitem__, reverse=True)
    owners = np.full(len(layout.tables), SPREAD if ranks > 1 else 0, np.int64)
    owners[whole] = np.arange(len(whole)) % ranks
    return owners


@dataclass(frozen=True)
class Partition:
    table_owners: Array
    rank: int
    ranks: int

    def is_spread(self, table: int) -> bool:
        return self.table_owners[table] == SPREAD

    def owners(self, table: int, ids: Array) -> Array:
        return owners_of(ids, self.ranks) if self.is_spread(table) else np.full(len(ids), self.table_owners[table])

    def by_owner(self, table: int, ids: Array) -> list[Array]:
        """For each rank, a mask of the ids that it owns. Nobody owns -1."""
        owners = np.where(ids < 0, -1, self.owners(table, ids))
        return [owners == rank for rank in range(self.ranks)]

    def own_rows(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if (own := self.owners(chunk.table, chunk.ids) == self.rank).any():
                yield chunk.at(own)

    def own_entries(self, waiting: Mapping[int, Array]) -> dict[int, Array]:
        return {table: its[self.owners(table, its["id"].copy()) == self.rank] for table, its in waiting.items()}
