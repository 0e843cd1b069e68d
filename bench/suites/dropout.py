"""Dropout against torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, rotation

P = 0.2
SHAPES = [
    (1024, 64, torch.float32),
    (256, 400, torch.float32),
    (1024, 256, torch.float32),
    (4096, 128, torch.float32),
    (2048, 400, torch.float32),
    (4096, 512, torch.float32),
    (4096, 1024, torch.float32),
    (4096, 256, torch.bfloat16),
    (4096, 256, torch.float16),
]


def case(rows: int, cols: int, dtype: torch.dtype, backward: bool) -> Case:
    grad = torch.randn(rows, cols, dtype=dtype)

    def call(function: Callable[..., Any], x: torch.Tensor) -> Any:
        out = function(x, P)
        return torch.autograd.grad(out, x, grad) if backward else out

    def check() -> None:
        """The masks differ, so only their values and their density can agree."""
        ours, theirs = hr.dropout(torch.ones_like(grad), P), F.dropout(torch.ones_like(grad), P)
        assert ours.max() == theirs.max() and abs(ours.float().mean() - theirs.float().mean()) < 0.02

    return Case(
        rotation(lambda: torch.randn(rows, cols, dtype=dtype, requires_grad=backward), grad.nbytes),
        partial(call, hr.dropout),
        {"torch": partial(call, F.dropout)},
        check=check,
        limit=limits.COPY,
        work=(4 if backward else 2) * grad.nbytes,
    )


COMPARISONS = [
    Comparison(
        f"Dropout, {title} (rows x cols)",
        {
            f"{rows}x{cols} {str(dtype).removeprefix('torch.')}": partial(case, rows, cols, dtype, backward)
            for rows, cols, dtype in SHAPES
        },
    )
    for title, backward in (("forward", False), ("with backward", True))
]
