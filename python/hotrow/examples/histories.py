"""What each user bought or watched, in time order, as values and offsets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hotrow as hr
from hotrow.examples.files import BadInput, Columns

SHORTEST = 3  # an input, a training target and a test target


@dataclass(frozen=True)
class Windows:
    """Runs of items, each item with the one that follows it."""

    items: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Inputs, targets and offsets."""
        offsets = hr.lengths_to_offsets(self.lengths[chosen])
        places = np.arange(offsets[-1]) + np.repeat(self.starts[chosen] - offsets[:-1], self.lengths[chosen])
        return self.items[places], self.items[places + 1], offsets


@dataclass(frozen=True)
class Histories:
    items: np.ndarray
    offsets: np.ndarray
    item_count: int

    def training_windows(self, longest: int) -> Windows:
        """Every step of every history but its last, cut into windows from the end."""
        firsts, ends = self.offsets[:-1], self.offsets[1:] - 2
        counts = -((firsts - ends) // longest)
        number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        stops = np.repeat(ends, counts) - longest * number
        starts = np.maximum(stops - longest, np.repeat(firsts, counts))
        return Windows(self.items, starts, stops - starts)

    def test_windows(self, longest: int) -> Windows:
        """For each user, the window whose last target is the held-out item."""
        stops = self.offsets[1:] - 1
        starts = np.maximum(stops - longest, self.offsets[:-1])
        return Windows(self.items, starts, stops - starts)


def read(path: Path) -> Histories:
    """Rows with equal times keep the file's order. Users with fewer than three rows are left out."""
    columns = Columns(path)
    users, items, times = columns.codes("user"), columns.codes("item"), columns.times("timestamp")
    counts = np.bincount(users)
    if not (counts >= SHORTEST).any():
        raise BadInput(f"{path} has no user with {SHORTEST} rows or more")
    order = np.lexsort((times, users))
    kept = order[counts[users[order]] >= SHORTEST]
    return Histories(items[kept], hr.lengths_to_offsets(counts[counts >= SHORTEST]), int(items.max()) + 1)


def generate(users: int, item_count: int = 2000) -> Histories:
    """Users who mostly move on to one of the next few items, and now and then jump anywhere."""
    random = np.random.default_rng(0)
    offsets = hr.lengths_to_offsets(SHORTEST + random.lognormal(3, 1, users).astype(np.int64))
    jumps = random.random(offsets[-1]) < 0.3
    steps = np.where(jumps, random.integers(item_count, size=len(jumps)), random.geometric(0.3, len(jumps)))
    return Histories(steps.cumsum() % item_count, offsets, item_count)
