"""One rank's rows as plain arrays. Of a spread table they hold one row for each block of `ranks` ids.

A store needs nothing of the kind: it is sparse, and holds a shard as it would any rows.
"""

from collections.abc import Iterable

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import groups_of
from hotrow.cpu.sharding.owners import owned_ids
from hotrow.devices import beside, copy_of
from hotrow.distributed.partition import SPREAD, Partition
from hotrow.spec import Layout, Query, Rows
from hotrow.store import Ids
from hotrow.tables.storage.arrays import ArrayStorage
from hotrow.tables.storage.local import Access


class ShardArrays(ArrayStorage):
    def __init__(self, layout: Layout, read_only: bool, partition: Partition) -> None:
        self._partition = partition
        self._spread = np.flatnonzero(partition.table_owners == SPREAD).tolist()
        super().__init__(layout, read_only, [self._count_own(n, table.rows) for n, table in enumerate(layout.tables)])

    def _locate(self, query: Query, access: Access) -> Rows:
        if not self._spread:
            return super()._locate(query, access)
        if self.layout.device == "cpu" and (access is Access.UPDATE or access is Access.WRITE):
            groups = groups_of(query)
            bounds = groups.table_starts.tolist()
            places = self._places(groups.ids, [bounds[table : table + 2] for table in self._spread])
            return Rows(self._rows.addressing, groups, places)
        runs = query.spans()[self._partition.table_owners[query.features[:, 0]] == SPREAD].tolist()
        return Rows(self._rows.addressing, id_places=beside(self._places(query.indices, runs), self._weights[0]))

    def _places_of(self, table: int, ids: Ids) -> Ids:
        return ids // self._partition.ranks if self._partition.is_spread(table) else ids

    def _ids_at(self, table: int, start: int, end: int) -> Ids:
        if self._partition.is_spread(table):
            return owned_ids(start, end, self._partition.rank, self._partition.ranks)
        return np.arange(start, end)

    def _initialize(self) -> None:
        for table in range(len(self._row_counts)):
            self._reset(table)

    def _places(self, ids: Array, runs: Iterable[Iterable[int]]) -> Array:
        """The ids, but for these runs of them, which are of spread tables. -1 stays."""
        places, joined = copy_of(ids), list[list[int]]()
        for begin, end in runs:  # on a GPU each is a launch
            if joined and joined[-1][1] == begin:
                joined[-1][1] = end
            else:
                joined.append([begin, end])
        for begin, end in joined:
            places[begin:end] //= self._partition.ranks
        return places

    def _count_own(self, table: int, rows: int) -> int:
        if not self._partition.is_spread(table):
            return rows if self._partition.table_owners[table] == self._partition.rank else 0
        blocks = rows // self._partition.ranks
        return blocks + int(self._ids_at(table, blocks, blocks + 1)[0] < rows)
