"""The GEMM's plan, for inspection."""

import operator
from dataclasses import dataclass, field

from hotrow.cpu.dense import threaded_product
from hotrow.cpu.runtime.threads import MAX_THREADS, get_num_threads

_LONGEST_AXIS = 2**31


@dataclass(frozen=True)
class GemmPlan:
    """Triples run over (M, N, K). The fields may change between releases."""

    tile: tuple[int, int]  # rows and columns held in registers
    threads: tuple[int, int, int]
    cache_blocks: tuple[int, int, int]
    k_slices: int
    shares: tuple[tuple[range, range, range], ...] = field(repr=False)  # what each thread computes


def plan_gemm(m: int, n: int, k: int, threads: int | None = None) -> GemmPlan:
    """How a float32 `linear` of [m, k] by [n, k] is split over `threads`. Very small calls use fewer threads."""
    threads = get_num_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if not all(0 <= operator.index(size) <= _LONGEST_AXIS for size in (m, n, k)):
        raise ValueError(f"m, n and k must be from 0 to 2**31, not {m}, {n} and {k}")
    return GemmPlan(**threaded_product.plan_gemm(m, n, k, threads))
