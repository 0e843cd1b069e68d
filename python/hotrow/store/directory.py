"""A store's files, in a directory or in host memory. Everything that makes a checkpoint durable is here."""

import errno
import os
import re
import resource
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from hotrow.cpu.store.checksum import crc32c
from hotrow.cpu.store.control import Log
from hotrow.cpu.store.segment import segment_name
from hotrow.cpu.store.walk import Sealed
from hotrow.store import lock
from hotrow.store.manifest import Attachment, Checkpoint, Manifest, SegmentEntry, Snapshot, decode, encode
from hotrow.store.parsing import damage

MANIFEST = "manifest"
_NEW_MANIFEST = "manifest.new"
_OUR_FILES = re.compile(r"(?P<segment>[0-9]{8,18})\.rows|[0-9]{8,}-[0-9a-f]{16}\.extra|[0-9a-f]{32}\.data")
_FILES_OF_A_STORE = 300  # its segments, twice over during a restore
_OTHER_FILES = 512


def make_room_for_files(stores: int) -> None:
    """The usual soft limit of 1,024 open files is too few for several stores, so it rises towards the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OTHER_FILES + stores * _FILES_OF_A_STORE
    if soft < needed:  # Linux never leaves these two unlimited
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


class Directory:
    """Files are reached through the directory's descriptor."""

    def __init__(self, path: str, read_only: bool) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._read_only = read_only
        self._durable: set[int] = set()
        self._lost: set[int] = set()
        self._has_spare = False
        self._lock_file: BinaryIO | None = None

    def open_manifest(self, fresh: Manifest | None) -> Manifest:
        """A writer takes the lock, and gives an unused directory the `fresh` one."""
        if not self._read_only:
            with self._naming(""):
                self._lock_file = lock.acquire(self.fd)
            if fresh and not set(os.listdir(self.fd)) - {_NEW_MANIFEST, lock.LOCK, "lost+found"}:
                self.write_manifest(fresh, [], {})
            self.sync()  # the last writer may have died before its rename was durable, and this one will sweep
        try:
            return self.read_manifest()
        except FileNotFoundError as error:
            message = "the directory holds no hotrow tables, or has lost their manifest"
            message += "; new tables need an empty one" if fresh and not self._read_only else ""
            raise FileNotFoundError(errno.ENOENT, message, os.path.join(self.path, MANIFEST)) from error

    def after_fork(self) -> None:
        """The lock lasts until every copy of its descriptors is closed, so a child must not keep its own."""
        if not self._read_only and self.fd >= 0:
            if self._lock_file:
                self._lock_file.close()
            os.close(self.fd)
            self.fd = -1

    def close(self) -> None:
        if self.fd < 0:
            return
        if self._has_spare:
            with suppress(OSError):
                os.unlink(_NEW_MANIFEST, dir_fd=self.fd)
            self._has_spare = False
        if self._lock_file:
            lock.release(self.fd, self._lock_file)
        fd, self.fd = self.fd, -1
        os.close(fd)

    @contextmanager
    def _naming(self, name: str) -> Iterator[str]:
        """Makes an error name the file's whole path."""
        try:
            yield name
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(Path(self.path, name))) from None

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o666, dir_fd=self.fd)

    def _read(self, name: str) -> bytes:
        with self._naming(name), open(name, "rb", opener=self._open) as file:
            return file.read()

    def _write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Always a new file: an old one may be linked into a copy of the directory."""
        with self._naming(name), suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)
        with self._naming(name), open(name, "xb", opener=self._open) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())

    def sync(self) -> None:
        with self._naming(""):
            os.fsync(self.fd)

    def read_manifest(self) -> Manifest:
        manifest = decode(self._read(MANIFEST), os.path.join(self.path, MANIFEST))
        self._durable = set(manifest.segments())
        return manifest

    def _open_to_read(self, name: str, is_sound: Callable[[bytes], bool], what: str) -> Callable[[], bytes]:
        """What reads a file. That works even after the writer has deleted it."""

        def read() -> bytes:
            with self._naming(name):
                size, parts = os.fstat(fd).st_size, list[bytes]()
                while part := os.pread(fd, size, sum(map(len, parts))):
                    parts.append(part)
                if not is_sound(data := b"".join(parts)):
                    raise damage(what, name)
            return data

        with self._naming(name):
            weakref.finalize(read, os.close, fd := self._open(name, os.O_RDONLY))
        return read

    def open_extra(self, checkpoint: Checkpoint) -> Callable[[], bytes]:
        what = "the checkpoint's extra bytes are damaged"
        return self._open_to_read(
            checkpoint.extra_name, lambda data: (len(data), crc32c(data)) == checkpoint.extra, what
        )

    def open_attachment(self, attachment: Attachment) -> Callable[[], bytes]:
        return self._open_to_read(
            attachment.name, lambda data: Attachment.of(data) == attachment, "the file is damaged"
        )

    def open_segment(self, log: Log, manifest: Manifest, entry: SegmentEntry) -> Sealed:
        return log.open_sealed(*entry, manifest.version1_record_bytes)

    def require_segments(self, snapshot: Snapshot) -> None:
        """An open file still reads after someone has deleted it, and no checkpoint may be built on that."""
        for entry in snapshot.segments:
            try:  # naming each file would cost more than looking at it
                if os.stat(segment_name(entry.number), dir_fd=self.fd).st_size != entry.size:
                    raise damage("the segment has been cut short or extended", "")
            except OSError:
                with self._naming(segment_name(entry.number)):
                    raise

    def _sync_segment(self, number: int) -> None:
        with self._naming(segment_name(number)) as name:
            if number in self._lost:
                raise OSError(errno.EIO, "rows were lost when this file failed to reach the disk; call restore()")
            fd = self._open(name, os.O_RDONLY)
            try:
                os.fsync(fd)
            except OSError:
                self._lost.add(number)  # a second attempt would succeed without having written anything
                raise
            finally:
                os.close(fd)

    def write_manifest(self, manifest: Manifest, sealed: Sequence[Sealed], others: Mapping[str, bytes]) -> None:
        """Replaces the manifest, once all that the new one names is durable."""
        needed = set(manifest.segments())
        for number in sorted(needed - self._durable):
            self._sync_segment(number)
        self._durable = needed
        for name, data in others.items():
            self._write(name, data)
        self._has_spare = False
        self._write(_NEW_MANIFEST, encode(manifest))
        self.sync()
        with self._naming(MANIFEST):
            os.replace(_NEW_MANIFEST, MANIFEST, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        self.sync()

    def _our_files(self) -> dict[str, int]:
        """Each segment's number by its name, and 0 for the other files."""
        matches = filter(None, map(_OUR_FILES.fullmatch, os.listdir(self.fd)))
        return {match[0]: int(match["segment"] or 0) for match in matches}

    def last_segment(self) -> int:
        return max(self._our_files().values(), default=0)

    def sweep(self, needed: set[str], next_segment: int) -> None:
        """Deletes our other files, but for segments that were started since `needed` was listed."""
        for name, number in self._our_files().items():
            if name not in needed and number < next_segment:
                with suppress(OSError):  # the checkpoint is complete, and the next sweep tries again
                    os.unlink(name, dir_fd=self.fd)
        if not self._has_spare:
            # Releasing a checkpoint takes a new manifest, and must work when the disk is full: so hold room for one.
            with suppress(OSError):
                self._write(_NEW_MANIFEST, self._read(MANIFEST), durable=False)
                self._has_spare = True


class HostMemory:
    """Holds what a directory would, for as long as the process lives."""

    fd = None

    def __init__(self) -> None:
        self._segments: dict[str, Sealed] = {}
        self._others: dict[str, bytes] = {}

    def open_manifest(self, fresh: Manifest | None) -> Manifest:
        if fresh is None:
            raise ValueError("a store in host memory needs its record sizes")
        self._manifest = fresh
        return fresh

    def read_manifest(self) -> Manifest:
        return self._manifest

    def last_segment(self) -> int:
        return 0

    def after_fork(self) -> None:
        """The child has a copy of its own."""

    def close(self) -> None:
        self.sweep(set(), 0)

    def open_extra(self, checkpoint: Checkpoint) -> Callable[[], bytes]:
        return partial(bytes, self._others[checkpoint.extra_name])

    def open_attachment(self, attachment: Attachment) -> Callable[[], bytes]:
        return partial(bytes, self._others[attachment.name])

    def open_segment(self, log: Log, manifest: Manifest, entry: SegmentEntry) -> Sealed:
        return self._segments[segment_name(entry.number)]

    def require_segments(self, snapshot: Snapshot) -> None:
        """Nobody else can reach them."""

    def write_manifest(self, manifest: Manifest, sealed: Sequence[Sealed], others: Mapping[str, bytes]) -> None:
        self._segments |= {segment_name(segment.describe()[0]): segment for segment in sealed}
        self._others |= others
        self._manifest = manifest

    def sweep(self, needed: set[str], next_segment: int) -> None:
        self._segments = {name: segment for name, segment in self._segments.items() if name in needed}
        self._others = {name: data for name, data in self._others.items() if name in needed}
