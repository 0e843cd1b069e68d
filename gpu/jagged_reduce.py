"""Reducing, repeating and numbering each sequence's rows, with torch's kernels, once the offsets are checked."""

import torch
from torch import Tensor

from hotrow.arrays import check_float
from hotrow.gpu.device import check_like, plain
from hotrow.gpu.offsets import check_levels

__all__ = ["jagged_max_backward", "jagged_positions", "jagged_reduce", "jagged_repeat"]


def _sequence_of_each_row(offsets: Tensor, total: int | None) -> Tensor:
    total = check_levels([plain(offsets)], total).wait().totals[0]
    return torch.repeat_interleave(offsets.diff().long(), output_size=total)


def _along_rows(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))


def jagged_reduce(values: Tensor, offsets: Tensor, mode: str) -> Tensor:
    check_float("values", values)
    check_levels([offsets := plain(offsets)], values.shape[0]).wait()
    if not values.numel():
        return values.new_zeros((offsets.numel() - 1, *values.shape[1:]))
    out = torch.segment_reduce(plain(values).float(), mode, offsets=offsets, unsafe=True)
    return out.masked_fill_(_along_rows(offsets.diff() == 0, out), 0).to(values.dtype)


def jagged_max_backward(grad: Tensor, values: Tensor, maxima: Tensor, offsets: Tensor) -> Tensor:
    sequences = _sequence_of_each_row(offsets, total := values.shape[0])
    for each in grad, maxima:
        check_like(each, (offsets.numel() - 1, *values.shape[1:]), values.dtype)
    rows = _along_rows(torch.arange(total, device=values.device), values)
    candidates = torch.where((values == maxima[sequences]) | values.isnan(), rows, total)
    first = candidates.new_full(maxima.shape, total)
    first.scatter_reduce_(0, _along_rows(sequences, values).expand_as(values), candidates, "amin")
    return plain(torch.where(rows == first[sequences], grad[sequences], 0))


def jagged_repeat(rows: Tensor, offsets: Tensor, total: int | None, mean: bool) -> Tensor:
    sequences = _sequence_of_each_row(offsets, total)
    if rows.shape[0] != (count := offsets.numel() - 1):
        raise ValueError(f"rows must have one row for each of the {count} sequences, not {rows.shape[0]}")
    if mean:
        rows = (rows.float() / _along_rows(offsets.diff(), rows)).to(rows.dtype)
    return plain(rows).index_select(0, sequences)


def jagged_positions(offsets: Tensor, total: int | None) -> Tensor:
    starts = offsets[_sequence_of_each_row(offsets, total)]
    return torch.arange(starts.numel(), dtype=offsets.dtype, device=offsets.device) - starts
