"""`hotrow.Embeddings`. Each method checks its arguments, and hands the work to a `Storage`."""

import operator
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hotrow.arrays import Array, as_floats, check_strided, is_tensor
from hotrow.backend import device_name
from hotrow.devices import beside, detached, example_array, to_host
from hotrow.old_pickles import upgraded
from hotrow.ops.bounds import check_mode
from hotrow.spec import Layout, Optimizer, Query, Table, check_setting
from hotrow.store import Ids, local_path
from hotrow.tables import schema
from hotrow.tables.batch import Batch
from hotrow.tables.by_name import given_gradient, results_by_name
from hotrow.tables.ending import commit_at_end, is_clean_end
from hotrow.tables.history import check_time
from hotrow.tables.io import commits, import_export
from hotrow.tables.io.commits import whole
from hotrow.tables.io.copies import write_copy
from hotrow.tables.io.publishing.publisher import Publisher
from hotrow.tables.io.publishing.replica import Replica
from hotrow.tables.io.publishing.sites import open_site
from hotrow.tables.io.publishing.versions import LARGEST_EXTRA
from hotrow.tables.io.quantize import quantize, served_layout
from hotrow.tables.io.search import Search
from hotrow.tables.max_pooling import to_winners
from hotrow.tables.pipeline import Item, prefetched
from hotrow.tables.records import decode
from hotrow.tables.resolver import Resolver, check_shape
from hotrow.tables.storage.arrays import ArrayStorage
from hotrow.tables.storage.cache_planning import cache_budget
from hotrow.tables.storage.cached import CachedStorage
from hotrow.tables.storage.protocol import Standing, Stats, Storage

Path = str | os.PathLike[str]
TableName = str | int | Table

_publishers: "weakref.WeakKeyDictionary[Embeddings, Publisher]" = weakref.WeakKeyDictionary()  # a copy gets none


class Embeddings:
    """Embedding tables that are looked up and updated together.

    They are plain arrays by default. With `path` they live on disk behind a row cache of `cache_bytes`; with
    `cache_bytes` alone, in a store in host memory. A row's first value depends on `seed`, its table's name and its id.
    A bad id raises IndexError when `bounds_check` is "fatal", and counts as -1 when it is "warning" or "ignore".
    With `device="cuda"` the arrays or the cache are on that GPU, and so are the tensors that lookups give.
    """

    _replica: Replica | None = None

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None = None,
        *,
        path: Path | None = None,
        cache_bytes: int | None = None,
        seed: int = 0,
        bounds_check: str = "fatal",
        device: Any = "cpu",
        read_only: bool = False,
    ) -> None:
        layout = Layout(tables, optimizer, seed, device_name(device))
        check_mode("bounds_check", bounds_check)
        if path is None and cache_bytes is None:
            self._use(ArrayStorage(layout, read_only), bounds_check)
        else:
            path = None if path is None else local_path(path)
            self._use(CachedStorage.open(layout, path, cache_bytes, read_only), bounds_check)

    @classmethod
    def open(
        cls, path: Path, *, cache_bytes: int | None = None, read_only: bool = False, device: Any = "cpu", **options: Any
    ) -> "Embeddings":
        """The tables at `path`, with their optimizer, as of their last commit.

        Any number of processes may open them `read_only` beside one writer. Each keeps seeing the rows that it
        opened until it calls `refresh` or `restore`.
        """
        layout = schema.read_layout(local_path(path))
        options |= {"path": path, "cache_bytes": cache_bytes, "read_only": read_only, "device": device}
        return cls(layout.tables, layout.optimizer, seed=layout.seed, **options)

    @classmethod
    def follow(
        cls,
        url: Path,
        *,
        path: Path | None = None,
        cache_bytes: int | None = None,
        device: Any = "cpu",
        bounds_check: str = "fatal",
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Embeddings":
        """A read-only copy of the newest version that was published at `url`. `refresh` moves it on.

        The copy is in memory, or at `path`, where it outlasts the process.
        """
        check_mode("bounds_check", bounds_check)
        cache_budget(cache_bytes)
        site, path = open_site(url, storage_options), None if path is None else local_path(path)
        replica = Replica(site, path, cache_bytes, device_name(device))
        (embeddings := over_storage(replica.copy, bounds_check))._replica = replica
        return embeddings

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._layout.tables

    @property
    def device(self) -> str:
        return self._layout.device

    @property
    def read_only(self) -> bool:
        return self._storage.read_only

    @property
    def lr(self) -> float:
        """That of the optimizer which the tables without their own share."""
        return self._layout.lr

    @lr.setter
    def lr(self, value: float) -> None:
        if self._layout.own_optimizers and not self._layout.optimizer:
            raise ValueError("these tables share no optimizer; call set_lr(table, value) for each that has its own")
        self._layout.lr = value

    @property
    def time(self) -> int | float | None:
        """The clock, which is None until the first `advance`."""
        return self._storage.clock and self._storage.clock.time

    @property
    def version(self) -> int | None:
        """A replica's version. For read-only tables at a `path`, the number of their writer's commit."""
        return self._storage.position().version

    @property
    def extra(self) -> bytes | None:
        """What came with that version, or with that commit if it was a checkpoint."""
        return self._storage.position().extra()

    def get_lr(self, table: TableName) -> float:
        """The rate of a table's own optimizer, or else `lr`."""
        return self._layout.own_lrs.get(self._layout.table_number(table), self.lr)

    def set_lr(self, table: TableName, value: float) -> None:
        """For a table that has its own optimizer."""
        if (number := self._layout.table_number(table)) not in self._layout.own_lrs:
            raise ValueError(f"table {self.tables[number].name!r} has no optimizer of its own; set lr instead")
        self._layout.own_lrs[number] = check_setting("lr", value)

    def lookup(self, batch: Batch) -> Array:
        """float32 [B, sum of dims], the features side by side; or [ids, dim] when every pooling is None."""
        batch, query = self._resolve(batch, True)
        return self._storage.lookup(query, example_array(batch._from_tensors), True, False)

    def lookup_features(self, batch: Batch) -> dict[str, Array]:
        """For each feature of the batch, [B, dim], or (values, offsets) if it is unpooled. Each has its own B."""
        batch, query = self._resolve(batch, False)
        outputs = self._storage.lookup(query, example_array(batch._from_tensors), False, False)
        return results_by_name(self._resolver, batch, query, outputs)

    def update(self, batch: Batch, grad: Array | Mapping[str, Array]) -> None:
        """One step: each row's gradients are summed, and then applied once.

        `grad` is the gradient of what `lookup` returned, or a mapping with those of some of `lookup_features`' values.
        """
        try:
            self._storage.require_writable()
            if not self._layout.has_optimizer:
                raise RuntimeError("these tables have no optimizer; pass one, such as hotrow.RowwiseAdagrad(lr=0.05)")
            query = self._resolver.query(batch := self._resolver.batch(batch))
            gradient = given_gradient(self._resolver, batch, query, grad)
        except Exception as error:
            self._storage.ranks.fail(error)
            raise
        if self._layout.has_max:  # not by the query, since all ranks must decide alike
            joined = not isinstance(gradient.values, list)
            winners = self._storage.winners(gradient.query, True)
            gradient = to_winners(gradient.query, [gradient.values] if joined else gradient.values, joined, winners)
        self._storage.update(gradient)
        if gradient.query is not query:
            self._storage.unlock(query)

    def prefetch(self, batch: Batch) -> None:
        """Returns at once, and loads and locks the batch's rows in the background. In memory it only checks the ids."""
        self._prefetch(batch)

    def pipeline(
        self, loader: Iterable[Item], key: Callable[[Item], Any] | None = None, depth: int = 2
    ) -> Generator[Item, None, None]:
        """Yields the loader's items while the rows of the next `depth` are being loaded.

        `key` picks an item's `Batch`; by default the item is one. An item's locks end, at the latest, when the loop
        moves on or ends in any way. An error from the loader or in a batch is raised after the items before it.
        """
        if operator.index(depth) < 0:
            raise ValueError(f"depth must not be negative, and is {depth}")
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function from an item to its batch, not {type(key).__name__}")
        pick: Callable[[Item], Any] = key or (lambda item: item)
        return prefetched(iter(loader), lambda item: self._prefetch(pick(item)), self._storage.unlock, depth)

    def read_rows(self, table: TableName, ids: Any) -> Array:
        """float32 [len(ids), dim]."""
        return self._storage.lookup(self._resolve_rows(table, ids), example_array(is_tensor(ids)), True, False)

    def write_rows(self, table: TableName, ids: Any, values: Array) -> None:
        """Sets rows, rounding to the table's dtype; the last of a repeated id wins. The optimizer's state stays."""
        try:
            self._storage.require_writable()
            query = self._resolver.rows_query(table, ids)
            shape = len(query.indices), self._layout.tables[query.features.item(0)].dim
            check_strided("values", values := as_floats("values", values))
            check_shape("values", self._resolver.reachable("values", values), shape)
        except Exception as error:
            self._storage.ranks.fail(error)
            raise
        weights = detached(values.float()) if is_tensor(values) else values.astype(np.float32, copy=False)
        self._storage.write(query, weights)

    def delete_rows(self, table: TableName, ids: Any) -> None:
        """Removes rows with their optimizer state, and forgets how often the ids were seen. Others are ignored."""
        query = self._resolve_rows(table, ids)
        with whole(self._storage, "delete_rows()", commits=True) as storage:
            storage.require_writable()
            storage.delete(query.features.item(0), (given := to_host(query.indices))[given >= 0])

    def contains(self, table: TableName, ids: Any) -> Array:
        """For each id, whether it has a row: whether it was updated or written, and not removed since."""
        query = self._resolve_rows(table, ids)
        found = (given := to_host(query.indices)) >= 0
        with whole(self._storage, "contains()") as storage:
            found[found.copy()] = storage.contains(query.features.item(0), given[found])
        return beside(found, ids)

    def scan(self, table: TableName) -> Iterator[tuple[Ids, Array]]:
        """Yields the ids and float32 rows of those that exist, a few megabytes at a time and in no particular order.

        The loop may change the tables. Each row that exists throughout comes once. A rank gets the rows that it holds.
        """
        number, layout = self._layout.table_number(table), self._layout
        with self._storage.exclusive():
            chunks = self._storage.existing(number)
        return ((chunk.ids, decode(layout, number, chunk.records)) for chunk in chunks)

    def advance(self, time: int | float) -> dict[str, int]:
        """Sets the clock, removes the rows past `expire_after` and then past `max_rows`, and returns how many by table.

        The time is in any unit, and never goes back. Rows from before the first call take that call's time.
        """
        with whole(self._storage, "advance()", commits=True) as storage:
            storage.require_writable()
            time = max(storage.ranks.gather("advance()", lambda: check_time(time)))
            if storage.clock and time < storage.clock.time:
                raise ValueError(f"the clock is at {storage.clock.time}, and cannot go back to {time}")
            return {table.name: rows for table, rows in zip(self.tables, storage.advance(time), strict=True)}

    def compact(self) -> None:
        """Commits the current rows so that nothing remains of removed or older ones, but in kept checkpoints."""
        commits.compact(self._storage)

    def stats(self) -> Stats:
        return self._storage.stats()

    def checkpoint(self, extra: bytes | None = None, *, keep: bool = False) -> int:
        """Commits the rows, optimizer state, step counts and the caller's `extra` bytes together, and returns an id.

        With a `path` it is atomic and durable; without, it lasts as long as this object. The last two checkpoints
        are kept, and those made with `keep` until they are released.
        """
        return commits.checkpoint(self._storage, extra, keep)

    def restore(self, id: int | None = None) -> bytes | None:
        """Goes back to a checkpoint, by default the last that `checkpoint` made, and returns its `extra`.

        Only a checkpoint or a later write commits that. Until then the directory opens with the rows that it had.
        """
        return commits.restore(self._storage, id)

    def checkpoints(self) -> list[int]:
        """The ids of the kept checkpoints, oldest first."""
        ids, storage = self._storage.checkpoints(), self._storage
        if not ids and storage.durable and storage.standing is Standing.COMMITTED and storage.stats().rows_stored:
            warnings.warn(f"{storage.path} has no checkpoint, but has rows from an earlier run", stacklevel=2)
        return ids

    def release(self, id: int) -> None:
        """Forgets a checkpoint, and frees the space that only it needed."""
        with whole(self._storage, "release()", commits=True) as storage:
            storage.release(id)

    def close(self) -> None:
        """Commits the current rows and lets go of the files. If it raises, the tables are still open."""
        with self._storage.exclusive(afresh=True):
            commits.commit_for_closing(self._storage)
            (self._replica or self._storage).close()

    def __enter__(self) -> "Embeddings":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """After an exception the rows may be from the middle of a step, so the last commit stands."""
        if is_clean_end(error):
            self.close()
        else:
            (self._replica or self._storage).close()

    def save(self, directory: Path) -> None:
        """Writes a self-contained copy for `load` or `open`. It replaces only an earlier copy, atomically."""
        with whole(self._storage, "save()") as storage:
            write_copy(
                storage, local_path(directory), self._layout, storage.history(), storage.scan(only_existing=True)
            )

    def load(self, directory: Path, tables: Iterable[TableName] | None = None) -> None:
        """Takes the rows, optimizer state, step counts, seed and clock of a saved copy, or of any tables' `path`.

        With `tables` it takes only those, as if written now, and their optimizer state only where the rule is the same.
        """
        with self._storage.ranks.failing_together():
            names = [tables] if isinstance(tables, str | int | Table) else tables
            numbers = None if names is None else sorted(set(map(self._layout.table_number, names)))
        if any(its != numbers for its in self._storage.ranks.gather("load()", lambda: numbers)):
            raise ValueError("every rank must give load() the same tables")
        commits.load(self._storage, "load()", directory, numbers, False, None)

    def restore_from(self, path: Path, id: int | None = None) -> bytes | None:
        """Loads a checkpoint of the tables at another path, by default their last, and returns its `extra`."""
        with self._storage.ranks.failing_together():
            is_own = os.path.realpath(local_path(path)) == self._storage.path
        return self.restore(id) if is_own else commits.load(self._storage, "restore_from()", path, None, True, id)

    def repair(self) -> dict[str, Ids]:
        """Reads every stored row, and returns the ids of the damaged ones by table.

        Those go back to their first values, unless the cache has newer ones. The next checkpoint makes that durable.
        """
        self._storage.require_writable()
        with self._storage.exclusive(afresh=True):
            return {self.tables[table].name: ids for table, ids in self._storage.repair().items()}

    def quantize(self, dtype: str, path: Path | None = None) -> "Embeddings":
        """A read-only copy for serving, with "int8" or "int4" codes and a scale and a bias for each row,
        or rounded to "bfloat16" or "float16".

        It is in memory, or with `path` on disk, where `open` finds it again and only rows ever written take space.
        """
        with whole(self._storage, "quantize()") as storage:
            copy = quantize(storage, dtype, None if path is None else local_path(path))
        return over_storage(copy, self._resolver.bounds_check)

    def publish(
        self,
        url: Path,
        extra: bytes | None = None,
        *,
        dtype: str | None = None,
        full: bool = False,
        take_over: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> int:
        """Makes the current rows and `extra` the next version at a folder or an fsspec URL, and returns its number.

        It writes the rows that have changed since the last one, or with `full` all of them, as `quantize(dtype)` would.
        A URL where other tables have published is refused, unless these `take_over`.
        """
        with (storage := self._storage).ranks.failing_together():
            site, layout = open_site(url, storage_options), served_layout(self._layout, dtype)
            if len((extra := commits.as_extra(extra)) or b"") > LARGEST_EXTRA:
                raise ValueError(f"extra may have at most {LARGEST_EXTRA:,} bytes")
            publisher = _publishers.get(self) or _publishers.setdefault(self, Publisher(storage))
        return publisher.publish(storage, site, layout, extra, bool(full), bool(take_over))

    def refresh(self) -> bool:
        """Moves read-only tables to the newest version or commit, beside lookups. Returns whether there was one."""
        if not self.read_only:
            raise RuntimeError("only a replica, or tables that were opened with read_only=True, can be refreshed")
        if self._replica:
            return self._replica.refresh(lambda copy: self._use(copy, self._resolver.bounds_check))
        with self._storage.hold.moving():
            return self._storage.refresh()

    def hold(self) -> AbstractContextManager[None]:
        """Inside `with emb.hold():` the rows, `version` and `extra` stay those of one version. A refresh waits."""
        return self._storage.hold.holding()

    def top_k(self, table: TableName, queries: Array, k: int, *, exclude: Any = None) -> tuple[Array, Array]:
        """As `hotrow.top_k`, over the rows that exist, and outside autograd. It gives their ids."""
        with self._storage.ranks.failing_together():
            queries = self._resolver.reachable("queries", queries)
            search = Search(self._layout, self._layout.table_number(table), queries, k, exclude)
        return search.run(self._storage)

    def export_weights(self, table: TableName, out: Array = None) -> Array:
        """All of a table's rows, as a new float32 array or in `out`, which may be an `nn.EmbeddingBag`'s weight."""
        with whole(self._storage, "export_weights()") as storage:
            return import_export.export_weights(storage, self._layout.table_number(table), out)

    def import_weights(self, table: TableName, weights: Array) -> None:
        """Sets all of a table's rows, say from an `nn.EmbeddingBag`'s weight, and starts its optimizer afresh."""
        with whole(self._storage, "import_weights()") as storage:
            import_export.import_weights(storage, self._layout.table_number(table), weights)

    def export_safetensors(
        self, file: Path, names: Mapping[str, str] | None = None, *, written_only: bool = False
    ) -> None:
        """Writes each table's weights as the tensor "<table>.weight", or those in `names` under the keys given there.

        With `written_only`, rows that a store never had to write are left out, and the tensor "<key>.ids" says which
        the others are. That is the way out for hashed tables.
        """
        with whole(self._storage, "export_safetensors()") as storage:
            import_export.export_safetensors(storage, local_path(file), names, written_only)

    def import_safetensors(self, file: Path, names: Mapping[str, str] | None = None) -> None:
        """The reverse of `export_safetensors`. Its rows start their optimizer afresh; other tensors are ignored."""
        with whole(self._storage, "import_safetensors()") as storage:
            import_export.import_safetensors(storage, local_path(file), names)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(upgraded(fields))
        self._use(self._storage, self._resolver.bounds_check)

    def __repr__(self) -> str:
        return f"Embeddings({[table.name for table in self.tables]}, {self._layout.optimizer})"

    def _use(self, storage: Storage, bounds_check: str) -> None:
        self._storage, self._resolver, self._layout = storage, Resolver(storage.layout, bounds_check), storage.layout
        commit_at_end(self, storage)

    def _resolve(self, given: Any, joined: bool) -> tuple[Batch, Query]:
        try:
            query = self._resolver.query(batch := self._resolver.batch(given))
            if joined:
                self._resolver.joined_shape(batch, query)
        except Exception as error:
            self._storage.ranks.fail(error)
            raise
        return batch, query

    def _resolve_rows(self, table: TableName, ids: Any) -> Query:
        try:
            return self._resolver.rows_query(table, ids)
        except Exception as error:
            self._storage.ranks.fail(error)
            raise

    def _prefetch(self, batch: Batch) -> Query | None:
        try:
            query = self._resolver.query(batch)
        except (IndexError, ValueError, TypeError) as error:
            self._storage.skip_prefetch(error)
            return None
        self._storage.prefetch(query)
        return query

    def _restore(self, id: int, token: int) -> None:
        """To the checkpoint that a pickle or a `state_dict` of 0.1.0 names."""
        commits.restore(self._storage, id, token)

    def _move(self, device: Any) -> None:
        """Takes the arrays, or the cache, to another device. If there is no room, they stay where they are."""
        if (name := device_name(device)) != self.device:
            if self._replica:
                raise ValueError(f"a replica cannot move to {name}; pass device= to follow")
            with self._storage.exclusive():
                self._use(self._storage.moved_to(self._layout.like(name)), self._resolver.bounds_check)


def over_storage(storage: Storage, bounds_check: str) -> Embeddings:
    """Tables whose storage exists already."""
    embeddings = Embeddings.__new__(Embeddings)
    embeddings._use(storage, bounds_check)
    return embeddings
