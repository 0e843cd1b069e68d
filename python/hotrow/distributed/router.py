"""Takes a query's ids to their owners, the rows back, and the gradients to the owners again.

A lookup is two ordinary ones. Each owner runs all ranks' requests as one query on its shard; the asker then runs a
second query on the replies, as if they were a table. A gradient is summed by the second query's rows, goes back the way
that they came, and is then an ordinary gradient of the owner's query.

Ids that have travelled are `RoutedIds`, kept as the query's reservation. Their serial number is the same on every rank,
so if all ranks show the same one, the ids need not travel again. Routing happens on the host, wherever the rows are.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.cpu.sharding.choice import choose_pooled
from hotrow.cpu.sharding.owners import merge_requests, new_floats
from hotrow.cpu.sharding.requests import split_query
from hotrow.devices import example_array, on_device, to_host
from hotrow.distributed.channel import Channel
from hotrow.distributed.partition import Partition
from hotrow.spec import UNPOOLED, Groups, Layout, Query, Rows
from hotrow.tables.gradient import Gradient, by_feature, joined_repeats, repeats_of
from hotrow.tables.storage.local import Access, LocalStorage

# In place of a serial number.
UNROUTED, DELIVERED, NO_GRADIENT = 0, -1, -2


def _on_host(gradient: Array) -> Array:
    return gradient.cpu() if on_device(gradient) else gradient


class Served(Query):
    """A query of this rank's rows only. A table's features, from all ranks, lie one after the other."""

    __slots__ = ()

    def for_grouping(self) -> Query:
        """Takes a table's features for one, whose ids the CPU can group where they lie."""
        if self.layout.device != "cpu":
            return self
        firsts = np.flatnonzero(np.diff(self.features[:, 0], prepend=-1))
        features = self.features[firsts]
        features[:, 3] = np.diff(features[:, 2], append=len(self.offsets) - 1)
        return Query(self.layout, features, self.indices, self.offsets)


class Request(NamedTuple):
    words: Array
    word_counts: list[int]
    reply_sizes: list[int]
    second: Query  # of the replies
    groups: Groups  # of `second`
    starts: Array  # in the replies, for each table of `groups`
    distinct: Groups  # the ids that are asked for once, however often they occur


class Route(NamedTuple):
    """Rows, or their gradients, lie in one buffer: those asked of us, our own, and those that we asked of others."""

    request: Request
    served: Served
    starts: Array  # of each feature of `served`
    served_sizes: list[int]  # for each rank, and 0 for this one
    asked_sizes: list[int]
    own_size: int

    def new_buffer(self) -> tuple[Array, Array, Array]:
        """The whole, and its first and last part."""
        served = sum(self.served_sizes)
        buffer = new_floats(served + self.own_size + sum(self.asked_sizes))
        return buffer, buffer[:served], buffer[served + self.own_size :]


class RoutedIds(NamedTuple):
    serial: int
    route: Callable[[], Route]  # waits for a prefetch


class Replies(NamedTuple):
    """The rows that came back, as a table."""

    query: Query
    rows: Rows
    memory: Array

    def weight_gradients(self, grads: Sequence[Array], joined: bool) -> Array:
        query, values, _ = Gradient.of_results(self.query, list(map(_on_host, grads)), joined)
        return CPU.weight_gradients(query, example_array(True), values, self.rows)


class Router:
    def __init__(
        self, shard: LocalStorage, partition: Partition, prefetcher: Executor, channel: Channel, channel_ahead: Channel
    ) -> None:
        self._shard, self._partition, self._layout = shard, partition, (layout := shard.layout)
        self._prefetcher, self._channel, self._channel_ahead = prefetcher, channel, channel_ahead
        self._serials, self._serials_ahead = itertools.count(1, 2), itertools.count(2, 2)
        as_floats = [dataclasses.replace(table, dtype="float32") for table in layout.tables]
        self._reply_specs = Layout(as_floats, layout.optimizer, layout.seed).specs
        self._trains = np.array(layout.trains)
        self._counting = [table for table in layout.admitting if layout.trains[table]]
        self._dims = [table.dim for table in layout.tables]

    def nothing(self) -> Query:
        return Gradient.of_tables(self._layout, []).query

    def prefetch(self, query: Query) -> None:
        """Collective. Returns at once."""
        route = self._prefetcher.submit(self._travel_ahead, _host_query(query))
        query.reservation = RoutedIds(next(self._serials_ahead), route.result)

    def lookup(self, query: Query, keep: bool) -> Replies:
        """Collective."""
        routed = self._join("a lookup", query, self._serial_of(query))
        assert routed is not None
        query.reservation = routed if keep else None
        route = routed.route()
        buffer, served, asked = route.new_buffer()
        failure = None
        try:
            self._read_into(route.served, buffer, route.starts, keep)
        except Exception as error:
            failure = error
        for start in _starts(route.served_sizes):
            served[start] = failure is not None
        self._channel.swap(asked, served, route.asked_sizes, route.served_sizes)
        if failure is not None or any(asked[start] for start in _starts(route.asked_sizes)):
            query.reservation = None
            with self._channel.together("a lookup"):
                if failure is not None:
                    raise failure
        addressing = np.zeros((len(self._dims), 4), np.int64)
        addressing[:, :2] = buffer.ctypes.data + served.nbytes, buffer.itemsize
        return Replies(route.request.second, Rows(addressing), buffer)

    def deliver(self, call: str, gradient: Gradient | None) -> Gradient | None:
        """Collective. Returns all ranks' gradients of this rank's rows, or None if no rank has any.

        The sum over the ranks is what it was, so the result may be added to, scaled, and delivered again.
        """
        if gradient is None:
            gradient, serial = Gradient(self.nothing(), []), NO_GRADIENT
        else:
            gradient = self._without_frozen_tables(gradient)
            serial = self._serial_of(gradient.query)
        routed = self._join(call, gradient.query, serial)
        if routed is None:
            return gradient if serial == DELIVERED else None
        route = routed.route()
        buffer, served, asked = route.new_buffer()
        request, ours = route.request, buffer[served.size :]
        values = gradient.values
        values = list(map(_on_host, values)) if isinstance(values, list) else _on_host(values)
        CPU.sum_into(request.second, request.groups, values, ours, request.starts)
        if gradient.scale != 1:
            torch.from_numpy(ours).mul_(gradient.scale)
        self._channel.swap(served, asked, route.served_sizes, route.asked_sizes)
        if self._counting:
            route.served.repeats = self._send_repeats(call, gradient.query, request.distinct)
        self.unlock(gradient.query)
        return Gradient(route.served, self._by_feature(route, buffer))

    def unlock(self, query: Query) -> None:
        if isinstance(query, Served):
            self._shard.unlock(query)
        else:
            query.reservation = None  # the owner's query dies with the route, and its locks with it

    def _send_repeats(self, call: str, query: Query, distinct: Groups) -> Array:
        """Tells the owners of the occurrences that the ids' messages leave out."""
        parts = [repeats_of(query, distinct, table) for table in self._counting]
        owners = [self._partition.owners(n, its[:, 1].copy()) for n, its in zip(self._counting, parts, strict=True)]
        repeats, owner = np.concatenate(parts), np.concatenate(owners)
        received = self._channel.all_to_all(call, [repeats[owner == rank] for rank in range(self._channel.count)])
        return joined_repeats(part.view(np.int64).reshape(-1, 3) for part in received)

    def _read_into(self, query: Query, out: Array, starts: Array, keep: bool) -> None:
        """Each feature's rows go to the flat float32 ndarray `out`, from its entry of `starts` on."""
        if self._layout.device == "cpu":
            access = Access.READ_AND_KEEP if keep else Access.READ
            self._shard.visit(query, access, lambda rows: CPU.lookup_into(query, out, starts, rows))
        else:
            for start, rows in zip(starts.tolist(), self._shard.lookup(query, out, False, keep), strict=True):
                out[start : start + rows.size] = rows.reshape(-1)

    def _serial_of(self, query: Query) -> int:
        return DELIVERED if isinstance(query, Served) else query.reservation.serial if query.reservation else UNROUTED

    def _join(self, call: str, query: Query, serial: int) -> RoutedIds | None:
        """All ranks' ids, which are routed anew unless their serial numbers agree."""
        if serial == UNROUTED:
            request = self._request(self._channel, _host_query(query))
            serials, sizes = self._channel.meet(call, serial, request.word_counts)
        else:
            serials, sizes = self._channel.meet(call, serial)
            if serials.count(serial) == len(serials):
                return query.reservation if serial > 0 else None
            request = self._request(self._channel, _host_query(query))
        if any(serials):
            sizes = self._channel.meet(call, UNROUTED, request.word_counts).sizes
        route = self._send(self._channel, request, sizes)
        return RoutedIds(next(self._serials), lambda: route)

    def _travel_ahead(self, query: Query) -> Route:
        channel = self._channel_ahead
        request = self._request(channel, query)
        route = self._send(channel, request, channel.meet("prefetch()", UNROUTED, request.word_counts).sizes)
        self._shard.prefetch(route.served)
        return route

    def _request(self, channel: Channel, query: Query) -> Request:
        """Where the weights need a gradient no owner pools, so that the replies hold the row of every id."""
        owners, background = self._partition.table_owners, channel is self._channel_ahead
        with channel.failing_together():
            pooled = np.zeros(len(query.features), bool)
            pooled = pooled if query.trains_weights else choose_pooled(query, owners, channel.count)
            unpooled = Query(self._layout, query.features[~pooled], query.indices, query.offsets)
            groups = Groups(*CPU.group_by_row(unpooled, background))
            requests, second, (reply_groups, tables, starts) = split_query(
                query, groups, pooled, owners, channel.count, channel.rank, background
            )
        layout: Any = SimpleNamespace(specs=self._reply_specs[tables])
        return Request(*requests, Query(layout, *second), Groups(*reply_groups), starts, groups)

    def _send(self, channel: Channel, request: Request, sizes: list[int]) -> Route:
        rank, words = self._partition.rank, new_floats(sum(sizes)).view(np.int32)
        channel.swap(words, request.words, sizes, request.word_counts)
        fields, starts, served_sizes = merge_requests(self._layout, words, sizes, rank)
        asked_sizes, own_size = list(request.reply_sizes), served_sizes[rank]
        served_sizes[rank] = asked_sizes[rank] = 0
        return Route(request, Served(self._layout, *fields), starts, served_sizes, asked_sizes, own_size)

    def _without_frozen_tables(self, gradient: Gradient) -> Gradient:
        query, values = gradient.query, gradient.values
        trains = self._trains[query.features[:, 0]]
        if trains.all():
            return gradient
        if not isinstance(values, list):
            values = by_feature(query, values)
        self.unlock(query)
        kept = [value if its_table_trains else None for value, its_table_trains in zip(values, trains, strict=True)]
        return Gradient.of_features(query, kept)._replace(scale=gradient.scale)

    def _by_feature(self, route: Route, buffer: Array) -> list[Array]:
        query = route.served
        tables, poolings, first_bags, bags = query.features.T
        counts = np.where(poolings == UNPOOLED, query.offsets[first_bags + bags] - query.offsets[first_bags], bags)
        return [
            np.ndarray((count, self._dims[table]), np.float32, buffer, 4 * start)
            for table, count, start in zip(tables.tolist(), counts.tolist(), route.starts.tolist(), strict=True)
        ]


def _host_query(query: Query) -> Query:
    if query.layout.device == "cpu":
        return query
    copy = Query(query.layout, query.features, *map(to_host, (query.indices, query.offsets, query.weights)))
    copy.trains_weights = query.trains_weights
    return copy


def _starts(sizes: list[int]) -> list[int]:
    """Where each other rank's part begins, with its status."""
    return [end - size for end, size in zip(itertools.accumulate(sizes), sizes, strict=True) if size]
