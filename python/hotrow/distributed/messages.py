"""What a rank's ids, rows and gradients travel as. One kind is made on the host, and one on a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hotrow.arrays import Array
from hotrow.backend.embeddings import TablesBackend
from hotrow.devices import example_array
from hotrow.distributed.channel import Channel
from hotrow.spec import Layout, Query, Rows
from hotrow.tables.gradient import Gradient


def reply_layout(layout: Layout) -> Layout:
    """Rows travel as float32, whatever their tables store."""
    as_floats = [dataclasses.replace(table, dtype="float32") for table in layout.tables]
    return Layout(as_floats, layout.optimizer, layout.seed, layout.device)


class Served(Query):
    """A query of this rank's rows only. A table's features, from all ranks, lie one after the other."""

    __slots__ = ()

    def for_grouping(self) -> Query:
        """Takes a table's features for one, whose ids the CPU can group where they lie."""
        if self.layout.device != "cpu":
            return self
        firsts = np.flatnonzero(np.diff(self.features[:, 0], prepend=-1))
        features = self.features[firsts]
        features[:, 3] = np.diff(features[:, 2], append=len(self.offsets) - 1)
        return Query(self.layout, features, self.indices, self.offsets)


class Replies(NamedTuple):
    """The rows that came back, as a table. The query's ids say at which float of `memory` each starts."""

    query: Query
    rows: Rows
    memory: Array

    @classmethod
    def at(cls, query: Query, address: int, tables: int, memory: Array) -> "Replies":
        addressing = np.zeros((tables, 4), np.int64)
        addressing[:, :2] = address, memory.itemsize
        return cls(query, Rows(addressing), memory)

    def weight_gradients(self, backend: TablesBackend, grads: Sequence[Array], joined: bool) -> Array:
        query, values, _ = Gradient.of_results(self.query, grads, joined)
        return backend.weight_gradients(query, example_array(True), values, self.rows)


class Messages(Protocol):
    """A request has `word_counts`, one for each rank, and the `Groups` of the ids that it names once, as `distinct`.
    A route has that `request`, and what all ranks ask of this one as the query `served`.
    """

    def request(self, query: Query, ahead: bool) -> Any:
        """Where the weights need a gradient no owner pools, so that the replies hold the row of every id."""

    def send(self, channel: Channel, request: Any, sizes: list[int], ahead: bool) -> Any:
        """Collective. `sizes` are the word counts that the ranks have for this one. Returns the route."""

    def fetch_rows(self, channel: Channel, route: Any, keep: bool) -> Replies:
        """Collective."""

    def return_gradient(self, channel: Channel, route: Any, gradient: Gradient) -> list[Array]:
        """Collective. Gives the gradient of each feature of `route.served`."""
