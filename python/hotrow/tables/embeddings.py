"""`hotrow.Embeddings`. Each method checks its arguments, and hands the work to a `Storage`."""

import operator
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_strided, is_tensor
from hotrow.backend import device_name
from hotrow.coercion import as_floats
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
from hotrow.tables.io.commits import on_all_rows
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
    """A set of embedding tables that are looked up, trained and saved together.

    By default the rows are plain arrays in memory. With a `path` they are on disk, behind a cache of rows, and may be
    far larger than memory. This class needs no torch; `hotrow.nn.Embeddings` is the same as a torch module.

    In the methods, `table` is a table's name, its position in `tables`, or the `Table` itself. TorchRec's
    `KeyedJaggedTensor` may stand for a `batch`.

    Args:
        tables: A `Table` that describes each table.
        optimizer: Trains the tables that have no optimizer of their own. Without any there is no `update`.
        path: A directory in which to keep the rows. If it has tables already, they are resumed, and you may add others.
        cache_bytes: The size of the row cache. With a `path` the default is an eighth of the memory, up to 1 GiB.
            Without a `path`, giving a size puts the rows in a store in host memory, behind such a cache.
        seed: Decides the first values of a row, together with its table's name and its id.
        bounds_check: What an id out of range does. With "fatal" it raises IndexError. With "ignore" it counts as -1,
            which means "no item". "warning" is the same with a warning.
        device: Where the plain arrays or the cache are: "cpu", or a GPU such as "cuda". On a GPU, lookups give tensors
            that are there too.
        read_only: Refuses every write. Many processes may read one `path` beside its single writer.

    Raises:
        ValueError: The tables differ from those at `path` in a way that would lose rows.
        OSError: The `path` has a writer already.

    Examples:
        >>> emb = hr.Embeddings([hr.Table("item", 1000, 4, init_range=0)], hr.SGD(lr=0.5))
        >>> batch = hr.Batch.from_dict({"item": [[1, 2], [2]]})
        >>> emb.lookup(batch).shape
        (2, 4)
        >>> emb.update(batch, np.ones((2, 4), np.float32))
        >>> emb.read_rows("item", [2]).tolist()
        [[-1.0, -1.0, -1.0, -1.0]]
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
        """Opens the tables at `path`, with the rows of their last commit.

        The directory says what the tables, their optimizers and their seed are. The other arguments and `options` are
        those of the constructor.

        Any number of processes may open the tables `read_only` beside one writer. Each keeps seeing the rows that it
        opened until it calls `refresh` or `restore`.

        Raises:
            FileNotFoundError: There are no tables at `path`.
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
        """Returns a replica: read-only tables with a copy of the newest version that `publish` wrote to `url`.

        The replica stays at that version until you call `refresh`. `cache_bytes`, `device` and `bounds_check` are as
        for the constructor.

        Args:
            url: A folder, or an fsspec URL such as "s3://bucket/model".
            path: A directory for the replica's own copy, so that after a restart it fetches only what it has missed. By
                default the copy is in memory.
            storage_options: Settings for the URL's fsspec driver.

        Raises:
            FileNotFoundError: Nothing has been published at `url`.
        """
        check_mode("bounds_check", bounds_check)
        cache_budget(cache_bytes)
        site, path = open_site(url, storage_options), None if path is None else local_path(path)
        replica = Replica(site, path, cache_bytes, device_name(device))
        (embeddings := over_storage(replica.copy, bounds_check))._replica = replica
        return embeddings

    @property
    def tables(self) -> tuple[Table, ...]:
        """The description of each table, in the order in which they were given."""
        return self._layout.tables

    @property
    def device(self) -> str:
        """Where the plain arrays or the cache are, such as "cpu" or "cuda:0"."""
        return self._layout.device

    @property
    def read_only(self) -> bool:
        """Whether these tables refuse writes, as replicas and quantized copies always do."""
        return self._storage.read_only

    @property
    def lr(self) -> float:
        """The learning rate of the shared optimizer. Assign to it to change the rate of later steps.

        For a table that has its own optimizer, use `get_lr` and `set_lr`.
        """
        return self._layout.lr

    @lr.setter
    def lr(self, value: float) -> None:
        if self._layout.own_optimizers and not self._layout.optimizer:
            raise ValueError("these tables share no optimizer; call set_lr(table, value) for each that has its own")
        self._layout.lr = value

    @property
    def time(self) -> int | float | None:
        """The time on the tables' clock, which `advance` sets. It is None before the first `advance`."""
        return self._storage.clock and self._storage.clock.time

    @property
    def version(self) -> int | None:
        """The number of a replica's version, or of the commit that read-only tables at a `path` are at.

        It is None for other tables, and for read-only ones that `restore` took to an earlier checkpoint.
        """
        return self._storage.position().version

    @property
    def extra(self) -> bytes | None:
        """The `extra` bytes that came with the current `version`, from `publish` or `checkpoint`, or else None."""
        return self._storage.position().extra()

    def get_lr(self, table: TableName) -> float:
        """Returns the learning rate of a table: that of its own optimizer if it has one, and otherwise `lr`."""
        return self._layout.own_lrs.get(self._layout.table_number(table), self.lr)

    def set_lr(self, table: TableName, value: float) -> None:
        """Sets the learning rate of a table that has its own optimizer.

        Raises:
            ValueError: The table has no optimizer of its own. Assign to `lr` instead.
        """
        if (number := self._layout.table_number(table)) not in self._layout.own_lrs:
            raise ValueError(f"table {self.tables[number].name!r} has no optimizer of its own; set lr instead")
        self._layout.own_lrs[number] = check_setting("lr", value)

    def lookup(self, batch: Batch) -> Array:
        """Reads the rows of a batch, and pools each bag into one vector.

        The batch must have every feature, for the same B samples. The result is a float32 array of the shape
        `[B, sum of the features' dims]`, with the features side by side in the order of the tables. An empty bag gives
        zeros.

        If no feature is pooled and all have the same dim, the result is `[ids, dim]`, with a row for each id. For a mix
        of pooled and unpooled features, use `lookup_features`.
        """
        batch, query = self._resolve(batch, True)
        return self._storage.lookup(query, example_array(batch._from_tensors), True, False)

    def lookup_features(self, batch: Batch) -> dict[str, Array]:
        """Reads the rows of a batch, and returns a dict with the result of each feature under its name.

        The batch may have any subset of the features, each with its own number B of samples. A pooled feature gives a
        float32 array `[B, dim]`. An unpooled one gives `(values, offsets)`, with a row of `values` for each id.
        """
        batch, query = self._resolve(batch, False)
        outputs = self._storage.lookup(query, example_array(batch._from_tensors), False, False)
        return results_by_name(self._resolver, batch, query, outputs)

    def update(self, batch: Batch, grad: Array | Mapping[str, Array]) -> None:
        """Takes one step of the optimizer on the rows of a batch.

        All the gradients of a row are summed, and the row then changes once.

        Args:
            batch: The batch that was looked up.
            grad: The gradient of what `lookup` returned, in the same shape. After `lookup_features`, pass a mapping
                with the gradient of each feature that you want to train.

        Raises:
            RuntimeError: The tables have no optimizer, or are read-only.
            FloatingPointError: A row's gradient, or its square, is not finite. No row has changed.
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
        """Starts to load the rows of a batch into the cache, and returns at once.

        The rows are loaded in the background, and locked in the cache for the batch's lookup and update. If a read
        fails, the error is raised when the batch is next used. For plain arrays this only checks the ids. `pipeline`
        makes these calls for you.
        """
        self._prefetch(batch)

    def pipeline(
        self, loader: Iterable[Item], key: Callable[[Item], Any] | None = None, depth: int = 2
    ) -> Generator[Item, None, None]:
        """Yields the items of a loader, while the rows of the next ones are being prefetched.

        An item's rows are unlocked at the latest when your loop moves on, or ends in any way. An error from the loader
        or in a batch is raised in its turn, after the items before it.

        Args:
            key: A function that picks the `Batch` out of an item. By default the item is the batch.
            depth: How many items are prefetched ahead of the current one.
        """
        if operator.index(depth) < 0:
            raise ValueError(f"depth must not be negative, and is {depth}")
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function from an item to its batch, not {type(key).__name__}")
        pick: Callable[[Item], Any] = key or (lambda item: item)
        return prefetched(iter(loader), lambda item: self._prefetch(pick(item)), self._storage.unlock, depth)

    def read_rows(self, table: TableName, ids: Any) -> Array:
        """Returns the rows of some ids, as a float32 array `[len(ids), dim]`."""
        return self._storage.lookup(self._resolve_rows(table, ids), example_array(is_tensor(ids)), True, False)

    def write_rows(self, table: TableName, ids: Any, values: Array) -> None:
        """Sets the rows of some ids to `values`, which has the shape `[len(ids), dim]`.

        The values are rounded to the table's dtype. If an id occurs more than once, its last row counts. The rows keep
        their optimizer state.
        """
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
        """Removes the rows of some ids, with their optimizer state, and forgets how often the ids were seen.

        The ids then read as if they had never been trained. An id without a row is no error. The rows' bytes may stay
        in the files until `compact`.
        """
        query = self._resolve_rows(table, ids)
        with on_all_rows(self._storage, "delete_rows()", commits=True) as storage:
            storage.require_writable()
            storage.delete(query.features.item(0), (given := to_host(query.indices))[given >= 0])

    def contains(self, table: TableName, ids: Any) -> Array:
        """Returns a bool array that says for each id whether it has a row.

        A row exists once it has been updated or written, and until it is removed. Plain arrays keep no list of rows, so
        there a row exists if it differs from its first value or has optimizer state.
        """
        query = self._resolve_rows(table, ids)
        found = (given := to_host(query.indices)) >= 0
        with on_all_rows(self._storage, "contains()") as storage:
            found[found.copy()] = storage.contains(query.features.item(0), given[found])
        return beside(found, ids)

    def scan(self, table: TableName) -> Iterator[tuple[Ids, Array]]:
        """Yields all the rows that exist in a table, as pairs `(ids, rows)` of a few megabytes each.

        The rows are float32, and come in no particular order. Your loop may change the tables: each row that exists
        throughout comes exactly once. With sharded tables, a rank gets the rows that it holds.
        """
        number, layout = self._layout.table_number(table), self._layout
        with self._storage.exclusive():
            chunks = self._storage.existing(number)
        return ((chunk.ids, decode(layout, number, chunk.records)) for chunk in chunks)

    def advance(self, time: int | float) -> dict[str, int]:
        """Sets the tables' clock, removes old rows, and returns how many it removed, by table name.

        It first removes the rows that are older than their table's `expire_after`, and then the oldest beyond its
        `max_rows`. Updates and writes stamp their rows with the clock. Rows from before the first call take that call's
        time.

        Args:
            time: The time now, in any unit that you like, such as days or steps.

        Raises:
            ValueError: `time` is earlier than the clock.
        """
        with on_all_rows(self._storage, "advance()", commits=True) as storage:
            storage.require_writable()
            time = max(storage.ranks.gather("advance()", lambda: check_time(time)))
            if storage.clock and time < storage.clock.time:
                raise ValueError(f"the clock is at {storage.clock.time}, and cannot go back to {time}")
            return {table.name: rows for table, rows in zip(self.tables, storage.advance(time), strict=True)}

    def compact(self) -> None:
        """Commits the current rows, and rewrites the files so that nothing remains of removed rows or older values.

        Kept checkpoints still have their own files. To erase a row for good, make a new checkpoint afterwards and
        `release` the earlier ones.

        Raises:
            RuntimeError: Tables with a `path` were restored and not written since, so this would replace their later
                rows. Call `checkpoint` first if that is what you want.
        """
        commits.compact(self._storage)

    def stats(self) -> Stats:
        """Returns the counters of the cache and the store, as the attributes of one object.

        Counts, such as `hits`, `misses` and `bytes_read`, run from when the tables were opened, and give the
        `hit_rate`. Sizes, such as `rows_stored` and `bytes_held`, are those of now. Plain arrays have only `bytes_held`
        and `pending_bytes`.
        """
        return self._storage.stats()

    def checkpoint(self, extra: bytes | None = None, *, keep: bool = False) -> int:
        """Commits the rows, their optimizer state and the step counts, and returns an id that `restore` takes.

        With a `path`, a checkpoint is atomic and outlasts a crash. Without one, it lasts only as long as this object.

        Args:
            extra: Bytes of your own that belong with these rows, such as the dense weights and the position in the
                data. They are committed in the same step.
            keep: Keeps this checkpoint until you `release` it. Otherwise only the last two are kept.
        """
        return commits.checkpoint(self._storage, extra, keep)

    def restore(self, id: int | None = None) -> bytes | None:
        """Goes back to a checkpoint, by default the last one, and returns its `extra` bytes.

        Going back is committed only by the next checkpoint or write. Until then the directory still opens with the rows
        that it had, so looking at an earlier checkpoint destroys nothing. Steps that are not committed yet are
        committed first if you give an `id`, and dropped if you do not.

        Raises:
            ValueError: There is no such checkpoint.
        """
        return commits.restore(self._storage, id)

    def checkpoints(self) -> list[int]:
        """Returns the ids of the kept checkpoints, oldest first.

        It warns if the `path` has no checkpoint but has rows from an earlier run, since training would not start
        afresh.
        """
        ids, storage = self._storage.checkpoints(), self._storage
        if not ids and storage.durable and storage.standing is Standing.COMMITTED and storage.stats().rows_stored:
            warnings.warn(f"{storage.path} has no checkpoint, but has rows from an earlier run", stacklevel=2)
        return ids

    def release(self, id: int) -> None:
        """Forgets a checkpoint, and frees the space that only it needed.

        Raises:
            ValueError: No kept checkpoint has this id.
        """
        with on_all_rows(self._storage, "release()", commits=True) as storage:
            storage.release(id)

    def close(self) -> None:
        """Commits the current rows, and lets go of the files. If it raises, the tables are still open.

        Rows that were restored and not written since are not committed. Leaving a `with` block closes the tables too,
        and the end of the program commits their training. Neither commits after an exception, since the rows may then
        be from the middle of a step.
        """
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
        """Writes a self-contained copy of the tables to a directory, for `load` or `open`.

        The copy has the rows and their optimizer state, but no checkpoints. It replaces an earlier copy of the same
        tables atomically.

        Raises:
            FileExistsError: The directory is the `path` of some tables, and not just a copy.
            FileNotFoundError: It has other files, and no tables.
            ValueError: It has a copy of other tables.
        """
        with on_all_rows(self._storage, "save()") as storage:
            write_copy(
                storage, local_path(directory), self._layout, storage.history(), storage.scan(only_existing=True)
            )

    def load(self, directory: Path, tables: Iterable[TableName] | None = None) -> None:
        """Replaces the rows, optimizer state, step counts, seed and clock by those of other tables.

        Args:
            directory: A copy that `save` wrote, or the `path` of other tables.
            tables: Takes only these tables, and leaves the others, the seed and the clock as they are. The rows count
                as written now. Their optimizer state comes along only where the kind of optimizer is the same.

        Raises:
            ValueError: The tables in `directory` do not fit these, such as in their names, dims or dtypes.
        """
        with self._storage.ranks.failing_together():
            names = [tables] if isinstance(tables, str | int | Table) else tables
            numbers = None if names is None else sorted(set(map(self._layout.table_number, names)))
        if any(its != numbers for its in self._storage.ranks.gather("load()", lambda: numbers)):
            raise ValueError("every rank must give load() the same tables")
        commits.load(self._storage, "load()", directory, numbers, False, None)

    def restore_from(self, path: Path, id: int | None = None) -> bytes | None:
        """Loads a checkpoint of the tables at another `path`, by default their last, and returns its `extra` bytes.

        Raises:
            ValueError: There is no such checkpoint, or those tables do not fit these, as for `load`.
        """
        with self._storage.ranks.failing_together():
            is_own = os.path.realpath(local_path(path)) == self._storage.path
        return self.restore(id) if is_own else commits.load(self._storage, "restore_from()", path, None, True, id)

    def repair(self) -> dict[str, Ids]:
        """Reads every stored row, resets those that are damaged, and returns their ids by table name.

        A damaged row goes back to its first value, unless the cache has a newer one. The next checkpoint makes the
        repair durable.
        """
        self._storage.require_writable()
        with self._storage.exclusive(afresh=True):
            return {self.tables[table].name: ids for table, ids in self._storage.repair().items()}

    def quantize(self, dtype: str, path: Path | None = None) -> "Embeddings":
        """Returns a smaller, read-only copy of the tables for serving, without optimizer state.

        Args:
            dtype: "int8" and "int4" store each row as codes of that size, with a scale and a bias. "bfloat16" and
                "float16" round it.
            path: A directory for the copy, where `open` finds it again and only the rows that exist take space. By
                default the copy is in memory.

        Raises:
            ValueError: A row is not finite, or is too large for `dtype`.
        """
        with on_all_rows(self._storage, "quantize()") as storage:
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
        """Writes the current rows as the next version for servers that `follow` the `url`, and returns its number.

        Usually only the rows that have changed since the last version are written. Servers see all of a version or none
        of it. A version has no optimizer state, so it does not replace a checkpoint.

        Args:
            url: A folder, or an fsspec URL such as "s3://bucket/model".
            extra: Up to 2 GiB of your own bytes that belong with these rows, such as the dense weights.
            dtype: Converts the rows as `quantize` would. By default each table keeps its own dtype.
            full: Writes all rows, whether or not they have changed.
            take_over: Publishes even where other tables have published, and replaces their model.
            storage_options: Settings for the URL's fsspec driver.

        Raises:
            FileExistsError: Other tables have published at `url`, and `take_over` is False.
        """
        with (storage := self._storage).ranks.failing_together():
            site, layout = open_site(url, storage_options), served_layout(self._layout, dtype)
            if len((extra := commits.as_extra(extra)) or b"") > LARGEST_EXTRA:
                raise ValueError(f"extra may have at most {LARGEST_EXTRA:,} bytes")
            publisher = _publishers.get(self) or _publishers.setdefault(self, Publisher(storage))
        return publisher.publish(storage, site, layout, extra, bool(full), bool(take_over))

    def refresh(self) -> bool:
        """Moves read-only tables to the newest rows, and returns whether they moved.

        A replica moves to the newest published version. Tables that were opened `read_only` move to their writer's last
        commit. Other threads may go on with their lookups meanwhile.

        Raises:
            RuntimeError: The tables are writable, or this thread is inside `hold`.
            ValueError: The replica's URL has another publication now. Call `follow` again.
        """
        if not self.read_only:
            raise RuntimeError("only a replica, or tables that were opened with read_only=True, can be refreshed")
        if self._replica:
            return self._replica.refresh(lambda copy: self._use(copy, self._resolver.bounds_check))
        with self._storage.hold.moving():
            return self._storage.refresh()

    def hold(self) -> AbstractContextManager[None]:
        """Returns a context manager, inside which the rows, `version` and `extra` stay those of one version.

        Put `with emb.hold():` around a request that makes several calls. Any number of threads may hold at once. A
        `refresh` waits until they are done, so keep the block short.
        """
        return self._storage.hold.holding()

    def top_k(self, table: TableName, queries: Array, k: int, *, exclude: Any = None) -> tuple[Array, Array]:
        """Finds the `k` rows of a table that have the largest dot product with each query.

        It returns `(scores, ids)`, and takes `queries` and `exclude`, as `hotrow.top_k` does. Only rows that exist are
        found, and the scores have no gradient. Each call reads the whole table, so search for many queries at once.
        """
        with self._storage.ranks.failing_together():
            queries = self._resolver.reachable("queries", queries)
            search = Search(self._layout, self._layout.table_number(table), queries, k, exclude)
        return search.run(self._storage)

    def export_weights(self, table: TableName, out: Array = None) -> Array:
        """Returns all the rows of a table, as a float32 array `[rows, dim]`.

        Args:
            out: An array to fill in place of a new one, such as the weight of an `nn.EmbeddingBag`.
        """
        with on_all_rows(self._storage, "export_weights()") as storage:
            return import_export.export_weights(storage, self._layout.table_number(table), out)

    def import_weights(self, table: TableName, weights: Array) -> None:
        """Sets all the rows of a table, and starts its optimizer afresh.

        `weights` has the shape `[rows, dim]`, and may be the weight of an `nn.EmbeddingBag`.
        """
        with on_all_rows(self._storage, "import_weights()") as storage:
            import_export.import_weights(storage, self._layout.table_number(table), weights)

    def export_safetensors(
        self, file: Path, names: Mapping[str, str] | None = None, *, written_only: bool = False
    ) -> None:
        """Writes the tables' weights to a safetensors file, a few megabytes at a time.

        Args:
            names: Maps the names of the tables that you want to their keys in the file. By default every table is
                written, under the key `<table>.weight`.
            written_only: Leaves out the rows that a store never had to write, and adds a tensor `<key>.ids` with the
                ids of the others. Use it for hashed tables, in which most ids have no row.
        """
        with on_all_rows(self._storage, "export_safetensors()") as storage:
            import_export.export_safetensors(storage, local_path(file), names, written_only)

    def import_safetensors(self, file: Path, names: Mapping[str, str] | None = None) -> None:
        """Sets rows from a safetensors file, such as one that `export_safetensors` wrote.

        `names` is as for that method. The imported rows start their optimizer afresh, and the file's other tensors are
        ignored.
        """
        with on_all_rows(self._storage, "import_safetensors()") as storage:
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
