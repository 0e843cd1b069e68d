"""Paths as callers give them, and making what is at one durable."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `pathlib` leaves it one slash


def local_path(path: str | os.PathLike[str]) -> str:
    """What a caller means by a path."""
    if not isinstance(name := os.fspath(path), str):
        raise TypeError(f"a path must be a string or a pathlib.Path, not {type(name).__name__}")
    if not name:  # usually from a variable that is not set
        raise ValueError("the path is empty; for the current folder write '.'")
    if _URL.match(name):
        raise ValueError(f"{name!r} is a URL, and this needs a path on a file system; for such a folder write ./{name}")
    return os.path.expanduser(name)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_directory(path: Path) -> None:
    """Like `mkdir -p`, and durable."""
    if not path.exists():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_path(path.parent)
