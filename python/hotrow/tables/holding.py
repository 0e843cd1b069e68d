"""Keeps read-only tables at one version for as long as a request needs it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from hotrow.forking import renew_after_fork

_CALLS = -1  # in place of a thread


class Hold:
    """Any number of threads may hold, and each again inside its own. A switch waits for them, and new ones for it."""

    def __init__(self) -> None:
        self._holders = Counter[int]()
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._changed, self._mover, self._switching = threading.Condition(), threading.Lock(), False
        self._holders = Counter({own: self._holders[own]} if (own := threading.get_ident()) in self._holders else {})

    @contextmanager
    def holding(self, for_one_call: bool = False) -> Iterator[None]:
        """One call may be what another thread's hold is waiting for, so it joins that."""
        holder = _CALLS if for_one_call else threading.get_ident()  # a web framework may leave on another thread
        with self._changed:
            while self._switching and not (self._holders.keys() - {_CALLS} if for_one_call else self._holders[holder]):
                self._changed.wait()
            self._holders[holder] += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders[holder] -= 1
                if not self._holders[holder]:
                    del self._holders[holder]
                    self._changed.notify_all()

    @contextmanager
    def moving(self) -> Iterator[None]:
        """For all of a move to another version, of which there is one at a time."""
        if threading.get_ident() in self._holders:
            raise RuntimeError("the tables cannot move to another version inside this thread's own hold()")
        with self._mover:
            yield

    @contextmanager
    def switching(self) -> Iterator[None]:
        """For the part of a move that requests would notice."""
        try:
            with self._changed:
                self._switching = True
                self._changed.wait_for(lambda: not self._holders)
            yield
        finally:
            with self._changed:
                self._switching = False
                self._changed.notify_all()
