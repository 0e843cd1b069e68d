"""Sizes that the system would grant, and then kill the process for touching, are refused."""

import gc
import os

import numpy as np
import pytest
import torch

import hotrow as hr
from hotrow.cpu.runtime import pool
from hotrow.cpu.runtime.memory import memory_bytes, swap_bytes
from tests.support import resident_bytes

MIB = 2**20
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


@pytest.fixture
def small_machine():
    """One with 256 MiB to spare."""
    gc.collect()
    hr.empty_cache()
    pool.set_memory_bytes(resident_bytes() + 256 * MIB, 0)
    yield
    pool.set_memory_bytes(memory_bytes(), swap_bytes())


def ones(*shape, dtype="f4"):
    return np.broadcast_to(np.ones((), dtype), shape)


def tables(mebibytes, **options):
    return hr.Embeddings([hr.Table("t", mebibytes * 1024, 256)], **options)


TOO_LARGE = {
    "a result": lambda: hr.matmul(ones(2**14, 1), ones(1, 2**13)),
    "a tensor": lambda: hr.jagged_to_padded_dense(torch.ones(1), [0, 1], 2**27),
    "a copy of a strided tensor": lambda: hr.lengths_to_offsets(torch.ones(1, dtype=torch.int64).expand(2**26)),
    "a copy of a swapped array": lambda: hr.matmul(ones(1, 2**27, dtype=">f4"), ones(2**27, 1)),
    "a packed weight": lambda: hr.pack_weight(ones(2**14, 2**13)),
    "a batch": lambda: hr.Batch(ones(2**26, dtype="i8"), [0, 2**26]),
    "tables": lambda: tables(512),
    "hashed ids": lambda: hr.hash_ids(ones(2**26, dtype="i4"), 10),
    "a range of ids": lambda: hr.nn.Embeddings([hr.Table("t", 2**26, 1)], cache_bytes=0).rows("t"),
    "a row cache": lambda: tables(512, cache_bytes=512 * MIB),
    "an export": lambda: tables(512, cache_bytes=0).export_weights("t"),
    "a quantized copy": lambda: tables(2048, cache_bytes=0).quantize("int8"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_does_not_fit_is_refused_untouched(name, small_machine):
    before = resident_bytes()
    with pytest.raises(MemoryError, match="cannot allocate"):
        TOO_LARGE[name]()
    assert resident_bytes() - before < 32 * MIB


def test_a_refused_cache_makes_no_directory(small_machine, tmp_path):
    with pytest.raises(MemoryError, match="lower cache_bytes"):
        tables(512, cache_bytes=512 * MIB, path=tmp_path / "tables")
    assert not list(tmp_path.iterdir())


def test_what_the_process_holds_counts(small_machine):
    first = tables(150)
    with pytest.raises(MemoryError, match="give them a path"):
        tables(150)
    del first
    assert tables(150).stats().bytes_held == 150 * MIB


def test_idle_blocks_give_way(small_machine):
    hr.matmul(ones(2**12, 1), ones(1, 2**11))
    assert pool.idle_bytes() >= 32 * MIB
    pool.require_room(236 * MIB)
    assert pool.idle_bytes() == 0


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "7000"}, 7000),
        ("0::/a", {"a/memory.max": "max"}, MACHINE),
        ("5:cpu:/a\n4:memory:/docker/b", {"memory/memory.limit_in_bytes": "9000"}, 9000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712"}, MACHINE),
        (None, {}, MACHINE),
    ],
)
def test_a_container_has_its_own_limit(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_bytes(tmp_path) == expected
