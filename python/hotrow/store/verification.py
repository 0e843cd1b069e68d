"""Reads everything that a store's manifest names, in little memory and beside its writer."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from hotrow.cpu.store.control import Log
from hotrow.cpu.store.segment import segment_name
from hotrow.store.chunks import damaged_rows
from hotrow.store.directory import Directory
from hotrow.store.manifest import Manifest, SegmentEntry
from hotrow.store.parsing import damage


def _check_segment(files: Directory, manifest: Manifest, entry: SegmentEntry) -> None:
    log = Log(files.path, files.fd, manifest.record_bytes, manifest.numbers, 0, True, False, True, 0)
    log.load([segment := files.open_segment(log, manifest, entry)], [0] * len(manifest.numbers))
    if count := len(damaged_rows(log, segment)):
        raise damage(f"{count:,} of the segment's records are damaged", f"{files.path}/{segment_name(entry.number)}")


def _read(open_file: Callable[..., Callable[[], bytes]], entry: object) -> None:
    open_file(entry)()


def _checks(files: Directory, manifest: Manifest) -> dict[str, tuple[int, Callable[[], object]]]:
    """By file: its size, and what reads it."""
    checks: dict[str, tuple[int, Callable[[], object]]] = {}
    for snapshot in manifest.snapshots():
        for entry in snapshot.segments:
            checks[segment_name(entry.number)] = entry.size, partial(_check_segment, files, manifest, entry)
        for attachment in snapshot.attachments.values():
            checks[attachment.name] = attachment.size, partial(_read, files.open_attachment, attachment)
    for checkpoint in manifest.checkpoints:
        if checkpoint.extra:
            checks[checkpoint.extra_name] = checkpoint.extra.size, partial(_read, files.open_extra, checkpoint)
    return checks


def verify(path: str) -> Iterator[tuple[int, OSError | None]]:
    """For each file, its size and what is wrong with it. A manifest that cannot be read raises."""
    with closing(Directory(path, read_only=True)) as files:
        for name, (size, check) in _checks(files, files.open_manifest(None)).items():
            try:
                check()
            except OSError as error:
                if name in _checks(files, files.read_manifest()):  # or else the writer has moved on
                    yield size, error
            else:
                yield size, None
