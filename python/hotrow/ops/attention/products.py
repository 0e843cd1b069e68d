"""The two jagged batched products. Their gradients are made of the same two, so they differentiate to any order."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_float, check_ndim, check_same_dtype
from hotrow.coercion import as_integers
from hotrow.ops.operator import Operator, autocast


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs)


def _dense_backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    values, offsets, dense = ctx.saved_tensors
    grad_values = JAGGED_DENSE_BMM(grad, offsets, dense.mT) if ctx.needs_input_grad[0] else None
    grad_dense = JAGGED_JAGGED_BMM(values, grad, offsets) if ctx.needs_input_grad[2] else None
    return grad_values, None, grad_dense


def _jagged_backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    x, y, offsets = ctx.saved_tensors
    grad_x = JAGGED_DENSE_BMM(y, offsets, grad.mT) if ctx.needs_input_grad[0] else None
    grad_y = JAGGED_DENSE_BMM(x, offsets, grad) if ctx.needs_input_grad[1] else None
    return grad_x, grad_y, None


JAGGED_DENSE_BMM = Operator("jagged_dense_bmm", _save, _dense_backward)
JAGGED_JAGGED_BMM = Operator("jagged_jagged_bmm", _save, _jagged_backward)


def jagged_dense_bmm(values: Array, offsets: Array, dense: Array) -> Array:
    """Multiplies the rows of each sequence by that sequence's own matrix.

    `values` is `[total, K]` and `dense` is `[B, K, N]`. The result is `[total, N]`.
    """
    values, dense = autocast(values, dense)
    if (result := JAGGED_DENSE_BMM.attempt(values, offsets, dense)) is not None:
        return result
    check_float("values", values)
    check_same_dtype("values", values, "dense", dense)
    check_ndim("values", values, "[total, K]")
    check_ndim("dense", dense, "[B, K, N]")
    offsets = as_integers("offsets", offsets, values)
    matrices, depth, _ = dense.shape
    if depth != values.shape[1]:
        raise ValueError(f"cannot multiply values of shape {list(values.shape)} by dense of shape {list(dense.shape)}")
    if offsets.shape[0] != matrices + 1:
        raise ValueError(
            f"dense has {matrices} matrices, so offsets must have {matrices + 1} entries, not {len(offsets)}"
        )
    return JAGGED_DENSE_BMM(values, offsets, dense)


def jagged_jagged_bmm(x: Array, y: Array, offsets: Array) -> Array:
    """Returns `x.T @ y` over the rows of each sequence.

    `x` is `[total, M]` and `y` is `[total, N]`. The result is `[B, M, N]`, with zeros for an empty sequence.
    """
    x, y = autocast(x, y)
    if (result := JAGGED_JAGGED_BMM.attempt(x, y, offsets)) is not None:
        return result
    check_float("x", x)
    check_same_dtype("x", x, "y", y)
    check_ndim("x", x, "[total, M]")
    check_ndim("y", y, "[total, N]")
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"x and y must have the same number of rows, not {x.shape[0]} and {y.shape[0]}")
    return JAGGED_JAGGED_BMM(x, y, as_integers("offsets", offsets, x))
