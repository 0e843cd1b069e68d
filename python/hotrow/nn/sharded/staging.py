"""Routing happens on the host, so what a caller gives to shares on a GPU is first brought there."""

from typing import Any

from hotrow.arrays import Array
from hotrow.embeddings.batch import Batch
from hotrow.embeddings.kinds import at_rest, on_device
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.query import Query
from hotrow.embeddings.resolver import Resolver


def on_host(array: Array) -> Array:
    """Of the same kind, and followed by autograd."""
    return array.cpu() if on_device(array) else array


class StagingResolver(Resolver):
    """Takes what the resolver of the tables on the device would, and makes queries on the host."""

    def __init__(self, on_device: Resolver) -> None:
        layout, self._on_device = on_device.layout, on_device
        super().__init__(Layout(layout.tables, layout.optimizer, layout.seed), on_device.bounds_check)

    def reachable(self, name: str, array: Array) -> Array:
        return self._on_device.reachable(name, array)

    def batch(self, given: Any) -> Batch:
        batch = super().batch(given)
        if not on_device(batch._indices) and not on_device(batch._weights):
            return batch
        staged = Batch.__new__(Batch)
        staged._indices, staged._offsets = at_rest(on_host(batch._indices)), at_rest(on_host(batch._offsets))
        staged._weights, staged._from_tensors = on_host(batch._weights), batch._from_tensors
        staged._bags, staged._queries = batch._bags, batch._queries
        return staged

    def rows_query(self, table: Any, ids: Any) -> Query:
        return super().rows_query(table, on_host(ids))
