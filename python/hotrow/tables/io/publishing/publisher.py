"""Publishes a version: each rank writes its rows that have changed, and then rank 0 writes what names them all."""

import errno
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from hotrow.progress import Progress
from hotrow.spec import Layout
from hotrow.store import Chunk
from hotrow.tables import schema
from hotrow.tables.changes import ByTable, Changes, joined
from hotrow.tables.io.publishing import versions
from hotrow.tables.io.publishing.claims import Claims
from hotrow.tables.io.publishing.merging import Chain, Merger, recent_layers
from hotrow.tables.io.publishing.parts import Block, most_held_bytes, read_layers, write_layer, write_part
from hotrow.tables.io.publishing.sites import PARTS, VERSIONS, Site
from hotrow.tables.io.publishing.versions import KEPT_TOKENS, PART_NAME, Layer, Part, Version, version_name
from hotrow.tables.io.quantize import converted
from hotrow.tables.records import counted, row_ranges
from hotrow.tables.storage.protocol import Local, Storage

_CALL = "publish()"
SMALL_LAYER = 1 << 20


class Plan(NamedTuple):
    """What rank 0 found at the site."""

    publication: str
    number: int
    tokens: list[str]  # of the versions before
    parent: str | None  # the encoded version to build on; without one, this is a base


def _refuse(site: Site) -> NoReturn:
    message = "another trainer or run has published here; use another URL, or take_over=True to replace its model"
    raise FileExistsError(errno.EEXIST, message, site.url)


def _changed_since(storage: Storage, site: Site, parent: Version, layout: Layout, number: int) -> ByTable | None:
    """This rank's rows in the versions after `number`, which tables that went back or crashed no longer have."""
    if number > parent.number or (layers := parent.layers_after(number)) is None:
        return None
    try:
        return joined(*({n: ids[storage.holds(n, ids)]} for n, ids, _ in read_layers(site, layout, layers)))
    except OSError:
        return None


def _read_changed(local: Local, changed: ByTable) -> tuple[list[Chunk], list[Block]]:
    """The rows that exist, and the others."""
    chunks, deleted = [], []
    for table, ids in changed.items():
        for start, end in row_ranges(local.layout, table, len(ids)):
            exists, records = local.peek(table, ids[start:end])
            chunks.append(Chunk(table, ids[start:end], records).at(exists))
            deleted.append(Block(table, ids[start:end][~exists], None))
    return [chunk for chunk in chunks if len(chunk.ids)], deleted


class Publisher:
    """One set of tables', for any number of sites. Only rank 0 uses its claims and mergers."""

    def __init__(self, storage: Storage) -> None:
        self._lock, self._mergers = threading.Lock(), defaultdict[str, Merger](Merger)
        self._claims = Claims(storage.path if storage.durable and storage.ranks.rank == 0 else None)
        self._extras: dict[str, tuple[bytes, Part]] = {}  # the last at each site

    def publish(
        self, storage: Storage, site: Site, layout: Layout, extra: bytes | None, full: bool, take_over: bool
    ) -> int:
        with self._lock:
            try:
                return self._publish(storage, site, layout, extra, full, take_over)
            except OSError as error:
                if error.errno not in (errno.EBADMSG, errno.ENOENT) or full:
                    raise
                return self._publish(storage, site, layout, extra, True, take_over)  # which needs nothing that is there

    def _publish(
        self, storage: Storage, site: Site, layout: Layout, extra: bytes | None, full: bool, take_over: bool
    ) -> int:
        ranks, local = storage.ranks, storage.local()[0]
        call = f"publish() of {', '.join(sorted({table.dtype for table in layout.tables}))} rows"  # alike on all ranks
        plan = Plan(*ranks.from_first(call, lambda: self._plan(site, layout, full, take_over)))
        parent = versions.decode(plan.parent.encode(), site.url) if plan.parent else None
        with ranks.failing_together():
            changes, own = self._write_rows(storage, site, layout, plan, parent)
        layers = ranks.gather(_CALL, lambda: own)
        parts = tuple(Part(*part) for *_, its in layers for part in its)
        layer = own._replace(weight=sum(weight for _, _, weight, _ in layers), parts=parts)
        ranks.from_first(_CALL, lambda: self._write_version(site, layout, plan, parent, layer, extra, full))
        with local.exclusive():
            changes.published(plan.number)
        return plan.number

    def _plan(self, site: Site, layout: Layout, full: bool, take_over: bool) -> Plan:
        listed, (publication, claimed) = versions.listed(site), self._claims.last_at(site.url)
        if not listed:  # if it was emptied, the numbers go on, so that replicas still follow
            return Plan(publication or os.urandom(16).hex(), claimed + 1, [], None)
        number = max(listed)
        try:
            newest = versions.newest(site, listed)
        except OSError as error:
            if error.errno != errno.EBADMSG or not (take_over or 0 <= claimed - number <= 1):
                raise
            return Plan(publication or os.urandom(16).hex(), max(number, claimed) + 1, [], None)
        if not (owned := self._claims.owns(newest.publication, newest.tokens[0])) and not take_over:
            _refuse(site)
        if publication == newest.publication and claimed > number:  # a replica may have seen the one that is missing
            return Plan(publication, claimed + 1, [], None)
        sizes = site.sizes(PARTS)
        builds = owned and not full and (newest.tables, newest.seed) == (schema.describe(layout), layout.seed)
        builds = builds and all(sizes.get(part.name, 0) == part.size for part in newest.parts())
        return Plan(
            newest.publication, number + 1, list(newest.tokens), versions.encode(newest).decode() if builds else None
        )

    def _write_rows(
        self, storage: Storage, site: Site, layout: Layout, plan: Plan, parent: Version | None
    ) -> tuple[Changes, Layer]:
        """The tables stand still only while the changed rows are copied, or a store's last ones are written out."""
        local, undone = storage.local()[0], None
        changes = local.changes.get(plan.publication, Changes(None))
        if parent and changes.version is not None:
            undone = _changed_since(storage, site, parent, layout, changes.version)
        with ExitStack() as standing_still, Progress(f"publishing to {site.url}") as progress:
            standing_still.enter_context(local.exclusive(afresh=True))
            changed = {} if undone is None else joined(undone, changes.take())
            still_tracked = changes.version is not None and changes is local.changes.get(plan.publication)
            size = sum(len(ids) * layout.record_bytes[table] for table, ids in changed.items())
            most = min(max(parent.chain[0].weight if parent else 0, SMALL_LAYER), most_held_bytes())
            can_build = undone is not None and still_tracked and size <= most
            if is_base := not all(storage.ranks.gather(_CALL, lambda: can_build)):
                changes, chunks, deleted = local.track_changes(plan.publication), local.existing(None), list[Block]()
            else:
                read, deleted = _read_changed(local, changed)
                chunks = iter(read)
            changes.most = max(local.stats().rows_stored, sum(local.count_rows()) if local.scans_in_place else 0)
            if not (is_base and local.scans_in_place):
                standing_still.close()

            def blocks() -> Iterator[Block]:
                yield from (Block(*chunk[:3]) for chunk in converted(local.layout, layout, counted(chunks, progress)))
                yield from deleted

            return changes, write_layer(site, layout, 0 if is_base else plan.number, plan.number, blocks())

    def _write_version(
        self,
        site: Site,
        layout: Layout,
        plan: Plan,
        parent: Version | None,
        layer: Layer,
        extra: bytes | None,
        full: bool,
    ) -> None:
        merger, chain, recent = self._mergers[site.url], Chain([layer]), Chain()
        if parent and layer.first:
            chain = merger.shortened(site, layout, (*parent.chain, layer))
            recent = recent_layers(parent.recent, layer, chain[0])
        elif merger.running:  # or its parts would come after the sweep, with rows that this version should erase
            merger.running.thread.join()
            merger.running = None
        tokens = (os.urandom(8).hex(), *plan.tokens)[:KEPT_TOKENS]
        described = schema.describe(layout), layout.seed, self._write_extra(site, plan.number, parent, extra)
        version = Version(plan.publication, plan.number, tokens, *described, chain, recent)
        self._claims.note(site.url, plan.publication, plan.number, tokens[0])
        with suppress(FileExistsError):  # which a request that was sent twice may get for its own object
            site.write(VERSIONS, version_name(plan.number), versions.encode(version))
        listed = versions.listed(site)  # not every store can refuse an object that exists
        if max(listed, default=0) != plan.number or versions.newest(site, listed) != version:
            _refuse(site)
        try:
            _sweep(site, version, listed, merger)
        except OSError:  # the version is complete, and the next one tries again
            if full:  # but this caller may count on the older rows being gone
                raise

    def _write_extra(self, site: Site, number: int, parent: Version | None, extra: bytes | None) -> Part | None:
        if extra is None:
            return None
        if not (parent and self._extras.get(site.url) == (extra, parent.extra)):
            self._extras[site.url] = extra, write_part(site, number, extra)
        return self._extras[site.url][1]


def _sweep(site: Site, version: Version, listed: dict[int, int], merger: Merger) -> None:
    """A replica that misses one of these looks for the newest version again."""
    for number in listed.keys() - {version.number, version.number - 1}:
        site.delete(VERSIONS, version_name(number))
    needed = {part.name for part in version.parts()}
    for name in site.sizes(PARTS).keys() - needed:
        if (ours := PART_NAME.fullmatch(name)) and int(ours[1]) <= version.number and not merger.is_writing(name):
            site.delete(PARTS, name)
