"""What a back end is given: a batch as one set of tables sees it, and where its rows are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.devices import beside, to_host
from hotrow.spec.layout import Layout


class Groups(NamedTuple):
    """A query's ids, grouped by row. Within a table the rows come in no particular order.

    A GPU lays out `starts` and `positions` in its own way, may leave room after `ids`, and has `table_starts` offer
    only `tolist`, which waits for the device.
    """

    table_starts: Array  # int64 [tables + 1]: where each table's rows begin in `ids`
    ids: Array  # int64 [distinct rows]
    starts: Array  # int32 [distinct rows + 1]: where each row's entries begin in `positions`
    positions: Array  # int32: positions in the query's indices; a row's are in order of feature, then of position


class Rows(NamedTuple):
    """A row's weights are at base + place * stride, and so is its state, with a base and stride of its own.

    With bases of 0 and `weight_bytes`, and strides of 1, a place is the address of a record.
    """

    addressing: Array  # int64 [tables, 4]: weight base, weight stride, state base, state stride, all in bytes
    groups: Groups | None = None  # on the CPU: for an update, and whenever there are `places`
    places: Array = None  # on the CPU: int64, one for each of `groups.ids`
    id_places: Array = None  # int64, one for each of `query.indices`, -1 for -1. With neither, a place is an id
    admit: Callable[[], object] | None = None  # to call just before the rows change; some places are then -1


class Query:
    """A batch with its features matched to tables. Every id is -1 or a row of its table. The arrays never change.

    `features` is an ndarray. So are the others, unless they were given on the tables' GPU.

    A batch keeps its query, and so does a pending gradient; nothing else should keep one for long, because a
    storage ties the rows' locks to the life of `reservation`.
    """

    __slots__ = (
        "__weakref__",
        "features",
        "groups",
        "indices",
        "layout",
        "offsets",
        "on_device",
        "repeats",
        "reservation",
        "trains_weights",
        "weights",
        "winners",
    )

    def __init__(self, layout: Layout, features: Array, indices: Array, offsets: Array, weights: Array = None) -> None:
        self.layout = layout
        self.features = features  # int64 [features, 4]: table, pooling, first bag, number of bags
        self.indices = indices  # int64
        self.offsets = offsets  # int64 [bags + 1]
        self.weights = weights  # float32 like `indices`, or None
        self.repeats: Array = None  # int64 [n, 3]: a table, an id, and its occurrences beyond those in `indices`
        self.trains_weights = False  # whether their gradient may be asked for
        self.groups: Groups | None = None  # kept from their first use until an update
        self.reservation: Any = None  # the storage's own
        self.winners: list[Array] | None = None  # the storage's too: see `Storage.winners`
        self.on_device: Any = None  # the GPU back end's own

    def spans(self) -> Array:
        """An int64 ndarray [features, 2]: where each feature's ids begin and end."""
        if self.on_device is not None:
            return self.on_device.spans
        bags = np.add.accumulate(self.features[:, 2:], 1)
        if type(self.offsets) is np.ndarray:
            return self.offsets.take(bags)
        return to_host(self.offsets[beside(bags, self.offsets)])

    def runs(self) -> list[tuple[int, int, int]]:
        """Each feature's span and table, in the order of the ids."""
        return sorted(zip(*self.spans().T.tolist(), self.features[:, 0].tolist(), strict=True))

    def for_grouping(self) -> "Query":
        """A query with the same groups, which may be quicker to group."""
        return self
