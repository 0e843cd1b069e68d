"""How the sharded tables' bytes travel: all-to-all, through shared memory or on gloo groups of their own."""

import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hotrow import torch_compat
from hotrow.arrays import Array
from hotrow.cpu.sharding.polling import poll
from hotrow.distributed import outboxes

# The caller's thread polls this long before it sleeps: waking takes longer than most collectives, and may change cores.
POLLING_SECONDS = 0.003
KNOWN_TO_ALL = "_hotrow_known_to_all_ranks"


def known_to_all(error: Exception) -> Exception:
    """Marks an error that no other rank needs to be told of."""
    setattr(error, KNOWN_TO_ALL, True)
    return error


class Transport:
    """A gloo group, and outboxes if its ranks share a machine. One thread at a time may use it."""

    def __init__(self, group: dist.ProcessGroupGloo, polling_seconds: float) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self._group, self._polling_seconds = group, polling_seconds
        self._last: Any = None
        self._outboxes = outboxes.connect(self.rank, self.ranks, self._gather)

    def swap(self, received: Array, sent: Array, received_sizes: Sequence[int], sent_sizes: Sequence[int]) -> None:
        """Sends each rank its part of a flat ndarray. The ranks must have agreed on the sizes."""
        sizes = received_sizes, sent_sizes
        try:
            if not (self._outboxes and self._outboxes.swap(received, sent, sizes, self._polling_seconds, self._gather)):
                self._through_gloo(received, sent, sizes)
        except RuntimeError as error:
            message = f"rank {self.rank} of the sharded tables lost another, which died or missed a collective call"
            raise known_to_all(RuntimeError(f"{message}: {error}")) from error

    def _through_gloo(self, received: Array, sent: Array, sizes: tuple[Sequence[int], Sequence[int]]) -> None:
        arguments = torch.from_numpy(received), torch.from_numpy(sent), *sizes
        # It is kept so that gloo's thread does not free it, which would abort an interpreter that is exiting.
        self._last = self._group.alltoall_base(*arguments)  # type: ignore[attr-defined]
        poll(self._last.is_completed, self._polling_seconds)
        self._last.wait()

    def _gather(self, number: int = 0) -> list[int]:
        received = np.empty(self.ranks, np.int64)
        self._through_gloo(received, np.full(self.ranks, number, np.int64), ((), ()))
        return received.tolist()


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started in here inherit SCHED_BATCH, so that they do not preempt the one that wakes them.

    gloo's socket thread spins on a lock that the sending thread holds. If it takes that thread's core, as it does when
    all are busy, the collective stalls for a whole time slice.
    """
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Transports:
    """What the tables on one of the caller's groups share: a group for the caller's thread, and a thread with a group
    of its own for prefetching. On each, collectives are issued in program order. They carry host memory, so both
    use gloo, whatever the caller's group does.

    They meet in the parent's store. `new_group` would need either all ranks of the job, or members that each belong to
    as many groups, and hang otherwise.
    """

    def __init__(self, parent: dist.ProcessGroup) -> None:
        timeout = torch_compat.timeout_of(parent)
        prefixed = dist.PrefixStore  # type: ignore[attr-defined]
        stores = [prefixed(f"hotrow-{use}", parent.get_group_store()) for use in ("caller", "prefetch")]
        with _new_threads_wait_their_turn():
            groups = [dist.ProcessGroupGloo(store, parent.rank(), parent.size(), timeout) for store in stores]
        self.caller, self.prefetch = Transport(groups[0], POLLING_SECONDS), Transport(groups[1], 0)
        self.users = itertools.count(1)
        self.prefetcher = ThreadPoolExecutor(1, "hotrow-exchange")


_transports: "weakref.WeakKeyDictionary[dist.ProcessGroup, Transports]" = weakref.WeakKeyDictionary()


def transports_of(group: Any) -> Transports:
    if not dist.is_initialized():
        raise RuntimeError("sharded tables need torch.distributed: call init_process_group() first, under torchrun")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed group that this rank belongs to, not {group!r}")
    if group not in _transports:
        _transports[group] = Transports(group)
    return _transports[group]
