"""Feeds training from a log of any size: a shuffle buffer, which a second thread fills while the last is trained on.

The order depends only on the seed and the buffer's size, so a run resumes from the number of samples that it has done.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import hotrow as hr
from hotrow.examples.click_log import ClickLog, Samples


@dataclass(frozen=True)
class Order:
    """The order in which a log's first `samples` are trained, epoch after epoch."""

    samples: int
    buffer: int  # so many consecutive samples are shuffled together
    seed: int | None  # None keeps the log's own order

    def buffers(self, log: ClickLog, start: int, stop: int) -> Iterator[Samples]:
        """The samples from `start` on, counted over all epochs, until the end of the epoch that holds `stop - 1`."""
        while start < stop:
            epoch, position = divmod(start, self.samples)
            first = position - position % self.buffer
            blocks, rest = log.read(first, self.samples), None
            for begin in range(first, self.samples, self.buffer):
                missing, gathered = min(self.buffer, self.samples - begin), []
                while missing:
                    block = rest or next(blocks)
                    gathered.append(block[:missing])
                    rest, missing = block[len(gathered[-1]) :], missing - len(gathered[-1])
                yield self._shuffled(gathered, epoch, begin, max(position - begin, 0))
            start = (epoch + 1) * self.samples

    def _shuffled(self, blocks: list[Samples], epoch: int, begin: int, done: int) -> Samples:
        """It empties `blocks` a column at a time, so that the buffer is never in memory twice."""
        count = sum(map(len, blocks))
        seed = None if self.seed is None else [self.seed + epoch, begin // self.buffer]
        order = (np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count))[done:]
        labels = np.concatenate([block.labels for block in blocks]).take(order)
        dense = np.concatenate([block.dense for block in blocks]).take(order, 0)
        columns = [block.bags for block in blocks]
        blocks.clear()
        bags = {name: _selected([each.pop(name) for each in columns], order) for name in list(columns[0])}
        return Samples(labels, dense, bags)


def _selected(bags: Sequence[tuple[np.ndarray, np.ndarray]], order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets = hr.lengths_to_offsets(np.concatenate([np.diff(offsets) for _, offsets in bags]))
    return hr.jagged_index_select(np.concatenate([ids for ids, _ in bags]), offsets, order)


def read_ahead(blocks: Iterator[Samples]) -> Generator[Samples, None, None]:
    """Reads each on another thread, while the caller works on the one before."""
    with ThreadPoolExecutor(1, "hotrow-reader") as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block
