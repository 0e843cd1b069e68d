"""A line on standard error for work that turns out to take long."""

import _thread
import sys
import time
from collections.abc import Callable

PATIENCE = 2.0  # seconds before the first word


class Progress:
    """Add to `done` as bytes go by, or give a `count` of them to be polled while one long call runs."""

    def __init__(self, action: str, total: int | None = None, count: Callable[[], int] | None = None) -> None:
        self.done = 0
        self._action, self._total, self._count = action, total, count or (lambda: self.done)
        # Bare locks, because Ctrl-C inside threading's own waits can turn into a RuntimeError.
        self._working, self._reporting = _thread.allocate_lock(), _thread.allocate_lock()

    def __enter__(self) -> "Progress":
        self._start, self._first_count = time.monotonic(), self._count()
        self._working.acquire()
        self._reporting.acquire()
        try:
            _thread.start_new_thread(self._report, ())
        except BaseException:  # after Ctrl-C the thread may be running, with nobody to stop it
            self._working.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._working.release()
        self._reporting.acquire()

    def _line(self) -> str:
        done = self._count() - self._first_count
        amount = f"{done / 1e6:,.0f} MB, " if done else ""
        percent = f"{min(done / self._total, 1):.0%}, " if self._total else ""
        return f"hotrow: {self._action}: {percent}{amount}{time.monotonic() - self._start:.0f} s"

    def _report(self) -> None:
        try:
            if self._working.acquire(timeout=PATIENCE):
                return
            end, interval = ("\r", 0.25) if sys.stderr.isatty() else ("\n", 10.0)
            print(self._line(), end=end, file=sys.stderr, flush=True)
            while not self._working.acquire(timeout=interval):
                print(self._line(), end=end, file=sys.stderr, flush=True)
            print(self._line(), file=sys.stderr, flush=True)
        finally:
            self._reporting.release()
