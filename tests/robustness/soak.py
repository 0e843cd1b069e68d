"""Trains for many small steps, and fails if anything that the process holds keeps growing.

    python -m tests.robustness.soak --steps 1000000

Each step trains tables on disk through a cache that is too small, from NumPy and through `hr.nn` in turn. Between steps
come operators with their gradients, refused calls, dropped prefetches, checkpoints, restores, saves and reopening.
"""

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hotrow as hr
from hotrow.cpu.runtime.pool import idle_bytes
from tests.robustness.function_entries import OPERATORS, PACKED
from tests.robustness.judge import as_kind
from tests.support import resident_bytes

ROWS, DIM, IDS, SAMPLES = 4000, 32, 12, 20
# Far apart, as hashed ids are. There are few enough for the index to reach its final size early.
KEYS = np.arange(ROWS) * (2**48 // ROWS)
# What the last quarter's least may exceed the second quarter's most by. Disk use and the pool rise and fall.
SLACK = {
    "resident bytes": 2**21,
    "Python objects": 500,
    "mappings": 8,
    "descriptors": 4,
    "threads": 0,
    "files": 4,
    "disk bytes": 2**19,
    "idle bytes": 2**20,
}


class Training:
    """Every use of a row adds 1 to it, so the rows can be checked exactly at any time."""

    def __init__(self, kind, path, cycle):
        self.kind, self.path, self.cycle, self.random = kind, path, cycle, np.random.default_rng(0)
        self.emb = kind([hr.Table("t", 2**48, DIM, init_range=0)], hr.SGD(1.0), path=path, cache_bytes=200_000)
        self.emb.write_rows("t", KEYS, np.zeros((ROWS, DIM), np.float32))
        self.counts, self.steps, self.evictions, self.written = np.zeros(ROWS), 0, 0, 0
        self.grad = -np.ones((3, DIM), np.float32)
        self.head = hr.nn.Linear(DIM, 1).requires_grad_(False)
        self.head.weight.fill_(-1)
        self.loader = self.emb.pipeline(self.batches(), key=lambda item: item[1])

    def batches(self):
        while True:
            # Mostly rows that are cached, as in real data; and a step that waits for the disk takes long.
            rows = self.random.integers(0, ROWS if self.random.random() < 0.125 else ROWS // 8, IDS)
            yield rows, hr.Batch(KEYS[rows], np.array([0, 1, 5, IDS]))

    def step(self):
        rows, batch = next(self.loader)
        if self.kind is hr.Embeddings:
            self.emb.lookup(batch)
            self.emb.update(batch, self.grad)
        else:
            self.head(self.emb(batch)).sum().backward()
            if self.steps % 8:  # else the gradient accumulates
                self.emb.optimizer.step()
        np.add.at(self.counts, rows, 1)
        self.steps += 1
        if self.steps % 32 == 0:
            self.misuse()
        if self.steps % (self.cycle // 4) == 0:
            self.checkpoint()
        if self.steps % self.cycle == 0:
            self.start_over()

    def misuse(self):
        self.emb.prefetch(next(self.batches())[1])
        with contextlib.suppress(IndexError):
            self.emb.lookup(hr.Batch([-2], [0, 1]))
        with contextlib.suppress(ValueError):
            hr.Batch([0], [0, 2])

    def checkpoint(self):
        if self.kind is not hr.Embeddings:
            self.emb.optimizer.step()
        self.emb.checkpoint(b"extra")

    def start_over(self):
        self.loader.close()
        self.emb.write_rows("t", KEYS[:99], np.ones((99, DIM), np.float32))
        assert self.emb.restore() == b"extra"
        self.emb.save(f"{self.path}-copy")
        self.verify()
        if self.steps % (8 * self.cycle) == self.cycle:  # seldom, since it would hide what an open store leaks
            self.close()
            self.emb = self.kind.open(self.path, cache_bytes=200_000)
        self.loader = self.emb.pipeline(self.batches(), key=lambda item: item[1])

    def verify(self):
        assert (np.asarray(self.emb.read_rows("t", KEYS)) == self.counts[:, None]).all(), "the rows are wrong"

    def close(self):
        stats = self.emb.stats()
        self.evictions, self.written = self.evictions + stats.evictions, self.written + stats.bytes_written
        self.emb.close()


def call_an_operator(number):
    """Each in turn: from NumPy, with gradients, and refused. Then one whose result comes from the pool."""
    entries = OPERATORS + PACKED
    way, entry = number // len(entries) % 3, entries[number % len(entries)]
    arguments = {name: as_kind(value, way == 1) for name, value in entry.arguments.items()}
    floating = [name for name, value in entry.arguments.items() if getattr(value, "dtype", None) == np.float32]
    if way == 1 and entry in OPERATORS and floating:
        out = entry.call(**arguments | {name: arguments[name].requires_grad_() for name in floating})
        (out[0] if isinstance(out, tuple) else out).sum().backward()
    elif way == 2:
        with contextlib.suppress(ValueError, TypeError):
            entry.call(**arguments | {next(iter(arguments)): np.ones(1, np.float32)})
    else:
        entry.call(**arguments)
    hr.matmul(torch.ones(100 + number % 101, 1), torch.ones(1, 100))


def measure(directory):
    gc.collect()
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {
        "resident bytes": resident_bytes(),
        "Python objects": sys.getallocatedblocks(),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(files),
        "disk bytes": sum(path.stat().st_size for path in files),
        "idle bytes": idle_bytes(),
    }


def growing(samples):
    """The names of what grew. The first quarter of the samples is the warm-up."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return [n for n, slack in SLACK.items() if min(s[n] for s in late) > max(s[n] for s in early) + slack]


def soak(steps, directory):
    cycle = min(max(steps // SAMPLES // 2 // 4 * 4, 4), 2500)
    trainings = [
        Training(kind, directory / name, cycle) for name, kind in (("a", hr.Embeddings), ("b", hr.nn.Embeddings))
    ]
    samples, start = [], time.monotonic()
    print(*(f"{name:>15}" for name in ("steps", *SLACK)))
    for step in range(1, steps + 1):
        trainings[step % 2].step()
        if step % 8 == 0:
            call_an_operator(step // 8)
        if step % (steps // SAMPLES) == 0:
            samples.append(measure(directory))
            print(*(f"{value:15,}" for value in (step, *samples[-1].values())), flush=True)
    for training in trainings:
        training.checkpoint()
        training.verify()
        training.close()
    evictions, written = (sum(getattr(each, name) for each in trainings) for name in ("evictions", "written"))
    print(f"{time.monotonic() - start:.0f} s, {evictions:,} evictions, {written:,} bytes written")
    assert evictions and written > samples[-1]["disk bytes"], "too few steps for eviction and compaction"
    return growing(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--directory", help="on the disk to test; by default the temporary one")
    options = parser.parse_args()
    hr.nn.Embeddings([hr.Table("t", 1, 1)])  # imports the rest of torch,
    gc.freeze()  # which each sample's collection would otherwise walk through
    with tempfile.TemporaryDirectory(dir=options.directory) as scratch:
        grown = soak(options.steps, Path(scratch))
    print(f"growing: {', '.join(grown) or 'nothing'}")
    sys.exit(bool(grown))
