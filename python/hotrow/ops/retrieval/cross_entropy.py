"""The softmax loss over all items, fused with the product that makes its logits."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import LARGEST_FLOATS, Array, as_indices, as_number, check_same_dtype
from hotrow.ops.dense.linear import check_bias
from hotrow.ops.operator import Operator, autocast, tracks_gradient
from hotrow.ops.retrieval.checks import as_int64, check_rows_and_items

REDUCTIONS = ("mean", "sum", "none")


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Array, ...]) -> None:
    x, weight, bias, targets, ctx.scale, ctx.ignore_index, *_ = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, bias, targets, *output[1:])


def _backward(ctx: Any, grad: Array | None, *_unused: None) -> tuple[Any, ...]:
    x, weight, bias, targets, slopes, statistics = ctx.saved_tensors
    if tracks_gradient(x, weight, bias):
        raise RuntimeError("second derivatives cannot pass through hotrow's linear_cross_entropy")
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    grad_x = grad_weight = grad_bias = None
    if grad is not None:
        grad = grad * statistics[-1]
        if for_x:
            grad_x = (slopes * grad[:, None]).to(x.dtype)
        if for_weight or for_bias:
            grad_weight, grad_bias = _BACKWARD(
                grad, x, weight, bias, targets, statistics, ctx.scale, ctx.ignore_index, for_weight, for_bias
            )
    return grad_x, grad_weight, grad_bias, None, None, None, None, None


_FORWARD = Operator("linear_cross_entropy", _save, _backward)
_BACKWARD = Operator("linear_cross_entropy_backward")


def linear_cross_entropy(
    x: Array,
    weight: Array,
    targets: Array,
    *,
    bias: Array | None = None,
    scale: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """cross_entropy(scale * x @ weight.T + bias, targets) as float32, for x [N, D], weight [V, D] and targets [N].

    The logits are float32, and are never all in memory. Rows whose target is `ignore_index` count for nothing and cost
    nothing. `reduction` is "mean", "sum" or "none".
    """
    x, weight = autocast(x, weight)
    check_rows_and_items("x", x, "weight", weight)
    check_same_dtype("x", x, "weight", weight)
    if bias is not None:
        check_bias(bias, *weight.shape)
    targets = as_indices("targets", targets, x)
    if targets.shape[0] != x.shape[0]:
        raise ValueError(f"targets must have an entry for each of the {x.shape[0]} rows of x, not {targets.shape[0]}")
    if not abs(scale := as_number("scale", scale)) <= LARGEST_FLOATS["float32"]:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduction!r}")
    ignore_index = as_int64("ignore_index", ignore_index)
    return _FORWARD(x, weight, bias, targets, scale, ignore_index, reduction, tracks_gradient(x))[0]
