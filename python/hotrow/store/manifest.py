"""The manifest: which segments make up the tables and each kept checkpoint. See docs/storage-format.md.

Decoding trusts nothing: whatever passes is safe to hand to the row log.
"""

import hashlib
import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hotrow.store.parsing import Json, JsonFormat, integer, matching, typed

VERSION = 2
LARGEST_RECORD = 1 << 28
_FORMAT = JsonFormat("the manifest", b"hotrow-store", VERSION)
_SMALLEST_STORED_ROW = 7  # one byte, its checksum and its key


class SegmentEntry(NamedTuple):
    number: int
    size: int
    checksum: int


class ExtraEntry(NamedTuple):
    size: int
    checksum: int


class Attachment(NamedTuple):
    """Bytes that belong to a snapshot. Their file is named after them, so snapshots share those that are the same."""

    size: int
    digest: str

    @classmethod
    def of(cls, data: bytes) -> "Attachment":
        return cls(len(data), hashlib.sha256(data).hexdigest()[:32])

    @property
    def name(self) -> str:
        return f"{self.digest}.data"


@dataclass(frozen=True)
class Snapshot:
    """The rows at one moment, and the owner's `state` and `attachments` at that moment."""

    segments: tuple[SegmentEntry, ...]
    rows: tuple[int, ...]  # by the tables' numbers, without those that were added later
    state: Json
    attachments: dict[str, Attachment] = field(default_factory=dict)

    def fingerprint(self) -> int:
        """Catalogs and pickles hold these, so that of a snapshot of version 1 must stay what it was."""
        fields = {name: value for name, value in vars(self).items() if value or name != "attachments"}
        return int.from_bytes(hashlib.sha256(json.dumps(fields).encode()).digest()[:8], "little") >> 2


@dataclass(frozen=True)
class Checkpoint:
    """`token` is random, and tells this checkpoint from those with the same id in other stores."""

    id: int
    token: int
    keep: bool
    automatic: bool
    extra: ExtraEntry | None
    snapshot: Snapshot = field(repr=False)

    @property
    def extra_name(self) -> str:
        return f"{self.id:08}-{self.token:016x}.extra"


@dataclass(frozen=True)
class Manifest:
    record_bytes: tuple[int, ...]
    numbers: tuple[int, ...]  # each table's in the files
    schema: Json
    head: Snapshot
    checkpoints: tuple[Checkpoint, ...] = ()
    next_segment: int = 1
    next_checkpoint: int = 1
    version1_record_bytes: tuple[int, ...] = ()  # those of the segments that do not list their own
    commits: int = 0
    rewinds: int = 0  # the commits whose rows do not follow from those of the commit before
    version: int = field(default=VERSION, compare=False)  # of the file that it was read from

    def find(self, id: int | None, token: int | None = None) -> Checkpoint:
        checkpoints, id = self.checkpoints, None if id is None else operator.index(id)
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

    def find_unnamed(self, fingerprint: int) -> Snapshot:
        for snapshot in self.snapshots():
            if snapshot.fingerprint() == fingerprint:
                return snapshot
        raise ValueError("the rows that were named belong to other tables than these, or are no longer kept")

    def snapshots(self) -> list[Snapshot]:
        return [self.head, *(checkpoint.snapshot for checkpoint in self.checkpoints)]

    def segments(self) -> dict[int, int]:
        """The size of every segment that it needs, by number."""
        return {entry.number: entry.size for snapshot in self.snapshots() for entry in snapshot.segments}

    def other_files(self) -> dict[str, int]:
        """The size of every extra and attachment, by name."""
        attached = {each.name: each.size for snapshot in self.snapshots() for each in snapshot.attachments.values()}
        return attached | {each.extra_name: each.extra.size for each in self.checkpoints if each.extra}


def checked_sizes(record_bytes: Sequence[int]) -> tuple[int, ...]:
    for size in (sizes := tuple(map(operator.index, record_bytes))):
        if not 1 <= size <= LARGEST_RECORD:
            raise ValueError(f"a stored row takes from 1 to {LARGEST_RECORD} bytes, not {size}")
    return sizes


def new_manifest(record_bytes: Sequence[int], schema: Json, state: Json) -> Manifest:
    numbers, head = tuple(range(len(record_bytes))), Snapshot((), (0,) * len(record_bytes), state)
    return Manifest(checked_sizes(record_bytes), numbers, json.loads(json.dumps(schema)), head)


def encode(manifest: Manifest) -> bytes:
    return _FORMAT.encode({name: value for name, value in vars(manifest).items() if name != "version"})


def decode(data: bytes, path: str) -> Manifest:
    return _FORMAT.decode(data, path, _manifest)


def _require_ascending(numbers: list[int]) -> None:
    if numbers != sorted(set(numbers)):
        raise ValueError("numbers are out of order")


def _snapshot(fields: Json, tables: int, next_segment: int) -> Snapshot:
    typed(fields, dict)
    segments = tuple(
        SegmentEntry(integer(number, 1, next_segment), integer(size, 1, 1 << 32), integer(checksum, 0, 1 << 32))
        for number, size, checksum in typed(fields["segments"], list)
    )
    _require_ascending([entry.number for entry in segments])
    rows = tuple(map(integer, typed(fields["rows"], list)))
    if len(rows) > tables or sum(rows) * _SMALLEST_STORED_ROW > sum(entry.size for entry in segments):
        raise ValueError("the row counts do not fit the segments")
    attachments = {name: _attachment(*entry) for name, entry in typed(fields.get("attachments", {}), dict).items()}
    return Snapshot(segments, rows, typed(fields["state"], dict), attachments)


def _attachment(size: Any, digest: Any) -> Attachment:
    return Attachment(integer(size), matching("[0-9a-f]{32}", digest))


def _sizes(sizes: Any) -> tuple[int, ...]:
    return tuple(integer(size, 1, LARGEST_RECORD + 1) for size in typed(sizes, list))


def _manifest(fields: Json, version: int) -> Manifest:
    record_bytes = _sizes(fields["record_bytes"])
    if version == 1:
        fields |= {"numbers": list(range(len(record_bytes))), "version1_record_bytes": list(record_bytes)}
        fields |= {"commits": 0, "rewinds": 0}
    if sorted(numbers := tuple(map(integer, fields["numbers"]))) != list(range(len(record_bytes))):
        raise ValueError("the tables' numbers do not fit their records")
    next_segment, next_checkpoint = integer(fields["next_segment"], 1), integer(fields["next_checkpoint"], 1)
    checkpoints = tuple(
        Checkpoint(
            integer(entry["id"], 1, next_checkpoint),
            integer(entry["token"]),
            typed(entry["keep"], bool),
            typed(entry["automatic"], bool),
            None if entry["extra"] is None else ExtraEntry(*map(integer, entry["extra"])),
            _snapshot(entry["snapshot"], len(record_bytes), next_segment),
        )
        for entry in typed(fields["checkpoints"], list)
    )
    _require_ascending([checkpoint.id for checkpoint in checkpoints])
    head = _snapshot(fields["head"], len(record_bytes), next_segment)
    schema, of_version1 = typed(fields["schema"], dict), _sizes(fields["version1_record_bytes"])
    counters = next_segment, next_checkpoint, of_version1, integer(fields["commits"]), integer(fields["rewinds"])
    return Manifest(record_bytes, numbers, schema, head, checkpoints, *counters, version)
