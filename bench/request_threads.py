"""Throughput and latency when several threads score requests back to back with one shared model."""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench import harness
from bench.suites.serving import MODELS, Request, requests, score, scorer
from hotrow import Batch
from hotrow.examples.score import Scorer


def latencies(model: Scorer, inputs: list[Request], end: float) -> list[float]:
    times = []
    for request in itertools.cycle(inputs):
        if (start := time.perf_counter()) > end:
            break
        score(model, request)
        times.append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.request_threads", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each line")
    parser.add_argument("--cached", action="store_true", help="read the rows through a cache that holds them all")
    options = parser.parse_args()
    seconds, cache_bytes = options.seconds, 256 << 20 if options.cached else None
    for (name, shape), samples in itertools.product(MODELS.items(), (1, 64, 512)):
        model, inputs = scorer(shape, cache_bytes), requests(shape, samples)
        for request in inputs if options.cached else ():
            model.tables.lookup(Batch(request.indices, request.offsets))
        for threads in 1, 2, 8:
            harness.wait_for_threads_to_spread()
            with ThreadPoolExecutor(threads) as pool:
                for duration in 0.1, seconds:  # the first starts the threads and their teams
                    end = time.perf_counter() + duration
                    runs = [pool.submit(latencies, model, inputs, end) for _ in range(threads)]
                    times = np.concatenate([run.result() for run in runs])
            median, p99 = np.quantile(times, [0.5, 0.99]) * 1e6
            print(
                f"{name}, batch {samples:3}, {threads} threads: {len(times) / seconds:8,.0f} requests/s, "
                f"median {median:7.1f} µs, p99 {p99:7.1f} µs"
            )


if __name__ == "__main__":
    main()
