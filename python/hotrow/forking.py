"""A forked child lacks the threads that held its parent's locks, so whatever has a lock must renew it there."""

import os
import weakref
from typing import Protocol


class Renewable(Protocol):
    def after_fork(self) -> None: ...


_renewed: "weakref.WeakSet[Renewable]" = weakref.WeakSet()
renew_after_fork = _renewed.add


def _renew_all() -> None:
    for each in _renewed:
        each.after_fork()


os.register_at_fork(after_in_child=_renew_all)
