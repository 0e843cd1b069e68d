"""The collective calls of one set of sharded tables.

Every collective call begins with a *meeting*: an exchange of small headers of one size, which name the call. So a rank
that fails can say so in its next header, whichever call the others are in, and ranks that have come to different calls
find out before either misreads the other's data.
"""

import builtins
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hotrow.arrays import Array
from hotrow.distributed.transport import KNOWN_TO_ALL, Transport, known_to_all
from hotrow.tables.storage.protocol import Ranks

_FAILED = -1  # in place of a call


class Meeting(NamedTuple):
    numbers: list[int]
    sizes: list[int]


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


class Channel(Ranks):
    """One module's use of a transport. `user` tells apart the modules that share it."""

    def __init__(self, transport: Transport, user: int) -> None:
        super().__init__(transport.rank, transport.ranks)
        self.swap, self._user = transport.swap, user

    def meet(self, call: str, number: int = 0, sizes: Sequence[int] | int = 0) -> Meeting:
        """Gives every rank `number` and its entry of `sizes`. Raises if any has failed or is in another call."""
        call = f"{call} of sharded tables {self._user}"
        code = zlib.crc32(call.encode())
        codes, numbers, received_sizes = self._swap_headers(code, number, sizes)
        if codes.count(code) < self.count:
            self._raise_everywhere(call, None)
        return Meeting(numbers, received_sizes)

    def fail(self, error: Exception) -> NoReturn:
        if hasattr(error, KNOWN_TO_ALL):
            raise error
        self._swap_headers(_FAILED, 0, 0)
        self._raise_everywhere("", error)

    def all_to_all(self, call: str, parts: Sequence[Array]) -> list[Array]:
        """Gives each rank the bytes of its part. Returns uint8 arrays, one from each rank."""
        parts = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
        sizes = self.meet(call, 0, [part.size for part in parts]).sizes
        return [part.copy() for part in self._swap_parts(parts, sizes)]  # the copies are aligned

    def gather(self, call: str, compute: Callable[[], Any]) -> list[Any]:
        with self.failing_together():
            text = np.frombuffer(json.dumps(compute()).encode(), np.uint8)
        return [json.loads(part.tobytes()) for part in self.all_to_all(call, [text] * self.count)]

    def _swap_headers(self, code: int, number: int, sizes: Sequence[int] | int) -> list[list[int]]:
        sent, received = np.empty((2, self.count, 3), np.int64)
        sent[:, 0], sent[:, 1], sent[:, 2] = code, number, sizes
        self.swap(received.reshape(-1), sent.reshape(-1), [3] * self.count, [3] * self.count)
        return received.T.tolist()

    def _swap_parts(self, parts: Sequence[Array], sizes: list[int]) -> list[Array]:
        received = np.empty(sum(sizes), np.uint8)
        self.swap(received, np.concatenate(parts), sizes, [part.size for part in parts])
        return np.split(received, np.cumsum(sizes[:-1], dtype=np.int64))

    def _raise_everywhere(self, call: str, error: Exception | None) -> NoReturn:
        report = {"call": call} if error is None else _describe(error)
        text = np.frombuffer(json.dumps(report, default=str).encode(), np.uint8)
        parts = self._swap_parts([text] * self.count, self._swap_headers(0, 0, text.size)[2])
        reports = [json.loads(part.tobytes()) for part in parts]
        error = error or next((_rebuild(rank, each) for rank, each in enumerate(reports) if "kind" in each), None)
        if error is None:
            other = next(rank for rank, each in enumerate(reports) if each != reports[0])
            error = RuntimeError(
                f"rank 0 is in {reports[0]['call']} while rank {other} is in {reports[other]['call']}; "
                "every rank must make the collective calls, in the same order"
            )
        raise known_to_all(error)
