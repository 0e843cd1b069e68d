"""A dictionary that a store must agree with, ways to fill both, and ways to make the system fail."""

import os
import resource
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hotrow.cpu.store import page_cache
from hotrow.store import Store

SIZES = (64, 1, 516, 13)


def bitwise_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def small_store(path, sizes=SIZES, **options):
    """With segments so small that a few hundred rows bring on compaction."""
    return Store(path, sizes, smallest_segment=8192, **options)


def write_random(store, model, rng, count=200, ids_below=300):
    table = int(rng.integers(len(store.record_bytes)))
    ids = rng.integers(ids_below, size=count) * (1, 1 << 40, 3, 1 << 54)[table % 4]
    records = rng.integers(256, size=(count, store.record_bytes[table]), dtype=np.uint8)
    store.set_clock(float(rng.integers(3)))
    store.append(table, ids, records)
    model.update(((table, id), record.tobytes()) for id, record in zip(ids.tolist(), records, strict=True))
    if rng.integers(3) == 0:
        store.delete(table, gone := ids[: count // 2] + rng.integers(-1, 1, count // 2) * (ids[: count // 2] > 0))
        for id in gone.tolist():
            model.pop((table, id), None)


def churn(store, model, rng, rounds=30):
    for _ in range(rounds):
        write_random(store, model, rng)


def assert_holds(store, model):
    assert store.stats().rows == len(model)
    for table, size in enumerate(store.record_bytes):
        ids = np.array([id for owner, id in model if owner == table], np.int64)
        out = np.empty((len(ids), size), np.uint8)
        assert store.read(table, ids, out).all()
        assert out.tobytes() == b"".join(model[table, id] for id in ids.tolist())


def directory_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())


@contextmanager
def file_size_limit(size):
    """Writes past `size` fail, part way through, as they do on a disk that fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def page_cache_limit(size):
    before = page_cache.set_limit(size)
    try:
        page_cache.settle()
        yield
    finally:
        page_cache.set_limit(before)


def open_files(directory):
    """By descriptor. Not the deleted ones, which another thread may be closing."""
    links = {int(link.name): Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir()}
    return {fd: file for fd, file in links.items() if file.parent == directory.resolve() and file.exists()}


@contextmanager
def failing_files(directory):
    """Every open segment of this directory refuses reads, and has no space for writes."""
    originals = {fd: os.dup(fd) for fd in open_files(directory)}
    full = os.open("/dev/full", os.O_WRONLY)
    for fd in originals:
        os.dup2(full, fd, inheritable=False)
    try:
        with page_cache_limit(0):
            yield
    finally:
        os.close(full)
        for fd, original in originals.items():
            os.dup2(original, fd, inheritable=False)
            os.close(original)


@contextmanager
def failing_writes(directory):
    """This directory's open segments still read, but take no writes."""
    files = {fd: file for fd, file in open_files(directory).items() if file.suffix == ".rows"}
    originals = {fd: os.dup(fd) for fd in files}
    for fd, file in files.items():
        os.dup2(reading := os.open(file, os.O_RDONLY), fd, inheritable=False)
        os.close(reading)
    try:
        yield
    finally:
        for fd, original in originals.items():
            os.dup2(original, fd, inheritable=False)
            os.close(original)


def start_child(work):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads is the point
        child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child


def in_child(work, status=0):
    assert os.waitstatus_to_exitcode(os.waitpid(start_child(work), 0)[1]) == status
