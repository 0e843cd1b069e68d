"""The default thread count under a CPU quota. A team that outruns its quota is stopped for the rest of the period."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hotrow.cpu.runtime.control_groups import UNIFIED, group_folders


def _quotas(root: Path) -> Iterator[int]:
    for controller, names in ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]), (UNIFIED, ["cpu.max"]):
        for folder in group_folders(root, controller):
            with suppress(OSError, ValueError):  # the controller is off here, or the quota is "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield max(quota // period, 1)


def quota_cpus(root: Path = Path("/")) -> int | None:
    """The whole CPUs that this process may keep busy, and at least one; or None if it has no quota."""
    return min(_quotas(root), default=None)


def _default_counts(root: Path) -> set[int]:
    """What OpenMP and the builds of torch pick by themselves: the CPUs or the cores, of the process or the machine."""
    counts = set()
    for cpus in os.sched_getaffinity(0), range(os.cpu_count() or 1):
        counts.add(len(cpus))
        with suppress(OSError):
            files = (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
            counts.add(len({file.read_text() for file in files}))
    return counts


def counts_over_quota(root: Path = Path("/")) -> dict[int, int]:
    """The thread counts that nobody chose and that exceed the quota, each with the count to use instead.

    torch does not say whether its count was set, so one that it could not have picked is taken for the user's.
    """
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS") or not (quota := quota_cpus(root)):
        return {}
    return {count: quota for count in _default_counts(root) if count > quota}
