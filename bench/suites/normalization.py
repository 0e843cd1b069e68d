"""LayerNorm, RMSNorm and softmax against torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import hotrow as hr
from bench import limits
from bench.harness import Case, Comparison, rotation

SHAPES = [
    (8192, 16, torch.float32),
    (4096, 256, torch.float32),
    (50000, 512, torch.float32),
    (256, 64, torch.float32),
    (30000, 5, torch.float32),
    (7680, 50, torch.float32),
    (1000, 1000, torch.float32),
    (64, 12101, torch.float32),
    (100, 20000, torch.float32),
    (2, 1_000_000, torch.float32),
    (4096, 256, torch.bfloat16),
    (16, 50257, torch.bfloat16),
    (2048, 100, torch.float16),
]

# Each has its number of parameters, our function and torch's.
OPERATIONS: dict[str, tuple[int, Callable[..., Any], Callable[..., Any]]] = {
    "layer_norm": (2, hr.layer_norm, lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)),
    "rms_norm": (1, hr.rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)),
    "softmax": (0, hr.softmax, lambda x: torch.softmax(x, -1)),
}


def case(operation: str, rows: int, cols: int, dtype: torch.dtype, backward: bool) -> Case:
    count, ours, theirs = OPERATIONS[operation]
    parameters = [torch.randn(cols, dtype=dtype, requires_grad=backward) for _ in range(count)]
    grad = torch.randn(rows, cols, dtype=dtype)

    def call(function: Callable[..., Any], x: torch.Tensor) -> Any:
        out = function(x, *parameters)
        return torch.autograd.grad(out, [x, *parameters], grad) if backward else out

    return Case(
        rotation(lambda: torch.randn(rows, cols, dtype=dtype, requires_grad=backward), grad.nbytes),
        partial(call, ours),
        {"torch": partial(call, theirs)},
        # Torch sums the parameters' gradients in their own dtype.
        tolerance=1e-4 if dtype == torch.float32 else 0.2 if backward else 0.02,
        limit=limits.COPY,
        work=(5 if backward else 2) * grad.nbytes,
    )


COMPARISONS = [
    Comparison(
        f"Norms and softmax, {title} (rows x cols)",
        {
            f"{operation} {rows}x{cols} {str(dtype).removeprefix('torch.')}": partial(
                case, operation, rows, cols, dtype, backward
            )
            for operation in OPERATIONS
            for rows, cols, dtype in SHAPES
        },
    )
    for title, backward in (("forward", False), ("with backward", True))
]
