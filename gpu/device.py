"""Devices, events and pinned memory. All of it goes by `kernels.device_type`, so it holds under emulation too."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from hotrow.gpu.loader import kernels

WARP = 32

# Making any of these takes longer than launching a kernel.
_streams: dict[tuple[int | None, int], Any] = {}
_spare_reports: defaultdict[tuple[torch.device, int], list[tuple[Any, int, Any]]] = defaultdict(list)
_report_memory: list[torch.Tensor] = []  # never freed, or a kernel might write to it after an error kept it from `read`


def resolve(device: str | torch.device) -> torch.device:
    """Where the kernels' arrays live for "cuda" or "cuda:1". It has an index, and so outlasts `set_device`."""
    if kernels.device_type != "cuda":
        return torch.device(kernels.device_type)
    index = torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def runtime() -> Any:
    """`torch.cuda`, for its Stream, Event, stream and synchronize."""
    return torch.get_device_module(kernels.device_type)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return kernels.count_multiprocessors(torch.empty(0, device=device))


def current_stream(device: torch.device) -> Any:
    """For any one stream, always the same object."""
    key = (index := device.index), kernels.stream_number(index or 0)
    return _streams.get(key) or _streams.setdefault(key, runtime().current_stream(device))


def pinned(size: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialized host memory that kernels can reach. Keep it until they have finished: torch does not see them."""
    shape = [size] if isinstance(size, int) else size
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=kernels.device_type == "cuda")


class Report:
    """A few integers, at first zero, that kernels store straight into host memory, from `address` on.

    Launch the kernels that fill it, `seal`, launch whatever else is safe, and only then `read`, once. The host so waits
    only for the first kernels, and the device has work in the meantime.
    """

    __slots__ = ("_buffer", "_device", "_event", "_size", "_spares", "_words", "address")

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = 8 * size, device
        self._spares = _spare_reports[device, size.bit_length()]
        try:
            self._buffer = self._spares.pop()
        except IndexError:
            _report_memory.append(words := pinned(1 << size.bit_length(), torch.int64).zero_())
            self._buffer = words.numpy().data.cast("B"), words.data_ptr(), runtime().Event()
        self._words, self.address, self._event = self._buffer

    def seal(self, stream: Any = None) -> "Report":
        """`stream` is the current one, if the caller has it at hand."""
        self._event.record(stream or current_stream(self._device))
        return self

    def read(self) -> list[int]:
        return memoryview(self.read_bytes()).cast("q").tolist()

    def read_bytes(self) -> bytes:
        self._event.synchronize()
        words = self._words[: self._size]
        found, words[:] = bytes(words), bytes(self._size)
        self._spares.append(self._buffer)
        return found
