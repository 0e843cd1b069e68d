"""Shared memory through which the ranks of one machine pass their messages, at a fraction of a socket's cost.

Each rank has a file, whose two halves it fills in turn. A half holds a counter, the offsets of the ranks' parts, and
the parts. All ranks then meet at the counter of rank 0, and copy their parts out. Having met, they have all finished
with the other half.
"""

import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from hotrow.arrays import Array
from hotrow.cpu.sharding.polling import arrive

DIRECTORY = "/dev/shm"
HALF = 256 << 20  # only the pages that have been used take memory
_STARTS = 64  # after the counter's cache line
_NO_ROOM = -1  # in place of a start


def _path(token: int) -> str:
    return os.path.join(DIRECTORY, f"hotrow-{token:016x}")


def _map(token: int) -> Array:
    with open(_path(token), "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 2 * HALF), np.uint8).reshape(2, HALF)


class Outboxes:
    def __init__(self, token: int, rank: int, ranks: int) -> None:
        self._fd = os.open(_path(token), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._rank, self._front = rank, _STARTS + 64 * (ranks // 8 + 1)
        self._half, self._reserved, self._meeting = 0, [0, 0], False
        self.files: list[Array] = []  # by rank
        # DataLoader's workers die when it is full, so all ranks' two outboxes take a quarter of it at most.
        space = os.fstatvfs(self._fd)
        self._room = min(HALF, space.f_blocks * space.f_frsize // (16 * ranks) or HALF)  # 0 blocks: no limit
        os.ftruncate(self._fd, 2 * HALF)
        for half in 0, 1:
            self._reserve(half, self._front)

    def swap(
        self,
        received: Array,
        sent: Array,
        sizes: tuple[Sequence[int], Sequence[int]],
        polling_seconds: float,
        wait: Callable[[], object],
    ) -> bool:
        """An all-to-all, with the sizes of the received and the sent parts. False on all ranks if any lacked room.

        `wait` is a barrier that sleeps, and that raises if a rank is gone.
        """
        if self._meeting:  # to come again would count as another rank
            raise RuntimeError("an earlier collective call of the sharded tables never finished on this rank")
        self._meeting = True
        half = self._half = 1 - self._half
        self._post(self.files[self._rank][half], sent.view(np.uint8), [size * sent.itemsize for size in sizes[1]])
        if not arrive(self.files[0][half], len(self.files), polling_seconds):
            wait()
        self._meeting = False
        place, out, end = _STARTS + 8 * self._rank, received.view(np.uint8), 0
        for file, size in zip(self.files, sizes[0], strict=True):
            start, stop = file[half, place : place + 16].view(np.int64).tolist()
            if start == _NO_ROOM:
                return False
            size *= sent.itemsize
            if stop - start != size:
                raise RuntimeError(f"a message of {stop - start} bytes came in place of one of {size}")
            out[end : end + size] = file[half, start:stop]
            end += size
        return True

    def _post(self, outbox: Array, message: Array, sizes: list[int]) -> None:
        starts = outbox[_STARTS : _STARTS + 8 * (len(sizes) + 1)].view(np.int64)
        starts[:] = _NO_ROOM
        if (end := self._front + message.size) <= self._room:
            with suppress(OSError):
                self._reserve(self._half, end)
                outbox[self._front : end] = message
                starts[:] = list(itertools.accumulate(sizes, initial=self._front))

    def _reserve(self, half: int, size: int) -> None:
        """Touching a page that a full file system cannot back would kill the process."""
        if size > self._reserved[half]:
            os.posix_fallocate(self._fd, half * HALF, size)
            self._reserved[half] = size


def connect(rank: int, ranks: int, gather: Callable[[int], list[int]]) -> Outboxes | None:
    """Collective, through `gather`, which gives every rank's number. None unless all ranks see all the files."""
    token, outboxes = int.from_bytes(os.urandom(7), "little"), None
    try:
        with suppress(OSError):
            outboxes = Outboxes(token, rank, ranks)
        tokens = gather(token)
        if outboxes:
            with suppress(OSError, ValueError):
                outboxes.files = list(map(_map, tokens))
        return outboxes if all(gather(bool(outboxes and outboxes.files))) else None
    finally:
        with suppress(OSError):
            os.unlink(_path(token))
