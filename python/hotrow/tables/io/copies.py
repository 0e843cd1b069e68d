"""Saved copies, which are ordinary stores, and any directory of tables as a source of rows."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from hotrow.progress import Progress
from hotrow.spec import Layout
from hotrow.store import MANIFEST, UNNAMED, Store, damage
from hotrow.tables import schema
from hotrow.tables.records import Chunk, counted, total_bytes
from hotrow.tables.storage.protocol import Source, Storage


def write_copy(storage: Storage, path: str, layout: Layout, steps: list[int], chunks: Iterable[Chunk]) -> None:
    """Saves what `chunks` makes of the storage's scan, atomically and durably."""
    size = total_bytes(layout, storage.count_rows())
    if storage.ranks.rank:
        deque(chunks, 0)  # which sends this rank's rows
        return
    with schema.new_copy(path, layout, size) as store, Progress(f"saving to {path}", size) as progress:
        store.refill(counted(chunks, progress))
        store.commit(schema.describe_state(layout, steps) | {"copy": "finished"})


def shard_path(path: str, rank: int) -> str:
    return os.path.join(path, f"rank-{rank}")


def ended_together(marks: list[int | None]) -> bool:
    """Whether every rank's head is from the end of one program, and so newer than what the catalog names."""
    return len(set(marks)) == 1 and None not in marks


def _chunks_for(layout: Layout, store: Store) -> Iterator[Chunk]:
    """Optimizer state that only one of the two keeps is dropped, or zeros."""
    for table, ids, records in store.scan():
        if ids.max() >= layout.tables[table].rows:
            raise damage("the store has rows that its tables do not", os.path.join(store.path or "", MANIFEST))
        if records.shape[1] != layout.record_bytes[table]:
            weights = records[:, : layout.weight_bytes[table]]
            records = np.concatenate([weights, np.zeros((len(ids), layout.state_bytes[table]), np.uint8)], axis=1)
        yield table, ids, records


def _source(name: str, layout: Layout, stores: list[Store]) -> Source:
    shards = list(map(schema.interpret, stores))
    for store, shard in zip(stores, shards, strict=True):
        schema.check_loadable(store.path, shard.layout, layout)

    def chunks(progress: Progress) -> Iterator[Chunk]:
        for store in stores:
            yield from counted(_chunks_for(layout, store), progress)

    stored = shards[0]._replace(steps=np.max([shard.steps for shard in shards], axis=0).tolist())
    row_counts = np.sum([store.row_counts() for store in stores], axis=0).tolist()
    return Source(name, stored, row_counts, sum(store.stats().bytes_held for store in stores), chunks)


@contextmanager
def open_source(path: str, layout: Layout, restore: bool, id: int | None) -> Iterator[tuple[Source, bytes | None]]:
    """The rows that the directory would open with; with `restore`, those of a checkpoint, and its `extra`."""
    with ExitStack() as stack:

        def opened(path: str, at_head: bool = False) -> Store:
            return stack.enter_context(Store(path, None, read_only=True, indexed=False, at_head=at_head))

        top = opened(path, at_head=not restore)
        stores, extras = [top], [top.restore(id) if restore else None]
        if "ranks" in top.schema:
            if not (pins := top.state.get("pins")):
                raise damage("the making of these sharded tables never finished", os.path.join(path, MANIFEST))
            stores = [opened(shard_path(path, rank)) for rank in range(len(pins))]
            if not restore and ended_together([store.state.get("ended") for store in stores]):
                pins = [(UNNAMED, store.origin.fingerprint()) for store in stores]
            extras = [store.restore(pin[0], pin[1]) for store, pin in zip(stores, pins, strict=True)]
        yield _source(path, layout, stores), extras[0]
