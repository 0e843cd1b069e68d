"""A whole DLRM training step, with the tables in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

import hotrow as hr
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

    def step(self, dense: torch.Tensor, pooled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Forward, backward (into `pooled` too) and the dense update. Returns the logits."""
        bottom = self.bottom(dense)
        features = torch.cat([bottom, pooled], 1).view(len(dense), -1, bottom.shape[1])
        logits = self.top(torch.cat([bottom, self.interact(features)], 1))[:, 0]
        F.binary_cross_entropy_with_logits(logits, labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits
