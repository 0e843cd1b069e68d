"""Training and serving on a machine that is not ours alone: beside another process, and under a CPU quota."""

import argparse
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch

import hotrow as hr
from bench import harness
from bench.request_threads import latencies
from bench.suites import dlrm, embeddings, serving

SHAPE = dlrm.Shape(dim=16, bag=1, bottom=(512, 256, 64), top=(512, 256), rows=20_000, batch=1024)
SERVED = dlrm.Shape(dim=16, bag=1, bottom=(512, 256, 64), top=(512, 256), rows=20_000)
PERIOD_US = 100_000
SPAWN = multiprocessing.get_context("spawn")  # a forked child has one thread


def training_steps() -> dict[str, Callable[[], None]]:
    tables = embeddings.Shape(SHAPE.tables, SHAPE.rows, SHAPE.dim, SHAPE.batch, SHAPE.bag)
    dense, labels = torch.randn(SHAPE.batch, dlrm.DENSE_FEATURES), torch.rand(SHAPE.batch).round()
    inputs = itertools.cycle([tables.draw() for _ in range(16)])
    module, our_layers = tables.module(hr.SGD(embeddings.LR)), dlrm.DenseLayers(SHAPE, ours=True)
    bags = torch.nn.ModuleList(
        torch.nn.EmbeddingBag(SHAPE.rows, SHAPE.dim, mode="sum", sparse=True) for _ in range(SHAPE.tables)
    )
    optimizer, torch_layers = torch.optim.SGD(bags.parameters(), embeddings.LR), dlrm.DenseLayers(SHAPE, ours=False)

    def ours() -> None:
        our_layers.step(dense, module(hr.Batch(*next(inputs))), labels)
        module.optimizer.step()

    def theirs() -> None:
        ids = next(inputs)[0].view(SHAPE.tables, SHAPE.batch, SHAPE.bag)
        torch_layers.step(dense, torch.cat([bag(its) for bag, its in zip(bags, ids, strict=True)], 1), labels)
        optimizer.step()
        optimizer.zero_grad()

    return {"hotrow": ours, "plain torch": theirs}


def mean_seconds(step: Callable[[], None], seconds: float) -> float:
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return elapsed / steps


def train(number: int, seconds: float, barrier: Any, shared: Any) -> None:
    """Process 0 trains alone, then beside process 1, and then alone again. The time to adapt counts."""
    for name, step in training_steps().items():
        step()
        barrier.wait()
        if number == 0:
            hr.set_num_threads(None)  # forgets that both processes were starting
            harness.wait_for_threads_to_spread()
            alone = mean_seconds(step, seconds / 2)
        barrier.wait()
        shared[number] = mean_seconds(step, seconds)
        barrier.wait()
        if number == 0:
            together, after = np.mean(shared), mean_seconds(step, seconds / 2)
            print(
                f"  {name:11}: alone {alone * 1e3:6.1f} ms, two at once {together * 1e3:6.1f} ms "
                f"({together / alone:4.1f}x), just after the other has stopped {after * 1e3:6.1f} ms",
                flush=True,
            )


def serve(seconds: float) -> None:
    model = serving.scorer(SERVED)
    for samples in 8, 64, 512:
        inputs, results = serving.requests(SERVED, samples), []
        for threads in None, 1:
            hr.set_num_threads(threads)
            latencies(model, inputs, time.perf_counter() + 0.1)
            results.append(np.quantile(latencies(model, inputs, time.perf_counter() + seconds), [0.5, 0.99]) * 1e3)
        (median, p99), (one_median, one_p99) = results
        print(
            f"  batch {samples:3}: median {median:6.3f} ms, p99 {p99:6.3f} ms | "
            f"one thread: median {one_median:6.3f} ms, p99 {one_p99:6.3f} ms | p99 {p99 / one_p99:.2f}x",
            flush=True,
        )


def serve_in(group: Path, seconds: float) -> None:
    (group / "cgroup.procs").write_text(str(os.getpid()))
    serve(seconds)


def spin(stop: Any) -> None:
    while not stop.value:
        pass


@contextmanager
def processes(*targets: Callable[[], None], context: Any = SPAWN) -> Iterator[None]:
    started = [context.Process(target=target, daemon=True) for target in targets]
    for process in started:
        process.start()
    yield
    for process in started:
        process.join()
        if process.exitcode:
            raise ChildProcessError(f"a process of the benchmark ended with {process.exitcode}")


@contextmanager
def group_with_one_cpu(parent: Path) -> Iterator[Path]:
    group = Path(mkdtemp(prefix="hotrow-", dir=parent))
    try:
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text(f"{PERIOD_US} {PERIOD_US}")
        else:
            (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        yield group
    finally:
        group.rmdir()


def two_trainings(options: argparse.Namespace) -> None:
    print("A DLRM training step")
    barrier, shared = SPAWN.Barrier(2), SPAWN.RawArray("d", 2)
    with processes(partial(train, 1, options.seconds, barrier, shared)):
        train(0, options.seconds, barrier, shared)


def busy_neighbour(options: argparse.Namespace) -> None:
    print("Serving beside a process that keeps one core busy")
    stop = SPAWN.RawValue("b")
    with processes(partial(spin, stop), context=multiprocessing.get_context("fork")):
        serve(options.seconds / 4)
        stop.value = 1


def quota(options: argparse.Namespace) -> None:
    print("Serving under a quota of one CPU" + ("" if options.cgroup else ": skipped without --cgroup"))
    if options.cgroup:
        with group_with_one_cpu(options.cgroup) as group, processes(partial(serve_in, group, options.seconds / 4)):
            pass


def main() -> None:
    cases = {case.__name__: case for case in (busy_neighbour, quota, two_trainings)}
    parser = argparse.ArgumentParser(prog="python -m bench.sharing", description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--seconds", type=float, default=6, help="for which two trainings run at once")
    parser.add_argument("--cgroup", type=Path, help="a control group with the cpu controller, in which to make one")
    options = parser.parse_args()
    for name in [options.only] if options.only else cases:
        cases[name](options)


if __name__ == "__main__":
    main()
