"""A hundred million stored rows: the index's size, the slowest step as it grows, opening, and expiring 1% of them.

Files go under TMPDIR. With `--no-expiry` it also runs on 0.1.0, for comparison. Resident memory includes the
files that are mapped, unless HOTROW_PAGE_CACHE_BYTES=0.
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import numpy as np

import hotrow as hr

DIM, BATCH, DAYS, CACHE_BYTES = 16, 50_000, 100, 64 << 20


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def fill(emb: hr.Embeddings, options: argparse.Namespace) -> None:
    """Every id is new, and each day has as many."""
    gradient, offsets, steps = np.ones((BATCH, DIM), np.float32), np.arange(BATCH + 1), []
    count = options.rows // BATCH
    for step in range(count):
        if options.expiry and step % (count // DAYS) == 0:
            emb.advance(step // (count // DAYS))
        batch = hr.Batch(
            (np.arange(step * BATCH, (step + 1) * BATCH) * 0x1E3779B97F4A7C15) & emb.tables[0].rows, offsets
        )
        steps.append(timed(lambda batch=batch: emb.update(batch, emb.lookup(batch) + gradient))[1])
    steady = np.array(steps[count // 20 :]) * 1e3  # the first steps only fill the cache
    median, slowest = np.median(steady), steady.max()
    print(f"steps of {BATCH:,} new ids: median {median:.1f} ms, slowest {slowest:.1f} ms ({slowest / median:.1f}x)")


def describe_index(when: str, emb: hr.Embeddings) -> None:
    stats = emb.stats()
    print(f"{when}: {stats.rows_stored:,} rows, index {stats.index_bytes / stats.rows_stored:.2f} bytes a row")


def run(path: Path, options: argparse.Namespace) -> None:
    table = hr.Table("t", 2**options.id_bits - 1, DIM, **{"expire_after": DAYS - 1} if options.expiry else {})
    with hr.Embeddings([table], hr.RowwiseAdagrad(0.05), path=path, cache_bytes=CACHE_BYTES) as emb:
        fill(emb, options)
        describe_index("grown", emb)
    openings = []
    for _ in range(3):
        emb.close()
        emb, seconds = timed(lambda: hr.Embeddings.open(path, cache_bytes=CACHE_BYTES))
        openings.append(seconds)
    describe_index(f"opened in {np.median(openings):.2f} s", emb)
    print(f"peak resident memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
    if options.expiry:
        rows, reading = timed(lambda: sum(len(ids) for ids, _ in emb.scan("t")))
        removed, expiring = timed(lambda: emb.advance(DAYS)["t"])
        print(
            f"read {rows:,} rows in {reading:.2f} s; expired {removed:,} in {expiring:.2f} s ({expiring / reading:.1%})"
        )
    emb.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.many_rows", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--id-bits", type=int, default=48)
    parser.add_argument("--no-expiry", dest="expiry", action="store_false")
    options, path = parser.parse_args(), Path(mkdtemp(prefix="hotrow-"))
    try:
        run(path, options)
    finally:
        rmtree(path)


if __name__ == "__main__":
    main()
