"""What each user bought or watched, in time order, and its split into training, validation and test steps."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hotrow as hr
from hotrow.arrays import Array
from hotrow.examples.cells import Kind, as_id
from hotrow.examples.columns import Columns
from hotrow.examples.files import BadInput, Format, blocks_of, connect

SHORTEST = 3  # an input, a training target and a test target
SORTING_MEMORY = "512MiB"  # beyond it, DuckDB uses a temporary folder
SORTING_THREADS = 2  # each needs its own part of that memory
RUNS_AT_ONCE = 4096  # histories or windows, in a pass over all of them


class Steps(NamedTuple):
    """A jagged batch of events, each with the one that follows it."""

    items: Array
    times: Array
    targets: Array
    target_times: Array
    offsets: Array


def _runs(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers from each start to its stop, and their offsets."""
    offsets = hr.lengths_to_offsets(stops - starts)
    return hr.jagged_positions(offsets) + np.repeat(starts, stops - starts), offsets


@dataclass(frozen=True)
class Windows:
    """Runs of events, each within one user's history."""

    histories: "Histories"
    users: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Windows":
        return Windows(self.histories, self.users[chosen], self.starts[chosen], self.stops[chosen])

    def steps(self) -> Steps:
        items, times = self.histories.items, self.histories.times
        positions, offsets = _runs(self.starts, self.stops)
        return Steps(items[positions], times[positions], items[positions + 1], times[positions + 1], offsets)

    def target_counts(self) -> np.ndarray:
        """How often each item is a target."""
        counts = np.zeros(len(self.histories.item_names), np.int64)
        for start in range(0, len(self), RUNS_AT_ONCE):
            np.add.at(counts, self[start : start + RUNS_AT_ONCE].steps().targets, 1)
        return counts

    def last_targets(self) -> np.ndarray:
        return self.histories.items[self.stops]

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        """Every item before each window's last target, also from before the window, and their offsets."""
        positions, offsets = _runs(self.histories.offsets[self.users], self.stops)
        return self.histories.items[positions], offsets


@dataclass(frozen=True)
class Histories:
    """A user's last item is the test. The one before it is for validation, if that leaves a step to train on."""

    items: np.ndarray
    times: np.ndarray
    offsets: np.ndarray
    user_names: np.ndarray
    item_names: np.ndarray

    def repeated_fraction(self) -> float:
        """Of the events, those whose item the user has had before."""
        distinct = 0
        for first in range(0, len(self.user_names), RUNS_AT_ONCE):
            offsets = self.offsets[first : first + RUNS_AT_ONCE + 1]
            users = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            distinct += len(np.unique(users * len(self.item_names) + self.items[offsets[0] : offsets[-1]]))
        return 1 - distinct / len(self.items)

    def training_windows(self, longest: int) -> Windows:
        """Every step that is not held out, cut into windows from the end."""
        users = self._users_with(SHORTEST)
        firsts = self.offsets[users]
        ends = np.maximum(self.offsets[users + 1] - 3, firsts + 1)
        counts = -((firsts - ends) // longest)
        stops = np.repeat(ends, counts) - longest * hr.jagged_positions(hr.lengths_to_offsets(counts))
        return self._windows(np.repeat(users, counts), stops, longest)

    def validation_windows(self, longest: int) -> Windows:
        users = self._users_with(SHORTEST + 1)
        return self._windows(users, self.offsets[users + 1] - 2, longest)

    def test_windows(self, longest: int) -> Windows:
        users = self._users_with(SHORTEST)
        return self._windows(users, self.offsets[users + 1] - 1, longest)

    def request_windows(self, longest: int) -> Windows:
        """For every user, the window before one more event, which has the log's latest time and no item."""
        ends, users = self.offsets[1:], np.arange(len(self.user_names))
        items, times = np.insert(self.items, ends, -1), np.insert(self.times, ends, self.times.max())
        extended = replace(self, items=items, times=times, offsets=self.offsets + np.arange(len(self.offsets)))
        return extended._windows(users, ends + users, longest)

    def _users_with(self, events: int) -> np.ndarray:
        return np.flatnonzero(np.diff(self.offsets) >= events)

    def _windows(self, users: np.ndarray, stops: np.ndarray, longest: int) -> Windows:
        return Windows(self, users, np.maximum(stops - longest, self.offsets[users]), stops)


def read(path: Path, format: Format = Format()) -> Histories:  # noqa: B008 (it is frozen)
    """Rows with equal times keep the file's order. Only the result must fit in memory, and not the log's text."""
    columns = Columns(path, {"user": Kind.NAME, "item": Kind.NAME, "timestamp": Kind.TIME}, format)
    with (
        tempfile.TemporaryDirectory(prefix="hotrow-") as folder,
        connect(SORTING_THREADS, memory_limit=SORTING_MEMORY, temp_directory=folder) as database,
    ):
        database.execute("CREATE TABLE events (user VARCHAR, item VARCHAR, time DOUBLE)")
        for block in columns.read(0, len(columns)):
            database.from_arrow(block).insert_into("events")
        names = {}
        for column in "user", "item":
            distinct = f"SELECT {as_id(column)} AS id, min({column}) AS name, count(*) AS events FROM events GROUP BY 1"
            numbered = f"SELECT *, row_number() OVER (ORDER BY id) - 1 AS code FROM ({distinct})"
            database.execute(f"CREATE TABLE {column}s AS {numbered}")
            names[column] = database.sql(f"SELECT name, events FROM {column}s ORDER BY code").fetchnumpy()
        counts = np.asarray(names["user"]["events"])
        if not (counts >= SHORTEST).any():
            raise BadInput(f"{path} has no user with {SHORTEST} rows or more")
        joined = f"events JOIN users ON {as_id('user')} = users.id JOIN items ON {as_id('item')} = items.id"
        in_order = f"SELECT items.code, time FROM {joined} ORDER BY users.code, time, events.rowid"
        items, times, done = np.empty(len(columns), np.int64), np.empty(len(columns), np.int64), 0
        for block in blocks_of(database, in_order):
            run = slice(done, done := done + len(block))
            items[run], times[run] = block["code"].to_numpy(), block["time"].to_numpy().clip(-(2.0**62), 2.0**62)
    return Histories(items, times, hr.lengths_to_offsets(counts), *(np.asarray(its["name"]) for its in names.values()))


def generate(users: int, item_count: int = 2000) -> Histories:
    """Users who mostly move on to one of the next few items, and after a long pause jump anywhere."""
    random = np.random.default_rng(0)
    offsets = hr.lengths_to_offsets(SHORTEST + random.lognormal(3, 1, users).astype(np.int64))
    jumps = random.random(offsets[-1]) < 0.3
    steps = np.where(jumps, random.integers(item_count, size=len(jumps)), random.geometric(0.3, len(jumps)))
    times = random.exponential(np.where(jumps, 86_400, 60)).astype(np.int64).cumsum()
    return Histories(steps.cumsum() % item_count, times, offsets, np.arange(users), np.arange(item_count))
