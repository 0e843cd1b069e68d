"""Takes a query's ids to their owners, the rows back, and the gradients to the owners again.

A lookup is two ordinary ones. Each owner runs all ranks' requests as one query on its share; the asker then runs a
second query on the replies, as if they were a table. A gradient is summed by the second query's rows, goes back the way
that they came, and is then an ordinary gradient of the owner's query.

Ids that have travelled are a `Trip`, kept as the query's lease. Its ticket is the same on every rank, so if all ranks
show the same ticket, the ids need not travel again.
"""

import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.cpu.sharding.choice import choose_pooled
from hotrow.cpu.sharding.owners import merge_requests, new_floats
from hotrow.cpu.sharding.requests import split_query
from hotrow.embeddings.collection import example_array
from hotrow.embeddings.gradient import Gradient
from hotrow.embeddings.layout import UNPOOLED, Layout
from hotrow.embeddings.placement import Rows
from hotrow.embeddings.query import Groups, Query
from hotrow.embeddings.resolver import feature_shape
from hotrow.nn.sharded.channel import Channel, Lines
from hotrow.nn.sharded.share import OwnTables, Share
from hotrow.nn.sharded.staging import on_host

# Tickets that no trip has.
NO_TICKET, DELIVERED, NO_GRADIENT = 0, -1, -2


class Served(Query):
    """A query of this rank's rows only. A table's features, from all ranks, lie one after the other."""

    __slots__ = ("on_device",)

    def __init__(self, layout: Layout, own_layout: Layout, fields: tuple[Array, Array, Array, Array]) -> None:
        super().__init__(layout, *fields)
        self.on_device = None if own_layout is layout else Query(own_layout, *fields)

    @property
    def own(self) -> Query:
        """As the tables that hold the rows know it."""
        return self.on_device or self

    def groups(self, alone: bool = False) -> Groups:
        """Takes a table's features for one, whose ids can be grouped where they lie."""
        if (groups := self._groups) is None:
            firsts = np.flatnonzero(np.diff(self.features[:, 0], prepend=-1))
            features = self.features[firsts]
            features[:, 3] = np.diff(features[:, 2], append=len(self.offsets) - 1)
            groups = self._groups = Query(self.layout, features, self.indices, self.offsets).groups(alone)
        return groups


class Request(NamedTuple):
    words: Array
    word_counts: list[int]
    reply_sizes: list[int]
    second: Query  # of the replies
    groups: Groups  # of `second`
    starts: Array  # in the replies, for each table of `groups`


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


class Trip(NamedTuple):
    ticket: int
    route: Callable[[], Route]  # waits for a prefetch


class Replies(NamedTuple):
    """The rows that came back, as a table."""

    query: Query
    rows: Rows
    memory: Array

    def outputs(self, tensors: bool, joined: bool) -> Array:
        return CPU.lookup_rows(self.query, example_array(tensors), joined, self.rows)

    def weight_gradients(self, grads: Any) -> Array:
        """Needs a lookup of `plain_rows`. `grads` is joined, or a tuple in which some may be None."""
        gradient = Gradient.of_features(self.query, grads) if isinstance(grads, tuple) else Gradient(self.query, grads)
        return CPU.weight_gradients(gradient.query, example_array(True), gradient.values, self.rows)


class Router:
    def __init__(
        self, layout: Layout, share: Share, own: OwnTables, lines: Lines, channels: tuple[Channel, Channel]
    ) -> None:
        self._layout, self._share, self._own = layout, share, own
        self._prefetcher, (self._channel, self._channel_ahead) = lines.prefetcher, channels
        self._tickets, self._tickets_ahead = itertools.count(1, 2), itertools.count(2, 2)
        as_floats = [dataclasses.replace(table, dtype="float32") for table in layout.tables]
        self._reply_specs = Layout(as_floats, layout.optimizer, layout.seed).specs
        self._trains = np.array(layout.trains)
        self._dims = [table.dim for table in layout.tables]

    def nothing(self) -> Query:
        return Gradient.of_tables(self._layout, []).query

    def prefetch(self, query: Query, plain_rows: bool) -> None:
        """Collective. Returns at once."""
        route: Future[Route] = self._prefetcher.submit(self._travel_ahead, query, plain_rows)
        query.lease = Trip(next(self._tickets_ahead), route.result)

    def lookup(self, query: Query, keep: bool, plain_rows: bool = False) -> Replies:
        """Collective. With `plain_rows` no owner pools, so that the replies hold the row of every id."""
        trip = self._join("a lookup", query, self._ticket_of(query), plain_rows)
        assert trip is not None
        query.lease = trip if keep else None
        route = trip.route()
        buffer, served, asked = route.new_buffer()
        failure = None
        try:
            self._own.read_into(route.served.own, buffer, route.starts, keep)
        except Exception as error:
            failure = error
        for start in _starts(route.served_sizes):
            served[start] = failure is not None
        self._channel.swap(asked, served, route.asked_sizes, route.served_sizes)
        if failure is not None or any(asked[start] for start in _starts(route.asked_sizes)):
            query.lease = None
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
            gradient, ticket = Gradient(self.nothing(), []), NO_GRADIENT
        else:
            gradient = self._without_frozen_tables(gradient)
            ticket = self._ticket_of(gradient.query)
        trip = self._join(call, gradient.query, ticket, False)
        if trip is None:
            return gradient if ticket == DELIVERED else None
        route = trip.route()
        buffer, served, asked = route.new_buffer()
        request, ours = route.request, buffer[served.size :]
        values = list(map(on_host, gradient.values)) if isinstance(gradient.values, list) else on_host(gradient.values)
        CPU.sum_into(request.second, request.groups, values, ours, request.starts)
        if gradient.scale != 1:
            torch.from_numpy(ours).mul_(gradient.scale)
        self._channel.swap(served, asked, route.served_sizes, route.asked_sizes)
        self.release(gradient.query)
        return Gradient(route.served, self._by_feature(route, buffer))

    def release(self, query: Query) -> None:
        if isinstance(query, Served):
            self._own._placement.release(query.own)
        else:
            query.lease = None  # the owner's query dies with the trip, and its locks with it

    def _ticket_of(self, query: Query) -> int:
        return DELIVERED if isinstance(query, Served) else query.lease.ticket if query.lease else NO_TICKET

    def _join(self, call: str, query: Query, ticket: int, plain_rows: bool) -> Trip | None:
        """The trip that all ranks are on, which is a new one unless their tickets agree."""
        if ticket == NO_TICKET:
            request = self._request(self._channel, query, plain_rows)
            tickets, sizes = self._channel.meet(call, ticket, request.word_counts)
        else:
            tickets, sizes = self._channel.meet(call, ticket)
            if tickets.count(ticket) == len(tickets):
                return query.lease if ticket > 0 else None
            request = self._request(self._channel, query, plain_rows)
        if any(tickets):
            sizes = self._channel.meet(call, NO_TICKET, request.word_counts).sizes
        route = self._send(self._channel, request, sizes)
        return Trip(next(self._tickets), lambda: route)

    def _travel_ahead(self, query: Query, plain_rows: bool) -> Route:
        channel = self._channel_ahead
        request = self._request(channel, query, plain_rows)
        route = self._send(channel, request, channel.meet("prefetch()", NO_TICKET, request.word_counts).sizes)
        self._own._placement.prefetch(route.served.own)
        return route

    def _request(self, channel: Channel, query: Query, plain_rows: bool) -> Request:
        share, alone = self._share, channel is self._channel_ahead
        with channel.failing_together():
            pooled = (
                np.zeros(len(query.features), bool) if plain_rows else choose_pooled(query, share.homes, share.ranks)
            )
            groups = Query(self._layout, query.features[~pooled], query.indices, query.offsets).groups(alone)
            requests, second, (reply_groups, tables, starts) = split_query(
                query, groups, pooled, share.homes, share.ranks, share.rank, alone
            )
        layout: Any = SimpleNamespace(specs=self._reply_specs[tables])
        return Request(*requests, Query(layout, *second), Groups(*reply_groups), starts)

    def _send(self, channel: Channel, request: Request, sizes: list[int]) -> Route:
        rank, words = self._share.rank, new_floats(sum(sizes)).view(np.int32)
        channel.swap(words, request.words, sizes, request.word_counts)
        fields, starts, served_sizes = merge_requests(self._layout, words, sizes, rank)
        asked_sizes, own_size = list(request.reply_sizes), served_sizes[rank]
        served_sizes[rank] = asked_sizes[rank] = 0
        return Route(
            request, Served(self._layout, self._own._layout, fields), starts, served_sizes, asked_sizes, own_size
        )

    def _without_frozen_tables(self, gradient: Gradient) -> Gradient:
        query, values = gradient.query, gradient.values
        trains = self._trains[query.features[:, 0]]
        if trains.all():
            return gradient
        if not isinstance(values, list):
            axis = int(query.features[0, 1] != UNPOOLED)
            sizes = [feature_shape(query, number)[axis] for number in range(len(trains))]
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            values = [values[:, begin:end] if axis else values[begin:end] for begin, end in bounds]
        self.release(query)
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


def _starts(sizes: list[int]) -> list[int]:
    """Where each other rank's part begins, with its status."""
    return [end - size for end, size in zip(itertools.accumulate(sizes), sizes, strict=True) if size]
