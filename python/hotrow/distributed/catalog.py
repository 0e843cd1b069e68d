"""Commits the checkpoints of all ranks in one step.

Each rank first checkpoints its shard, and keeps that *pin* until told otherwise. Once all have, rank 0 commits the list
of pins to the catalog: a store without rows, whose checkpoints are the ones that the caller sees. That one rename is
the commit. Ranks then release the pins that the catalog no longer names, and on opening they go to those of its head.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from hotrow.distributed.channel import Channel
from hotrow.store import Checkpoint, Json, Store
from hotrow.tables.io.copies import shard_path
from hotrow.tables.storage.local import LocalStorage

Result = TypeVar("Result")


class Pin(NamedTuple):
    id: int
    token: int
    fingerprint: int


class Catalog:
    """Only rank 0 has the store. Making it, `ask` and `commit` are collective."""

    def __init__(self, channel: Channel, path: str | None, sharding: str, read_only: bool) -> None:
        self.channel, self.path, self._read_only = channel, path, read_only
        self._store: Store | None = None
        self._schema = {"ranks": channel.count, "sharding": sharding}
        self.ids: list[int] = []
        self.current: Pin | None = None  # this rank's, of what was last opened, committed or restored
        self.version: int | None = None  # the number of that commit, if it is the last
        self._needed: set[int] = set()

        def open_store(_: Any) -> None:
            self._store = Store(path, [1], self._schema, state={"pins": []}, read_only=read_only, check=self._check)

        try:
            self.ask("the constructor", open_store)
            with channel.together("the constructor"):
                if path and self.current and not os.path.isdir(own := shard_path(path, channel.rank)):
                    raise FileNotFoundError(errno.ENOENT, "this rank's shard of the tables is missing", own)
        except BaseException:
            self.close()
            raise

    def ask(self, call: str, action: Callable[[Any], Result]) -> Result:
        """Has rank 0 do something with the store, and tells every rank the result and the catalog's new contents."""

        def act() -> list[Any]:
            result, store = action(self._store), self._store
            assert store is not None
            kept = [state["pins"] for state in store.kept_states()]
            version = store.manifest.commits if store.origin == store.manifest.head else None
            return [result, store.checkpoints(), store.state["pins"], kept, version]

        result, self.ids, pins, kept, self.version = self.channel.from_first(call, act)
        self.current = Pin(*pins[self.channel.rank]) if pins else None
        self._needed = {Pin(*each[self.channel.rank]).id for each in kept if each}
        return result

    def commit(self, call: str, pin: Callable[[], Checkpoint], write: Callable[[Store, Json], Result]) -> Result:
        pins = self.channel.gather(call, lambda: Pin((made := pin()).id, made.token, made.snapshot.fingerprint()))
        return self.ask(call, lambda store: write(store, {"pins": pins}))

    def release_unnamed(self, shard: LocalStorage) -> None:
        """Only for when the catalog is known to be what is on disk: after opening it, or a commit."""
        for id in () if self._read_only else set(shard.checkpoints()) - self._needed:
            with suppress(OSError):  # the commit is complete, and the next one tries again
                shard.release(id)

    def close(self) -> None:
        if self._store and self.path:  # without one, plain arrays keep their checkpoints
            self._store.close()

    def _check(self, store: Store) -> None:
        if store.schema != self._schema:
            theirs = "unsharded tables" if "ranks" not in store.schema else _in_words(store.schema)
            raise ValueError(
                f"{store.path} holds {theirs}, not {_in_words(self._schema)}. Give the tables another path, "
                "and call load(old_path), or restore_from(old_path) for a checkpoint and its extra."
            )


def _in_words(schema: Json) -> str:
    return f"tables for {schema['ranks']} ranks with sharding={schema['sharding']!r}"
