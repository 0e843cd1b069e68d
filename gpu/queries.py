"""A query on the device: its arrays, and its ids grouped by row. Neither makes the host wait."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.device import current_stream, plain
from hotrow.gpu.loader import kernels
from hotrow.gpu.residence import Shared, announce, residence_of, upload
from hotrow.spec import Groups, Query

__all__ = ["group_by_row", "places_by_id"]

MOST_IDS = 2**31 - 1


class Staged:
    """What `Query.on_device` holds."""

    def __init__(self, features: Array, spans: Array) -> None:
        self.spans = spans
        self.features = np.concatenate([features, spans], axis=1)  # each a `Feature` of tables.cuh
        self.arrays: Shared | None = None


def _staged(query: Query) -> Staged:
    """Threads that share a batch may each make one, so callers keep to the one that they got."""
    if (staged := query.on_device) is None:
        staged = query.on_device = Staged(query.features, query.spans())
    return staged


def features_of(query: Query) -> Array:
    return _staged(query).features


def arrays_of(query: Query, stream: Any) -> tuple[Any, ...]:
    """The ids, offsets and weights, uploaded once if they are on the host. `stream` is the current one."""
    staged = _staged(query)
    if staged.arrays is None:
        residence = residence_of(query.layout)
        given = (query.indices, torch.int64), (query.offsets, torch.int64), (query.weights, torch.float32)
        arrays = [None if array is None else plain(upload(array, dtype, residence.device)) for array, dtype in given]
        staged.arrays = Shared(residence, *arrays)
    return staged.arrays.on(stream)


class TableStarts:
    """Where each table's distinct rows begin. Only a cache and a sum by row need that on the host, and wait for it."""

    def __init__(self, query: Query, sorted_ids: Shared) -> None:
        self._features, self._device = features_of(query), residence_of(query.layout).device
        self._tables = len(query.layout.tables)
        self._sorted_ids = sorted_ids
        self._known: list[int] | None = None

    def tolist(self) -> list[int]:
        if self._known is None:
            order = self._sorted_ids.on(current_stream(self._device))[1]
            entries = np.zeros(self._tables + 1, np.int64)
            np.add.at(entries, self._features[:, 0] + 1, self._features[:, 5] - self._features[:, 4])
            before = entries.cumsum()
            found = order[1][upload(before[before > 0] - 1, torch.int64, self._device)].tolist()
            self._known = [0] * (len(before) - len(found)) + found
        return self._known


def _sort(query: Query, stream: Any) -> Shared:
    """The distinct rows' ids, with room to spare, and the four rows of `Sorted` in tables.cuh."""
    if (total := query.indices.shape[0]) > MOST_IDS:
        raise ValueError(f"a batch to train on must have at most {MOST_IDS:,} ids, not {total:,}")
    ids, specs, staged = arrays_of(query, stream)[0], query.layout.specs, _staged(query)
    entries = sum(end - begin for begin, end in staged.spans.tolist())
    row_ids, order = ids.new_empty(entries), ids.new_empty((4, entries), dtype=torch.int32)
    if entries:
        scratch = ids.new_empty(kernels.sorting_bytes(specs, staged.features, ids), dtype=torch.uint8)
        kernels.sort_ids(specs, staged.features, ids, row_ids, order, scratch)
    return Shared(residence_of(query.layout), row_ids, order, announced=True)


def group_by_row(query: Query, alone: bool) -> tuple[Any, Tensor, Shared, None]:
    residence = residence_of(query.layout)
    if not alone:
        stream = current_stream(residence.device)
        sorted_ids = _sort(query, stream)
        return TableStarts(query, sorted_ids), sorted_ids.on(stream)[0], sorted_ids, None
    with residence.in_background() as stream:
        sorted_ids = _sort(query, stream)
        starts = TableStarts(query, sorted_ids)
        starts.tolist()  # here, so that it is not read on the stream that trains
        return starts, sorted_ids.on(stream)[0], sorted_ids, None


def places_by_id(query: Query, groups: Groups, places: Tensor, alone: bool) -> Tensor:
    residence = residence_of(query.layout)
    with residence.in_background() if alone else residence as stream:
        announce(stream, places)
        id_places = places.new_empty(len(query.indices))
        kernels.spread_places(groups.starts.on(stream)[1], places, id_places)
        return id_places
