"""DLRM's feature interaction."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_float, check_ndim
from hotrow.ops.operator import Operator, autocast


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return (_DOT_INTERACTION_BACKWARD(grad, *ctx.saved_tensors),)


_DOT_INTERACTION = Operator("dot_interaction", _save, _backward)
_DOT_INTERACTION_BACKWARD = Operator("dot_interaction_backward")


def dot_interaction(x: Array) -> Array:
    """Returns the dot product of every pair of a sample's features, as DLRM's interaction does.

    `x` is `[B, F, D]`: B samples, each with F vectors of D numbers. The result is `[B, F * (F - 1) / 2]`, with the
    pairs in the order of `torch.tril_indices(F, F, -1)`.
    """
    (x,) = autocast(x)
    check_float("x", x)
    check_ndim("x", x, "[B, F, D]")
    return _DOT_INTERACTION(x)
