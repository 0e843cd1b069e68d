"""A whole training step of HSTU, SASRec and BERT4Rec, against the same models padded in plain PyTorch.

The peers get their batch padded, and compute the loss for real rows only. The number of those varies, and matrix
products take most of the loss's time, so the compiled peer compiles its encoder alone. hotrow runs eager.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import hotrow as hr
from bench.bert4rec import MASKED, BERT4Rec, PaddedBERT4Rec
from bench.harness import Case, Contender, assert_close
from bench.torch_at_its_best import FLOAT32, Forward, Precision, both_ways, in_both_precisions, warm_up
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


def padded_loss(model: Padded, encode: Forward, sample: Sample) -> torch.Tensor:
    states, items = model.states_and_items(encode(sample.padded).flatten(0, 1).index_select(0, sample.padded_rows))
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


class Shape(NamedTuple):
    batch: int
    longest: int
    dim: int
    heads: int
    layers: int
    items: int


class Twins:
    """One model as jagged and as padded, with the same first weights, and the samples that both train on."""

    def __init__(self, name: str, shape: Shape, precision: Precision) -> None:
        jagged_kind, padded_kind, dropout = MODELS[name]
        settings = Settings(shape.dim, shape.layers, shape.heads, shape.longest, dropout)
        self.jagged, self.precision = jagged_kind(shape.items, settings).to(torch.get_default_device()), precision
        self.padded = padded_kind(self.jagged)
        self.samples = [make_sample(name, shape.batch, shape.longest, shape.items) for _ in range(4)]
        self.our_adam = hr.nn.attach_tables(torch.optim.Adam(self.jagged.parameters(), fused=True), self.jagged)
        self.their_adam = torch.optim.Adam(self.padded.weights.values(), fused=True)

    def our_loss(self) -> Forward:
        return self.precision.applied_to(partial(our_loss, self.jagged))

    def their_loss(self, encode: Forward) -> Forward:
        return self.precision.applied_to(partial(padded_loss, self.padded, encode))

    @torch.no_grad()
    def check_without_dropout(self) -> None:
        self.padded.training = self.jagged.eval().training
        losses = [loss_of(self.samples[0]) for loss_of in (self.our_loss(), self.their_loss(self.padded.encode))]
        assert_close(*losses, self.precision.tolerance)
        self.padded.training = self.jagged.train().training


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
    """For the GPU's suite. `wrap` may compile both sides' losses."""
    twins = Twins(name, Shape(batch, longest, dim, heads, layers, items), FLOAT32)
    peers = {"padded torch": partial(train, wrap(twins.their_loss(twins.padded.encode)), twins.their_adam)}
    ours = partial(train, wrap(twins.our_loss()), twins.our_adam)
    return Case(twins.samples, ours, peers, check=twins.check_without_dropout)


def against_torch_at_its_best(name: str, shape: Shape, precision: Precision) -> Case:
    twins = Twins(name, shape, precision)

    def step_with(encode: Forward) -> Contender:
        return partial(train, twins.their_loss(encode), twins.their_adam)

    def check() -> None:
        twins.check_without_dropout()
        warm_up(case, twins.samples[:1])

    peers = both_ways("padded torch", twins.padded.encode, precision, step_with)
    case = Case(twins.samples, partial(train, twins.our_loss(), twins.our_adam), peers, check=check)
    return case


# As each paper has it for MovieLens-1M. Each further shape would take a minute to compile.
PUBLISHED = {
    "HSTU": Shape(128, 200, 50, 1, 2, 3700),
    "SASRec": Shape(128, 200, 50, 1, 2, 3700),
    "BERT4Rec": Shape(256, 200, 64, 2, 2, 3700),
}
COMPARISONS = in_both_precisions(
    "A sequence model's step, hotrow eager",
    {
        f"{name}, {shape.batch} x {shape.longest}, dim {shape.dim}": partial(against_torch_at_its_best, name, shape)
        for name, shape in PUBLISHED.items()
    },
)
