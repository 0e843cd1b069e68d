"""Follows a publication. A version is read and checked in full before the first row changes.

A replica that cannot get there by layers builds another copy beside the one that it serves, and then swaps them. On
disk each copy is a store in a folder of its own, and the `path` is a store without rows that names the current one.
"""

import errno
import itertools
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from hotrow.progress import Progress
from hotrow.spec import Layout
from hotrow.store import Json, Store
from hotrow.store.following import Position
from hotrow.tables import schema
from hotrow.tables.holding import Hold
from hotrow.tables.io.publishing import versions
from hotrow.tables.io.publishing.copies import ArrayCopy, StoreCopy
from hotrow.tables.io.publishing.parts import most_held_bytes, read_layers, read_part
from hotrow.tables.io.publishing.sites import PARTS, Site
from hotrow.tables.io.publishing.versions import Layer, Part, Version
from hotrow.tables.records import total_bytes
from hotrow.tables.storage.protocol import Storage

SMALL_ARRAYS, MOST_ATTEMPTS = 16 << 20, 8
_COPY = re.compile("copy-[0-9]{12}-[0-9a-f]{8}")
_SCHEMA = {"replica": True}


class At(NamedTuple):
    """The version that a copy has."""

    publication: str
    number: int
    token: str


class Replica:
    def __init__(self, site: Site, path: str | None, cache_bytes: int | None, device: str) -> None:
        self._site, self._cache_bytes, self._device, self._hold = site, cache_bytes, device, Hold()
        self._at: At | None = None
        self._extra: tuple[Part | None, bytes | None] = None, None
        self._is_complete = False  # whether the copy has all of that version
        self._closed = False
        self.copy: ArrayCopy | StoreCopy
        if path and not os.path.exists(path):  # a wrong URL should leave no directory behind
            versions.newest(site, versions.listed(site))
        self._directory = None if path is None else Store(path, [1], _SCHEMA, state={}, check=_check_directory)
        try:
            if self._directory and "copy" in self._directory.state:
                self._reopen(self._directory)
            self._sweep()  # what a replica that was killed has left
            try:
                self.refresh(lambda _: None)
            except OSError as error:
                if not self._is_complete:
                    raise
                warnings.warn(f"serving the version at {path}, since the newest cannot be had: {error}", stacklevel=3)
        except BaseException:
            self.close()
            raise

    def refresh(self, use: Callable[[Storage], None]) -> bool:
        """`use` gets the new copy, if it takes one."""
        with self._hold.moving():
            if self._closed:
                raise ValueError("the tables are closed")
            listed = versions.listed(self._site)
            for _ in range(MOST_ATTEMPTS):
                try:
                    return self._move(listed, use)
                except FileNotFoundError:  # swept up meanwhile, if there is a newer version by now
                    earlier, listed = listed, versions.listed(self._site)
                    if max(listed, default=0) <= max(earlier, default=0):
                        raise
            message = "full versions are published faster than this replica can load one"
            raise OSError(errno.EAGAIN, message, self._site.url)

    def close(self) -> None:
        self._closed = True
        if hasattr(self, "copy"):
            self.copy.close()
        if self._directory:
            self._directory.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a replica cannot be copied or pickled; call follow(url) in the other process")

    def _move(self, listed: dict[int, int], use: Callable[[Storage], None]) -> bool:
        site, at = self._site, self._at
        number = (version := versions.newest(site, listed)).number
        if at and at.publication != version.publication:
            raise ValueError(f"{site.url} holds another publication now; follow it anew, without the old copy's path")
        if at and (number < at.number or (self._is_complete and (number, version.tokens[0]) == at[1:])):
            return False
        same_tables = self._is_complete and (version.tables, version.seed) == self._described
        if version.extra and version.extra != self._extra[0]:
            self._extra = version.extra, read_part(site, version.extra)
        extra = self._extra[1] if version.extra else None
        layers = version.layers_after(at.number) if at and same_tables and version.descends_from(*at[1:]) else None
        if layers is not None and _fit_in_memory(layers):
            self._go_on(version, layers, extra)
        else:
            layout = self.copy.layout if same_tables else versions.checked_layout(site, version).like(self._device)
            self._start_again(version, layout, extra, use)
        return True

    def _go_on(self, version: Version, layers: Iterable[Layer], extra: bytes | None) -> None:
        blocks, copy = list(read_layers(self._site, self.copy.layout, layers)), self.copy
        with self._hold.switching(), copy.exclusive(afresh=True):
            try:
                copy.apply(blocks)
                self._arrive(copy, _at(version), extra)
            except KeyboardInterrupt:
                copy.apply(blocks)
                self._arrive(copy, _at(version), extra)
                raise
            except Exception:
                if not copy.path:  # it has some rows of each version, so it must serve none
                    self._is_complete = False
                    copy.ruin()
                raise
        copy.persist(_state(version), extra)

    def _start_again(
        self, version: Version, layout: Layout, extra: bytes | None, use: Callable[[Storage], None]
    ) -> None:
        parts, listed = {part for layer in version.chain for part in layer.parts}, self._site.sizes(PARTS)
        for part in parts:
            if listed.get(part.name) != part.size:
                read_part(self._site, part)  # which says what is wrong, before anything is allocated for it
        size = sum(part.size for part in parts)
        name = f"copy-{versions.version_name(version.number)}-{os.urandom(4).hex()}"
        with ExitStack() as on_failure, Progress(f"loading {self._site.url}", size) as progress:
            on_failure.callback(self._sweep)
            on_failure.callback((copy := self._new_copy(layout, size, name)).close)
            # The last layers are soon merged and swept up, perhaps before a large base has been read.
            last = next(n for n in itertools.count(1) if _fit_in_memory(version.chain[n:]))
            early = list(read_layers(self._site, layout, version.chain[last:]))
            for block in itertools.chain(read_layers(self._site, layout, version.chain[:last]), early):
                copy.add(block)
                progress.done += sum(each.nbytes for each in block[1:] if each is not None)
            copy.persist(_state(version), extra)
            if self._directory:
                self._directory.commit({"copy": name})
            on_failure.pop_all()
        with self._hold.switching():  # the old copy closes once the last lookup has left it
            self._arrive(copy, _at(version), extra)
            use(copy)
        self._sweep()

    def _new_copy(self, layout: Layout, size: int, name: str) -> ArrayCopy | StoreCopy:
        """Arrays, unless they would be mostly rows that do not exist."""
        as_arrays = total_bytes(layout, (table.rows for table in layout.tables))
        if not self._directory and self._cache_bytes is None and as_arrays <= max(2 * size, SMALL_ARRAYS):
            return ArrayCopy(layout, read_only=True)
        path = os.path.join(self._directory.path, name) if self._directory and self._directory.path else None
        return StoreCopy(layout, schema.resume(path, layout, False)[0], self._cache_bytes)

    def _reopen(self, directory: Store) -> None:
        """A copy that is damaged is no loss, as long as the publication can be reached."""
        with suppress(OSError), ExitStack() as on_failure:
            if not (directory.path and _COPY.fullmatch(name := str(directory.state["copy"]))):
                return
            store = on_failure.enter_context(Store.open(os.path.join(directory.path, name)))
            extra = store.attachments["extra"]() if store.attachments else None
            copy = StoreCopy(schema.interpret(store).like(self._device), store, self._cache_bytes)
            self._arrive(copy, At(*store.state["at"]), extra)
            on_failure.pop_all()

    def _arrive(self, copy: ArrayCopy | StoreCopy, at: At, extra: bytes | None) -> None:
        if copy is not getattr(self, "copy", None):
            self._described = schema.describe(copy.layout), copy.layout.seed
        copy.hold, copy.at = self._hold, Position(at.number, lambda: extra)
        self.copy, self._at, self._is_complete = copy, at, True

    def _sweep(self) -> None:
        if not (self._directory and self._directory.path):
            return
        for name in os.listdir(self._directory.path):
            if _COPY.fullmatch(name) and name != self._directory.state.get("copy"):
                shutil.rmtree(os.path.join(self._directory.path, name), ignore_errors=True)


def _fit_in_memory(layers: Iterable[Layer]) -> bool:
    return sum(part.size for layer in layers for part in layer.parts) <= most_held_bytes()


def _at(version: Version) -> At:
    return At(version.publication, version.number, version.tokens[0])


def _state(version: Version) -> Json:
    return {"steps": [], "seed": version.seed, "at": _at(version)}


def _check_directory(store: Store) -> None:
    if store.schema != _SCHEMA:
        raise ValueError(f"{store.path} holds tables, and a replica needs a directory of its own")
