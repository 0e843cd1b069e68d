"""`Embeddings.top_k`: the rows are scored on the tables' device, a chunk at a time, wherever they live.

Each rank searches its own rows for all ranks' queries, and sends back its best.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_ndim, check_strided, is_tensor
from hotrow.backend import cuda_backend
from hotrow.cpu.retrieval.top_k import BestItems
from hotrow.devices import beside, to_host
from hotrow.ops.retrieval.search import search_options
from hotrow.spec import Layout
from hotrow.store import Chunk
from hotrow.tables.records import decode
from hotrow.tables.storage.protocol import Local, Storage

_CALL = "top_k()"
Best = tuple[Array, Array]  # scores and ids


class Search:
    def __init__(self, layout: Layout, table: int, queries: Array, k: Any, exclude: Any) -> None:
        self._layout, self._table, self._like, dim = layout, table, queries, layout.tables[table].dim
        check_float("queries", queries)
        check_strided("queries", queries)
        check_ndim("queries", queries, "[N, D]")
        if queries.shape[1] != dim:
            raise ValueError(f"queries must have the shape [N, {dim}] to match the table, not {list(queries.shape)}")
        self._k, *bags = search_options(queries, k, exclude)
        self._queries = np.asarray(to_host(queries.detach().float() if is_tensor(queries) else queries), np.float32)
        if exclude is None:
            bags = [np.empty(0, np.int64), np.zeros(len(queries) + 1, np.int64)]
        self._excluded, self._offsets = (np.asarray(to_host(each), np.int64) for each in bags)
        self._new_best()  # which checks them

    def run(self, storage: Storage) -> Best:
        search = self._search_rows if storage.ranks.count == 1 else self._search_shards
        with storage.hold.holding(for_one_call=True):
            scores, ids = search(storage)
        return beside(scores, self._like), beside(ids, self._like)

    def _new_best(self) -> BestItems:
        return BestItems(self._queries, self._k, self._excluded, self._offsets, self._layout.tables[self._table].rows)

    def _best_of(self, chunks: Iterable[Chunk]) -> Best:
        if self._layout.device != "cpu":
            return self._best_on_gpu(chunks)
        best, table = self._new_best(), self._layout.tables[self._table]
        for _, ids, records, _ in chunks:
            is_plain = table.dtype == "float32"
            best.add(records.view(np.float32)[:, : table.dim] if is_plain else self._decode(records), ids)
        return best.results()

    def _best_on_gpu(self, chunks: Iterable[Chunk]) -> Best:
        best = cuda_backend().BestRows(self._layout, self._table, self._queries, self._k, self._excluded, self._offsets)
        for chunk in chunks:
            best.add(chunk.ids, chunk.records)
        return best.results()

    def _decode(self, records: Array) -> Array:
        return decode(self._layout, self._table, records)

    def _search_rows(self, storage: Storage) -> Best:
        local: Local = storage.local()[0]
        # Arrays cannot tell cheaply which rows exist, but the best of all rows usually do.
        if best := local.read_in_place(self._table, self._best_of):
            winners = np.unique(best[1][best[1] >= 0])
            with local.exclusive():
                if local.contains(self._table, winners).all():
                    return best
                return self._best_of(local.existing(self._table))
        with local.exclusive():
            chunks = local.existing(self._table)
        return self._best_of(chunks)

    def _search_shards(self, storage: Storage) -> Best:
        ranks, count = storage.ranks, len(self._queries)
        if len({tuple(each) for each in ranks.gather(_CALL, lambda: (self._table, self._k))}) > 1:
            raise ValueError("all ranks must give top_k the same table and k")

        def from_all(array: Array) -> list[Array]:
            return [part.view(array.dtype) for part in ranks.all_to_all(_CALL, [array] * ranks.count)]

        lengths = from_all(np.diff(self._offsets))
        self._queries = np.concatenate(from_all(self._queries)).reshape(-1, self._queries.shape[1])
        self._excluded = np.concatenate(from_all(self._excluded[self._offsets[0] : self._offsets[-1]]))
        self._offsets = np.concatenate([[0], *lengths]).cumsum()
        with ranks.failing_together():
            found = self._search_rows(storage)
        ends = np.cumsum([len(each) for each in lengths])[:-1]

        def to_askers(array: Array) -> Array:
            parts = ranks.all_to_all(_CALL, np.split(array, ends))
            return np.hstack([part.view(array.dtype).reshape(count, self._k) for part in parts])

        scores, ids = map(to_askers, found)
        order = np.lexsort((ids, ids < 0, -scores))[:, : self._k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)
