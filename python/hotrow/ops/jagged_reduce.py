"""Between a row for each sequence and all of its rows. Summing and repeating are each other's gradients."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, as_size, check_float, check_rows, dtype_name
from hotrow.coercion import as_integers
from hotrow.ops.operator import Operator, tracks_gradient

MODES = ("sum", "mean", "max")


def jagged_reduce(values: Array, offsets: Any, mode: str = "sum") -> Array:
    """Reduces each sequence to one row: `values` of `[total, ...]` becomes `[B, ...]`.

    `mode` is "sum", "mean" or "max". An empty sequence gives zeros.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if (result := _reduce.attempt(values, offsets, mode)) is not None:
        return result
    check_float("values", values)
    check_rows("values", values)
    return _reduce(values, as_integers("offsets", offsets, values), mode)


def jagged_repeat(rows: Array, offsets: Any, *, total: int | None = None) -> Array:
    """Repeats `rows[i]` once for every row of sequence i: `[B, ...]` becomes `[total, ...]`, in any dtype.

    `total` is where the offsets end. Passing it lets `torch.compile` know the result's size.
    """
    if tracks_gradient(rows):
        check_float("rows", rows)  # its gradient is a sum
    dtype_name("rows", rows)
    check_rows("rows", rows)
    return _repeat(rows, as_integers("offsets", offsets, rows), _checked_total(total), False)


def jagged_positions(offsets: Any, *, total: int | None = None) -> Array:
    """Returns each row's position within its sequence, as an array `[total]`.

    The positions are int32 if the offsets are, and otherwise int64. `total` is where the offsets end. Passing it lets
    `torch.compile` know the result's size.

    Examples:
        >>> hr.jagged_positions([0, 3, 3, 5]).tolist()
        [0, 1, 2, 0, 1]
    """
    return _positions(as_integers("offsets", offsets), _checked_total(total))


def _checked_total(total: Any) -> int | None:
    return None if total is None else as_size("total", total)


def _save_reduction(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    values, offsets, ctx.mode = inputs
    ctx.total = values.shape[0]
    ctx.save_for_backward(*((values, output) if ctx.mode == "max" else ()), offsets)


def _reduction_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    if ctx.mode == "max":
        return _max_backward(grad, *ctx.saved_tensors), None, None
    return _repeat(grad, *ctx.saved_tensors, ctx.total, ctx.mode == "mean"), None, None


def _save_repetition(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    _, offsets, _, ctx.mean = inputs
    ctx.save_for_backward(offsets)


def _repetition_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return _reduce(grad, *ctx.saved_tensors, "mean" if ctx.mean else "sum"), None, None, None


_reduce = Operator("jagged_reduce", _save_reduction, _reduction_gradients)
_max_backward = Operator("jagged_max_backward")
_repeat = Operator("jagged_repeat", _save_repetition, _repetition_gradients)
_positions = Operator("jagged_positions")
