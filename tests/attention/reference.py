"""Float64 references, one sequence at a time, and jagged operands."""

import itertools

import torch
from hypothesis import strategies as st

# Around the edges of vectors, strips, blocks and slices.
lengths = st.lists(
    st.one_of(st.integers(0, 9), st.sampled_from([16, 17, 31, 33, 63, 64, 65, 97, 129, 300])), max_size=5
)


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def _scores(q, k, offsets, causal, scale):
    """Each sequence's rows, scores [heads, queries, keys] and mask. An empty one comes first, for `cat`."""
    for span in [slice(0), *spans(offsets)]:
        scores = torch.einsum("ihd,jhd->hij", q[span], k[span]) * (q.shape[2] ** -0.5 if scale is None else scale)
        yield span, scores, torch.ones(scores.shape[1:], dtype=torch.bool).triu(1) & causal


def attention(q, k, v, offsets, causal=False, activation="softmax", scale=None):
    results = []
    for span, scores, masked in _scores(q, k, offsets, causal, scale):
        if activation == "softmax":
            weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
        else:
            weights = torch.nn.functional.silu(scores).masked_fill(masked, 0)
        results.append(torch.einsum("hij,jhd->ihd", weights, v[span]))
    return torch.cat(results)


def log_sum_exp(q, k, offsets, causal=False, scale=None):
    """[total, heads]. Its derivatives by the scores are the softmax's weights."""
    pieces = _scores(q, k, offsets, causal, scale)
    return torch.cat([scores.masked_fill(masked, -torch.inf).logsumexp(-1).T for _, scores, masked in pieces])


def dense_bmm(values, offsets, dense):
    return torch.cat([values[:0] @ dense.sum(0), *(values[span] @ dense[i] for i, span in enumerate(spans(offsets)))])


def jagged_bmm(x, y, offsets):
    return torch.stack([x[span].T @ y[span] for span in [slice(0), *spans(offsets)]])[1:]


def with_gradients(function, arrays, grad):
    """The result, and then the gradient of each of `arrays`."""
    leaves = [array.detach().requires_grad_() for array in arrays]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))
