"""How much memory this process may use. In a container that is less than the machine has."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hotrow.cpu.runtime.control_groups import UNIFIED, group_folders

# A hierarchy, its files of a limit and of what counts against it, and its statistics of the page cache.
_GAUGES = [
    ("memory", "limit_in_bytes", "usage_in_bytes", "total_active_file total_inactive_file total_mapped_file"),
    (UNIFIED, "max", "current", "active_file inactive_file file_mapped"),
    (UNIFIED, "high", "current", "active_file inactive_file file_mapped"),
]


def _group_limits(root: Path, version: int, name: str) -> Iterator[int]:
    """Those of this process's control groups and their ancestors, in one version of the hierarchy."""
    for folder in group_folders(root, "memory" if version == 1 else UNIFIED):
        with suppress(OSError, ValueError):  # not mounted here, or "max"
            yield int((folder / name).read_text())


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the container's limit."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min([machine, *_group_limits(root, 1, "memory.limit_in_bytes"), *_group_limits(root, 2, "memory.max")])


def _machine_swap(root: Path) -> int:
    with suppress(OSError):
        if found := re.search(r"^SwapTotal:\s*(\d+) kB", (root / "proc/meminfo").read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def swap_bytes(root: Path = Path("/")) -> int:
    """The machine's swap, or what the container may use of it beyond `memory_bytes`."""
    # Version 1 limits memory and swap together.
    beyond = [max(both - memory_bytes(root), 0) for both in _group_limits(root, 1, "memory.memsw.limit_in_bytes")]
    return min([_machine_swap(root), *beyond, *_group_limits(root, 2, "memory.swap.max")])


def memory_gauges(root: Path) -> Iterator[bytes]:
    """Where to read how much memory is to spare: the machine's file, then three files and three labels a limit."""
    yield bytes(root / "proc/meminfo")
    for controller, limit, usage, statistics in _GAUGES:
        for folder in group_folders(root, controller):
            if os.path.exists(folder / f"memory.{limit}"):
                yield from (bytes(folder / f"memory.{name}") for name in (limit, usage, "stat"))
                yield from (f"\n{name} ".encode() for name in statistics.split())


def page_cache_limit() -> int:
    """The most bytes of its stores' files that the process may map."""
    if given := os.environ.get("HOTROW_PAGE_CACHE_BYTES"):
        if not given.isdecimal():
            raise ValueError(f"HOTROW_PAGE_CACHE_BYTES must be a whole number of bytes, not {given!r}")
        return min(int(given), sys.maxsize)
    # Under `ulimit -v`, mappings would take the addresses that arrays need.
    return sys.maxsize if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY else 0
