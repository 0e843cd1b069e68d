"""The jagged operators against FBGEMM, or against torch where FBGEMM has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import fbgemm_gpu  # noqa: F401 (registers the operators)
import torch

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, rotation

fbgemm = torch.ops.fbgemm

# B, L, D, and whether one sequence has most of the rows; otherwise the lengths are uniform up to L.
SHAPES = [
    (4096, 100, 1, False),
    (256, 200, 64, False),
    (512, 200, 128, False),
    (32, 50, 16, False),
    (16384, 8, 1, False),
    (2048, 30, 3, False),
    (128, 200, 50, False),
    (1024, 400, 50, False),
    (8, 20000, 32, True),
]


@dataclass
class Inputs:
    values: torch.Tensor
    dense: torch.Tensor
    lengths: torch.Tensor
    offsets: torch.Tensor
    indices: torch.Tensor
    max_length: int


@dataclass
class Operation:
    ours: Callable[[Inputs], torch.Tensor]
    theirs: Callable[[Inputs], torch.Tensor]
    operands: Sequence[str]
    # How many times it reads or writes the values, and the padded form.
    jagged_passes: int
    dense_passes: int = 0
    peer: str = "FBGEMM"


OPERATIONS = {
    "to_padded": Operation(
        lambda a: hr.jagged_to_padded_dense(a.values, a.offsets, a.max_length),
        lambda a: fbgemm.jagged_to_padded_dense(a.values, [a.offsets], [a.max_length], 0.0),
        ["values"],
        jagged_passes=1,
        dense_passes=1,
    ),
    "to_jagged": Operation(
        lambda a: hr.dense_to_jagged(a.dense, a.offsets),
        lambda a: fbgemm.dense_to_jagged(a.dense, [a.offsets], a.values.shape[0])[0],
        ["dense"],
        jagged_passes=2,
    ),
    "softmax": Operation(
        lambda a: hr.jagged_softmax(a.values, a.offsets),
        lambda a: fbgemm.jagged_softmax(a.values, a.offsets, a.max_length)[0],
        ["values"],
        jagged_passes=2,
    ),
    "add": Operation(
        lambda a: hr.jagged_dense_add(a.values, a.offsets, a.dense),
        lambda a: fbgemm.jagged_dense_elementwise_add_jagged_output(a.values, [a.offsets], a.dense)[0],
        ["values", "dense"],
        jagged_passes=3,
    ),
    "mul": Operation(
        lambda a: hr.jagged_dense_mul(a.values, a.offsets, a.dense),
        lambda a: fbgemm.jagged_dense_elementwise_mul(a.values, [a.offsets], a.dense)[0],
        ["values", "dense"],
        jagged_passes=3,
    ),
    "index_select": Operation(
        lambda a: hr.jagged_index_select(a.values, a.offsets, a.indices)[0],
        lambda a: fbgemm.jagged_index_select(a.values, a.lengths, a.indices)[0],
        ["values"],
        jagged_passes=2,
    ),
}


def _segment_reduce(mode: str, inputs: Inputs) -> torch.Tensor:
    """The values are positive, so an initial 0 changes only what an empty sequence gives."""
    return torch.segment_reduce(inputs.values, mode, offsets=inputs.offsets, initial=0, unsafe=True)


REDUCTIONS = {
    **{
        mode: Operation(
            partial(lambda mode, a: hr.jagged_reduce(a.values, a.offsets, mode), mode),
            partial(_segment_reduce, mode),
            ["values"],
            jagged_passes=1,
            peer="torch",
        )
        for mode in ("sum", "max")
    },
    "repeat": Operation(
        lambda a: hr.jagged_repeat(a.dense[:, 0], a.offsets),
        lambda a: a.dense[:, 0].repeat_interleave(a.lengths, 0, output_size=a.values.shape[0]),
        ["dense"],
        jagged_passes=1,
        peer="torch",
    ),
}


def case(operation: Operation, batch: int, length: int, dim: int, skewed: bool, backward: bool) -> Case:
    drawn = torch.randint((length // 100 if skewed else length) + 1, (batch,))
    drawn[0] = length
    total = int(drawn.sum())

    def make() -> Inputs:
        # Every input has its own order of lengths, or the processor would learn the branches.
        lengths = drawn[torch.randperm(batch)]
        values = torch.rand(total, dim, requires_grad=backward)
        dense = (torch.rand if "dense" in operation.operands else torch.empty)(
            batch, length, dim, requires_grad=backward
        )
        return Inputs(values, dense, lengths, hr.lengths_to_offsets(lengths), torch.randperm(batch), length)

    inputs = rotation(make, 4 * total * dim * len(operation.operands))
    grad = torch.randn_like(operation.ours(inputs[0]))

    def call(function: Callable[[Inputs], torch.Tensor], each: Inputs) -> Any:
        out = function(each)
        return torch.autograd.grad(out, [getattr(each, name) for name in operation.operands], grad) if backward else out

    return Case(
        inputs,
        partial(call, operation.ours),
        {operation.peer: partial(call, operation.theirs)},
        limit=None if backward else limits.COPY,
        work=4 * dim * (operation.jagged_passes * total + operation.dense_passes * batch * length),
    )


def comparison(title: str, names: Sequence[str], backward: bool = False) -> Comparison:
    cases = {
        f"{name} {batch}x{length}x{dim}{' skewed' * skewed}": partial(
            case, (OPERATIONS | REDUCTIONS)[name], batch, length, dim, skewed, backward
        )
        for name in names
        for batch, length, dim, skewed in SHAPES
        if not (backward and batch * length * dim > 4 << 20)  # FBGEMM takes long over the gradients of the large ones
    }
    return Comparison(f"{title} (B x L x D)", cases)


COMPARISONS = [
    comparison("To and from padded form", ["to_padded", "to_jagged"]),
    comparison("Jagged softmax", ["softmax"]),
    comparison("Jagged elementwise and selection", ["add", "mul", "index_select"]),
    comparison("Jagged reductions and repeats", list(REDUCTIONS)),
    comparison("Jagged operators with backward", list(OPERATIONS), backward=True),
]
