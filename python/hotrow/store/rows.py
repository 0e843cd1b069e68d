"""The part of a store that reads and changes its current rows, and knows nothing of commits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from hotrow.cpu.store.control import Log
from hotrow.cpu.store.walk import LogChanged
from hotrow.store.ages import Ages
from hotrow.store.chunks import Chunk, Found, Ids, Records, Sealing, by_table, damaged_rows, scan


class StoredRows(ABC):
    log: Log
    record_bytes: tuple[int, ...]
    read_only: bool
    _new_reader: Callable[[], Log]
    _ages: Ages

    @abstractmethod
    def seal(self) -> Sealing:
        """Writes out the last rows."""

    def set_clock(self, time: float = -np.inf, start: float = -np.inf) -> None:
        """Rows are stamped with `time` from now on. Those without a stamp count as stamped with `start`."""
        self.log.time, self._start = time, start

    def read(self, table: int | Ids, ids: Ids, out: Records) -> NDArray[np.bool_]:
        """Fills in the rows of `out` that exist, and returns which. Each may have its own table."""
        return self.log.read_records(table, ids, out)

    def append(self, table: int | Ids, ids: Ids, records: Records, times: NDArray[np.float64] | None = None) -> None:
        records = np.ascontiguousarray(records)
        if times is None:
            self.log.append_records(table, ids, records)
        else:
            self.log.change_records(table, ids, records, times)
            self.log.catch_up()

    def delete(self, table: int, ids: Ids) -> None:
        self.log.change_records(table, ids[self.log.read_records(table, ids, None)], None)
        self.log.catch_up()

    def scan(self, tables: Collection[int] | None = None) -> Iterator[Chunk]:
        """Every row that exists now, whatever is appended meanwhile."""
        tables, log = range(len(self.record_bytes)) if tables is None else tables, self.log
        has_dead_records = self.read_only and not log.indexed
        return scan(
            None if has_dead_records else log, self._new_reader, self.seal(), self.record_bytes, tables, self._start
        )

    def rows_before(self, tables: list[int], limits: NDArray[np.float64]) -> Iterator[Found]:
        """As `Ages.rows_before`. Only `tables`, which should be the same each time, may have limits above -inf."""
        if self._ages.tables != tables:
            self._ages = Ages(self.log, tables)
        return self._ages.rows_before(self.seal().segments, limits, self._start)

    def repair(self, records_for: Callable[[int, Ids], Records]) -> dict[int, Ids]:
        """Reads every row, gives the damaged ones new records, and returns their ids by table."""
        self.log.check_usable(True)
        damaged: dict[int, list[Ids]] = {}
        for segment in self.seal().segments:
            with suppress(LogChanged):  # compaction has read all of it
                for table, found in by_table(damaged_rows(self.log, segment)):
                    damaged.setdefault(table, []).append(ids := found["id"].copy())
                    self.log.change_records(table, ids, records_for(table, ids))  # compaction would meet the others
        return {table: np.sort(np.concatenate(parts)) for table, parts in damaged.items()}

    def row_counts(self) -> list[int]:
        return self.seal().rows
