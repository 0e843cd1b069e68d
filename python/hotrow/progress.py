"""A line on standard error for work that turns out to take long."""

import sys
import threading
import time
from collections.abc import Callable

PATIENCE = 2.0  # seconds before the first word


class Progress:
    """Add to `done` as bytes go by, or give a `count` of them to be polled while one long call runs."""

    def __init__(self, action: str, total: int | None = None, count: Callable[[], int] | None = None) -> None:
        self.done = 0
        self._action, self._total, self._count = action, total, count or (lambda: self.done)
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._report, name="hotrow progress", daemon=True)

    def __enter__(self) -> "Progress":
        self._start, self._first_count = time.monotonic(), self._count()
        try:
            self._thread.start()
        except BaseException:  # after Ctrl-C the thread may be running, with nobody to stop it
            self._finished.set()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()

    def _line(self) -> str:
        done = self._count() - self._first_count
        amount = f"{done / 1e6:,.0f} MB, " if done else ""
        share = f"{min(done / self._total, 1):.0%}, " if self._total else ""
        return f"hotrow: {self._action}: {share}{amount}{time.monotonic() - self._start:.0f} s"

    def _report(self) -> None:
        if self._finished.wait(PATIENCE):
            return
        end, interval = ("\r", 0.25) if sys.stderr.isatty() else ("\n", 10.0)
        while not self._finished.is_set():
            print(self._line(), end=end, file=sys.stderr, flush=True)
            self._finished.wait(interval)
        print(self._line(), file=sys.stderr, flush=True)
