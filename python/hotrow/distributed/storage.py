"""All ranks' rows as one `Storage`. Each rank keeps its *shard* in a local one, which only this module can reach.

Whatever one rank raises is raised on all. The ranks meet just before rows change, so a step happens on all or on none.
"""

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.cache.waiting import WAITING
from hotrow.devices import example_array, to_host
from hotrow.distributed.catalog import Catalog, Pin
from hotrow.distributed.channel import Channel
from hotrow.distributed.messages import Replies, Served
from hotrow.distributed.partition import Partition
from hotrow.distributed.router import Router
from hotrow.spec import Layout, Query
from hotrow.store import UNNAMED, Chunk, Ids, Json, Records, Store
from hotrow.store.following import Position
from hotrow.tables.gradient import Gradient
from hotrow.tables.history import Clock, History
from hotrow.tables.io.copies import ended_together
from hotrow.tables.max_pooling import find_winners, has_max, without_max
from hotrow.tables.resolver import rows_query
from hotrow.tables.storage.local import LocalStorage
from hotrow.tables.storage.protocol import Local, Result, RowArrays, Source, Standing, Stats, Storage

_NOTHING = np.empty(0, np.uint8)


def _go_to_head(catalog: Store) -> None:
    catalog.checkpoints()  # which reads the manifest again
    catalog.restore(UNNAMED, catalog.manifest.head.fingerprint())


class ShardedStorage(Storage):
    ranks: Channel

    def __init__(self, shard: LocalStorage, partition: Partition, router: Router, catalog: Catalog) -> None:
        self.layout, self.read_only, self.standing = shard.layout, shard.read_only, Standing.COMMITTED
        self.ranks, self.path = catalog.channel, catalog.path and os.path.realpath(catalog.path)
        self.hold = shard.hold
        self._shard, self._partition, self._router, self._catalog = shard, partition, router, catalog
        self._replies: weakref.WeakKeyDictionary[Query, Replies] = weakref.WeakKeyDictionary()
        self._out_of_step = False  # this rank's rows were replaced, and another's were not
        self._changes = 0  # odd in the middle of one, where a signal may end the program on some ranks only
        self._program = self.ranks.from_first("the constructor", lambda: int.from_bytes(os.urandom(7), "little"))
        if catalog.path:
            self._resume(shard.store)

    @property
    def clock(self) -> Clock | None:
        return self._shard.clock

    def lookup(self, query: Query, like: Array, joined: bool, keep: bool) -> Array:
        self._require_in_step()
        replies = self._router.lookup(query, keep)
        if query.trains_weights:  # so that backward needs no other rank
            self._replies[query] = replies
        if has_max(query):  # likewise, and even without `keep`
            query.winners = find_winners(self._shard.backend, replies.query, like, replies.rows)
        return self._shard.backend.lookup_rows(replies.query, like, joined, replies.rows)

    def read_natively(self, work: Callable[..., Array | None]) -> None:
        """Other ranks have most rows."""

    def weight_gradients(self, query: Query, grads: Sequence[Array], joined: bool, keep: bool) -> Array:
        return self._replies[query].weight_gradients(self._shard.backend, *without_max(query, grads, joined))

    def winners(self, query: Query, afresh: bool) -> list[Array]:
        if afresh:
            self._require_in_step()
            replies = self._router.lookup(query, False)
            return find_winners(self._shard.backend, replies.query, example_array(False), replies.rows)
        assert query.winners is not None
        return query.winners  # which stay, since a second backward pass could not find them again

    def deliver(self, call: str, gradient: Gradient | None) -> Gradient | None:
        return self._router.deliver(call, gradient)

    def update(self, gradient: Gradient) -> None:
        delivered = gradient if isinstance(gradient.query, Served) else self.deliver("update()", gradient)
        assert delivered is not None
        mean = delivered._replace(scale=delivered.scale / self.ranks.count)
        with self.ranks.failing_together():
            self._shard.update(mean, partial(self._agree_to_change, "an update"))
        self._changes += 1

    def write(self, query: Query, weights: Array) -> None:
        """Where several ranks give one row, the lowest wins."""
        table, ids, weights = query.features.item(0), to_host(query.indices), to_host(weights)
        call, owned = f"write_rows({table})", self._partition.by_owner(table, ids)
        own_ids, own_weights = (
            np.concatenate(self.ranks.all_to_all(call, [array[mask] for mask in owned])[::-1]).view(array.dtype)
            for array in (ids, weights)
        )
        own, agree = rows_query(self.layout, table, own_ids), partial(self._agree_to_change, call)
        with self.ranks.failing_together():
            self._shard.write(own, own_weights.reshape(-1, weights.shape[1]), agree)
        self._changes += 1

    def prefetch(self, query: Query) -> None:
        self._router.prefetch(query)

    def skip_prefetch(self, error: Exception) -> None:
        self._router.prefetch(self._router.nothing())

    def unlock(self, query: Query) -> None:
        self._router.unlock(query)

    def exclusive(self, afresh: bool = False) -> AbstractContextManager[object]:
        return self._shard.exclusive(afresh)

    def require_writable(self) -> None:
        self._shard.require_writable()

    def count_rows(self) -> list[int]:
        return np.sum(self.ranks.gather("counting rows", self._shard.count_rows), axis=0).tolist()

    def count_steps(self) -> list[int]:
        """Only its owner counts the steps of a whole table."""
        return np.max(self.ranks.gather("counting steps", self._shard.count_steps), axis=0).tolist()

    def history(self) -> History:
        with self.ranks.failing_together():
            own = self._shard.history()
        none = np.empty(0, WAITING)
        parts = {n: self._gather_on_rank_0("a scan", own.waiting.get(n, none)) for n in self.layout.admitting}
        waiting = {table: np.concatenate(its).view(WAITING) for table, its in parts.items()}
        return dataclasses.replace(own, steps=self.count_steps(), waiting=waiting)

    def contains(self, table: int, ids: Ids) -> Array:
        self._require_in_step()
        return self._ask_owners(f"contains({table})", table, ids, self._shard.contains, 1)[:, 0].view(bool)

    def delete(self, table: int, ids: Ids) -> None:
        call, owned = f"delete_rows({table})", self._partition.by_owner(table, ids)
        own = np.concatenate(self.ranks.all_to_all(call, [ids[mask] for mask in owned])).view(np.int64)
        self._agree_to_change(call)
        self._changes += 1  # one that stops half way can be repeated
        self._shard.delete(table, own)

    def advance(self, time: int | float) -> list[int]:
        self._agree_to_change("advance()")
        self._changes += 1  # likewise
        return np.sum(self.ranks.gather("advance()", partial(self._shard.advance, time, self.ranks)), axis=0).tolist()

    def purge(self) -> bool:
        return any(self.ranks.gather("compact()", self._shard.purge))

    def existing(self, table: int | None) -> Iterator[Chunk]:
        return self._shard.existing(table)

    def holds(self, table: int, ids: Ids) -> Array:
        return self._partition.owners(table, ids) == self.ranks.rank

    def scan(self, only_existing: bool = False) -> Iterator[Chunk]:
        return self._to_rank_0(self._shard.scan(only_existing))

    def scan_table(self, table: int) -> Iterator[Chunk]:
        return self._to_rank_0(self._shard.scan_table(table))

    def _gather_on_rank_0(self, call: str, part: Array) -> list[Array]:
        return self.ranks.all_to_all(call, [_NOTHING if part is None else part, *[_NOTHING] * (self.ranks.count - 1)])

    def _to_rank_0(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        self._require_in_step()
        going = True
        while going:
            table, *own = next(chunks, (-1, None, None, None))
            tables = self.ranks.meet("a scan", table).numbers
            going, parts = max(tables) >= 0, [self._gather_on_rank_0("a scan", part) for part in own]
            for table, ids, records, times in zip(tables, *parts, strict=True):
                if ids.size:
                    records = records.reshape(-1, self.layout.record_bytes[table])
                    yield Chunk(table, ids.view(np.int64), records, times.view(np.float64) if times.size else None)

    def reader(self) -> Callable[[int, Ids], Records]:
        self._require_in_step()
        read = self._shard.reader()
        return lambda n, ids: self._ask_owners(f"reading table {n}", n, ids, read, self.layout.record_bytes[n])

    def _ask_owners(self, call: str, table: int, ids: Ids, answer: Callable[[int, Ids], Array], size: int) -> Records:
        """`size` bytes for each id."""
        owned = self._partition.by_owner(table, ids)
        asked = self.ranks.all_to_all(call, [ids[mask] for mask in owned])
        with self.ranks.failing_together():
            answers = [answer(table, each.view(np.int64)) for each in asked]
        results = np.empty((len(ids), size), np.uint8)
        for mask, its in zip(owned, self.ranks.all_to_all(call, answers), strict=True):
            results[mask] = its.reshape(-1, size)
        return results

    def overwrite(self, table: int, chunks: Iterable[Chunk], steps: int | None) -> None:
        self._agree_to_change("an import")
        self._changes += 1  # one that stops half way does so in a single process too
        self._shard.overwrite(table, self._partition.own_rows(chunks), steps)

    def replace(self, source: Source) -> None:
        self.ranks.meet("loading")  # no rank's rows change unless all have found the source
        history = dataclasses.replace(source.history, waiting=self._partition.own_entries(source.history.waiting))
        own = source._replace(
            history=history, chunks=lambda progress: self._partition.own_rows(source.chunks(progress))
        )
        self._switch_rows("loading", partial(self._shard.replace, own), Standing.LOADED)

    def repair(self) -> dict[int, Ids]:
        return self._shard.repair()

    @property
    def durable(self) -> bool:
        return self._shard.durable

    def checkpoint(self, extra: bytes | None, keep: bool) -> int:
        return self._commit("checkpoint()", extra, lambda catalog, state: catalog.checkpoint(state, keep=keep).id)

    def commit(self) -> None:
        self._commit("a commit", None, Store.commit)

    def commit_at_end(self) -> None:
        """The others may be gone, or busy for hours. So each marks its own head, and the next opening compares them."""
        if not self._out_of_step and self._changes % 2 == 0:
            self._shard.commit(ended=self._program + self._changes)
            self.standing = Standing.COMMITTED

    def checkpoints(self) -> list[int]:
        """As of the last collective call that concerned them."""
        return list(self._catalog.ids)

    def restore(self, id: int | None, token: int | None) -> bytes | None:
        self._catalog.ask(f"restore({id})", lambda catalog: catalog.restore(id, token))
        pin = self._catalog.current
        assert pin is not None
        return self._switch_rows("restore()", partial(self._shard.restore, pin.id, pin.token), Standing.RESTORED)

    def release(self, id: int) -> None:
        self.require_writable()
        self._catalog.ask(f"release({id})", lambda catalog: catalog.release(id))
        self._catalog.release_unnamed(self._shard)

    @property
    def follows(self) -> bool:
        return self._shard.follows

    def position(self) -> Position:
        return self._shard.position()._replace(version=self._catalog.version) if self.follows else Position()

    def refresh(self) -> bool:
        if not self.follows:
            return False
        before = self._catalog.version
        self._catalog.ask("refresh()", _go_to_head)
        if (pin := self._catalog.current) is None or (self._catalog.version == before and not self._out_of_step):
            return False
        self._out_of_step = True  # until every shard is where the catalog is
        try:
            self._switch_rows("refresh()", partial(self._shard.restore, pin.id, pin.token), Standing.RESTORED)
        except ValueError:  # a writer that has committed again meanwhile has released the pin
            self._catalog.ask("refresh()", _go_to_head)
            if self._catalog.current == pin:
                raise
            return self.refresh()
        return True

    def stats(self) -> Stats:
        return self._shard.stats()

    def local(self) -> tuple[Local, list[int]]:
        return self._shard, [self.ranks.rank, self.ranks.count, *self._partition.table_owners.tolist()]

    def row_arrays(self) -> RowArrays | None:
        return self._shard.row_arrays()

    def moved_to(self, layout: Layout) -> NoReturn:
        here, there = self.layout.device, layout.device
        raise ValueError(f"sharded tables cannot move from {here} to {there}; pass device= when making them")

    def close(self) -> None:
        self._shard.close()
        self._catalog.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("sharded tables cannot be copied or pickled; use save(directory) and load(directory)")

    def _require_in_step(self) -> None:
        if self._out_of_step:
            self.ranks.fail(RuntimeError("a restore or load finished on only some ranks; call restore()"))

    def _agree_to_change(self, call: str) -> None:
        self._require_in_step()
        self.ranks.meet(call)
        self.standing, self._changes = Standing.CHANGED, self._changes + 1

    def _switch_rows(self, call: str, switch: Callable[[], Result], standing: Standing) -> Result:
        with self.ranks.together(call):
            result = switch()
            self._out_of_step = True
        self._out_of_step, self._changes, self.standing = False, 0, standing
        return result

    def _commit(self, call: str, extra: bytes | None, write: Callable[[Store, Json], Any]) -> Any:
        self._require_in_step()
        if set(self.ranks.gather(call, lambda: self._changes)) != {self._changes // 2 * 2}:
            raise RuntimeError("a step was interrupted on only some ranks; call restore()")
        result = self._catalog.commit(call, partial(self._shard.pin, extra), write)
        self.standing = Standing.COMMITTED
        self._catalog.release_unnamed(self._shard)
        return result

    def _resume(self, store: Store) -> None:
        call = "the constructor"
        if self._catalog.current and ended_together(self.ranks.gather(call, lambda: store.state.get("ended"))):
            if not self.read_only:  # the pin keeps the mark, which a crash before the catalog's commit still needs
                pin = partial(store.checkpoint, store.state, keep=True, automatic=True)
                self._catalog.commit(call, pin, Store.commit)
        else:
            with self.ranks.together(call):
                self._go_to_pin(store, self._catalog.current)
        if self._catalog.current:
            self._catalog.release_unnamed(self._shard)
        else:
            self.commit()

    def _go_to_pin(self, store: Store, pin: Pin | None) -> None:
        """This rank may have been ahead of the catalog, with a checkpoint that another never finished."""
        if pin is None:
            if store.stats().rows:
                raise ValueError(f"{store.path} holds rows, but rank 0 found no catalog of them in its path")
        elif pin.fingerprint != store.origin.fingerprint() or pin.id not in store.checkpoints():
            try:
                self._shard.restore(pin.id, pin.token)
            except ValueError as error:
                raise ValueError(f"{store.path} is not the shard that the catalog names: {error}") from None
