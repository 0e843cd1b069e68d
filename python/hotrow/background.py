"""Threads that run jobs in the order given. They start with the first job, and end when their owner closes or dies."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

Jobs: TypeAlias = "queue.SimpleQueue[Callable[[], None] | None]"

_exiting = threading.Event()
_stopped_at_exit: "weakref.WeakKeyDictionary[threading.Thread, Jobs]" = weakref.WeakKeyDictionary()


def _serve(jobs: Jobs, optional: bool) -> None:
    while not (optional and _exiting.is_set()) and (job := jobs.get()) is not None:
        job()
        del job  # it must not keep its batch, or the owner, alive while we wait
    jobs.put(None)  # for the next thread


@atexit.register
def _finish_running_jobs() -> None:
    """A thread that comes back from torch to an interpreter that is shutting down aborts the process."""
    _exiting.set()
    for thread, jobs in list(_stopped_at_exit.items()):
        jobs.put(None)
        thread.join()


class Background:
    """Jobs must not raise. A forked child needs a new instance.

    At exit, `optional` jobs that have not begun are dropped. Other threads stay, for whatever else runs at exit.
    """

    def __init__(self, threads: int, optional: bool = True) -> None:
        self._jobs: Jobs = queue.SimpleQueue()
        self._optional = optional
        self._unstarted = iter(range(threads))
        self.close = weakref.finalize(self, self._jobs.put, None)
        self.close.atexit = False

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        for number in self._unstarted:
            name = f"hotrow-prefetch-{number}"
            thread = threading.Thread(target=_serve, args=(self._jobs, self._optional), name=name, daemon=True)
            thread.start()
            if self._optional:
                _stopped_at_exit[thread] = self._jobs
