"""Finds a log's old rows from their keys alone, and reads only the blocks of keys that may have some.

A segment's footer has the oldest time in each block, for all tables together. Once a block has been read, each table's
own is kept here, so that rows which never expire do not have it read again.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hotrow.cpu.store.control import Log
from hotrow.cpu.store.walk import Sealed, Walk
from hotrow.store.chunks import Found


class Ages:
    """Of some of a log's `tables`. It holds until the log is loaded anew."""

    def __init__(self, log: Log, tables: Sequence[int]) -> None:
        self.tables, self._log = list(tables), log
        self._oldest: dict[int, NDArray[np.float64]] = {}  # by segment: [blocks, tables]

    def rows_before(self, segments: list[Sealed], limits: NDArray[np.float64], start: float) -> Iterator[Found]:
        """The rows whose time is below their table's limit, a block at a time, and the oldest blocks first.

        The caller may delete rows and lower limits meanwhile, but may not compact.
        """
        self._oldest = {each.describe()[0]: self._known(each) for each in segments}
        searched, due = limits[self.tables] > -np.inf, []
        for number, oldest in enumerate(self._oldest.values()):
            for block in np.flatnonzero((oldest < limits[self.tables]).any(axis=1)).tolist():
                due.append((oldest[block, searched].min(), number, block, oldest[block]))
        for _, number, block, oldest in sorted(due):
            if (oldest < limits[self.tables]).any():
                found, of_all = Walk(segments[number], limits, start).list_block(self._log, block)
                oldest[:] = of_all[self.tables]
                yield found

    def _known(self, segment: Sealed) -> NDArray[np.float64]:
        if (known := self._oldest.get(segment.describe()[0])) is not None:
            return known
        return np.repeat(np.array(segment.oldest_times())[:, None], len(self.tables), axis=1)
