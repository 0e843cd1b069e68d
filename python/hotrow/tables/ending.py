"""Keeps the training of tables that nobody closed, as Python flushes a file: when they die, or the program ends."""

import atexit
import sys
import threading
import weakref
from contextlib import ExitStack
from types import FrameType

from hotrow.tables.storage.protocol import Standing, Storage

_failed = threading.Event()
_unfinished: "weakref.WeakKeyDictionary[object, Storage]" = weakref.WeakKeyDictionary()
_child_frame: FrameType | None = None  # in which multiprocessing runs this process's target


def is_clean_end(error: BaseException | None) -> bool:
    """Whether code that was left with this exception, if any, has ended well."""
    return not error.code if isinstance(error, SystemExit) else isinstance(error, GeneratorExit | None)


def commit_at_end(owner: object, storage: Storage) -> None:
    global _child_frame
    if not storage.durable:
        return
    _unfinished[owner] = storage
    weakref.finalize(owner, _finish_after_death, storage).atexit = False
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        # Its children may end without running `atexit`.
        sys.modules["multiprocessing.util"].Finalize(None, _finish_all, exitpriority=0)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code is not multiprocessing.process.BaseProcess._bootstrap.__code__:
            frame = frame.f_back
        _child_frame = frame


def _has_failed() -> bool:
    """Newer Pythons run a child's finalizers once its exception is gone, and only that frame has its exit code."""
    return _failed.is_set() or bool(_child_frame and _child_frame.f_locals.get("exitcode"))


def _finish(storage: Storage) -> None:
    with storage.exclusive():
        if storage.durable and storage.standing is Standing.CHANGED:
            storage.commit_at_end()


def _finish_after_death(storage: Storage) -> None:
    if _has_failed():
        return
    if threading.current_thread().name.startswith("hotrow-"):  # collected on a thread that finishing may wait for
        threading.Thread(target=_finish, args=[storage], daemon=False).start()
    else:
        _finish(storage)


@atexit.register
def _finish_all() -> None:
    """The tables stay open, for the caller's own handlers."""
    uncaught = getattr(sys, "last_traceback", None)  # a prompt, or a debugger, sets it too and goes on
    crashed = uncaught is not None and uncaught.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if crashed or _has_failed() or not is_clean_end(sys.exc_info()[1]):
        _failed.set()
        return
    with ExitStack() as stack:
        for storage in list(_unfinished.values()):
            stack.callback(_finish, storage)
