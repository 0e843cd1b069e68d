"""The streams that one set of tables is used on, and how arrays get from the host, and from one stream to another.

Rows change in place, and the caller may come on any thread and stream. So all work on them takes *turns*: it is
launched under a lock, behind the event that ended the turn before. Prefetching takes none. It has a side stream, and
waits for the turns only before it touches lines that they may have used. Without a cache nothing runs aside, so an
event is recorded only once another stream asks for it.

torch hands freed memory straight back to the stream that allocated it. So whatever a kernel reads on another stream
is announced to the allocator first, by `announce`.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.arrays import Array
from hotrow.gpu.device import current_stream, pinned, resolve, runtime
from hotrow.gpu.loader import kernels
from hotrow.gpu.tensors import MOST_ELEMENTS
from hotrow.spec import Layout


def refuse_capture(beside: Tensor) -> None:
    """A replay would read the ids of the captured batch for ever, and leave no gradient for the step."""
    if kernels.is_capturing(beside):
        raise RuntimeError(
            "a CUDA graph cannot capture embedding tables or a Batch, whose work involves the host; look the rows up "
            'outside the graph, or use torch.compile(mode="reduce-overhead"), which does so'
        )


def announce(stream: Any, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(stream)


def upload(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor on the device. One from the host goes through pinned memory: nobody waits, and it is free at once."""
    if isinstance(array, Tensor) and array.device == device:
        ready = array.dtype is dtype and not array.requires_grad and not array.is_neg()
        return array if ready else array.detach().resolve_neg().to(dtype)
    staging = pinned(array.shape, dtype)
    if isinstance(array, Tensor):
        staging.copy_(array.detach())
    else:
        np.copyto(staging.numpy(), array, casting="unsafe")
    return staging.to(device, non_blocking=True)


def _event_on(stream: Any) -> Any:
    event = runtime().Event()
    event.record(stream)
    return event


def wait_for(stream: Any) -> None:
    _event_on(stream).synchronize()


class CrossStream:
    """Tensors that the current stream has just been given to fill, for use on any stream."""

    def __init__(self, streams: "TableStreams", *tensors: Any, announced: bool = False) -> None:
        """`announced`: the current stream allocated them, or the allocator has been told of it."""
        self._tensors, self._origin = tensors, current_stream(streams.device)
        self._announced_to = [self._origin] * announced
        self._filled = _event_on(self._origin) if streams.works_aside else None

    def on(self, stream: Any) -> tuple[Any, ...]:
        if stream not in self._announced_to:
            if stream is not self._origin:
                (self._filled or _event_on(self._origin)).wait(stream)
            announce(stream, *self._tensors)
            self._announced_to.append(stream)
        return self._tensors


class TableStreams:
    """As a context it is a turn, and gives the current stream. Turns may nest."""

    def __init__(self, name: str) -> None:
        self.device = resolve(name)
        self._beside = torch.empty(0, device=self.device)
        self.side = runtime().Stream(self.device)
        self.works_aside = False  # whether the side stream is used
        self._lock = threading.RLock()
        self._stream = current_stream(self.device)  # of the last turn
        self._ended = runtime().Event()
        self._ended.record(self._stream)
        self._announced_to = [self._stream]
        self._lasting: list[weakref.ref[Tensor]] = []

    def __enter__(self) -> Any:
        refuse_capture(self._beside)
        stream = current_stream(self.device)
        self._lock.acquire()
        try:
            if stream is not self._stream:
                self._switch_to(stream)
        except BaseException:
            self._lock.release()
            raise
        return stream

    def _switch_to(self, stream: Any) -> None:
        if not self.works_aside:
            self._ended.record(self._stream)
        self._ended.wait(stream)
        self._stream = stream
        if stream not in self._announced_to:
            announce(stream, *(tensor() for tensor in self._lasting))
            self._announced_to.append(stream)

    def __exit__(self, *_: object) -> None:
        try:
            if self.works_aside:
                self._ended.record(self._stream)
        finally:
            self._lock.release()

    def follow_turns(self) -> None:
        """Holds the side stream back until the turns so far have run."""
        self._ended.wait(self.side)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Any]:
        """For a thread of the tables' own: the side stream is current, and has finished on leaving."""
        runtime().set_device(self.device)  # or restoring the stream would open a context on the first GPU
        with runtime().stream(self.side):
            try:
                yield self.side
            finally:
                wait_for(self.side)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, remedy: str) -> Tensor:
        """Zeros that kernels reach by address, on any stream that ever has a turn."""
        try:
            if np.prod(shape, dtype=np.float64) > MOST_ELEMENTS:
                raise torch.OutOfMemoryError
            with torch.inference_mode(False):
                tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError:
            raise MemoryError(f"{self.device} has no room for {list(shape)} of {dtype}; {remedy}") from None
        with self._lock:
            self._lasting = [each for each in self._lasting if each() is not None] + [weakref.ref(tensor)]
            for stream in self._announced_to:
                announce(stream, tensor)
        return tensor


_by_layout: dict[int, TableStreams] = {}  # by id, since a weak dictionary's lookup is Python


def streams_of(layout: Layout) -> TableStreams:
    if (streams := _by_layout.get(id(layout))) is None:
        streams = _by_layout.setdefault(id(layout), TableStreams(layout.device))
        weakref.finalize(layout, _by_layout.pop, id(layout), None).atexit = False
    return streams
