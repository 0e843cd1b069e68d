"""What each user bought or watched, in time order, and its split into training, validation and test steps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hotrow as hr
from hotrow.arrays import Array
from hotrow.examples.files import BadInput, Columns

SHORTEST = 3  # an input, a training target and a test target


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
        places, offsets = _runs(self.starts, self.stops)
        return Steps(items[places], times[places], items[places + 1], times[places + 1], offsets)

    def last_targets(self) -> np.ndarray:
        return self.histories.items[self.stops]

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        """Every item before each window's last target, also from before the window, and their offsets."""
        places, offsets = _runs(self.histories.offsets[self.users], self.stops)
        return self.histories.items[places], offsets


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
        users = np.repeat(np.arange(len(self.user_names)), np.diff(self.offsets))
        return 1 - len(np.unique(users * len(self.item_names) + self.items)) / len(self.items)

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


def read(path: Path) -> Histories:
    """Rows with equal times keep the file's order."""
    columns = Columns(path)
    users, items, times = columns.codes("user"), columns.codes("item"), columns.times("timestamp")
    counts = np.bincount(users)
    if not (counts >= SHORTEST).any():
        raise BadInput(f"{path} has no user with {SHORTEST} rows or more")
    order = np.lexsort((times, users))
    whole_times = times[order].clip(-(2.0**62), 2.0**62).astype(np.int64)
    names = columns.distinct("user"), columns.distinct("item")
    return Histories(items[order], whole_times, hr.lengths_to_offsets(counts), *names)


def generate(users: int, item_count: int = 2000) -> Histories:
    """Users who mostly move on to one of the next few items, and after a long pause jump anywhere."""
    random = np.random.default_rng(0)
    offsets = hr.lengths_to_offsets(SHORTEST + random.lognormal(3, 1, users).astype(np.int64))
    jumps = random.random(offsets[-1]) < 0.3
    steps = np.where(jumps, random.integers(item_count, size=len(jumps)), random.geometric(0.3, len(jumps)))
    times = random.exponential(np.where(jumps, 86_400, 60)).astype(np.int64).cumsum()
    return Histories(steps.cumsum() % item_count, times, offsets, np.arange(users), np.arange(item_count))
