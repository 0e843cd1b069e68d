"""Parts: the objects that hold a layer's rows, each a few megabytes of blocks. See docs/publication-format.md."""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hotrow.cpu.runtime.memory import memory_bytes
from hotrow.cpu.runtime.pool import require_room
from hotrow.cpu.store.checksum import crc32c
from hotrow.spec import Layout
from hotrow.store import Ids, Records, damage
from hotrow.tables.io.publishing.sites import PARTS, Site
from hotrow.tables.io.publishing.versions import Layer, Part, version_name

PART_BYTES = 16 << 20
_HEADER = struct.Struct("<IIQ")  # a table, whether its rows are deleted, and how many they are


class Block(NamedTuple):
    """Within a layer, no row is in two."""

    table: int
    ids: Ids
    records: Records | None  # None for rows that no longer exist


def most_held_bytes() -> int:
    """Of changed rows, that a trainer or a replica holds in memory at once. Past that, all rows are streamed."""
    return memory_bytes() // 16


def write_part(site: Site, number: int, data: bytes, token: str | None = None) -> Part:
    name = f"{version_name(number)}-{token or os.urandom(8).hex()}"
    if data:
        site.write(PARTS, name, data)
    return Part(name, len(data), crc32c(data))


def read_part(site: Site, part: Part) -> bytes:
    require_room(part.size, "a part of the publication")
    data = site.read(PARTS, part.name, part.size) if part.size else b""
    if (len(data), crc32c(data)) != part[1:]:
        raise damage("the part is damaged or cut short", f"{site.url}/{PARTS}/{part.name}")
    return data


def write_layer(
    site: Site, layout: Layout, first: int, last: int, blocks: Iterable[Block], tokens: Iterable[str] = ()
) -> Layer:
    parts, pieces, size, weight, tokens = [], list[bytes](), 0, 0, iter(tokens)
    for table, ids, records in blocks:
        if len(ids):
            pieces += [_HEADER.pack(table, records is None, len(ids)), ids.tobytes()]
            pieces += [] if records is None else [records.tobytes()]
            size += len(ids) * (8 + layout.record_bytes[table] * (records is not None))
            weight += len(ids) * (8 + layout.record_bytes[table])
        if size >= PART_BYTES:
            parts.append(write_part(site, last, b"".join(pieces), next(tokens, None)))
            pieces, size = [], 0
    if pieces:
        parts.append(write_part(site, last, b"".join(pieces), next(tokens, None)))
    return Layer(first, last, weight, tuple(parts))


def _blocks(data: bytes, layout: Layout) -> Iterator[Block]:
    offset = 0
    while offset < len(data):
        table, deleted, count = _HEADER.unpack_from(data, offset)
        size = 0 if deleted else layout.record_bytes[table]
        start, offset = offset + _HEADER.size, offset + _HEADER.size + count * (8 + size)
        if not count or offset > len(data):
            raise ValueError("a block is empty or cut short")
        ids = np.frombuffer(data, "<i8", count, start).copy()  # which aligns them
        if ids.min() < 0 or ids.max() >= layout.tables[table].rows:
            raise ValueError("an id is out of range")
        records = np.frombuffer(data, np.uint8, count * size, start + 8 * count).reshape(count, size)
        yield Block(table, ids, None if deleted else records)


def read_layers(site: Site, layout: Layout, layers: Iterable[Layer]) -> Iterator[Block]:
    """One part is in memory at a time, unless the caller keeps its blocks."""
    for part in (part for layer in layers for part in layer.parts):
        data = read_part(site, part)
        try:
            blocks = list(_blocks(data, layout))
        except (ValueError, IndexError, struct.error) as error:
            raise damage(f"the part is malformed ({error})", f"{site.url}/{PARTS}/{part.name}") from error
        yield from blocks
