"""Each row's products with items of its own."""

import sys
from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_same_dtype
from hotrow.coercion import as_matrix, as_traced_tensor, in_kind_of, is_ready_beside, read_ids
from hotrow.ops.operator import Operator, autocast
from hotrow.ops.retrieval.checks import check_rows_and_items


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs)


def gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    """Of the saved x, weight and ids."""
    return *_BACKWARD(grad, *ctx.saved_tensors, *ctx.needs_input_grad[:2]), None


_FORWARD = Operator("gather_dot", _save, gradients)
_BACKWARD = Operator("gather_dot_backward")


def scale_rows(rows: Array, factors: Array, like: Array) -> Array:
    """The tensor `rows` times a factor for each, or one for all, in the dtype of `like`.

    It is the gradient where each row gathers itself. Unlike torch's product, that needs no fresh pages or second
    copy, and it keeps a second derivative by `like` from passing unnoticed.
    """
    count = rows.shape[0]
    ids = sys.modules["torch"].arange(count, device=rows.device)[:, None]
    return _BACKWARD(factors.expand(count)[:, None], like, rows, ids, True, False)[0]


def gather_dot(x: Array, weight: Array, ids: Array) -> Array:
    """Scores each row of `x` against items of its own, without copying the items' rows.

    `x` is `[N, D]`, `weight` is `[V, D]` and `ids` is `[N, K]`. The result is `[N, K]`, and its entry `[n, k]` is the
    dot product of `x[n]` and `weight[ids[n, k]]`. The id -1 gives 0.

    Raises:
        IndexError: Any other id is not a row of `weight`.
    """
    x, weight = autocast(x, weight)
    check_rows_and_items("x", x, "weight", weight)
    check_same_dtype("x", x, "weight", weight)
    if not is_ready_beside(x, ids):
        ids, offsets = read_ids("ids", as_traced_tensor(ids, x))
        ids = in_kind_of(x, ids if offsets is None else as_matrix("ids", ids, offsets, -1))
    if ids.ndim != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(f"ids must have the shape [{x.shape[0]}, K] to match x, not {list(ids.shape)}")
    return _FORWARD(x, weight, ids)
