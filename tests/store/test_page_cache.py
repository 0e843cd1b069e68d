"""The page cache as a second tier: when reads reach the disk, and that no harm to a mapped file becomes a signal."""

import ctypes
import faulthandler
import mmap
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hotrow.cpu.runtime.memory import page_cache_limit as limit_from_environment
from hotrow.cpu.store import page_cache
from hotrow.store import Store
from hotrow.store.verification import verify
from tests.store.support import in_child, page_cache_limit

MIB = 1 << 20
ROWS, SIZE = 8000, 508  # about 4 MiB, in 16 segments
IDS = np.arange(ROWS)
RECORDS = np.random.default_rng(0).integers(256, size=(ROWS, SIZE), dtype=np.uint8)


def disk_bytes(work):
    """What the kernel says that this process read from a disk meanwhile."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    work()
    return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)


def read_cost(store, ids=IDS):
    ids, out = np.random.default_rng(0).permutation(ids), np.empty((len(ids), SIZE), np.uint8)
    cost = disk_bytes(lambda: store.read(0, ids, out))
    assert np.array_equal(out, RECORDS[ids])
    return cost


def mappings(directory):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{directory}/" in line]
    return [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]


def evict(directory):
    """As the kernel does when memory runs short."""
    for start, end in mappings(directory):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in directory.glob("*.rows"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def machine(tmp_path):
    """Writes the files of a machine that the stores then believe in. It begins with memory to spare."""

    def describe(files):
        for name, text in files.items():
            (path := tmp_path / "machine" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(text))

    describe(free(1 << 34))
    with page_cache_limit(1 << 40):
        page_cache.set_machine(tmp_path / "machine")
        yield describe
        page_cache.set_machine(Path("/"))


def free(available, mapped=0):
    return {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:  {available >> 10} kB\nMapped:  {mapped >> 10} kB\n"}


@pytest.fixture
def folder(tmp_path, machine):
    (path := tmp_path / "tables").mkdir()
    (probe := path / "0.rows").write_bytes(bytes(4096))
    evict(path)
    if not disk_bytes(probe.read_bytes):
        pytest.skip("the temporary directory is not on a disk whose reads are counted")
    probe.unlink()
    return path


def filled(path):
    store = Store(path, [SIZE])
    store.append(0, IDS, RECORDS)
    store.commit({})
    return store


def test_rows_that_were_written_compacted_or_reopened_cost_no_disk_read(folder):
    def rewrite():
        for seed in range(8):
            ids = np.random.default_rng(seed).integers(ROWS, size=3000)
            store.append(0, ids, RECORDS[ids])

    with filled(folder) as store:
        assert disk_bytes(rewrite) < 100_000  # the file system's own blocks
        assert store.stats().bytes_written > (ROWS + 8 * 3000) * 520  # so compaction has read and moved rows
        assert read_cost(store) == 0
        store.commit({})
    assert not mappings(folder)
    with Store.open(folder, read_only=True) as store:
        assert read_cost(store, IDS[:1]) == read_cost(store) == 0


def test_cold_files_are_loaded_once_reads_have_earned_it(folder):
    with Store(folder, [SIZE], smallest_segment=8 * MIB) as store:
        store.append(0, IDS, RECORDS)
        store.commit({})
    evict(folder)
    with Store.open(folder) as store:
        assert 0 < disk_bytes(lambda: (read_cost(store, IDS[:3]), page_cache.settle())) < 20_000
        assert read_cost(store, IDS[::100]) > 0
        page_cache.settle()
        assert read_cost(store) == 0


def test_records_longer_than_a_bundle(folder):
    records = np.random.default_rng(0).integers(256, size=(3, 3 * MIB + 1), dtype=np.uint8)
    with Store(folder, [records.shape[1]]) as store:
        store.append(0, IDS[:3], records)
        store.commit({})
        out = np.empty_like(records)
        assert disk_bytes(lambda: store.read(0, IDS[:3], out)) == 0
        assert np.array_equal(out, records)


def test_only_the_newest_files_stay_as_memory_fills_and_all_return_when_it_empties(folder, machine):
    with filled(folder) as store:
        machine(free(2 * MIB))
        time.sleep(0.51)
        read_cost(store, IDS[:1])
        kept, budget = page_cache.settle()
        assert MIB < kept < budget == 1.5 * MIB
        assert read_cost(store, IDS[-2000:]) == 0
        for _ in range(2):  # direct reads leave nothing behind
            assert read_cost(store, IDS[:4000]) >= 4000 * SIZE
            page_cache.settle()
        machine(free(20 * MIB))
        time.sleep(0.51)
        read_cost(store)
        page_cache.settle()
        assert read_cost(store) == 0


def test_without_memory_to_spare_nothing_is_mapped_or_left_in_the_page_cache(folder, machine, tmp_path):
    machine(free(0))
    page_cache.set_machine(tmp_path / "machine")
    with filled(folder) as store:
        assert min(read_cost(store), read_cost(store)) >= RECORDS.size
        assert not mappings(folder)
    assert disk_bytes(lambda: [file.read_bytes() for file in folder.glob("*.rows")]) >= RECORDS.size


def test_pages_that_the_kernel_took_back_are_not_faulted_in_one_by_one(folder):
    with filled(folder) as store:
        _, budget = page_cache.settle()
        evict(folder)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        read_cost(store)
        assert 0 < resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - before <= 128  # of a thousand pages
        assert page_cache.settle()[1] < budget // 4


VERSION1 = {
    "proc/self/cgroup": "4:memory:/job\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": 90 * MIB,
    "sys/fs/cgroup/memory/job/memory.stat": f"active_file 1\ntotal_mapped_file {2 * MIB}\n"
    f"total_inactive_file {20 * MIB}\ntotal_active_file {12 * MIB}\n",
}
VERSION2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": 100 * MIB,
    "sys/fs/cgroup/pod/memory.current": 90 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"file_mapped {2 * MIB}\ninactive_file {20 * MIB}\nactive_file {12 * MIB}\n",
}


@pytest.mark.parametrize(
    ("files", "spare_mib"),
    [
        (free(80 * MIB), 80),
        (free(80 * MIB, mapped=60 * MIB), 20),
        ({"proc/meminfo": ""}, 0),
        (VERSION1, 40),
        (VERSION2, 40),
        (VERSION2 | free(8 * MIB), 8),
        (VERSION2 | {"sys/fs/cgroup/pod/memory.high": 64 * MIB}, 4),
        (VERSION2 | {"sys/fs/cgroup/pod/memory.max": 10 * MIB}, 0),
    ],
)
def test_the_budget_is_three_quarters_of_the_spare_memory(machine, tmp_path, files, spare_mib):
    machine(files)
    with page_cache_limit(0):  # so that no file of another test counts as ours
        page_cache.set_machine(tmp_path / "machine")
    assert page_cache.settle()[1] == spare_mib * MIB * 3 // 4


def test_the_users_limit(monkeypatch):
    monkeypatch.setenv("HOTROW_PAGE_CACHE_BYTES", "0")
    assert limit_from_environment() == 0
    monkeypatch.setenv("HOTROW_PAGE_CACHE_BYTES", "2GB")
    with pytest.raises(ValueError, match=r"HOTROW_PAGE_CACHE_BYTES.*'2GB'"):
        limit_from_environment()


def overwrite(file):
    with file.open("r+b") as opened:
        opened.write(bytes(100))


HARMS = {
    "emptied": (lambda file: os.truncate(file, 0), "cut short"),
    "cut inside a page": (lambda file: os.truncate(file, 5000), "cut short"),
    "overwritten": (overwrite, "row in the segment is damaged"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_a_mapped_file_raises_whoever_handles_signals(folder, harm):
    filled(folder).close()
    store, (do_harm, message) = Store.open(folder, read_only=True), HARMS[harm]
    assert read_cost(store) == 0
    do_harm(folder / "00000002.rows")

    def read():
        with pytest.raises(OSError, match=rf"{message}.*00000002\.rows"):
            read_cost(store)
        with pytest.raises(OSError, match=r"00000002\.rows"):
            list(store.scan())
        read_cost(store, IDS[-1000:])

    def read_under_each_handler():
        for handle in faulthandler.disable, lambda: faulthandler.enable(2), lambda: signal.signal(signal.SIGBUS, print):
            handle()
            read()

    in_child(read_under_each_handler)
    with ThreadPoolExecutor() as pool:
        pool.submit(read).result()


def test_verifying_and_repairing_read_the_disk(folder):
    with filled(folder) as store:
        assert disk_bytes(lambda: list(verify(str(folder)))) >= RECORDS.size
        assert disk_bytes(lambda: store.repair(pytest.fail)) >= RECORDS.size


def test_a_forked_child_does_not_keep_its_parents_files_mapped(folder):
    def look():
        assert not mappings(folder)

    with filled(folder):
        assert mappings(folder)
        in_child(look)


def test_closing_and_forking_while_files_are_loaded(folder):
    filled(folder).close()

    def read_in_child():
        read_cost(store)
        page_cache.settle()
        assert read_cost(store) == 0

    for forks in False, True:
        evict(folder)
        with Store.open(folder, read_only=True) as store:
            read_cost(store, IDS[::400])
            if forks:
                in_child(read_in_child)
        assert not mappings(folder)
