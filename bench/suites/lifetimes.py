"""Steps on tables that admit ids and have a limit of rows, in a store in host memory.

The ids are Zipf over a range so large that new ones keep coming, and no batch comes twice: each use of an input moves
its rare ids to fresh ones.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import hotrow as hr
from bench.disk_workloads import LR, train_step
from bench.harness import Case, Comparison

ROWS, POPULAR, THRESHOLD, STEPS_PER_ADVANCE = 2**48, 20_000, 3, 32
Step = Callable[[np.ndarray], Any]


def ranks_of(tables: int, count: int, exponent: float) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.zipf(exponent, tables * count) % 2**32 for _ in range(16)]


def churning(step: Step, inputs: list[np.ndarray]) -> Step:
    """All the steps from one eviction to the next, warmed up. Ids are made ahead, but for two operations."""
    rare = {id(ranks): (ranks > POPULAR).astype(np.int64) << 32 for ranks in inputs}
    turns = itertools.count()

    def cycle(_: object) -> None:
        for ranks in itertools.islice(itertools.cycle(inputs), STEPS_PER_ADVANCE):
            step(rare[id(ranks)] * (next(turns) % 2**16) + ranks)

    cycle(None)
    cycle(None)
    return cycle


def ours(tables: int, dim: int, samples: int, bag: int, **options: int) -> Step:
    described = [hr.Table(f"t{number}", ROWS, dim, **options) for number in range(tables)]
    module = hr.nn.Embeddings(described, hr.RowwiseAdagrad(LR), cache_bytes=256 << 20)
    offsets, gradient, steps = (
        np.arange(tables * samples + 1) * bag,
        torch.randn(samples, tables * dim),
        itertools.count(),
    )

    def step(ids: np.ndarray) -> None:
        if (number := next(steps)) % STEPS_PER_ADVANCE == 0 and "max_rows" in options:
            module.advance(number)
        train_step(module, hr.Batch(ids, offsets), gradient)

    return step


def managed_collisions(tables: int, dim: int, samples: int, bag: int, rows: int) -> Step:
    import torchrec
    from torchrec.modules import mc_embedding_modules, mc_modules

    names, cpu = [f"t{number}" for number in range(tables)], torch.device("cpu")
    configs = [torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name in names]
    threshold = lambda counts: (counts >= THRESHOLD, THRESHOLD)  # noqa: E731
    policy = partial(mc_modules.LRU_EvictionPolicy, threshold_filtering_func=threshold)
    mappers = {
        name: mc_modules.MCHManagedCollisionModule(rows, cpu, policy(), STEPS_PER_ADVANCE, input_hash_size=ROWS)
        for name in names
    }
    bags = torchrec.EmbeddingBagCollection(configs, device=cpu)
    for each in bags.embedding_bags.values():
        each.sparse = True
    collisions = mc_modules.ManagedCollisionCollection(mappers, configs)
    module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(bags, collisions)
    optimizer = torch.optim.SGD(module.parameters(), LR)  # its cheapest
    lengths, gradient = torch.full((tables * samples,), bag), torch.randn(samples, tables * dim)

    def step(ids: np.ndarray) -> None:
        module(torchrec.KeyedJaggedTensor(names, torch.from_numpy(ids), lengths=lengths))[0].values().backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def case(peer: str, tables: int, dim: int, samples: int, bag: int, exponent: float, rows: int = 0) -> Case:
    """The contenders learn different rows, so their results cannot be compared; the tests check ours."""
    inputs, shape = ranks_of(tables, samples * bag, exponent), (tables, dim, samples, bag)
    theirs = managed_collisions(*shape, rows) if rows else ours(*shape)
    own = ours(*shape, admit_after=THRESHOLD, **{"max_rows": rows} if rows else {})
    return Case(inputs, churning(own, inputs), {peer: churning(theirs, inputs)}, check=lambda: None)


SHAPES = [(8, 16, 2048, 1, 1.1), (4, 64, 1024, 10, 1.2), (26, 32, 512, 1, 1.5), (2, 128, 4096, 3, 1.05)]
LABELS = ["{} x dim {}, batch {} x {}, Zipf {}".format(*shape) for shape in SHAPES]

COMPARISONS = [
    Comparison(
        "32 steps with admission",
        {label: partial(case, "without", *shape) for label, shape in zip(LABELS, SHAPES, strict=True)},
        ranked=False,
    ),
    Comparison(
        "32 steps with admission and a limit of 10,000 rows",
        {label: partial(case, "TorchRec", *shape, 10_000) for label, shape in zip(LABELS, SHAPES, strict=True)},
    ),
]
