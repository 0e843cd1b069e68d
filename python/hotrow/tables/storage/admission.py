"""The counts of the ids that await admission to a store's tables."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import partial

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.cache.waiting import AGES, WAITING, Waiting
from hotrow.spec import Layout
from hotrow.store import Ids


class Admission:
    """The caller keeps other threads out, except from `counts`."""

    def __init__(self, layout: Layout) -> None:
        self._tables, self._admitting = layout.tables, layout.admitting
        capacities = [table.max_waiting for table in self._tables]
        self.waiting = Waiting([table.admit_after or 0 for table in self._tables], capacities)
        self._faded_to: dict[int, float] = {}  # by table; ahead of the clock after an `advance` that was cut short

    def entries(self) -> dict[int, Array]:
        return {table: self.waiting.entries(table) for table in self._admitting}

    def replace(self, entries: Mapping[int, Array], tables: Iterable[int]) -> None:
        for table in set(tables).intersection(self._admitting):
            self._faded_to.pop(table, None)
            self.waiting.fade(table, AGES)
            self.waiting.put(table, entries.get(table, np.empty(0, WAITING)))

    def forget(self, table: int, ids: Ids) -> None:
        if table in self._admitting:
            entries = np.zeros(len(ids), WAITING)
            entries["id"] = ids
            self.waiting.put(table, entries)

    def fade(self, clock: float, later: float) -> None:
        """A count lasts for its table's `expire_after`, and at most a third longer. A call may be repeated."""
        for table in self._admitting:
            earlier = max(clock, self._faded_to.get(table, clock))
            if (lifetime := self._tables[table].expire_after) is not None and later > earlier:
                period = Fraction(lifetime) / (AGES - 1)
                generations = Fraction(later) // period - Fraction(earlier) // period if period else AGES
                self.waiting.fade(table, generations, partial(self._faded_to.update, {table: later}))

    def counts(self) -> dict[str, Counter[str]]:
        admitted, waiting = Counter[str](), Counter[str]()
        for table in self._admitting:
            name = self._tables[table].name
            admitted[name], waiting[name] = self.waiting.counts(table)
        return {"admitted": admitted, "waiting": waiting}
