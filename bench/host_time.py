"""What the CUDA back end costs the host. It needs no GPU: `python -m bench.host_time`.

The back end runs on the tests' emulation, with every tensor saying that it is on a GPU. So all of its Python runs, and
the native code that prepares each launch. A launch does nothing, unless the host needs its results to go on, as it does
those of the checks and of the row cache. Such a kernel runs, and its time is taken off. Times are processor time.

Left out: what the driver takes for a launch, an event or a wait, which are counted instead, and autograd's handing of
a backward pass to the device's thread. A sort or a scan counts as one launch, though CUB makes several.
Left in: torch's own operators on "device" tensors, which run on the CPU here, and the CPU caches that an emulated
kernel has emptied. Launches, events and waits are hotrow's alone, but a copy to or from the host counts too.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # it lists the attributes of tensors on import, which must not be under the pretence

import hotrow as hr
import hotrow.nn
from bench.suites.embeddings import LR, Shape
from hotrow.gpu.loader import kernels
from tests.gpu import emulation

Step = Callable[[], object]

CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")
FACTORIES = "empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "rand", "randn", "randint"
# No decision of the host's follows from what these write. They are named, so that any new kernel runs.
UNREAD = {"initialize_table", "lookup", "locate_gradients", "screen_gradients", "prepare_update", "update_rows"}
UNREAD |= {"normalize", "softmax", "finish_linear", "dot_interaction", "to_jagged", "attend", "check_offsets"}
UNREAD_WITHOUT_A_CACHE = {"sort_ids"}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # of glibc's mallopt

CACHED = Shape(26, 500_000, 64, 2048, 1, zipf=1.1)
UNCACHED = Shape(26, 1000, 64, 2048, 1, zipf=1.1)  # the host never sees the rows
OFFSETS = torch.arange(0, 9, 4)

COUNTED = "launches", "allocations", "events", "waits", "waits aside"
counts = dict.fromkeys(COUNTED, 0)
CALLER = threading.get_ident()


def count_wait() -> None:
    counts["waits" if threading.get_ident() == CALLER else "waits aside"] += 1


def count_allocation() -> None:
    counts["allocations"] += 1


class Stream:
    def __init__(self, device: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        count_wait()


class Event(Stream):
    def record(self, stream: Any = None) -> None:
        counts["events"] += 1

    wait = record

    def query(self) -> bool:
        counts["events"] += 1
        return True


class Current(threading.local):
    stream = Stream()


current = Current()


@contextlib.contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    before, current.stream = current.stream, stream
    try:
        yield
    finally:
        current.stream = before


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor).update(device=HOST, is_cuda=False, is_cpu=True)
    return tensor


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or (tensor._base is not None and tensor._base.is_cpu)


def _factory(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def call(*arguments: Any, device: Any = None, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        count_allocation()
        tensor = make(*arguments, **options)
        return _on_host(tensor) if device == "cpu" or device is HOST else tensor

    return call


def _to(tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    result = torch._C.TensorBase.to(tensor, dtype or tensor.dtype)
    if device is None or (to_host := device.type == "cpu") == _is_on_host(tensor):
        return result
    if not non_blocking:
        count_wait()
    kernels.transfer(copy := torch.empty(result.shape, dtype=result.dtype), result.contiguous(), result.nbytes)
    return _on_host(copy) if to_host else copy


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    return torch._C.TensorBase.numpy(_to(tensor.detach(), HOST) if force else tensor, force=force)


def _counted(function: Callable[..., Any], count: Callable[[], object]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        count()
        return function(*arguments, **options)

    return call


def pretend_cuda() -> None:
    """For the rest of the process. Unlike the tests' pretence it checks nothing, and so costs next to nothing."""
    emulation.install()
    libc = ctypes.CDLL(None)  # torch's CUDA allocator never asks the system for the same memory twice
    libc.mallopt(M_MMAP_MAX, 0), libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    tensors = {"device": CUDA, "is_cuda": True, "is_cpu": False, "to": _to, "numpy": _numpy}
    tensors |= {"cpu": lambda tensor: _to(tensor, HOST), "record_stream": lambda tensor, stream: None}
    tensors |= {name: _counted(getattr(torch.Tensor, name), count_wait) for name in ("tolist", "item", "__bool__")}
    runtime = {"Stream": Stream, "Event": Event, "stream": on_stream, "current_stream": lambda _=None: current.stream}
    runtime |= {"current_device": lambda: 0, "set_device": lambda _: None, "synchronize": lambda _=None: count_wait()}
    factories = {name: _factory(getattr(torch, name)) for name in FACTORIES}
    binding = {"device_type": "cuda", "stream_number": lambda _: id(current.stream)}
    for owner, attributes in (torch.Tensor, tensors), (torch.cuda, runtime), (torch, factories), (kernels, binding):
        for name, value in attributes.items():
            setattr(owner, name, value)


def idle(names: set[str]) -> None:
    """From now on these native functions prepare their launches, and the launches do nothing."""
    kernels.set_idle(f" {' '.join(names)} ".encode())


def _clocks() -> Any:
    """Nanoseconds outside kernels: of this thread, and of all."""
    own = time.thread_time_ns() - kernels.nanoseconds_in_kernels(True)
    return np.array([own, time.process_time_ns() - kernels.nanoseconds_in_kernels(False)])


def measure(step: Step, steps: int, rounds: int) -> str:
    """The median round's time for a step, and then a further round's counts."""
    times = []
    gc.collect()
    for _ in range(rounds):
        start = _clocks()
        for _ in range(steps):
            step()
        times.append((_clocks() - start) / steps / 1000)
    counts.update(dict.fromkeys(COUNTED, 0))
    launches = kernels.count_launches()
    with contextlib.ExitStack() as stack:
        for owner, name in (torch, "empty_like"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_zeros"):
            stack.enter_context(mock.patch.object(owner, name, _counted(getattr(owner, name), count_allocation)))
        for _ in range(steps):
            step()
    counts["launches"] = kernels.count_launches() - launches
    own, of_all = (statistics.median(each) for each in zip(*times, strict=True))
    tallies = (counts[name] / steps for name in COUNTED)
    return f"{own:12.1f}{of_all:12.1f}" + "".join(f"{tally:12.1f}" for tally in tallies)


def _tables(shape: Shape) -> list[hr.Table]:
    return [hr.Table(f"t{number}", shape.rows, shape.dim) for number in range(shape.tables)]


def _gradient(shape: Shape) -> torch.Tensor:
    return torch.zeros(shape.batch, shape.tables * shape.dim)


def _repeated(step: Step, steps: int = 200) -> str:
    idle(UNREAD | UNREAD_WITHOUT_A_CACHE)
    step()
    return measure(step, steps, 7)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        ctx.zero = weight.detach()
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return ctx.zero, None


class _NoOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        pass


def torch_floor(with_optimizer: bool) -> str:
    weight, grad = torch.zeros(1, requires_grad=True), _gradient(UNCACHED)
    optimizer = _NoOptimizer([weight], {})

    def step() -> None:
        _Empty.apply(weight, grad).backward(grad)
        if with_optimizer:
            optimizer.step()

    return _repeated(step)


def uncached_step(through_autograd: bool, ids: str) -> str:
    """`ids` are "device" or "host", and in a new `Batch` each step, or "kept" in one."""
    idle(UNREAD)
    make: Any = hr.nn.Embeddings if through_autograd else hr.Embeddings
    emb, grad, drawn = make(_tables(UNCACHED), hr.SGD(LR), device="cuda"), _gradient(UNCACHED), UNCACHED.draw()
    given = [each.numpy() for each in drawn] if ids == "host" else drawn
    kept = hr.Batch(*given)

    def step() -> None:
        pooled = emb.lookup(batch := kept if ids == "kept" else hr.Batch(*given))
        if through_autograd:
            pooled.backward(grad)
            emb.optimizer.step()
        else:
            emb.update(batch, grad)

    return _repeated(step)


def cached_step(batches: int) -> str:
    """Pipelined, over so many batches in turn. The cache has a fiftieth of the rows, which is enough for four."""
    size = CACHED.tables * CACHED.rows * CACHED.dim * 4 // 50
    emb, grad = hr.Embeddings(_tables(CACHED), hr.SGD(LR), device="cuda", cache_bytes=size), _gradient(CACHED)
    loader = emb.pipeline(hr.Batch(*ids) for ids in itertools.cycle([CACHED.draw() for _ in range(batches)]))

    def step() -> None:
        emb.lookup(batch := next(loader))
        emb.update(batch, grad)

    idle(UNREAD)
    with emb, contextlib.closing(loader):
        for _ in range(batches + 4):
            step()
        before, steps, rounds = emb.stats().misses, 8, 3
        line = measure(step, steps, rounds)
        return f"{line}   {(emb.stats().misses - before) / steps / (rounds + 1):,.0f} misses a step"


def small_call(function: Callable[..., Any], *shapes: tuple[int, ...], backward: bool = False) -> str:
    operands = [torch.randn(shape, requires_grad=backward) for shape in shapes]
    if not backward:
        return _repeated(partial(function, *operands), 1000)
    grad = torch.ones_like(function(*operands))
    return _repeated(lambda: torch.autograd.grad(function(*operands), operands, grad))


def _jagged_add(values: torch.Tensor, dense: torch.Tensor) -> Any:
    return hr.jagged_dense_add(values, OFFSETS, dense)


def _attention(x: torch.Tensor) -> Any:
    return hr.jagged_attention(x, x, x, OFFSETS, causal=True)


CASES: dict[str, Callable[[], str]] = {
    "torch: an empty autograd function and its backward": partial(torch_floor, False),
    "torch: the same, and an empty optimizer's step": partial(torch_floor, True),
    "uncached step through autograd, ids on the GPU": partial(uncached_step, True, "device"),
    "uncached step through autograd, ids on the host": partial(uncached_step, True, "host"),
    "uncached step through autograd, the same batch": partial(uncached_step, True, "kept"),
    "uncached lookup and update, ids on the GPU": partial(uncached_step, False, "device"),
    "cached step, every row cached": partial(cached_step, 4),
    "cached step, a cache of 2%": partial(cached_step, 64),
    "small softmax": partial(small_call, hr.softmax, (8, 64)),
    "small layer_norm": partial(small_call, hr.layer_norm, (8, 64), (64,), (64,)),
    "small layer_norm and its backward": partial(small_call, hr.layer_norm, (8, 64), (64,), (64,), backward=True),
    "small linear": partial(small_call, partial(hr.linear, activation="relu"), (8, 16), (16, 16), (16,)),
    "small dot_interaction": partial(small_call, hr.dot_interaction, (1, 3, 16)),
    "small jagged_dense_add": partial(small_call, _jagged_add, (8, 16), (2, 4, 16)),
    "small jagged_attention": partial(small_call, _attention, (8, 2, 16)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_time", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    chosen = parser.parse_args().k
    torch.set_num_threads(1)
    pretend_cuda()
    gc.freeze()
    width = max(map(len, CASES))
    print(f"For each step or call; the table steps have {CACHED.ids:,} ids of {CACHED.tables} tables")
    for heads in ("caller", "all", "", "", "", "caller", "others"), ("µs", "µs", *COUNTED):
        print(" " * width + "".join(f"{head.split(' ')[0]:>12}" for head in heads))
    for label, case in CASES.items():
        if re.search(chosen, label):
            np.random.seed(0)
            print(f"{label:{width}}{case()}", flush=True)


if __name__ == "__main__":
    main()
