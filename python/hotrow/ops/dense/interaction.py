"""DLRM's feature interaction."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_float, check_ndim
from hotrow.ops.operator import Operator, autocast


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return (_DOT_INTERACTION_BACKWARD(grad, *ctx.saved_tensors),)


def _joined_backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return _JOINED_INTERACTION_BACKWARD(grad, *ctx.saved_tensors)


_DOT_INTERACTION = Operator("dot_interaction", _save, _backward)
_DOT_INTERACTION_BACKWARD = Operator("dot_interaction_backward")
_JOINED_INTERACTION = Operator("joined_interaction", _save, _joined_backward)
_JOINED_INTERACTION_BACKWARD = Operator("joined_interaction_backward")


def dot_interaction(x: Array, *, dense: Array | None = None) -> Array:
    """Returns the dot product of every pair of a sample's features, as DLRM's interaction does.

    `x` is `[B, F, D]`: B samples, each with F vectors of D numbers. The result is `[B, F * (F - 1) / 2]`, with the
    pairs in the order of `torch.tril_indices(F, F, -1)`.

    Args:
        dense: The output of DLRM's bottom layers, `[B, D]`. It counts as a feature before those of `x`, and the result
            starts with a copy of it. So the result is the input of the top layers, `[B, D + F * (F + 1) / 2]`, and has
            the dtype of `dense`. This is faster than joining the arrays yourself.
    """
    check_float("x", x)
    check_ndim("x", x, "[B, F, D]")
    if dense is None:
        return _DOT_INTERACTION(*autocast(x))
    check_float("dense", dense)
    samples, _, dim = x.shape
    if dense.shape != (samples, dim):
        raise ValueError(f"dense must have the shape [{samples}, {dim}] to match x, not {list(dense.shape)}")
    return _JOINED_INTERACTION(*autocast(dense), x)
