"""The tables' collectives, which are all all-to-all, through shared memory or on gloo groups of their own.

Every collective call begins with a *meeting*: an exchange of small headers of one size, which name the call. So a rank
that fails can say so in its next header, whichever call the others are in, and ranks that have come to different calls
find out before either misreads the other's data.
"""

import builtins
import itertools
import json
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from hotrow.arrays import Array
from hotrow.cpu.sharding.polling import poll
from hotrow.nn.sharded import outboxes

# The caller's thread polls this long before it sleeps: waking takes longer than most collectives, and may change cores.
POLLING_SECONDS = 0.003
_FAILED = -1  # in place of a call
_KNOWN_TO_ALL = "_hotrow_known_to_all_ranks"


class Meeting(NamedTuple):
    tickets: list[int]
    sizes: list[int]


def _known_to_all(error: Exception) -> Exception:
    setattr(error, _KNOWN_TO_ALL, True)
    return error


def _describe(error: Exception) -> dict[str, Any]:
    kind = next(
        kind for kind in type(error).__mro__ if kind.__module__ == "builtins" and "Unicode" not in kind.__name__
    )
    if isinstance(error, OSError) and error.errno:
        return {"kind": "OSError", "errno": error.errno, "text": error.strerror, "file": error.filename}
    return {"kind": kind.__name__, "text": str(error)}


def _rebuild(rank: int, report: dict[str, Any]) -> Exception:
    text = f"on rank {rank}: {report['text']}"
    if "errno" in report:
        return OSError(report["errno"], text, report["file"])
    return getattr(builtins, report["kind"])(text)


class Line:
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
            raise _known_to_all(RuntimeError(f"{message}: {error}")) from error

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


class Channel:
    """One module's use of a line. `user` tells apart the modules that share it."""

    def __init__(self, line: Line, user: int) -> None:
        self.rank, self.ranks, self.swap = line.rank, line.ranks, line.swap
        self._user = user

    def meet(self, call: str, ticket: int = 0, sizes: Sequence[int] | int = 0) -> Meeting:
        """Gives every rank `ticket` and its entry of `sizes`. Raises if any has failed or is in another call."""
        call = f"{call} of sharded tables {self._user}"
        code = zlib.crc32(call.encode())
        codes, tickets, received_sizes = self._swap_headers(code, ticket, sizes)
        if codes.count(code) < self.ranks:
            self._raise_everywhere(call, None)
        return Meeting(tickets, received_sizes)

    def fail(self, error: Exception) -> NoReturn:
        """Raises `error` here, and its like on the other ranks at their next meeting."""
        if hasattr(error, _KNOWN_TO_ALL):
            raise error
        self._swap_headers(_FAILED, 0, 0)
        self._raise_everywhere("", error)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work after which every rank goes to a meeting."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """No rank goes on from here unless the work succeeded on all."""
        with self.failing_together():
            yield
        self.meet(call)

    def deal(self, call: str, parts: Sequence[Array]) -> list[Array]:
        """Gives each rank the bytes of its part. Returns uint8 arrays, one from each rank."""
        parts = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
        sizes = self.meet(call, 0, [part.size for part in parts]).sizes
        return [part.copy() for part in self._swap_parts(parts, sizes)]  # the copies are aligned

    def gather(self, call: str, compute: Callable[[], Any]) -> list[Any]:
        """What each rank computes, which goes as JSON."""
        with self.failing_together():
            text = np.frombuffer(json.dumps(compute()).encode(), np.uint8)
        return [json.loads(part.tobytes()) for part in self.deal(call, [text] * self.ranks)]

    def from_first(self, call: str, compute: Callable[[], Any]) -> Any:
        """What rank 0 computes."""
        return self.gather(call, compute if self.rank == 0 else lambda: None)[0]

    def _swap_headers(self, code: int, ticket: int, sizes: Sequence[int] | int) -> list[list[int]]:
        sent, received = np.empty((2, self.ranks, 3), np.int64)
        sent[:, 0], sent[:, 1], sent[:, 2] = code, ticket, sizes
        self.swap(received.reshape(-1), sent.reshape(-1), [3] * self.ranks, [3] * self.ranks)
        return received.T.tolist()

    def _swap_parts(self, parts: Sequence[Array], sizes: list[int]) -> list[Array]:
        received = np.empty(sum(sizes), np.uint8)
        self.swap(received, np.concatenate(parts), sizes, [part.size for part in parts])
        return np.split(received, np.cumsum(sizes[:-1], dtype=np.int64))

    def _raise_everywhere(self, call: str, error: Exception | None) -> NoReturn:
        report = {"call": call} if error is None else _describe(error)
        text = np.frombuffer(json.dumps(report, default=str).encode(), np.uint8)
        parts = self._swap_parts([text] * self.ranks, self._swap_headers(0, 0, text.size)[2])
        reports = [json.loads(part.tobytes()) for part in parts]
        error = error or next((_rebuild(rank, each) for rank, each in enumerate(reports) if "kind" in each), None)
        if error is None:
            other = next(rank for rank, each in enumerate(reports) if each != reports[0])
            error = RuntimeError(
                f"rank 0 is in {reports[0]['call']} while rank {other} is in {reports[other]['call']}; "
                "every rank must make the collective calls, in the same order"
            )
        raise _known_to_all(error)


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


class Lines:
    """What the tables on one of the caller's groups share: a group for the caller's thread, and a thread with a group
    of its own for prefetching. On each, collectives are issued in program order. Messages are in host memory, so both
    use gloo, whatever the caller's group does.

    They meet in the parent's store. `new_group` would need either all ranks of the job, or members that each belong to
    as many groups, and hang otherwise.
    """

    def __init__(self, parent: dist.ProcessGroup) -> None:
        timeout = parent._get_backend(parent._device_types[0]).options._timeout
        prefixed = dist.PrefixStore  # type: ignore[attr-defined]
        stores = [prefixed(f"hotrow-{line}", parent.get_group_store()) for line in ("caller", "prefetch")]
        with _new_threads_wait_their_turn():
            groups = [dist.ProcessGroupGloo(store, parent.rank(), parent.size(), timeout) for store in stores]
        self._caller, self._prefetch = Line(groups[0], POLLING_SECONDS), Line(groups[1], 0)
        self._users = itertools.count(1)
        self.prefetcher = ThreadPoolExecutor(1, "hotrow-exchange")

    def new_channels(self) -> tuple[Channel, Channel]:
        user = next(self._users)
        return Channel(self._caller, user), Channel(self._prefetch, user)


_lines: "weakref.WeakKeyDictionary[dist.ProcessGroup, Lines]" = weakref.WeakKeyDictionary()


def lines_of(group: Any) -> Lines:
    if not dist.is_initialized():
        raise RuntimeError("sharded tables need torch.distributed: call init_process_group() first, under torchrun")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed group that this rank belongs to, not {group!r}")
    if group not in _lines:
        _lines[group] = Lines(group)
    return _lines[group]
