"""Trains MLPerf DLRM-DCNv2's 104 GB of tables through a small cache, until many gigabytes of rows are written.

As training goes on, more of its misses are of written rows, which need a read. So beside each stage's own cost per miss
stands that of a probe whose misses are all of written rows. The files are kept out of the page cache, as they would be
once the tables had outgrown memory.
"""

import argparse
import resource
import time
from pathlib import Path
from shutil import rmtree

import numpy as np

import hotrow as hr
from bench.disk_workloads import LR, memory_full, scratch_directory, zipf_ids
from hotrow.tables.storage.protocol import Stats

ROWS = [40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10]
ROWS += [2209, 11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12973, 108, 36]
BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DIM = 128
RECORD_BYTES = 4 * (DIM + 1)
STAGES = 10
PROBED_TABLE, PROBED_IDS, KEPT_PER_BATCH = 20, 40_000, 4000


class Training:
    def __init__(self, emb: hr.Embeddings, samples: int, exponent: float) -> None:
        self.emb, self.samples, self.exponent = emb, samples, exponent
        self.random = np.random.default_rng(0)
        self.offsets = np.concatenate([[0], np.repeat(BAGS, samples).cumsum()])
        self.gradient = self.random.standard_normal((samples, DIM * len(ROWS)), np.float32)
        self.trained_ids: list[np.ndarray] = []

    def draw(self) -> hr.Batch:
        ids = [zipf_ids(self.random, n, self.samples * bag, self.exponent) for n, bag in zip(ROWS, BAGS, strict=True)]
        self.trained_ids.append(ids[PROBED_TABLE][:KEPT_PER_BATCH].copy())
        return hr.Batch(np.concatenate(ids), self.offsets)

    def run_until(self, stored_bytes: float) -> list[float]:
        """Returns the duration of each step."""
        times = [time.perf_counter()]
        unfinished = iter(lambda: self.emb.stats().rows_stored * RECORD_BYTES >= stored_bytes, True)
        for batch in self.emb.pipeline(self.draw() for _ in unfinished):
            self.emb.lookup(batch)
            self.emb.update(batch, self.gradient)
            times.append(time.perf_counter())
        return np.diff(times).tolist()

    def probe(self) -> float:
        """Seconds for each miss, among rows from all of the training so far."""
        ids = self.random.choice(np.concatenate(self.trained_ids), PROBED_IDS)
        self.emb.read_rows(PROBED_TABLE, np.zeros_like(ids))  # the first touch of an output is slow
        misses, start = self.emb.stats().misses, time.perf_counter()
        self.emb.read_rows(PROBED_TABLE, ids)
        return (time.perf_counter() - start) / max(self.emb.stats().misses - misses, 1)


def describe(steps: list[float], samples: int, before: Stats, after: Stats) -> str:
    hits, misses = after.hits - before.hits, after.misses - before.misses
    return (
        f"{after.rows_stored * RECORD_BYTES / 1e9:4.1f} GB: {len(steps) * samples / sum(steps):6,.0f} samples/s,"
        f" hit rate {hits / (hits + misses):.1%}, slowest step {max(steps) * 1e3:4.0f} ms,"
        f" {sum(steps) / misses * 1e6:.2f} µs and {(after.bytes_read - before.bytes_read) / misses:4.0f} B read a miss"
    )


@memory_full()
def run(path: Path, options: argparse.Namespace) -> None:
    start = time.perf_counter()
    tables = [hr.Table(f"t{number}", rows, DIM) for number, rows in enumerate(ROWS)]
    emb = hr.Embeddings(tables, hr.RowwiseAdagrad(LR), path=path, cache_bytes=options.cache_bytes)
    print(f"created {sum(ROWS) * DIM * 4 / 1e9:.1f} GB of tables in {time.perf_counter() - start:.3f} s")

    training, steps = Training(emb, options.batch, options.zipf), []
    for stage in range(1, STAGES + 1):
        before = emb.stats()
        if durations := training.run_until(options.gigabytes * 1e9 * stage / STAGES):
            summary = describe(durations, options.batch, before, emb.stats())
            print(f"{summary}; probe {training.probe() * 1e6:.2f} µs a miss", flush=True)
            steps += durations
    print(f"all {len(steps)} steps, {describe(steps, options.batch, Stats(), emb.stats())}")

    batch = training.draw()
    expected, start = emb.lookup(batch), time.perf_counter()
    emb.close()
    closed = time.perf_counter()
    with hr.Embeddings.open(path, cache_bytes=options.cache_bytes) as reopened:
        print(f"closed in {closed - start:.2f} s, reopened in {time.perf_counter() - closed:.2f} s")
        assert np.array_equal(reopened.lookup(batch), expected)
        print(f"{reopened.stats().bytes_held / 1e9:.1f} GB on disk")
    print(f"peak resident memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.large_tables", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="of distinct rows to write")
    parser.add_argument("--cache-bytes", type=int, default=1 << 30)
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--zipf", type=float, default=1.05, help="the exponent of the ids' distribution")
    options, path = parser.parse_args(), scratch_directory()
    try:
        run(path, options)
    finally:
        rmtree(path)


if __name__ == "__main__":
    main()
