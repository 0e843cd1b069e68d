"""Training tables that live on disk, behind the row cache: with memory to spare for their files, and with none."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import torch

import hotrow as hr
from bench.disk_peers import Memmap, NumpyStep, Rocks, WarmMemmap
from bench.disk_workloads import LR, Workload, memory_full, on_disk
from bench.harness import ROUNDS, Case, Comparison, assert_close
from bench.limits import Limit
from bench.suites import dlrm, embeddings, store
from bench.torch_at_its_best import FLOAT32, Forward, both_ways

Sample = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # dense features, ids, labels
Stream = Iterator[torch.Tensor]

CACHE_FRACTION = 0.1
FIFTH = 0.2
BATCHES = 400  # none should come twice: its rows would lie side by side on disk, and be read together
WARM_UP = 30


@memory_full()
def against_other_stores(workload: Workload) -> Case:
    ours = workload.written(CACHE_FRACTION)
    source = hr.nn.Embeddings(workload.describe())
    memory = int(CACHE_FRACTION * workload.written_bytes)
    peers = {"np.memmap": Memmap(workload, source, memory), "RocksDB": Rocks(workload, source, memory)}
    stream = workload.ids()

    @memory_full()
    def check() -> None:
        for ids in islice(stream, 2):
            output = workload.step(ours, ids)
            for peer in peers.values():
                assert_close(output, peer(ids), 1e-4)
        for ids in islice(stream, WARM_UP):
            workload.step(ours, ids)

    return Case(list(islice(stream, BATCHES)), memory_full()(partial(workload.step, ours)), peers, check=check)


def _reach_compaction(workload: Workload, tables: Any, step: Callable[[torch.Tensor], object], stream: Stream) -> None:
    """Trains until the files have stopped growing, so that the steps after it pay for compaction too."""
    enough = tables.stats().bytes_written + workload.written_bytes
    while tables.stats().bytes_written < enough:
        step(next(stream))


def against_warm_memmap(workload: Workload) -> Case:
    ours, source, stream = workload.written(FIFTH), hr.nn.Embeddings(workload.describe()), workload.ids()
    peers = {"np.memmap, NumPy": NumpyStep(workload, source), "np.memmap, torch": WarmMemmap(workload, source)}
    step = partial(workload.step, ours)

    def check() -> None:
        for ids in islice(stream, 2):
            output = step(ids)
            for peer in peers.values():
                assert_close(output, peer(ids), 1e-4)
        _reach_compaction(workload, ours, step, stream)

    return Case(list(islice(stream, BATCHES)), step, peers, check=check)


def dlrm_against_all_cached(shape: dlrm.Shape, exponent: float) -> Case:
    workload = Workload(shape.tables, shape.rows, shape.dim, shape.batch, shape.bag, exponent)
    dense, labels = torch.randn(shape.batch, dlrm.DENSE_FEATURES), torch.rand(shape.batch).round()
    ours, cached, stream = workload.written(FIFTH), workload.written(3), workload.ids()

    def step(layers: dlrm.DenseLayers, tables: Any, ids: torch.Tensor) -> torch.Tensor:
        logits = layers.step(dense, tables(hr.Batch(ids, workload.offsets)), labels)
        tables.optimizer.step()
        tables.optimizer.zero_grad()
        return logits

    def check() -> None:
        for ids in islice(stream, 2):
            assert_close(our_step(ids), cached_step(ids), 0)
        _reach_compaction(workload, ours, partial(workload.step, ours), stream)

    our_step, cached_step = (partial(step, dlrm.DenseLayers(shape, ours=True), each) for each in (ours, cached))
    return Case(list(islice(stream, BATCHES)), our_step, {"every row cached": cached_step}, check=check)


def all_cached(workload: Workload, hashed: bool) -> Case:
    """With `hashed`, the cached tables have 2**48 rows and the same ids are scattered over them."""
    tables = workload.describe()
    memory = hr.nn.Embeddings(tables, hr.RowwiseAdagrad(LR))
    names = torch.as_tensor(hr.hash_ids(torch.arange(workload.rows), 2**48)) if hashed else torch.arange(workload.rows)
    described = [hr.Table(table.name, 2**48 if hashed else table.rows, table.dim) for table in tables]
    ours = on_disk(described, 3 * workload.written_bytes)
    for table in tables:
        ours.write_rows(table.name, names, memory.read_rows(table.name, torch.arange(workload.rows)))
    inputs = [(names[ids], ids) for ids in islice(workload.ids(), 16)]
    return Case(
        inputs,
        lambda pair: workload.step(ours, pair[0]),
        {"hotrow in memory": lambda pair: workload.step(memory, pair[1])},
        tolerance=0,
    )


def _train_dlrm(layers: dlrm.DenseLayers, tables: Any, offsets: torch.Tensor, samples: list[Sample]) -> torch.Tensor:
    """The pipeline starts empty, and the time to fill it counts."""
    items = ((dense, hr.Batch(ids, offsets), labels) for dense, ids, labels in samples)
    for dense, batch, labels in tables.pipeline(items, key=itemgetter(1)):
        logits = layers.step(dense, tables(batch), labels)
        tables.optimizer.step()
        tables.optimizer.zero_grad()
    return logits


def _train_fbgemm(
    layers: dlrm.DenseLayers, tables: Any, offsets: torch.Tensor, forward: Forward, samples: list[Sample]
) -> torch.Tensor:
    return [layers.step(dense, tables(ids, offsets), labels, forward) for dense, ids, labels in samples][-1]


@memory_full()
def pipelined_dlrm(shape: dlrm.Shape, steps: int, against_fbgemm: bool) -> Case:
    """Each call trains for `steps`, on ids that the cache has not met before."""
    workload = Workload(shape.tables, shape.rows, shape.dim, shape.batch, shape.bag)
    tables, memory = workload.written(CACHE_FRACTION), hr.nn.Embeddings(workload.describe(), hr.RowwiseAdagrad(LR))
    offsets, stream = workload.offsets.int(), workload.ids()
    ours = memory_full()(partial(_train_dlrm, dlrm.DenseLayers(shape, ours=True), tables, offsets))
    if against_fbgemm:
        theirs = embeddings.fbgemm_tables(embeddings.Shape(*astuple(workload)), memory)
        train = partial(_train_fbgemm, layers := dlrm.DenseLayers(shape, ours=False), theirs, offsets)
        peers = both_ways("FBGEMM and torch", layers.forward, FLOAT32, lambda forward: partial(train, forward))
    else:
        peers = {"hotrow in memory": partial(_train_dlrm, dlrm.DenseLayers(shape, ours=True), memory, offsets)}

    def draw(count: int) -> list[Sample]:
        dense, labels = torch.randn(shape.batch, dlrm.DENSE_FEATURES), torch.rand(shape.batch).round()
        return [(dense, ids.int(), labels) for ids in islice(stream, count)]

    def check() -> None:
        first = draw(1)
        for peer in peers.values():
            assert_close(ours(first), peer(first), 1e-3)
        while tables.stats().misses < misses_before + tables.stats().lines:
            ours(draw(steps))
        before = tables.stats().misses
        ours(draw(steps))
        case.work = tables.stats().misses - before

    misses_before = tables.stats().misses
    case = Case([draw(steps) for _ in range((1 + len(peers)) * ROUNDS)], ours, peers, check=check)
    if shutil.which("fio"):
        case.limit = Limit("fio", lambda: store.fio_rate(store.files_of(256).flat))
    return case


ZIPF = [Workload(26, 60_000, 64, 2048, 1), Workload(8, 200_000, 64, 512, 20), Workload(4, 400_000, 16, 4096, 2, 1.05)]
SPARE = [Workload(14, 100_000, 40, 1280, 2, 0.9), *ZIPF, Workload(2, 300_000, 128, 2048, 4, 0)]
SPARE_DLRM = {
    "dim 16, one id a bag": (dlrm.ONE_ID, 1.1),
    "dim 40, 14 tables, batch 1024": (dlrm.Shape(40, 3, (512, 256), (512, 256), 14, 100_000, 1024), 0.9),
}
CACHED = [
    Workload(26, 200_000, 16, 2048, 1, 0),
    Workload(26, 200_000, 64, 2048, 1),
    Workload(8, 500_000, 64, 2048, 20, 0),
    Workload(8, 250_000, 128, 512, 40),
    Workload(1, 1_000_000, 32, 8192, 5),
    Workload(3, 10_000, 19, 64, 3),
]

COMPARISONS = [
    Comparison(
        "Lookup and update, a fifth cached, memory to spare",
        {str(workload): partial(against_warm_memmap, workload) for workload in SPARE},
    ),
    Comparison(
        "DLRM step, a fifth cached, memory to spare",
        {label: partial(dlrm_against_all_cached, *arguments) for label, arguments in SPARE_DLRM.items()},
        ranked=False,
    ),
    Comparison(
        "Lookup and update, cache 10% of the written rows",
        {str(workload): partial(against_other_stores, workload) for workload in ZIPF},
    ),
    Comparison(
        "Lookup and update, every row cached",
        {
            f"{workload}{', hashed' * hashed}": partial(all_cached, workload, hashed)
            for workload in CACHED
            for hashed in (False, True)
        },
        ranked=False,
    ),
    Comparison(
        "Pipelined DLRM, cache 10% of the written rows",
        {"one id a bag, 24 steps": partial(pipelined_dlrm, dlrm.ONE_ID, 24, embeddings.HAS_FBGEMM)},
    ),
    Comparison(
        "Pipelined DLRM, against compute alone and against fio",
        {"twenty ids a bag, 6 steps": partial(pipelined_dlrm, dlrm.TWENTY_IDS, 6, False)},
        ranked=False,
    ),
]
