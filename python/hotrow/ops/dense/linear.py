"""A linear layer with its bias and activation."""

import math
from collections.abc import Sequence
from typing import Any

from hotrow.arrays import Array, check_float, check_same_dtype, flatten_rows
from hotrow.ops.dense.packing import PackedWeight
from hotrow.ops.dense.product import MATMUL
from hotrow.ops.operator import Operator, autocast, tracks_gradient
from hotrow.ops.second_order import gradient_operator

ACTIVATIONS = (None, "relu", "gelu", "silu", "sigmoid")
# The slope of the others can be read from their output.
_NEED_THEIR_INPUT = ("gelu", "silu")


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    x, weight, _, ctx.activation = inputs
    ctx.save_for_backward(x, weight, output if ctx.activation else None)


def _save_with_input(ctx: Any, inputs: Sequence[Any], output: tuple[Array, Array]) -> None:
    ctx.set_materialize_grads(False)
    _save(ctx, inputs, output[1])


def _backward(ctx: Any, grad: Array | None, grad_input: Array | None = None) -> tuple[Any, ...]:
    """Only a second derivative gives the activation's input a gradient of its own, and maybe the result none."""
    x, weight, saved = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
    grad_bias = None
    if ctx.activation and grad is not None:
        grad, grad_bias = _ACTIVATION_BACKWARD(grad, saved, ctx.activation)
    if grad_input is not None:
        grad, grad_bias = grad_input if grad is None else grad + grad_input, None
    if grad is None:
        return None, None, None, None
    if needs_bias and grad_bias is None:
        grad_bias = _SUM_ROWS(grad)
    grad = flatten_rows(grad)
    grad_x = MATMUL(grad, weight, False, False) if needs_x else None
    if grad_x is not None and x.ndim != 2:
        grad_x = grad_x.view(x.shape)
    grad_weight = MATMUL(grad, flatten_rows(x), True, False) if needs_weight else None
    return grad_x, grad_weight, grad_bias if needs_bias else None, None


def refuse_packed_backward(ctx: Any, *grads: Array) -> tuple[Any, ...]:
    raise RuntimeError("a packed weight is for inference and passes no gradient; train with the plain weight")


def _activation_formula(grad: Array, saved: Array, activation: str) -> list[Array]:
    if activation == "relu":
        slope = ~(saved <= 0)
    elif activation == "sigmoid":
        slope = saved * (1 - saved)
    elif activation == "silu":
        slope = saved.sigmoid() * (1 + saved * (-saved).sigmoid())
    else:
        slope = (1 + (saved / 2**0.5).erf()) / 2 + saved * (-saved.square() / 2).exp() / math.tau**0.5
    return [grad * slope, flatten_rows(grad * slope).sum(0)]


LINEAR = Operator("linear", _save, _backward)
_LINEAR_KEEPING_INPUT = Operator("linear_keeping_input", _save_with_input, _backward)
_PACKED_LINEAR = Operator("packed_linear", backward=refuse_packed_backward)
_ACTIVATION_BACKWARD = gradient_operator("activation_backward", _activation_formula)
_SUM_ROWS = gradient_operator("sum_rows", lambda x: [flatten_rows(x).sum(0)])


def check_activation(activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")


def check_bias(bias: Array, n: int, k: int) -> None:
    check_float("bias", bias)
    if bias.shape != (n,):
        raise ValueError(f"bias must have the shape [{n}] to match a weight of [{n}, {k}], not {list(bias.shape)}")


def linear(x: Array, weight: Array | PackedWeight, bias: Array | None = None, activation: str | None = None) -> Array:
    """Computes a linear layer and its activation in one pass: `activation(x @ weight.T + bias)`.

    Args:
        x: The input, `[..., K]`. The result is `[..., N]`, in the same dtype.
        weight: An array `[N, K]`, or for inference the result of `pack_weight`.
        bias: An array `[N]`.
        activation: "relu", "gelu", "silu", "sigmoid" or None.
    """
    if activation is not None:
        check_activation(activation)
    packed = type(weight) is PackedWeight
    if not packed:
        x, weight = autocast(x, weight)
        keeps_input = activation in _NEED_THEIR_INPUT and tracks_gradient(x, weight, bias)
        if not keeps_input and (result := LINEAR.attempt(x, weight, bias, activation)) is not None:
            return result
    elif getattr(x, "ndim", 0) and x.shape[-1] == weight.shape[1]:  # which the words do not tell
        result = _PACKED_LINEAR.attempt(x, weight.words, weight.shape[0], weight.dtype, bias, activation)
        if result is not None:
            return result
    check_float("x", x)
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
    if keeps_input:
        return _LINEAR_KEEPING_INPUT(x, weight, bias, activation)[0]
    return LINEAR(x, weight, bias, activation)
