"""`hotrow.Embeddings` over all ranks. Whatever one rank's arguments raise is raised on all, before any row changes."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.embeddings.batch import Batch
from hotrow.embeddings.gradient import Gradient
from hotrow.embeddings.kinds import to_host
from hotrow.embeddings.optimizers import Optimizer, check_setting
from hotrow.embeddings.pipeline import Item, Pipelining
from hotrow.embeddings.query import Query
from hotrow.embeddings.table import Table
from hotrow.nn.sharded.channel import Channel, Lines
from hotrow.nn.sharded.durable import DurableShards
from hotrow.nn.sharded.router import Router, Served


def has_trained_weights(batch: Batch) -> bool:
    return getattr(batch._weights, "requires_grad", False)


class ShardedTables(DurableShards):
    def __init__(
        self,
        tables: Iterable[Table],
        optimizer: Optimizer | None,
        *,
        lines: Lines,
        channel: Channel,
        channel_ahead: Channel,
        **options: Any,
    ) -> None:
        super().__init__(tables, optimizer, channel, **options)
        self._router = Router(self._layout, self._share, self._own, lines, (channel, channel_ahead))

    def _move(self, device: Any) -> None:
        raise ValueError(f"sharded tables cannot move from {self.device} to {device}; pass device= when making them")

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        super()._set_optimizer(optimizer)
        self._own._set_optimizer(optimizer)

    def lookup(self, batch: Batch) -> Array:
        with self._channel.failing_together():
            return super().lookup(batch)

    def lookup_features(self, batch: Batch) -> dict[str, Array]:
        with self._channel.failing_together():
            return super().lookup_features(batch)

    def update(self, batch: Batch, grad: Array | Mapping[str, Array]) -> None:
        """Collective. One step with the mean of the ranks' gradients."""
        with self._channel.failing_together():
            super().update(batch, grad)

    def prefetch(self, batch: Batch) -> None:
        """Collective. Returns at once, while the ids go to their owners, who load and lock their rows.

        A batch with a bad id asks for nothing here, and raises on every rank when it is looked up.
        """
        query, plain_rows = self._router.nothing(), False
        with suppress(IndexError, ValueError, TypeError):
            batch = self._resolver.batch(batch)
            query, plain_rows = self._query(batch), has_trained_weights(batch)
        self._router.prefetch(query, plain_rows)

    def pipeline(
        self, loader: Iterable[Item], key: Callable[[Item], Any] | None = None, depth: int = 2
    ) -> Generator[Item, None, None]:
        """Collective: every rank's loader must give as many items. Yields them, prefetching `depth` ahead."""
        return _BatchPipeline(self).pipeline(loader, key, depth)

    def read_rows(self, table: str | int | Table, ids: Any) -> Array:
        """Collective; each rank asks for the rows that it wants."""
        with self._channel.failing_together():
            return super().read_rows(table, ids)

    def export_weights(self, table: str | int | Table, out: Array = None) -> Array:
        """Collective; every rank names the same table, and gets all of it."""
        with self._channel.failing_together():
            self._channel.meet(f"export_weights({self._layout.table_number(table)})")
            return super().export_weights(table, out)

    def write_rows(self, table: str | int | Table, ids: Any, values: Array) -> None:
        """Collective; each rank gives the rows that it wants written. Where several give one, the lowest rank wins."""
        with self._channel.failing_together():
            super().write_rows(table, ids, values)

    def __repr__(self) -> str:
        return "Sharded" + super().__repr__()

    def _read(self, query: Query, tensors: bool, joined: bool, keep: bool) -> Array:
        return self._router.lookup(query, keep).outputs(tensors, joined)

    def _apply(self, gradient: Gradient) -> None:
        check_setting("lr", self.lr)
        delivered = gradient if isinstance(gradient.query, Served) else self._router.deliver("update()", gradient)
        assert delivered is not None and isinstance(delivered.query, Served)
        mean = Gradient(delivered.query.own, delivered.values, delivered.scale / self._share.ranks)
        if self._placement.store is None:
            self._own._apply(mean)
        else:
            with self._channel.together("an update"):  # the disk may fail
                self._own._apply(mean)

    def _write(self, query: Query, values: Array) -> None:
        table, ids, values = query.features.item(0), query.indices, to_host(values)
        owners = np.where(ids < 0, -1, self._share.owners(table, ids))
        call, parts = f"write_rows({table})", [owners == rank for rank in range(self._share.ranks)]
        own_ids, own_values = (
            np.concatenate(self._channel.deal(call, [array[part] for part in parts])[::-1]).view(array.dtype)
            for array in (ids, values)
        )
        with self._channel.together(call):
            self._own._write(self._own._resolver.rows_query(table, own_ids), own_values.reshape(-1, values.shape[1]))


class _BatchPipeline(Pipelining):
    """Passes batches on unchecked, where the tables' own would pass queries, since a bad one must fail on all ranks."""

    def __init__(self, tables: ShardedTables) -> None:
        self.prefetch, self._tables = tables.prefetch, tables
        self._placement: Any = self

    def _query(self, batch: Batch) -> Any:
        return batch

    def release(self, batch: Batch) -> None:
        with suppress(ValueError, TypeError):  # a bad one was never prefetched
            if query := self._tables._resolver.batch(batch)._queries.get(self._tables._layout):
                self._tables._router.release(query)
