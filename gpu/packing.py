"""Packed weights, as bytes. cuBLAS does its own tiling, so a floating one is just a copy.

An int8 weight is its codes, padded as cuBLAS needs, then each output's scale, and then the sum of its codes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import flatten_rows
from hotrow.gpu.dense import finish_linear, float32_product, linear
from hotrow.torch_compat import int8_product

__all__ = ["pack_weight", "packed_linear"]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_TILE = 32  # torch's int8 product wants more than 16 rows, and multiples of 8 on the other axes
_DEEPEST_SUM = 65536  # products of codes that int32 is sure to hold


def _padded(size: int) -> int:
    return max(size + -size % _TILE, _TILE)


def _codes(scaled: Tensor) -> Tensor:
    rows, cols = scaled.shape
    codes = scaled.nan_to_num_(0, 0, 0).round_().to(torch.int8)
    return F.pad(codes, (0, _padded(cols) - cols, 0, _padded(rows) - rows))


def _nan_unless_finite(step: Tensor) -> Tensor:
    """A row that is not finite gets NaN results."""
    return step.nan_to_num_(torch.nan, torch.nan, torch.nan)


def pack_weight(weight: Tensor, dtype: str) -> Tensor:
    if dtype != "int8":
        return weight.to(_DTYPES[dtype], copy=True).contiguous().flatten().view(torch.int8)
    weight = weight.float()
    scale = _nan_unless_finite(F.pad(weight.abs(), (0, 1)).amax(1) / 127)
    codes = _codes(weight / scale[:, None])
    tail = torch.cat([scale, codes[: len(scale)].sum(1).float()])
    return torch.cat([codes.flatten(), tail.view(torch.int8)])


def _int8_product(x: Tensor, packed: Tensor, n: int) -> Tensor:
    """Each row of x is spread over the 256 codes, from its least value to its largest."""
    m, k = x.shape
    if not (m and n and k):
        return x.new_zeros((m, n))
    low, high = x.aminmax(dim=1, keepdim=True)
    step = _nan_unless_finite((high - low) / 255)
    # A constant row has no step, and is all in `low`.
    x_codes = _codes(((x - low) / step).clamp_(0, 255).sub_(128))
    codes = packed[: -8 * n].view(_padded(n), _padded(k))
    scale, code_sums = packed[-8 * n :].view(torch.float32).view(2, n)
    sums = (low + 128 * step) * code_sums
    for left, right in zip(x_codes.split(_DEEPEST_SUM, 1), codes.split(_DEEPEST_SUM, 1), strict=True):
        sums.addcmul_(int8_product(left.contiguous(), right.contiguous().T)[:m, :n], step)
    return sums.mul_(scale)


def packed_linear(
    x: Tensor, packed: Tensor, out_features: int, dtype: str, bias: Tensor | None, activation: str | None
) -> Tensor:
    n, k = out_features, x.shape[-1]
    size = _padded(n) * _padded(k) + 8 * n if dtype == "int8" else n * k * _DTYPES[dtype].itemsize
    if packed.dtype is not torch.int8 or packed.shape != (size,):
        raise ValueError(f"this is not a {n} x {k} weight packed as {dtype} on the GPU")
    rows = flatten_rows(x)
    if dtype == "int8":
        return finish_linear(_int8_product(rows.float(), packed, n), x, bias, activation)
    weight = (packed.view(_DTYPES[dtype]) if size else packed.to(_DTYPES[dtype])).view(n, k)
    if x.dtype is weight.dtype:
        return linear(x, weight, bias, activation)
    return finish_linear(float32_product(rows.to(weight.dtype), weight.T), x, bias, activation)
