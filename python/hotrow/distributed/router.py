"""Takes a query's ids to their owners, the rows back, and the gradients to the owners again.

A lookup is two ordinary ones. Each owner runs all ranks' requests as one query on its shard; the asker then runs a
second query on the replies, as if they were a table. A gradient is summed by the second query's rows, goes back the way
that they came, and is then an ordinary gradient of the owner's query.

Ids that have travelled are `RoutedIds`, kept as the query's reservation. Their serial number is the same on every rank,
so if all ranks show the same one, the ids need not travel again.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.distributed.channel import Channel
from hotrow.distributed.messages import Messages, Replies, Served
from hotrow.distributed.partition import Partition
from hotrow.spec import Groups, Query
from hotrow.tables.gradient import Gradient, by_feature, joined_repeats, repeats_of
from hotrow.tables.storage.local import LocalStorage

# In place of a serial number.
UNROUTED, DELIVERED, NO_GRADIENT = 0, -1, -2


class RoutedIds(NamedTuple):
    serial: int
    route: Callable[[], Any]  # waits for a prefetch


class Router:
    def __init__(
        self,
        shard: LocalStorage,
        partition: Partition,
        messages: Messages,
        prefetcher: Executor,
        channel: Channel,
        channel_ahead: Channel,
    ) -> None:
        self._shard, self._partition, self._messages, self._layout = shard, partition, messages, shard.layout
        self._prefetcher, self._channel, self._channel_ahead = prefetcher, channel, channel_ahead
        self._serials, self._serials_ahead = itertools.count(1, 2), itertools.count(2, 2)
        self._trains = np.array(shard.layout.trains)
        self._counting = [table for table in shard.layout.admitting if shard.layout.trains[table]]

    def nothing(self) -> Query:
        return Gradient.of_tables(self._layout, []).query

    def prefetch(self, query: Query) -> None:
        """Collective."""
        route = self._prefetcher.submit(self._travel_ahead, query)
        query.reservation = RoutedIds(next(self._serials_ahead), route.result)

    def lookup(self, query: Query, keep: bool) -> Replies:
        """Collective."""
        routed = self._join("a lookup", query, self._serial_of(query))
        assert routed is not None
        query.reservation = None
        replies = self._messages.fetch_rows(self._channel, routed.route(), keep)
        query.reservation = routed if keep else None
        return replies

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
        values = self._messages.return_gradient(self._channel, route, gradient)
        if self._counting:
            route.served.repeats = self._send_repeats(call, gradient.query, route.request.distinct)
        self.unlock(gradient.query)
        return Gradient(route.served, values)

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

    def _serial_of(self, query: Query) -> int:
        return DELIVERED if isinstance(query, Served) else query.reservation.serial if query.reservation else UNROUTED

    def _join(self, call: str, query: Query, serial: int) -> RoutedIds | None:
        """All ranks' ids, which are routed anew unless their serial numbers agree."""
        if serial == UNROUTED:
            request = self._request(self._channel, query)
            serials, sizes = self._channel.meet(call, serial, request.word_counts)
        else:
            serials, sizes = self._channel.meet(call, serial)
            if serials.count(serial) == len(serials):
                return query.reservation if serial > 0 else None
            request = self._request(self._channel, query)
        if any(serials):
            sizes = self._channel.meet(call, UNROUTED, request.word_counts).sizes
        route = self._messages.send(self._channel, request, sizes, False)
        return RoutedIds(next(self._serials), lambda: route)

    def _travel_ahead(self, query: Query) -> Any:
        channel = self._channel_ahead
        request = self._request(channel, query, ahead=True)
        sizes = channel.meet("prefetch()", UNROUTED, request.word_counts).sizes
        route = self._messages.send(channel, request, sizes, True)
        self._shard.prefetch(route.served)
        return route

    def _request(self, channel: Channel, query: Query, ahead: bool = False) -> Any:
        with channel.failing_together():
            return self._messages.request(query, ahead)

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
