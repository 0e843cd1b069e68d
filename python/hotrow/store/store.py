"""The store: a row log, and the checkpoints that name its segments.

A commit seals the log's last segment and writes a manifest that lists all of them. Segments that a manifest names
are pinned: compaction may stop using them, but only the sweep after a later commit deletes them. A read-only opener
holds its segments open, so they outlive even that.
"""

import itertools
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrow.cpu.store.checksum import crc32c
from hotrow.cpu.store.control import Log
from hotrow.cpu.store.segment import segment_name
from hotrow.cpu.store.walk import Sealed
from hotrow.forking import renew_after_fork
from hotrow.store.ages import Ages
from hotrow.store.chunks import Chunk, Sealing
from hotrow.store.directory import MANIFEST, Directory, HostMemory, make_room_for_files
from hotrow.store.manifest import (
    Attachment,
    Checkpoint,
    ExtraEntry,
    Manifest,
    SegmentEntry,
    Snapshot,
    checked_sizes,
    new_manifest,
)
from hotrow.store.parsing import Json, integer
from hotrow.store.paths import make_directory
from hotrow.store.rows import StoredRows

Result = TypeVar("Result")
Step = Callable[[], object]  # the owner's part of a change of rows; it is repeated if Ctrl-C cuts it short
Attachments = Mapping[str, bytes] | None  # None for those of `origin`

KEPT_CHECKPOINTS = 2
UNNAMED = 0
SMALLEST_SEGMENT = 256 << 10
PURGES_PER_COPY, SMALLEST_PURGE = 16, 1 << 20

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _nothing() -> None:
    pass


class Contents(NamedTuple):
    """What the owner committed with some rows."""

    state: Json
    attachments: Mapping[str, Callable[[], bytes]]


class StoreStats(NamedTuple):
    rows: int
    bytes_read: int
    bytes_written: int
    live_bytes: int  # of the rows' latest values
    index_bytes: int
    bytes_held: int  # all files, those that only checkpoints need included


class Store(StoredRows):
    """Records of one fixed size per table, by table number and id. Safe to call from several threads.

    With `record_bytes` an unused `path` becomes a new store, and None one in host memory. `schema` and `state` are the
    owner's. `check` may refuse an existing store by raising, before anything in it changes, or may `redefine` it.
    `direct=False` goes through the page cache, as happens anyway on file systems without direct I/O.

    `indexed=False` is for copying. Such a store cannot `read`; it may be scanned, or have its rows replaced by distinct
    ones. `at_head=False` is for `without_rows`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        record_bytes: Sequence[int] | None,
        schema: Json | None = None,
        *,
        state: Json | None = None,
        read_only: bool = False,
        check: Callable[["Store"], None] | None = None,
        indexed: bool = True,
        at_head: bool = True,
        direct: bool = True,
        smallest_segment: int = SMALLEST_SEGMENT,
    ) -> None:
        fresh = None if record_bytes is None else new_manifest(record_bytes, schema or {}, state or {})
        self.path = None if path is None else os.path.realpath(path)
        self.read_only = read_only
        self.closed = False
        self._lock = threading.RLock()
        self._in_log: tuple[tuple[SegmentEntry, ...], int] | None = None  # what it last loaded, and its `changes`
        self._rewound = False  # whether the rows have stopped following from the head's
        self._maybe_written: list[Manifest] = []  # by commits that failed
        if self.path and fresh and not read_only:
            make_directory(Path(self.path))
        if self.path:
            make_room_for_files(1 + sum(bool(store.path) and not store.closed for store in list(_stores)))
        self._files = Directory(self.path, read_only) if self.path else HostMemory()
        self._logs: list[Log] = []
        # Not at exit, when the caller's own handler may still want to commit.
        weakref.finalize(self, _shut, self._logs, self._files).atexit = False
        _stores.add(self)
        renew_after_fork(self)
        try:
            self._manifest = self._files.open_manifest(fresh)
            self.schema, self.record_bytes = dict(self._manifest.schema), self._manifest.record_bytes
            self.numbers = self._manifest.numbers
            self.origin, self.attachments = self._manifest.head, dict[str, Callable[[], bytes]]()
            if check and self.path:
                check(self)
            elif fresh and fresh.record_bytes != self.record_bytes:
                raise ValueError(f"{self.path} holds records of {self.record_bytes} bytes, not {fresh.record_bytes}")
            next_segment = max(self._manifest.next_segment, self._files.last_segment() + 1)
            new_log = partial(Log, self.path, self._files.fd, self.record_bytes, self.numbers, next_segment)
            self._new_reader = partial(new_log, True, True, direct, smallest_segment)
            self.log = new_log(read_only, indexed, direct, smallest_segment)
            self._start, self._ages = -np.inf, Ages(self.log, ())
            self._logs.append(self.log)
            if at_head:
                self._following_writer(lambda: self._load(self._manifest.head))
            self._sweep()
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, path: str | os.PathLike[str], read_only: bool = False) -> "Store":
        return cls(path, None, read_only=read_only)

    @classmethod
    def without_rows(cls, path: str) -> "Store":
        """A reader of only the manifest. After a `restore` it can scan that checkpoint, and needs no other's files."""
        return cls(path, None, read_only=True, indexed=False, at_head=False)

    @property
    def manifest_path(self) -> str:
        return os.path.join(self.path or "", MANIFEST)

    @property
    def durable(self) -> bool:
        """Whether a commit would outlast the process."""
        return bool(self.path) and not self.read_only and not self.closed

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def state(self) -> Json:
        """That of `origin`, the snapshot that was last loaded or committed."""
        return self.origin.state

    @property
    def contents(self) -> Contents:
        """Those of the snapshot that was last loaded, until a commit."""
        return Contents(self.state, self.attachments)

    def redefine(self, record_bytes: Sequence[int], numbers: Sequence[int | None]) -> None:
        """For `check`: other tables, each with its number in the files or None if it is new. A commit stores this."""
        unused = iter(range(len(self.numbers), len(numbers)))
        self.record_bytes = checked_sizes(record_bytes)
        self.numbers = tuple(next(unused) if number is None else number for number in numbers)

    def by_position(self, counts: Sequence[int]) -> list[int]:
        """From a list by the tables' numbers in the files, which lacks those that were added later."""
        return [counts[number] if number < len(counts) else 0 for number in self.numbers]

    def by_number(self, values: Sequence[Result]) -> list[Result]:
        return [values[table] for table in np.argsort(self.numbers).tolist()]

    def join_tables(self, arrays: Mapping[int, NDArray[Any]]) -> tuple[list[int], bytes]:
        """For an attachment: by number, the length of each table's array, and all their bytes."""
        parts = self.by_number([arrays.get(table, np.empty(0)) for table in range(len(self.numbers))])
        return list(map(len, parts)), b"".join(part.tobytes() for part in parts)

    def split_tables(self, lengths: Sequence[int], joined: NDArray[Any]) -> dict[int, NDArray[Any]]:
        """Undoes `join_tables`."""
        parts = np.split(joined, list(itertools.accumulate(map(integer, lengths)))[:-1])
        return {table: parts[number] for table, number in enumerate(self.numbers) if number < len(parts)}

    def purge(self, before_undoing: Step = _nothing) -> bool:
        """Compacts some of the segments that have dead records or deletions. Returns whether others may be left.

        Only the next commit deletes their files. So a failure takes the copies back, or no commit might have room.
        """
        with self._lock:
            try:
                with self.undoing(before_undoing):
                    before, more = self.stats(), True
                    end = before.bytes_written + max(before.live_bytes // PURGES_PER_COPY, SMALLEST_PURGE)
                    while more and self.stats().bytes_written < end:
                        more = self.log.purge_step()
                    self.log.snapshot()  # which writes out the last rows
                return more
            finally:
                self._sweep()

    def seal(self) -> Sealing:
        with self._lock:
            sealing = Sealing(*self.log.snapshot())
            self._sweep()  # nothing needs to stay pinned
            return sealing

    def stats(self) -> StoreStats:
        rows, read, written, live, index, segments = self.log.counters()
        held = sum((self._pinned_segments | segments).values()) + self._other_bytes
        return StoreStats(rows, read, written, live, index, held)

    def checkpoint(
        self,
        state: Json,
        extra: bytes | None = None,
        *,
        attachments: Attachments = None,
        keep: bool = False,
        automatic: bool = False,
    ) -> Checkpoint:
        """Commits under a new id. Kept are the last two, and those marked `keep` until they are released.

        An `automatic` one is made on the caller's behalf: it is neither one of the two nor what `restore` prefers.
        """
        with self._lock:
            snapshot, sealed, files = self._snapshot(state, attachments)
            manifest = self._manifest
            entry = None if extra is None else ExtraEntry(len(extra), crc32c(extra))
            token = int.from_bytes(os.urandom(8), "little") >> 2
            made = Checkpoint(manifest.next_checkpoint, token, keep, automatic, entry, snapshot)
            checkpoints = [*manifest.checkpoints, made]
            recent = [each.id for each in checkpoints if not each.automatic][-KEPT_CHECKPOINTS:]
            kept = tuple(each for each in checkpoints if each.keep or each.id in recent)
            manifest = replace(self._headed_by(snapshot), checkpoints=kept, next_checkpoint=made.id + 1)
            self._commit(manifest, sealed, files if extra is None else files | {made.extra_name: extra})
            return made

    def commit(self, state: Json, attachments: Attachments = None) -> None:
        """Makes the current rows the ones that the store opens with."""
        with self._lock:
            snapshot, sealed, files = self._snapshot(state, attachments)
            if (manifest := self._headed_by(snapshot)) != self._manifest or self._maybe_written:
                self._commit(manifest, sealed, files)
            self.origin, self.attachments = snapshot, {}

    def checkpoints(self) -> list[int]:
        with self._lock:
            for log in self._logs:
                log.check_usable(False)
            self._reread_manifest()
            return [checkpoint.id for checkpoint in self._manifest.checkpoints]

    def kept_states(self) -> list[Json]:
        return [snapshot.state for snapshot in self._manifest.snapshots()]

    def release(self, id: int) -> None:
        with self._lock:
            self.log.check_usable(True)
            released = self._manifest.find(operator.index(id))
            kept = tuple(each for each in self._manifest.checkpoints if each is not released)
            head = self._manifest.head
            if not self.path:  # nothing will open this store again
                head = Snapshot((), (), head.state)
            self._write_manifest(replace(self._manifest, head=head, checkpoints=kept), [], {})

    def restore(
        self,
        id: int | None = None,
        token: int | None = None,
        *,
        prepare: Callable[[Contents], Step] = lambda _: _nothing,
    ) -> bytes | None:
        """Goes back to a checkpoint and returns its extra bytes.

        `prepare` gets its contents and may refuse it. The step that it returns runs if and only if the rows change.
        The id `UNNAMED` stands for whichever kept snapshot has `token` as its fingerprint.
        """

        def attempt() -> bytes | None:
            if token is not None and id == UNNAMED:
                self._load(self._manifest.find_unnamed(token), prepare)
                return None
            checkpoint = self._manifest.find(id, token)
            extra = self._files.open_extra(checkpoint)() if checkpoint.extra else None
            self._load(checkpoint.snapshot, prepare)
            return extra

        with self._lock:
            self.log.check_usable(False)
            self._reread_manifest()
            extra = self._following_writer(attempt)
            self._sweep()
            return extra

    def refill(
        self,
        chunks: Iterable[Chunk],
        then: Step = _nothing,
        tables: Iterable[int] | None = None,
        time: float | None = None,
    ) -> None:
        """Replaces all rows or those of some `tables`, or after an exception none. Rows without a time get `time`.

        `then` runs at once if the rows were replaced, before the slow deleting.
        """
        with self._lock:
            filled: list[bool] = []  # Ctrl-C may come just too late to undo it
            try:
                with self.undoing(filled.clear):
                    self._ages, self._rewound = Ages(self.log, ()), True
                    self.log.time = self.log.time if time is None else time
                    if tables is None:
                        self.log.load([], [0] * len(self.record_bytes))
                    for table in tables or ():
                        self.delete(table, self.log.stored_ids(table))
                    for chunk in chunks:
                        self.append(*chunk)
                    filled.append(True)
                then()
            except KeyboardInterrupt:
                if filled:
                    then()
                raise
            finally:
                self._sweep()

    @contextmanager
    def undoing(self, first: Step = _nothing) -> Iterator[None]:
        """After an exception, calls `first` and brings back the rows and the time from before."""
        with self._lock:
            self.log.check_usable(True)
            before, time = Sealing(*self.log.snapshot()), self.log.time
            try:
                yield
            except GeneratorExit:  # from the collector, maybe long after a Ctrl-C that kept `with` from ending
                raise
            except BaseException:
                first()
                self.log.time = time
                self.log.load(before.segments, before.rows)
                raise

    def close(self) -> None:
        """Lets go of the files and the lock. What was not committed is dropped."""
        with self._lock:
            self.closed, self.attachments = True, {}
            _shut(self._logs, self._files)  # not the finalizer, which would not run again after Ctrl-C

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reread_manifest(self) -> bool:
        """Catches a reader up with the writer's manifest. Returns whether that had changed."""
        if not self.read_only:
            return False
        before, self._manifest = self._manifest, self._files.read_manifest()
        return self._manifest != before

    def _following_writer(self, attempt: Callable[[], Result]) -> Result:
        """A writer may delete a file between a reader's look at the manifest and its opening the file."""
        while True:
            try:
                return attempt()
            except FileNotFoundError:
                if not self._reread_manifest():
                    raise

    def _load(self, snapshot: Snapshot, prepare: Callable[[Contents], Step] | None = None) -> None:
        sealed = [self._files.open_segment(self.log, self._manifest, entry) for entry in snapshot.segments]
        attachments = {name: self._files.open_attachment(each) for name, each in snapshot.attachments.items()}
        for segment in sealed if prepare else ():
            segment.check_keys(self.log)
        step = prepare(Contents(snapshot.state, attachments)) if prepare else _nothing
        try:
            step()
        except KeyboardInterrupt:
            step()
            raise
        finally:
            self.origin, self.attachments, self._ages = snapshot, attachments, Ages(self.log, ())
            self._rewound = snapshot.segments != self._manifest.head.segments or bool(self._maybe_written)
            if self._in_log != (snapshot.segments, self.log.changes):  # as when a restore follows the opening
                self._in_log = None
                self.log.load(sealed, self.by_position(snapshot.rows))
                self._in_log = snapshot.segments, self.log.changes

    def _snapshot(self, state: Json, given: Attachments) -> tuple[Snapshot, list[Sealed], dict[str, bytes]]:
        """With its segments, and the files that it needs and the store lacks."""
        self.log.check_usable(True)
        sealed, rows, _ = self.log.snapshot()
        entries = tuple(SegmentEntry(*segment.describe()) for segment in sealed)
        attached = self.origin.attachments if given is None else {name: Attachment.of(given[name]) for name in given}
        snapshot = Snapshot(entries, tuple(self.by_number(rows)), json.loads(json.dumps(state)), attached)
        self._files.require_segments(snapshot)
        stored = self._manifest.other_files()
        files = {attached[name].name: data for name, data in (given or {}).items() if attached[name].name not in stored}
        return snapshot, sealed, files

    def _headed_by(self, snapshot: Snapshot) -> Manifest:
        schema = json.loads(json.dumps(self.schema))
        return replace(
            self._manifest, head=snapshot, schema=schema, record_bytes=self.record_bytes, numbers=self.numbers
        )

    def _commit(self, manifest: Manifest, sealed: Sequence[Sealed], files: Mapping[str, bytes]) -> None:
        """A reader may have seen a commit that failed, so the counts pass those too."""
        seen = [manifest, *self._maybe_written]
        commits, rewinds = max(each.commits for each in seen) + 1, max(each.rewinds for each in seen) + self._rewound
        self._write_manifest(replace(manifest, commits=commits, rewinds=rewinds), sealed, files)
        self.origin, self.attachments, self._rewound = manifest.head, {}, False

    def _write_manifest(self, manifest: Manifest, sealed: Sequence[Sealed], files: Mapping[str, bytes]) -> None:
        manifest = replace(manifest, next_segment=max(manifest.next_segment, max(manifest.segments(), default=0) + 1))
        # Should this fail or be interrupted, a crash could leave either manifest: both keep their files.
        self._maybe_written.append(manifest)
        try:
            self._files.write_manifest(manifest, sealed, files)
        except OSError:
            with suppress(OSError):  # going back frees the room that the attempt took, which a full disk needs
                self._manifest = replace(self._manifest, commits=manifest.commits + 1, rewinds=manifest.rewinds + 1)
                self._files.write_manifest(self._manifest, [], {})
                self._maybe_written.clear()
                self._sweep()
            raise
        self._manifest = manifest
        self._maybe_written.clear()
        self._sweep()

    def _sweep(self) -> None:
        self._pinned_segments = self._manifest.segments()
        self._other_bytes = sum(self._manifest.other_files().values())
        if self.read_only:
            return
        manifests = [self._manifest, *self._maybe_written]
        named = {number for each in manifests for number in each.segments()}
        in_use, next_segment = self.log.pin_only(named)
        others = (each.other_files() for each in manifests)
        self._files.sweep(set(map(segment_name, named | in_use)).union(*others), next_segment)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.closed |= bool(self.path) and not self.read_only
        self._files.after_fork()
        for log in self._logs:
            log.after_fork()


def _shut(logs: list[Log], files: Directory | HostMemory) -> None:
    for log in logs:
        log.close()
    files.close()
