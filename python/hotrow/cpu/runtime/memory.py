"""How much memory this process may use. In a container that is less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _group_limits(root: Path) -> Iterator[int]:
    """Those of this process's control groups and their ancestors, in either version of the hierarchy."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for ancestor in Path(group), *Path(group).parents:
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    yield int((root / "sys/fs/cgroup" / controllers / ancestor.relative_to("/") / name).read_text())


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the container's share of it."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), *_group_limits(root)])
