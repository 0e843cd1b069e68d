"""What plain arrays and the cache have in common: this process holds every row, and a store holds the checkpoints.

Each says only where a query's rows are, in `visit`. The back end's drivers do all the arithmetic.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import backend_on, groups_of
from hotrow.backend.embeddings import TablesBackend
from hotrow.devices import example_array
from hotrow.spec import Layout, Query, Rows
from hotrow.store import Checkpoint, Ids, Json, Records, Store
from hotrow.store.following import Position
from hotrow.tables import changes, schema
from hotrow.tables.changes import Changes
from hotrow.tables.gradient import Gradient
from hotrow.tables.history import Clock, History, to_contents
from hotrow.tables.holding import Hold
from hotrow.tables.max_pooling import find_winners, has_max, without_max
from hotrow.tables.resolver import rows_query
from hotrow.tables.storage.protocol import Local, Ranks, Result, Source, Standing

Agree = Callable[[], object] | None


class Access(enum.Enum):
    READ = enum.auto()  # and then end the query's locks
    READ_AND_KEEP = enum.auto()  # an update is expected
    UPDATE = enum.auto()  # the rows change if their table trains; then the locks end
    WRITE = enum.auto()  # likewise, but they change in any table


def _after(first: Callable[[], object], work: Callable[[Rows], None], rows: Rows) -> None:
    first()
    work(rows)


class LocalStorage(Local, ABC):
    clock: Clock | None = None

    def __init__(self, layout: Layout, read_only: bool, path: str | None = None) -> None:
        self.layout, self.path, self.read_only, self.standing = layout, path, read_only, Standing.COMMITTED
        self.ranks, self.hold, self.changes = Ranks(), Hold(), {}
        self.backend: TablesBackend = backend_on(layout.device)
        self.steps = np.zeros(len(layout.tables), np.int64)  # the back end counts them in place

    @abstractmethod
    def visit(self, query: Query, access: Access, work: Callable[[Rows], Result], agree: Agree = None) -> Result:
        """Calls `work` while the query's rows stay where they are and nobody else writes them.

        Any thread may call this. Work that only reads may be run more than once. Just before a change
        comes `agree`. If that raises, no row counts as changed.
        """

    @property
    @abstractmethod
    def store(self) -> Store:
        """The one that holds the checkpoints."""

    @abstractmethod
    def flush(self) -> None:
        """Gives that store the current rows."""

    def lookup(self, query: Query, like: Array, joined: bool, keep: bool) -> Array:
        if query.layout is not self.layout:
            raise RuntimeError("a refresh brought other tables during this lookup; hold() keeps one version")
        work = partial(self.backend.lookup_rows, query, like, joined)
        if keep and has_max(query):
            work = partial(self._noting_winners, query, like, work)
        return self.visit(query, Access.READ_AND_KEEP if keep else Access.READ, work)

    def weight_gradients(self, query: Query, grads: Sequence[Array], joined: bool, keep: bool) -> Array:
        query, values, _ = Gradient.of_results(query, *without_max(query, grads, joined))
        work = partial(self.backend.weight_gradients, query, example_array(True), values)
        return self.visit(query, Access.READ_AND_KEEP if keep else Access.READ, work)

    def winners(self, query: Query, afresh: bool) -> list[Array]:
        """A lookup with `keep` notes them for one backward pass only, because a batch may outlive its step by far."""
        winners, query.winners = query.winners, None
        if afresh or winners is None:
            return self.visit(query, Access.READ, partial(find_winners, self.backend, query, example_array(False)))
        return winners

    def deliver(self, call: str, gradient: Gradient | None) -> Gradient | None:
        return gradient

    def update(self, gradient: Gradient, agree: Agree = None) -> None:
        """`agree` is called once nothing else can fail, and may still refuse."""
        work = partial(self._update, gradient, self.layout.rules(), agree is not None)
        if agree is not None:
            self.backend.check_gradient(*gradient)
        self.visit(gradient.query, Access.UPDATE, work, agree)
        gradient.query.groups = None

    def write(self, query: Query, weights: Array, agree: Agree = None) -> None:
        note = partial(self._note, query.features.item(0), query.indices)
        work = partial(_after, note, partial(self.backend.write_rows, query, weights))
        self.visit(query, Access.WRITE, work, agree)

    def skip_prefetch(self, error: Exception) -> None:
        raise error

    def require_writable(self) -> None:
        if self.read_only:
            raise RuntimeError("these tables are read-only")

    def count_steps(self) -> list[int]:
        return self.steps.tolist()

    def history(self) -> History:
        return History(self.count_steps(), self.layout.seed, self.clock)

    def advance(self, time: int | float, ranks: Ranks | None = None) -> list[int]:
        """`ranks` are those over which a limit of rows holds."""
        self.clock = Clock(time, self.clock.start if self.clock else time)
        return [0] * len(self.layout.tables)

    def reader(self) -> Callable[[int, Ids], Records]:
        return self._read_records

    def checkpoint(self, extra: bytes | None, keep: bool) -> int:
        state, attachments = self._flushed_contents()
        made = self.store.checkpoint(state, extra, attachments=attachments, keep=keep)
        self.standing = Standing.COMMITTED
        return made.id

    def pin(self, extra: bytes | None) -> Checkpoint:
        """A checkpoint that stays until it is released."""
        state, attachments = self._flushed_contents()
        return self.store.checkpoint(state, extra, attachments=attachments, keep=True, automatic=True)

    def commit(self, **notes: Any) -> None:
        state, attachments = self._flushed_contents()
        self.store.commit(state | notes, attachments)
        self.standing = Standing.COMMITTED

    commit_at_end = commit

    def checkpoints(self) -> list[int]:
        return self.store.checkpoints()

    def release(self, id: int) -> None:
        self.store.release(id)

    @property
    def follows(self) -> bool:
        return False

    def position(self) -> Position:
        return Position()

    def refresh(self) -> bool:
        return False

    def holds(self, table: int, ids: Ids) -> Array:
        return np.ones(len(ids), bool)

    def track_changes(self, publication: str) -> Changes:
        self.changes[publication] = Changes(0)
        return self.changes[publication]

    def local(self) -> tuple[Local, list[int]]:
        return self, []

    def _note(self, table: int, ids: Array) -> None:
        for its in self.changes.values():
            its.note(table, np.array([0, len(ids)]), ids)

    def _update(self, gradient: Gradient, rules: Array, checked: bool, rows: Rows) -> None:
        for its in self.changes.values():
            if rows.admit and rows.places is None:  # a GPU says for each id whether it was admitted
                for begin, end, table in gradient.query.runs():
                    part = gradient.query.indices[begin:end], rows.id_places[begin:end]
                    its.note(table, np.array([0, end - begin]), *part, (self.layout.trains[table],))
            else:
                groups = rows.groups or groups_of(gradient.query)
                its.note(0, groups.table_starts, groups.ids, rows.places if rows.admit else None, self.layout.trains)
        self.backend.update_rows(*gradient, rules, self.steps, checked, rows)

    def _noting_winners(self, query: Query, like: Array, work: Callable[[Rows], Result], rows: Rows) -> Result:
        query.winners = find_winners(self.backend, query, like, rows)
        return work(rows)

    def _read_records(self, table: int, ids: Ids) -> Records:
        query = rows_query(self.layout, table, ids)
        return self.visit(query, Access.READ, partial(self.backend.read_records, query))

    def _flushed_contents(self) -> tuple[Json, dict[str, bytes]]:
        self.flush()
        self.store.schema = self.store.schema | schema.describe(self.layout)
        ours, published = to_contents(self.store, self.history()), changes.to_contents(self.store, self.changes)
        return ours[0] | published[0], ours[1] | published[1]

    def _after_loading(self, source: Source) -> History:
        """A source of some tables is written at the current time."""
        if source.tables is None:
            return source.history
        steps = [source.history.steps[n] if n in source.tables else own for n, own in enumerate(self.count_steps())]
        return History(steps, self.layout.seed, self.clock, source.history.waiting)

    def _adopt(self, history: History) -> None:
        """Rows never written, and the rounding of 16-bit ones, follow the seed: so it travels with the rows."""
        layout, self.clock, self.changes = self.layout, history.clock, {}
        layout.set_seed(history.seed)
        self.steps[:] = [count * layout.counts_steps(table) for table, count in enumerate(history.steps)]
