"""A version's description: its tables, and the parts that make up its rows. See docs/publication-format.md.

Decoding trusts nothing. Whatever passes has names that are safe in a path, and sizes that are safe to read.
"""

import errno
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hotrow.spec import Layout
from hotrow.store.manifest import LARGEST_RECORD
from hotrow.store.parsing import Json, JsonFormat, damage, integer, matching, parsing, typed
from hotrow.tables import schema
from hotrow.tables.io.publishing.sites import VERSIONS, Site
from hotrow.tables.io.quantize import as_served

_FORMAT = JsonFormat("the version", b"hotrow-version", 1)
LARGEST_VERSION, LARGEST_PART, LARGEST_EXTRA = 64 << 20, 2 * LARGEST_RECORD, 1 << 31
KEPT_TOKENS = 16
VERSION_NAME, PART_NAME = re.compile("[0-9]{12}"), re.compile("([0-9]{12})-[0-9a-f]{16}")


class Part(NamedTuple):
    name: str
    size: int
    checksum: int


class Layer(NamedTuple):
    """The rows that changed in some versions, as of the last. One that starts at 0 is a *base*, and has all rows."""

    first: int
    last: int
    weight: int  # its bytes, were each deleted row a record too
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Version:
    publication: str
    number: int
    tokens: tuple[str, ...]  # random: its own, its parent's, and so on
    tables: Json
    seed: int
    extra: Part | None
    chain: tuple[Layer, ...]  # a base, and the layers on top of it
    recent: tuple[Layer, ...]  # those of the last few versions, each by itself

    def parts(self) -> set[Part]:
        return {part for layer in self.chain + self.recent for part in layer.parts}.union(filter(None, [self.extra]))

    def layers_after(self, number: int) -> tuple[Layer, ...] | None:
        """What leads here from an earlier version, or None if only the whole chain does."""
        if self.recent and self.recent[0].first <= number + 1:
            return tuple(layer for layer in self.recent if layer.last > number)
        return None if self.chain[0].last > number else tuple(layer for layer in self.chain if layer.last > number)

    def descends_from(self, number: int, token: str) -> bool:
        """As far as it can tell."""
        return self.tokens[self.number - number :][:1] in ((), (token,))


def version_name(number: int) -> str:
    return f"{number:012}"


def encode(version: Version) -> bytes:
    return _FORMAT.encode(vars(version))


def _part(fields: Any, largest: int) -> Part:
    name, size, checksum = fields
    return Part(matching(PART_NAME, name), integer(size, 0, largest + 1), integer(checksum, 0, 1 << 32))


def _layers(entries: Any, number: int) -> tuple[Layer, ...]:
    layers = tuple(
        Layer(integer(first), integer(last, first), integer(weight), tuple(_part(p, LARGEST_PART) for p in parts))
        for first, last, weight, parts in typed(entries, list)
    )
    if [layer.last + 1 for layer in layers] != [*(layer.first for layer in layers[1:]), number + 1][: len(layers)]:
        raise ValueError("the layers leave a gap")
    return layers


def _version(fields: Json) -> Version:
    number = integer(fields["number"], 1, 10**12)
    version = Version(
        matching("[0-9a-f]{32}", fields["publication"]),
        number,
        tuple(matching("[0-9a-f]{16}", token) for token in fields["tokens"]),
        fields["tables"],
        typed(fields["seed"], int),
        None if fields["extra"] is None else _part(fields["extra"], LARGEST_EXTRA),
        _layers(fields["chain"], number),
        _layers(fields["recent"], number),
    )
    if not version.tokens or version.chain[0].first or any(layer.first == 0 for layer in version.recent):
        raise ValueError("it lacks a token or a base")
    return version


def decode(data: bytes, url: str) -> Version:
    return _FORMAT.decode(data, url, lambda fields, _: _version(fields))


def checked_layout(site: Site, version: Version) -> Layout:
    """One that trains or removes nothing."""
    with parsing("the version's description of the tables", _url(site, version.number)):
        layout = schema.to_layout(version.tables, version.seed)
        trains = layout.has_optimizer or any(layout.state_kinds)
        if trains or any(table != as_served(table, None) for table in layout.tables):
            raise ValueError("its tables are not for serving")
        return layout


def _url(site: Site, number: int) -> str:
    return f"{site.url}/{VERSIONS}/{version_name(number)}"


def listed(site: Site) -> dict[int, int]:
    """The size of each version there, by number."""
    return {int(name): size for name, size in site.sizes(VERSIONS).items() if VERSION_NAME.fullmatch(name)}


def newest(site: Site, sizes: dict[int, int]) -> Version:
    """Of those that were `listed`."""
    if not sizes:
        raise FileNotFoundError(errno.ENOENT, "nothing is published here", site.url)
    size = sizes[number := max(sizes)]
    data = site.read(VERSIONS, version_name(number), size) if 0 < size <= LARGEST_VERSION else b""
    if (version := decode(data, _url(site, number))).number != number:
        raise damage("the version is under another's name", _url(site, number))
    return version
