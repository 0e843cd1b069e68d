"""A batch as one set of tables sees it: its features matched to tables, and its ids checked."""

from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.embeddings.kinds import beside, to_host
from hotrow.embeddings.layout import Layout


class Groups(NamedTuple):
    """A query's ids, grouped by row. Within a table the rows come in no particular order.

    A GPU lays out `starts` and `positions` in its own way, may leave room after `ids`, and has `table_starts` offer
    only `tolist`, which waits for the device.
    """

    table_starts: Array  # int64 [tables + 1]: where each table's rows begin in `ids`
    ids: Array  # int64 [distinct rows]
    starts: Array  # int32 [distinct rows + 1]: where each row's entries begin in `positions`
    positions: Array  # int32: positions in the query's indices; a row's are in order of feature, then of position


class Query:
    """Every id is -1 or a row of its table. The arrays never change.

    `features` is an ndarray. So are the others, unless they were given on the tables' GPU.

    A batch keeps its query, and so does a pending gradient; nothing else should keep one for long, because a
    placement ties the rows' locks to the life of `lease`.
    """

    __slots__ = ("__weakref__", "_groups", "features", "indices", "layout", "lease", "offsets", "staged", "weights")

    def __init__(self, layout: Layout, features: Array, indices: Array, offsets: Array, weights: Array = None) -> None:
        self.layout = layout
        self.features = features  # int64 [features, 4]: table, pooling, first bag, number of bags
        self.indices = indices  # int64
        self.offsets = offsets  # int64 [bags + 1]
        self.weights = weights  # float32 like `indices`, or None
        self.lease: Any = None  # the placement's own
        self.staged: Any = None  # the back end's own
        self._groups: Groups | None = None

    def spans(self) -> Array:
        """An int64 ndarray [features, 2]: where each feature's ids begin and end."""
        if self.staged is not None:
            return self.staged.spans
        bags = np.add.accumulate(self.features[:, 2:], 1)
        if type(self.offsets) is np.ndarray:
            return self.offsets.take(bags)
        return to_host(self.offsets[beside(bags, self.offsets)])

    def groups(self, alone: bool = False) -> Groups:
        """Computed once and kept until an update. Background threads pass `alone`, to start no OpenMP team."""
        groups = self._groups
        if groups is None:
            groups = self._groups = Groups(*self.layout.backend.group_by_row(self, alone))
        return groups

    def forget_groups(self) -> None:
        self._groups = None
