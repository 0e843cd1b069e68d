"""The ranking example on Parquet logs of two sizes: its peak memory beyond the row index, and what reading costs.

The log is narrow, so that 50 million rows train in minutes: a label, two numbers, two integer ids and one text id. The
ids follow Zipf's law, so new ones keep coming. The example has its default settings, and a `--path`.

Reading is everything between the file and a `Batch`: the first pass, the checksum, decoding, hashing and shuffling. It
is given as the time that training waits for it, and as the CPU time of the same reading done again without training.
Both are fractions of the example's `main`, which leaves out Python's imports.

Memory is the process's own, sampled every 5 ms. That leaves out the page cache, which the kernel takes back at need.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import hotrow as hr

ROW_GROUP = 1_000_000


def row_group(rows: int, random: np.random.Generator) -> pa.Table:
    user, item, seller = (random.zipf(exponent, rows) for exponent in (1.15, 1.2, 1.3))
    price, position = random.lognormal(2, 1, rows).round(2), random.integers(1, 20, rows)
    logits = np.sin(user) + np.sin(item) + np.sin(seller) - 0.3 * np.log1p(price) - 0.05 * position
    columns = {"label": random.logistic(size=rows) < logits, "price": price, "position": position, "user": user}
    return pa.table(
        columns | {"item": pc.binary_join_element_wise("sku", pc.cast(item, "string"), "-"), "seller": seller}
    )


def write_log(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with pq.ParquetWriter(unfinished := path.with_suffix(".new"), row_group(1, random).schema) as writer:
        for start in range(0, rows, ROW_GROUP):
            writer.write_table(row_group(min(ROW_GROUP, rows - start), random))
    unfinished.rename(path)


class Stopwatch:
    """Adds up the time spent in some calls."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def calls(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed

    def items(self, generator: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def timed(*arguments: Any) -> Iterator[Any]:
            return iter(functools.partial(self.calls(next), generator(*arguments), None), None)

        return timed


class Figures(NamedTuple):
    printed: str
    seconds: float
    waiting_seconds: float
    cpu_seconds: float
    index_bytes: int


def train(log: Path, more: list[str]) -> Figures:
    from hotrow.examples import click_log, ranking, ranks

    waiting, index_bytes, evaluate = Stopwatch(), [], ranking.evaluate

    def note_index_and_evaluate(model: ranking.DLRM, tables: hr.nn.Embeddings, *rest: Any) -> float:
        index_bytes.append(tables.stats().index_bytes)
        return evaluate(model, tables, *rest)

    with (
        tempfile.TemporaryDirectory(dir=log.parent) as tables,
        patch.object(ranking, "open_log", waiting.calls(ranking.open_log)),
        patch.object(click_log.StoredLog, "checksum", waiting.calls(click_log.StoredLog.checksum)),
        patch.object(ranks, "batches", waiting.items(ranks.batches)),
        patch.object(ranking, "evaluate", note_index_and_evaluate),
        contextlib.redirect_stdout(printed := io.StringIO()),
    ):
        sys.argv = ["ranking", str(log), "--dense", "price,position", "--path", tables, *more]
        start, cpu_start = time.perf_counter(), time.process_time()
        ranking.main()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Figures(printed.getvalue().strip(), seconds, waiting.seconds, cpu_seconds, *index_bytes)


def read_again() -> float:
    """The CPU seconds of the reading that `train` has just done."""
    from hotrow.examples import ranking, ranks, streaming

    options, cpu_start = ranking.parse_options(), time.process_time()
    (samples := ranking.open_log(options)).checksum()
    order = streaming.Order(len(samples) * 9 // 10, options.shuffle_buffer, 0)
    for blocks in order.buffers(samples, 0, order.samples), samples.read(order.samples, len(samples)):
        for _ in ranks.batches(blocks, options.batch_size or ranking.default_batch_size(order.samples)):
            pass
    return time.process_time() - cpu_start


def measure(log: Path, more: list[str]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        status = Path(f"/proc/{process.submit(os.getpid).result()}/status")
        training, peak = process.submit(train, log, more), 0
        while not wait([training], 0.005).done:
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text()))) << 10)
        run, reading = training.result(), process.submit(read_again).result()
    return (
        f"{run.seconds:6.1f} s, {run.printed}; peak {peak / 2**20:,.0f} MiB, {(peak - run.index_bytes) / 2**20:,.0f} "
        f"beyond the index; training waits {run.waiting_seconds / run.seconds:.1%} of the time, and reading takes "
        f"{reading / run.cpu_seconds:.1%} of {run.cpu_seconds:.1f} CPU seconds"
    )


def main() -> None:
    epilog = "Other options go to the example."
    parser = argparse.ArgumentParser(prog="python -m bench.streaming", description=__doc__, epilog=epilog)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--folder", type=Path, help="keep the logs here for later runs (default: a temporary folder)")
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="hotrow-") as temporary:
        (folder := options.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for rows in options.rows:
            if not (log := folder / f"clicks-{rows}.parquet").exists():
                write_log(log, rows)
            print(f"{rows:11,} rows: {measure(log, more)}", flush=True)


if __name__ == "__main__":
    main()
