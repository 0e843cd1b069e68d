"""The cases of the `embeddings` suite on shapes that are drawn at random, so that nothing can be tuned to them.

HOTROW_BENCH_SEED draws others. Beside each ratio stands hotrow's share of the rate at which memory gives those rows.
"""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from bench import limits
from bench.harness import Case, Comparison
from bench.suites import embeddings
from bench.suites.embeddings import Shape

SHAPE_COUNT = 8


def draw_shape(random: np.random.Generator) -> Shape:
    """The tables take 1 to 2 GB. FBGEMM needs a dim that is a multiple of four."""

    def between(low: float, high: float) -> int:
        return round(np.exp(random.uniform(np.log(low), np.log(high))))

    tables, dim, bag = between(1, 40), 4 * between(2, 50), between(1, 30)
    rows = between(1e9, 2e9) // (4 * dim * tables) // 1000 * 1000
    zipf = round(random.uniform(1.02, 1.2), 2) if random.random() < 0.5 else 0.0
    return Shape(tables, rows, dim, between(512, 4096), bag, zipf, ragged=bag > 1 and random.random() < 0.5)


def with_limit(make: Callable[[Shape], Case], row_bytes: int, with_update: bool, shape: Shape) -> Case:
    case, batches = make(shape), []
    for ids, offsets in case.inputs:
        tables = np.repeat(np.arange(shape.tables), np.diff(offsets.numpy()[:: shape.batch]))
        batches.append(ids.numpy() + tables * shape.rows)
    case.limit, case.work = limits.random_access(shape.tables * shape.rows, row_bytes, batches, with_update), 1
    return case


_random = np.random.default_rng(int(os.environ.get("HOTROW_BENCH_SEED", "0")))
SHAPES = [draw_shape(_random) for _ in range(SHAPE_COUNT)]

COMPARISONS = [
    Comparison(
        "Lookup, random shapes",
        {str(shape): partial(with_limit, embeddings.lookup, 4 * shape.dim, False, shape) for shape in SHAPES},
    ),
    Comparison(
        "Quantized lookup, random shapes",
        {
            f"int{bits} {shape}": partial(
                with_limit, partial(embeddings.quantized_lookup, bits=bits), shape.dim * bits // 8 + 8, False, shape
            )
            for bits in (8, 4)
            for shape in SHAPES
        },
    ),
]
if embeddings.HAS_FBGEMM:
    COMPARISONS.append(
        Comparison(
            "Lookup and row-wise Adagrad, random shapes",
            {str(shape): partial(with_limit, embeddings.step, 4 * shape.dim, True, shape) for shape in SHAPES},
        )
    )
