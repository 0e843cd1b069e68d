"""The jagged batched products: one of cuBLAS's for each bucket of sequences."""

import torch
from torch import Tensor

from hotrow.gpu.buckets import Buckets, host_offsets
from hotrow.gpu.dense import product
from hotrow.gpu.device import empty, plain

__all__ = ["jagged_dense_bmm", "jagged_jagged_bmm"]


def jagged_dense_bmm(values: Tensor, offsets: Tensor, dense: Tensor) -> Tensor:
    if len(dense) != len(offsets) - 1:
        raise ValueError(f"dense must have one matrix for each sequence, {len(offsets) - 1}, not {len(dense)}")
    values, buckets = plain(values), Buckets(host_offsets(offsets, len(values)), values.device)
    padded = buckets.new_padded(values, dense.shape[2])
    for bucket in buckets:
        matrices = dense if bucket.members is None else dense.index_select(0, bucket.members)
        torch.bmm(bucket.pad(values), matrices, out=bucket.part_of(padded))
    return buckets.unpad(padded)


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if len(x) != len(y):
        raise ValueError(f"x and y must have the same number of rows, not {len(x)} and {len(y)}")
    x, y, buckets = plain(x), plain(y), list(Buckets(host_offsets(offsets, len(x)), x.device))
    if buckets and buckets[0].members is None:
        return product(buckets[0].pad(x).mT, buckets[0].pad(y))
    out = empty(x, (len(offsets) - 1, x.shape[1], y.shape[1])).zero_()
    for bucket in buckets:
        out[bucket.members] = product(bucket.pad(x).mT, bucket.pad(y))
    return out
