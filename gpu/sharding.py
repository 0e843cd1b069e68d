"""Sharded tables' requests on the device. Only their sizes reach the host, in one wait.

A table's rows are asked for in one of two ways, each a *run*: its distinct rows, each from its owner; or, for one
feature, the sum of each bag's part that a rank holds. A *segment* is what one run asks of one rank. Ids travel sorted
by segment, and where any are to be summed, each has a *tag* with its bag and its weight.

The replies lie in order of segment. A second query, whose ids say at which float each of their rows starts, makes the
output from them, and sums the gradient into the same places.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.device import current_stream
from hotrow.gpu.queries import DeviceQuery, arrays_of, group_by_row, places_by_id
from hotrow.gpu.table_streams import streams_of, upload
from hotrow.spec import UNPOOLED, Groups, Layout, Query
from hotrow.spec.table import POOLINGS

SUM, MEAN = POOLINGS.index("sum"), POOLINGS.index("mean")
IDS_FOR_EACH_ROW = 2  # a guess, since learning the distinct rows first would take another wait and another sort
_HASH = 0x9E3779B97F4A7C15 - 2**64
_PLAIN_TAG = int(np.array([0, np.float32(1).view(np.int32)], np.int32).view(np.int64)[0])

# A header is these flags, and then for each segment its table, pooling, bags and ids.
TAGGED, WEIGHTED, LONG_BAGS, FLAGS = range(4)


class Request(NamedTuple):
    headers: list[Array]  # for each rank
    ids: Tensor
    tags: Tensor | None
    id_counts: list[int]  # for each rank, as are the floats of its reply
    reply_sizes: list[int]
    second: Query
    distinct: Groups  # the ids that are asked for once, however often they occur

    @property
    def word_counts(self) -> list[int]:
        return list(map(len, self.headers))

    def words(self, tagged: bool) -> Tensor:
        """int64 [ids, 1], or with tags [ids, 2]."""
        if not tagged:
            return self.ids[:, None]
        return torch.stack([self.ids, torch.full_like(self.ids, _PLAIN_TAG) if self.tags is None else self.tags], 1)


def _upload(device: torch.device, *columns: Array) -> Tensor:
    return upload(np.stack(columns), torch.int64, device)


def _starts(sizes: Array) -> Array:
    return sizes.cumsum() - sizes


def _ranges(device: torch.device, sizes: Array, *columns: Array) -> tuple[Tensor, ...]:
    """For runs of these sizes, end to end: each element's number within its run, and its run's entry of each column."""
    given, numbers = _upload(device, sizes.cumsum(), _starts(sizes), *columns), torch.arange(sizes.sum(), device=device)
    firsts, *entries = given[1:, torch.searchsorted(given[0], numbers, right=True)]
    return numbers - firsts, *entries


def _reply_floats(layout: Layout, tables: Array, poolings: Array, bags: Array, ids: Array) -> Array:
    """Of segments. Each starts on a 16-byte boundary."""
    rows: Array = np.where(poolings == UNPOOLED, ids, bags)
    return (rows * layout.specs[tables, 1] + 3) // 4 * 4


def _described(query: Query, features: Array, long_bags: bool) -> Any:
    """For a query that the current stream is filling, and whose `Feature`s the host knows."""
    query.on_device = DeviceQuery(features, long_bags)
    arrays_of(query, current_stream(streams_of(query.layout).device))
    return query


def _owners(ids: Tensor, table_owners: Tensor, ranks: int) -> Tensor:
    """A negative table owner stands for a spread table, whose rule is `owner_of` in cpu/sharding/messages.pxd."""
    first = ((ids // ranks * _HASH >> 32) & 0xFFFFFFFF) * ranks >> 32
    return torch.where(table_owners < 0, (ids % ranks + first) % ranks, table_owners)


def _choose_pooled(query: Query, features: Array, holders: Array) -> Array:
    """For each feature, whether fewer rows are likely to come back if the owners sum its table's bags."""
    tables, poolings, _, bags, begins, ends = features.T

    def of_table(values: Array) -> Array:
        return np.bincount(tables, values)[tables]

    rows = np.minimum(of_table(ends - begins) / IDS_FOR_EACH_ROW, query.layout.specs[tables, 0])
    sums = of_table((poolings != SUM) & (poolings != MEAN)) == 0
    return sums & (rows > of_table(bags * holders)) & (not query.trains_weights)


class _Splitter:
    def __init__(self, query: Query, table_owners: Array, ranks: int) -> None:
        self.query, self.ranks, self.device = query, ranks, streams_of(query.layout).device
        self.stream = current_stream(self.device)
        on_device, self.ids, self.offsets, self.weights = arrays_of(query, self.stream)
        self.features, self.long_bags = on_device.features, bool(on_device.long_bags)
        tables = self.features[:, 0]
        self.owners = table_owners[tables]  # by feature, as are these four
        self.holders = np.where(self.owners < 0, ranks, 1)
        self.pooled = _choose_pooled(query, self.features, self.holders)
        self.begins_run = self.pooled | (np.diff(tables, prepend=-1) != 0)
        self.runs = self.begins_run.cumsum() - 1
        self.run_count = int(self.begins_run.sum())
        self.nowhere = ranks * self.run_count  # the segment of what is not sent
        unpooled = Query(query.layout, query.features[~self.pooled], self.ids, self.offsets)
        self.unpooled = _described(unpooled, self.features[~self.pooled], self.long_bags)
        self.distinct = Groups(*group_by_row(self.unpooled, False))

    def distinct_rows(self) -> tuple[Tensor, Tensor]:
        """Their ids, with room to spare, and their segments."""
        ids, order = self.distinct.starts.on(self.stream)
        chosen = ~self.pooled
        sizes = self.features[chosen, 5] - self.features[chosen, 4]
        columns = sizes.cumsum(), self.runs[chosen], self.owners[chosen]
        entry_ends, runs, owners = _upload(self.device, *(np.append(column, 0) for column in columns))
        # Where a table has several features, all of its rows are found at one or another of them.
        row_ends = F.pad(order[1].long(), (1, 0))[entry_ends[:-1]]
        feature = torch.searchsorted(row_ends, torch.arange(len(ids), device=self.device), right=True)
        segments = _owners(ids, owners[feature], self.ranks) * self.run_count + runs[feature]
        return ids, segments.masked_fill_(feature == len(sizes), self.nowhere)

    def ids_to_sum(self) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the pooled features, with their segments and tags. A mean becomes a weighted sum."""
        _, poolings, first_bags, _, begins, ends = self.features[self.pooled].T
        columns = begins, first_bags, poolings, self.runs[self.pooled], self.owners[self.pooled]
        numbers, begin, first_bag, pooling, run, owner = _ranges(self.device, ends - begins, *columns)
        ids = self.ids[positions := begin + numbers]
        bags = torch.searchsorted(self.offsets, positions, right=True) - 1
        weights = torch.ones_like(ids, dtype=torch.float32) if self.weights is None else self.weights[positions]
        if MEAN in poolings:
            items = F.pad((self.ids >= 0).cumsum(0), (1, 0))[self.offsets].diff()
            weights = torch.where(pooling == MEAN, weights / items[bags], weights)
        tags = torch.stack([(bags - first_bag).int(), weights.view(torch.int32)], 1).view(torch.int64)[:, 0]
        segments = _owners(ids, owner, self.ranks) * self.run_count + run
        return ids, segments.masked_fill_(ids < 0, self.nowhere), tags

    def second_query(self, layout: Layout, row_starts: Tensor, segment_starts: Tensor) -> Query:
        """A pooled feature gets new bags after the query's own, with a part from each rank that holds its table."""
        ids = places_by_id(self.unpooled, self.distinct, row_starts)
        offsets, weights, features = self.offsets, self.weights, self.features.copy()
        if (pooled := self.pooled).any():
            tables, bags, holders = features[pooled, 0], features[pooled, 3], self.holders[pooled]
            segments = np.maximum(self.owners[pooled], 0) * self.run_count + self.runs[pooled]
            number, parts, first, dim = _ranges(self.device, bags * holders, holders, segments, layout.specs[tables, 1])
            starts = segment_starts[first + number % parts * self.run_count] + number // parts * dim
            features[pooled, 1], features[pooled, 2] = SUM, len(offsets) - 1 + _starts(bags)
            features[pooled, 4] = len(ids) + _starts(bags * holders)
            features[pooled, 5] = features[pooled, 4] + bags * holders
            offsets = torch.cat([offsets, _ranges(self.device, bags, holders)[1].cumsum(0) + len(ids)])
            ids = torch.cat([ids, starts])
            weights = None if weights is None else F.pad(weights, (0, len(starts)), value=1)
        second = Query(layout, features[:, :4].copy(), ids, offsets, weights)
        return _described(second, features, self.long_bags)


def split_query(query: Query, reply_layout: Layout, table_owners: Array, ranks: int) -> Request:
    """`reply_layout` has the same tables in float32."""
    splitter = _Splitter(query, table_owners, ranks)
    device, firsts, tags = splitter.device, splitter.begins_run, None
    ids, segments = splitter.distinct_rows()
    rows = len(ids)
    if splitter.pooled.any():
        more_ids, more_segments, tags = splitter.ids_to_sum()
        ids, segments = torch.cat([ids, more_ids]), torch.cat([segments, more_segments])
        tags = torch.cat([tags.new_full((rows,), _PLAIN_TAG), tags])
    segments, order = segments.sort(stable=True)
    bounds = torch.searchsorted(segments, torch.arange(splitter.nowhere + 1, device=device))
    sizes = np.diff(bounds.tolist()).astype(np.int64).reshape(ranks, splitter.run_count)

    tables, _, _, bags, _, _ = splitter.features[firsts].T
    pooled, owners = splitter.pooled[firsts], splitter.owners[firsts]
    asks = np.stack(np.broadcast_arrays(tables, np.where(pooled, SUM, UNPOOLED), np.where(pooled, bags, 1), sizes))
    asked = (owners < 0) | (owners == np.arange(ranks)[:, None])
    floats = _reply_floats(reply_layout, *asks) * asked
    weighted = tags is not None and (query.weights is not None or MEAN in splitter.features[splitter.pooled, 1])
    flags = np.array([tags is not None, weighted, splitter.long_bags], np.int64)
    headers = [np.append(flags, asks[:, rank, asked[rank]].T) for rank in range(ranks)]

    columns = _starts(floats.ravel()), reply_layout.specs[asks[0].ravel(), 1]
    segment_starts, dims = _upload(device, *(np.append(column, 0) for column in columns))
    starts = segment_starts[segments] + (torch.arange(len(ids), device=device) - bounds[segments]) * dims[segments]
    row_starts = torch.empty_like(starts).index_copy_(0, order, starts)[:rows]
    second, sent = splitter.second_query(reply_layout, row_starts, segment_starts), order[: sizes.sum()]
    counts = sizes.sum(1).tolist(), floats.sum(1).tolist()
    return Request(headers, ids[sent], None if tags is None else tags[sent], *counts, second, splitter.distinct)


class Asked:
    """What all ranks ask of this one, from their headers."""

    def __init__(self, layout: Layout, headers: list[Array]) -> None:
        self._layout, self._flags = layout, np.any([header[:FLAGS] for header in headers], 0).tolist()
        asks = [header[FLAGS:].reshape(-1, 4) for header in headers]
        floats = [_reply_floats(layout, *its.T) for its in asks]
        self.tagged: bool = self._flags[TAGGED]  # the same on every rank
        self.id_counts = [int(its[:, 3].sum()) for its in asks]
        self.reply_sizes = [int(its.sum()) for its in floats]
        joined = np.concatenate(asks)
        order = np.argsort(joined[:, 0], kind="stable")
        self._asks, self._first_words = joined[order], _starts(joined[:, 3])[order]
        self.starts = _starts(np.concatenate(floats))[order]  # of each feature's rows in the replies

    def merged(self, words: Tensor, kind: type[Query]) -> Any:
        """One query of that kind, in order of table and then of rank."""
        (tables, poolings, bags, ids), device, weights = self._asks.T, words.device, None
        features = np.column_stack([tables, poolings, _starts(bags), bags, _starts(ids), ids.cumsum()])
        numbers, first_word, first_bag = _ranges(device, ids, self._first_words, features[:, 2])
        given = words[first_word + numbers]
        if self.tagged:
            tags = given.view(torch.int32)[:, 2:]
            offsets = torch.searchsorted(first_bag + tags[:, 0], torch.arange(bags.sum() + 1, device=device))
            weights = tags[:, 1].contiguous().view(torch.float32) if self._flags[WEIGHTED] else None
        else:
            offsets = upload(np.append(0, features[:, 5]), torch.int64, device)
        query = kind(self._layout, features[:, :4].copy(), given[:, 0].contiguous(), offsets, weights)
        return _described(query, features, self._flags[LONG_BAGS])
