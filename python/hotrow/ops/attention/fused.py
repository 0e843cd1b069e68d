"""Attention within each sequence. The backward pass computes the scores again, rather than saving them."""

from collections.abc import Sequence
from typing import Any

from hotrow.arrays import (
    Array,
    as_scalar,
    as_scale,
    as_size,
    check_float,
    check_ndim,
    check_probability,
    check_same_dtype,
)
from hotrow.coercion import as_integers
from hotrow.ops.dropout import as_seed
from hotrow.ops.operator import Operator, autocast
from hotrow.spec.attention import AttentionOptions

ACTIVATIONS = ("softmax", "silu")


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Array, Array]) -> None:
    q, k, v, offsets, ctx.causal, ctx.activation, ctx.scale, *options = inputs
    out, statistics = output
    ctx.mark_non_differentiable(statistics)
    arrays, ctx.numbers = options[:-2], options[-2:]
    ctx.save_for_backward(q, k, v, out if ctx.activation == "softmax" else None, statistics, offsets, *arrays)


def _backward(ctx: Any, grad: Array, _grad_statistics: Array) -> tuple[Any, ...]:
    grads = JAGGED_ATTENTION_BACKWARD(grad, *ctx.saved_tensors, ctx.causal, ctx.activation, ctx.scale)
    return *grads, None, None, None, None


def _backward_with_options(ctx: Any, grad: Array, _grad_statistics: Array) -> tuple[Any, ...]:
    saved, needed = ctx.saved_tensors, AttentionOptions(*ctx.needs_input_grad[7:])
    settings = ctx.causal, ctx.activation, ctx.scale, needed.position_bias or needed.time_bias
    *grads, by_position, by_time = WITH_OPTIONS_BACKWARD(grad, *saved[:6], *settings, *saved[6:], *ctx.numbers)
    of_biases = {"position_bias": by_position, "time_bias": by_time}
    return *grads, None, None, None, None, *map(of_biases.get, AttentionOptions._fields)


JAGGED_ATTENTION = Operator("jagged_attention", _save, _backward)
JAGGED_ATTENTION_BACKWARD = Operator("jagged_attention_backward")
# Operators of their own, so that a plain call pays nothing for nine more arguments.
WITH_OPTIONS = Operator("jagged_attention_with_options", _save, _backward_with_options)
WITH_OPTIONS_BACKWARD = Operator("jagged_attention_with_options_backward")


def _checked_options(q: Array, given: AttentionOptions) -> AttentionOptions:
    """The back end checks the arrays' lengths, as it does their contents."""

    def indices(name: str, values: Any) -> Array:  # under Python 3.10, torch.compile cannot trace a union here
        return None if values is None else as_integers(name, values, q)

    for name, bias in ("position_bias", given.position_bias), ("time_bias", given.time_bias):
        if bias is not None:
            check_float(name, bias)
    return AttentionOptions(
        indices("kv_offsets", given.kv_offsets),
        indices("num_targets", given.num_targets),
        given.position_bias,
        given.time_bias,
        indices("query_times", given.query_times),
        indices("key_times", given.key_times),
        as_seed(given.seed, q) if given.dropout else None,
        None if given.window is None else as_size("window", given.window),
        given.dropout,
    )


def _check_operands(q: Array, k: Array, v: Array, separate_keys: bool) -> None:
    check_float("q", q)
    check_same_dtype("q", q, "k", k)
    check_same_dtype("q", q, "v", v)
    check_ndim("q", q, "[total, heads, dim]")
    check_ndim("v", v, "[total, heads, value_dim]")
    if not separate_keys and k.shape != q.shape:
        raise ValueError(f"k must have the shape of q, {list(q.shape)}, not {list(k.shape)}")
    if k.shape[1:] != q.shape[1:]:
        raise ValueError(f"k must have the heads and dim of q, {list(q.shape[1:])}, not {list(k.shape[1:])}")
    if v.shape[:2] != k.shape[:2]:
        name = "k" if separate_keys else "q"
        raise ValueError(f"v must have the rows and heads of {name}, {list(k.shape[:2])}, not {list(v.shape[:2])}")


def jagged_attention(
    q: Array,
    k: Array,
    v: Array,
    offsets: Array,
    *,
    causal: bool = False,
    activation: str = "softmax",
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    kv_offsets: Array | None = None,
    window: int | None = None,
    num_targets: Array | None = None,
    position_bias: Array | None = None,
    time_bias: Array | None = None,
    query_times: Array | None = None,
    key_times: Array | None = None,
) -> Array:
    """Computes attention within each sequence, without padding.

    For each sequence and head, the result is `activation(scale * q @ k.T + biases) @ v`. It has the shape
    `[total, heads, value_dim]`. A query that sees no key gives zeros.

    A bias is `[entries]`, which the heads share, or `[heads, entries]`. Whatever lies beyond its range reads the
    nearest entry.

    Args:
        q: The queries, `[total, heads, dim]`.
        k: The keys, `[total, heads, dim]`.
        v: The values, `[total, heads, value_dim]`.
        causal: A row sees only itself and the rows before it.
        activation: "softmax" normalizes over the keys. "silu" applies to each score by itself, as in HSTU.
        scale: Multiplies the products. The default is `dim ** -0.5`.
        dropout: The probability with which a weight is dropped, after the activation. Pass 0 to evaluate.
        seed: Decides which weights are dropped, as for `hotrow.dropout`.
        kv_offsets: The offsets of `k` and `v`, if their lengths differ from those of `q`. A sequence's last query then
            stands where its last key does.
        window: A query sees no key that is more than this many positions away.
        num_targets: For each sequence, how many of its last positions are candidates, each of which is seen only by
            itself. For distances, they all stand where the first of them does.
        position_bias: A term for the key's position minus the query's. It has 2R + 1 entries, for the distances from -R
            to R.
        time_bias: A term for the time between a query and a key. A score reads the entry
            `floor(ln(max(abs(query time - key time), 1)) / 0.301)`. It needs both of the next arguments.
        query_times: An integer time for each row of `q`.
        key_times: An integer time for each row of `k`.
    """
    q, k, v = autocast(q, k, v)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'softmax' or 'silu', not {activation!r}")
    causal = causal if type(causal) is bool else bool(as_scalar(causal))
    if scale is not None:
        scale = as_scale(scale, "q")
    elif isinstance(shape := getattr(q, "shape", None), tuple) and len(shape) == 3:
        scale = float(max(shape[2], 1) ** -0.5)
    if type(dropout) is not float or dropout:
        dropout = check_probability("dropout", dropout)
    if not (time_bias is None) == (query_times is None) == (key_times is None):
        raise ValueError("time_bias, query_times and key_times go together: pass all three, or none")
    unmasked = kv_offsets is None and window is None and num_targets is None
    operator, options = JAGGED_ATTENTION, None
    if not unmasked or position_bias is not None or time_bias is not None or dropout:
        arrays = kv_offsets, num_targets, position_bias, time_bias, query_times, key_times
        operator, options = WITH_OPTIONS, AttentionOptions(*arrays, seed if dropout else None, window, dropout)
    if window is None and not dropout:  # the driver checks arrays, but takes numbers as they come
        results = operator.attempt(q, k, v, offsets, causal, activation, scale, *(() if options is None else options))
        if results is not None:
            return results[0]
    _check_operands(q, k, v, kv_offsets is not None)
    arguments = q, k, v, as_integers("offsets", offsets, q), causal, activation, scale
    return operator(*arguments, *(() if options is None else _checked_options(q, options)))[0]
