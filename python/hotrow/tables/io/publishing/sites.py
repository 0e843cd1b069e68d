"""Where a publication's objects are: in a folder, or wherever fsspec reaches. Either has two flat groups of them.

Objects are written whole and never change. Nothing is renamed or locked. Callers make the names, from numbers and
hexadecimal digits alone.
"""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from hotrow.store import local_path, make_directory, sync_path

VERSIONS, PARTS = "versions", "parts"
PATIENCE, SLOWEST = 60.0, 256 << 10  # a request to S3 gets so many seconds, and one more for each so many bytes
_ERRNOS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
}
_SECRET = re.compile(r"(?<=://)[^/:@]*:(?![0-9]+/).*(?=@)|(?<=\?).+")  # user:password, or a query, as with a token


class Site(Protocol):
    """Every fault is an OSError."""

    url: str  # fit to show

    def sizes(self, group: str) -> dict[str, int]:
        """By name."""

    def read(self, group: str, name: str, size: int) -> bytes:
        """At most so many bytes."""

    def write(self, group: str, name: str, data: bytes) -> None:
        """Durably. A version appears whole, and raises FileExistsError if it is there already."""

    def delete(self, group: str, name: str) -> None: ...


class Folder(Site):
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


class ObjectStore(Site):
    def __init__(self, url: str, files: Any, root: str) -> None:
        self._files, self._root, self._secrets = files, root.rstrip("/"), _SECRET.findall(url)
        self.url = _SECRET.sub("***", url).rstrip("/")

    @contextmanager
    def _reaching(self, *names: str) -> Iterator[str]:
        """Each library has errors of its own, and may quote the URL in them."""
        try:
            yield "/".join([self._root, *names])
        except Exception as error:
            code = next((code for kind, code in _ERRNOS.items() if isinstance(error, kind)), errno.EIO)
            if _s3_code(error) == "PreconditionFailed":  # s3fs knows only the words in which Amazon says so
                code = errno.EEXIST
            elif type(error).__name__ == "FSTimeoutError":  # no TimeoutError before Python 3.11
                code = errno.ETIMEDOUT
            message = f"{type(error).__name__}: {str(error) or os.strerror(code)}"
            for secret in self._secrets:
                message = message.replace(secret, "***")
            raise OSError(code, message, "/".join([self.url, *names])) from None if self._secrets else error

    def _deadline(self, size: int = 0) -> dict[str, float]:
        """The retries of s3fs and botocore multiply, so they would wait many minutes for a server that hangs."""
        return {"timeout": PATIENCE + size / SLOWEST} if "s3" in self._files.protocol else {}

    def sizes(self, group: str) -> dict[str, int]:
        with self._reaching(group) as path:
            self._files.invalidate_cache(path)
            try:
                entries = self._files.ls(path, detail=True, **self._deadline())
            except FileNotFoundError as error:
                if _s3_code(error) == "NoSuchBucket":  # which some servers would make at the first write
                    raise
                return {}
            return {each["name"].rpartition("/")[2]: int(each["size"] or 0) for each in entries}

    def read(self, group: str, name: str, size: int) -> bytes:
        with self._reaching(group, name) as path:
            try:  # HTTP has no empty range
                return bytes(self._files.cat_file(path, start=0, end=max(size, 1), **self._deadline(size)))[:size]
            except OSError as error:
                if _s3_code(error) != "InvalidRange":  # nor any range of an empty object
                    raise
                return b""

    def write(self, group: str, name: str, data: bytes) -> None:
        how = {"mode": "create" if group == VERSIONS else "overwrite", **self._deadline(len(data))}
        with self._reaching(group, name) as path:
            try:
                self._files.pipe_file(path, data, **how)
            except FileNotFoundError:  # a file system with real folders; but a missing bucket is not ours to make
                if (top := self._root.partition("/")[0]) and not self._files.exists(top):
                    raise
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._files.pipe_file(path, data, **how)

    def delete(self, group: str, name: str) -> None:
        with self._reaching(group, name) as path, suppress(FileNotFoundError):
            self._files.rm_file(path, **self._deadline())


def _s3_code(error: Exception) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def open_site(url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Site:
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not {type(storage_options).__name__}")
    if not (isinstance(url, str) and "://" in url):
        return Folder(local_path(url))
    # Threads share a file system, and one could put an old listing back just after another has dropped it.
    defaults = {"use_listings_cache": False} if url.startswith(("s3://", "s3a://")) else {}
    try:
        import fsspec

        files, root = fsspec.url_to_fs(url, **{**defaults, **(storage_options or {})})
    except ImportError as error:
        raise ImportError(f"a URL needs fsspec and its driver ({error}); for S3, pip install 'hotrow[s3]'") from error
    return Folder(root) if "local" in files.protocol else ObjectStore(url, files, root)
