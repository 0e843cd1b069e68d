"""`top_k` against Faiss and our bare GEMM, and the losses over items against torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, assert_close

EXCLUDED = 50
# Items, dim, queries and k.
SEARCHES = [
    (1_000_000, 64, 1, 10),
    (1_000_000, 64, 64, 10),
    (1_000_000, 64, 1024, 10),
    (200_000, 128, 8, 100),
    (55_000, 50, 256, 20),
    (300_000, 96, 500, 100),
    (12_000, 64, 1024, 100),
]
# Rows, items and dim.
LOSSES = [
    (4096, 12_000, 64),
    (4096, 100_000, 64),
    (256, 1_000_000, 64),
    (6400, 3_700, 50),
    (512, 55_000, 128),
    (1500, 30_000, 32),
]
# Rows, items, dim and ids in a row.
GATHERS = [(4096, 12_000, 64, 128), (8192, 3_700, 50, 129), (2048, 200_000, 128, 32)]
CHUNK_SIZES = (64, 128, 256, 512)
MOST_LOGITS = 1 << 28  # that a peer may hold at once


def searcher(items: torch.Tensor, dtype: str, queries: int, k: int) -> tuple[Any, np.ndarray, Callable[..., Any]]:
    """The items in that dtype, each query's exclusions, and our search."""
    plain = getattr(torch, dtype.removeprefix("plain ")) if dtype.startswith("plain ") else None
    stored = items.to(plain) if plain else hr.pack_weight(items, dtype)
    excluded = torch.randint(len(items), (queries, EXCLUDED))
    exclude = excluded.flatten(), torch.arange(queries + 1) * EXCLUDED
    return stored, excluded.numpy(), lambda x: hr.top_k(x, stored, k, exclude=exclude)


def faiss_case(count: int, dim: int, queries: int, k: int, dtype: str) -> Case:
    items, inputs = torch.randn(count, dim), list(torch.randn(4, queries, dim))
    _, excluded, ours = searcher(items, dtype, queries, k)
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(dim)
    index.add(items.numpy())

    def theirs(x: torch.Tensor) -> Any:
        """Faiss has no exclusions by query, so it finds that many more. Dropping them is not timed."""
        return index.search(x.numpy(), k + EXCLUDED)

    def check() -> None:
        kept = [scores[~np.isin(ids, bag)][:k] for scores, ids, bag in zip(*theirs(inputs[0]), excluded, strict=True)]
        assert_close(ours(inputs[0])[0], np.stack(kept), 0.02 if dtype == "int8" else 1e-5)

    return Case(inputs, ours, {"Faiss": theirs}, check=check)


def gemm_case(count: int, dim: int, queries: int, k: int, dtype: str) -> Case:
    stored, _, ours = searcher(torch.randn(count, dim), dtype, queries, k)
    inputs = list(torch.randn(4, queries, dim).to(stored.dtype if torch.is_tensor(stored) else torch.float32))

    def products(x: torch.Tensor) -> None:
        for rows in x.split(MOST_LOGITS // count):  # a larger result would be on fresh pages in every call
            hr.linear(rows, stored)

    def check() -> None:
        assert_close(ours(inputs[0])[0][0, 0], hr.linear(inputs[0][:1], stored).max(), 0.02)

    return Case(inputs, ours, {"bare GEMM": products}, check=check)


def with_gradients(function: Callable[..., Any], weight: torch.Tensor, ids: torch.Tensor, x: torch.Tensor) -> Any:
    out = function(x, weight, ids)
    return out, *torch.autograd.grad(out, (x, weight), torch.ones_like(out))


def training_case(rows: int, count: int, dim: int, ids: torch.Tensor, ours: Any, peers: dict[str, Any]) -> Case:
    weight = (torch.randn(count, dim) / dim**0.5).requires_grad_()
    return Case(
        [torch.randn(rows, dim, requires_grad=True) for _ in range(2)],
        partial(with_gradients, ours, weight, ids),
        {name: partial(with_gradients, peer, weight, ids) for name, peer in peers.items()},
    )


def loss_case(rows: int, count: int, dim: int) -> Case:
    peers = {
        f"torch by {size}": partial(
            F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size)
        )
        for size in CHUNK_SIZES
        if size * count <= MOST_LOGITS
    }
    return training_case(rows, count, dim, torch.randint(count, (rows,)), hr.linear_cross_entropy, peers)


def gather_case(rows: int, count: int, dim: int, k: int) -> Case:
    peers = {"torch": lambda x, weight, ids: torch.bmm(F.embedding(ids, weight), x[..., None])[..., 0]}
    return training_case(rows, count, dim, torch.randint(count, (rows, k)), hr.gather_dot, peers)


def labelled(case: Callable[..., Case], shapes: list[Any], *options: str) -> dict[str, Callable[[], Case]]:
    return {"x".join(map(str, shape)): partial(case, *shape, *options) for shape in shapes}


COMPARISONS = [
    *(
        Comparison(f"top_k, {dtype}, and Faiss (items x dim x queries x k)", labelled(faiss_case, SEARCHES, dtype))
        for dtype in ("plain float32", "float32", "int8")
    ),
    *(
        Comparison(
            f"top_k, {dtype}, and its GEMM (items x dim x queries x k)",
            labelled(gemm_case, SEARCHES, dtype),
            ranked=False,
        )
        for dtype in ("plain float32", "plain bfloat16", "plain float16", "float32", "bfloat16", "int8")
    ),
    Comparison("linear_cross_entropy with gradients (rows x items x dim)", labelled(loss_case, LOSSES)),
    Comparison("gather_dot with gradients (rows x items x dim x ids)", labelled(gather_case, GATHERS)),
]
