"""What one would write without hotrow: the same training step over np.memmap, and over RocksDB."""

import mmap
import os
import weakref
from collections.abc import Iterator
from shutil import rmtree
from typing import Any

import numpy as np
import rocksdict
import torch
import torch.nn.functional as F

from bench.disk_workloads import LR, Workload, scratch_directory


class Peer:
    """Reads a batch's distinct records (weights, then Adagrad's sum), trains them with torch, and writes them back."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.path = scratch_directory()
        weakref.finalize(self, rmtree, self.path)

    def read(self, keys: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        raise NotImplementedError

    def first_records(self, source: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, table in enumerate(self.workload.describe()):
            for ids in torch.arange(table.rows).split(1 << 15):
                yield ids.numpy() + number * table.rows, F.pad(source.read_rows(table.name, ids), (0, 1)).numpy()

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        shape = self.workload
        keys = ids.view(shape.tables, -1) + shape.rows * torch.arange(shape.tables)[:, None]
        keys, inverse = keys.view(shape.tables, shape.batch, shape.bag).transpose(0, 1).unique(return_inverse=True)
        records = torch.from_numpy(self.read(keys.numpy()))
        weights = records[:, :-1].contiguous().requires_grad_()
        output = F.embedding_bag(inverse.reshape(-1, shape.bag), weights, mode="sum").view(shape.batch, -1)
        output.backward(shape.gradient)
        records[:, -1] += weights.grad.square().mean(1)
        records[:, :-1] -= LR / (records[:, -1:].sqrt() + 1e-8) * weights.grad
        self.write(keys.numpy(), records.numpy())
        return output


class WarmMemmap(Peer):
    """All of its pages stay in the page cache."""

    def __init__(self, workload: Workload, source: Any) -> None:
        super().__init__(workload)
        with (self.path / "rows").open("wb") as file:
            for _, records in self.first_records(source):
                records.tofile(file)
        self.records = np.memmap(self.path / "rows", np.float32, "r+").reshape(-1, workload.dim + 1)

    def read(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(self.records).take(keys, axis=0)

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        self.records[keys] = records


class NumpyStep(WarmMemmap):
    """The arithmetic is NumPy's too, a table at a time, so that its arrays stay in the CPU's cache."""

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        shape = self.workload
        gradients = shape.gradient.numpy().reshape(shape.batch, shape.tables, shape.dim)
        output = np.empty_like(gradients)
        for table, bags in enumerate(ids.numpy().reshape(shape.tables, -1)):
            keys, inverse = np.unique(bags + table * shape.rows, return_inverse=True)
            records = self.read(keys)
            output[:, table] = records.take(inverse.reshape(shape.batch, -1).T, axis=0).sum(0)[:, :-1]
            summed = np.zeros((len(keys), shape.dim), np.float32)
            elements = inverse[:, None] * shape.dim + np.arange(shape.dim)  # `add.at` is quick only in one dimension
            np.add.at(summed.ravel(), elements.ravel(), gradients[:, table].repeat(shape.bag, axis=0).ravel())
            records[:, -1] += np.einsum("ij,ij->i", summed, summed) / shape.dim
            records[:, :-1] -= LR / (np.sqrt(records[:, -1:]) + 1e-8) * summed
            self.write(keys, records)
        return torch.from_numpy(output.reshape(shape.batch, -1))


class Memmap(WarmMemmap):
    """Its pages leave the page cache after any step that has brought them above `memory_bytes`."""

    def __init__(self, workload: Workload, source: Any, memory_bytes: int) -> None:
        super().__init__(workload, source)
        self.memory_bytes = memory_bytes
        self.records._mmap.madvise(mmap.MADV_RANDOM)
        self.touched = np.zeros(self.records.nbytes // mmap.PAGESIZE + 1, bool)
        self.drop_pages()

    def drop_pages(self) -> None:
        self.records.flush()
        self.records._mmap.madvise(mmap.MADV_DONTNEED)
        with (self.path / "rows").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.touched[:] = False

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        super().write(keys, records)
        self.touched[keys * self.records.strides[0] // mmap.PAGESIZE] = True
        if np.count_nonzero(self.touched) * mmap.PAGESIZE > self.memory_bytes:
            self.drop_pages()


class Rocks(Peer):
    """Direct I/O, no compression and no write-ahead log; `memory_bytes` for the memtable, and as much for blocks."""

    def __init__(self, workload: Workload, source: Any, memory_bytes: int) -> None:
        super().__init__(workload)
        blocks = rocksdict.BlockBasedOptions()
        blocks.set_block_cache(rocksdict.Cache(memory_bytes))
        blocks.set_bloom_filter(10, False)
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        options.set_write_buffer_size(memory_bytes)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        self.database = rocksdict.Rdict(str(self.path), options)
        weakref.finalize(self, self.database.close)
        self.unlogged = rocksdict.WriteOptions()
        self.unlogged.disable_wal = True
        for keys, records in self.first_records(source):
            self.write(keys, records)
        self.database.flush()

    def read(self, keys: np.ndarray) -> np.ndarray:
        values = self.database.get(keys.astype(">i8").view("V8").tolist())
        return np.frombuffer(bytearray().join(values), np.float32).reshape(len(keys), -1)

    def write(self, keys: np.ndarray, records: np.ndarray) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        values = records.view(f"V{records.strides[0]}").ravel().tolist()
        for key, value in zip(keys.astype(">i8").view("V8").tolist(), values, strict=True):
            batch.put(key, value)
        self.database.write(batch, self.unlogged)
