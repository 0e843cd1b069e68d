"""Operators on sequences of different lengths, held as values [total, ...] and offsets [B + 1].

Padding, unpadding and the elementwise operators are each other's gradients, so they have derivatives of any order.
"""

import math
from collections.abc import Sequence
from typing import Any

from hotrow.arrays import (
    LARGEST_FLOATS,
    Array,
    as_integer,
    as_scalar,
    as_size,
    check_float,
    check_rows,
    check_same_dtype,
    dtype_name,
)
from hotrow.coercion import as_indices, as_integers
from hotrow.ops.operator import Operator, tracks_gradient

__all__ = [
    "dense_to_jagged",
    "jagged_dense_add",
    "jagged_dense_mul",
    "jagged_index_select",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "lengths_to_offsets",
]

_INTEGER_RANGES = {
    "bool": range(2),
    **{f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(2**bits) for bits in (8, 16, 32, 64)},
}


def jagged_to_padded_dense(
    values: Array, offsets: Any, max_length: int | Sequence[int], padding_value: Any = 0
) -> Array:
    """Pads sequences to one length: `values` of `[total, ...]` becomes `[B, max_length, ...]`, in any dtype.

    A shorter sequence is filled up with `padding_value`, and a longer one keeps its first `max_length` rows. For nested
    sequences, `offsets` and `max_length` are lists with one entry for each level, outermost first.

    Examples:
        >>> hr.jagged_to_padded_dense(np.array([1, 2, 3, 4]), [0, 3, 3, 4], 2).tolist()
        [[1, 2], [0, 0], [4, 0]]
    """
    dtype = dtype_name("values", values)
    check_rows("values", values)
    levels = _levels(offsets, values)
    given = max_length if isinstance(max_length, (list, tuple)) else (max_length,)
    lengths = [as_integer("max_length", length) for length in given]
    if len(lengths) != len(levels):
        raise ValueError(f"max_length must have one entry for each of the {len(levels)} levels, not {len(lengths)}")
    if min(lengths) < 0 or max(lengths) >= 2**63:
        raise ValueError(f"max_length must be from 0 to 2**63 - 1, not {max_length}")
    return _to_padded(values, lengths, _checked_padding(padding_value, dtype), *levels)


def dense_to_jagged(dense: Array, offsets: Any, *, total: int | None = None) -> Array:
    """Takes the padding off sequences: `dense` of `[B, L, ...]` becomes `[total, ...]`, in any dtype.

    If a sequence is longer than L, its further rows are zero.

    Args:
        offsets: Those of the result. For nested sequences, a list of offsets with the outermost level first.
        total: Where the innermost offsets end. Passing it lets `torch.compile` know the result's size.
    """
    dtype_name("dense", dense)
    levels = _levels(offsets, dense)
    if dense.ndim <= len(levels):
        raise ValueError(f"dense must have a batch axis and one for each level, not the shape {list(dense.shape)}")
    return _to_jagged(dense, None if total is None else as_size("total", total), *levels)


def jagged_dense_add(values: Array, offsets: Any, dense: Array) -> Array:
    """Adds `dense[i, j]` to row j of sequence i, and returns the sums in the shape of `values`.

    `dense` is `[B, L, ...]`. If a sequence is longer than L, its further rows stay as they are. For nested sequences,
    `offsets` is a list with the outermost level first.
    """
    return _add(values, dense, *_elementwise_levels(values, offsets, dense))


def jagged_dense_mul(values: Array, offsets: Any, dense: Array) -> Array:
    """Multiplies row j of sequence i by `dense[i, j]`, and returns the products in the shape of `values`.

    `dense` is `[B, L, ...]`. If a sequence is longer than L, its further rows become zero. For nested sequences,
    `offsets` is a list with the outermost level first.
    """
    return _mul(values, dense, *_elementwise_levels(values, offsets, dense))


def jagged_softmax(values: Array, offsets: Any) -> Array:
    """Returns the softmax over the rows of each sequence, separately for each column, in the shape of `values`."""
    check_float("values", values)
    check_rows("values", values)
    return _softmax(values, as_integers("offsets", offsets, values))


def jagged_index_select(values: Array, offsets: Any, indices: Any) -> tuple[Array, Array]:
    """Picks whole sequences by their numbers, and returns their `(values, offsets)`, in any dtype.

    The sequences come in the order of `indices`, which may repeat a number.
    """
    if tracks_gradient(values):
        check_float("values", values)  # its gradient is a sum
    dtype_name("values", values)
    check_rows("values", values)
    return _select(values, as_integers("offsets", offsets, values), as_indices("indices", indices, values))


def lengths_to_offsets(lengths: Any) -> Array:
    """Returns the offsets of sequences with these lengths: 0, and then their running sums.

    The offsets are int32 if the lengths are, and otherwise int64.

    Examples:
        >>> hr.lengths_to_offsets([3, 0, 1]).tolist()
        [0, 3, 3, 4]
    """
    if (result := _lengths_to_offsets.attempt(lengths)) is not None:
        return result
    return _lengths_to_offsets(as_integers("lengths", lengths))


def _levels(offsets: Any, like: Array) -> list[Array]:
    """One level of offsets, or a list of levels, as the latter."""
    if isinstance(offsets, (list, tuple)) and offsets:
        first = offsets[0]
        if isinstance(first, (list, tuple, range)) or getattr(first, "ndim", hasattr(first, "__len__")):
            return [as_integers(f"offsets[{depth}]", level, like) for depth, level in enumerate(offsets)]
    return [as_integers("offsets", offsets, like)]


def _elementwise_levels(values: Array, offsets: Any, dense: Array) -> list[Array]:
    check_float("values", values)
    check_same_dtype("values", values, "dense", dense)
    check_rows("values", values)
    levels = _levels(offsets, values)
    if dense.ndim != values.ndim + len(levels) or dense.shape[len(levels) + 1 :] != values.shape[1:]:
        expected = ", ".join(["B", *"L" * len(levels), *map(str, values.shape[1:])])
        raise ValueError(f"dense must have the shape [{expected}], not {list(dense.shape)}")
    return levels


def _checked_padding(value: Any, dtype: str) -> Any:
    """`value` as a Python scalar. An integer never passes through a float, which would round it."""
    if type(value) is int and value == 0:
        return value
    value = as_scalar(value)
    if dtype not in _INTEGER_RANGES and "float" not in dtype:
        return value
    if not isinstance(value, (int, float)):
        raise TypeError(f"padding_value must be a real number, not {type(value).__name__}")
    if dtype in _INTEGER_RANGES:
        if value % 1 == 0 and int(value) in _INTEGER_RANGES[dtype]:
            return int(value)
    elif not LARGEST_FLOATS.get(dtype, math.inf) < abs(value) < math.inf:
        return float(value)
    raise ValueError(f"padding_value is {value}, which {dtype} cannot hold")


def _nones(offsets: Sequence[Array]) -> tuple[None, ...]:
    return (None,) * len(offsets)


def _save_padded(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs[3:])
    ctx.total = inputs[0].shape[0]


def _padded_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    offsets = ctx.saved_tensors
    return _to_jagged(grad, ctx.total, *offsets), None, None, *_nones(offsets)


def _save_unpadded(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    dense, _, *offsets = inputs
    ctx.save_for_backward(*offsets)
    ctx.lengths = dense.shape[1 : len(offsets) + 1]


def _unpadded_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    offsets = ctx.saved_tensors
    return _to_padded(grad, ctx.lengths, 0, *offsets), None, *_nones(offsets)


def _save_sum(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    _save_unpadded(ctx, (inputs[1], None, *inputs[2:]), output)


def _sum_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    if ctx.needs_input_grad[1]:
        return grad, *_unpadded_gradients(ctx, grad)[:-1]  # which has an argument more
    return grad, *_nones(ctx.needs_input_grad[1:])


def _save_product(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    values, dense, *offsets = inputs
    for_values, for_dense = ctx.needs_input_grad[:2]
    ctx.save_for_backward(values if for_dense else None, dense if for_values else None, *offsets)
    ctx.lengths = dense.shape[1 : len(offsets) + 1]


def _product_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    values, dense, *offsets = ctx.saved_tensors
    grad_values = None if dense is None else _mul(grad, dense, *offsets)
    grad_dense = None if values is None else _padded_product(grad, values, ctx.lengths, *offsets)
    return grad_values, grad_dense, *_nones(offsets)


def _save_padded_product(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[3:])


def _padded_product_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    x, y, *offsets = ctx.saved_tensors
    return _mul(y, grad, *offsets), _mul(x, grad, *offsets), None, *_nones(offsets)


def _save_softmax(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(output, inputs[1])


def _softmax_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return _softmax_backward(grad, *ctx.saved_tensors), None


def _save_selection(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:])
    ctx.total = inputs[0].shape[0]


def _selection_gradients(ctx: Any, grad: Array, grad_offsets: Any) -> tuple[Any, ...]:
    return _select_backward(grad, *ctx.saved_tensors, ctx.total), None, None


_to_padded = Operator("jagged_to_padded_dense", _save_padded, _padded_gradients)
_to_jagged = Operator("dense_to_jagged", _save_unpadded, _unpadded_gradients)
_add = Operator("jagged_dense_add", _save_sum, _sum_gradients)
_mul = Operator("jagged_dense_mul", _save_product, _product_gradients)
_padded_product = Operator("jagged_padded_product", _save_padded_product, _padded_product_gradients)
_softmax = Operator("jagged_softmax", _save_softmax, _softmax_gradients)
_softmax_backward = Operator("jagged_softmax_backward")
_select = Operator("jagged_index_select", _save_selection, _selection_gradients)
_select_backward = Operator("jagged_index_select_backward")
_lengths_to_offsets = Operator("lengths_to_offsets")
