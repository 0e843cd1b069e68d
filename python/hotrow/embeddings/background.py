"""Threads that run jobs in the order given. They start with the first job, and end when their owner closes or dies."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

Jobs: TypeAlias = "queue.SimpleQueue[Callable[[], None] | None]"


def _serve(jobs: Jobs) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # it must not keep its batch, or the owner, alive while we wait
    jobs.put(None)  # for the next thread


class Background:
    """Jobs must not raise. A forked child needs a new instance."""

    def __init__(self, threads: int) -> None:
        self._jobs: Jobs = queue.SimpleQueue()
        self._unstarted = iter(range(threads))
        self.close = weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        for number in self._unstarted:
            threading.Thread(target=_serve, args=(self._jobs,), name=f"hotrow-prefetch-{number}", daemon=True).start()
