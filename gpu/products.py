"""The jagged batched products."""

import torch
from torch import Tensor

from hotrow.arrays import check_float, check_ndim
from hotrow.gpu.device import multiprocessors
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import checked_offsets
from hotrow.gpu.tensors import by_rows, check_like, empty, plain

__all__ = ["jagged_dense_bmm", "jagged_jagged_bmm"]

_TILE_ELEMENTS = 64 * 64
_LEAST_PART = 256  # rows


def jagged_dense_bmm(values: Tensor, offsets: Tensor, dense: Tensor) -> Tensor:
    check_float("values", values)
    check_ndim("values", values, "[total, K]")
    (total, depth), offsets = values.shape, plain(offsets)
    if dense.shape[0] != (count := offsets.numel() - 1):
        raise ValueError(f"dense must have one matrix for each sequence, {count}, not {len(dense)}")
    check_like(dense, (count, depth, dense.shape[-1]), values.dtype)
    out = empty(values, (total, dense.shape[2]))
    dense = dense if 1 in dense.stride()[1:] and not dense.is_neg() else plain(dense)
    with checked_offsets(offsets, total) as results:
        kernels.jagged_dense(by_rows(values), offsets, dense, out)
        results.append(out)
    return out


def _parts(x: Tensor, sequences: int, elements: int) -> int:
    """Into how many parts to cut each sequence, so that a few long ones fill the device."""
    blocks = max(sequences * -(-elements // _TILE_ELEMENTS), 1)
    wanted = multiprocessors(x.device) * (4 if elements > 32 else 32)  # so small a result has a warp, not a block
    return max(min(wanted // blocks, x.shape[0] // max(sequences, 1) // _LEAST_PART), 1)


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    check_float("x", x)
    check_ndim("x", x, "[total, M]")
    check_like(y, (x.shape[0], y.shape[-1]), x.dtype)
    x, y, offsets = by_rows(x), by_rows(y), plain(offsets)
    (total, m), count, n = x.shape, max(offsets.numel() - 1, 0), y.shape[1]
    with checked_offsets(offsets, total) as results:
        if (parts := _parts(x, count, m * n)) == 1:
            kernels.jagged_jagged(x, y, offsets, out := empty(x, (count, m, n)), 1, None)
        else:
            kernels.jagged_jagged(x, y, offsets, None, parts, partials := empty(x, (parts, count, m, n), torch.float32))
            out = partials.sum(0).to(x.dtype)
        results.append(out)
    return out
