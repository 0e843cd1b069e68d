"""The CUDA launch plan of LayerNorm, RMSNorm and softmax. The GPU back end launches from it, but it needs no GPU."""

import operator
from dataclasses import dataclass

from hotrow.arrays import FLOAT_DTYPES
from hotrow.launch.launch_plans import plan_rows

__all__ = ["plan_reduction"]

_MOST_ELEMENTS = 2**37  # the grid of any more might not fit its axis


@dataclass(frozen=True)
class ReductionPlan:
    """Pairs are (along a row, over rows). The fields may change between releases."""

    vector_width: int  # elements in one access
    persistent_batch: int  # vectors that a thread holds
    block: tuple[int, int]
    grid: tuple[int, int]  # launched as one axis; with parameters, the backward pass loops over its rows
    cluster: int  # 1, or `grid[0]` if the blocks of a row run together as a thread block cluster

    @property
    def persistent(self) -> bool:
        """Whether a row stays in registers. Otherwise it is cut into `grid[0]` slices, and read twice."""
        return self.grid[0] == self.cluster


def plan_reduction(
    rows: int,
    cols: int,
    dtype: object = "float32",
    *,
    backward: bool = False,
    with_parameters: bool = False,
    aligned: bool = True,
    multiprocessors: int = 132,
    warp_size: int = 32,
    max_block_threads: int = 1024,
    registers: int = 65536,
    max_cluster_blocks: int = 8,
) -> ReductionPlan:
    """Returns how the CUDA kernel of a norm or a softmax would be launched on an array `[rows, cols]`.

    The plan is for inspection, and needs no GPU. Its fields, such as `block`, `grid` and `vector_width`, may change
    between releases. The arguments from `multiprocessors` on are the GPU's limits, by default an H100's.

    Args:
        backward: Plans the backward pass.
        with_parameters: The backward pass also sums the gradients of a weight and a bias.
        aligned: Every array starts on a multiple of 16 bytes.
        registers: How many registers one multiprocessor has.
        max_cluster_blocks: The most blocks in a thread block cluster. Pass 1 for a GPU without clusters.
    """
    rows, cols = operator.index(rows), operator.index(cols)
    name = str(dtype).removeprefix("torch.")
    if name not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    if not all(0 <= size <= _MOST_ELEMENTS for size in (rows, cols, rows * cols)):
        raise ValueError(f"rows, cols and their product must be from 0 to 2**37, not {rows} and {cols}")
    if operator.index(warp_size) not in (32, 64):
        raise ValueError(f"warp_size must be 32 or 64, not {warp_size}")
    for limit, value, least in (
        ("multiprocessors", multiprocessors, 1),
        ("max_block_threads", max_block_threads, 128),
        ("registers", registers, 16384),
        ("max_cluster_blocks", max_cluster_blocks, 1),
    ):
        if not least <= operator.index(value) <= 2**24:
            raise ValueError(f"{limit} must be from {least} to 2**24, not {value}")
    limits = multiprocessors, warp_size, max_block_threads, registers, max_cluster_blocks
    width, batch, along, down, slices, row_blocks, cluster = plan_rows(
        rows, cols, 4 if name == "float32" else 2, aligned, backward, backward and with_parameters, *limits
    )
    return ReductionPlan(width, batch, (along, down), (slices, row_blocks), cluster)
