"""A whole training step of HSTU, SASRec and BERT4Rec, against the same models padded in plain PyTorch.

The peers get their batch padded, and compute the loss for real rows only.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.bert4rec import MASKED, BERT4Rec, PaddedBERT4Rec
from bench.harness import Case, Comparison, assert_close
from hotrow.examples.histories import Steps
from hotrow.examples.sequence_models import HSTU, NextItemModel, SASRec, Settings
from tests.examples.padded_models import Padded, PaddedHSTU, PaddedSASRec, pad

FILL = 0.3  # of the padded batch, with log-normal lengths
NEGATIVES = 128  # for each event, in HSTU's loss
CHUNK = 512  # rows whose logits torch holds at once, on the CPU


class Sample(NamedTuple):
    steps: Steps
    padded: Steps
    rows: torch.Tensor  # those that have a loss
    padded_rows: torch.Tensor
    targets: torch.Tensor  # of those rows; for HSTU, each is followed by its negatives


def make_sample(name: str, batch: int, longest: int, items: int) -> Sample:
    lengths = torch.empty(batch).log_normal_(0, 0.8)
    lengths = (lengths / lengths.mean() * FILL * longest).long().clamp(1, longest)
    lengths[0] = longest
    total = int(lengths.sum())
    ids, times = torch.randint(items, (total + 1,)), torch.empty(total + 1).log_normal_(6, 3).long().cumsum(0)
    steps = Steps(ids[:-1], times[:-1], ids[1:], times[1:], hr.lengths_to_offsets(lengths))
    rows = (torch.rand(total) < (MASKED if name == "BERT4Rec" else 1)).nonzero()[:, 0]
    targets, padded = steps.targets[rows], pad(steps)
    if name == "HSTU":
        targets = torch.cat([targets[:, None], torch.randint(items, (total, NEGATIVES))], 1)
    return Sample(steps, padded, rows, padded.offsets.flatten().nonzero()[rows, 0], targets)


def first_is_right(logits: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))


def our_loss(model: NextItemModel, sample: Sample) -> torch.Tensor:
    states = model(sample.steps)
    if isinstance(model, HSTU):
        return first_is_right(hr.gather_dot(states * model.scale, model.item_vectors(), sample.targets))
    if isinstance(model, BERT4Rec):
        return model.loss(model.head(states.index_select(0, sample.rows)), sample.targets, bias=model.item_bias)
    return model.loss(states, sample.targets)


def padded_loss(model: Padded, sample: Sample) -> torch.Tensor:
    states, items = model.states_and_items(
        model.encode(sample.padded).flatten(0, 1).index_select(0, sample.padded_rows)
    )
    chunk = CHUNK if states.is_cpu else 128 * CHUNK
    chunks = zip(states.split(chunk), sample.targets.split(chunk), strict=True)
    if isinstance(model, PaddedHSTU):
        if len(items) < 32 * NEGATIVES:  # it is faster to score all items than to copy the chosen ones
            return first_is_right(torch.cat([F.linear(x, items).gather(1, ids) for x, ids in chunks]))
        return first_is_right(torch.cat([(F.embedding(ids, items) @ x[:, :, None])[:, :, 0] for x, ids in chunks]))
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    return F.linear_cross_entropy(
        states, items, sample.targets, linear_bias=model.weights.get("item_bias"), options=options
    )


def train(loss_of: Callable[[Sample], torch.Tensor], optimizer: torch.optim.Optimizer, sample: Sample) -> None:
    loss_of(sample).backward()
    optimizer.step()
    optimizer.zero_grad()


MODELS = {
    "HSTU": (HSTU, PaddedHSTU, 0.2),
    "SASRec": (SASRec, PaddedSASRec, 0.1),
    "BERT4Rec": (BERT4Rec, PaddedBERT4Rec, 0.1),
}


def step(
    name: str,
    batch: int,
    longest: int,
    dim: int,
    heads: int,
    layers: int,
    items: int,
    wrap: Callable[..., Any] = partial,
) -> Case:
    """`wrap` may compile both sides' losses."""
    jagged_kind, padded_kind, dropout = MODELS[name]
    device = torch.get_default_device()
    settings = Settings(dim, layers, heads, longest, dropout)
    model = jagged_kind(items, settings).to(device)
    padded, samples = padded_kind(model), [make_sample(name, batch, longest, items) for _ in range(4)]
    ours, theirs = partial(our_loss, model), partial(padded_loss, padded)

    @torch.no_grad()
    def check_without_dropout() -> None:
        padded.training = model.eval().training
        assert_close(ours(samples[0]), theirs(samples[0]), 1e-4)
        padded.training = model.train().training

    adam = hr.nn.attach_tables(torch.optim.Adam(model.parameters(), fused=True), model)
    peers = {"padded torch": partial(train, wrap(theirs), torch.optim.Adam(padded.weights.values(), fused=True))}
    return Case(samples, partial(train, wrap(ours), adam), peers, check=check_without_dropout)


# Batch, longest, dim, heads, layers, items
SHAPES = {
    "HSTU": [
        (128, 200, 50, 1, 2, 3700),
        (128, 200, 50, 2, 8, 3700),
        (16, 1024, 128, 4, 2, 27_000),
        (128, 50, 64, 2, 2, 12_000),
    ],
    "SASRec": [(128, 200, 64, 1, 2, 3700), (16, 1024, 128, 4, 2, 3700), (128, 50, 64, 1, 2, 12_000)],
    "BERT4Rec": [(128, 200, 64, 2, 2, 3700), (16, 1024, 128, 4, 2, 3700), (128, 50, 64, 2, 2, 12_000)],
}
COMPARISONS = [
    Comparison(
        f"{name} training step (B x L x dim x heads x layers x items)",
        {" x ".join(map(str, shape)): partial(step, name, *shape) for shape in shapes},
    )
    for name, shapes in SHAPES.items()
]
