"""LayerNorm, RMSNorm and softmax, along the last axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from hotrow.arrays import Array, as_number, check_float, flatten_rows
from hotrow.ops.operator import Operator
from hotrow.ops.second_order import gradient_operator

__all__ = ["layer_norm", "rms_norm", "softmax"]


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """Normalizes `x` along its last axis: `(x - mean) / sqrt(variance + eps) * weight + bias`.

    `weight` and `bias` are vectors as long as that axis. The result has the shape and dtype of `x`.
    """
    eps = eps if type(eps) is float and eps >= 0 else _checked_eps(eps)
    if (result := _layer_norm.attempt(x, weight, bias, eps)) is not None:
        return result
    _check(x, weight, bias)
    return _layer_norm(x, weight, bias, eps)


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
    """Scales `x` along its last axis by the root mean square: `x / sqrt(mean(x * x) + eps) * weight`.

    `weight` is a vector as long as that axis. The result has the shape and dtype of `x`.
    """
    eps = eps if type(eps) is float and eps >= 0 else _checked_eps(eps)
    if (result := _rms_norm.attempt(x, weight, eps)) is not None:
        return result
    _check(x, weight, None)
    return _rms_norm(x, weight, eps)


def softmax(x: Array) -> Array:
    """Returns `exp(x) / sum(exp(x))` along the last axis, in the dtype of `x`."""
    if (result := _softmax.attempt(x)) is not None:
        return result
    _check(x, None, None)
    return _softmax(x)


def _check(x: Array, weight: Array | None, bias: Array | None) -> None:
    check_float("x", x)
    shape = x.shape
    if not shape:
        raise ValueError("x must have at least one axis")
    if weight is not None:
        _check_parameter("weight", weight, shape[-1])
    if bias is not None:
        _check_parameter("bias", bias, shape[-1])


def _checked_eps(eps: float) -> float:
    if not (eps := as_number("eps", eps)) >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}")
    return eps


def _check_parameter(name: str, parameter: Array, cols: int) -> None:
    check_float(name, parameter)
    if parameter.shape != (cols,):
        raise ValueError(f"{name} must have the shape [{cols}], like the last axis of x, not {list(parameter.shape)}")


def _save_norm(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.eps = inputs[-1]


def _layer_norm_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    _, for_weight, for_bias, _ = ctx.needs_input_grad
    grad_x, grad_weight, grad_bias = _layer_norm_backward(grad, *ctx.saved_tensors, ctx.eps, for_weight or for_bias)
    return grad_x, grad_weight if for_weight else None, grad_bias if for_bias else None, None


def _rms_norm_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return *_rms_norm_backward(grad, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[1]), None


def _save_output(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.save_for_backward(output)


def _softmax_gradients(ctx: Any, grad: Array) -> tuple[Any, ...]:
    return (_softmax_backward(grad, *ctx.saved_tensors),)


def _norm_formula(centers: bool, grad: Array, x: Array, weight: Array | None, eps: float, _: bool) -> list[Array]:
    terms = x - x.mean(-1, True) if centers else x
    scale = (terms.square().mean(-1, True) + eps).rsqrt()
    normalized, weighted = terms * scale, grad if weight is None else grad * weight
    grad_x = weighted - normalized * (weighted * normalized).mean(-1, True)
    grad_weight = flatten_rows(grad * normalized).sum(0)
    if centers:
        return [(grad_x - weighted.mean(-1, True)) * scale, grad_weight, flatten_rows(grad).sum(0)]
    return [grad_x * scale, grad_weight]


_layer_norm = Operator("layer_norm", _save_norm, _layer_norm_gradients)
_rms_norm = Operator("rms_norm", _save_norm, _rms_norm_gradients)
_softmax = Operator("softmax", _save_output, _softmax_gradients)
_layer_norm_backward = gradient_operator("layer_norm_backward", partial(_norm_formula, True))
_rms_norm_backward = gradient_operator("rms_norm_backward", partial(_norm_formula, False))
_softmax_backward = gradient_operator("softmax_backward", lambda grad, y: [(grad - (grad * y).sum(-1, True)) * y])
