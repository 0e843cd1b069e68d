"""LayerNorm, RMSNorm and softmax, launched as `plan_reduction` says."""

import functools
import struct

import torch
from torch import Tensor

from hotrow.gpu.device import multiprocessors
from hotrow.gpu.loader import kernels
from hotrow.gpu.tensors import aligned, check_like, plain
from hotrow.launch.reduction_plan import plan_reduction

__all__ = ["layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward", "softmax", "softmax_backward"]

_STATISTICS = 4  # floats for each slice of a row


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int, cols: int, dtype: torch.dtype, device: torch.device, backward: bool, with_parameters: bool, wide: bool
) -> tuple[bytes, int, int]:
    """A RowPlan, the slices of a row that leave their statistics in memory, and the blocks over rows."""
    plan = plan_reduction(
        rows,
        cols,
        dtype,
        backward=backward,
        with_parameters=with_parameters,
        aligned=wide,
        multiprocessors=multiprocessors(device),
        max_cluster_blocks=kernels.count_cluster_blocks(torch.empty(0, device=device)),
    )
    fields = rows, cols, plan.vector_width, plan.persistent_batch, *plan.block, *plan.grid, plan.cluster
    return struct.pack("9q", *fields), 0 if plan.persistent else plan.grid[0], plan.grid[1]


def _prepare(
    x: Tensor, grad: Tensor | None, *parameters: Tensor | None, with_parameters: bool = False
) -> tuple[tuple[bytes, Tensor, Tensor | None, Tensor, Tensor | None], Tensor, int]:
    """The arguments that every row kernel starts with, the output among them, and the number of blocks over rows."""
    x, grad = plain(x), None if grad is None else plain(grad)
    cols = x.shape[-1]
    check_like(grad, x.shape, x.dtype)
    for parameter in parameters:
        check_like(parameter, (cols,))
    rows = x.numel() // max(cols, 1)
    wide = aligned(x, grad, *parameters)
    plan, slices, row_blocks = _plan(rows, cols, x.dtype, x.device, grad is not None, with_parameters, wide)
    out = torch.empty_like(x)
    statistics = x.new_empty((rows, slices, _STATISTICS), dtype=torch.float32) if slices else None
    return (plan, x, grad, out, statistics), out, row_blocks


def _parameters(x: Tensor, *given: Tensor | None) -> list[Tensor | None]:
    """All in the dtype of x, or else all in float32."""
    same = all(each is None or each.dtype is x.dtype for each in given)
    return [None if each is None else plain(each if same else each.float()) for each in given]


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    parameters = _parameters(x, weight, bias)
    arguments, out, _ = _prepare(x, None, *parameters)
    kernels.normalize(*arguments, *parameters, centered, eps, None, None, None)
    return out


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, with_parameters: bool, centered: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (weight,) = _parameters(x, weight)
    arguments, grad_x, row_blocks = _prepare(x, grad, weight, with_parameters=with_parameters)
    sums = for_weight = for_bias = None
    if with_parameters:
        for_weight = x.new_empty(cols := x.shape[-1], dtype=torch.float32)
        for_bias = torch.empty_like(for_weight) if centered else None
        sums = for_weight.new_empty((1 + centered) * row_blocks * cols)
    kernels.normalize(*arguments, weight, None, centered, eps, sums, for_weight, for_bias)
    return grad_x, for_weight, for_bias


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _normalize(x, weight, bias, eps, centered=True)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _normalize(x, weight, None, eps, centered=False)


def layer_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, with_parameters: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return _gradients(grad, x, weight, eps, with_parameters, centered=True)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, with_parameters: bool
) -> tuple[Tensor, Tensor | None]:
    return _gradients(grad, x, weight, eps, with_parameters, centered=False)[:2]


def _softmax(x: Tensor, grad: Tensor | None) -> Tensor:
    arguments, out, _ = _prepare(x, grad)
    kernels.softmax(*arguments)
    return out


def softmax(x: Tensor) -> Tensor:
    return _softmax(x, None)


def softmax_backward(grad: Tensor, output: Tensor) -> Tensor:
    return _softmax(output, grad)
