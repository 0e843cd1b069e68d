"""The machine's limits, measured in the same run and with the same thread count as the cases."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyximport

import hotrow as hr
from hotrow.cpu.runtime.machine import instruction_sets

STREAMED_BYTES = 512 << 20
ROWS_AHEAD = (32, 96, 256)  # the distances at which the loop of random accesses tries to prefetch


@dataclass(frozen=True)
class Limit:
    name: str
    rate: Callable[[], float]  # operations or bytes a second


@cache
def _probes() -> Any:
    build = Path(__file__).parents[1] / "build" / "probes" / instruction_sets[-1]
    pyximport.install(build_dir=str(build), language_level=3)
    from bench import probes

    return probes


def _best_rate(probe: Callable[[int], float], repeats: int) -> float:
    """`probe` takes the thread count, and returns how much it did."""
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = probe(hr.get_num_threads())
        rates.append(done / (time.perf_counter() - start))
    return max(rates)


def _peak(per_word: int) -> float:
    return _best_rate(lambda threads: _probes().multiply_add(threads, per_word), 5)


def _bandwidth(probe: str) -> float:
    memory = np.ones(STREAMED_BYTES // 4, np.float32)  # NumPy asks for huge pages
    return _best_rate(lambda threads: getattr(_probes(), probe)(memory, threads), 5)


def random_access(rows: int, row_bytes: int, batches: Sequence[np.ndarray], with_update: bool) -> Limit:
    """Batches a second for a loop that only fetches their rows, and `with_update` then changes each distinct one."""

    def rate() -> float:
        memory = np.ones(rows * row_bytes + 128, np.int8)
        memory = memory[-memory.ctypes.data % 64 :]
        passes = [(ids * row_bytes, False) for ids in batches]
        for number, ids in enumerate(batches if with_update else ()):
            distinct = ids[np.sort(np.unique(ids, return_index=True)[1])]
            passes.insert(2 * number + 1, (distinct * row_bytes, True))

        def probe(ahead: int, threads: int) -> float:
            for starts, writes in passes:
                _probes().visit_rows(memory, starts, row_bytes, writes, ahead, threads)
            return len(batches)

        return max(_best_rate(partial(probe, ahead), 2) for ahead in ROWS_AHEAD)

    return Limit("random access", rate)


# The clock of a shared machine drifts, so the arithmetic peak is measured anew beside each case.
FMA = Limit("FMA peak", lambda: _peak(1))
BFLOAT16 = Limit("bfloat16 peak", lambda: _peak(2))
INT8 = Limit("int8 peak", lambda: _peak(4))
READ = Limit("read bandwidth", cache(lambda: _bandwidth("read")))
COPY = Limit("copy bandwidth", cache(lambda: _bandwidth("copy")))  # counts the bytes read and the bytes written
