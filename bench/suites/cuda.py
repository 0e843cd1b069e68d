"""The CUDA kernels against torch's and against a copy, on inputs many times the size of the GPU's cache."""

from functools import partial
from typing import Any
from unittest import mock

import torch

import hotrow as hr
from bench.cuda import cuda_case, find_device, scaled
from bench.harness import Case, Comparison
from bench.suites.normalization import OPERATIONS
from hotrow.gpu import jagged

DEVICE = find_device()
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
ROW_SHAPES = [
    (4096, 256),
    (2_000_000, 64),
    (500_000, 256),
    (131_072, 1024),
    (32_768, 4096),
    (2_000_000, 50),
    (130_000, 1001),
    (16_384, 8192),
    (8192, 16_384),
    (4096, 32_768),
    (2600, 50_257),
    (2048, 65_536),
    (1024, 131_072),
    (512, 262_144),
    (128, 1_048_576),
]
JAGGED_SHAPES = [(256, 200, 64), (1_000_000, 200, 1), (200_000, 100, 5), (16_384, 200, 64), (2048, 1024, 128)]


def rows_case(operation: str, rows: int, cols: int, dtype: torch.dtype, backward: bool) -> Case:
    count, ours, theirs = OPERATIONS[operation]
    random = partial(torch.randn, dtype=dtype, device=DEVICE)
    x, grad = random(scaled(rows), cols, requires_grad=backward), random(scaled(rows), cols)
    parameters = [random(cols, requires_grad=backward) for _ in range(count)]

    def call(function: Any, x: torch.Tensor) -> Any:
        out = function(x, *parameters)
        return torch.autograd.grad(out, [x, *parameters], grad) if backward else out

    tolerance = 1e-4 if dtype == torch.float32 else 0.2 if backward else 0.02
    moved = (5 if backward else 2) * x.nbytes
    return cuda_case([x], partial(call, ours), {"torch": partial(call, theirs)}, moved, tolerance)


class Sequences:
    """Lengths uniform up to `length`, and plain torch's way to and from the padded form."""

    def __init__(self, batch: int, length: int, dim: int, dtype: torch.dtype) -> None:
        lengths = torch.randint(length + 1, (scaled(batch),), device=DEVICE)
        self.length, self.offsets = length, hr.lengths_to_offsets(lengths)
        self.values = torch.randn(int(self.offsets[-1]), dim, dtype=dtype, device=DEVICE)
        self.dense = torch.randn(len(lengths), length, dim, dtype=dtype, device=DEVICE)

    def pad(self, values: torch.Tensor, padding: float = 0.0) -> torch.Tensor:
        return torch.ops.aten._jagged_to_padded_dense_forward(values, [self.offsets], [self.length], padding)

    def unpad(self, dense: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._padded_dense_to_jagged_forward(dense, [self.offsets], len(self.values))


def padded_case(*shape: Any) -> Case:
    given = Sequences(*shape)
    ours = partial(hr.jagged_to_padded_dense, offsets=given.offsets, max_length=given.length)

    def in_small_blocks(values: torch.Tensor) -> Any:
        with mock.patch.object(jagged, "BLOCK_THREADS", 32):
            return ours(values)

    peers = {"torch": given.pad} | ({"32-thread blocks": in_small_blocks} if given.values.shape[1] == 1 else {})
    return cuda_case([given.values], ours, peers, given.values.nbytes + given.dense.nbytes)


def unpadded_case(*shape: Any) -> Case:
    given = Sequences(*shape)
    ours = partial(hr.dense_to_jagged, offsets=given.offsets)
    return cuda_case([given.dense], ours, {"torch": given.unpad}, 2 * given.values.nbytes)


def product_case(*shape: Any) -> Case:
    given = Sequences(*shape)
    ours = partial(hr.jagged_dense_mul, offsets=given.offsets, dense=given.dense)
    peers = {"torch": lambda values: values * given.unpad(given.dense)}
    return cuda_case([given.values], ours, peers, 3 * given.values.nbytes)


def softmax_case(*shape: Any) -> Case:
    given = Sequences(*shape)
    ours = partial(hr.jagged_softmax, offsets=given.offsets)
    peers = {"torch": lambda values: given.unpad(given.pad(values, -1e30).softmax(1))}
    return cuda_case([given.values], ours, peers, 2 * given.values.nbytes, tolerance=0.02)


def reduction_case(*shape: Any) -> Case:
    given = Sequences(*shape)
    ours = partial(hr.jagged_reduce, offsets=given.offsets)
    peers = {"torch": lambda values: given.pad(values).sum(1)}
    return cuda_case([given.values], ours, peers, given.values.nbytes + given.dense[:, 0].nbytes, tolerance=0.02)


_ROWS = [
    Comparison(
        f"CUDA norms and softmax, {title} (rows x cols)",
        {
            f"{operation} {rows}x{cols} {name}": partial(rows_case, operation, rows, cols, dtype, backward)
            for operation in OPERATIONS
            for rows, cols in ROW_SHAPES
            for name, dtype in DTYPES.items()
        },
    )
    for title, backward in (("forward", False), ("with backward", True))
]
_JAGGED = [
    Comparison(
        f"CUDA {title} (B x L x D)",
        {
            f"{'x'.join(map(str, shape))} {name}": partial(case, *shape, dtype)
            for shape in JAGGED_SHAPES
            for name, dtype in DTYPES.items()
        },
        mean_over_each_peer=True,
    )
    for title, case in (
        ("jagged to padded", padded_case),
        ("dense to jagged", unpadded_case),
        ("jagged times dense", product_case),
        ("jagged softmax", softmax_case),
        ("jagged sum", reduction_case),
    )
]
COMPARISONS = _JAGGED + _ROWS if DEVICE else []
