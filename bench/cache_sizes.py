"""Plots throughput and hit rate against the size of the row cache, with no memory to spare, for docs/cache.md."""

import argparse
import time
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter, PercentFormatter

import hotrow as hr
from bench.disk_workloads import LR, Workload, memory_full, train_step

FRACTIONS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.4]
EXPONENTS = [1.3, 1.1, 0.8]
TABLES, ROWS, DIM, BATCH, BAG = 8, 125_000, 64, 2048, 2
MOST_WARM_UP_STEPS, TIMED_STEPS = 250, 30


def train(module: Any, workload: Workload, batches: Iterable[hr.Batch]) -> None:
    for batch in module.pipeline(batches):
        train_step(module, batch, workload.gradient)


def measure(module: Any, workload: Workload, batches: Iterator[hr.Batch]) -> tuple[float, float]:
    """Samples a second and the hit rate, once the cache is full and has settled."""
    for table in workload.describe():
        module.read_rows(table.name, range(min(module.stats().lines // TABLES, ROWS)))
    prefilled = module.stats()
    unsettled = iter(lambda: module.stats().misses - prefilled.misses > prefilled.lines, True)
    train(module, workload, (next(batches) for _ in islice(unsettled, MOST_WARM_UP_STEPS)))
    timed, before, start = list(islice(batches, TIMED_STEPS)), module.stats(), time.perf_counter()
    train(module, workload, timed)
    seconds, after = time.perf_counter() - start, module.stats()
    hits, misses = after.hits - before.hits, after.misses - before.misses
    return TIMED_STEPS * BATCH / seconds, hits / (hits + misses)


@memory_full()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cache_sizes", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "cache_sizes.png")
    output = parser.parse_args().output

    plt.rcParams.update({"axes.grid": True, "grid.alpha": 0.3})
    figure, (speed, hit_rate) = plt.subplots(1, 2, figsize=(9, 3.6), sharex=True, layout="constrained")
    workloads = [Workload(TABLES, ROWS, DIM, BATCH, BAG, exponent) for exponent in EXPONENTS]
    owner = workloads[0].written(0.1)
    owner.close()
    for workload in workloads:
        # No batch comes twice: its rows would lie side by side on disk, and be read together.
        batches, results = map(hr.Batch, workload.ids(), repeat(workload.offsets)), []
        for fraction in FRACTIONS:
            size = int(fraction * workload.written_bytes)
            with hr.nn.Embeddings(
                workload.describe(), hr.RowwiseAdagrad(LR), path=owner.directory, cache_bytes=size
            ) as emb:
                results.append(measure(emb, workload, batches))
            print(f"{workload}, cache {fraction:4.0%}: {results[-1][0]:9,.0f} samples/s, hit rate {results[-1][1]:.1%}")
        for axes, values in zip((speed, hit_rate), zip(*results, strict=True), strict=True):
            axes.plot(FRACTIONS, values, marker="o", markersize=4, label=f"Zipf {workload.exponent}")
    speed.set(title="Samples a second, lookup and update", xscale="log", yscale="log")
    hit_rate.set(title="Hit rate, of each batch's distinct rows", ylim=(0, 1.03))
    speed.set_xticks(FRACTIONS, [f"{fraction:.0%}" for fraction in FRACTIONS])
    speed.yaxis.set_major_formatter(EngFormatter(sep=""))
    hit_rate.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (speed, hit_rate):
        axes.tick_params(axis="x", which="minor", bottom=False)
    hit_rate.legend()
    figure.supxlabel("cache_bytes, as a fraction of the written rows", fontsize="medium")
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
