"""Devices, events and pinned memory. All of it goes by `kernels.device_type`, so it holds under emulation too."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hotrow.gpu.loader import kernels


def resolve(device: str | torch.device) -> torch.device:
    """Where the kernels' arrays live for "cuda" or "cuda:1". It has an index, and so outlasts `set_device`."""
    if kernels.device_type != "cuda":
        return torch.device(kernels.device_type)
    index = torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def runtime() -> Any:
    """`torch.cuda`, for its Stream, Event, stream, current_stream and synchronize."""
    return torch.get_device_module(kernels.device_type)


def pinned(size: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialized host memory that kernels can reach. Keep it until they have finished: torch does not see them."""
    shape = [size] if isinstance(size, int) else size
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=kernels.device_type == "cuda")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out as a kernel's `Array`."""
    return (tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor).contiguous()


def aligned(*tensors: torch.Tensor | None) -> bool:
    """Whether all can be read 16 bytes at a time."""
    return all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in tensors)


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
    if math.prod(shape) > 2**46:
        raise MemoryError(f"cannot allocate an array of the shape {list(shape)}")


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """For a result whose size the caller chose."""
    check_size(shape)
    return like.new_empty(shape, dtype=dtype)


class Report:
    """A few integers, at first zero, that kernels store straight into host memory.

    Launch the kernels that fill `words`, `seal`, launch whatever else is safe, and only then `read`. The host so waits
    for the first kernels alone, and the device has work in the meantime.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.words = pinned(size, torch.int64).zero_()
        self._device = device
        self._event = runtime().Event()

    def seal(self) -> None:
        self._event.record(runtime().current_stream(self._device))

    def read(self) -> list[int]:
        self._event.synchronize()
        return self.words.tolist()
