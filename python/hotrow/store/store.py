"""The store: a row log, and the checkpoints that name its segments.

A commit seals the log's last segment and publishes a manifest that lists all of them. Segments that a manifest names
are pinned: compaction may stop using them, but only the sweep after a later commit deletes them. A read-only opener
holds its segments open, so they outlive even that.
"""

import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrow.cpu.store.checksum import crc32c
from hotrow.cpu.store.control import Log, Sealed
from hotrow.cpu.store.segment import segment_name
from hotrow.forking import renew_after_fork
from hotrow.store.directory import Directory, HostMemory, make_directory, make_room_for_files
from hotrow.store.manifest import LARGEST_RECORD, Checkpoint, ExtraEntry, Json, Manifest, SegmentEntry, Snapshot

Ids = NDArray[np.int64]
Records = NDArray[np.uint8]
Result = TypeVar("Result")
Step = Callable[[], object]  # the owner's part of a change of rows; it is repeated if Ctrl-C cuts it short

KEPT_CHECKPOINTS = 2
UNNAMED = 0
SMALLEST_SEGMENT = 256 << 10
SCANNED_BYTES, SCANNED_BYTES_A_TABLE = 256 << 10, 8 << 10

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _nothing() -> None:
    pass


class StoreStats(NamedTuple):
    rows: int
    bytes_read: int
    bytes_written: int
    live_bytes: int  # of the rows' latest values
    index_bytes: int
    bytes_held: int  # all segments and extras, those that only checkpoints need included


class Store:
    """Records of one fixed size per table, by table number and id. Safe to call from several threads.

    With `record_bytes` an unused `path` becomes a new store, and None one in host memory. `schema` and `state` are the
    owner's, and `check` may refuse an existing store by raising, before anything in it changes. `direct=False` goes
    through the page cache, as happens anyway on file systems without direct I/O.

    `indexed=False` is for copying in bounded memory. Such a store cannot `read`; it may be scanned, which then gives
    the older values of a row before the latest, or have its rows replaced by distinct ones. With `at_head=False`
    a reader has no rows until it calls `restore`, and so needs no files but that checkpoint's.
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
        fresh = None if record_bytes is None else _new_manifest(record_bytes, schema or {}, state or {})
        self.path = None if path is None else os.path.realpath(path)
        self.read_only = read_only
        self.closed = False
        self._lock = threading.RLock()
        self._maybe_published: list[Manifest] = []  # by commits that failed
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
            self.origin = self._manifest.head
            if check and self.path:
                check(self)
            if fresh and fresh.record_bytes != self.record_bytes:
                raise ValueError(f"{self.path} holds records of {self.record_bytes} bytes, not {fresh.record_bytes}")
            next_segment = max(self._manifest.next_segment, self._files.last_segment() + 1)
            self.log = Log(
                self.path, self._files.fd, self.record_bytes, next_segment, read_only, indexed, direct, smallest_segment
            )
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

    @property
    def commits(self) -> bool:
        """Whether a commit would outlast the process."""
        return bool(self.path) and not self.read_only and not self.closed

    @property
    def record_bytes(self) -> tuple[int, ...]:
        return self._manifest.record_bytes

    @property
    def schema(self) -> Json:
        return self._manifest.schema

    @property
    def state(self) -> Json:
        """That of `origin`, the snapshot that was last loaded or committed."""
        return self.origin.state

    def read(self, table: int | Ids, ids: Ids, out: Records) -> NDArray[np.bool_]:
        """Fills in the rows of `out` that were ever written, and returns which. Each may have its own table."""
        return self.log.read_records(table, ids, out)

    def append(self, table: int | Ids, ids: Ids, records: Records) -> None:
        self.log.append_records(table, ids, records)

    def scan(self) -> Iterator[tuple[int, Ids, Records]]:
        """Every written row, a few at a time, each table's in the order on disk. Nothing may be appended meanwhile."""
        # Tables lie interleaved, so the more there are, the more must be read for each to have a chunk's worth.
        enough = max(SCANNED_BYTES, SCANNED_BYTES_A_TABLE * len(self.record_bytes))
        keys, parts, size = [], [], 0
        for segment in self.seal()[0]:
            cursor = self.log.check_keys(segment)
            while step := self.log.read_next(segment, cursor):
                keys.append(step[0] + np.array([0, 0, size]))
                parts.append(step[1])
                if (size := size + len(step[1])) >= enough:
                    yield from self._by_table(keys, b"".join(parts))
                    keys, parts, size = [], [], 0
        yield from self._by_table(keys, b"".join(parts))

    def _by_table(self, keys: list[Ids], data: bytes) -> Iterator[tuple[int, Ids, Records]]:
        if data:
            tables, ids, starts = np.concatenate(keys).T
            order = np.argsort(tables, kind="stable")
            for its in np.split(order, np.flatnonzero(np.diff(tables[order])) + 1):
                size = self.record_bytes[table := tables.item(its[0])]
                at_every_byte: Records = np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))
                yield table, ids[its], at_every_byte[starts[its]]

    def repair(self, records_for: Callable[[int, Ids], Records]) -> dict[int, Ids]:
        """Reads every row, gives the damaged ones new records, and returns their ids by table."""
        self.log.check_usable(True)
        damaged: dict[int, list[Ids]] = {}
        for segment in self.seal()[0]:
            keys = np.array(self.log.damaged_rows(segment), np.int64).reshape(-1, 2)
            for table in np.unique(keys[:, 0]).tolist():
                ids = keys[keys[:, 0] == table, 1]
                self.log.append_records(table, ids, records_for(table, ids), compact=False)  # it would meet the others
                damaged.setdefault(table, []).append(ids)
        return {table: np.sort(np.concatenate(parts)) for table, parts in damaged.items()}

    def row_counts(self) -> list[int]:
        """How many rows of each table were ever written."""
        return self.seal()[1]

    def seal(self) -> tuple[list[Sealed], list[int]]:
        """Writes out the last rows, and returns all segments and the row counts."""
        with self._lock:
            snapshot = self.log.snapshot()
            self._sweep()  # nothing needs to stay pinned
            return snapshot

    def stats(self) -> StoreStats:
        rows, read, written, live, index, segments = self.log.counters()
        held = sum((self._pinned_segments | segments).values()) + self._extra_bytes
        return StoreStats(rows, read, written, live, index, held)

    def checkpoint(
        self, state: Json, extra: bytes | None = None, *, keep: bool = False, automatic: bool = False
    ) -> Checkpoint:
        """Commits under a new id. Kept are the last two, and those marked `keep` until they are released.

        An `automatic` one is made on the caller's behalf: it is neither one of the two nor what `restore` prefers.
        """
        with self._lock:
            snapshot, sealed = self._snapshot(state)
            manifest = self._manifest
            entry = None if extra is None else ExtraEntry(len(extra), crc32c(extra))
            token = int.from_bytes(os.urandom(8), "little") >> 2
            made = Checkpoint(manifest.next_checkpoint, token, keep, automatic, entry, snapshot)
            checkpoints = [*manifest.checkpoints, made]
            recent = [each.id for each in checkpoints if not each.automatic][-KEPT_CHECKPOINTS:]
            kept = tuple(each for each in checkpoints if each.keep or each.id in recent)
            manifest = replace(manifest, checkpoints=kept, next_checkpoint=made.id + 1)
            extras = {} if extra is None else {made.extra_name: extra}
            self._publish(replace(manifest, head=snapshot), sealed, extras)
            self.origin = snapshot
            return made

    def commit(self, state: Json) -> None:
        """Makes the current rows the ones that the store opens with."""
        with self._lock:
            snapshot, sealed = self._snapshot(state)
            if snapshot != self._manifest.head or self._maybe_published:
                self._publish(replace(self._manifest, head=snapshot), sealed, {})
            self.origin = snapshot

    def checkpoints(self) -> list[int]:
        with self._lock:
            for log in self._logs:
                log.check_usable(False)
            self._refresh()
            return [checkpoint.id for checkpoint in self._manifest.checkpoints]

    def kept_states(self) -> list[Json]:
        return [snapshot.state for snapshot in self._manifest.snapshots()]

    def release(self, id: int) -> None:
        with self._lock:
            self.log.check_usable(True)
            released = self._find(operator.index(id))
            kept = tuple(each for each in self._manifest.checkpoints if each is not released)
            head = self._manifest.head
            if not self.path:  # nothing will open this store again
                head = replace(head, segments=(), rows=(0,) * len(head.rows))
            self._publish(replace(self._manifest, head=head, checkpoints=kept), [], {})

    def restore(
        self,
        id: int | None = None,
        token: int | None = None,
        *,
        prepare: Callable[[Json], Step] = lambda _: _nothing,
    ) -> bytes | None:
        """Goes back to a checkpoint and returns its extra bytes.

        `prepare` gets its state and may refuse it. The step that it returns runs if and only if the rows change.
        The id `UNNAMED` stands for whichever kept snapshot has `token` as its fingerprint.
        """

        def attempt() -> bytes | None:
            if token is not None and id == UNNAMED:
                self._load(self._find_unnamed(token), prepare)
                return None
            checkpoint = self._find(id, token)
            extra = self._files.read_extra(checkpoint) if checkpoint.extra else None
            self._load(checkpoint.snapshot, prepare)
            return extra

        with self._lock:
            self.log.check_usable(False)
            self._refresh()
            extra = self._following_writer(attempt)
            self._sweep()
            return extra

    def refill(self, chunks: Iterable[tuple[int, Ids, Records]], then: Step = _nothing) -> None:
        """Replaces all rows, or after an exception none. `then` runs at once if it did, before the slow deleting."""
        with self._lock:
            self.log.check_usable(True)
            sealed, rows = self.log.snapshot()
            try:
                self.log.load([], [0] * len(rows))
                for chunk in chunks:
                    self.append(*chunk)
            except BaseException:
                self.log.load(sealed, rows)
                raise
            else:
                try:
                    then()
                except KeyboardInterrupt:
                    then()
                    raise
            finally:
                self._sweep()

    def close(self) -> None:
        """Lets go of the files and the lock. What was not committed is dropped."""
        with self._lock:
            self.closed = True
            _shut(self._logs, self._files)  # not the finalizer, which would not run again after Ctrl-C

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, id: int | None, token: int | None = None) -> Checkpoint:
        checkpoints, id = self._manifest.checkpoints, None if id is None else operator.index(id)
        if id is None and checkpoints:
            return max(checkpoints, key=lambda each: (not each.automatic, each.id))
        for checkpoint in checkpoints:
            if checkpoint.id == id:
                if token not in (None, checkpoint.token):
                    raise ValueError(f"checkpoint {id} was made by other tables than these")
                return checkpoint
        if not checkpoints:
            raise ValueError("the tables have no checkpoint")
        raise ValueError(f"there is no checkpoint {id}; those kept are {[each.id for each in checkpoints]}")

    def _find_unnamed(self, fingerprint: int) -> Snapshot:
        for snapshot in self._manifest.snapshots():
            if snapshot.fingerprint() == fingerprint:
                return snapshot
        raise ValueError("the rows that were named belong to other tables than these, or are no longer kept")

    def _refresh(self) -> bool:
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
                if not self._refresh():
                    raise

    def _load(self, snapshot: Snapshot, prepare: Callable[[Json], Step] | None = None) -> None:
        sealed = self._files.open_segments(self.log, snapshot)
        for segment in sealed if prepare else ():
            self.log.check_keys(segment)
        step = prepare(snapshot.state) if prepare else _nothing
        try:
            step()
        except KeyboardInterrupt:
            step()
            raise
        finally:
            self.origin = snapshot
            self.log.load(sealed, snapshot.rows)

    def _snapshot(self, state: Json) -> tuple[Snapshot, list[Sealed]]:
        self.log.check_usable(True)
        sealed, rows = self.log.snapshot()
        entries = tuple(SegmentEntry(*segment.describe()) for segment in sealed)
        snapshot = Snapshot(entries, tuple(rows), json.loads(json.dumps(state)))
        self._files.require_segments(snapshot)
        return snapshot, sealed

    def _publish(self, manifest: Manifest, sealed: Sequence[Sealed], extras: Mapping[str, bytes]) -> None:
        manifest = replace(manifest, next_segment=max(manifest.next_segment, max(manifest.segments(), default=0) + 1))
        # Should this fail or be interrupted, a crash could leave either manifest: both keep their files.
        self._maybe_published.append(manifest)
        try:
            self._files.publish(manifest, sealed, extras)
        except OSError:
            with suppress(OSError):  # going back frees the room that the attempt took, which a full disk needs
                self._files.publish(self._manifest, [], {})
                self._maybe_published.clear()
                self._sweep()
            raise
        self._manifest = manifest
        self._maybe_published.clear()
        self._sweep()

    def _sweep(self) -> None:
        self._pinned_segments = self._manifest.segments()
        self._extra_bytes = sum(self._manifest.extras().values())
        if self.read_only:
            return
        manifests = [self._manifest, *self._maybe_published]
        named = {number for each in manifests for number in each.segments()}
        in_use, next_segment = self.log.pin_only(named)
        extras = (each.extras() for each in manifests)
        self._files.sweep(set(map(segment_name, named | in_use)).union(*extras), next_segment)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self.closed |= bool(self.path) and not self.read_only
        self._files.after_fork()
        for log in self._logs:
            log.after_fork()


def _new_manifest(record_bytes: Sequence[int], schema: Json, state: Json) -> Manifest:
    sizes = tuple(map(operator.index, record_bytes))
    for size in sizes:
        if not 1 <= size <= LARGEST_RECORD:
            raise ValueError(f"a stored row takes from 1 to {LARGEST_RECORD} bytes, not {size}")
    return Manifest(sizes, json.loads(json.dumps(schema)), Snapshot((), (0,) * len(sizes), state))


def _shut(logs: list[Log], files: Directory | HostMemory) -> None:
    for log in logs:
        log.close()
    files.close()
