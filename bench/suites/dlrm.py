"""A whole DLRM training step, with the tables in memory. hotrow runs eager.

The published models have their papers' layers and one id a bag, but equal tables that are small enough for any machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, assert_close
from bench.suites import embeddings
from bench.suites.dense import torch_interaction
from bench.torch_at_its_best import Forward, Precision, both_ways, in_both_precisions

DENSE_FEATURES = 13


@dataclass(frozen=True)
class Shape:
    dim: int
    bag: int
    bottom: Sequence[int]  # hidden widths
    top: Sequence[int]
    tables: int = 26
    rows: int = 200_000
    batch: int = 2048


ONE_ID = Shape(dim=16, bag=1, bottom=(512, 256, 64), top=(512, 256))
TWENTY_IDS = Shape(dim=64, bag=20, bottom=(512, 256), top=(512, 256))


def _layers(widths: Sequence[int], ours: bool) -> list[torch.nn.Module]:
    if ours:
        return [hr.nn.Linear(*pair, activation="relu") for pair in pairwise(widths)]
    return [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]


def _torch_interaction(x: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    return torch.cat([dense, torch_interaction(torch.cat([dense[:, None], x.to(dense.dtype)], 1))], 1)


class DenseLayers(torch.nn.Module):
    """Everything but the tables, from hotrow's layers or from torch's, with the same initial weights."""

    def __init__(self, shape: Shape, ours: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        pairs = shape.tables * (shape.tables + 1) // 2
        self.bottom = torch.nn.Sequential(*_layers([DENSE_FEATURES, *shape.bottom, shape.dim], ours))
        self.top = torch.nn.Sequential(
            *_layers([pairs + shape.dim, *shape.top], ours),
            (hr.nn.Linear if ours else torch.nn.Linear)(shape.top[-1], 1),
        )
        self.interact = hr.dot_interaction if ours else _torch_interaction
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01, fused=True)

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        bottom = self.bottom(dense)
        logits = self.top(self.interact(pooled.view(len(dense), -1, bottom.shape[1]), dense=bottom))[:, 0]
        return F.binary_cross_entropy_with_logits(logits, labels), logits

    def step(
        self, dense: torch.Tensor, pooled: torch.Tensor, labels: torch.Tensor, forward: Forward | None = None
    ) -> torch.Tensor:
        """Forward, backward (into `pooled` too) and the dense update. Returns the logits."""
        loss, logits = (forward or self.forward)(dense, pooled, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits


def step(shape: Shape, precision: Precision) -> Case:
    tables = embeddings.Shape(shape.tables, shape.rows, shape.dim, shape.batch, shape.bag)
    module = tables.module(hr.RowwiseAdagrad(embeddings.LR))
    fbgemm = embeddings.fbgemm_tables(tables, module)
    our_layers, torch_layers = DenseLayers(shape, ours=True), DenseLayers(shape, ours=False)
    dense, labels = torch.randn(shape.batch, DENSE_FEATURES), torch.rand(shape.batch).round()
    inputs, our_forward = tables.inputs(), precision.applied_to(our_layers.forward)

    def ours(ids: embeddings.Ids) -> torch.Tensor:
        logits = our_layers.step(dense, module(hr.Batch(*ids)), labels, our_forward)
        module.optimizer.step()
        return logits

    def theirs(forward: Forward, ids: embeddings.Ids) -> torch.Tensor:
        return torch_layers.step(dense, fbgemm(*ids), labels, forward)

    peers = both_ways("FBGEMM and torch", torch_layers.forward, precision, lambda forward: partial(theirs, forward))

    def check() -> None:
        eager, compiled = peers.values()  # they train the same weights
        assert_close(ours(inputs[0]), compiled(inputs[0]), precision.tolerance)
        # The second step sees the first one's updates. Adagrad's first update magnifies bfloat16's roundings so much
        # that torch itself then differs from float32 by up to a fifth.
        if not precision.autocasts:
            assert_close(ours(inputs[0]), eager(inputs[0]), 1e-2)

    return Case(inputs, ours, peers, check=check)


PUBLISHED = {
    "Criteo Kaggle, dim 16": ONE_ID,
    "Criteo Terabyte, dim 64": Shape(64, 1, (512, 256), (512, 512, 256)),
    "MLPerf, dim 128": Shape(128, 1, (512, 256), (1024, 1024, 512, 256), rows=100_000),
}
OTHERS = {
    "dim 64, 20 ids a bag": TWENTY_IDS,
    "dim 32, 8 tables, batch 256": Shape(32, 5, (128,), (256, 64), tables=8, batch=256),
}
COMPARISONS = [
    comparison
    for title, shapes in (("DLRM as published", PUBLISHED), ("DLRM in other shapes", OTHERS))
    for comparison in in_both_precisions(
        f"{title}, training step, hotrow eager", {label: partial(step, shape) for label, shape in shapes.items()}
    )
]
