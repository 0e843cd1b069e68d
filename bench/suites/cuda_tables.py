"""The tables on a GPU against `nn.EmbeddingBag(sparse=True)`, and the bounds check against a copy.

Every contender starts from the same CUDA ids and offsets, so hotrow's times include making and checking its `Batch`.
"""

import dataclasses
import gc
from functools import partial
from typing import Any

import torch

import hotrow as hr
from bench.cuda import cuda_case, find_device, scaled
from bench.harness import Case, Comparison, assert_close
from bench.suites.embeddings import LR, Ids, Shape

DEVICE = find_device()
SHAPES = [
    Shape(26, 500_000, 64, 2048, 1, zipf=1.1),
    Shape(26, 500_000, 128, 16_384, 1),
    Shape(26, 500_000, 64, 8192, 10, zipf=1.1, ragged=True),
    Shape(26, 500_000, 16, 8192, 10, hot_share=0.8),
]
OPTIMIZERS: dict[str, Any] = {
    "SGD": (hr.SGD(LR), partial(torch.optim.SGD, lr=LR)),
    "Adagrad": (hr.Adagrad(LR, eps=1), partial(torch.optim.Adagrad, lr=LR, eps=1)),
}


def step_case(shape: Shape, optimizer: str) -> Case:
    gc.collect()  # two cases do not fit on the GPU together
    shape = dataclasses.replace(shape, rows=scaled(shape.rows), batch=scaled(shape.batch))
    our_optimizer, their_optimizer = OPTIMIZERS[optimizer]
    tables = [hr.Table(f"t{number}", shape.rows, shape.dim) for number in range(shape.tables)]
    emb = hr.nn.Embeddings(tables, our_optimizer, device="cuda")
    every_id = torch.arange(shape.rows, device=DEVICE)
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(emb.read_rows(table, every_id), freeze=False, mode="sum", sparse=True)
        for table in tables
    ]
    stepper = their_optimizer([bag.weight for bag in bags])
    grad = torch.randn(shape.batch, shape.tables * shape.dim, device=DEVICE)

    def prepared(drawn: Ids) -> Any:
        """Whole for hotrow, and cut by table beforehand for torch."""
        ids, offsets = (each.to(DEVICE) for each in drawn)
        bounds, starts = drawn[1][:: shape.batch].tolist(), offsets[:-1].view(shape.tables, shape.batch)
        return (ids, offsets), [(ids[bounds[t] : bounds[t + 1]], starts[t] - bounds[t]) for t in range(shape.tables)]

    def ours(given: Any) -> None:
        emb(hr.Batch(*given[0])).backward(grad)
        emb.optimizer.step()

    def theirs(given: Any) -> None:
        torch.cat([bag(*part) for bag, part in zip(bags, given[1], strict=True)], 1).backward(grad)
        stepper.step()
        stepper.zero_grad()

    def check() -> None:
        ours(inputs[0])
        theirs(inputs[0])
        assert_close(emb.read_rows(tables[-1], every_id), bags[-1].weight, 1e-3)

    inputs = [prepared(shape.draw()) for _ in range(4)]
    return cuda_case(inputs, ours, {"EmbeddingBag": theirs}, check=check)


def bounds_case(tables: int, bag: int, dtype: torch.dtype) -> Case:
    bags = max(scaled(100_000_000) // (tables * bag), 1) * tables
    ids = torch.randint(1_000_000, (bags * bag,), dtype=dtype, device=DEVICE)
    offsets = torch.arange(bags + 1, dtype=dtype, device=DEVICE) * bag
    rows = torch.full((tables,), 1_000_000, device=DEVICE)

    def theirs(ids: torch.Tensor) -> int:
        by_table = ids.view(tables, -1)
        return int(((by_table < -1) | (by_table >= rows[:, None])).sum() + (offsets.diff() < 0).sum())

    ours = partial(hr.bounds_check_indices, rows, offsets=offsets)
    return cuda_case([ids], ours, {"torch": theirs}, ids.nbytes + offsets.nbytes)


_STEPS = Comparison(
    "CUDA lookup and update (tables x rows x dim, batch x bag)",
    {f"{shape} {name}": partial(step_case, shape, name) for name in OPTIMIZERS for shape in SHAPES},
)
_BOUNDS = Comparison(
    "CUDA bounds check of 100M ids (tables, bag)",
    {
        f"{tables} {bag} {name}": partial(bounds_case, tables, bag, getattr(torch, name))
        for tables, bag in ((26, 20), (26, 1), (2000, 50))
        for name in ("int64", "int32")
    },
)
COMPARISONS = [_STEPS, _BOUNDS] if DEVICE else []
