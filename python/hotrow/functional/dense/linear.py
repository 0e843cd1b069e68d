"""A linear layer with its bias and activation."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_float, check_same_dtype, flatten_rows
from hotrow.functional.dense.packing import PackedWeight
from hotrow.functional.dense.product import MATMUL
from hotrow.functional.operator import Operator, autocast, tracks_gradient

ACTIVATIONS = (None, "relu", "gelu", "silu", "sigmoid")
# The slope of the others can be read from their output.
_NEED_THEIR_INPUT = ("gelu", "silu")


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    x, weight, _, ctx.activation = inputs
    ctx.save_for_backward(x, weight, output if ctx.activation else None)


def _save_with_input(ctx: Any, inputs: Sequence[Any], output: tuple[Array, Array]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    _save(ctx, inputs, output[1])


def _backward(ctx: Any, grad: Array, *_: None) -> tuple[Any, ...]:
    x, weight, saved = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    grad_bias = None
    if ctx.activation:
        grad, grad_bias = _ACTIVATION_BACKWARD(grad, saved, ctx.activation)
    elif needs_bias:
        grad_bias = _SUM_ROWS(grad)
    grad = flatten_rows(grad)
    grad_x = MATMUL(grad, weight, False, False) if needs_x else None
    if grad_x is not None and x.ndim != 2:
        grad_x = grad_x.view(x.shape)
    grad_weight = MATMUL(grad, flatten_rows(x), True, False) if needs_weight else None
    return grad_x, grad_weight, grad_bias if needs_bias else None, None


def _refuse_backward(ctx: Any, grad: Array) -> tuple[Any, ...]:
    raise RuntimeError("a packed weight is for inference and passes no gradient; train with the plain weight")


LINEAR = Operator("linear", _save, _backward)
_LINEAR_KEEPING_INPUT = Operator("linear_keeping_input", _save_with_input, _backward)
_PACKED_LINEAR = Operator("packed_linear", backward=_refuse_backward)
_ACTIVATION_BACKWARD = Operator("activation_backward")
_SUM_ROWS = Operator("sum_rows")


def check_activation(activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")


def check_bias(bias: Array, n: int, k: int) -> None:
    check_float("bias", bias)
    if bias.shape != (n,):
        raise ValueError(f"bias must have the shape [{n}] to match a weight of [{n}, {k}], not {list(bias.shape)}")


def linear(x: Array, weight: Array | PackedWeight, bias: Array | None = None, activation: str | None = None) -> Array:
    """activation(x weight^T + bias): [..., K] -> [..., N], in the dtype of x.

    `weight` is [N, K], or the result of `pack_weight`. `activation` is "relu", "gelu", "silu", "sigmoid" or None.
    """
    packed = type(weight) is PackedWeight
    if not packed:
        x, weight = autocast(x, weight)
    check_float("x", x)
    if activation is not None:
        check_activation(activation)
    if not packed:
        check_same_dtype("x", x, "weight", weight)
    x_shape, weight_shape = x.shape, weight.shape
    if len(weight_shape) != 2:
        raise ValueError(f"weight must have the shape [N, K], not {list(weight_shape)}")
    n, k = weight_shape
    if not x_shape or x_shape[-1] != k:
        raise ValueError(f"x must have the shape [..., {k}] to match a weight of [{n}, {k}], not {list(x_shape)}")
    if bias is not None:
        check_bias(bias, n, k)
    if packed:
        return _PACKED_LINEAR(x, weight.words_like(x), n, weight.dtype, bias, activation)
    if activation in _NEED_THEIR_INPUT and tracks_gradient(x, weight, bias):
        return _LINEAR_KEEPING_INPUT(x, weight, bias, activation)[0]
    return LINEAR(x, weight, bias, activation)
