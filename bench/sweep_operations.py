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

fbgemm = torch.ops.fbgemm
Function = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    """`operands(*shape)` are the arguments of `ours` and of each peer. Where one is a module, we get its `swap`."""

    shapes: Sequence[tuple[int, ...]]  # the first is tiny, and the second odd
    operands: Callable[..., Sequence[Any]]
    ours: Function
    peers: Mapping[str, Function]
    numpy: Function | None = None
    takes_numpy: bool = True
    differentiable: bool = True
    swap: Callable[[nn.Module], nn.Module] = hr.optimize
    narrow_tolerance: float = 0.03


# M, N, K
LINEAR = [(1, 64, 64), (211, 307, 401), (1, 256, 512), (4096, 1, 1), (3, 7, 5), (5, 2000, 2000), (1009, 1, 2000)]
LINEAR += [(1009, 2000, 1), (10007, 3, 7), (31, 17, 10007), (32, 64, 64), (601, 601, 601)]
# Batch, M, N, K
MATMUL = [(1, 2, 2, 2), (7, 61, 67, 71), (5003, 1, 1, 1), (5003, 3, 3, 3), (1009, 1, 1, 61), (1009, 7, 17, 5)]
MATMUL += [(509, 1, 61, 67), (509, 61, 1, 67), (1009, 8, 8, 8), (251, 37, 41, 1), (1, 1, 1, 1_000_003), (16, 4, 4, 4)]
ROWS = [(1, 64), (1009, 131), (256, 64), (100_003, 1), (1, 2000), (251, 2000), (3, 100_003), (20011, 9), (2, 1_000_000)]
# Sequences, longest, dim
JAGGED = [(2, 3, 4), (101, 67, 37), (1, 10_007, 1), (10_007, 3, 1), (7, 13, 2000), (5, 10_007, 7), (5003, 2, 17)]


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


def _padded_attention(
    activation: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offsets: torch.Tensor, longest: int
) -> torch.Tensor:
    total, heads, dim = q.shape
    q, k, v = (
        fbgemm.jagged_to_padded_dense(x.flatten(1), [offsets], [longest]).unflatten(2, (heads, dim)).transpose(1, 2)
        for x in (q, k, v)
    )
    if activation == "softmax":
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        out = F.silu(q * dim**-0.5 @ k.mT).tril() @ v
    return fbgemm.dense_to_jagged(out.transpose(1, 2).flatten(2), [offsets], total)[0].view(total, heads, dim)


def _attention(activation: str) -> Operation:
    return Operation(
        [(2, 3, 1, 4), (13, 67, 3, 19), (1009, 5, 1, 1), (3, 37, 1, 2000)],
        _jagged(lambda offsets, total, b, n, h, d: (*(randn(total, h, d) for _ in "qkv"), offsets, n)),
        lambda q, k, v, offsets, _: hr.jagged_attention(q, k, v, offsets, causal=True, activation=activation),
        {"padded": partial(_padded_attention, activation)},
    )


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def _call(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return module(x)


def _module(shapes: Sequence[tuple[int, ...]], make: Callable[..., nn.Module], **options: Any) -> Operation:
    """A shape is the batch and then the arguments of `make`, of which the first is the input's width."""
    return Operation(
        shapes, lambda m, *sizes: (make(*sizes), randn(m, sizes[0])), _call, {"torch": _call}, None, False, **options
    )


def _mlp(*sizes: int) -> nn.Module:
    first, second, third = sizes
    return nn.Sequential(nn.Linear(first, second), nn.SiLU(), nn.Linear(second, third), nn.Sigmoid())


MLP = [(1, 13, 64, 1), (211, 101, 307, 53), (8, 256, 256, 256), (2003, 7, 2000, 1)]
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
    "softmax attention": _attention("softmax"),
    "silu attention": _attention("silu"),
    "nn.Linear": _module([(1, 64, 64), (211, 401, 307)], nn.Linear),
    "nn.LayerNorm": _module(ROWS[:2], nn.LayerNorm),
    "nn.RMSNorm": _module(ROWS[:2], nn.RMSNorm),
    "optimize": _module(MLP, _mlp),
    "optimize for inference": _module(MLP, _mlp, differentiable=False, swap=partial(hr.optimize, inference=True)),
}
