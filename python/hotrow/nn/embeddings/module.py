"""`hotrow.Embeddings` as a torch module. Backward only records the gradient; rows change when the optimizer steps."""

import dataclasses
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from hotrow.arrays import Array
from hotrow.backend import tensor_device
from hotrow.coercion import read_ids
from hotrow.nn.embeddings.anchor import Anchor, store_weights
from hotrow.nn.embeddings.anchored import Anchored
from hotrow.nn.embeddings.from_torch import describe
from hotrow.nn.embeddings.lookup import look_up
from hotrow.nn.embeddings.optimizer import GroupKey, TableOptimizer
from hotrow.nn.embeddings.pending import PendingGradient
from hotrow.nn.embeddings.whole_table import whole_table
from hotrow.spec import Optimizer, Query, Table, check_setting
from hotrow.store import Ids, local_path
from hotrow.tables import embeddings
from hotrow.tables.batch import Batch
from hotrow.tables.by_name import results_by_name
from hotrow.tables.embeddings import Path, TableName
from hotrow.tables.pipeline import Item
from hotrow.tables.storage.protocol import Stats


class Embeddings(Anchored):
    """Embedding tables as a torch module, whose lookups are differentiable.

    The backward pass only records the gradient. The rows change when you call `step()` on the attribute `optimizer`, a
    `torch.optim.Optimizer` that you step beside the model's other ones. Or give the tables to one of those with
    `attach_tables`. The attribute is None for tables that were made without an optimizer. The parameter `anchor` stands
    for all the tables, so that torch's tools can clip, scale and freeze them.

    The module also has every method and property of `hotrow.Embeddings`.

    Args:
        tables: A `Table` that describes each table. Or a `hotrow.Embeddings` to wrap, which keeps its own optimizer and
            options.
        optimizer: One of hotrow's optimizers, such as `hotrow.RowwiseAdagrad`.
        **options: The keyword arguments of `hotrow.Embeddings`, such as `path` and `cache_bytes`.

    Raises:
        RuntimeError: During training, if other optimizers keep stepping while the tables' does not. Also if the tables
            are trained under `DistributedDataParallel`, which needs `ShardedEmbeddings`.

    Examples:
        >>> emb = hr.nn.Embeddings([hr.Table("item", 1000, 2, init_range=0)], hr.SGD(lr=0.5))
        >>> emb(hr.Batch.from_dict({"item": [3, 7]})).sum().backward()
        >>> emb.optimizer.step()
        >>> emb.read_rows("item", [7]).tolist()
        [[-0.5, -0.5]]
    """

    anchor: Anchor
    _anchor_name = "anchor"
    _sharded = False

    def __init__(
        self, tables: Iterable[Table] | embeddings.Embeddings, optimizer: Optimizer | None = None, **options: Any
    ) -> None:
        super().__init__()
        if not isinstance(tables, embeddings.Embeddings):
            tables = embeddings.Embeddings(tables, optimizer, **options)
        elif optimizer or options:
            raise TypeError("tables that exist already keep their own optimizer and options")
        self._embeddings = tables
        pending = PendingGradient(tables, None, self._sharded)
        self._anchor_to(Anchor(pending, any(tables._layout.trains) and not tables.read_only))
        self.optimizer: Any = TableOptimizer(pending) if tables._layout.has_optimizer else None
        # An empty parameter for each further group, since torch.distributed.checkpoint tells groups apart by theirs.
        for group in range(1, len(self.optimizer.param_groups) if self.optimizer else 0):
            self.register_parameter(f"group{group}", GroupKey(torch.empty(0, device=self._handle.device), False))

    @classmethod
    def open(cls, path: Path, **options: Any) -> "Embeddings":
        """Opens the tables at `path` as a module. The arguments are those of `hotrow.Embeddings.open`."""
        return cls(embeddings.Embeddings.open(path, **options))

    @classmethod
    def follow(cls, url: Path, **options: Any) -> "Embeddings":
        """Returns a replica as a module, never sharded. The arguments are those of `hotrow.Embeddings.follow`."""
        return Embeddings(embeddings.Embeddings.follow(url, **options))

    @classmethod
    def from_torch(
        cls,
        modules: Any,
        optimizer: Optimizer | None = None,
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        **options: Any,
    ) -> "Embeddings":
        """Makes tables with a copy of the weights of `nn.Embedding` and `nn.EmbeddingBag` modules.

        Modules with a tied weight share one table. `optimizer` and `options` are as for the constructor.

        Args:
            modules: A mapping or a `ModuleDict`, whose keys name the tables. Modules in a list, or one alone, are named
                "0", "1" and so on.
            features: Maps a module's name to the features that read it. By default a module has one feature, of its own
                name.

        Raises:
            ValueError: A table would not behave as the module does, such as one with `max_norm` or a forward hook. The
                message gives the reason.
            FileExistsError: The `path` is not empty.
        """
        weights = describe(modules, {} if features is None else features)
        if (path := options.get("path")) is not None and os.path.isdir(path := local_path(path)) and os.listdir(path):
            raise FileExistsError(f"{path} is not empty, and from_torch would overwrite its rows; use open(path)")
        if options.get("read_only"):
            raise ValueError("from_torch writes the rows, so the tables cannot be read_only; leave out the optimizer")
        devices = {weight.device for weight in weights.values()}
        module = cls(weights, optimizer, **({"device": devices.pop()} if len(devices) == 1 else {}) | options)
        store_weights(module._embeddings, {number: weight.detach() for number, weight in enumerate(weights.values())})
        return module

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._embeddings.tables

    @property
    def device(self) -> str:
        return self._embeddings.device

    @property
    def read_only(self) -> bool:
        return self._embeddings.read_only

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"] if self._embeddings._layout.optimizer else self._embeddings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._embeddings.lr = check_setting("lr", value)
        if self.optimizer:
            self._schedule(None, value)

    @property
    def time(self) -> int | float | None:
        return self._embeddings.time

    @property
    def version(self) -> int | None:
        return self._embeddings.version

    @property
    def extra(self) -> bytes | None:
        return self._embeddings.extra

    def get_lr(self, table: TableName) -> float:
        return self._at_current_rate().get_lr(table)

    def set_lr(self, table: TableName, value: float) -> None:
        self._embeddings.set_lr(table, value)
        self._schedule(self._embeddings._layout.table_number(table), value)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Looks up a batch as `hotrow.Embeddings.lookup` does, and returns a differentiable tensor.

        Calling the module does this, and so does its method `lookup`.
        """
        if is_dynamo_compiling():
            return self._handle.lookup(self._pending, self._embeddings._resolver.batch(batch), True)
        batch, query = self._embeddings._resolve(batch, True)
        return self._read(query, batch._weights, True)

    lookup = forward

    def lookup_features(self, batch: Batch) -> dict[str, Any]:
        """Looks up each feature as `hotrow.Embeddings.lookup_features` does, and returns differentiable tensors."""
        if is_dynamo_compiling():
            return self._handle.lookup(self._pending, self._embeddings._resolver.batch(batch), False)
        batch, query = self._embeddings._resolve(batch, False)
        return results_by_name(self._embeddings._resolver, batch, query, self._read(query, batch._weights, False))

    def rows(self, table: TableName, ids: Any = None) -> torch.Tensor:
        """Returns the rows of `ids`, or all the rows of the table, as a differentiable tensor.

        Use it for tied weights, such as an output layer that scores the items by their embeddings. The gradient joins
        that of the lookups in the same step, and later steps do not change the tensor.

        The result has the shape of `ids` with an axis of `dim` added. Without `ids` it may share the table's memory
        while gradients are recorded, so clone it before you write to it.
        """
        if is_dynamo_compiling():
            return self._handle.rows(self._pending, table, ids)
        if ids is None:
            with self._embeddings._storage.ranks.failing_together():
                number = self._embeddings._layout.table_number(table)
            return whole_table(self._pending, self._own_anchor() if self._pending.is_recording() else None, number)
        if getattr(ids, "ndim", 1) == 1:
            return self._read(self._embeddings._resolve_rows(table, ids), None, True)
        ids, _ = read_ids("ids", ids)
        flat = self.rows(table, ids.reshape(-1))
        return flat.view(*ids.shape, flat.shape[1])

    def read_rows(self, table: TableName, ids: Any) -> torch.Tensor:
        """Returns the rows of some ids, as a float32 tensor `[len(ids), dim]`. Unlike `rows`, it has no gradient."""
        return torch.as_tensor(self._embeddings.read_rows(table, ids), device=tensor_device(self.device))

    def stats(self) -> Stats:
        pending_bytes = self.optimizer.pending_bytes() if self.optimizer else 0
        return dataclasses.replace(self._embeddings.stats(), pending_bytes=pending_bytes)

    # The rest of `hotrow.Embeddings`, which describes them.

    def update(self, batch: Batch, grad: Array | Mapping[str, Array]) -> None:
        self._at_current_rate().update(batch, grad)

    def write_rows(self, table: TableName, ids: Any, values: Array) -> None:
        self._embeddings.write_rows(table, ids, values)

    def delete_rows(self, table: TableName, ids: Any) -> None:
        self._embeddings.delete_rows(table, ids)

    def contains(self, table: TableName, ids: Any) -> torch.Tensor:
        return torch.as_tensor(self._embeddings.contains(table, ids))

    def scan(self, table: TableName) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((torch.from_numpy(ids), torch.from_numpy(rows)) for ids, rows in self._embeddings.scan(table))

    def advance(self, time: int | float) -> dict[str, int]:
        return self._embeddings.advance(time)

    def compact(self) -> None:
        self._at_current_rate().compact()

    def prefetch(self, batch: Batch) -> None:
        self._embeddings.prefetch(batch)

    def pipeline(
        self, loader: Iterable[Item], key: Callable[[Item], Any] | None = None, depth: int = 2
    ) -> Generator[Item, None, None]:
        return self._embeddings.pipeline(loader, key, depth)

    def checkpoint(self, extra: bytes | None = None, *, keep: bool = False) -> int:
        return self._at_current_rate().checkpoint(extra, keep=keep)

    def checkpoints(self) -> list[int]:
        return self._embeddings.checkpoints()

    def release(self, id: int) -> None:
        self._embeddings.release(id)

    def restore(self, id: int | None = None) -> bytes | None:
        extra = self._at_current_rate().restore(id)
        self._drop_gradients()
        return extra

    def restore_from(self, path: Path, id: int | None = None) -> bytes | None:
        extra = self._embeddings.restore_from(path, id)
        self._drop_gradients()
        return extra

    def save(self, directory: Path) -> None:
        self._at_current_rate().save(directory)

    def load(self, directory: Path, tables: Iterable[TableName] | None = None) -> None:
        self._embeddings.load(directory, tables)
        self._drop_gradients()

    def repair(self) -> dict[str, Ids]:
        return self._embeddings.repair()

    def quantize(self, dtype: str, path: Path | None = None) -> "Embeddings":
        return Embeddings(self._embeddings.quantize(dtype, path))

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
        options: dict[str, Any] = {"full": full, "take_over": take_over, "storage_options": storage_options}
        return self._embeddings.publish(url, extra, dtype=dtype, **options)

    def refresh(self) -> bool:
        return self._embeddings.refresh()

    def hold(self) -> AbstractContextManager[None]:
        return self._embeddings.hold()

    def top_k(self, table: TableName, queries: Array, k: int, *, exclude: Any = None) -> tuple[Array, Array]:
        return self._embeddings.top_k(table, queries, k, exclude=exclude)

    def export_weights(self, table: TableName, out: Array = None) -> Array:
        return self._embeddings.export_weights(table, out)

    def import_weights(self, table: TableName, weights: Array) -> None:
        self._embeddings.import_weights(table, weights)

    def export_safetensors(
        self, file: Path, names: Mapping[str, str] | None = None, *, written_only: bool = False
    ) -> None:
        self._embeddings.export_safetensors(file, names, written_only=written_only)

    def import_safetensors(self, file: Path, names: Mapping[str, str] | None = None) -> None:
        self._embeddings.import_safetensors(file, names)

    def close(self) -> None:
        self._at_current_rate().close()
        self._drop_gradients()

    def __enter__(self) -> "Embeddings":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._drop_gradients()
        self._at_current_rate().__exit__(kind, error, traceback)

    def extra_repr(self) -> str:
        return "\n".join(f"{table.name}: {table.rows} x {table.dim}" for table in self.tables)

    def _at_current_rate(self) -> embeddings.Embeddings:
        if self.optimizer:
            self.optimizer.pass_on_settings()
        return self._embeddings

    def _schedule(self, table: int | None, lr: float) -> None:
        self.optimizer.param_groups[group := self.optimizer.group_of(table)]["lr"] = lr
        self.optimizer.unscheduled[group].pop("lr", None)

    def _read(self, query: Query, weights: Array, joined: bool) -> Any:
        return look_up(
            self._pending, self._own_anchor() if self._pending.is_recording() else None, query, weights, joined
        )

    def _drop_gradients(self) -> None:
        """They belong to rows that are gone."""
        (self.optimizer or self).zero_grad()


def _share_docstrings() -> None:
    """So that `help` describes the methods and properties that the module only passes on."""
    for name, member in vars(Embeddings).items():
        if not name.startswith("_") and member.__doc__ is None and hasattr(embeddings.Embeddings, name):
            member.__doc__ = getattr(embeddings.Embeddings, name).__doc__


_share_docstrings()
