"""The GEMM's plan, for inspection."""

import operator
from dataclasses import dataclass, field

from hotrow.cpu.dense import threaded_product
from hotrow.cpu.runtime.threads import MAX_THREADS, get_num_threads

_LONGEST_AXIS = 2**31


@dataclass(frozen=True)
class GemmPlan:
    """How a matrix product is divided among threads and caches, as `plan_gemm` reports it.

    Each triple runs over the axes (M, N, K). The fields may change between releases.

    Attributes:
        tile: The rows and columns of the result that are held in registers.
        threads: Among how many threads each axis is divided.
        cache_blocks: The size of the blocks that stay in the CPU's caches.
        k_slices: Into how many slices the sum over K is cut.
        shares: For each thread, the ranges that it computes.
    """

    tile: tuple[int, int]
    threads: tuple[int, int, int]
    cache_blocks: tuple[int, int, int]
    k_slices: int
    shares: tuple[tuple[range, range, range], ...] = field(repr=False)


def plan_gemm(m: int, n: int, k: int, threads: int | None = None) -> GemmPlan:
    """Returns the plan of a float32 `linear` with an input `[m, k]` and a weight `[n, k]`, for inspection.

    `threads` is by default `get_num_threads()`. A very small call uses fewer threads than its plan says.
    """
    threads = get_num_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if not all(0 <= operator.index(size) <= _LONGEST_AXIS for size in (m, n, k)):
        raise ValueError(f"m, n and k must be from 0 to 2**31, not {m}, {n} and {k}")
    return GemmPlan(**threaded_product.plan_gemm(m, n, k, threads))
