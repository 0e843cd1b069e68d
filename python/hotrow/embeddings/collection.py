"""`hotrow.Embeddings`. Each method makes a checked query, and has the placement run a back-end function on its rows."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from hotrow.arrays import Array, as_floats, check_strided, is_tensor
from hotrow.embeddings import copies
from hotrow.embeddings.batch import Batch
from hotrow.embeddings.bounds import check_mode
from hotrow.embeddings.cached import CachedPlacement
from hotrow.embeddings.gradient import Gradient
from hotrow.embeddings.kinds import at_rest, beside
from hotrow.embeddings.layout import UNPOOLED, Layout, device_name
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.optimizers import Optimizer, check_setting
from hotrow.embeddings.persistence import Persistence
from hotrow.embeddings.pipeline import Pipelining
from hotrow.embeddings.placement import Access, Stats
from hotrow.embeddings.quantize import quantize
from hotrow.embeddings.query import Query
from hotrow.embeddings.resolver import Resolver, check_shape, feature_offsets, feature_shape
from hotrow.embeddings.table import Table


@cache
def example_array(tensor: bool) -> Array:
    """Tells a back end which kind of array to return."""
    return sys.modules["torch"].empty(0, device="cpu") if tensor else np.empty(0)


class Embeddings(Persistence, Pipelining):
    """Embedding tables that are looked up and updated together.

    They are plain arrays by default. With `path` they live on disk behind a row cache of `cache_bytes`; with
    `cache_bytes` alone, in a store in host memory. A row's first value depends on `seed`, its table's name and its id.
    A bad id raises IndexError when `bounds_check` is "fatal", and counts as -1 when it is "warning" or "ignore".
    With `device="cuda"` the arrays or the cache are on that GPU, and so are the tensors that lookups give.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        seed: int = 0,
        bounds_check: str = "fatal",
        device: Any = "cpu",
        read_only: bool = False,
    ) -> None:
        self._layout = Layout(tables, optimizer, seed, device)
        self._resolver = Resolver(self._layout, check_mode("bounds_check", bounds_check))
        self.lr = optimizer.lr if optimizer else 0.0
        self.read_only = read_only
        self._placement = self._place(path, cache_bytes)
        self._finish_unless_closed()

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._layout.tables

    @property
    def device(self) -> str:
        return self._layout.device

    def lookup(self, batch: Batch) -> Array:
        """float32 [B, sum of dims], the features side by side; or [ids, dim] when every pooling is None."""
        query = self._query(batch := self._resolver.batch(batch))
        self._resolver.joined_shape(batch, query)
        return self._read(query, batch._from_tensors, True, False)

    def lookup_features(self, batch: Batch) -> dict[str, Array]:
        """For each feature of the batch, [B, dim], or (values, offsets) if it is unpooled. Each has its own B."""
        query = self._query(batch := self._resolver.batch(batch))
        outputs = self._read(query, batch._from_tensors, False, False)
        return self._by_name(batch, query, outputs)

    def update(self, batch: Batch, grad: Array | Mapping[str, Array]) -> None:
        """One step at `self.lr`: each row's gradients are summed, and then applied once.

        `grad` is the gradient of what `lookup` returned, or a mapping with those of some of `lookup_features`' values.
        """
        self._refuse_if_read_only()
        if self._layout.optimizer is None:
            raise RuntimeError("these tables have no optimizer; pass one, such as hotrow.RowwiseAdagrad(lr=0.05)")
        query = self._query(batch := self._resolver.batch(batch))
        if isinstance(grad, Mapping):
            self._apply(self._gradient_by_name(batch, query, grad))
            self._placement.release(query)
        else:
            check_shape("grad", self._resolver.reachable("grad", grad), self._resolver.joined_shape(batch, query))
            self._apply(Gradient(query, grad))

    def prefetch(self, batch: Batch) -> None:
        """Returns at once, and loads and locks the batch's rows in the background. In memory it only checks the ids."""
        self._placement.prefetch(self._query(batch))

    def read_rows(self, table: str | int | Table, ids: Any) -> Array:
        """float32 [len(ids), dim]."""
        return self._read(self._resolver.rows_query(table, ids), is_tensor(ids), True, False)

    def write_rows(self, table: str | int | Table, ids: Any, values: Array) -> None:
        """Sets rows, rounding to the table's dtype; the last of a repeated id wins. The optimizer's state stays."""
        self._refuse_if_read_only()
        query = self._resolver.rows_query(table, ids)
        shape = len(query.indices), self.tables[query.features.item(0)].dim
        check_strided("values", values := as_floats("values", values))
        check_shape("values", self._resolver.reachable("values", values), shape)
        self._write(query, at_rest(values.float()) if is_tensor(values) else values.astype(np.float32, copy=False))

    def quantize(self, dtype: str, path: str | os.PathLike[str] | None = None) -> "Embeddings":
        """A read-only copy for serving, with "int8" or "int4" codes and a scale and a bias for each row,
        or rounded to "bfloat16" or "float16".

        It is in memory, or with `path` on disk, where `open` finds it again and only rows ever written take space.
        """
        return quantize(self, dtype, path)

    def stats(self) -> Stats:
        return self._placement.stats()

    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self._placement, MemoryPlacement):
            raise TypeError("tables in a store cannot be copied or pickled; use save(directory) and load(directory)")
        return self.__dict__

    def __repr__(self) -> str:
        return f"Embeddings({[table.name for table in self.tables]}, {self._layout.optimizer})"

    def _query(self, batch: Batch) -> Query:
        return self._resolver.query(batch)

    def _move(self, device: Any) -> None:
        """Takes the arrays, or the cache, to another device. If there is no room, they stay where they are."""
        if device_name(device) == self.device:
            return
        old, layout = self._placement, Layout(self.tables, self._layout.optimizer, self._layout.seed, device)
        new: MemoryPlacement | CachedPlacement
        with old.writing():
            if isinstance(old, MemoryPlacement):
                new = MemoryPlacement(layout)
                copies.fill_memory(layout, new, self._chunks())
            else:
                old.flush()
                new = CachedPlacement(layout, old.store, old.cache_bytes)
                new.standing = old.standing
                old.close()
            new.steps[:] = old.steps
            self._layout, self._resolver, self._placement = layout, Resolver(layout, self._resolver.bounds_check), new
            self._finish_unless_closed()

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        """The same rule, with other settings."""
        self._layout.optimizer = optimizer

    def _refuse_if_read_only(self) -> None:
        if self.read_only:
            raise RuntimeError("these tables are read-only")

    def _read(self, query: Query, tensors: bool, joined: bool, keep: bool) -> Array:
        work = partial(self._layout.backend.lookup_rows, query, example_array(tensors), joined)
        return self._placement.visit(query, Access.READ_AND_KEEP if keep else Access.READ, work)

    def _by_name(self, batch: Batch, query: Query, outputs: Iterable[Array]) -> dict[str, Array]:
        named = {}
        for number, (feature, output) in enumerate(zip(self._resolver.features_of(batch), outputs, strict=True)):
            if feature.pooling == UNPOOLED:
                output = output, beside(feature_offsets(query, number), output)
            named[feature.name] = output
        return named

    def _gradient_by_name(self, batch: Batch, query: Query, grads: Mapping[str, Array]) -> Gradient:
        names = [feature.name for feature in self._resolver.features_of(batch)]
        if unknown := grads.keys() - names:
            raise ValueError(f"grad has the features {sorted(unknown, key=str)}, which the batch lacks")
        values = [grad[0] if isinstance(grad, tuple) and grad else grad for grad in map(grads.get, names)]
        for number, value in enumerate(values):
            if value is not None:
                name = f"grad[{names[number]!r}]"
                check_shape(name, self._resolver.reachable(name, value), feature_shape(query, number))
        return Gradient.of_features(query, values)

    def _apply(self, gradient: Gradient) -> None:
        query, lr = gradient.query, check_setting("lr", self.lr)
        work = partial(
            self._layout.backend.update_rows, query, gradient.values, gradient.scale, lr, self._placement.steps
        )
        self._placement.visit(query, Access.WRITE, lambda rows: work(rows, False))
        query.forget_groups()

    def _write(self, query: Query, values: Array) -> None:
        self._placement.visit(query, Access.SET, partial(self._layout.backend.write_rows, query, values))

    def _read_records(self, table: int, ids: Array) -> Array:
        query = self._resolver.rows_query(table, ids)
        return self._placement.visit(query, Access.READ, partial(self._layout.backend.read_records, query))

    def _write_records(self, table: int, ids: Array, records: Array) -> None:
        shape = len(ids), self._layout.record_bytes[table]
        if records.dtype != np.uint8 or records.shape != shape:
            raise ValueError(f"records must be uint8 {list(shape)}, not {records.dtype} {list(records.shape)}")
        self._write(self._resolver.rows_query(table, ids), records)
