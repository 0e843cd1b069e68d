"""`Embeddings.top_k` on the device: the best of each chunk of a table's records, merged with the best so far."""

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.devices import to_host
from hotrow.gpu.loader import kernels
from hotrow.gpu.retrieval import top_k
from hotrow.gpu.table_streams import streams_of, upload
from hotrow.spec import UNPOOLED, Layout

__all__ = ["BestRows"]


class BestRows:
    """Its arguments and results are ndarrays, but records may be on the device."""

    def __init__(self, layout: Layout, table: int, queries: Array, k: int, excluded: Array, offsets: Array) -> None:
        self._layout, self._table, self._k, self._device = layout, table, k, (device := streams_of(layout).device)
        self._queries = upload(queries, torch.float32, device)
        self._excluded, self._offsets = excluded, upload(offsets, torch.int64, device) if len(excluded) else None
        self._scores = self._queries.new_full((len(queries), k), -torch.inf)
        self._ids = torch.full_like(self._scores, -1, dtype=torch.int64)

    def add(self, ids: Array, records: Array) -> None:
        """The ids may come in any order."""
        if not len(ids):
            return
        rising, excluded = np.argsort(ids, kind="stable"), None
        ids = ids[rising]
        if self._offsets is not None:
            places = np.searchsorted(ids, self._excluded).clip(max=len(ids) - 1)
            excluded = upload(np.where(ids[places] == self._excluded, places, -1), torch.int64, self._device)
        scores, found = top_k(self._queries, self._decode(records, rising), self._k, excluded, self._offsets)
        found = upload(np.append(ids, -1), torch.int64, self._device)[found]
        scores, found = torch.cat([self._scores, scores], 1), torch.cat([self._ids, found], 1)
        # Of equal scores the lower id wins, and -1 loses. Adding 0 makes the two zeros equal in any sort.
        by_id = (found & torch.iinfo(torch.int64).max).argsort(dim=1)
        by_score = (scores.gather(1, by_id) + 0).argsort(dim=1, descending=True, stable=True)
        best = by_id.gather(1, by_score[:, : self._k])
        self._scores, self._ids = scores.gather(1, best), found.gather(1, best)

    def results(self) -> tuple[Array, Array]:
        return to_host(self._scores), to_host(self._ids)

    def _decode(self, records: Array, places: Array) -> Tensor:
        layout, table, count = self._layout, self._table, len(places)
        given = upload(records, torch.uint8, self._device)
        start, stride = given.data_ptr(), given.stride(0)
        addressing = np.array([start, stride, start + layout.weight_bytes[table], stride], np.int64)
        rows, feature = self._queries.new_empty((count, layout.tables[table].dim)), (0, UNPOOLED, 0, 1, 0, count)
        described = layout.specs[table], addressing, np.array(feature, np.int64)
        kernels.lookup(*described, b"", rows, None, upload(places, torch.int64, self._device), None, None)
        return rows
