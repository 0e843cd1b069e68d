"""Jagged attention: FlashAttention where torch has it, and otherwise batched products over buckets of sequences.

Those compute a bounded tile of scores at a time, and compute it again in the backward pass, so memory is linear in the
rows. Scores and sums are float32; bfloat16 weights are rounded before they meet v. float16 has too little range for
SiLU's weights, and is widened.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import check_float, check_ndim
from hotrow.gpu import flash
from hotrow.gpu.buckets import Bucket, Buckets, host_offsets
from hotrow.gpu.dense import float32_product
from hotrow.gpu.device import check_like, check_size, plain

__all__ = ["jagged_attention", "jagged_attention_backward"]

TILE_SCORES = 1 << 25
_CAUSAL_QUERIES = 256  # few enough that most of the scores above the diagonal are never computed


class _Tile(NamedTuple):
    queries: tuple[slice, slice]  # both index [members * heads, length, ...]
    keys: tuple[slice, slice]
    hidden: Tensor  # the scores that do not count


def _tiles(bucket: Bucket, heads: int, causal: bool) -> Iterator[_Tile]:
    length = bucket.length
    lengths = bucket.bounds.diff().expand(-1, heads).reshape(-1, 1, 1)
    rows = min(max(TILE_SCORES // length, 1), _CAUSAL_QUERIES if causal else length, length)
    matrices = max(TILE_SCORES // (rows * length), 1)
    positions = torch.arange(length, device=lengths.device)
    for first in range(0, len(lengths), matrices):
        batch = slice(first, first + matrices)
        for top in range(0, length, rows):
            queries, keys = slice(top, top + rows), slice(top + rows if causal else length)
            query_at = positions[queries, None]
            seen = torch.where(query_at < lengths[batch], query_at + 1 if causal else lengths[batch], 0)
            yield _Tile((batch, queries), (batch, keys), positions[keys] >= seen)


def _by_head(bucket: Bucket, values: Tensor) -> Tensor:
    """[members * heads, length, dim] from plain [total, heads, dim]."""
    padded = bucket.pad(values).transpose(1, 2).flatten(0, 1)
    return padded.float() if padded.dtype is torch.float16 else padded


def _by_row(bucket: Bucket, by_head: Tensor, padded: Tensor) -> None:
    target = bucket.part_of(padded).transpose(1, 2)
    target.copy_(by_head.view(target.shape))


def _scores(q: Tensor, k: Tensor, tile: _Tile, scale: float) -> Tensor:
    return float32_product(q[tile.queries], k[tile.keys].mT).mul_(scale)


def _check(q: Tensor, k: Tensor, v: Tensor, *like_v: Tensor | None) -> None:
    check_float("q", q)
    check_ndim("q", q, "[total, heads, dim]")
    check_like(k, q.shape, q.dtype)
    for each in v, *like_v:
        check_like(each, (*q.shape[:2], v.shape[-1]), q.dtype)
    check_size(q.shape)
    check_size(v.shape)


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool, activation: str, scale: float
) -> tuple[Tensor, Tensor]:
    _check(q, k, v)
    starts = host_offsets(offsets, len(q))
    if flash.takes(q, v, starts, activation, scale):
        return flash.forward(q, k, v, starts, causal, scale)
    arrays, buckets = [plain(array) for array in (q, k, v)], Buckets(starts, q.device)
    heads, kept = q.shape[1], 2 if activation == "softmax" else 0
    out = buckets.new_padded(v, *v.shape[1:])
    statistics = buckets.new_padded(v, heads, kept, dtype=torch.float32)
    for bucket in buckets:
        q, k, v = (_by_head(bucket, array) for array in arrays)
        results, terms = v.new_empty(v.shape), statistics.new_empty((*v.shape[:2], kept))
        for tile in _tiles(bucket, heads, causal):
            scores = _scores(q, k, tile, scale)
            if activation == "softmax":
                largest = scores.masked_fill_(tile.hidden, -torch.inf).amax(2, keepdim=True)
                weights = scores.sub_(largest).exp_()
                sums = weights.sum(2, dtype=torch.float32, keepdim=True)
                terms[tile.queries] = torch.cat([largest, sums], 2)
                results[tile.queries] = float32_product(weights.to(v.dtype), v[tile.keys]).div_(sums)
            else:
                weights = F.silu(scores, inplace=True).masked_fill_(tile.hidden, 0)
                results[tile.queries] = float32_product(weights.to(v.dtype), v[tile.keys])
        _by_row(bucket, results, out)
        _by_row(bucket, terms, statistics)
    return buckets.unpad(out), buckets.unpad(statistics).permute(2, 1, 0).contiguous()


def jagged_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    offsets: Tensor,
    causal: bool,
    activation: str,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(q, k, v, grad, out)
    if activation == "softmax":
        check_like(statistics, (2, q.shape[1], len(q)), torch.float32)
    starts = host_offsets(offsets, len(q))
    if out is not None and flash.takes(q, v, starts, activation, scale):
        grad_q, grad_k, grad_v = flash.backward(grad, q, k, v, out, statistics, starts, causal, scale)
        return grad_q, grad_k, grad_v
    if out is not None:
        statistics = torch.cat([statistics, (grad.float() * out).sum(2).T[None]])
    arrays = [plain(array) for array in (q, k, v, grad, statistics.permute(2, 1, 0))]
    buckets, heads = Buckets(starts, q.device), q.shape[1]
    padded = [buckets.new_padded(array, *array.shape[1:]) for array in (q, k, v)]
    for bucket in buckets:
        q, k, v, grad, terms = (_by_head(bucket, array) for array in arrays)
        grad_q, grad_k, grad_v = (array.new_zeros(array.shape, dtype=torch.float32) for array in (q, k, v))
        for tile in _tiles(bucket, heads, causal):
            scores = _scores(q, k, tile, scale)
            slopes = float32_product(grad[tile.queries], v[tile.keys].mT)
            if activation == "softmax":
                largest, sums, mean_slope = terms[tile.queries].split(1, 2)
                weights = scores.sub_(largest).exp_().div_(sums).masked_fill_(tile.hidden, 0)
                slopes.sub_(mean_slope).mul_(weights)
            else:
                slopes = torch.ops.aten.silu_backward(slopes, scores)
                weights = F.silu(scores, inplace=True).masked_fill_(tile.hidden, 0)
            slopes = slopes.masked_fill_(tile.hidden, 0).to(q.dtype)
            grad_q[tile.queries].add_(float32_product(slopes, k[tile.keys]), alpha=scale)
            grad_k[tile.keys].add_(float32_product(slopes.mT, q[tile.queries]), alpha=scale)
            grad_v[tile.keys].add_(float32_product(weights.to(q.dtype).mT, grad[tile.queries]))
        for by_head, target in zip((grad_q, grad_k, grad_v), padded, strict=True):
            _by_row(bucket, by_head, target)
    grad_q, grad_k, grad_v = map(buckets.unpad, padded)
    return grad_q, grad_k, grad_v
