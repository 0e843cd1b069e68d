"""Jagged attention, which csrc/attention.cuh does in one pass."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from hotrow.arrays import check_float, check_ndim
from hotrow.gpu.device import by_rows, check_like, empty, plain
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import run_checked

__all__ = [
    "jagged_attention",
    "jagged_attention_backward",
    "jagged_attention_with_options",
    "jagged_attention_with_options_backward",
]

_TERMS = 4  # floats in a `Terms` of attention.cuh


def _operands(q: Tensor, k: Tensor, v: Tensor, *like_v: Tensor) -> list[Tensor]:
    check_float("q", q)
    check_ndim("q", q, "[total, heads, dim]")
    shape, dtype = q.shape, q.dtype
    check_like(k, shape, dtype)
    for each in v, *like_v:
        check_like(each, (shape[0], shape[1], v.shape[-1]), dtype)
    return [by_rows(each) for each in (q, k, v, *like_v)]


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool, activation: str, scale: float
) -> tuple[Tensor, Tensor]:
    q, k, v = _operands(q, k, v)
    (total, heads, _), offsets, softmax = q.shape, plain(offsets), activation == "softmax"
    out, statistics = empty(v, v.shape), empty(q, (2 * softmax, heads, total), torch.float32)
    arguments = q, k, v, offsets, causal, scale, out, statistics if softmax else None
    run_checked(offsets, total, [out], kernels.attend, *arguments)
    return out, statistics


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
    softmax = activation == "softmax"
    if softmax and out is None:
        raise ValueError("the backward pass of a softmax needs its result")
    q, k, v, grad, out = _operands(q, k, v, grad, grad if out is None else out)
    (total, heads, _), offsets, terms = q.shape, plain(offsets), None
    if softmax:
        check_like(statistics, (2, heads, total), torch.float32)
        statistics, terms = plain(statistics), statistics.new_empty((heads, total, _TERMS))
    grads = empty(q, q.shape), empty(k, k.shape), empty(v, v.shape)
    arguments = q, k, v, offsets, causal, scale, grad, out, statistics, terms, *grads
    run_checked(offsets, total, grads, kernels.attend_backward, *arguments)
    return grads


def jagged_attention_with_options(*arguments: Any, **named: Any) -> NoReturn:
    raise NotImplementedError(
        "on CUDA, jagged_attention has no dropout, kv_offsets, window, num_targets or biases; "
        "leave them out, or move its arguments to the CPU"
    )


jagged_attention_with_options_backward = jagged_attention_with_options
