"""When the tables' rows are committed, and what is kept before others take their place."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hotrow.progress import Progress
from hotrow.store import local_path
from hotrow.tables.io.copies import open_source
from hotrow.tables.storage.protocol import Standing, Storage


@contextmanager
def on_all_rows(storage: Storage, call: str, commits: bool = False) -> Iterator[Storage]:
    """No other thread uses the rows meanwhile, and the call succeeds on all ranks or on none.

    One that `commits` or replaces them must not come in the middle of another, as from a signal handler.
    """
    with storage.exclusive(afresh=commits), storage.ranks.together(call):
        yield storage


def as_extra(extra: Any) -> bytes | None:
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise TypeError(f"extra must be bytes, not {type(extra).__name__}; try torch.save to an io.BytesIO")
    return None if extra is None else bytes(extra)


def _writing_progress(storage: Storage, action: str) -> Progress:
    return Progress(action, count=lambda: storage.stats().bytes_written)


def checkpoint(storage: Storage, extra: Any, keep: bool) -> int:
    with on_all_rows(storage, "checkpoint()", commits=True):
        extra = as_extra(extra)
        storage.require_writable()
        with _writing_progress(storage, "checkpointing"):
            return storage.checkpoint(extra, bool(keep))


def compact(storage: Storage) -> None:
    with on_all_rows(storage, "compact()", commits=True):
        storage.require_writable()
        if storage.durable and storage.standing is Standing.RESTORED:
            raise RuntimeError("compact() would replace later rows by the restored ones; call checkpoint() first")
        # Each commit frees the files that were replaced, and the first keeps the training if the disk fills up.
        commit = storage.commit if storage.durable else lambda: None
        with _writing_progress(storage, "compacting"):
            commit()
            while storage.purge():
                commit()
            commit()


def commit_for_closing(storage: Storage) -> None:
    """The caller keeps other threads out."""
    if storage.durable and storage.standing is not Standing.RESTORED:
        with _writing_progress(storage, "closing"):
            storage.commit()


def restore(storage: Storage, id: int | None, token: int | None = None) -> bytes | None:
    """Without an id it undoes the steps since the last checkpoint. A look at a given one must not lose them."""
    if storage.follows:
        with storage.hold.moving(), storage.ranks.together("restore()"):
            return storage.restore(id, token)
    with on_all_rows(storage, "restore()", commits=True), Progress("restoring a checkpoint"):
        if id is not None and operator.index(id) in storage.checkpoints():
            _keep_training(storage)
        return storage.restore(id, token)


def load(
    storage: Storage, call: str, directory: Any, tables: list[int] | None, restore: bool, id: int | None
) -> bytes | None:
    with on_all_rows(storage, call, commits=True):
        storage.require_writable()
        with open_source(local_path(directory), storage, tables, restore, id) as (source, extra):
            _keep_training(storage)
            storage.replace(source)
    return extra


@contextmanager
def looking_back(storage: Storage) -> Iterator[Storage]:
    """For loading a `state_dict`. Like a restore, it replaces no rows on disk until a checkpoint or a write."""
    with on_all_rows(storage, "load_state_dict()", commits=True):
        _keep_training(storage)
        nothing_to_lose = storage.standing is Standing.LOADED or not any(storage.count_rows())
        try:
            yield storage
        finally:
            storage.standing = Standing.LOADED if nothing_to_lose else Standing.RESTORED


def _keep_training(storage: Storage) -> None:
    if storage.durable and storage.standing is Standing.CHANGED:
        try:
            storage.commit()
        except OSError as error:
            error.strerror = f"{error.strerror} (in keeping the last steps; restore() without an id drops them)"
            raise
