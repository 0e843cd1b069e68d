"""Jagged attention, which csrc/attention.cuh does in one pass."""

from typing import Any

import torch
from torch import Tensor

from hotrow import cpu
from hotrow.arrays import check_float, check_index_dtype, check_ndim, check_probability
from hotrow.devices import to_host
from hotrow.gpu.checks import Checked
from hotrow.gpu.loader import kernels
from hotrow.gpu.offsets import checked_offsets, dividing
from hotrow.gpu.tensors import by_rows, check_like, empty, plain
from hotrow.spec.attention import AttentionOptions

__all__ = [
    "jagged_attention",
    "jagged_attention_backward",
    "jagged_attention_with_options",
    "jagged_attention_with_options_backward",
]

_QUERY_FLOATS = 4  # in a `QueryTerms` of attention_job.cuh
_SUM_WORDS = 33  # in one of the `ExactSums`
_ENOUGH_SUMS, _MOST_COPIES = 4096, 32  # a short bias's sums get copies, so that blocks do not queue for them
_NO_OPTIONS = AttentionOptions(None, None, None, None, None, None, None, -1, 0.0)


def _operands(q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], *like_out: Tensor) -> list[Tensor]:
    check_float("q", q)
    check_ndim("q", q, "[total, heads, dim]")
    (total, heads, dim), dtype, of_values = q.shape, q.dtype, v.shape
    keys = of_values[0] if options and options[0] is not None else total
    check_like(k, (keys, heads, dim), dtype)
    check_like(v, (keys, heads, value_dim := of_values[-1]), dtype)
    for each in like_out:
        check_like(each, (total, heads, value_dim), dtype)
    return [*map(by_rows, (q, k, v, *like_out))]


def _integers(name: str, given: Tensor, size: int) -> Tensor:
    check_index_dtype(name, given)
    if given.shape != (size,):
        raise ValueError(f"{name} must have the shape [{size}], not {list(given.shape)}")
    return plain(given)


def _bias(name: str, bias: Tensor | None, heads: int) -> Tensor | None:
    if bias is None:
        return None
    check_float(name, bias)
    if not bias.ndim or bias.shape[:-1] not in ((), (heads,)) or not (entries := bias.shape[-1]):
        raise ValueError(f"{name} must have the shape [entries] or [{heads}, entries], not {list(bias.shape)}")
    if name == "position_bias" and entries % 2 == 0:
        raise ValueError(f"{name} must have an odd number of entries, for distances from -R to R, not {entries}")
    return plain(bias.float())


def _prepare(q: Tensor, k: Tensor, offsets: Tensor, options: tuple[Any, ...]) -> tuple[AttentionOptions, Checked]:
    """The options as the kernels take them, and the context for the launch."""
    if not options:
        return _NO_OPTIONS, checked_offsets(offsets, q.shape[0])
    kv_offsets, targets, position_bias, time_bias, query_times, key_times, seed, window, dropout = options
    (queries, heads, _), keys = q.shape, k.shape[0]
    conditions = [dividing(offsets, queries)]
    if kv_offsets is not None:
        conditions.append(dividing(kv_offsets := plain(kv_offsets), keys, "kv_offsets"))
        if kv_offsets.shape != offsets.shape:
            raise ValueError(f"kv_offsets must have {len(offsets)} entries, as offsets has, not {len(kv_offsets)}")
    if targets is not None:
        targets = _integers("num_targets", targets, offsets.shape[0] - 1)
        conditions.append((kernels.check_targets, (targets, offsets if kv_offsets is None else kv_offsets), ()))
    times: tuple[Any, Any] = None, None
    if time_bias is not None:
        times = _integers("query_times", query_times, queries).long(), _integers("key_times", key_times, keys).long()
    if window is not None and window < 0:
        raise ValueError(f"window must not be negative, not {window}")
    if dropout:
        check_probability("dropout", dropout)
        check_like(seed := plain(seed), (), torch.int64)
    biases = _bias("position_bias", position_bias, heads), _bias("time_bias", time_bias, heads)
    numbers = -1 if window is None else window, dropout

    def explain() -> None:
        """Operands without heads cost the CPU nothing."""
        q, k = (torch.empty((rows, 0, 0), device="cpu").numpy() for rows in (queries, keys))
        given = [None if each is None else to_host(each) for each in (offsets, kv_offsets, targets)]
        cpu.jagged_attention_with_options(q, k, k, given[0], False, "silu", 1.0, *given[1:], *[None] * 6, 0.0)

    ready = AttentionOptions(kv_offsets, targets, *biases, *times, seed if dropout else None, *numbers)
    return ready, Checked(conditions, explain)


def jagged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool, activation: str, scale: float, *options: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = _operands(q, k, v, options)
    (total, heads, _), offsets, softmax = q.shape, plain(offsets), activation == "softmax"
    out = empty(v, (total, heads, v.shape[2]))
    statistics = q.new_empty(size=(2 * softmax, heads, total), dtype=torch.float32)
    ready, checked = _prepare(q, k, offsets, options)
    with checked as results:
        kernels.attend(q, k, v, out, statistics if softmax else None, offsets, causal, scale, *ready)
        results.append(out)
    return out, statistics


jagged_attention_with_options = jagged_attention


def _zeroed_sums(gradient: Tensor) -> Tensor:
    copies = min(_ENOUGH_SUMS // max(gradient.numel(), 1) + 1, _MOST_COPIES)
    return gradient.new_zeros(copies * gradient.numel() * _SUM_WORDS, dtype=torch.int64)


def jagged_attention_with_options_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    offsets: Tensor,
    causal: bool,
    activation: str,
    scale: float,
    with_biases: bool,
    *options: Any,
) -> tuple[Any, ...]:
    softmax = activation == "softmax"
    if softmax and out is None:
        raise ValueError("the backward pass of a softmax needs its result")
    q, k, v, grad, out = _operands(q, k, v, options, grad, grad if out is None else out)
    (total, heads, _), offsets, terms = q.shape, plain(offsets), None
    if softmax:
        check_like(statistics, (2, heads, total), torch.float32)
        statistics, terms = plain(statistics), statistics.new_empty(size=(heads, total, _QUERY_FLOATS))
    grads: list[Any] = [empty(q, q.shape), empty(k, k.shape), empty(v, v.shape), None, None]
    sums: list[Any] = [None, None]
    ready, checked = _prepare(q, k, offsets, options)
    with checked as results:
        if with_biases:
            biases = ready.position_bias, ready.time_bias
            grads[3:] = [None if bias is None else bias.new_empty(bias.shape) for bias in biases]
            sums = [None if gradient is None else _zeroed_sums(gradient) for gradient in grads[3:]]
        kernels.attend_backward(q, k, v, grad, out, statistics, terms, *grads, *sums, offsets, causal, scale, *ready)
        results += [gradient for gradient in grads if gradient is not None]
    return tuple(grads)


def jagged_attention_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return jagged_attention_with_options_backward(*arguments, False)[:3]
