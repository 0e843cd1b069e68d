"""The lock that admits one writer to a directory.

It has two parts. That on the directory is exact, but other mounts of it, as over NFS, do not see it. They see that on a
regular file. A copy made of hard links shares that file, so the file says on which mount it was locked: an opener on
the same mount who got the directory's lock is in another directory.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress
from functools import partial
from typing import BinaryIO

LOCK = "hotrow.lock"
PATIENCE = 0.5  # seconds; a child that was forked a moment ago has yet to let go of its copy


def _try_lock(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _lock_file(directory: int) -> BinaryIO | None:
    mount = f"{os.uname().nodename} {os.fstat(directory).st_dev}\n".encode()
    with open(LOCK, "a+b", 0, opener=partial(os.open, mode=0o666, dir_fd=directory)) as file:
        locked, status = _try_lock(fd := file.fileno()), os.fstat(fd)
        with suppress(FileNotFoundError):  # its holder has just let go
            if os.path.samestat(status, os.stat(LOCK, dir_fd=directory)):
                if locked and not status.st_size and status.st_nlink == 1:
                    with suppress(OSError):  # tables on a full disk must still open
                        file.write(mount)
                    return open(os.dup(fd), "rb", 0)
                if locked or (status.st_nlink > 1 and os.pread(fd, len(mount), 0) == mount):
                    os.unlink(LOCK, dir_fd=directory)  # that of a dead writer, or of the directory that this one copies
    return None


def acquire(directory: int) -> BinaryIO:
    deadline = time.monotonic() + PATIENCE
    while not _try_lock(directory) or (file := _lock_file(directory)) is None:
        if time.monotonic() > deadline:
            message = (
                "the tables are already open for writing. Close them first (hr.nn.tables_of(model) lists a model's), "
                "or give these another path, or pass read_only=True"
            )
            raise OSError(errno.EBUSY, message)
        time.sleep(0.01)
    return file


def release(directory: int, file: BinaryIO) -> None:
    """Unlocks both parts outright, since a forked child may still have copies of the descriptors."""
    if not file.closed:
        with suppress(OSError):
            os.unlink(LOCK, dir_fd=directory)
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
        file.close()
    with suppress(OSError):
        fcntl.flock(directory, fcntl.LOCK_UN)
