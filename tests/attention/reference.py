"""Float64 references, one sequence at a time, and jagged operands."""

import itertools

import numpy as np
import torch
from hypothesis import strategies as st

from tests.dense.dropout_reference import kept_at

# Around the edges of vectors, strips, blocks and slices.
lengths = st.lists(
    st.one_of(st.integers(0, 9), st.sampled_from([16, 17, 31, 33, 63, 64, 65, 97, 129, 300])), max_size=5
)


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def mask_and_distances(queries, keys, targets=0, causal=False, window=None):
    """Both [queries, keys]."""
    query, key, history = torch.arange(keys - queries, keys)[:, None], torch.arange(keys), keys - targets
    distances = key.clamp(max=history) - query.clamp(max=history)
    masked = (key >= history) & (key != query) | (key > query) & causal
    return masked if window is None else masked | (distances.abs() > window), distances


def time_buckets(query_times, key_times):
    """In unsigned integers, which hold any gap."""
    a, b = query_times.long().numpy()[:, None], key_times.long().numpy()
    gaps = np.maximum(a, b).view(np.uint64) - np.minimum(a, b).view(np.uint64)
    return torch.from_numpy(np.log(np.maximum(gaps, 1).astype(np.float64)) / 0.301).long()


def scores_of(q, k, offsets, causal=False, scale=None, kv_offsets=None, window=None, num_targets=None, **biases):
    """Each sequence's queries, keys, scores [heads, queries, keys] and mask. An empty one comes first, for `cat`."""
    query_spans, key_spans = (
        [slice(0, 0), *spans(each)] for each in (offsets, offsets if kv_offsets is None else kv_offsets)
    )
    targets = [0] * len(key_spans) if num_targets is None else [0, *num_targets.tolist()]
    for queries, keys, count in zip(query_spans, key_spans, targets, strict=True):
        scores = torch.einsum("ihd,jhd->hij", q[queries], k[keys]) * (q.shape[2] ** -0.5 if scale is None else scale)
        masked, distances = mask_and_distances(*scores.shape[1:], count, causal, window)
        if (bias := biases.get("position_bias")) is not None:
            radius = bias.shape[-1] // 2
            scores = scores + bias[..., distances.clamp(-radius, radius) + radius]
        if (bias := biases.get("time_bias")) is not None:
            buckets = time_buckets(biases["query_times"][queries], biases["key_times"][keys])
            scores = scores + bias[..., buckets.clamp(max=bias.shape[-1] - 1)]
        yield queries, keys, scores, masked


def dropout_factors(shape, first_key, p, seed):
    heads, queries, keys = shape
    rows = np.arange(first_key, first_key + keys) * heads + np.arange(heads)[:, None, None]
    return kept_at(rows, np.arange(queries)[:, None], p, seed).double() / ((1 - p) or 1)


def _without_masked(scores, masked):
    """A query that sees nothing keeps finite scores, so that its gradients are zeros."""
    return scores.masked_fill(masked, 0).masked_fill(masked & ~masked.all(1, keepdim=True), -torch.inf)


def attention(q, k, v, offsets, causal=False, activation="softmax", scale=None, dropout=0.0, seed=None, **options):
    results = []
    for _, keys, scores, masked in scores_of(q, k, offsets, causal, scale, **options):
        weights = (
            _without_masked(scores, masked).softmax(-1) if activation == "softmax" else torch.nn.functional.silu(scores)
        )
        weights = weights.masked_fill(masked, 0)
        if dropout:
            weights = weights * dropout_factors(weights.shape, keys.start, dropout, seed).to(weights.dtype)
        results.append(torch.einsum("hij,jhd->ihd", weights, v[keys]))
    return torch.cat(results)


def log_sum_exp(q, k, offsets, **options):
    """[total, heads]. Its derivatives by the scores are the softmax's weights."""
    pieces = scores_of(q, k, offsets, **options)
    return torch.cat([_without_masked(scores, masked).logsumexp(-1).T for *_, scores, masked in pieces])


def dense_bmm(values, offsets, dense):
    return torch.cat([values[:0] @ dense.sum(0), *(values[span] @ dense[i] for i, span in enumerate(spans(offsets)))])


def jagged_bmm(x, y, offsets):
    return torch.stack([x[span].T @ y[span] for span in [slice(0), *spans(offsets)]])[1:]


def with_gradients(function, arrays, grad):
    """The result, and then the gradient of each of `arrays`."""
    leaves = [array.detach().requires_grad_() for array in arrays]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))
