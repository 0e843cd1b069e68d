"""Reads the directory of sharded tables, which is a catalog and a store for each rank. See docs/distributed.md."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from hotrow.store import Store
from hotrow.store.homes import MANIFEST, local_path
from hotrow.store.manifest import damage
from hotrow.store.store import UNNAMED


class Source(NamedTuple):
    stores: list[Store]  # no two have the same row; they can only be scanned
    extra: bytes | None


def share_path(path: str, rank: int) -> str:
    return os.path.join(path, f"rank-{rank}")


def ended_together(marks: list[int | None]) -> bool:
    """Whether every rank's head is from the end of one program, and so newer than what the catalog names."""
    return len(set(marks)) == 1 and None not in marks


@contextmanager
def open_source(directory: str | os.PathLike[str], restore: bool = False, id: int | None = None) -> Iterator[Source]:
    """The rows that sharded or unsharded tables would open with; with `restore`, those of a checkpoint."""
    with ExitStack() as stack:

        def opened(path: str, at_head: bool = False) -> Store:
            return stack.enter_context(Store(path, None, read_only=True, indexed=False, at_head=at_head))

        top = opened(path := local_path(directory), at_head=not restore)
        stores, extras = [top], [top.restore(id) if restore else None]
        if "ranks" in top.schema:
            if not (pins := top.state.get("pins")):
                raise damage("the making of these sharded tables never finished", os.path.join(path, MANIFEST))
            stores = [opened(share_path(path, rank)) for rank in range(len(pins))]
            if not restore and ended_together([store.state.get("ended") for store in stores]):
                pins = [(UNNAMED, store.origin.fingerprint()) for store in stores]
            extras = [store.restore(pin[0], pin[1]) for store, pin in zip(stores, pins, strict=True)]
        yield Source(stores, extras[0])
