"""The general matrix product."""

import numpy as np

from hotrow.arrays import Array, check_float, check_same_dtype, flatten_rows, is_tensor
from hotrow.ops.dense.linear import LINEAR
from hotrow.ops.dense.product import MATMUL
from hotrow.ops.operator import autocast


def _broadcast(array: Array, batch: tuple[int, ...]) -> Array:
    shape = (*batch, *array.shape[-2:])
    return array.expand(shape) if is_tensor(array) else np.broadcast_to(array, shape)


def matmul(a: Array, b: Array) -> Array:
    """Returns the matrix product `a @ b`, with NumPy's rules for vectors and for broadcasting leading axes."""
    a, b = autocast(a, b)
    a_axes, b_axes = getattr(a, "ndim", 0), getattr(b, "ndim", 0)
    if a_axes == b_axes > 1 and (result := MATMUL.attempt(a, b, False, False)) is not None:
        return result
    if a_axes == 2 and b_axes == 1 and (result := LINEAR.attempt(b, a, None, None)) is not None:
        return result
    check_float("a", a)
    check_same_dtype("a", a, "b", b)
    a_shape, b_shape = tuple(a.shape), tuple(b.shape)  # a torch.Size is slow to slice
    if not a_shape or not b_shape or a_shape[-1] != b_shape[0 if len(b_shape) == 1 else -2]:
        raise ValueError(f"cannot multiply a of shape {list(a_shape)} by b of shape {list(b_shape)}")
    if len(b_shape) == 1:
        if len(a_shape) == 2:
            return LINEAR(b, a, None, None)
        return LINEAR(a, b.reshape(1, b_shape[0]), None, None).reshape(a_shape[:-1])
    if len(a_shape) == 1:
        return matmul(a.reshape(1, a_shape[0]), b).squeeze(-2)
    if a_shape[:-2] == b_shape[:-2]:
        return MATMUL(a, b, False, False)
    if len(b_shape) == 2:
        return MATMUL(flatten_rows(a), b, False, False).reshape(*a_shape[:-1], b_shape[1])
    try:
        batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a {list(a_shape)} and b {list(b_shape)} do not broadcast") from None
    return MATMUL(_broadcast(a, batch), _broadcast(b, batch), False, False)
