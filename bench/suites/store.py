"""The row store alone: rows that no cache holds, against `np.memmap` and against what fio gets from the same disk.

Files go under TMPDIR, which should be on the disk to be measured. A batch is a small fraction of the rows, so that
reads of neighbours seldom merge, except in the case that says so.
"""

import json
import mmap
import os
import shutil
import subprocess
import tempfile
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from bench.disk_workloads import memory_full
from bench.harness import Case, Comparison
from bench.limits import Limit
from hotrow.store import Store

STORED_BYTES = 1 << 30
CHUNK_BYTES = 8 << 20


def fio_rate(file: Path) -> float:
    options = "--name=reads --readonly --rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=128"
    command = ["fio", f"--filename={file}", *options.split(), "--time_based", "--runtime=1", "--output-format=json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["jobs"][0]["read"]["iops"]


class Files:
    """The same rows in a store and in a flat file."""

    @memory_full()
    def __init__(self, row_bytes: int) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.rows = STORED_BYTES // row_bytes
        self.flat, self.path = Path(self.scratch.name, "flat"), Path(self.scratch.name, "store")
        with Store(self.path, [row_bytes]) as store, self.flat.open("wb") as file:
            for ids in np.array_split(np.arange(self.rows), STORED_BYTES // CHUNK_BYTES):
                records = np.repeat(ids.astype(np.uint32), row_bytes // 4).view(np.uint8).reshape(-1, row_bytes)
                store.append(0, ids, records)
                file.write(records.data)
            store.commit({})
            file.flush()
            os.fsync(file.fileno())
        self.mapped = np.memmap(self.flat, np.uint8, "r", shape=(self.rows, row_bytes))
        self.mapped.base.madvise(mmap.MADV_RANDOM)  # readahead would only slow it down

    def read_mapped(self, ids: np.ndarray) -> np.ndarray:
        rows = self.mapped[ids]
        self.mapped.base.madvise(mmap.MADV_DONTNEED)
        with self.flat.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return rows


files_of = lru_cache(maxsize=1)(Files)


def cold_reads(row_bytes: int, batch: int, direct: bool = True) -> Case:
    files = files_of(row_bytes)
    store = Store(files.path, None, read_only=True, direct=direct)
    out = np.zeros((batch, row_bytes), np.uint8)

    @memory_full()
    def read(ids: np.ndarray) -> np.ndarray:
        store.read(0, ids, out)
        for segment in () if direct else files.path.glob("*.rows"):
            with segment.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return out

    inputs = [np.random.randint(files.rows, size=batch) for _ in range(64)]
    fio = Limit("fio", partial(fio_rate, files.flat)) if shutil.which("fio") else None
    return Case(inputs, read, {"np.memmap": files.read_mapped}, tolerance=0, limit=fio, work=batch)


COMPARISONS = [
    Comparison(
        "Cold random row reads",
        {
            "256 B, 512 at a time": partial(cold_reads, 256, 512),
            "256 B, 4096 at a time": partial(cold_reads, 256, 4096),
            "256 B, 32768 at a time, some neighbours": partial(cold_reads, 256, 32768),
            "256 B, 4096 at a time, without direct I/O": partial(cold_reads, 256, 4096, direct=False),
            "516 B, 4096 at a time": partial(cold_reads, 516, 4096),
            "2048 B, 4096 at a time": partial(cold_reads, 2048, 4096),
        },
    )
]
