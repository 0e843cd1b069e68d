"""A query on the device: its arrays, and its ids grouped by row. Neither makes the host wait."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.device import current_stream, plain
from hotrow.gpu.loader import kernels
from hotrow.gpu.table_streams import CrossStream, announce, streams_of, upload
from hotrow.spec import Groups, Query

__all__ = ["group_by_row", "places_by_id"]

MOST_IDS = 2**31 - 1


class DeviceQuery:
    """What `Query.on_device` holds."""

    def __init__(self, features: Array, spans: Array) -> None:
        self.spans = spans
        self.features = np.concatenate([features, spans], axis=1)  # each a `Feature` of tables.cuh
        self.arrays: CrossStream | None = None


def _on_device(query: Query) -> DeviceQuery:
    """Threads that share a batch may each make one, so callers keep to the one that they got."""
    if (on_device := query.on_device) is None:
        on_device = query.on_device = DeviceQuery(query.features, query.spans())
    return on_device


def features_of(query: Query) -> Array:
    return _on_device(query).features


def arrays_of(query: Query, stream: Any) -> tuple[Any, ...]:
    """The ids, offsets and weights, uploaded once if they are on the host. `stream` is the current one."""
    on_device = _on_device(query)
    if on_device.arrays is None:
        streams = streams_of(query.layout)
        given = (query.indices, torch.int64), (query.offsets, torch.int64), (query.weights, torch.float32)
        arrays = [None if array is None else plain(upload(array, dtype, streams.device)) for array, dtype in given]
        on_device.arrays = CrossStream(streams, *arrays)
    return on_device.arrays.on(stream)


class TableStarts:
    """Where each table's distinct rows begin. Only a cache and a sum by row need that on the host, and wait for it."""

    def __init__(self, query: Query, sorted_ids: CrossStream) -> None:
        self._features, self._device = features_of(query), streams_of(query.layout).device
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


def _sort(query: Query, stream: Any) -> CrossStream:
    """The distinct rows' ids, with room to spare, and the four rows of `Sorted` in tables.cuh."""
    if (total := query.indices.shape[0]) > MOST_IDS:
        raise ValueError(f"a batch to train on must have at most {MOST_IDS:,} ids, not {total:,}")
    ids, specs, on_device = arrays_of(query, stream)[0], query.layout.specs, _on_device(query)
    entries = sum(end - begin for begin, end in on_device.spans.tolist())
    row_ids, order = ids.new_empty(entries), ids.new_empty((4, entries), dtype=torch.int32)
    if entries:
        scratch = ids.new_empty(kernels.sorting_bytes(specs, on_device.features, ids), dtype=torch.uint8)
        kernels.sort_ids(specs, on_device.features, ids, row_ids, order, scratch)
    return CrossStream(streams_of(query.layout), row_ids, order, announced=True)


def group_by_row(query: Query, background: bool) -> tuple[Any, Tensor, CrossStream, None]:
    streams = streams_of(query.layout)
    if not background:
        stream = current_stream(streams.device)
        sorted_ids = _sort(query, stream)
        return TableStarts(query, sorted_ids), sorted_ids.on(stream)[0], sorted_ids, None
    with streams.in_background() as stream:
        sorted_ids = _sort(query, stream)
        starts = TableStarts(query, sorted_ids)
        starts.tolist()  # here, so that it is not read on the stream that trains
        return starts, sorted_ids.on(stream)[0], sorted_ids, None


def places_by_id(query: Query, groups: Groups, places: Tensor, background: bool) -> Tensor:
    streams = streams_of(query.layout)
    with streams.in_background() if background else streams as stream:
        announce(stream, places)
        id_places = places.new_empty(len(query.indices))
        kernels.spread_places(groups.starts.on(stream)[1], places, id_places)
        return id_places
