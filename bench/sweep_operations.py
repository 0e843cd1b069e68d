"""The table behind the `sweep` suite: each operator and dense module, with its peers and some awkward shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import fbgemm_gpu  # noqa: F401 (registers the operators)
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randn

import hotrow as hr
from bench.suites.dense import torch_interaction
from tests.attention import reference as attention_reference
from tests.dense.dropout_reference import kept

fbgemm = torch.ops.fbgemm
Function = Callable[..., Any]
Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Operation:
    """`operands(*shape)` are the arguments of `ours` and of each peer. Where one is a module, we get its `swap`."""

    shapes: Shapes  # the first is tiny, and the second odd
    operands: Callable[..., Sequence[Any]]
    ours: Function
    peers: Mapping[str, Function]
    numpy: Function | None = None
    takes_numpy: bool = True
    differentiable: bool = True
    compiled: bool = True  # compiling a peer takes seconds, so of several like operations one stands for all
    swap: Callable[[nn.Module], nn.Module] = hr.optimize
    narrow_tolerance: float = 0.03
    reference: Function | None = None  # where the first peer's result may rightly differ from ours


# M, N, K
LINEAR = [(1, 64, 64), (211, 307, 401), (1, 256, 512), (4096, 1, 1), (3, 7, 5), (5, 2000, 2000), (1009, 1, 2000)]
LINEAR += [(1009, 2000, 1), (10007, 3, 7), (31, 17, 10007), (32, 64, 64), (601, 601, 601)]
# Batch, M, N, K
MATMUL = [(1, 2, 2, 2), (7, 61, 67, 71), (5003, 1, 1, 1), (5003, 3, 3, 3), (1009, 1, 1, 61), (1009, 7, 17, 5)]
MATMUL += [(509, 1, 61, 67), (509, 61, 1, 67), (1009, 8, 8, 8), (251, 37, 41, 1), (1, 1, 1, 1_000_003), (16, 4, 4, 4)]
ROWS = [(1, 64), (1009, 131), (256, 64), (100_003, 1), (1, 2000), (251, 2000), (3, 100_003), (20011, 9), (2, 1_000_000)]
# Sequences, longest, dim
JAGGED = [(2, 3, 4), (101, 67, 37), (1, 10_007, 1), (10_007, 3, 1), (7, 13, 2000), (5, 10_007, 7), (5003, 2, 17)]
# Sequences, longest, heads, dim
ATTENTION = [(2, 3, 1, 4), (13, 67, 3, 19), (1009, 5, 1, 1), (3, 37, 1, 2000)]
OPTIONS = [*ATTENTION[:2], (211, 5, 1, 1)]
# Rows, items, dim, and the ids of a row or k
CATALOGUES = [(1, 7, 4, 2), (61, 2503, 37, 19), (3, 100_003, 9, 101), (5003, 13, 3, 5), (7, 211, 2000, 211)]
P = 0.3  # of dropout


def _layer(m: int, n: int, k: int) -> Any:
    return randn(m, k), randn(n, k) / k**0.5, randn(n)


def _offsets(count: int, longest: int) -> torch.Tensor:
    lengths = torch.randint(longest + 1, (count,))
    lengths[0] = longest
    return F.pad(lengths.cumsum(0), (1, 0))


def _jagged(make: Function) -> Function:
    """`make` takes the offsets, the number of rows and the shape."""

    def operands(count: int, longest: int, *dims: int) -> Any:
        offsets = _offsets(count, longest)
        return make(offsets, int(offsets[-1]), count, longest, *dims)

    return operands


_VALUES = _jagged(lambda offsets, total, b, n, d: (randn(total, d), offsets, n))
_WITH_DENSE = _jagged(lambda offsets, total, b, n, d: (randn(total, d), offsets, randn(b, n, d)))


def _pad_heads(x: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    return fbgemm.jagged_to_padded_dense(x.flatten(1), [offsets], [longest]).unflatten(2, x.shape[1:]).transpose(1, 2)


def _unpad_heads(padded: torch.Tensor, offsets: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return fbgemm.dense_to_jagged(padded.transpose(1, 2).flatten(2), [offsets], len(like))[0].view(like.shape)


def _silu_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    return F.silu(scores if bias is None else scores + bias).tril() @ v


def _causal_attention(shapes: Shapes, padded: Function, **options: Any) -> Operation:
    def peer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
        return _unpad_heads(padded(*(_pad_heads(x, offsets, longest) for x in (q, k, v))), offsets, q)

    def with_options(function: Function) -> Function:
        return lambda q, k, v, offsets, _: function(q, k, v, offsets, causal=True, **options)

    return Operation(
        shapes,
        _jagged(lambda offsets, total, b, n, h, d: (*(randn(total, h, d) for _ in "qkv"), offsets, n)),
        with_options(hr.jagged_attention),
        {"padded": peer},
        reference=with_options(attention_reference.attention) if "seed" in options else None,
        compiled="seed" not in options,
    )


def _masked_attention(separate_keys: bool, window: int | None) -> Operation:
    """Either a few queries for each sequence, or a window and targets. The peer's mask is ready made."""

    def operands(count: int, longest: int, heads: int, dim: int) -> Any:
        keys = _offsets(count, longest)
        queries = _offsets(count, longest // 8 + 1) if separate_keys else keys
        targets = keys.diff() // 4 * (not separate_keys)
        mask = torch.zeros(count, 1, int(queries[1]), longest, dtype=torch.bool)
        for its, m, n, t in zip(mask, queries.diff().tolist(), keys.diff().tolist(), targets.tolist(), strict=True):
            its[0, :m, :n] = ~attention_reference.mask_and_distances(m, n, t, window=window)[0]
        return *(randn(int(each[-1]), heads, dim) for each in (queries, keys, keys)), queries, keys, targets, mask

    def ours(q: Any, k: Any, v: Any, queries: Any, keys: Any, targets: Any, _mask: Any) -> Any:
        options = {"kv_offsets": keys} if separate_keys else {"num_targets": targets}
        return hr.jagged_attention(q, k, v, queries, window=window, **options)

    def peer(q: Any, k: Any, v: Any, queries: Any, keys: Any, _targets: Any, mask: Any) -> Any:
        padded = _pad_heads(q, queries, mask.shape[2]), *(_pad_heads(x, keys, mask.shape[3]) for x in (k, v))
        return _unpad_heads(F.scaled_dot_product_attention(*padded, mask), queries, q)

    return Operation(OPTIONS, operands, ours, {"padded": peer}, compiled=False)


def _biased_attention() -> Operation:
    """HSTU's. The peer is told which entry of each bias each score reads."""

    def operands(offsets: torch.Tensor, total: int, _count: int, longest: int, heads: int, dim: int) -> Any:
        times = torch.randint(1000, (total,)).cumsum(0)
        padded = hr.jagged_to_padded_dense(times, offsets, longest)
        buckets = torch.stack([attention_reference.time_buckets(each, each) for each in padded])[:, None]
        distances = attention_reference.mask_and_distances(longest, longest)[1] + longest
        arrays = *(randn(total, heads, dim) for _ in "qkv"), randn(2 * longest + 1), randn(129)
        return *arrays, offsets, times, distances, buckets

    def ours(q: Any, k: Any, v: Any, by_position: Any, by_time: Any, offsets: Any, times: Any, *_: Any) -> Any:
        biases = {"position_bias": by_position, "time_bias": by_time, "query_times": times, "key_times": times}
        return hr.jagged_attention(q, k, v, offsets, causal=True, activation="silu", **biases)

    def peer(q: Any, k: Any, v: Any, by_position: Any, by_time: Any, offsets: Any, _: Any, *entries: Any) -> Any:
        padded = (_pad_heads(x, offsets, len(entries[0])) for x in (q, k, v))
        return _unpad_heads(_silu_attention(*padded, by_position[entries[0]] + by_time[entries[1]]), offsets, q)

    return Operation(OPTIONS, _jagged(operands), ours, {"padded": peer})


def _reduction(mode: str) -> Operation:
    """The values are positive, so torch's initial 0 changes only what an empty sequence gives."""

    def peer(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return torch.segment_reduce(values, mode, offsets=offsets, initial=0, unsafe=True)

    def first_maximum(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """The peer divides the gradient among equal maxima."""
        return fbgemm.jagged_to_padded_dense(values.float(), [offsets], [int(offsets[1])]).max(1).values

    return Operation(
        JAGGED,
        _jagged(lambda offsets, total, b, n, d: (torch.rand(total, d) + 1, offsets)),
        lambda values, offsets: hr.jagged_reduce(values, offsets, mode),
        {"torch": peer},
        reference=first_maximum if mode == "max" else None,
        compiled=mode != "max",
    )


def _positions(offsets: torch.Tensor, total: int) -> torch.Tensor:
    return torch.arange(total) - offsets[:-1].repeat_interleave(offsets.diff(), output_size=total)


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def _call(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return module(x)


def _module(shapes: Shapes, make: Callable[..., nn.Module], **options: Any) -> Operation:
    """A shape is the batch and then the arguments of `make`, of which the first is the input's width."""
    return Operation(
        shapes, lambda m, *sizes: (make(*sizes), randn(m, sizes[0])), _call, {"torch": _call}, None, False, **options
    )


def _mlp(*sizes: int) -> nn.Module:
    first, second, third = sizes
    return nn.Sequential(nn.Linear(first, second), nn.SiLU(), nn.Linear(second, third), nn.Sigmoid())


MLP = [(1, 13, 64, 1), (211, 101, 307, 53), (8, 256, 256, 256), (2003, 7, 2000, 1)]
_CAUSAL_SDPA = partial(F.scaled_dot_product_attention, is_causal=True)
PRODUCTS = [(2, 3, 4, 4), (13, 67, 19, 23), (1009, 5, 1, 1), (3, 37, 2000, 3)]

OPERATIONS = {
    "linear": Operation(LINEAR, _layer, hr.linear, {"torch": F.linear}, lambda x, weight, bias: x @ weight.T + bias),
    "linear with gelu": Operation(
        LINEAR[:4], _layer, lambda *layer: hr.linear(*layer, "gelu"), {"torch": lambda *layer: F.gelu(F.linear(*layer))}
    ),
    "matmul": Operation(
        MATMUL,
        lambda b, m, n, k: (randn(b, m, k), randn(b, k, n) / k**0.5),
        hr.matmul,
        {"torch": torch.matmul},
        np.matmul,
    ),
    "matmul by a vector": Operation(
        [(8, 8), (1009, 1013), (100_003, 3), (3, 100_003)],
        lambda m, k: (randn(m, k), randn(k) / k**0.5),
        hr.matmul,
        {"torch": torch.matmul},
        np.matmul,
    ),
    "dot_interaction": Operation(
        [(1, 3, 4), (211, 13, 37), (5003, 2, 1), (7, 5, 2000), (3, 401, 7), (1009, 7, 3)],
        lambda *shape: [randn(shape)],
        hr.dot_interaction,
        {"torch": torch_interaction},
    ),
    "layer_norm": Operation(
        ROWS,
        lambda rows, cols: (randn(rows, cols), randn(cols), randn(cols)),
        hr.layer_norm,
        {"torch": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)},
    ),
    "rms_norm": Operation(
        ROWS,
        lambda rows, cols: (randn(rows, cols), randn(cols)),
        hr.rms_norm,
        {"torch": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)},
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-6)) * weight,
    ),
    "softmax": Operation(
        ROWS, lambda *shape: [randn(shape)], hr.softmax, {"torch": lambda x: torch.softmax(x, -1)}, _numpy_softmax
    ),
    "jagged_to_padded_dense": Operation(
        JAGGED,
        _VALUES,
        hr.jagged_to_padded_dense,
        {"FBGEMM": lambda values, offsets, longest: fbgemm.jagged_to_padded_dense(values, [offsets], [longest])},
    ),
    "dense_to_jagged": Operation(
        JAGGED,
        _jagged(lambda offsets, total, b, n, d: (randn(b, n, d), offsets, total)),
        lambda dense, offsets, _: hr.dense_to_jagged(dense, offsets),
        {"FBGEMM": lambda dense, offsets, total: fbgemm.dense_to_jagged(dense, [offsets], total)[0]},
    ),
    "jagged_dense_add": Operation(
        JAGGED,
        _WITH_DENSE,
        hr.jagged_dense_add,
        {"FBGEMM": lambda x, offsets, y: fbgemm.jagged_dense_elementwise_add_jagged_output(x, [offsets], y)[0]},
    ),
    "jagged_dense_mul": Operation(
        JAGGED,
        _WITH_DENSE,
        hr.jagged_dense_mul,
        {"FBGEMM": lambda x, offsets, y: fbgemm.jagged_dense_elementwise_mul(x, [offsets], y)[0]},
    ),
    "jagged_softmax": Operation(
        JAGGED,
        _VALUES,
        lambda values, offsets, _: hr.jagged_softmax(values, offsets),
        {"FBGEMM": lambda *operands: fbgemm.jagged_softmax(*operands)[0]},
    ),
    "jagged_index_select": Operation(
        JAGGED,
        _jagged(lambda offsets, total, b, n, d: (randn(total, d), offsets, offsets.diff(), torch.randperm(b))),
        lambda values, offsets, _, indices: hr.jagged_index_select(values, offsets, indices)[0],
        {"FBGEMM": lambda values, _, lengths, indices: fbgemm.jagged_index_select(values, lengths, indices)[0]},
    ),
    "lengths_to_offsets": Operation(
        [(3,), (1009,), (1_000_003,)],
        lambda count: [torch.randint(9, (count,))],
        hr.lengths_to_offsets,
        {"FBGEMM": lambda lengths: fbgemm.asynchronous_complete_cumsum(lengths)},
        differentiable=False,
    ),
    "jagged_dense_bmm": Operation(
        PRODUCTS,
        _jagged(lambda offsets, total, b, n, k, m: (randn(total, k), offsets, randn(b, k, m), n)),
        lambda values, offsets, dense, _: hr.jagged_dense_bmm(values, offsets, dense),
        {"FBGEMM": lambda *operands: fbgemm.jagged_dense_bmm(*operands)[0]},
    ),
    "jagged_jagged_bmm": Operation(
        PRODUCTS,
        _jagged(lambda offsets, total, b, n, k, m: (randn(total, k), randn(total, m), offsets, n)),
        lambda x, y, offsets, _: hr.jagged_jagged_bmm(x, y, offsets),
        {"FBGEMM": lambda *operands: fbgemm.jagged_jagged_bmm(*operands)},
    ),
    "jagged_reduce, sum": _reduction("sum"),
    "jagged_reduce, max": _reduction("max"),
    "jagged_repeat": Operation(
        JAGGED,
        _jagged(lambda offsets, total, b, n, d: (randn(b, d), offsets, offsets.diff(), total)),
        lambda rows, offsets, _, total: hr.jagged_repeat(rows, offsets, total=total),
        {"torch": lambda rows, _, lengths, total: rows.repeat_interleave(lengths, 0, output_size=total)},
        compiled=False,
    ),
    "jagged_positions": Operation(
        [shape[:2] for shape in JAGGED[:4]],
        _jagged(lambda offsets, total, b, n: (offsets, total)),
        lambda offsets, total: hr.jagged_positions(offsets, total=total),
        {"torch": _positions},
        differentiable=False,
    ),
    "softmax attention": _causal_attention(ATTENTION, _CAUSAL_SDPA),
    "silu attention": _causal_attention(ATTENTION, _silu_attention, activation="silu"),
    "attention with dropout": _causal_attention(OPTIONS, partial(_CAUSAL_SDPA, dropout_p=P), dropout=P, seed=1),
    "attention to separate keys": _masked_attention(True, None),
    "attention with a window and targets": _masked_attention(False, 9),
    "attention with biases": _biased_attention(),
    "dropout": Operation(
        [(1, 64), (1009, 131), (3, 100_003)],
        lambda *shape: [randn(shape)],
        lambda x: hr.dropout(x, P, seed=1),
        {"torch": lambda x: F.dropout(x, P)},
        reference=lambda x: x * kept(x.shape, P, 1) / (1 - P),
    ),
    "linear_cross_entropy": Operation(
        [shape[:3] for shape in CATALOGUES],
        lambda *shape: (*_layer(*shape)[:2], torch.randint(shape[1], shape[:1])),
        hr.linear_cross_entropy,
        {"torch": lambda x, weight, targets: F.cross_entropy(x @ weight.T, targets)},
    ),
    "gather_dot": Operation(
        CATALOGUES,
        lambda n, v, d, k: (*_layer(n, v, d)[:2], torch.randint(v, (n, k))),
        hr.gather_dot,
        {"torch": lambda x, weight, ids: torch.bmm(F.embedding(ids, weight), x[..., None])[..., 0]},
        compiled=False,
    ),
    "top_k": Operation(
        CATALOGUES,
        lambda n, v, d, k: (*_layer(n, v, d)[:2], k),
        lambda queries, items, k: hr.top_k(queries, items, k)[0],
        {"torch": lambda queries, items, k: (queries @ items.T).topk(k).values},
    ),
    "nn.Linear": _module([(1, 64, 64), (211, 401, 307)], nn.Linear),
    "nn.LayerNorm": _module(ROWS[:2], nn.LayerNorm),
    "nn.RMSNorm": _module(ROWS[:2], nn.RMSNorm),
    "optimize": _module(MLP, _mlp),
    "optimize for inference": _module(MLP, _mlp, differentiable=False, swap=partial(hr.optimize, inference=True)),
}
