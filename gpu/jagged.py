"""The jagged operators. A *cell* is the room in a padded array for one innermost sequence."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotrow.gpu.device import WARP
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import Selection, checked_levels, checked_offsets, lengths_to_offsets, total_of
from hotrow.gpu.tensors import aligned, check_like, empty, plain
from hotrow.launch.launch_plans import plan_strips

__all__ = [
    "dense_to_jagged",
    "jagged_dense_add",
    "jagged_dense_mul",
    "jagged_index_select",
    "jagged_index_select_backward",
    "jagged_padded_product",
    "jagged_softmax",
    "jagged_softmax_backward",
    "jagged_to_padded_dense",
    "lengths_to_offsets",
]

BLOCK_THREADS = 256  # of `to_padded`. A benchmark compares it with fewer
_COPY, _ADD, _MULTIPLY = range(3)
_ZEROS = bytes(16)


def _row_bytes(values: Tensor) -> int:
    return math.prod(values.shape[1:]) * values.element_size()


def _pattern(value: Any, dtype: torch.dtype) -> bytes:
    if type(value) is int and value == 0:
        return _ZEROS
    return torch.full((16 // dtype.itemsize,), value, dtype=dtype, device="cpu").view(torch.uint8).numpy().tobytes()


def _sequences_in_cells(levels: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """For each cell of a padded array, the innermost sequence that it holds or -1. Bad levels give any numbers."""
    device = levels[0].device
    sequences = torch.arange(levels[0].numel() - 1, device=device)
    for level, length in zip(levels[:-1], lengths, strict=False):
        first, end = _bounds(level, sequences).unbind(1)
        children = first[:, None] + torch.arange(length, device=device)
        sequences = children.masked_fill_(children >= end[:, None], -1).flatten()
    return sequences


def _bounds(offsets: Tensor, sequences: Tensor) -> Tensor:
    """[sequences, 2]: where each begins and ends. Sequence -1 is empty."""
    return offsets[torch.stack([sequences, sequences + 1], 1).clamp_(0, offsets.numel() - 1)]


def _to_padded(
    values: Tensor, factors: Tensor | None, lengths: Sequence[int], padding: bytes, offsets: Sequence[Tensor]
) -> Tensor:
    levels, values = [*map(plain, offsets)], plain(values)
    check_like(factors, values.shape, values.dtype)
    if len(lengths) != len(levels):
        raise ValueError(f"there must be a length for each of the {len(levels)} levels, not {len(lengths)}")
    out = empty(values, (max(levels[0].numel() - 1, 0), *lengths, *values.shape[1:]))
    with checked_levels(levels, total := values.shape[0]) as results:
        if out.numel():
            bounds = levels[0] if len(levels) == 1 else _bounds(levels[-1], _sequences_in_cells(levels, lengths))
            cells = bounds, bounds.ndim, lengths[-1]
            kernels.to_padded(values, factors, total, _row_bytes(values), *cells, padding, out, BLOCK_THREADS)
        results.append(out)
    return out


def jagged_to_padded_dense(values: Tensor, max_lengths: Sequence[int], padding_value: Any, *offsets: Tensor) -> Tensor:
    return _to_padded(values, None, max_lengths, _pattern(padding_value, values.dtype), offsets)


def jagged_padded_product(x: Tensor, y: Tensor, max_lengths: Sequence[int], *offsets: Tensor) -> Tensor:
    return _to_padded(x, plain(y), max_lengths, _ZEROS, offsets)


def _cells_of_sequences(levels: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """For each innermost sequence, its cell or -1. The empty cells all write to one spare entry at the end."""
    sequences = _sequences_in_cells(levels, lengths)
    cells = sequences.new_full(levels[-1].shape, -1)
    cells[sequences.clamp_(-1, cells.numel() - 1)] = torch.arange(sequences.numel(), device=sequences.device)
    return cells


def _to_jagged(
    operation: int, values: Tensor | None, dense: Tensor, offsets: Sequence[Tensor], total: int | None = None
) -> Tensor:
    levels, depth, shape = [*map(plain, offsets)], len(offsets), tuple(dense.shape)
    if shape[0] != levels[0].numel() - 1:
        total_of(levels)
        raise ValueError(f"dense has {shape[0]} sequences, but the offsets have {levels[0].numel() - 1}")
    row_shape, size = shape[depth + 1 :], dense.element_size()
    row_bytes = math.prod(row_shape) * size
    stride = run_bytes = shape[depth] * row_bytes
    is_strided = depth == 1 and not dense.is_contiguous() and dense[0].is_contiguous()
    if is_strided and not (dense.is_neg() or dense.is_conj()):
        stride = dense.stride(0) * size  # such as x[:, :n], or one sequence expanded
    else:
        dense = plain(dense)
    span = (math.prod(shape[:depth]) - 1) * stride + run_bytes if dense.numel() else 0

    def gather(total: int) -> Tensor:
        out = empty(dense, (total, *row_shape))
        cells = _cells_of_sequences(levels, shape[1:]) if depth > 1 and span else None
        kernels.to_jagged(operation, dense, span, stride, run_bytes, cells, levels[-1], total, row_bytes, values, out)
        return out

    if values is not None:
        check_like(values, (total := values.shape[0], *row_shape), dense.dtype)
    if total is None:
        return gather(total_of(levels))
    with checked_levels(levels, total) as results:
        results.append(out := gather(total))
    return out


def dense_to_jagged(dense: Tensor, total: int | None, *offsets: Tensor) -> Tensor:
    return _to_jagged(_COPY, None, dense, offsets, total)


def jagged_dense_add(values: Tensor, dense: Tensor, *offsets: Tensor) -> Tensor:
    return _to_jagged(_ADD, plain(values), dense, offsets)


def jagged_dense_mul(values: Tensor, dense: Tensor, *offsets: Tensor) -> Tensor:
    return _to_jagged(_MULTIPLY, plain(values), dense, offsets)


def _softmax(x: Tensor, grad: Tensor | None, offsets: Tensor) -> Tensor:
    check_like(grad, x.shape, x.dtype)
    total, cols = x.shape[0], math.prod(x.shape[1:])
    *shape, slice_rows = plan_strips(total, cols, offsets.numel() - 1, x.element_size(), aligned(x, grad), WARP)
    plan, out = struct.pack("6q", total, cols, *shape, slice_rows), x.new_empty(size=x.shape)
    statistics = x.new_empty((total // slice_rows + 1, 2, cols, 2), dtype=torch.float32) if total > slice_rows else None
    with checked_offsets(offsets, total) as results:
        kernels.jagged_softmax(plan, x, grad, offsets, out, statistics)
        results.append(out)
    return out


def jagged_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    return _softmax(plain(values), None, plain(offsets))


def jagged_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor) -> Tensor:
    return _softmax(plain(output), plain(grad), plain(offsets))


def jagged_index_select(values: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    selection = Selection(plain(offsets), indices, values.shape[0])
    values, row_bytes, size = plain(values), _row_bytes(values), values.nbytes
    rows = selection.count_rows()
    out, runs = empty(values, (rows, *values.shape[1:])), (selection.starts, selection.offsets)
    kernels.to_jagged(_COPY, values, size, row_bytes, size, *runs, rows, row_bytes, None, out)
    return out, selection.offsets.to(offsets.dtype)


def jagged_index_select_backward(grad: Tensor, offsets: Tensor, indices: Tensor, total: int) -> Tensor:
    offsets = plain(offsets)
    selection = Selection(offsets, indices, total)
    with selection.checked(grad.shape[0]) as results:
        results.append(out := empty(grad, (total, *grad.shape[1:])))
        if not grad.numel():
            return out.zero_()
        chosen, order = indices.long().sort(stable=True)
        copies = torch.searchsorted(chosen, torch.arange(offsets.numel(), device=offsets.device))
        kernels.sum_copies(plain(grad), copies, selection.offsets[order], offsets, total, _row_bytes(grad), out)
    return out
