"""Checks offsets on the device, and raises what the CPU back end raises.

A call launches the check, then its own kernel, which is safe with any offsets, and only then waits for the check. So
bad offsets raise from the call that was given them.

Waiting keeps the host from running ahead of the device, and a model passes one tensor to every layer, forward and
backward. So a tensor that was good for the same rows, and has the same version, is not waited for again. It is still
checked, because a collective or a replayed graph can rewrite it without a new version; the results are then
NaN, and a later call raises.
"""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from hotrow import cpu
from hotrow.arrays import as_indices
from hotrow.gpu.device import Report, pinned, plain, runtime
from hotrow.gpu.loader import kernels
from hotrow.torch_compat import version_of

LARGEST = {torch.int32: 2**31 - 1, torch.int64: 2**63 - 1}
ANY_TOTAL = (0, LARGEST[torch.int64])


def on_host(tensor: Tensor) -> Any:
    return tensor.numpy(force=True)


def rows_without_data(total: int | None, offsets: Any) -> Any:
    """Values that cost nothing, for having the CPU back end check host `offsets`. None: as many as those ask for."""
    if total is None:
        total = max(int(offsets[-1]), 0) if len(offsets) else 0
    return np.empty((total, 0), np.uint8)


def check_on_host(levels: Sequence[Any], total: int | None) -> None:
    cpu.jagged_to_padded_dense(rows_without_data(total, levels[-1]), [0] * len(levels), 0, *levels)


class Check:
    """Checks in flight of several offsets, each with the range that it must end in. `explain` raises the exception.

    Call `wait` once, or use it as a context, which waits on leaving in any case: the kernels write to memory it owns.
    """

    def __init__(
        self,
        expected: Sequence[tuple[Tensor, tuple[int, int]]],
        explain: Callable[[], object],
        long_rows: int = ANY_TOTAL[1],
    ) -> None:
        self._explain = explain
        if not all(as_indices("offsets", offsets).numel() for offsets, _ in expected):
            self._refuse()
        self._report = Report(3 * len(expected), expected[0][0].device)
        for index, (offsets, (least, most)) in enumerate(expected):
            kernels.check_offsets(offsets, least, most, long_rows, self._report.address + 24 * index, b"")
        self._report.seal()
        self.totals: list[int] = []
        self.any_long = False

    def _refuse(self) -> NoReturn:
        self._explain()
        raise ValueError("the offsets changed during the call")

    def wait(self) -> "Check":
        words = self._report.read()
        self.totals, self.any_long = words[1::3], any(words[2::3])
        if any(words[::3]):
            self._refuse()
        return self

    def __enter__(self) -> "Check":
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()


def check_levels(levels: Sequence[Tensor], total: int | None, long_rows: int = ANY_TOTAL[1]) -> Check:
    """Each of the plain `levels` divides the sequences of the next, and the last divides `total` rows, if given."""
    ends = [*(level.numel() - 1 for level in levels[1:]), total]
    expected = [(level, ANY_TOTAL if end is None else (end, end)) for level, end in zip(levels, ends, strict=True)]
    return Check(expected, lambda: check_on_host([on_host(level) for level in levels], total), long_rows)


class _Known:
    """The offsets that one device has found good."""

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[object, weakref.ref[Tensor]]] = {}  # by id
        verdict = pinned(3, torch.int64).zero_()
        self.verdict, self.address = verdict.numpy(), verdict.data_ptr()


_known: defaultdict[torch.device, _Known] = defaultdict(_Known)


def run_checked(
    offsets: Tensor, total: int, results: Sequence[Tensor], launch: Callable[..., object], *arguments: Any
) -> None:
    """Calls `launch`, which fills `results`, and checks that the plain `offsets` divide `total` rows."""
    known, key = _known[offsets.device], id(offsets)
    if known.verdict[0]:
        runtime().synchronize(offsets.device)  # or checks in flight would report it again
        known.verdict[0] = 0
        known.tensors.clear()
        raise ValueError("an earlier call was given bad offsets, in a tensor that was rewritten behind torch's back")
    state = None if offsets.is_inference() else (version_of(offsets), offsets.data_ptr(), offsets.numel(), total)
    if (earlier := known.tensors.get(key)) and earlier[0] == state:
        launch(*arguments)
        spans = b"".join([struct.pack("2q", result.data_ptr(), result.nbytes) for result in results])
        kernels.check_offsets(offsets, total, total, ANY_TOTAL[1], known.address, spans)
        return
    with check_levels([offsets], total):
        launch(*arguments)
    if state:
        known.tensors[key] = state, weakref.ref(offsets, lambda _: known.tensors.pop(key, None))


def running_sums(lengths: Tensor) -> Tensor:
    """int64, from 0. A negative length or an overflow shows as a decrease."""
    sums = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=sums[1:])
    return sums


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    sums = running_sums(as_indices("lengths", lengths))
    with Check([(sums, (0, LARGEST[lengths.dtype]))], lambda: cpu.lengths_to_offsets(on_host(lengths))):
        return sums.to(lengths.dtype)


class Selection:
    """The sequences `indices` of `offsets`, checked: where each `starts`, and the int64 `offsets` of the result."""

    def __init__(self, offsets: Tensor, indices: Tensor, total: int) -> None:
        def explain() -> None:
            given = on_host(offsets)
            cpu.jagged_index_select(rows_without_data(total, given), given, on_host(indices))

        offsets, indices = as_indices("offsets", offsets), as_indices("indices", indices)
        self.starts, lengths = indices.new_empty((2, indices.numel()), dtype=torch.int64)
        kernels.select_sequences(offsets, plain(indices), self.starts, lengths)
        self.offsets = running_sums(lengths)
        check = Check([(offsets, (total, total)), (self.offsets, (0, LARGEST[offsets.dtype]))], explain)
        self.total = check.wait().totals[1]
