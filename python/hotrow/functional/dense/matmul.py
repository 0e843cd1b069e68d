"""The general matrix product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_same_dtype, flatten_rows, is_tensor
from hotrow.functional.operator import Operator, autocast


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    a, b, ctx.transpose_a, ctx.transpose_b = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    a, b = ctx.saved_tensors
    flip_a, flip_b = ctx.transpose_a, ctx.transpose_b
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = MATMUL(b, grad, flip_b, True) if flip_a else MATMUL(grad, b, False, not flip_b)
    if ctx.needs_input_grad[1]:
        grad_b = MATMUL(grad, a, True, flip_a) if flip_b else MATMUL(a, grad, not flip_a, False)
    return grad_a, grad_b, None, None


MATMUL = Operator("matmul", _save, _backward)


def _broadcast(array: Array, batch: tuple[int, ...]) -> Array:
    shape = (*batch, *array.shape[-2:])
    return array.expand(shape) if is_tensor(array) else np.broadcast_to(array, shape)


def matmul(a: Array, b: Array) -> Array:
    """The matrix product `a @ b`, with NumPy's rules for vectors and for broadcasting leading axes."""
    a, b = autocast(a, b)
    check_float("a", a)
    check_same_dtype("a", a, "b", b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"cannot multiply a of shape {list(a.shape)} by b of shape {list(b.shape)}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.shape[:-2] == b.shape[:-2]:
        return MATMUL(a, b, False, False)
    if b.ndim == 2:
        return MATMUL(flatten_rows(a), b, False, False).reshape(*a.shape[:-1], b.shape[1])
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a {list(a.shape)} and b {list(b.shape)} do not broadcast") from None
    return MATMUL(_broadcast(a, batch), _broadcast(b, batch), False, False)
