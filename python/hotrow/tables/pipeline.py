"""`Embeddings.pipeline`: prefetches a loader's batches a few steps before the loop gets to them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from hotrow.spec import Query

Item = TypeVar("Item")


def prefetched(
    items: Iterator[Item], prefetch: Callable[[Item], Query | None], unlock: Callable[[Query], None], depth: int
) -> Generator[Item, None, None]:
    window: deque[tuple[Item, Query | None]] = deque()
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(window) <= depth:
                try:
                    window.append((item := next(items), prefetch(item)))
                except Exception as error:  # the end of the items too
                    failure = error
            if not window:
                break
            yield window[0][0]
            query = window.popleft()[1]
            if query and all(query is not later for _, later in window):
                unlock(query)
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        failure = None  # its traceback holds this frame, and so the tables
        for _, query in window:
            if query:
                unlock(query)
