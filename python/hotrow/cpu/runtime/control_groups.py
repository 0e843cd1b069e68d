"""Finds the control groups through which a container or a service manager limits this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

UNIFIED = ""  # stands for every controller in version 2, which has one hierarchy


def group_folders(root: Path, controller: str) -> Iterator[Path]:
    """Those of this process's group and of its ancestors, whose limits apply too."""
    mount = root / "sys/fs/cgroup" / controller
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                names = Path(group).parts[1:]
                # A container may be told the host's name for its group, and have only the end of that path mounted.
                while names and not mount.joinpath(*names).is_dir():
                    names = names[1:]
                yield from (mount.joinpath(*names[:depth]) for depth in range(len(names) + 1))
