"""The row cache's misses beside those of an ideal LRU cache of as many lines: `python -m bench.misses`.

The cache holds a tenth of a table. Misses are of each batch's distinct rows, over the second half of the stream.
Nothing is timed.
"""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np

import hotrow as hr
from bench.disk_workloads import zipf_ids
from hotrow.cpu.cache.directory import SLOT_BYTES

ROWS, BATCH, STEPS = 320_000, 4096, 1500
LINES = ROWS // 10
Stream = Callable[[np.random.Generator, int], np.ndarray]


def zipf(exponent: float) -> Stream:
    return lambda random, step: zipf_ids(random, ROWS, BATCH, exponent)


def drifting(lifetime: int) -> Stream:
    """Each rank of Zipf 1.1 passes to a new id after so many batches, each at a time of its own."""

    def draw(random: np.random.Generator, step: int) -> np.ndarray:
        ids = zipf_ids(random, ROWS, BATCH, 1.1)
        return ids + ROWS * ((step + hr.hash_ids(ids, lifetime)) // lifetime)

    return draw


def shifting(random: np.random.Generator, step: int) -> np.ndarray:
    return zipf_ids(random, ROWS, BATCH, 1.1) + ROWS * (step // 200)


def scanning(random: np.random.Generator, step: int) -> np.ndarray:
    return np.concatenate([zipf_ids(random, ROWS, BATCH * 3 // 4, 1.1), ROWS + step * BATCH + np.arange(BATCH // 4)])


STREAMS = {
    "Zipf 1.1": zipf(1.1),
    "Zipf 0.9": zipf(0.9),
    "Zipf 1.1, ids last 1,000 batches": drifting(1000),
    "Zipf 1.1, ids last 100 batches": drifting(100),
    "Zipf 1.1, all ids change every 200 batches": shifting,
    "Zipf 1.1, and a quarter of each batch scans": scanning,
}


def miss_rates(stream: Stream) -> tuple[float, float]:
    emb = hr.Embeddings([hr.Table("w", 2**40, 1)], cache_bytes=LINES * (4 + SLOT_BYTES))
    random, lru, totals, lru_misses = np.random.default_rng(0), OrderedDict[int, None](), [], 0
    for step in range(STEPS):
        emb.read_rows("w", ids := stream(random, step))
        distinct = dict.fromkeys(ids.tolist())
        lru_misses += sum(lru.pop(id, True) is True for id in distinct)
        lru.update(distinct)
        while len(lru) > LINES:
            lru.popitem(last=False)
        if step in (STEPS // 2, STEPS - 1):
            stats = emb.stats()
            totals.append((stats.misses, lru_misses, stats.hits + stats.misses))
    ours, theirs, uses = np.subtract(totals[1], totals[0])
    return ours / uses, theirs / uses


if __name__ == "__main__":
    print(f"{'':45}{'hotrow':>8}{'LRU':>8}{'change':>8}")
    for name, stream in STREAMS.items():
        ours, theirs = miss_rates(stream)
        print(f"{name:45}{ours:8.3f}{theirs:8.3f}{ours / theirs - 1:+8.1%}", flush=True)
