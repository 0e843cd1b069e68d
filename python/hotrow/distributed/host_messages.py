"""Messages that the CPU makes and reads. cpu/sharding has their format."""

import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.cpu.sharding.choice import choose_pooled
from hotrow.cpu.sharding.owners import merge_requests, new_floats
from hotrow.cpu.sharding.requests import split_query
from hotrow.distributed.channel import Channel
from hotrow.distributed.messages import Replies, Served, reply_layout
from hotrow.distributed.partition import Partition
from hotrow.spec import UNPOOLED, Groups, Query
from hotrow.tables.gradient import Gradient
from hotrow.tables.storage.local import Access, LocalStorage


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


class HostMessages:
    def __init__(self, shard: LocalStorage, partition: Partition) -> None:
        self._shard, self._partition, self._layout = shard, partition, (layout := shard.layout)
        self._reply_specs = reply_layout(layout).specs
        self._dims = [table.dim for table in layout.tables]

    def request(self, query: Query, ahead: bool) -> Request:
        owners, rank, ranks = self._partition.table_owners, self._partition.rank, self._partition.ranks
        pooled = np.zeros(len(query.features), bool) if query.trains_weights else choose_pooled(query, owners, ranks)
        unpooled = Query(self._layout, query.features[~pooled], query.indices, query.offsets)
        groups = Groups(*CPU.group_by_row(unpooled, ahead))
        requests, second, (its_groups, tables, starts) = split_query(query, groups, pooled, owners, ranks, rank, ahead)
        layout: Any = SimpleNamespace(specs=self._reply_specs[tables])
        return Request(*requests, Query(layout, *second), Groups(*its_groups), starts, groups)

    def send(self, channel: Channel, request: Request, sizes: list[int], ahead: bool) -> Route:
        rank, words = self._partition.rank, new_floats(sum(sizes)).view(np.int32)
        channel.swap(words, request.words, sizes, request.word_counts)
        fields, starts, served_sizes = merge_requests(self._layout, words, sizes, rank)
        asked_sizes, own_size = list(request.reply_sizes), served_sizes[rank]
        served_sizes[rank] = asked_sizes[rank] = 0
        return Route(request, Served(self._layout, *fields), starts, served_sizes, asked_sizes, own_size)

    def fetch_rows(self, channel: Channel, route: Route, keep: bool) -> Replies:
        """Each reply starts with whether its owner has failed, which saves a meeting."""
        buffer, served, asked = route.new_buffer()
        failure, access = None, Access.READ_AND_KEEP if keep else Access.READ
        try:
            self._shard.visit(route.served, access, partial(CPU.lookup_into, route.served, buffer, route.starts))
        except Exception as error:
            failure = error
        for start in _starts(route.served_sizes):
            served[start] = failure is not None
        channel.swap(asked, served, route.asked_sizes, route.served_sizes)
        if failure is not None or any(asked[start] for start in _starts(route.asked_sizes)):
            with channel.together("a lookup"):
                if failure is not None:
                    raise failure
        return Replies.at(route.request.second, buffer.ctypes.data + served.nbytes, len(self._dims), buffer)

    def return_gradient(self, channel: Channel, route: Route, gradient: Gradient) -> list[Array]:
        buffer, served, asked = route.new_buffer()
        request, query, ours = route.request, route.served, buffer[served.size :]
        CPU.sum_into(request.second, request.groups, gradient.values, ours, request.starts)
        if gradient.scale != 1:
            torch.from_numpy(ours).mul_(gradient.scale)
        channel.swap(served, asked, route.served_sizes, route.asked_sizes)
        tables, poolings, first_bags, bags = query.features.T
        counts = np.where(poolings == UNPOOLED, query.offsets[first_bags + bags] - query.offsets[first_bags], bags)
        return [
            np.ndarray((count, self._dims[table]), np.float32, buffer, 4 * start)
            for table, count, start in zip(tables.tolist(), counts.tolist(), route.starts.tolist(), strict=True)
        ]


def _starts(sizes: list[int]) -> list[int]:
    """Where each other rank's part begins, with its status."""
    return [end - size for end, size in zip(itertools.accumulate(sizes), sizes, strict=True) if size]
