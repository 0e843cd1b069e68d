"""A whole DLRM training step, with the tables in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.harness import Case, Comparison, assert_close
from bench.suites import embeddings
from bench.suites.dense import torch_interaction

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
        self.interact: Callable[[torch.Tensor], torch.Tensor] = hr.dot_interaction if ours else torch_interaction
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        bottom = self.bottom(dense)
        features = torch.cat([bottom, pooled], 1).view(len(dense), -1, bottom.shape[1])
        logits = self.top(torch.cat([bottom, self.interact(features)], 1))[:, 0]
        return F.binary_cross_entropy_with_logits(logits, labels), logits

    def step(self, dense: torch.Tensor, pooled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Forward, backward (into `pooled` too) and the dense update. Returns the logits."""
        loss, logits = self.forward(dense, pooled, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits


def step(shape: Shape) -> Case:
    tables = embeddings.Shape(shape.tables, shape.rows, shape.dim, shape.batch, shape.bag)
    module = tables.module(hr.RowwiseAdagrad(embeddings.LR))
    fbgemm = embeddings.fbgemm_tables(tables, module)
    our_layers, torch_layers = DenseLayers(shape, ours=True), DenseLayers(shape, ours=False)
    dense, labels = torch.randn(shape.batch, DENSE_FEATURES), torch.rand(shape.batch).round()
    inputs = tables.inputs()

    def ours(ids: embeddings.Ids) -> torch.Tensor:
        logits = our_layers.step(dense, module(hr.Batch(*ids)), labels)
        module.optimizer.step()
        return logits

    def theirs(ids: embeddings.Ids) -> torch.Tensor:
        return torch_layers.step(dense, fbgemm(*ids), labels)

    def check() -> None:
        for _ in range(2):  # the second step sees the first one's updates
            assert_close(ours(inputs[0]), theirs(inputs[0]), 1e-2)

    return Case(inputs, ours, {"FBGEMM and torch": theirs}, check=check)


SHAPES = {
    "dim 16, one id a bag": ONE_ID,
    "dim 64, 20 ids a bag": TWENTY_IDS,
    "dim 128, 3 ids a bag, wide top": Shape(128, 3, (512, 256), (1024, 1024, 512, 256), rows=50_000, batch=1024),
    "dim 32, 8 tables, batch 256": Shape(32, 5, (128,), (256, 64), tables=8, batch=256),
}
COMPARISONS = [Comparison("DLRM training step", {label: partial(step, shape) for label, shape in SHAPES.items()})]
