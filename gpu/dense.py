"""The dense layers. Their products are cuBLAS's, through torch. As on the CPU, a 16-bit result is rounded once.

Products write to `out=`, which also keeps autocast from changing their dtypes. A backward pass in Python takes longer
than most of them, so torch records those that no kernel of ours would speed up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotrow.arrays import check_float, check_ndim, check_probability, check_same_dtype, flatten_rows
from hotrow.gpu.loader import kernels
from hotrow.gpu.tensors import by_rows, check_like, check_size, empty, plain

__all__ = [
    "activation_backward",
    "dot_interaction",
    "dot_interaction_backward",
    "dropout",
    "joined_interaction",
    "joined_interaction_backward",
    "linear",
    "linear_by_torch",
    "linear_keeping_input",
    "linear_keeping_input_by_torch",
    "matmul",
    "matmul_by_torch",
    "sum_rows",
]

_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "silu": 3, "sigmoid": 4}  # as in activation.cu
_MOST_PARTIAL_SUMS = 1 << 18
_WORTH_FUSING = 1 << 24  # outputs, from which one pass less over them saves more than Python costs


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b, out=empty(a, (*a.shape[:-1], b.shape[-1])))


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices. Only on CUDA can torch keep a 16-bit product's float32 sums."""
    if a.dtype is torch.float32 or not a.is_cuda or not a.numel() or not b.numel():
        return _product(a.float(), b.float())
    return torch.mm(a, b, torch.float32, out=empty(a, (a.shape[0], b.shape[1]), torch.float32))


def finish_linear(
    sums: Tensor, x: Tensor, bias: Tensor | None, activation: str | None, before: Tensor | None = None
) -> Tensor:
    """The layer's result for `x`, from float32 `sums`, which it may reuse. `before` gets the activation's input."""
    check_like(bias, sums.shape[1:])
    shape = *x.shape[:-1], sums.shape[1]
    out = sums.view(shape) if x.dtype is torch.float32 else x.new_empty(shape)
    bias = None if bias is None else plain(bias.float())
    kernels.finish_linear(sums, shape[-1], bias, _ACTIVATIONS[activation], out, before)
    return out


def _rows(x: Tensor, weight: Tensor) -> Tensor:
    check_same_dtype("x", x, "weight", weight)
    check_like(weight, (weight.shape[0], x.shape[-1]))
    return flatten_rows(x)


def _bias_for(x: Tensor, bias: Tensor | None) -> Tensor | None:
    """Autocast rounds it, as it does for torch's layers, which lets cuBLAS add it."""
    return bias.to(x.dtype) if bias is not None and torch.is_autocast_enabled("cuda") else bias


def _torch_rounds_once(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> bool:
    if bias is not None and bias.dtype is not x.dtype:
        return False
    if x.dtype is torch.float32:
        return True
    # cuBLAS's kernels for vectors and for unaligned rows round before they add the bias.
    n, k = weight.shape
    return activation in (None, "relu") and (bias is None or (x.numel() > k and (n | k) % 8 == 0))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    rows, bias = _rows(x, weight), _bias_for(x, bias)
    if activation not in (None, "relu") or not _torch_rounds_once(x, weight, bias, activation):
        return finish_linear(float32_product(rows, weight.T), x, bias, activation)
    out = empty(x, shape := (rows.shape[0], weight.shape[0]))
    check_like(bias, shape[1:])
    out = torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(bias, rows, weight.T, out=out)
    if activation:
        out.relu_()
    return out if x.ndim == 2 else out.view(*x.shape[:-1], shape[1])


def linear_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor | None:
    n, k = weight.shape
    if x.numel() * n >= _WORTH_FUSING * k or not _torch_rounds_once(x, weight, bias := _bias_for(x, bias), activation):
        return None
    out = F.linear(x if x.ndim == 2 else x.contiguous(), weight, bias)  # or it would add the bias afterwards
    return getattr(F, activation)(out) if activation else out


def linear_keeping_input_by_torch(*arguments: Any) -> tuple[Tensor, None] | None:
    return None if (out := linear_by_torch(*arguments)) is None else (out, None)


def linear_keeping_input(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    sums = float32_product(_rows(x, weight), weight.T)
    before = x.new_empty((*x.shape[:-1], sums.shape[1]))
    return finish_linear(sums, x, _bias_for(x, bias), activation, before), before


def _sum_rows(x: Tensor, saved: Tensor | None, activation: str | None, out: Tensor | None) -> Tensor:
    sums = x.new_empty(x.shape[-1], dtype=torch.float32)
    scratch = sums.new_empty(_MOST_PARTIAL_SUMS) if x.numel() > 16 * x.shape[-1] else None
    kernels.activation_backward(plain(x), saved, _ACTIVATIONS[activation], out, sums, scratch)
    return sums


def sum_rows(x: Tensor) -> Tensor:
    return _sum_rows(x, None, None, None)


def activation_backward(grad: Tensor, saved: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    check_like(grad, saved.shape, saved.dtype)
    out = torch.empty_like(saved := plain(saved))
    return out, _sum_rows(grad, saved, activation, out)


def matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    shape = a.shape
    check_like(b, (*shape[:-2], shape[-1], b.shape[-1]), a.dtype)
    return _product(a, b)


def matmul_by_torch(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    check_size((*a.shape[:-2], a.shape[-1 - (not transpose_a)], b.shape[-1 - transpose_b]))
    return torch.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b).contiguous()


def _samples_and_pairs(x: Tensor) -> tuple[int, int]:
    check_float("x", x)
    check_ndim("x", x, "[B, F, D]")
    samples, features, _ = x.shape
    return samples, features * (features - 1) // 2


def dot_interaction(x: Tensor) -> Tensor:
    out = empty(x, _samples_and_pairs(x))
    kernels.dot_interaction(by_rows(x), out)
    return out


def dot_interaction_backward(grad: Tensor, x: Tensor) -> Tensor:
    check_like(grad, _samples_and_pairs(x), x.dtype)
    out = empty(x, x.shape)
    kernels.dot_interaction_backward(plain(grad), by_rows(x), out)
    return out


def _joined(dense: Tensor, x: Tensor) -> Tensor:
    check_float("dense", dense)
    check_like(dense, (_samples_and_pairs(x)[0], x.shape[2]))
    return torch.cat([dense[:, None], x], 1, out=empty(dense, (len(x), x.shape[1] + 1, x.shape[2])))


def joined_interaction(dense: Tensor, x: Tensor) -> Tensor:
    pairs = dot_interaction(_joined(dense, x))
    return torch.cat([dense, pairs], 1, out=empty(dense, (len(x), dense.shape[1] + pairs.shape[1])))


def joined_interaction_backward(grad: Tensor, dense: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    check_ndim("grad", grad, "[B, D + pairs]")
    features = _joined(dense, x)
    grads = dot_interaction_backward(grad[:, x.shape[2] :], features)
    grad_dense = torch.add(grads[:, 0], grad[:, : x.shape[2]], out=empty(dense, dense.shape))
    return grad_dense, empty(x, x.shape).copy_(grads[:, 1:])


def dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    check_float("x", x)
    check_like(seed, (), torch.int64)
    check_probability("p", p)
    out = empty(x, x.shape)
    kernels.dropout(plain(x), plain(seed), p, out)
    return out
