"""Which rows have changed since a version was published, and how a commit keeps that.

An update only leaves a reference to its distinct ids here. They are merged once they outnumber those merged before.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from hotrow.arrays import Array
from hotrow.devices import to_host
from hotrow.store import Contents, Ids, Json, Store

FEWEST_MERGED = 1 << 18
ByTable = dict[int, Ids]


def distinct(parts: Sequence[Ids]) -> Ids:
    ids = np.sort(np.concatenate(parts))
    return ids[np.diff(ids, prepend=-1) > 0]


def joined(*several: ByTable) -> ByTable:
    return {table: distinct([each[table] for each in several if table in each]) for table in set().union(*several)}


class Changes:
    """The caller keeps other threads out. Without a `version`, the changes are unknown, and nothing is noted.

    Version 0 stands for one that is being published. No other leads on from it.
    """

    def __init__(self, version: int | None, ids: ByTable | None = None, most: int = 0) -> None:
        self.version, self.most = version, most  # past so many ids, all rows are as cheap to publish
        self._taken: ByTable = {}  # by a publish that has not finished
        self._merged, self._noted, self._count = ids or {}, list[tuple[int, Array, Array, Array, Sequence[bool]]](), 0

    def note(
        self, first_table: int, starts: Array, ids: Array, places: Array = None, trains: Sequence[bool] = (True,)
    ) -> None:
        """Runs of the ids of consecutive tables. Those whose place turns out to be -1 have not changed.

        `starts` is as `Groups.table_starts`, and is read only when merging, since that waits for a GPU.
        """
        if self.version is None:
            return
        if self._count > max(FEWEST_MERGED, sum(map(len, self._merged.values()))):
            self._merge()
        self._noted.append((first_table, starts, ids, places, trains))
        self._count += ids.shape[0] + 64

    def forget(self) -> None:
        self.version, self._taken, self._merged, self._noted = None, {}, {}, []

    def take(self) -> ByTable:
        """All so far, which stay until `published`."""
        self._taken, self._merged = self.ids(), {}
        return self._taken

    def published(self, version: int) -> None:
        self.version, self._taken = None if self.version is None else version, {}

    def ids(self) -> ByTable:
        self._merge()
        return joined(self._taken, self._merged) if self._taken else self._merged

    def _merge(self) -> None:
        parts = {table: [ids] for table, ids in self._merged.items()}
        for first_table, table_starts, given, places, trains in self._noted:
            ids = to_host(given[: (starts := table_starts.tolist())[-1]])
            if places is not None:
                ids = np.where(to_host(places[: len(ids)]) < 0, -1, ids)
            for table in np.flatnonzero(np.diff(starts) * trains).tolist():
                parts.setdefault(first_table + table, []).append(ids[starts[table] : starts[table + 1]])
        self._merged, self._noted, self._count = {table: distinct(its) for table, its in parts.items()}, [], 0
        if sum(map(len, self._merged.values())) > max(self.most, 4 * FEWEST_MERGED):
            self.forget()


def to_contents(store: Store, changes: Mapping[str, Changes]) -> tuple[Json, dict[str, bytes]]:
    """The state and the attachments to commit, from the changes by publication."""
    state, attachments = {}, {}
    for publication, its in changes.items():
        ids = its.ids()  # which may find them too many, and forget the version
        if its.version is not None:
            counts, attachments[publication] = store.join_tables(ids)
            state[publication] = {"version": its.version, "changed": counts}
    return {"published": state} if state else {}, attachments


def from_contents(store: Store, contents: Contents) -> dict[str, Changes]:
    """What cannot be read is unknown, which only makes the next version a full one."""
    changes = {}
    for publication, its in contents.state.get("published", {}).items():
        with suppress(OSError):
            ids = store.split_tables(its["changed"], np.frombuffer(contents.attachments[publication](), np.int64))
            changes[publication] = Changes(its["version"], ids, sum(store.origin.rows))
    return changes
