"""Reducing, repeating and numbering each sequence's rows."""

import math

import torch
from torch import Tensor

from hotrow.arrays import check_float
from hotrow.gpu.device import WARP
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import checked_offsets, total_of
from hotrow.gpu.tensors import aligned, check_like, empty, plain
from hotrow.launch.launch_plans import plan_strips

__all__ = ["jagged_max_backward", "jagged_positions", "jagged_reduce", "jagged_repeat"]

_MODES = {"sum": 0, "mean": 1, "max": 2}  # as in jagged_reduce.cu


def sequence_of_each_row(offsets: Tensor, total: int) -> Tensor:
    kernels.number_rows(offsets, False, sequences := empty(offsets, (total,), torch.int64))
    return sequences


def _along_rows(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))


def reduce_rows(
    values: Tensor, offsets: Tensor, mode: str, dtype: torch.dtype, rows: Tensor | None, factors: Tensor | None
) -> Tensor:
    """With `rows` and float32 `factors`, the offsets divide those, and each stands for values[row] * factor."""
    values, cols, count = plain(values), math.prod(values.shape[1:]), offsets.numel() - 1
    out = empty(values, (count, *values.shape[1:]), dtype if dtype is values.dtype else torch.float32)
    total = values.shape[0] if rows is None else rows.numel()
    strips = plan_strips(total, cols, count, values.element_size(), aligned(values), WARP)[:3]
    kernels.jagged_reduce(_MODES[mode], values, values.shape[0], cols, offsets, rows, factors, *strips, out)
    return out.to(dtype)


def jagged_reduce(values: Tensor, offsets: Tensor, mode: str) -> Tensor:
    check_float("values", values)
    with checked_offsets(offsets := plain(offsets), values.shape[0]) as results:
        results.append(out := reduce_rows(values, offsets, mode, values.dtype, None, None))
    return out


def jagged_max_backward(grad: Tensor, values: Tensor, maxima: Tensor, offsets: Tensor) -> Tensor:
    with checked_offsets(offsets := plain(offsets), total := values.shape[0]) as results:
        for each in grad, maxima:
            check_like(each, (offsets.numel() - 1, *values.shape[1:]), values.dtype)
        sequences = sequence_of_each_row(offsets, total)
        rows = _along_rows(torch.arange(total, device=values.device), values)
        candidates = torch.where((values == maxima[sequences]) | values.isnan(), rows, total)
        first = candidates.new_full(maxima.shape, total)
        first.scatter_reduce_(0, _along_rows(sequences, values).expand_as(values), candidates, "amin")
        results.append(out := plain(grad[sequences].masked_fill_(rows != first[sequences], 0)))
    return out


def jagged_repeat(rows: Tensor, offsets: Tensor, total: int | None, mean: bool) -> Tensor:
    offsets = plain(offsets)
    with checked_offsets(offsets, total := total_of([offsets]) if total is None else total) as results:
        if rows.shape[0] != (count := offsets.numel() - 1):
            raise ValueError(f"rows must have one row for each of the {count} sequences, not {rows.shape[0]}")
        if mean:
            rows = (rows.float() / _along_rows(offsets.diff(), rows)).to(rows.dtype)
        results.append(out := plain(rows).index_select(0, sequence_of_each_row(offsets, total)))
    return out


def jagged_positions(offsets: Tensor, total: int | None) -> Tensor:
    offsets = plain(offsets)
    with checked_offsets(offsets, total := total_of([offsets]) if total is None else total) as results:
        results.append(out := empty(offsets, (total,)))
        kernels.number_rows(offsets, True, out)
    return out
