"""A reader that moves to another snapshot while lookups go on. All that is slow comes before the switch.

If the writer has only gone forward, the reader replays the new segments into the index that it has. Otherwise, or if
they are many, it builds another index beside it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hotrow.cpu.store.control import Log
from hotrow.cpu.store.walk import KEY, Sealed, Walk
from hotrow.store.chunks import Found
from hotrow.store.manifest import Checkpoint, Manifest, Snapshot
from hotrow.store.store import UNNAMED, Contents, Store

MOST_KEYS_REPLAYED = 1 << 20  # during a switch


class Position(NamedTuple):
    """Where read-only tables are. Without a `version` that is not at a newest one."""

    version: int | None = None
    extra: Callable[[], bytes | None] = lambda: None


class Move(NamedTuple):
    contents: Contents
    keeps_log: bool
    finish: Callable[[], Found]  # which gives the table and id of each row that may differ, if it keeps the log


Switch = Callable[[Move], object]


class FollowingStore(Store):
    """Its owner makes one move at a time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._rewinds: int | None = self._manifest.rewinds  # None away from the head
        self.position = Position(self._manifest.commits)
        if checkpoint := _checkpoint_at_head(self._manifest):
            self.position = self.position._replace(extra=lambda: self._files.open_extra(checkpoint)())
            with suppress(OSError):  # the rows do not need it, so only asking for it raises
                self.position = self.position._replace(extra=cache(self._files.open_extra(checkpoint)))

    def move_to_head(self, switch: Switch) -> bool:
        """`switch` must call the move's `finish`, with lookups kept out. Returns whether there was anywhere to go."""

        def attempt() -> Move | None:
            manifest, version = self._manifest, self.position.version
            if version is not None and manifest.commits <= version and manifest.head == self.origin:
                return None
            return self._prepare(manifest, manifest.head, _checkpoint_at_head(manifest))

        return self._move(attempt, switch)

    def move_to(self, id: int | None, token: int | None, switch: Switch) -> bytes | None:
        """As `restore`."""

        def attempt() -> Move:
            manifest = self._manifest
            if token is not None and id == UNNAMED:
                return self._prepare(manifest, manifest.find_unnamed(token), None)
            return self._prepare(manifest, (checkpoint := manifest.find(id, token)).snapshot, checkpoint)

        self._move(attempt, switch)
        return self.position.extra()

    def _move(self, attempt: Callable[[], Move | None], switch: Switch) -> bool:
        self.log.check_usable(False)
        self._reread_manifest()
        if move := self._following_writer(attempt):
            switch(move)
            self._sweep()
        return move is not None

    def _prepare(self, manifest: Manifest, snapshot: Snapshot, checkpoint: Checkpoint | None) -> Move:
        at_head = snapshot == manifest.head
        extra = self._files.open_extra(checkpoint)() if checkpoint and checkpoint.extra else None
        attachments = {name: self._files.open_attachment(each) for name, each in snapshot.attachments.items()}
        forward = at_head and manifest.version > 1 and manifest.rewinds == self._rewinds
        own = {each.describe(): each for each in self.log.snapshot()[0]} if forward else {}
        segments = [
            own.get(entry) or self._files.open_segment(self.log, manifest, entry) for entry in snapshot.segments
        ]
        newer = [each for each in segments if each.describe() not in own]
        gone = [each for entry, each in own.items() if entry not in snapshot.segments]
        log, changed = self.log, [np.empty(0, KEY)]
        if forward and sum(each.count_keys() for each in newer) <= MOST_KEYS_REPLAYED:
            changed += [each.keys(log) for each in newer]
        else:
            (log := self._new_reader()).load(segments, self.by_position(snapshot.rows))

        def finish() -> Found:
            self._rewinds, self.position = None, Position()
            if log is self.log:
                log.follow(newer, [])
                changed.extend(_rows_in(log, gone))  # the writer has deleted them, and compacted the deletions away
                log.follow([], gone)
            self.log = self._logs[0] = log
            self.origin, self.attachments, self._rewinds = snapshot, attachments, manifest.rewinds if at_head else None
            self.position = Position(manifest.commits if at_head else None, lambda: extra)
            return np.concatenate(changed)

        return Move(Contents(snapshot.state, attachments), log is self.log, finish)


def _rows_in(log: Log, segments: list[Sealed]) -> Iterator[Found]:
    for segment in segments:
        for block in range(len(segment.oldest_times()) if log.has_rows_in(segment) else 0):
            yield Walk(segment, None, 0).list_block(log, block)[0][["table", "id"]].astype(KEY)


def _checkpoint_at_head(manifest: Manifest) -> Checkpoint | None:
    """The last, if it has an extra and nothing was committed after it."""
    return next((each for each in manifest.checkpoints[-1:] if each.extra and each.snapshot == manifest.head), None)
