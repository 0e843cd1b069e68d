"""The rows that a source leaves out. Where the tables that load it would give them other values, they are written."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hotrow.backend import CPU
from hotrow.spec import Layout, Table
from hotrow.store import Chunk
from hotrow.tables.records import row_ranges
from hotrow.tables.storage.protocol import Storage

MOST_ROWS_WRITTEN = 10**7  # into a store, whose size would otherwise follow from the rows that exist


def _decided_by(table: Table, seed: int) -> tuple[object, ...]:
    return (table.name, table.absent_range, seed) if table.absent_range else ()


class AbsentRows:
    """`saved_as` has, by our numbers, the tables that the rows come from. One that admits ids reads zeros anyway."""

    def __init__(
        self, storage: Storage, saved_as: Mapping[int, Table], row_counts: Sequence[int], saved_seed: int, seed: int
    ) -> None:
        self._layout, self._seed, own = storage.layout, saved_seed, storage.layout.tables
        self.tables = {
            n: saved
            for n, saved in saved_as.items()
            if saved.rows > row_counts[n]
            and not own[n].admit_after
            and _decided_by(saved, saved_seed) != _decided_by(own[n], seed)
        }
        self.refusal = ""
        for saved in () if storage.local()[0].scans_in_place else self.tables.values():
            if saved.rows > MOST_ROWS_WRITTEN:
                self.refusal = (
                    f"the rows that were never written follow from the name {saved.name!r}, "
                    f"init_range={saved.absent_range} and seed={saved_seed}; make the table with those, "
                    "or copy only the rows that exist with scan and write_rows"
                )

    def chunks(self) -> Iterator[Chunk]:
        for n, saved in self.tables.items():
            kept_state = {saved.name: self._layout.state_kinds[n]}
            table = dataclasses.replace(saved, init_range=saved.absent_range, trainable=False)
            one_table = Layout([table], None, self._seed, kept_state=kept_state)
            for ids in (np.arange(*bounds) for bounds in row_ranges(one_table, 0)):
                yield Chunk(n, ids, CPU.initial_records(one_table, 0, ids))
