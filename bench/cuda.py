"""What the CUDA suites share. Under the tests' emulation they run too, on tiny inputs, to show that they work."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from bench.harness import Case, Contender
from bench.limits import Limit
from hotrow.gpu import device
from hotrow.launch.cuda_library import CudaUnavailableError


@cache
def find_device() -> torch.device | None:
    """None, after one notice, where the back end cannot run."""
    try:
        found = device.resolve("cuda")
    except CudaUnavailableError as error:
        print(f"\nNo CUDA benchmarks: {error}")
        return None
    print(f"\nGPU: {torch.cuda.get_device_name(found) if found.type == 'cuda' else 'emulated; times mean nothing'}")
    return found


def scaled(count: int) -> int:
    return count if device.resolve("cuda").type == "cuda" else count // 8192 + 2


def paced(contender: Contender) -> Contender:
    """Waits for the call before, so that the clock sees the device's pace and the device is never left idle."""
    stream = device.current_stream(device.resolve("cuda"))
    events = [device.runtime().Event() for _ in range(2)]

    def call(argument: Any) -> Any:
        result = contender(argument)
        events.reverse()
        events[0].record(stream)
        events[1].synchronize()
        return result

    return call


@cache
def _copy_bandwidth() -> float:
    source, target = torch.ones(2, scaled(1 << 28), device=find_device())
    rates = []
    for _ in range(4):
        device.runtime().synchronize()
        start = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        device.runtime().synchronize()
        rates.append(20 * source.nbytes / (time.perf_counter() - start))
    return max(rates)


COPY = Limit("copy bandwidth", _copy_bandwidth)  # counts the bytes read and the bytes written


def cuda_case(
    inputs: Sequence[Any],
    ours: Contender,
    peers: Mapping[str, Contender],
    moved_bytes: float = 0,
    tolerance: float = 1e-4,
    check: Callable[[], None] | None = None,
) -> Case:
    peers = {name: paced(peer) for name, peer in peers.items()}
    return Case(inputs, paced(ours), peers, tolerance, check, COPY if moved_bytes else None, moved_bytes)
