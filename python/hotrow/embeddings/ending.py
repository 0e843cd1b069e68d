"""Keeps the training of tables that nobody closed, as Python flushes a file: when they die, or the program ends."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack

_failed = threading.Event()
_unfinished: "weakref.WeakKeyDictionary[object, Callable[[], None]]" = weakref.WeakKeyDictionary()


def is_clean_end(error: BaseException | None) -> bool:
    """Whether code that was left with this exception, if any, has ended well."""
    return not error.code if isinstance(error, SystemExit) else isinstance(error, GeneratorExit | None)


def finish_unless_closed(owner: object, finish: Callable[[], None]) -> Callable[[], object]:
    """`finish` must not refer to `owner`. Returns what cancels it."""
    _unfinished[owner] = finish
    finalizer = weakref.finalize(owner, _finish_after_death, finish)
    finalizer.atexit = False
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        # Its children may end without running `atexit`.
        sys.modules["multiprocessing.util"].Finalize(None, _finish_all, exitpriority=0)
    return finalizer.detach


def _finish_after_death(finish: Callable[[], None]) -> None:
    if _failed.is_set():
        return
    if threading.current_thread().name.startswith("hotrow-"):  # collected on a thread that finishing may wait for
        threading.Thread(target=finish, daemon=False).start()
    else:
        finish()


@atexit.register
def _finish_all() -> None:
    """The tables stay open, for the caller's own handlers."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # a prompt outlives its errors
    if not is_clean_end(uncaught or sys.exc_info()[1]):
        _failed.set()
        return
    with ExitStack() as stack:
        for finish in list(_unfinished.values()):
            stack.callback(finish)
