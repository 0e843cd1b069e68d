"""Tensors as the kernels take them: their layouts, the checks of their shapes, and room for results."""

import math
from collections.abc import Sequence

import torch

MOST_ELEMENTS = 2**46  # more than any device could hold
LARGEST_INDEX = {torch.int32: 2**31 - 1, torch.int64: 2**63 - 1}


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out as a kernel's `Array`."""
    return (tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor).contiguous()


def by_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with a contiguous last axis, which a kernel's `Matrix` needs."""
    return tensor if tensor.stride()[-1] == 1 and not tensor.is_neg() else plain(tensor)


def aligned(*tensors: torch.Tensor | None) -> bool:
    """Whether all can be read 16 bytes at a time."""
    bits = 0
    for tensor in tensors:
        bits |= 0 if tensor is None else tensor.data_ptr()
    return bits % 16 == 0


def check_like(tensor: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
    """A traced graph calls the back end without the facade's checks, and a stray access would end the context."""
    if tensor is None:
        return
    if dtype is not None and tensor.dtype is not dtype:
        raise TypeError(f"an operand is {tensor.dtype}, but must be {dtype} to match the others")
    if tensor.shape != tuple(shape):
        raise ValueError(f"an operand has the shape {list(tensor.shape)}, but needs {list(shape)} to match the others")


def check_size(shape: Sequence[int]) -> None:
    """An array that no device could hold is refused as on the CPU."""
    if math.prod(shape) > MOST_ELEMENTS:
        raise MemoryError(f"cannot allocate an array of the shape {list(shape)}")


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """For a result whose size the caller chose."""
    check_size(shape)
    return like.new_empty(size=shape, dtype=dtype)  # by keyword it takes a third less time
