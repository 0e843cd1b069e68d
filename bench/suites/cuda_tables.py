"""The tables on a GPU against `nn.EmbeddingBag(sparse=True)`, and the bounds check against a copy.

Every contender starts from the same CUDA ids and offsets, so hotrow's times include making and checking its `Batch`.
"""

import dataclasses
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.cuda import cuda_case, find_device, scaled
from bench.harness import Case, Comparison, assert_close
from bench.suites import dlrm
from bench.suites.embeddings import LR, Ids, Shape

DEVICE = find_device()
SHAPES = [
    Shape(26, 500_000, 64, 2048, 1, zipf=1.1),
    Shape(26, 500_000, 128, 16_384, 1),
    Shape(26, 500_000, 64, 8192, 10, zipf=1.1, ragged=True),
    Shape(26, 500_000, 16, 8192, 10, hot_fraction=0.8),
]
MODELS = {
    "dim 16, one id a bag, batch 2,048": dlrm.ONE_ID,
    "dim 64, 20 ids a bag, batch 2,048": dlrm.TWENTY_IDS,
    "dim 128, 3 ids a bag, batch 16,384": dlrm.Shape(128, 3, (512, 256), (1024, 1024, 512, 256), batch=16_384),
}
LOOKUPS = [
    (Shape(26, 500_000, 16, 8192, 20), "bfloat16"),
    (Shape(26, 500_000, 64, 8192, 20), "bfloat16"),
    (Shape(26, 500_000, 64, 16_384, 1), "bfloat16"),
    (Shape(4, 500_000, 64, 256, 2000, ragged=True), "float32"),
    (Shape(1, 4_000_000, 64, 8, 200_000), "float32"),
]
PIPELINED = 16
OPTIMIZERS: dict[str, Any] = {
    "SGD": (hr.SGD(LR), partial(torch.optim.SGD, lr=LR)),
    "Adagrad": (hr.Adagrad(LR, eps=1), partial(torch.optim.Adagrad, lr=LR, eps=1)),
}


def _scaled(shape: Shape) -> Shape:
    gc.collect()  # two cases do not fit on the GPU together
    return dataclasses.replace(shape, rows=scaled(shape.rows), batch=scaled(shape.batch))


def _tables(shape: Shape, dtype: str = "float32") -> list[hr.Table]:
    return [hr.Table(f"t{number}", shape.rows, shape.dim, dtype=dtype) for number in range(shape.tables)]


class Bags:
    """torch's tables, with the rows of hotrow's."""

    def __init__(self, emb: Any, make_optimizer: Callable[..., torch.optim.Optimizer]) -> None:
        self.every_id = torch.arange(emb.tables[0].rows, device=DEVICE)
        make = partial(torch.nn.EmbeddingBag.from_pretrained, freeze=False, mode="sum", sparse=True)
        self.bags = [make(emb.read_rows(table, self.every_id)) for table in emb.tables]
        self.optimizer = make_optimizer([bag.weight for bag in self.bags])

    def __call__(self, parts: list[Ids]) -> torch.Tensor:
        return torch.cat([bag(*part) for bag, part in zip(self.bags, parts, strict=True)], 1)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


def _draw(shape: Shape) -> tuple[Ids, list[Ids]]:
    """Whole for hotrow, and cut by table beforehand for torch."""
    drawn = shape.draw()
    ids, offsets = (each.to(DEVICE) for each in drawn)
    bounds, starts = drawn[1][:: shape.batch].tolist(), offsets[:-1].view(shape.tables, shape.batch)
    return (ids, offsets), [(ids[bounds[t] : bounds[t + 1]], starts[t] - bounds[t]) for t in range(shape.tables)]


def step_case(shape: Shape, optimizer: str, through_autograd: bool) -> Case:
    shape, (our_optimizer, their_optimizer) = _scaled(shape), OPTIMIZERS[optimizer]
    emb: Any = (hr.nn.Embeddings if through_autograd else hr.Embeddings)(_tables(shape), our_optimizer, device="cuda")
    bags = Bags(emb, their_optimizer)
    grad = torch.randn(shape.batch, shape.tables * shape.dim, device=DEVICE)

    def ours(given: Any) -> None:
        pooled = emb.lookup(batch := hr.Batch(*given[0]))
        if through_autograd:
            pooled.backward(grad)
            emb.optimizer.step()
        else:
            emb.update(batch, grad)

    def theirs(given: Any) -> None:
        bags(given[1]).backward(grad)
        bags.step()

    def check() -> None:
        ours(inputs[0])
        theirs(inputs[0])
        assert_close(emb.read_rows(emb.tables[-1], bags.every_id), bags.bags[-1].weight, 1e-3)

    inputs = [_draw(shape) for _ in range(4)]
    return cuda_case(inputs, ours, {"EmbeddingBag": theirs}, check=check)


def lookup_case(shape: Shape, dtype: str) -> Case:
    """Of a batch that is made and checked already, so that the kernel sets the pace. torch's result is in `dtype`."""
    shape, kind = _scaled(shape), getattr(torch, dtype)
    emb = hr.Embeddings(_tables(shape, dtype), device="cuda")
    weights = [emb.read_rows(table, torch.arange(shape.rows, device=DEVICE)).to(kind) for table in emb.tables]
    inputs = [(hr.Batch(*whole), parts) for whole, parts in (_draw(shape) for _ in range(4))]

    def theirs(given: Any) -> torch.Tensor:
        pairs = zip(given[1], weights, strict=True)
        return torch.cat([F.embedding_bag(ids, weight, offsets, mode="sum") for (ids, offsets), weight in pairs], 1)

    moved = shape.ids * (8 + shape.dim * kind.itemsize) + shape.tables * shape.batch * shape.dim * 4
    tolerance = 1e-3 if dtype == "float32" else 2e-2  # torch sums a long bag in order, and rounds to `dtype`
    return cuda_case(inputs, lambda given: emb.lookup(given[0]), {"embedding_bag": theirs}, moved, tolerance)


def dlrm_case(model: dlrm.Shape, wrap: Callable[..., Any] = partial) -> Case:
    """With SGD, which is by far the fastest of torch's sparse optimizers. `wrap` may compile the dense layers."""
    shape = _scaled(Shape(model.tables, model.rows, model.dim, model.batch, model.bag, zipf=1.1))
    emb = hr.nn.Embeddings(_tables(shape), OPTIMIZERS["SGD"][0], device="cuda")
    bags = Bags(emb, OPTIMIZERS["SGD"][1])
    with torch.device(DEVICE):
        our_layers, torch_layers = dlrm.DenseLayers(model, ours=True), dlrm.DenseLayers(model, ours=False)
        dense, labels = torch.randn(shape.batch, dlrm.DENSE_FEATURES), torch.rand(shape.batch).round()
    for layers in our_layers, torch_layers:
        layers.forward = wrap(layers.forward)  # type: ignore[method-assign]

    def ours(given: Any) -> torch.Tensor:
        logits = our_layers.step(dense, emb(hr.Batch(*given[0])), labels)
        emb.optimizer.step()
        return logits

    def theirs(given: Any) -> torch.Tensor:
        logits = torch_layers.step(dense, bags(given[1]), labels)
        bags.step()
        return logits

    return cuda_case([_draw(shape) for _ in range(4)], ours, {"torch": theirs})


def cached_case(shape: Shape) -> Case:
    """A call is `PIPELINED` steps. The cache holds a fiftieth of the rows, and is full before the timing starts."""
    shape = _scaled(shape)
    size = max(shape.tables * shape.rows * shape.dim * 4 // 50, 1 << 16)
    cached, whole = (
        hr.Embeddings(_tables(shape), hr.SGD(LR), device="cuda", cache_bytes=each) for each in (size, None)
    )
    grad = torch.randn(shape.batch, shape.tables * shape.dim, device=DEVICE)
    inputs = [[[each.to(DEVICE) for each in shape.draw()] for _ in range(PIPELINED)] for _ in range(4)]

    def train(emb: hr.Embeddings, drawn: Any) -> torch.Tensor:
        for batch in emb.pipeline(hr.Batch(*ids) for ids in drawn):
            pooled = emb.lookup(batch)
            emb.update(batch, grad)
        return pooled

    def check() -> None:
        for drawn in inputs:
            assert_close(train(cached, drawn), train(whole, drawn), 0)

    return cuda_case(inputs, partial(train, cached), {"all rows on the GPU": partial(train, whole)}, check=check)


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


_STEPS = [
    Comparison(
        f"CUDA lookup and update, {title} (tables x rows x dim, batch x bag)",
        {f"{shape} {name}": partial(step_case, shape, name, autograd) for name in OPTIMIZERS for shape in SHAPES},
    )
    for title, autograd in (("hr.nn.Embeddings", True), ("hr.Embeddings", False))
]
_LOOKUPS = Comparison(
    "CUDA lookup of narrow rows and of long bags (tables x rows x dim, batch x bag)",
    {f"{shape} {dtype}": partial(lookup_case, shape, dtype) for shape, dtype in LOOKUPS},
)
_BOUNDS = Comparison(
    "CUDA bounds check of 100M ids (tables, bag)",
    {
        f"{tables} {bag} {name}": partial(bounds_case, tables, bag, getattr(torch, name))
        for tables, bag in ((26, 20), (26, 1), (2000, 50))
        for name in ("int64", "int32")
    },
)
_DLRM = Comparison("CUDA DLRM training step", {label: partial(dlrm_case, model) for label, model in MODELS.items()})
_CACHED = Comparison(
    f"CUDA row cache over host memory, {PIPELINED} pipelined steps",
    {str(shape): partial(cached_case, shape) for shape in SHAPES[:1]},
    ranked=False,
)
COMPARISONS = [*_STEPS, _LOOKUPS, _DLRM, _CACHED, _BOUNDS] if DEVICE else []
