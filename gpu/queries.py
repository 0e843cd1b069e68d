"""A query on the device: its description, its arrays, and its ids grouped by row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.devices import to_host
from hotrow.gpu.device import Report, current_stream
from hotrow.gpu.loader import kernels
from hotrow.gpu.table_streams import CrossStream, streams_of, upload
from hotrow.gpu.tensors import plain
from hotrow.spec import Groups, Query

__all__ = ["group_by_row"]

MOST_IDS = 2**31 - 1

# As in bounds.cu.
NOTICE, FIND, REPAIR, DROP = range(4)
BAD_IDS, LONG_BAGS, NOTICE_WORDS = 1, 3, 4  # two of the words of a `Notice`, and their number
FEATURE_WORDS = 6  # in a `Feature` of tables.cuh


class DeviceQuery:
    """What `Query.on_device` holds."""

    __slots__ = ("arrays", "features", "long_bags")

    def __init__(self, features: Array, long_bags: bool | None) -> None:
        self.features = features  # each a `Feature` of tables.cuh
        self.long_bags = long_bags  # whether there may be any. For offsets on the host, it is known after `arrays_of`
        self.arrays: CrossStream | None = None

    @property
    def spans(self) -> Array:
        return self.features[:, 4:]


def inspect(query: Query, only_rows: bool = False) -> tuple[DeviceQuery, bool]:
    """For ids and offsets on the device: one wait gives their description, and whether any id is bad."""
    ids, features = query.indices, query.features
    report = Report(NOTICE_WORDS + FEATURE_WORDS * len(features), ids.device)
    kernels.check_query(query.layout.specs, features, ids, query.offsets, NOTICE, only_rows, report.address)
    found = report.seal().read_bytes()
    described = np.ndarray((len(features), FEATURE_WORDS), np.int64, found, 8 * NOTICE_WORDS)
    return DeviceQuery(described, found[8 * LONG_BAGS] != 0), found[8 * BAD_IDS] != 0


def _describe(query: Query) -> DeviceQuery:
    """Threads that share a batch may each make one, so callers keep to the one that they got."""
    if (on_device := query.on_device) is None:
        if isinstance(query.offsets, Tensor):
            on_device = inspect(query)[0]
        else:
            on_device = DeviceQuery(np.concatenate([query.features, query.spans()], axis=1), None)
        query.on_device = on_device
    return on_device


def arrays_of(query: Query, stream: Any) -> tuple[DeviceQuery, Tensor, Tensor, Tensor | None]:
    """Its description, ids, offsets and weights. What is on the host is uploaded once. `stream` is the current one."""
    on_device = query.on_device or _describe(query)
    if on_device.arrays is None:
        streams, ids, offsets, weights = streams_of(query.layout), query.indices, query.offsets, query.weights
        if not isinstance(ids, Tensor):
            ids = upload(ids, torch.int64, streams.device)
        if not isinstance(offsets, Tensor):
            on_device.long_bags = bool(kernels.has_long_bags(np.ascontiguousarray(offsets, np.int64), ids))
            offsets = upload(offsets, torch.int64, streams.device)
        if weights is not None:
            weights = plain(upload(weights, torch.float32, streams.device))
        on_device.arrays = CrossStream(streams, ids, offsets, weights)
    ids, offsets, weights = on_device.arrays.on(stream)
    return on_device, ids, offsets, weights


class SortedIds(CrossStream):
    """`Groups.starts`: the distinct rows' ids, with room to spare, and the four rows of `Sorted` in tables.cuh."""

    def occurrences(self, first: int, end: int) -> Array:
        """An ndarray with the number of entries of each of these distinct rows."""
        order = self.on(current_stream(self._tensors[1].device))[1]
        return to_host(order[3, first:end] - order[2, first:end])


class TableStarts:
    """Where each table's distinct rows begin. Only a cache and a sum by row need that on the host, and wait for it."""

    def __init__(self, query: Query, sorted_ids: CrossStream) -> None:
        self._features, self._device = _describe(query).features, streams_of(query.layout).device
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


def check_sortable(ids: Tensor) -> None:
    if (total := ids.numel()) > MOST_IDS:
        raise ValueError(f"a batch to train on must have at most {MOST_IDS:,} ids, not {total:,}")


def group_by_row(query: Query, background: bool) -> tuple[TableStarts, Tensor, SortedIds, None]:
    stream = current_stream((streams := streams_of(query.layout)).device)
    on_device, ids, _, _ = arrays_of(query, stream)
    check_sortable(ids)
    specs, features = query.layout.specs, on_device.features
    entries = sum(features[:, 5].tolist()) - sum(features[:, 4].tolist())
    row_ids, order = ids.new_empty(entries), ids.new_empty((4, entries), dtype=torch.int32)
    if entries:
        scratch = ids.new_empty(kernels.sorting_bytes(specs, features, ids), dtype=torch.uint8)
        kernels.sort_ids(specs, features, ids, row_ids, order, scratch)
    sorted_ids = SortedIds(streams, row_ids, order, announced=True)
    return TableStarts(query, sorted_ids), row_ids, sorted_ids, None


def places_by_id(query: Query, groups: Groups, places: Tensor) -> Tensor:
    """For each id, its row's entry of `places`, which the current stream has filled."""
    id_places = places.new_empty(query.indices.shape[0])
    kernels.spread_places(groups.starts.on(current_stream(places.device))[1], places, id_places)
    return id_places
