"""Publishing and following: what a small version costs, lookups beside refreshes, and the space of many versions.

Files go under TMPDIR. The trainer and the replica are both on disk, unless `--arrays` is given.
"""

import argparse
import itertools
import multiprocessing
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import hotrow as hr
from bench.many_rows import timed

DIM, CHANGED, CACHE_BYTES, DTYPE = 32, 1000, 64 << 20, "int8"
RECORD_BYTES, REQUEST_IDS, REQUESTS_A_SECOND, SECONDS = DIM + 8, 200, 1000, 10


def placement(options: argparse.Namespace, path: Path) -> dict[str, Any]:
    return {} if options.arrays else {"path": path, "cache_bytes": CACHE_BYTES}


def step(emb: hr.Embeddings, ids: np.ndarray) -> None:
    emb.update(hr.Batch(ids, np.arange(len(ids) + 1)), np.linspace(-1, 1, len(ids) * DIM, dtype="f").reshape(-1, DIM))


def trainer(rows: int, options: argparse.Namespace, folder: Path) -> hr.Embeddings:
    """With every row trained and published."""
    emb = hr.Embeddings([hr.Table("t", rows, DIM)], hr.RowwiseAdagrad(0.05), **placement(options, folder / "trainer"))
    for start in range(0, rows, 100_000):
        step(emb, np.arange(start, min(start + 100_000, rows)))
    emb.publish(folder / "model", dtype=DTYPE)
    return emb


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*/*"))


def small_versions(rows: int, options: argparse.Namespace, folder: Path) -> None:
    random, times, sizes = np.random.default_rng(0), [], []
    with trainer(rows, options, folder) as emb:
        replica, following = timed(
            lambda: hr.Embeddings.follow(folder / "model", **placement(options, folder / "copy"))
        )
        for _ in range(40):
            step(emb, random.choice(rows, CHANGED, replace=False))
            version, publishing = timed(lambda: emb.publish(folder / "model", dtype=DTYPE))
            times.append((publishing, timed(replica.refresh)[1]))
            sizes.append(sum(file.stat().st_size for file in folder.glob(f"model/*/{version:012}*")))
        replica.close()
    publishing, refreshing = np.median(times, axis=0)
    opening = following
    if not options.arrays:
        reader, opening = timed(lambda: hr.Embeddings.open(folder / "trainer", read_only=True, cache_bytes=CACHE_BYTES))
        reader.close()
    print(
        f"{rows:,} rows: publish {publishing * 1e3:.2f} ms, refresh {refreshing * 1e3:.2f} ms, "
        f"{np.median(sizes) / CHANGED / (RECORD_BYTES + 8):.2f}x the bytes of the rows and ids; "
        f"a new replica {following:.2f} s, opening {opening:.2f} s ({opening / refreshing:.0f}x a refresh)"
    )


def publish_each_second(options: argparse.Namespace, folder: Path, ready: Any, stop: Any) -> None:
    hr.set_num_threads(1)
    with trainer(options.rows // 10, options, folder) as emb:
        for seed in itertools.count():
            step(emb, np.random.default_rng(seed).choice(options.rows // 10, CHANGED, replace=False))
            emb.publish(folder / "model", dtype=DTYPE)
            ready.set()
            if stop.wait(1):
                return


def refresh_each_second(replica: hr.Embeddings, done: threading.Event) -> None:
    while not done.wait(1):
        replica.refresh()


def serve(replica: hr.Embeddings, requests: np.ndarray, refreshes: bool) -> str:
    """A request's time counts from when it was due, so a pause counts against all that it delays."""
    done, offsets, waits, before = threading.Event(), np.array([0, REQUEST_IDS]), [], replica.stats()
    refresher = threading.Thread(target=refresh_each_second, args=(replica, done))
    refresher.start() if refreshes else None
    start = time.perf_counter()
    for number, ids in enumerate(requests):
        due = start + number / REQUESTS_A_SECOND
        time.sleep(max(due - time.perf_counter(), 0))
        replica.lookup(hr.Batch(ids, offsets))
        waits.append(time.perf_counter() - due)
    done.set()
    refresher.join() if refreshes else None
    median, p99, p999 = np.percentile(waits, [50, 99, 99.9]) * 1e6
    misses = replica.stats().misses - before.misses
    return f"median {median:.0f} us, p99 {p99:.0f} us, p99.9 {p999:.0f} us, {misses} misses"


def lookups_beside_refreshes(options: argparse.Namespace, folder: Path) -> None:
    context = multiprocessing.get_context("spawn")
    ready, stop = context.Event(), context.Event()
    (child := context.Process(target=publish_each_second, args=(options, folder, ready, stop))).start()
    ready.wait()
    requests = np.random.default_rng(0).zipf(1.2, (SECONDS * REQUESTS_A_SECOND, REQUEST_IDS)) % (options.rows // 10)
    with hr.Embeddings.follow(folder / "model", **placement(options, folder / "copy")) as replica:
        replica.read_rows("t", np.unique(requests))
        for refreshes in False, True, False, True:
            replica.refresh()
            replica.read_rows("t", np.unique(requests))
            print(f"lookups {'with' if refreshes else 'without'} refreshes: {serve(replica, requests, refreshes)}")
    stop.set()
    child.join()


def many_versions(options: argparse.Namespace, folder: Path) -> None:
    random, rows, largest = np.random.default_rng(0), options.rows // 100, 0
    with trainer(rows, options, folder) as emb:
        whole = bytes_in(folder / "model")
        for _ in range(1000):
            step(emb, random.choice(rows, CHANGED, replace=False))
            emb.publish(folder / "model", dtype=DTYPE)
            largest = max(largest, bytes_in(folder / "model"))
    print(f"1,000 versions of {rows:,} rows: the folder reached {largest / whole:.2f}x one whole version")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publishing", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--arrays", action="store_true", help="keep the trainer and the replica in plain arrays")
    options = parser.parse_args()
    for rows in options.rows // 100, options.rows:
        with TemporaryDirectory() as folder:
            small_versions(rows, options, Path(folder))
    for measure in lookups_beside_refreshes, many_versions:
        with TemporaryDirectory() as folder:
            measure(options, Path(folder))


if __name__ == "__main__":
    main()
