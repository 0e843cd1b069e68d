"""Tables on disk and streams of Zipf ids, for the benchmarks of the row cache.

Files go under TMPDIR, which should be on the disk to be measured.
"""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shutil import rmtree
from typing import Any

import numpy as np
import torch

import hotrow as hr
from hotrow.cpu.store import page_cache

LR = 0.05


@contextmanager
def memory_full() -> Iterator[None]:
    """Stores behave as on a machine with no memory to spare. It also decorates a function."""
    before = page_cache.set_limit(0)
    try:
        yield
    finally:
        page_cache.set_limit(before)


def scratch_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="hotrow-"))


def on_disk(tables: list[hr.Table], cache_bytes: int) -> Any:
    """A new module in a directory that goes away with it."""
    path = scratch_directory()
    stored = hr.Embeddings(tables, hr.RowwiseAdagrad(LR), path=path, cache_bytes=cache_bytes)
    module = hr.nn.Embeddings(stored)
    module.directory = path
    weakref.finalize(module, rmtree, path)
    weakref.finalize(module, stored.close)  # first, or they would commit later, into a directory that has gone
    return module


def zipf_ids(random: np.random.Generator, rows: int, count: int, exponent: float) -> np.ndarray:
    """The id of rank r has a probability close to r ** -exponent. Popular ids are scattered over the table."""
    power = 1 - exponent
    low, high = 0.5**power, (rows + 0.5) ** power
    ranks = (low + random.random(count) * (high - low)) ** (1 / power) - 0.5
    return np.minimum(ranks.astype(np.int64), rows - 1) * 2_654_435_761 % rows


def train_step(module: Any, batch: hr.Batch, gradient: torch.Tensor) -> torch.Tensor:
    output = module(batch)
    output.backward(gradient)
    module.optimizer.step()
    module.optimizer.zero_grad()
    return output


@dataclass(frozen=True)
class Workload:
    """Equal tables trained with row-wise Adagrad. An `exponent` of 0 gives uniform ids."""

    tables: int
    rows: int
    dim: int
    batch: int
    bag: int
    exponent: float = 1.1

    def __str__(self) -> str:
        ids = f"Zipf {self.exponent}" if self.exponent else "uniform"
        return f"{self.tables} x {self.rows // 1000}k x {self.dim}, {self.batch} x {self.bag}, {ids}"

    @property
    def written_bytes(self) -> int:
        return self.tables * self.rows * 4 * (self.dim + 1)

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.arange(self.tables * self.batch + 1) * self.bag

    @cached_property
    def gradient(self) -> torch.Tensor:
        return torch.randn(self.batch, self.tables * self.dim)

    def describe(self) -> list[hr.Table]:
        return [hr.Table(f"t{number}", self.rows, self.dim) for number in range(self.tables)]

    def ids(self) -> Iterator[torch.Tensor]:
        """Batch after batch, without end."""
        random = np.random.default_rng(int(100 * self.exponent))
        while True:
            yield torch.from_numpy(zipf_ids(random, self.rows, self.tables * self.batch * self.bag, self.exponent))

    def written(self, cache_fraction: float) -> Any:
        """Tables on disk whose every row has been written, with a cache of that fraction of their bytes."""
        module = on_disk(self.describe(), int(cache_fraction * self.written_bytes))
        for table in self.describe():
            for ids in torch.arange(self.rows).split(1 << 15):
                module.write_rows(table.name, ids, module.read_rows(table.name, ids))
        module.checkpoint()
        return module

    def step(self, module: Any, ids: torch.Tensor) -> torch.Tensor:
        return train_step(module, hr.Batch(ids, self.offsets), self.gradient)
