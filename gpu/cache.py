"""The row cache in GPU memory. It offers what the CPU's offers, and makes the same decisions.

One thread does all of its work, on the side stream, and has waited for that stream when it answers. So callers on any
stream may use what they are given, and Ctrl-C, which only the main thread gets, cannot leave the cache half changed.

Ending a lease only sets a flag, or lets the lease die. The thread unlocks its rows before the next thing it does, once
the kernels queued so far have run: so a line is never reused under a lookup or an update that is still to come.
"""

import os
import queue
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.background import Background
from hotrow.cpu.store.control import Log
from hotrow.gpu.cache_banks import CONFLICT, EVICTED_CLEAN_ROW, Bank
from hotrow.gpu.device import current_stream, plain
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import on_host
from hotrow.gpu.table_streams import CrossStream, streams_of, upload
from hotrow.spec import CachePlan, Layout

__all__ = ["row_cache"]

Result = TypeVar("Result")
COUNTS = "hits", "misses", "conflict_misses", "evictions", "locked_lines", "pad_rows", "pad_bytes"


def _distinct(keys: Array) -> tuple[Array, Any, Any]:
    """As `np.unique` gives them, with its index and inverse. Those of training are distinct and rising already."""
    if (keys[1:] > keys[:-1]).all():
        return keys, slice(None), slice(None)
    return np.unique(keys, return_index=True, return_inverse=True)


class Claim:
    """The locks of one lease. The cache keeps it until it has undone them."""

    def __init__(self, runs: Array, held: Tensor, tables: int) -> None:
        self.runs, self.held = runs, held  # for each id, the slot that it has locked, or 0
        self.in_pad: list[tuple[Bank, Array]] = []
        self.changed_tables = bytes(tables)
        self.lease: Callable[[], Lease | None] = lambda: None


class Lease:
    """The locks on one batch's rows. `places` has the address of each id's record, or -1."""

    def __init__(self, cache: "RowCache", claim: Claim | None, places: Any) -> None:
        self.places, self._claim = places, claim
        self._cache = weakref.ref(cache)  # a batch that outlives its tables must not keep their memory
        if claim is not None:
            claim.lease = weakref.ref(self)

    @property
    def live(self) -> bool:
        return self._claim is not None and (cache := self._cache()) is not None and not cache.retired

    def release(self) -> None:
        self._claim = None

    def write(self, changed_tables: bytes, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `work`, and ends the lease. The rows of the tables with a nonzero byte are then dirty.

        That holds whatever `work` raises, but for the FloatingPointError of an update that was refused.
        """
        if (claim := self._claim) is not None:
            claim.changed_tables = changed_tables
        try:
            return work(*arguments)
        except FloatingPointError:
            if claim is not None:
                claim.changed_tables = bytes(len(changed_tables))
            raise
        finally:
            self.release()


class RowCache:
    def __init__(self, layout: Layout, plan: CachePlan, log: Log) -> None:
        self.retired, self._log = False, log
        self._specs, self._streams = layout.specs, streams_of(layout)
        self._streams.works_aside = True
        self._counts = dict.fromkeys(COUNTS, 0)
        self._claims: list[Claim] = []
        self._clock = 0
        self._behind = False  # the last write-back failed
        self._busy = False
        self._process, self._thread = os.getpid(), Background(1, optional=False)
        self._call(self._allocate, plan, log)

    def acquire(
        self,
        ids: Array,
        runs: list[tuple[int, int, int]],
        distinct: bool = False,
        counts_hits: bool = True,
        background: bool = False,
    ) -> Lease:
        """Locks the rows of int64 `ids`, and loads those that are missing. Ids may repeat, and -1 has no row.

        `runs` lists (start, stop, table) for runs of ids. A `background` caller has waited for its ids; otherwise the
        current stream may still be making them. A retired cache gives a lease that is not live.
        """
        given = CrossStream(self._streams, ids) if isinstance(ids, Tensor) and not background else ids
        return self._call(self._acquire, given, runs, counts_hits) or Lease(self, None, None)

    def flush(self) -> None:
        """Appends every dirty row to the store; the lines stay. The caller keeps updates out."""
        self._call(self._flush)

    def dirty_rows(self) -> list[tuple[int, Array, Array]]:
        """Copies on the host of the rows that are newer than the store's. It changes neither the cache nor the store.

        Each table that has any gives its number, int64 ids and uint8 records. The caller keeps updates out.
        """
        return self._call(self._copy_dirty) or []

    def peek(self, table: int, ids: Array, out: Array) -> Array:
        """Which rows exist. Their records go to `out`, unless that is None. The caller keeps updates out."""
        self.flush()
        return self._log.read_records(table, ids, out)

    def forget(self, table: int, ids: Array) -> None:
        """For rows that have changed in the store. That retires the cache, which must have no dirty rows."""
        self.retire()

    def replace(self, table: int, ids: Array, records: Array) -> None:
        """Gives the store these records, or without any deletes the rows. That retires the cache."""
        self.flush()
        self.retire()
        self._log.change_records(table, ids[self.peek(table, ids, None)] if records is None else ids, records)

    def retire(self) -> None:
        """Waits for the calls in progress, and drops the lines."""
        if self._process == os.getpid():
            self._call(self._drop)
        self.retired = True
        self._thread.close()

    def counts(self) -> dict[str, int]:
        """Those from before the batch that is being loaded, if there is one."""
        if not self._busy:
            self._call(self._count)
        return dict(self._counts)

    def _call(self, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if the cache is retired."""
        if self.retired:
            return None
        if self._process != os.getpid():
            raise RuntimeError("tables on a GPU cannot be used in a forked process")
        answers: queue.SimpleQueue[tuple[Result | None, Exception | None]] = queue.SimpleQueue()
        self._thread.submit(lambda: answers.put(self._answer(work, arguments)))
        while True:
            try:
                result, error = answers.get(timeout=0.1)
                break
            except queue.Empty:
                if self.retired:  # meanwhile, so that the thread may have ended
                    return None
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or its traceback would be a cycle, and keep the caller's batch

    def _answer(
        self, work: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> tuple[Result | None, Exception | None]:
        if self.retired:
            return None, None
        try:
            with self._streams.in_background():
                return work(*arguments), None
        except Exception as error:
            return None, error
        finally:
            self._busy = False

    def _allocate(self, plan: CachePlan, log: Log) -> None:
        self._banks = [Bank(planned, self._streams, log) for planned in plan.banks]
        self._tally = torch.zeros(3, dtype=torch.int64, device=self._streams.device)
        # For each table, a `Run` of row_cache.cu that lacks only its ids.
        self._runs = np.zeros((len(self._specs), 10), np.int64)
        self._bank_numbers = np.zeros(len(self._specs), np.int64)
        for number, bank in enumerate(self._banks):
            self._runs[bank.tables, :6], self._runs[bank.tables, 6] = bank.described, bank.first_keys.view(np.int64)
            self._bank_numbers[bank.tables] = number

    def _drop(self) -> None:
        self.retired = True
        self._banks, self._claims = [], []

    def _settle(self, flushing: bool = False) -> None:
        """Unlocks the rows of the leases that have ended. For a flush, the others' changes count already."""
        ended = [(lease := claim.lease()) is None or not lease.live for claim in self._claims]
        if flushing or any(ended):
            self._streams.follow_turns()
        for claim, unlock in zip(self._claims, ended, strict=True):
            if unlock or (flushing and any(claim.changed_tables)):
                kernels.release_lines(claim.runs, claim.changed_tables, claim.held, unlock, self._tally)
                for bank, keys in claim.in_pad:
                    bank.release(keys, claim.changed_tables, unlock)
        self._claims = [claim for claim, unlock in zip(self._claims, ended, strict=True) if not unlock]

    def _count(self) -> None:
        self._settle()
        self._measure()

    def _measure(self) -> None:
        self._counts |= {
            "locked_lines": self._tally.tolist()[0],
            "pad_rows": sum(len(bank.pad.keys) for bank in self._banks),
            "pad_bytes": sum(bank.pad_bytes() for bank in self._banks),
        }

    def _acquire(self, given: Any, runs: list[tuple[int, int, int]], counts_hits: bool) -> Lease:
        self._busy = True
        self._settle()
        if isinstance(given, CrossStream):
            (given,) = given.on(current_stream(self._streams.device))
        ids = plain(upload(given, torch.int64, self._streams.device))
        listed = np.array(runs, np.int64).reshape(-1, 3)
        described = self._runs[listed[:, 2]]
        described[:, 7:] = listed
        places, held = ids.new_empty(len(ids)), ids.new_empty(len(ids))
        misses = ids.new_empty((int((listed[:, 1] - listed[:, 0]).sum()), 4))
        self._clock = (self._clock + 1) % 2**32
        self._tally[1:].zero_()
        kernels.probe_cache(described, ids, self._clock, places, held, misses, self._tally)
        self._claims.append(claim := Claim(described, held, len(self._specs)))
        _, hits, missed = self._tally.tolist()
        if missed:
            hits += self._bring(misses[:missed], claim, places)
        self._counts["hits"] += hits * counts_hits
        self._measure()
        return Lease(self, claim, places)

    def _bring(self, misses: Tensor, claim: Claim, places: Tensor) -> int:
        """Gives each `Miss` of row_cache.cu a place with its row in it. Returns how many rows the pad had."""
        # While the store takes no rows, evicting more of them would only pile them up in the pad.
        if self._behind:
            self._write_back()
        columns, in_pad, loaded = on_host(misses.T.index_select(1, misses[:, 0].argsort())), 0, 0
        numbers = self._bank_numbers[columns[1]]
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            bank = self._banks[number]
            positions, tables, ids, sets = columns if len(self._banks) == 1 else columns.compress(numbers == number, 1)
            keys, firsts, rows = _distinct((self._runs[:, 6][tables] + ids).view(np.uint64))
            admitted = bank.admit(keys, sets[firsts], positions[firsts], self._specs, self._clock, self._tally)
            claim.in_pad.append((bank, keys[admitted.slots == 0]))
            found = np.stack([positions, admitted.places[rows], np.zeros_like(positions)])
            found[2, firsts] = admitted.slots
            at, its_places, its_slots = upload(found, torch.int64, places.device)
            claim.held.index_copy_(0, at, its_slots)
            places.index_copy_(0, at, its_places)
            self._counts["conflict_misses"] += int((admitted.outcomes == CONFLICT).sum())
            self._counts["evictions"] += int((admitted.outcomes >= EVICTED_CLEAN_ROW).sum())
            self._counts["misses"] += len(admitted.outcomes)
            in_pad, loaded = in_pad + len(keys) - len(admitted.outcomes), loaded + len(admitted.outcomes)
        locks = np.concatenate([bank.pad.locks for bank in self._banks])
        if loaded and 4 * (locks == 0).sum() >= len(locks):
            self._write_back()
        return in_pad

    def _write_back(self, locked_too: bool = False) -> None:
        self._behind = True
        try:
            for bank in self._banks:
                bank.write_pad(locked_too)
            self._behind = False
        finally:
            for bank in self._banks:
                bank.sweep_pad()

    def _flush(self) -> None:
        self._busy = True
        self._settle(flushing=True)
        self._write_back(locked_too=True)
        for bank in self._banks:
            bank.write_lines()

    def _copy_dirty(self) -> list[tuple[int, Array, Array]]:
        self._busy = True
        self._settle(flushing=True)
        return sorted((rows for bank in self._banks for rows in bank.dirty_rows()), key=lambda rows: rows[0])


def row_cache(layout: Layout, plan: CachePlan, log: Log, inherited: bool) -> RowCache:
    """No forked child can use a GPU's."""
    return RowCache(layout, plan, log)
