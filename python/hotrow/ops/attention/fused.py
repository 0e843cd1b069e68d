"""Attention within each sequence. The backward pass computes the scores again, rather than saving them."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import (
    LARGEST_FLOATS,
    Array,
    as_indices,
    as_number,
    as_scalar,
    check_float,
    check_ndim,
    check_same_dtype,
    is_tensor,
)
from hotrow.ops.operator import Operator, autocast

ACTIVATIONS = ("softmax", "silu")


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Array, Array]) -> None:
    q, k, v, offsets, ctx.causal, ctx.activation, ctx.scale = inputs
    out, statistics = output
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(q, k, v, out if ctx.activation == "softmax" else None, statistics, offsets)


def _backward(ctx: Any, grad: Array, _grad_statistics: Array) -> tuple[Any, ...]:
    grads = JAGGED_ATTENTION_BACKWARD(grad, *ctx.saved_tensors, ctx.causal, ctx.activation, ctx.scale)
    return *grads, None, None, None, None


JAGGED_ATTENTION = Operator("jagged_attention", _save, _backward)
JAGGED_ATTENTION_BACKWARD = Operator("jagged_attention_backward")


def _checked_scale(scale: Array) -> float:
    if is_tensor(scale) and scale.requires_grad:
        raise TypeError("scale is a constant, and would get no gradient; multiply q by it instead")
    if not abs(scale := as_number("scale", scale)) <= LARGEST_FLOATS["float32"]:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    return scale


def jagged_attention(
    q: Array,
    k: Array,
    v: Array,
    offsets: Array,
    *,
    causal: bool = False,
    activation: str = "softmax",
    scale: float | None = None,
) -> Array:
    """activation(scale * q k^T) v for each sequence and head.

    q and k are [total, heads, dim], and v and the result [total, heads, value_dim]. `activation` is "softmax", over the
    keys, or "silu", of each score, as in HSTU. `scale` defaults to dim**-0.5. With `causal`, a row sees only itself and
    the rows before it.
    """
    q, k, v = autocast(q, k, v)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'softmax' or 'silu', not {activation!r}")
    causal = causal if type(causal) is bool else bool(as_scalar(causal))
    if scale is not None:
        scale = _checked_scale(scale)
    elif isinstance(shape := getattr(q, "shape", None), tuple) and len(shape) == 3:
        scale = float(max(shape[2], 1) ** -0.5)
    if (results := JAGGED_ATTENTION.attempt(q, k, v, offsets, causal, activation, scale)) is not None:
        return results[0]
    check_float("q", q)
    check_same_dtype("q", q, "k", k)
    check_same_dtype("q", q, "v", v)
    check_ndim("q", q, "[total, heads, dim]")
    check_ndim("v", v, "[total, heads, value_dim]")
    shape = q.shape
    if k.shape != shape:
        raise ValueError(f"k must have the shape of q, {list(shape)}, not {list(k.shape)}")
    if v.shape[:2] != shape[:2]:
        raise ValueError(f"v must have the rows and heads of q, {list(shape[:2])}, not {list(v.shape[:2])}")
    return JAGGED_ATTENTION(q, k, v, as_indices("offsets", offsets, q), causal, activation, scale)[0]
