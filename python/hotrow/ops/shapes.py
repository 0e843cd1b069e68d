"""The signature of each back-end function as a torch operator, and its results without their contents.

A final `offsets: list[Tensor]` stands for the back end's `*offsets`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Number


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _unknown_size() -> torch.SymInt:
    return torch.library.get_ctx().new_dynamic_size()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def linear_keeping_input(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    return linear(x, weight, bias, activation), linear(x, weight, bias, activation)


def activation_backward(grad: Tensor, saved: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return _like(grad), sum_rows(grad)


def sum_rows(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1:], dtype=torch.float32)


def packed_linear(
    x: Tensor, packed: Tensor, out_features: int, dtype: str, bias: Tensor | None, activation: str | None
) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return a.new_empty((*a.shape[:-2], a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]))


def dot_interaction(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] * (x.shape[1] - 1) // 2))


def dot_interaction_backward(grad: Tensor, x: Tensor) -> Tensor:
    return _like(x)


def joined_interaction(dense: Tensor, x: Tensor) -> Tensor:
    return dense.new_empty((x.shape[0], x.shape[2] + x.shape[1] * (x.shape[1] + 1) // 2))


def joined_interaction_backward(grad: Tensor, dense: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return _like(dense), _like(x)


def dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return _like(x)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    ignore_index: int,
    reduction: str,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, dim = x.shape
    loss = x.new_empty([rows] if reduction == "none" else [], dtype=torch.float32)
    slopes = loss.new_empty((rows if for_x else 0, dim)), loss.new_empty((weight.shape[0] if for_weight else 0, dim))
    return loss, *slopes, loss.new_empty((4, rows))


def linear_cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    statistics: Tensor,
    scale: float,
    ignore_index: int,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    return _like(weight) if for_weight else None, grad.new_empty(weight.shape[:1]) if for_bias else None


def gather_dot(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return x.new_empty(ids.shape)


def gather_dot_backward(
    grad: Tensor, x: Tensor, weight: Tensor, ids: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    return _like(x) if for_x else None, _like(weight) if for_weight else None


def top_k(
    queries: Tensor, items: Tensor, k: int, exclude_ids: Tensor | None, exclude_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return queries.new_empty(shape, dtype=torch.float32), queries.new_empty(shape, dtype=torch.int64)


def packed_top_k(
    queries: Tensor,
    packed: Tensor,
    count: int,
    dtype: str,
    k: int,
    exclude_ids: Tensor | None,
    exclude_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return top_k(queries, packed, k, exclude_ids, exclude_offsets)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _like(x)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _like(x)


def softmax(x: Tensor) -> Tensor:
    return _like(x)


def layer_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, with_parameters: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (_like(x), sum_rows(x), sum_rows(x)) if with_parameters else (_like(x), None, None)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, with_parameters: bool
) -> tuple[Tensor, Tensor | None]:
    return _like(x), sum_rows(x) if with_parameters else None


def softmax_backward(grad: Tensor, output: Tensor) -> Tensor:
    return _like(grad)


def jagged_to_padded_dense(
    values: Tensor, max_lengths: Sequence[int], padding_value: Number, offsets: list[Tensor]
) -> Tensor:
    return values.new_empty((offsets[0].shape[0] - 1, *max_lengths, *values.shape[1:]))


def jagged_padded_product(x: Tensor, y: Tensor, max_lengths: Sequence[int], offsets: list[Tensor]) -> Tensor:
    return jagged_to_padded_dense(x, max_lengths, 0, offsets)


def dense_to_jagged(dense: Tensor, total: int | None, offsets: list[Tensor]) -> Tensor:
    return dense.new_empty((_unknown_size() if total is None else total, *dense.shape[len(offsets) + 1 :]))


def jagged_dense_add(values: Tensor, dense: Tensor, offsets: list[Tensor]) -> Tensor:
    return _like(values)


def jagged_dense_mul(values: Tensor, dense: Tensor, offsets: list[Tensor]) -> Tensor:
    return _like(values)


def jagged_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    return _like(values)


def jagged_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor) -> Tensor:
    return _like(grad)


def jagged_index_select(values: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return values.new_empty((_unknown_size(), *values.shape[1:])), offsets.new_empty(indices.shape[0] + 1)


def jagged_index_select_backward(grad: Tensor, offsets: Tensor, indices: Tensor, total: int) -> Tensor:
    return grad.new_empty((total, *grad.shape[1:]))


def jagged_reduce(values: Tensor, offsets: Tensor, mode: str) -> Tensor:
    return values.new_empty((offsets.shape[0] - 1, *values.shape[1:]))


def jagged_max_backward(grad: Tensor, values: Tensor, maxima: Tensor, offsets: Tensor) -> Tensor:
    return _like(values)


def jagged_repeat(rows: Tensor, offsets: Tensor, total: int | None, mean: bool) -> Tensor:
    return rows.new_empty((_unknown_size() if total is None else total, *rows.shape[1:]))


def jagged_positions(offsets: Tensor, total: int | None) -> Tensor:
    return jagged_repeat(offsets, offsets, total, False)


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    return lengths.new_empty(lengths.shape[0] + 1)


def jagged_dense_bmm(values: Tensor, offsets: Tensor, dense: Tensor) -> Tensor:
    return values.new_empty((values.shape[0], dense.shape[2]))


def jagged_jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((offsets.shape[0] - 1, x.shape[1], y.shape[1]))


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool, activation: str, scale: float
) -> tuple[Tensor, Tensor]:
    statistics = q.new_empty((2 if activation == "softmax" else 0, q.shape[1], q.shape[0]), dtype=torch.float32)
    return v.new_empty((q.shape[0], *v.shape[1:])), statistics


def jagged_attention_with_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    causal: bool,
    activation: str,
    scale: float,
    kv_offsets: Tensor | None,
    num_targets: Tensor | None,
    position_bias: Tensor | None,
    time_bias: Tensor | None,
    query_times: Tensor | None,
    key_times: Tensor | None,
    seed: Tensor | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    return jagged_attention(q, k, v, offsets, causal, activation, scale)


def jagged_attention_with_options_backward(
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
    with_biases: bool,
    kv_offsets: Tensor | None,
    num_targets: Tensor | None,
    position_bias: Tensor | None,
    time_bias: Tensor | None,
    query_times: Tensor | None,
    key_times: Tensor | None,
    seed: Tensor | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    by_position, by_time = (
        bias.new_empty(bias.shape, dtype=torch.float32) if with_biases and bias is not None else None
        for bias in (position_bias, time_bias)
    )
    return _like(q), _like(k), _like(v), by_position, by_time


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
    return _like(q), _like(k), _like(v)
