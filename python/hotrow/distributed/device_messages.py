"""Messages that a GPU makes and reads. In a job on NCCL they never leave the devices: only their sizes reach the hosts.

They travel on the caller's own group, and only from the caller's thread. NCCL can deadlock where two communicators, or
two threads, start collectives in an order that differs between ranks.

A rank that has entered such a collective can no longer hear that another has failed. So the ranks meet just before.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hotrow.arrays import Array
from hotrow.devices import to_host
from hotrow.distributed.channel import Channel
from hotrow.distributed.messages import Replies, Served, reply_layout
from hotrow.distributed.partition import Partition
from hotrow.gpu.device import current_stream
from hotrow.gpu.embeddings import lookup_into, sum_at_ids
from hotrow.gpu.sharding import Asked, Request, split_query
from hotrow.gpu.table_streams import streams_of, wait_for
from hotrow.spec import UNPOOLED, Query
from hotrow.tables.gradient import Gradient
from hotrow.tables.storage.local import Access, LocalStorage


def uses_nccl(group: dist.ProcessGroup | None) -> bool:
    return "cuda:nccl" in dist.get_backend_config(group)


class AtOnce(Executor):
    """In place of a thread for prefetching."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future = Future[Any]()
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


class Route(NamedTuple):
    request: Request
    served: Served
    asked: Asked


class DeviceMessages:
    def __init__(self, shard: LocalStorage, partition: Partition, group: dist.ProcessGroup | None) -> None:
        self._shard, self._partition, self._layout = shard, partition, (layout := shard.layout)
        self._group, self._stays_on_device, self._device = group, uses_nccl(group), streams_of(layout).device
        self._reply_layout = reply_layout(layout)

    def request(self, query: Query, ahead: bool) -> Request:
        return split_query(query, self._reply_layout, self._partition.table_owners, self._partition.ranks)

    def send(self, channel: Channel, request: Request, sizes: list[int], ahead: bool) -> Route:
        headers = np.empty(sum(sizes), np.int64)
        channel.swap(headers, np.concatenate(request.headers), sizes, request.word_counts)
        with channel.together("sending ids"):
            asked = Asked(self._layout, np.split(headers, np.cumsum(sizes[:-1], dtype=np.int64)))
            sent = request.words(asked.tagged)
            words = sent.new_empty((sum(asked.id_counts), sent.shape[1]))
        self._swap(channel, words, sent, asked.id_counts, request.id_counts)
        with channel.failing_together():
            served = asked.merged(words, Served)
            if ahead:  # the cache takes the ids of a prefetch to be complete
                wait_for(current_stream(self._device))
        return Route(request, served, asked)

    def fetch_rows(self, channel: Channel, route: Route, keep: bool) -> Replies:
        request, served, asked = route
        with channel.together("a lookup"):
            theirs, ours = self._new_buffers(route)
            access = Access.READ_AND_KEEP if keep else Access.READ
            self._shard.visit(served, access, lambda rows: lookup_into(served, theirs, asked.starts, rows))
        self._swap(channel, ours, theirs, request.reply_sizes, asked.reply_sizes)
        return Replies.at(request.second, ours.data_ptr(), len(self._layout.tables), ours)

    def return_gradient(self, channel: Channel, route: Route, gradient: Gradient) -> list[Array]:
        request, served, asked = route
        with channel.together("sending gradients"):
            theirs, ours = self._new_buffers(route)
            sum_at_ids(request.second, gradient.values, gradient.scale, ours)
        self._swap(channel, theirs, ours, asked.reply_sizes, request.reply_sizes)
        tables, poolings, _, bags, begins, ends = served.on_device.features.T
        counts, dims = np.where(poolings == UNPOOLED, ends - begins, bags), self._layout.specs[tables, 1]
        places = zip(counts.tolist(), dims.tolist(), asked.starts.tolist(), strict=True)
        return [theirs.as_strided((count, dim), (dim, 1), start) for count, dim, start in places]

    def _new_buffers(self, route: Route) -> list[Tensor]:
        """For the rows that are asked of this rank, and for those that it asks for; or for their gradients."""
        sizes = sum(route.asked.reply_sizes), sum(route.request.reply_sizes)
        return [torch.empty(size, dtype=torch.float32, device=self._device) for size in sizes]

    def _swap(
        self, channel: Channel, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> None:
        """The sizes are along the first axis."""
        if self._stays_on_device:
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
            return
        staged, width = torch.empty(received.shape, dtype=received.dtype, device="cpu"), received.shape[1:].numel()
        sizes = ([size * width for size in each] for each in (received_sizes, sent_sizes))
        channel.swap(staged.numpy().reshape(-1), to_host(sent).reshape(-1), *sizes)
        received.copy_(staged)
