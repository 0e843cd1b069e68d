"""The row cache's lines in GPU memory. `DeviceCache` drives them, and calls in here for memory, streams and copies."""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.cpu.cache.device_cache import DIRTY, DeviceCache, DeviceLease
from hotrow.cpu.store.control import Log
from hotrow.devices import to_host
from hotrow.gpu.device import current_stream, pinned
from hotrow.gpu.loader import kernels
from hotrow.gpu.queries import arrays_of
from hotrow.gpu.table_streams import TableStreams, announce, streams_of, upload, wait_for
from hotrow.gpu.tensors import plain
from hotrow.spec import BankPlan, CachePlan, Layout, Query, Rows

__all__ = ["locate_rows", "row_cache"]

DOWNLOAD_BYTES = 32 << 20
SLOTS_LISTED_AT_ONCE = 1 << 22
_REMEDY = "choose a smaller cache_bytes"


class Bank(NamedTuple):
    plan: BankPlan
    tags: Tensor
    slots: Tensor
    lines: Tensor


class Lines:
    announce, wait_for = staticmethod(announce), staticmethod(wait_for)

    def __init__(self, layout: Layout, plan: CachePlan) -> None:
        self.kernels, self._streams = kernels, streams_of(layout)
        self._streams.works_aside = True
        self.turn: AbstractContextManager[Any] = self._streams  # it gives the current stream
        self.slabs: list[Tensor] = []  # of the pad
        weakref.finalize(self, _free_after_turns, self._streams, self.slabs, os.getpid()).atexit = False
        with self._streams:
            self._banks = [self._bank(planned) for planned in plan.banks]
        self.addresses = [[array.data_ptr() for array in bank[1:]] for bank in self._banks]

    def _bank(self, plan: BankPlan) -> Bank:
        rows = (1, torch.int16), (2, torch.int64), (plan.line_bytes, torch.uint8)
        return Bank(plan, *(self._streams.allocate((plan.lines, size), dtype, _REMEDY) for size, dtype in rows))

    def lasting(self, values: Array) -> Tensor:
        """A copy of an int64 ndarray that any stream may use at once."""
        with self._streams as stream:
            copy = self._streams.allocate(values.shape, torch.int64, _REMEDY)
            copy.copy_(self.upload(values))
        wait_for(stream)
        return copy

    def upload(self, values: Array) -> Tensor:
        return plain(upload(values, torch.int64, self._streams.device))

    def pinned(self, size: int) -> Tensor:
        return pinned(size, torch.uint8)

    def aside(self, after_turns: bool) -> AbstractContextManager[Any]:
        """In place of a `turn`, for a prefetch, which waits for lookups and updates only if it must."""
        if after_turns:
            self._streams.follow_turns()
        return nullcontext(self._streams.side)

    def find(self, member: Array, ids: Array) -> tuple[Tensor, Tensor]:
        """The place of each of a table's rows, or -1, and the state of its slot."""
        given = self.upload(ids)
        kernels.find_lines(member, given, places := given.new_empty(len(ids)), states := given.new_empty(len(ids)))
        return places, states

    def download(self, places: Tensor, line_bytes: int) -> Iterator[tuple[slice, Array]]:
        """The records at these addresses, on the host, a part at a time."""
        step = max(DOWNLOAD_BYTES // line_bytes, 1)
        for start in range(0, len(places), step):
            part = slice(start, start + step)
            records = places.new_empty((len(places[part]), line_bytes), dtype=torch.uint8)
            kernels.gather_lines(places[part], line_bytes, records)
            yield part, to_host(records)

    def dirty_rows(self, cleans: bool) -> Iterator[tuple[int, Array, Array]]:
        """Tables' numbers, ids and records. With `cleans`, lines become clean once the caller has had their rows."""
        for bank in self._banks:
            tables, first_keys = list(bank.plan.first_keys), np.array(list(bank.plan.first_keys.values()), np.uint64)
            for start in range(0, len(bank.slots), SLOTS_LISTED_AT_ONCE):
                slots = bank.slots[start : start + SLOTS_LISTED_AT_ONCE]
                dirty = (slots[:, 1] & DIRTY).nonzero()[:, 0]
                keys = to_host(slots[dirty, 0]).view(np.uint64)
                rising = np.argsort(keys)
                places = bank.lines.data_ptr() + (dirty[self.upload(rising)] + start) * bank.plan.line_bytes
                for part, records in self.download(places, bank.plan.line_bytes):
                    its_keys = keys[rising[part]]
                    bounds = pairwise([*np.searchsorted(its_keys, first_keys), len(its_keys)])
                    for table, first_key, (begin, end) in zip(tables, first_keys, bounds, strict=True):
                        if begin < end:
                            yield table, (its_keys[begin:end] - first_key).view(np.int64), records[begin:end]
                if cleans:
                    slots[:, 1].bitwise_and_(~DIRTY)


def _free_after_turns(streams: TableStreams, slabs: list[Tensor], process: int) -> None:
    """torch would hand the pad's memory out again at once, though lookups and updates of its rows may be queued."""
    if slabs and process == os.getpid():
        streams.follow_turns()
        wait_for(streams.side)


def row_cache(layout: Layout, plan: CachePlan, log: Log, inherited: bool) -> DeviceCache:
    """No forked child can use a GPU's."""
    return DeviceCache(Lines(layout, plan), plan, log, layout.specs, layout.admits)


def locate_rows(
    cache: DeviceCache, query: Query, addressing: Array, group: object, reads: bool, background: bool
) -> tuple[DeviceLease, Rows]:
    """Every id is probed, since a thread costs less than learning which ids are distinct."""
    streams = streams_of(query.layout)
    with streams.in_background() if background else nullcontext():
        ids = arrays_of(query, current_stream(streams.device))[1]
        lease = cache.acquire(ids, query.runs(), False, reads, background, reads and not background)
    return lease, Rows(addressing, id_places=lease.places)
