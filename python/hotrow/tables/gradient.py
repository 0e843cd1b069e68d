"""A gradient of the tables, and the sum of several.

A sum by row is again a query with gradients: one unpooled feature for each table, whose ids are its distinct rows. So
one update serves both, and accumulated gradients take memory in proportion to the distinct rows.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import backend_on, groups_of
from hotrow.devices import concatenate, to_host
from hotrow.spec import UNPOOLED, Groups, Layout, Query
from hotrow.tables.resolver import feature_shape

_ZERO = np.zeros(1, np.int64)


def by_feature(query: Query, joined: Array) -> list[Array]:
    """Each feature's part of an array in the shape of a joined lookup."""
    axis = int(query.features[0, 1] != UNPOOLED)
    sizes = [feature_shape(query, number)[axis] for number in range(len(query.features))]
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [joined[:, begin:end] if axis else joined[begin:end] for begin, end in bounds]


class TableGradient(NamedTuple):
    table: int
    ids: Array
    values: Array
    repeats: Array = None  # as in `Query`


def joined_repeats(parts: Iterable[Array]) -> Array:
    """Admission counts many ids at once, so each may have only one entry."""
    given = [part for part in parts if part is not None and len(part)]
    if len(given) < 2:
        return given[0] if given else None
    repeats = np.concatenate(given)
    repeats = repeats[np.lexsort((repeats[:, 1], repeats[:, 0]))]
    firsts = np.flatnonzero(np.diff(repeats[:, :2], axis=0, prepend=-1).any(axis=1))
    return np.column_stack([repeats[firsts, :2], np.add.reduceat(repeats[:, 2], firsts)])


def repeats_of(query: Query, groups: Groups, table: int) -> Array:
    """`Query.repeats` for a query of one table's distinct rows, so that admission still counts every occurrence."""
    if not query.layout.tables[table].admit_after:
        return None
    first, end = groups.table_starts.tolist()[table : table + 2]
    on_host = isinstance(groups.starts, np.ndarray)
    more = (np.diff(groups.starts[first : end + 1]) if on_host else groups.starts.occurrences(first, end)) - 1
    ids, counts = to_host(groups.ids[first:end])[more > 0], more[more > 0]
    if query.repeats is not None:
        _, earlier_ids, earlier = query.repeats[query.repeats[:, 0] == table].T
        ids, rows = np.unique(np.concatenate([ids, earlier_ids]), return_inverse=True)
        counts = np.bincount(rows, np.concatenate([counts, earlier]), len(ids))
    return np.column_stack([np.full(len(ids), table), ids, counts.astype(np.int64)])


class Gradient(NamedTuple):
    query: Query
    values: Array  # in the shape of a joined lookup, or a list with an array for each feature
    scale: float = 1.0

    @classmethod
    def of_features(cls, query: Query, values: Sequence[Array]) -> "Gradient":
        """Features whose gradient is None are left out, so their rows stay untouched."""
        present = [number for number, value in enumerate(values) if value is not None]
        if len(present) < len(values):
            whole, query = query, Query(query.layout, query.features[present], query.indices, query.offsets)
            query.weights, query.repeats = whole.weights, whole.repeats
        return cls(query, [values[number] for number in present])

    @classmethod
    def of_results(cls, query: Query, grads: Sequence[Array], joined: bool) -> "Gradient":
        """From the gradient of each array that a lookup gave."""
        return cls(query, grads[0]) if joined else cls.of_features(query, grads)

    @classmethod
    def of_tables(cls, layout: Layout, parts: Sequence[TableGradient]) -> "Gradient":
        parts = sorted(parts, key=lambda part: part.table)
        features = np.array([(part.table, UNPOOLED, bag, 1) for bag, part in enumerate(parts)], np.int64)
        ids = [np.empty(0, np.int64), *(part.ids for part in parts)]
        query = Query(layout, features.reshape(-1, 4), concatenate(ids), np.cumsum(list(map(len, ids))))
        query.repeats = joined_repeats(part.repeats for part in parts)
        return cls(query, [part.values for part in parts])

    @classmethod
    def side_by_side(cls, gradients: Sequence["Gradient"]) -> "Gradient":
        """One gradient, from those of single tables in rising order. Nothing is summed, unless their scales differ."""
        if len(gradients) == 1:
            return gradients[0]
        queries, layout = [gradient.query for gradient in gradients], gradients[0].query.layout
        if len({gradient.scale for gradient in gradients}) > 1:
            return cls.of_tables(layout, [part for gradient in gradients for part in gradient.by_row()])
        first_ids = list(itertools.accumulate((len(query.indices) for query in queries), initial=0))
        first_bags = np.cumsum([0, *(len(query.offsets) - 1 for query in queries[:-1])])
        features = np.concatenate([query.features for query in queries])
        features[:, 2] += np.repeat(first_bags, [len(query.features) for query in queries])
        offsets = [query.offsets[1:] + first for query, first in zip(queries, first_ids, strict=False)]
        joined = Query(layout, features, concatenate([q.indices for q in queries]), concatenate([_ZERO, *offsets]))
        joined.repeats = joined_repeats(query.repeats for query in queries)
        if any(query.weights is not None for query in queries):
            ones = [np.ones(len(q.indices), np.float32) if q.weights is None else q.weights for q in queries]
            joined.weights = concatenate(ones)
        return cls(joined, [array for gradient in gradients for array in gradient.arrays()], gradients[0].scale)

    def arrays(self) -> list[Array]:
        return self.values if isinstance(self.values, list) else [self.values]

    def by_row(self) -> list[TableGradient]:
        """For each table that trains, its distinct rows and their gradients."""
        groups = groups_of(self.query)
        sums = backend_on(self.query.layout.device).sum_by_row(self.query, groups, self.values)
        for values in sums.values() if self.scale != 1 else ():
            values *= self.scale
        starts = groups.table_starts.tolist()
        ids = {table: groups.ids[starts[table] : starts[table + 1]] for table in sums}
        return [TableGradient(table, ids[table], sums[table], repeats_of(self.query, groups, table)) for table in sums]

    def plus(self, other: "Gradient") -> "Gradient":
        layout = self.query.layout
        if other.is_dense():  # a sum would copy it twice, and save less than half
            dense = TableGradient(other.query.features.item(0), other.query.indices, other.arrays()[0])
            return Gradient.of_tables(layout, [*self.by_row(), dense])
        return Gradient.of_tables(layout, Gradient.of_tables(layout, self.by_row() + other.by_row()).by_row())

    def is_dense(self) -> bool:
        """Whether it is one plain array in the shape of a table, as that of tied weights is."""
        query = self.query
        if len(query.features) != 1 or query.features.item(1) != UNPOOLED or query.weights is not None:
            return False
        rows = query.layout.tables[query.features.item(0)].rows
        return self.scale == 1 and len(query.indices) == len(self.arrays()[0]) == rows
