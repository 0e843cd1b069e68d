"""Turns what callers pass into checked queries, and checks the shapes that go with them."""

import warnings
from functools import cache, lru_cache
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float
from hotrow.backend import CPU, backend_on, cuda_backend
from hotrow.coercion import as_indices
from hotrow.cpu.embeddings.batches import are_host_indices
from hotrow.cpu.embeddings.bounds import are_rows
from hotrow.devices import copy_of, detached, on_device, to_host
from hotrow.ops.bounds import bag_at, check_mode, describe_bad_ids
from hotrow.ops.ids import copy_checked, snapshot_ids
from hotrow.spec import MAX_POOLED, UNPOOLED, Feature, Layout, Query
from hotrow.tables.batch import Batch
from hotrow.tables.keyed import as_batch


@lru_cache(maxsize=64)
def _feature_major(columns: bytes, samples: int) -> Array:
    """`Query.features` when every feature has so many bags. `columns` holds the tables and poolings."""
    features = np.full((len(columns) // 16, 4), samples, np.int64)
    features[:, :2] = np.frombuffer(columns, np.int64).reshape(-1, 2)
    features[:, 2] *= np.arange(len(features))
    return features


@lru_cache(maxsize=1024)
def _one_feature(table: int, pooling: int = UNPOOLED, bags: int = 1) -> Array:
    """`Query.features`, by default for one bag of a table's rows."""
    return np.array([[table, pooling, 0, bags]], np.int64)


@lru_cache(maxsize=64)
def _one_bag(ids: int) -> Array:
    return np.array([0, ids], np.int64)


_name_of = cache(str)  # of a device


class Resolver:
    def __init__(self, layout: Layout, bounds_check: str) -> None:
        self.layout = layout
        self.bounds_check = check_mode("bounds_check", bounds_check)
        self._find_bad_ids = backend_on(layout.device).find_bad_ids
        self._names = {feature.name for feature in layout.features}
        self._columns = np.array([feature[1:] for feature in layout.features], np.int64).tobytes()
        dims = [layout.tables[feature.table].dim for feature in layout.features]
        unpooled = [feature.pooling == UNPOOLED for feature in layout.features]
        self._unpooled = any(unpooled)
        self._joins = bool(dims) and (not self._unpooled or (all(unpooled) and len(set(dims)) == 1))
        self._width = dims[0] if self._unpooled else layout.joined_width
        self._pools_on_cpu = layout.device == "cpu" and bool(dims) and not self._unpooled
        # Most batches by name are laid out like the one before, and these spare them a loop over the features.
        self._last_located: tuple[Any, Array] = None, None
        self._last_joined: Array = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resolver, (self.layout, self.bounds_check)

    def features_of(self, batch: Batch) -> tuple[Feature, ...]:
        """The batch's features in table order, which is that of its query."""
        if batch._bags is None:
            return self.layout.features
        return tuple(feature for feature in self.layout.features if feature.name in batch._bags)

    def batch(self, given: Any) -> Batch:
        """What a caller passed, which may be a KeyedJaggedTensor."""
        return given if type(given) is Batch else as_batch(given, self._names)

    def query(self, batch: Batch) -> Query:
        """The same object for as long as the batch lives."""
        batch = batch if type(batch) is Batch else self.batch(batch)
        query = batch._queries.get(self.layout)
        if query is None:
            weights = None if batch._weights is None else self.reachable("the weights", detached(batch._weights))
            indices = self.reachable("the batch", batch._indices)
            query = Query(self.layout, self._locate_features(batch), indices, batch._offsets, weights)
            query.trains_weights = batch._trains_weights()
            if weights is not None and self.layout.has_max:
                self._refuse_weighted_max(batch, query)
            if self._find_bad_ids(query, None)[0]:
                self._handle_bad_ids(batch, query)
            query = batch._queries.setdefault(self.layout, query)
        return query

    def unchecked(self, batch: Batch, layout: Layout) -> tuple[Array, ...] | None:
        """The specs, features, ids, offsets and weights of a query for `lookup`, for a caller that checks the ids and
        the features' sizes itself. None unless all are pooled ndarrays, and no prefetch has locked their rows.

        `layout` is that of the storage, which another thread may have replaced along with this resolver.
        """
        if not (self._pools_on_cpu and layout is self.layout and type(batch) is Batch) or batch._from_tensors:
            return None
        indices, weights = batch._indices, batch._weights
        if type(indices) is not np.ndarray or (
            weights is not None and (self.layout.has_max or type(weights) is not np.ndarray)
        ):
            return None
        if layout in batch._queries and batch._queries[layout].reservation is not None:
            return None
        try:
            features = self._locate_features(batch)
        except ValueError:
            return None
        return (layout.specs, features, indices, batch._offsets, weights) if len(features) == len(self._names) else None

    def reachable(self, name: str, array: Array) -> Array:
        """Refuses an array on a device other than the tables'. Those on the host can go anywhere."""
        if on_device(array) and _name_of(array.device) != self.layout.device:
            raise ValueError(
                f"the tables are on {self.layout.device}, and {name} on {array.device}; move one to the other's device"
            )
        return array

    def _locate_features(self, batch: Batch) -> Array:
        if batch._bags is None:
            count, bags = len(self.layout.features), batch._offsets.shape[0] - 1
            if not count or bags % count:
                raise ValueError(
                    f"offsets must have features * batch size + 1 entries, not {bags + 1} for {count} features"
                )
            return _feature_major(self._columns, bags // count)
        bags, features = self._last_located
        if batch._bags != bags:
            if unknown := batch._bags.keys() - self._names:
                raise ValueError(f"no table has the features {sorted(unknown)}; they have {sorted(self._names)}")
            located = [(table, pooling, *batch._bags[name]) for name, table, pooling in self.features_of(batch)]
            features = np.array(located, np.int64).reshape(-1, 4)
            self._last_located = batch._bags, features
        return features

    def _refuse_weighted_max(self, batch: Batch, query: Query) -> None:
        """A batch has weights for all its features or for none, so beside another kind of feature 1 stands for none."""
        features = self.features_of(batch)
        only_max = all(feature.pooling == MAX_POOLED for feature in features)
        for feature, (begin, end) in zip(features, query.spans().tolist(), strict=True):
            if feature.pooling == MAX_POOLED and (only_max or (query.weights[begin:end] != 1).any()):
                raise ValueError(
                    f"feature {feature.name!r} is pooled by 'max', which takes no per-sample weights; leave them out, "
                    "or make them 1 where other features of the batch need theirs"
                )

    def _handle_bad_ids(self, batch: Batch, query: Query) -> None:
        repaired = copy_of(query.indices)
        count, number, position = self._find_bad_ids(query, repaired)
        feature = self.features_of(batch)[number]
        table = self.layout.tables[feature.table]
        where = f"sample {bag_at(query.offsets, position) - query.features[number, 2]} of feature {feature.name!r}"
        message = describe_bad_ids(count, query.indices[position], table.rows, repr(table.name), where)
        if self.bounds_check == "fatal":
            raise IndexError(message)
        if self.bounds_check == "warning":
            warnings.warn(f"{message}; bad ids count as -1", RuntimeWarning, stacklevel=5)
        query.indices = repaired

    def joined_shape(self, batch: Batch, query: Query) -> tuple[int, int]:
        """The shape of `lookup`'s result, if the features can make one array."""
        if not self._joins:
            raise ValueError(
                "lookup needs every feature pooled, or all unpooled with the same dim; use lookup_features for these"
            )
        if batch._bags is not None and query.features is not self._last_joined:
            if missing := self._names - batch._bags.keys():
                raise ValueError(f"the batch lacks the features {sorted(missing)}; use lookup_features for a subset")
            sizes = {name: size for name, (_, size) in batch._bags.items()}
            if not self._unpooled and len(set(sizes.values())) > 1:
                raise ValueError(f"the features differ in batch size, {sizes}; use lookup_features for that")
            if self._unpooled:  # the batch may hold other features' ids too
                return sum(feature_shape(query, number)[0] for number in range(len(sizes))), self._width
            self._last_joined = query.features
        return len(query.indices) if self._unpooled else query.features.item(3), self._width

    def rows_query(self, table: Any, ids: Any) -> Query:
        """One unpooled feature. A bad id raises in every mode."""
        number = self.layout.table_number(table)
        if are_host_indices(ids):
            arrays = CPU.snapshot_ids(ids, _one_bag(ids.shape[0]))
        else:
            ids = self.reachable("ids", as_indices("ids", ids))
            arrays = copy_checked(ids, _one_bag(len(ids)))
        query = Query(self.layout, _one_feature(number), *arrays)
        count, _, position = self._find_bad_ids(query, None)
        if count:
            found = self.layout.tables[number]
            value = query.indices[position]
            raise IndexError(describe_bad_ids(count, value, found.rows, repr(found.name), f"ids[{position}]"))
        return query

    def torch_query(self, table: int, pooling: int, ids: Array, offsets: Array, weights: Array) -> Query:
        """One feature of tensors, which without `offsets` is unpooled. As in torch, -1 is a bad id like any other."""
        on_host = are_host_indices(ids) if offsets is None else are_host_indices(ids, offsets)
        offsets = _one_bag(ids.shape[0]) if offsets is None else offsets
        arrays = CPU.snapshot_ids(ids, offsets) if on_host else snapshot_ids(self.reachable("the ids", ids), offsets)
        query = Query(self.layout, _one_feature(table, pooling, len(arrays[1]) - 1), *arrays)
        if weights is not None:
            query.weights = copy_of(detached(self.reachable("the weights", weights)))
            query.trains_weights = weights.requires_grad
        ids, found = query.indices, self.layout.tables[table]
        good = are_rows(ids, found.rows) if on_host else on_device(ids) and cuda_backend().has_only_rows(query)
        if not good and (wrong := (ids < 0) | (ids >= found.rows)).any():
            bad = np.flatnonzero(to_host(wrong))
            raise IndexError(describe_bad_ids(len(bad), ids[bad[0]], found.rows, repr(found.name), f"input[{bad[0]}]"))
        return query


def rows_query(layout: Layout, table: int, ids: Array) -> Query:
    """For an int64 ndarray of ids that are known to be good."""
    return Query(layout, _one_feature(table), np.ascontiguousarray(ids), _one_bag(len(ids)))


def feature_offsets(query: Query, number: int) -> Array:
    """The offsets of one feature's bags into its own ids."""
    first, count = query.features[number, 2:].tolist()
    return query.offsets[first : first + count + 1] - query.offsets[first]


def feature_shape(query: Query, number: int) -> tuple[int, int]:
    table, pooling, first, rows = query.features[number].tolist()
    if pooling == UNPOOLED:
        begin, end = query.offsets[[first, first + rows]] if query.on_device is None else query.spans()[number]
        rows = int(end - begin)
    return rows, query.layout.tables[table].dim


def check_shape(name: str, array: Array, shape: tuple[int, int]) -> None:
    check_float(name, array)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
