"""The dense layers, through cuBLAS and torch's elementwise kernels. As on the CPU, a 16-bit result is rounded once.

Products write to `out=`, which also keeps autocast from changing their dtypes.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import check_ndim, check_same_dtype, flatten_rows
from hotrow.gpu.device import check_like, empty

__all__ = [
    "activation_backward",
    "dot_interaction",
    "dot_interaction_backward",
    "linear",
    "linear_keeping_input",
    "matmul",
    "sum_rows",
]

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.ops.aten.relu_,
    "gelu": torch.ops.aten.gelu_,
    "silu": torch.ops.aten.silu_,
    "sigmoid": torch.ops.aten.sigmoid_,
}
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, output: torch.ops.aten.threshold_backward(grad, output, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "silu": torch.ops.aten.silu_backward,
    "sigmoid": torch.ops.aten.sigmoid_backward,
}


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b, out=empty(a, (*a.shape[:-1], b.shape[-1])))


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices or two batches of them. Only on CUDA can torch keep a 16-bit product's float32 sums."""
    if a.dtype is torch.float32 or not a.is_cuda or not a.numel() or not b.numel():
        return product(a.float(), b.float())
    multiply = torch.mm if a.ndim == 2 else torch.bmm
    return multiply(a, b, torch.float32, out=empty(a, (*a.shape[:-1], b.shape[-1]), torch.float32))


def finish_linear(sums: Tensor, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """The layer's result for `x`. It may be `sums`, which it changes."""
    sums = _ACTIVATIONS[activation](sums if bias is None else sums.add_(bias))
    return sums.to(x.dtype).view(*x.shape[:-1], sums.shape[1])


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None, may_round: bool) -> Tensor:
    check_same_dtype("x", x, "weight", weight)
    if bias is not None:
        check_like(bias, weight.shape[:1])
    check_like(weight, (weight.shape[0], x.shape[-1]))
    rows = flatten_rows(x)
    if (may_round or x.dtype is torch.float32) and (bias is None or bias.dtype is x.dtype):
        if bias is None:
            return product(rows, weight.T)
        return torch.addmm(bias, rows, weight.T, out=empty(x, (rows.shape[0], weight.shape[0])))
    sums = float32_product(rows, weight.T)
    return sums if bias is None else sums.add_(bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return finish_linear(_affine(x, weight, bias, may_round=activation in (None, "relu")), x, None, activation)


def linear_keeping_input(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    sums = _affine(x, weight, bias, may_round=False)
    kept = sums.to(x.dtype, copy=True)
    out = finish_linear(sums, x, None, activation)
    return out, kept.view(out.shape)


def sum_rows(x: Tensor) -> Tensor:
    return flatten_rows(x).sum(0, dtype=torch.float32)


def activation_backward(grad: Tensor, saved: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    check_same_dtype("grad", grad, "saved", saved)
    check_like(grad, saved.shape)
    grad = _SLOPES[activation](grad, saved).contiguous()
    return grad, sum_rows(grad)


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    check_same_dtype("a", a, "b", b)
    check_like(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
    return product(a, b)


@functools.lru_cache(maxsize=16)
def _pairs(features: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's place in a flattened square, and for each place its pair, or one past the last on the diagonal."""
    rows, cols = torch.tril_indices(features, features, -1, device="cpu")
    pair_at = torch.full((features, features), len(rows), device="cpu")
    pair_at[rows, cols] = pair_at[cols, rows] = torch.arange(len(rows), device="cpu")
    # These copies have finished when they return, so any stream may read them.
    return (rows * features + cols).to(device), pair_at.flatten().to(device)


def dot_interaction(x: Tensor) -> Tensor:
    check_ndim("x", x, "[B, F, D]")
    return product(x, x.mT).flatten(1).index_select(1, _pairs(x.shape[1], x.device)[0])


def dot_interaction_backward(grad: Tensor, x: Tensor) -> Tensor:
    batch, features, _ = x.shape
    check_like(grad, (batch, features * (features - 1) // 2))
    return product(
        F.pad(grad, (0, 1)).index_select(1, _pairs(features, x.device)[1]).view(batch, features, features), x
    )
