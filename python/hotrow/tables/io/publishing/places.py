"""Where a publication's objects are: in a folder, or wherever fsspec reaches. Either has two flat groups of them.

Objects are written whole and never change. Nothing is renamed or locked. Callers make the names, from numbers and
hexadecimal digits alone.
"""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from hotrow.store import local_path, sync_path
from hotrow.store.directory import make_directory

VERSIONS, PARTS = "versions", "parts"


class Place(Protocol):
    """Every fault is an OSError."""

    url: str

    def sizes(self, group: str) -> dict[str, int]:
        """By name."""

    def read(self, group: str, name: str, size: int) -> bytes:
        """At most so many bytes."""

    def write(self, group: str, name: str, data: bytes) -> None:
        """Durably. A version appears whole, and raises FileExistsError if it is there already."""

    def delete(self, group: str, name: str) -> None: ...


class Folder(Place):
    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(path)

    def sizes(self, group: str) -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(os.path.join(self.url, group)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat().st_size if entry.is_file() else 0
        return found

    def read(self, group: str, name: str, size: int) -> bytes:
        with open(os.open(os.path.join(self.url, group, name), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(min(size, os.fstat(file.fileno()).st_size)) or b""

    def write(self, group: str, name: str, data: bytes) -> None:
        make_directory(parts := Path(self.url, PARTS))
        first = parts / (name if group == PARTS else f"{name}-{os.urandom(8).hex()}")  # swept up like a part
        first.unlink(missing_ok=True)
        with first.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if group == VERSIONS:
            sync_path(parts)
            make_directory(versions := Path(self.url, VERSIONS))
            os.link(first, versions / name)
            sync_path(versions)
            first.unlink()

    def delete(self, group: str, name: str) -> None:
        Path(self.url, group, name).unlink(missing_ok=True)


class ObjectStore(Place):
    def __init__(self, url: str, files: Any, root: str) -> None:
        self.url, self._files, self._root = url, files, root.rstrip("/")

    @contextmanager
    def _reaching(self, *names: str) -> Iterator[str]:
        """Each library has errors of its own for a server that is down."""
        try:
            yield "/".join([self._root, *names])
        except Exception as error:
            kinds = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
            code = kinds.get(type(error), errno.EIO)
            raise OSError(code, f"{type(error).__name__}: {error}", "/".join([self._root, *names])) from error

    def sizes(self, group: str) -> dict[str, int]:
        with suppress(FileNotFoundError), self._reaching(group) as path:
            self._files.invalidate_cache()
            return {
                each["name"].rpartition("/")[2]: int(each["size"] or 0) for each in self._files.ls(path, detail=True)
            }
        return {}

    def read(self, group: str, name: str, size: int) -> bytes:
        with self._reaching(group, name) as path:
            return bytes(self._files.cat_file(path, start=0, end=size))

    def write(self, group: str, name: str, data: bytes) -> None:
        mode = "create" if group == VERSIONS else "overwrite"
        with self._reaching(group, name) as path:
            try:
                self._files.pipe_file(path, data, mode=mode)
            except FileNotFoundError:  # a file system with real folders; but a missing bucket is not ours to make
                if not ((above := self._root.rpartition("/")[0]) and self._files.exists(above)):
                    raise
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._files.pipe_file(path, data, mode=mode)

    def delete(self, group: str, name: str) -> None:
        with suppress(FileNotFoundError), self._reaching(group, name) as path:
            self._files.rm_file(path)


def open_place(url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Place:
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not {type(storage_options).__name__}")
    if not (isinstance(url, str) and "://" in url):
        if not (path := local_path(url)):
            raise ValueError("the url is empty")
        return Folder(path)
    try:
        import fsspec
    except ImportError as error:
        raise ImportError("a URL needs fsspec and its driver; for S3, pip install 'hotrow[s3]'") from error
    files, root = fsspec.url_to_fs(url, **storage_options or {})
    return Folder(root) if "local" in files.protocol else ObjectStore(url, files, root)
