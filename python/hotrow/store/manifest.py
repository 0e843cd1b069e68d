"""The manifest: which segments make up the tables and each kept checkpoint. See docs/storage-format.md.

Decoding trusts nothing: whatever passes is safe to hand to the row log.
"""

import errno
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hotrow.cpu.store.checksum import crc32c

VERSION = 1
LARGEST_RECORD = 1 << 28
_HEADER = re.compile(rb"hotrow-store ([0-9]{1,9}) (.*)")
_SMALLEST_STORED_ROW = 7  # one byte, its checksum and its key

Json = dict[str, Any]


class SegmentEntry(NamedTuple):
    number: int
    size: int
    checksum: int


class ExtraEntry(NamedTuple):
    size: int
    checksum: int


@dataclass(frozen=True)
class Snapshot:
    """The rows at one moment, and the owner's `state` at that moment."""

    segments: tuple[SegmentEntry, ...]
    rows: tuple[int, ...]
    state: Json

    def fingerprint(self) -> int:
        return int.from_bytes(hashlib.sha256(json.dumps(vars(self)).encode()).digest()[:8], "little") >> 2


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
    schema: Json
    head: Snapshot
    checkpoints: tuple[Checkpoint, ...] = ()
    next_segment: int = 1
    next_checkpoint: int = 1

    def snapshots(self) -> list[Snapshot]:
        return [self.head, *(checkpoint.snapshot for checkpoint in self.checkpoints)]

    def segments(self) -> dict[int, int]:
        """The size of every segment that it needs, by number."""
        return {entry.number: entry.size for snapshot in self.snapshots() for entry in snapshot.segments}

    def extras(self) -> dict[str, int]:
        return {checkpoint.extra_name: checkpoint.extra.size for checkpoint in self.checkpoints if checkpoint.extra}


def damage(what: str, path: str) -> OSError:
    return OSError(errno.EBADMSG, what, path)


def encode(manifest: Manifest) -> bytes:
    body = json.dumps(manifest, default=vars, separators=(",", ":")).encode() + b"\n"
    return b"hotrow-store %d %08x\n" % (VERSION, crc32c(body)) + body


def decode(data: bytes, path: str) -> Manifest:
    first_line, _, body = data.partition(b"\n")
    header = _HEADER.fullmatch(first_line)
    if header and int(header[1]) > VERSION:
        message = f"the store has format version {int(header[1])}, and this release of hotrow reads up to {VERSION}"
        raise OSError(errno.ENOTSUP, message, path)
    if not header or header[1] != b"1" or header[2] != b"%08x" % crc32c(body):
        raise damage("the manifest is damaged", path)
    try:
        return _manifest(json.loads(body))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damage(f"the manifest is malformed ({error!r})", path) from error


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _integer(value: Any, low: int = 0, end: int = 1 << 62) -> int:
    if not low <= _typed(value, int) < end:
        raise ValueError(f"{value} is out of range")
    return value


def _require_ascending(numbers: list[int]) -> None:
    if numbers != sorted(set(numbers)):
        raise ValueError("numbers are out of order")


def _snapshot(fields: Json, tables: int, next_segment: int) -> Snapshot:
    segments = tuple(
        SegmentEntry(_integer(number, 1, next_segment), _integer(size, 1, 1 << 32), _integer(checksum, 0, 1 << 32))
        for number, size, checksum in _typed(fields["segments"], list)
    )
    _require_ascending([entry.number for entry in segments])
    rows = tuple(map(_integer, _typed(fields["rows"], list)))
    if len(rows) != tables or sum(rows) * _SMALLEST_STORED_ROW > sum(entry.size for entry in segments):
        raise ValueError("the row counts do not fit the segments")
    return Snapshot(segments, rows, _typed(fields["state"], dict))


def _manifest(fields: Json) -> Manifest:
    record_bytes = tuple(_integer(size, 1, LARGEST_RECORD + 1) for size in _typed(fields["record_bytes"], list))
    next_segment, next_checkpoint = _integer(fields["next_segment"], 1), _integer(fields["next_checkpoint"], 1)
    checkpoints = tuple(
        Checkpoint(
            _integer(entry["id"], 1, next_checkpoint),
            _integer(entry["token"]),
            _typed(entry["keep"], bool),
            _typed(entry["automatic"], bool),
            None if entry["extra"] is None else ExtraEntry(*map(_integer, entry["extra"])),
            _snapshot(entry["snapshot"], len(record_bytes), next_segment),
        )
        for entry in _typed(fields["checkpoints"], list)
    )
    _require_ascending([checkpoint.id for checkpoint in checkpoints])
    head = _snapshot(fields["head"], len(record_bytes), next_segment)
    return Manifest(record_bytes, _typed(fields["schema"], dict), head, checkpoints, next_segment, next_checkpoint)
