"""One bank of the GPU's row cache: its lines, its part of the pad, and the rows' way to and from the store.

The lines' directory is on the device, where every id probes it. The pad's rows are there too, but its directory is on
the host, as sorted arrays: only misses look at it, and they are on their way to the store anyway.
Everything here runs on the cache's own thread and stream.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.cpu.runtime.pool import require_room
from hotrow.cpu.store.control import Log
from hotrow.gpu.device import pinned
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import on_host
from hotrow.gpu.table_streams import TableStreams, upload, wait_for_stream
from hotrow.spec import BankPlan

# The outcomes of row_cache.cu.
CONFLICT, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW = 0, 2, 3

DOWNLOAD_BYTES = 32 << 20
SLOTS_FLUSHED_AT_ONCE = 1 << 22


class Pad(NamedTuple):
    """The rows that are outside the lines, by rising key. NumPy moves columns far faster than it does records."""

    keys: Array
    places: Array
    locks: Array
    dirty: Array

    def at(self, chosen: Array) -> "Pad":
        return Pad(*(column[chosen] for column in self))

    def joined(self, other: "Pad") -> "Pad":
        both = Pad(*map(np.concatenate, zip(self, other, strict=True)))
        return both.at(np.argsort(both.keys))


class Admitted(NamedTuple):
    """For each distinct row that missed the lines."""

    places: Array
    slots: Array  # the address of its slot, or 0 in the pad
    outcomes: Array  # only for those that were not in the pad either


class Bank:
    def __init__(self, plan: BankPlan, streams: TableStreams, log: Log) -> None:
        self._streams, self._log, self.line_bytes = streams, log, plan.line_bytes
        self.tables = np.array(list(plan.first_keys))
        self.first_keys = np.array(list(plan.first_keys.values()), np.uint64)
        remedy = "choose a smaller cache_bytes"
        self._lines = streams.allocate((plan.lines, plan.line_bytes), torch.uint8, remedy)
        self._slots = streams.allocate((plan.lines, 2), torch.int64, remedy)
        self._tags = streams.allocate((plan.lines,), torch.int16, remedy)
        addresses = [each.data_ptr() for each in (self._tags, self._slots, self._lines)]
        self.described = np.array([*addresses, plan.sets, plan.ways, plan.line_bytes], np.int64)
        self.pad = Pad(*(np.empty(0, dtype) for dtype in (np.uint64, np.int64, np.int32, bool)))
        self._slabs: list[Tensor] = []
        self._spare = np.empty(0, np.int64)  # the addresses of the slabs' free rows

    def pad_bytes(self) -> int:
        return len(self.pad.keys) * self.line_bytes + sum(column.nbytes for column in self.pad)

    def admit(self, keys: Array, sets: Array, positions: Array, specs: Array, now: int, tally: Tensor) -> Admitted:
        """Locks the rows of distinct, rising keys that are in no line. If it raises, it has changed nothing."""
        at: Array = np.searchsorted(self.pad.keys, keys)
        in_pad = at < len(self.pad.keys)
        in_pad[in_pad] = self.pad.keys[at[in_pad]] == keys[in_pad]
        places, slots = np.zeros((2, len(keys)), np.int64)
        places[in_pad] = self.pad.places[at[in_pad]]
        new, outcomes = np.flatnonzero(~in_pad), np.empty(0, np.int64)
        if len(new):
            sets = sets[new]
            turns = np.argsort(sets * (positions.max() + 1) + positions[new])
            assigned = new[turns]
            outcomes, places[assigned], slots[assigned] = self._assign(keys[new], sets, turns, specs, now, tally)
        self.pad.locks[np.searchsorted(self.pad.keys, keys[in_pad])] += 1
        return Admitted(places, slots, outcomes)

    def _assign(
        self, keys: Array, sets: Array, turns: Array, specs: Array, now: int, tally: Tensor
    ) -> tuple[Array, Array, Array]:
        """Reads the store and allocates first, since nothing can be undone once the slots are taken."""
        device, (tables, ids) = self._streams.device, self._tables_and_ids(keys)
        staging = pinned((len(keys), self.line_bytes), torch.uint8)
        found = self._log.read_records(tables, ids, staging.numpy())
        records = staging.to(device, non_blocking=True) if found.any() else None
        keys, sets, spare = keys[turns], sets[turns], self._spare_rows(len(keys))
        columns = keys.view(np.int64), sets, tables[turns], ids[turns], np.where(found[turns], turns, -1), spare
        set_starts = np.flatnonzero(np.diff(sets, prepend=-1, append=-1))
        given = [upload(array, torch.int64, device) for array in (specs, np.column_stack(columns), set_starts)]
        decisions = tally.new_empty((len(keys), 4))
        kernels.admit_rows(self.described, *given, records, now, decisions, tally)

        outcomes, places, slots, evicted_keys = on_host(decisions.T.contiguous())
        conflict, dirty = outcomes == CONFLICT, outcomes == EVICTED_DIRTY_ROW
        added = Pad(np.where(dirty, evicted_keys.view(np.uint64), keys), spare, conflict, dirty)
        self.pad = self.pad.joined(added.at(np.flatnonzero(conflict | dirty)))
        self._spare = np.concatenate([spare[~(conflict | dirty)], self._spare[len(keys) :]])
        return outcomes, places, slots

    def _spare_rows(self, count: int) -> Array:
        if count > len(self._spare):
            rows = max(count - len(self._spare), len(self.pad.keys) // 2)
            slab = self._streams.allocate((rows, self.line_bytes), torch.uint8, "use smaller batches")
            self._slabs.append(slab)
            self._spare = np.concatenate([self._spare, slab.data_ptr() + self.line_bytes * np.arange(rows)])
        return self._spare[:count]

    def _tables_and_ids(self, keys: Array) -> tuple[Array, Array]:
        members = np.searchsorted(self.first_keys, keys, side="right") - 1
        return self.tables[members], (keys - self.first_keys[members]).view(np.int64)

    def _download(self, places: Array) -> Iterator[tuple[slice, Array]]:
        """The records at these addresses, on the host, a part at a time."""
        step = max(DOWNLOAD_BYTES // self.line_bytes, 1)
        for start in range(0, len(places), step):
            addresses = upload(places[start : start + step], torch.int64, self._streams.device)
            records = pinned((len(addresses), self.line_bytes), torch.uint8)
            kernels.gather_records(addresses, self.line_bytes, records)
            wait_for_stream(self._streams.device)
            yield slice(start, start + step), records.numpy()

    def _append(self, keys: Array, places: Array) -> None:
        for part, records in self._download(places):
            self._log.append_records(*self._tables_and_ids(keys[part]), records)

    def release(self, keys: Array, changed_tables: bytes, unlock: bool) -> None:
        """Of a lease's rows in the pad."""
        at = np.searchsorted(self.pad.keys, keys)
        self.pad.dirty[at] |= np.frombuffer(changed_tables, np.uint8)[self._tables_and_ids(keys)[0]] != 0
        self.pad.locks[at] -= unlock

    def write_pad(self, locked_too: bool) -> None:
        chosen = self.pad.dirty & (locked_too | (self.pad.locks == 0))
        self._append(self.pad.keys[chosen], self.pad.places[chosen])
        self.pad.dirty[chosen] = False

    def sweep_pad(self) -> None:
        """Frees the rows that are neither locked nor dirty."""
        kept = self.pad.dirty | (self.pad.locks > 0)
        self._spare, self.pad = np.concatenate([self._spare, self.pad.places[~kept]]), self.pad.at(np.flatnonzero(kept))
        if not len(self.pad.keys):
            self._slabs, self._spare = [], self._spare[:0]

    def _dirty_lines(self) -> Iterator[tuple[Tensor, Array, Array]]:
        """Some of the slots at a time, with the rising keys and the places of those among them that are dirty."""
        flag = kernels.dirty_flag(self._slots)
        for start in range(0, len(self._slots), SLOTS_FLUSHED_AT_ONCE):
            slots = self._slots[start : start + SLOTS_FLUSHED_AT_ONCE]
            dirty = (slots[:, 1] & flag).nonzero()[:, 0]
            keys, lines = on_host(slots[dirty, 0]).view(np.uint64), on_host(dirty) + start
            rising = np.argsort(keys)
            yield slots, keys[rising], self._lines.data_ptr() + lines[rising] * self.line_bytes

    def write_lines(self) -> None:
        for slots, keys, places in self._dirty_lines():
            self._append(keys, places)
            slots[:, 1].bitwise_and_(~kernels.dirty_flag(slots))

    def dirty_rows(self) -> list[tuple[int, Array, Array]]:
        in_pad = self.pad.keys[self.pad.dirty], self.pad.places[self.pad.dirty]
        keys, places = map(np.concatenate, zip(in_pad, *(found[1:] for found in self._dirty_lines()), strict=True))
        require_room(len(keys) * self.line_bytes, "a copy of the cache's changed rows")
        rising, records = np.argsort(keys), np.empty((len(keys), self.line_bytes), np.uint8)
        for part, downloaded in self._download(places[rising]):
            records[part] = downloaded
        tables, ids = self._tables_and_ids(keys[rising])
        bounds = np.flatnonzero(np.diff(tables, prepend=-1, append=-1))
        return [(int(tables[start]), ids[start:end], records[start:end]) for start, end in pairwise(bounds)]
