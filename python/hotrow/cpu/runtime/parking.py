"""The size of a parked team: sleeping OpenMP threads, which stop torch's own from spinning while the cores are busy.

libgomp's waiting threads spin only for as long as it has no more threads than there are CPUs.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hotrow.cpu.runtime.control_groups import UNIFIED, group_folders

LARGEST_TEAM = 18  # enough where torch runs a thread on each of 16 cores that have two CPUs each
THREADS_LEFT_FREE = 64


def _room_for_threads(root: Path) -> Iterator[int]:
    for controller in "pids", UNIFIED:
        for folder in group_folders(root, controller):
            with suppress(OSError, ValueError):  # the controller is off here, or the limit is "max"
                yield int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text())


def team_to_park(torch_threads: int, cpus: int, root: Path = Path("/")) -> int:
    """The smallest that stops the spinning, or 0 if none is needed, or wanted, or safe to start."""
    team = cpus - torch_threads + 2  # libgomp does not count the thread that starts it
    if not 2 <= team <= LARGEST_TEAM or os.environ.get("OMP_WAIT_POLICY") or os.environ.get("GOMP_SPINCOUNT"):
        return 0
    # libgomp ends the process when it cannot start a thread, whether for this team or for torch's next.
    return team if all(room >= team + torch_threads + THREADS_LEFT_FREE for room in _room_for_threads(root)) else 0
