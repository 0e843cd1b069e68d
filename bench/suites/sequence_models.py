"""A whole training step of the next-item example's models, against the same models padded in plain PyTorch."""

from functools import partial
from typing import Any

import torch

import hotrow as hr
from bench.harness import Case, Comparison
from hotrow.examples.sequence_models import NextItemModel
from tests.examples import padded_models

ITEMS = 3700
FILL = 0.3  # of the padded batch, with log-normal lengths


def step(kind: str, batch: int, longest: int, dim: int, heads: int, layers: int, candidates: int) -> Case:
    """The softmax runs over `candidates` items, on real rows only for both. The peer's batch comes padded."""

    def make() -> dict[str, Any]:
        lengths = torch.empty(batch).log_normal_(0, 0.8)
        lengths = (lengths / lengths.mean() * FILL * longest).long().clamp(1, longest)
        lengths[0] = longest
        offsets, negatives = hr.lengths_to_offsets(lengths), torch.randperm(ITEMS)[:candidates]
        items = torch.randint(ITEMS, (int(offsets[-1]),))
        targets = negatives[torch.randint(candidates, items.shape)]
        return {"jagged": (items, offsets), "padded": padded_models.pad(items, offsets), "loss": (targets, negatives)}

    model = NextItemModel(kind, ITEMS, dim, layers, heads, longest, dropout=0.0).to(torch.get_default_device())
    weights = padded_models.weights_of(model)

    def train(loss: torch.Tensor, *optimizers: torch.optim.Optimizer) -> torch.Tensor:
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        return loss

    adam, padded_adam = (torch.optim.Adam(each, fused=True) for each in (model.parameters(), weights.values()))

    def ours(item: dict[str, Any]) -> torch.Tensor:
        return train(model.loss(model(*item["jagged"]), *item["loss"]), adam, model.tables.optimizer)

    def padded(item: dict[str, Any]) -> torch.Tensor:
        return train(padded_models.loss(weights, kind, layers, heads, *item["padded"], *item["loss"]), padded_adam)

    return Case([make() for _ in range(4)], ours, {"padded torch": padded})


# Batch, longest, dim, heads, layers, candidates
SHAPES = [(128, 200, 50, 1, 2, 128), (128, 200, 50, 2, 8, 128), (16, 1024, 128, 4, 2, 512), (64, 50, 64, 2, 2, 1024)]


def _cases(kind: str, shapes: list[tuple[int, ...]]) -> dict[str, Any]:
    return {" x ".join(map(str, shape)): partial(step, kind, *shape) for shape in shapes}


COMPARISONS = [
    Comparison("HSTU training step (B x L x dim x heads x layers x softmax)", _cases("hstu", SHAPES)),
    Comparison("SASRec training step", _cases("sasrec", SHAPES[:1])),
]
