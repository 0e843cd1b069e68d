"""One bank of the GPU's row cache: its lines, its share of the pad, and the rows' way to and from the store.

The lines' directory is on the device, where every id probes it. The pad's rows are there too, but its directory is on
the host, as sorted arrays: only misses look at it, and they are on their way to the store anyway.
Everything here runs on the cache's own thread and stream.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.device import pinned
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import on_host
from hotrow.gpu.residence import Residence, upload, wait_for_stream

if TYPE_CHECKING:
    from hotrow.embeddings.cache_plan import BankPlan
    from hotrow.store import Store

# The outcomes of row_cache.cu.
CONFLICT, TOOK_EMPTY_LINE, EVICTED_CLEAN_ROW, EVICTED_DIRTY_ROW = range(4)

PAD_ROW = np.dtype([("key", np.uint64), ("place", np.int64), ("locks", np.int32), ("dirty", bool)], align=True)
STAGED_BYTES = 32 << 20
SLOTS_FLUSHED_AT_ONCE = 1 << 22


class Admitted(NamedTuple):
    """For each distinct row that missed the lines."""

    places: Array
    slots: Array  # the address of its slot, or 0 in the pad
    outcomes: Array  # only for those that were not in the pad either


class Bank:
    def __init__(self, plan: "BankPlan", residence: Residence, store: "Store") -> None:
        self._residence, self._store, self.line_bytes = residence, store, plan.line_bytes
        self.tables = np.array(list(plan.first_keys))
        self.first_keys = np.array(list(plan.first_keys.values()), np.uint64)
        remedy = "choose a smaller cache_bytes"
        self._lines = residence.allocate((plan.lines, plan.line_bytes), torch.uint8, remedy)
        self._slots = residence.allocate((plan.lines, 2), torch.int64, remedy)
        self._tags = residence.allocate((plan.lines,), torch.int16, remedy)
        addresses = [each.data_ptr() for each in (self._tags, self._slots, self._lines)]
        self.described = np.array([*addresses, plan.sets, plan.ways, plan.line_bytes], np.int64)
        self.pad = np.empty(0, PAD_ROW)  # by key
        self._slabs: list[Tensor] = []
        self._spare = np.empty(0, np.int64)  # the addresses of the slabs' free rows

    def members(self, keys: Array) -> Array:
        """Positions in `tables`."""
        return np.searchsorted(self.first_keys, keys, side="right") - 1

    def admit(self, keys: Array, sets: Array, positions: Array, specs: Array, now: int, tally: Tensor) -> Admitted:
        """Locks the rows of distinct, rising keys that are in no line. If it raises, it has changed nothing."""
        at: Array = np.searchsorted(self.pad["key"], keys)
        in_pad = at < len(self.pad)
        in_pad[in_pad] = self.pad["key"][at[in_pad]] == keys[in_pad]
        places, slots = np.zeros((2, len(keys)), np.int64)
        places[in_pad] = self.pad["place"][at[in_pad]]
        new, outcomes = np.flatnonzero(~in_pad), np.empty(0, np.int64)
        if len(new):
            turns = np.lexsort((positions[new], sets[new]))
            outcomes, places[new[turns]], slots[new[turns]] = self._assign(
                keys[new], sets[new], turns, specs, now, tally
            )
        self.pad["locks"][np.searchsorted(self.pad["key"], keys[in_pad])] += 1
        return Admitted(places, slots, outcomes)

    def _assign(
        self, keys: Array, sets: Array, turns: Array, specs: Array, now: int, tally: Tensor
    ) -> tuple[Array, Array, Array]:
        """Reads the store and allocates first, since nothing can be undone once the slots are taken."""
        device, members = self._residence.device, self.members(keys)
        records, found = self._read(keys)
        ids, sources = keys - self.first_keys[members], np.where(found, np.arange(len(keys)), -1)
        columns = keys.view(np.int64), sets, self.tables[members], ids.view(np.int64), sources
        spare = self._spare_rows(len(keys))
        arrivals = np.column_stack([*(column[turns] for column in columns), spare])
        set_starts = np.flatnonzero(np.diff(arrivals[:, 1], prepend=-1, append=-1))
        given = [upload(array, torch.int64, device) for array in (specs, arrivals, set_starts)]
        decisions = tally.new_empty((len(keys), 4))
        kernels.admit_rows(self.described, *given, records, now, decisions, tally)

        outcomes, places, slots, evicted_keys = on_host(decisions).T
        conflict, dirty = outcomes == CONFLICT, outcomes == EVICTED_DIRTY_ROW
        added = np.empty(len(keys), PAD_ROW)
        added["key"] = np.where(dirty, evicted_keys, arrivals[:, 0]).view(np.uint64)
        added["place"], added["locks"], added["dirty"] = spare, conflict, dirty
        pad = np.concatenate([self.pad, added[conflict | dirty]])
        self.pad = pad[np.argsort(pad["key"], kind="stable")]
        self._spare = np.concatenate([spare[~(conflict | dirty)], self._spare[len(keys) :]])
        return outcomes, places, slots

    def _spare_rows(self, count: int) -> Array:
        if count > len(self._spare):
            rows = max(count - len(self._spare), len(self.pad) // 2)
            slab = self._residence.allocate((rows, self.line_bytes), torch.uint8, "use smaller batches")
            self._slabs.append(slab)
            self._spare = np.concatenate([self._spare, slab.data_ptr() + self.line_bytes * np.arange(rows)])
        return self._spare[:count]

    def _by_table(self, keys: Array) -> Iterator[tuple[int, Array, slice]]:
        """Rising keys as each table's ids, and where those stand."""
        bounds = [*np.searchsorted(keys, self.first_keys).tolist(), len(keys)]
        for table, first_key, begin, end in zip(
            self.tables.tolist(), self.first_keys, bounds, bounds[1:], strict=False
        ):
            if begin < end:
                yield table, (keys[begin:end] - first_key).view(np.int64), slice(begin, end)

    def _read(self, keys: Array) -> tuple[Tensor | None, Array]:
        """The records on their way to the device, and which of them the store had."""
        staging, found = pinned((len(keys), self.line_bytes), torch.uint8), np.empty(len(keys), bool)
        for table, ids, where in self._by_table(keys):
            found[where] = self._store.read(table, ids, staging.numpy()[where])
        return staging.to(self._residence.device, non_blocking=True) if found.any() else None, found

    def _append(self, keys: Array, places: Array) -> None:
        step = max(STAGED_BYTES // self.line_bytes, 1)
        for start in range(0, len(keys), step):
            addresses = upload(places[start : start + step], torch.int64, self._residence.device)
            staging = pinned((len(addresses), self.line_bytes), torch.uint8)
            kernels.gather_records(addresses, self.line_bytes, staging)
            wait_for_stream(self._residence.device)
            for table, ids, where in self._by_table(keys[start : start + step]):
                self._store.append(table, ids, staging.numpy()[where])

    def release(self, keys: Array, changed_tables: bytes, unlock: bool) -> None:
        """Of a lease's rows in the pad."""
        at = np.searchsorted(self.pad["key"], keys)
        self.pad["dirty"][at] |= np.frombuffer(changed_tables, np.uint8)[self.tables[self.members(keys)]] != 0
        self.pad["locks"][at] -= unlock

    def write_pad(self, locked_too: bool) -> None:
        chosen = self.pad["dirty"] & (locked_too | (self.pad["locks"] == 0))
        self._append(self.pad["key"][chosen], self.pad["place"][chosen])
        self.pad["dirty"][chosen] = False

    def sweep_pad(self) -> None:
        """Frees the rows that are neither locked nor dirty."""
        kept = self.pad["dirty"] | (self.pad["locks"] > 0)
        self._spare, self.pad = np.concatenate([self._spare, self.pad["place"][~kept]]), self.pad[kept]
        if not len(self.pad):
            self._slabs, self._spare = [], self._spare[:0]

    def write_lines(self) -> None:
        flag = kernels.dirty_flag(self._slots)
        for start in range(0, len(self._slots), SLOTS_FLUSHED_AT_ONCE):
            slots = self._slots[start : start + SLOTS_FLUSHED_AT_ONCE]
            dirty = (slots[:, 1] & flag).nonzero()[:, 0]
            keys, lines = on_host(slots[dirty, 0]).view(np.uint64), on_host(dirty) + start
            rising = np.argsort(keys)
            self._append(keys[rising], self._lines.data_ptr() + lines[rising] * self.line_bytes)
            slots[:, 1].bitwise_and_(~flag)
