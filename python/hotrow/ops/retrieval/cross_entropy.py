"""The softmax loss over all items, fused with the product that makes its logits."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, as_scale, check_same_dtype
from hotrow.coercion import as_indices
from hotrow.ops.dense.linear import check_bias
from hotrow.ops.operator import Operator, autocast, tracks_gradient
from hotrow.ops.retrieval.checks import as_int64, check_rows_and_items
from hotrow.ops.retrieval.gather import scale_rows

REDUCTIONS = ("mean", "sum", "none")
# The forward pass finds the weight's gradient too, which saves a product, for catalogues of a middling size. Smaller
# ones would feed few threads that way. Larger ones would need too much memory: a float32 gradient, and 64 rows' logits.
_FEWEST_EARLY_ITEMS = 2048
_MOST_EARLY_FLOATS = 1 << 23


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Array, ...]) -> None:
    x, weight, bias, targets, ctx.scale, ctx.ignore_index, _, _, ctx.has_weight_slopes = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, bias, targets, *output[1:])


def _backward(ctx: Any, grad: Array | None, *_unused: None) -> tuple[Any, ...]:
    x, weight, bias, targets, slopes, weight_slopes, statistics = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    grad_x = grad_weight = grad_bias = None
    if grad is not None:
        row_grads = grad * statistics[-1]
        if for_x:
            grad_x = scale_rows(slopes, row_grads, x)
        if ctx.has_weight_slopes and not for_bias:
            grad_weight = scale_rows(weight_slopes, grad, weight)
        elif for_weight or for_bias:
            options = ctx.scale, ctx.ignore_index, for_weight, for_bias
            grad_weight, grad_bias = _BACKWARD(row_grads, x, weight, bias, targets, statistics, *options)
    return grad_x, grad_weight, grad_bias, *[None] * 6


_FORWARD = Operator("linear_cross_entropy", _save, _backward)
_BACKWARD = Operator("linear_cross_entropy_backward")


def _suits_early(items: int, dim: int) -> bool:
    # As branches, so that traced sizes give a plain bool.
    if items < _FEWEST_EARLY_ITEMS or items * max(dim, 64) > _MOST_EARLY_FLOATS:  # noqa: SIM103
        return False
    return True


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
    """Computes the softmax loss over all items, without ever holding all the logits in memory.

    The result is `cross_entropy(scale * x @ weight.T + bias, targets)`. It is float32, and so are the logits.

    Args:
        x: A vector for each of N samples, `[N, D]`.
        weight: A vector for each of V items, `[V, D]`.
        targets: The right item of each sample, `[N]`.
        bias: A term for each item, `[V]`.
        ignore_index: Samples with this target count for nothing, and cost no time.
        reduction: "mean" or "sum" over the samples, or "none" for the loss of each.

    Raises:
        IndexError: A target is neither an item nor `ignore_index`.
    """
    x, weight = autocast(x, weight)
    check_rows_and_items("x", x, "weight", weight)
    check_same_dtype("x", x, "weight", weight)
    if bias is not None:
        check_bias(bias, *weight.shape)
    ignore_index = as_int64("ignore_index", ignore_index)
    targets = as_indices("targets", targets, x, missing=ignore_index)
    if targets.shape[0] != x.shape[0]:
        raise ValueError(f"targets must have an entry for each of the {x.shape[0]} rows of x, not {targets.shape[0]}")
    scale = as_scale(scale, "x")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduction!r}")
    early = (
        reduction != "none" and tracks_gradient(weight) and not tracks_gradient(bias) and _suits_early(*weight.shape)
    )
    return _FORWARD(x, weight, bias, targets, scale, ignore_index, reduction, tracks_gradient(x), early)[0]
