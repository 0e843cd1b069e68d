"""The conditions that offsets must meet. Where one fails, the CPU back end words the exception."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow import cpu
from hotrow.coercion import as_indices
from hotrow.devices import to_host
from hotrow.gpu.checks import Checked, Condition, checked_end
from hotrow.gpu.loader import kernels
from hotrow.gpu.tensors import LARGEST_INDEX, plain


def _rows_without_data(total: int) -> Any:
    """Values that cost nothing, for having the CPU back end check offsets."""
    return np.empty((total, 0), np.uint8)


def _explain_levels(levels: Sequence[Tensor], total: int | None) -> None:
    """Without a `total`, there are as many rows as the last level asks for."""
    copies = [to_host(level) for level in levels]
    if total is None:
        total = max(int(copies[-1][-1]), 0) if len(copies[-1]) else 0
    cpu.jagged_to_padded_dense(_rows_without_data(total), [0] * len(copies), 0, *copies)


def dividing(offsets: Tensor, total: int | None, name: str = "offsets") -> Condition:
    """That the plain `offsets` divide `total` rows, or any number. What their shape rules out is refused at once."""
    if len(shape := offsets.shape) != 1 or offsets.dtype not in LARGEST_INDEX:
        as_indices(name, offsets)
    if shape[0] < (2 if total else 1):
        _explain_offsets(offsets, total, name)
    return kernels.check_offsets, (offsets,), (0, LARGEST_INDEX[torch.int64]) if total is None else (total, total)


def _explain_offsets(offsets: Tensor, total: int | None, name: str = "offsets") -> None:
    try:
        _explain_levels([offsets], total)
    except ValueError as error:
        raise ValueError(str(error).replace("offsets", name)) from None


def checked_offsets(offsets: Tensor, total: int) -> Checked:
    return Checked([dividing(offsets, total)], lambda: _explain_offsets(offsets, total))


def _of_levels(levels: Sequence[Tensor], total: int | None) -> tuple[list[Condition], Any]:
    """Each of the plain `levels` divides the sequences of the next, and the last divides `total` rows, if given."""
    explain = partial(_explain_levels, levels, total)
    ends = [*(level.numel() - 1 for level in levels[1:]), total]
    try:
        return list(map(dividing, levels, ends)), explain
    except ValueError:
        explain()  # which names the level
        raise


def checked_levels(levels: Sequence[Tensor], total: int) -> Checked:
    return checked_offsets(levels[0], total) if len(levels) == 1 else Checked(*_of_levels(levels, total))


def total_of(levels: Sequence[Tensor]) -> int:
    """The rows that the levels divide. The host waits for it."""
    return checked_end(*_of_levels(levels, None))


def _running_sums(lengths: Tensor) -> Tensor:
    """int64, from 0. A negative length or an overflow shows as a decrease."""
    sums = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=sums[1:])
    return sums


def _fitting(sums: Tensor, dtype: torch.dtype) -> Condition:
    return kernels.check_offsets, (sums,), (0, LARGEST_INDEX[dtype])


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    sums = _running_sums(as_indices("lengths", lengths))
    with Checked([_fitting(sums, lengths.dtype)], lambda: cpu.lengths_to_offsets(to_host(lengths))) as results:
        results.append(offsets := sums.to(lengths.dtype, copy=True))
    return offsets


class Selection:
    """The sequences `indices` of `offsets`: where each `starts`, and the int64 `offsets` of the result."""

    def __init__(self, offsets: Tensor, indices: Tensor, total: int) -> None:
        self._given, self._divides = (offsets, as_indices("indices", indices), total), dividing(offsets, total)
        self.starts, lengths = indices.new_empty((2, indices.numel()), dtype=torch.int64)
        kernels.select_sequences(offsets, plain(indices), self.starts, lengths)
        self.offsets = _running_sums(lengths)

    def _explain(self) -> None:
        offsets, indices, total = self._given
        cpu.jagged_index_select(_rows_without_data(total), to_host(offsets), to_host(indices))

    def count_rows(self) -> int:
        """The host waits for it."""
        return checked_end([self._divides, _fitting(self.offsets, self._given[0].dtype)], self._explain)

    def checked(self, gradient_rows: int) -> Checked:
        def explain() -> None:
            self._explain()
            raise ValueError("the gradient must have one row for each selected row")

        ends = kernels.check_offsets, (self.offsets,), (gradient_rows, gradient_rows)
        return Checked([self._divides, ends], explain)
