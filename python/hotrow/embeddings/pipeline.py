"""`Embeddings.pipeline`: prefetches a loader's batches a few steps before the loop gets to them."""

import operator
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from hotrow.embeddings.batch import Batch
from hotrow.embeddings.cached import CachedPlacement
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.placement import Placement
from hotrow.embeddings.query import Query

Item = TypeVar("Item")


def _prefetched(
    items: Iterator[Item], query_of: Callable[[Item], Query], placement: Placement, depth: int
) -> Generator[Item, None, None]:
    window: deque[tuple[Item, Query]] = deque()
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(window) <= depth:
                try:
                    item = next(items)
                    window.append((item, query_of(item)))
                except Exception as error:  # the end of the items too
                    failure = error
                else:
                    placement.prefetch(window[-1][1])
            if not window:
                break
            yield window[0][0]
            query = window.popleft()[1]
            if all(query is not later for _, later in window):
                placement.release(query)
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        for _, query in window:
            placement.release(query)


class Pipelining:
    _placement: MemoryPlacement | CachedPlacement

    @abstractmethod
    def _query(self, batch: Batch) -> Query: ...

    def pipeline(
        self, loader: Iterable[Item], key: Callable[[Item], Any] | None = None, depth: int = 2
    ) -> Generator[Item, None, None]:
        """Yields the loader's items while the rows of the next `depth` are being loaded.

        `key` picks an item's `Batch`; by default the item is one. An item's locks end, at the latest, when the loop
        moves on or ends in any way. An error from the loader or in a batch is raised after the items before it.
        """
        if operator.index(depth) < 0:
            raise ValueError(f"depth must not be negative, and is {depth}")
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function from an item to its batch, not {type(key).__name__}")
        pick: Callable[[Item], Any] = key or (lambda item: item)
        return _prefetched(iter(loader), lambda item: self._query(pick(item)), self._placement, depth)
