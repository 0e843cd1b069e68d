"""Saved copies, which are ordinary stores, and any directory of tables as a source of rows."""

import dataclasses
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from hotrow.arrays import Array
from hotrow.progress import Progress
from hotrow.spec import Layout
from hotrow.store import UNNAMED, Chunk, Store, damage
from hotrow.tables import schema
from hotrow.tables.history import History, from_contents, to_contents
from hotrow.tables.io.absent import AbsentRows
from hotrow.tables.records import counted, total_bytes
from hotrow.tables.storage.protocol import Source, Storage


class Saved(NamedTuple):
    """One store of a source."""

    store: Store
    layout: Layout
    history: History
    numbers: dict[int, int]  # for each of its tables that is loaded, ours


def write_copy(storage: Storage, path: str, layout: Layout, history: History, chunks: Iterable[Chunk]) -> None:
    """Saves what `chunks` makes of the storage's scan, atomically and durably."""
    size = total_bytes(layout, storage.count_rows())
    if storage.ranks.rank:
        deque(chunks, 0)  # which sends this rank's rows
        return
    with schema.new_copy(path, layout, size) as store, Progress(f"saving to {path}", size) as progress:
        store.refill(counted(chunks, progress), time=history.clock and history.clock.time)
        progress.done = size  # which counts the rows of plain arrays that do not exist, too
        state, attachments = to_contents(store, history)
        store.commit(state | {"copy": "finished"}, attachments)


def shard_path(path: str, rank: int) -> str:
    return os.path.join(path, f"rank-{rank}")


def ended_together(marks: list[int | None]) -> bool:
    """Whether every rank's head is from the end of one program, and so newer than what the catalog names."""
    return len(set(marks)) == 1 and None not in marks


def extent(layout: Layout) -> tuple[int, ...]:
    """Orders the descriptions of one directory's shards, which a crash may leave before and after an addition."""
    return len(layout.tables), sum(table.rows for table in layout.tables), sum(layout.record_bytes)


def _check_loadable(path: str, stored: Layout, given: Layout, chosen: Sequence[int] | None) -> None:
    """All tables come only as they are. Chosen ones may come without their state, or from other first values."""
    theirs, ours = ({table.name: n for n, table in enumerate(each.tables)} for each in (stored, given))
    differences = [f"there is a table {name!r} too" for name in theirs if name not in ours and chosen is None]
    for number in range(len(ours)) if chosen is None else chosen:
        if (table := given.tables[number]).name not in theirs:
            differences.append(f"there is no table {table.name!r}")
            continue
        saved = stored.tables[its := theirs[table.name]]
        same_range = chosen is not None or table.init_range == saved.absent_range
        differences += schema.row_differences(saved, table, () if same_range else ("init_range",))
        if chosen is None and stored.trains[its] and (optimizer := stored.optimizer_of(its)):
            differences += schema.optimizer_difference(table, optimizer.kind, given.optimizer_of(number))
    some = " load(path, tables=[...]) takes the weights of some." if chosen is None else ""
    schema.refuse(path, differences, f"Embeddings.open(path) takes all as they are.{some} {schema.BY_SCANNING}")


def _chunks_for(layout: Layout, saved: Saved, timed: bool) -> Iterator[Chunk]:
    """Optimizer state that the two do not have in common is dropped, or zeros."""
    for theirs, ids, records, times in saved.store.scan(saved.numbers):
        if ids.max() >= layout.tables[table := saved.numbers[theirs]].rows:
            raise damage("the store has rows that its tables do not", saved.store.manifest_path)
        if saved.layout.state_kinds[theirs] != layout.state_kinds[table]:
            records = np.pad(records[:, : layout.weight_bytes[table]], [(0, 0), (0, layout.state_bytes[table])])
        yield Chunk(table, ids, records, times if timed else None)


def _source(path: str, storage: Storage, stores: list[Store], chosen: list[int] | None) -> Source:
    layout, layouts = storage.layout, list(map(schema.interpret, stores))
    _check_loadable(path, stored := max(layouts, key=extent), layout, chosen)
    ours = {layout.tables[n].name: n for n in (range(len(layout.tables)) if chosen is None else chosen)}
    shards, steps, row_counts = [], [0] * len(layout.tables), [0] * len(layout.tables)
    waiting: dict[int, list[Array]] = {}
    for store, its in zip(stores, layouts, strict=True):
        numbers = {number: ours[table.name] for number, table in enumerate(its.tables) if table.name in ours}
        shards.append(Saved(store, its, history := from_contents(store, store.contents), numbers))
        store.set_clock(*history.clock or ())
        for theirs, rows in enumerate(store.row_counts()):
            if (table := numbers.get(theirs)) is not None:
                row_counts[table] += rows
                keeps_steps = chosen is None or its.state_kinds[theirs] == layout.state_kinds[table]
                steps[table] = max(steps[table], history.steps[theirs] * keeps_steps)
                waiting.setdefault(table, []).extend([history.waiting[theirs]] if theirs in history.waiting else [])
    counts = {table: np.concatenate(parts) for table, parts in waiting.items() if parts}
    history = dataclasses.replace(shards[0].history, steps=steps, waiting=counts)
    saved_as = {ours[table.name]: table for table in stored.tables if table.name in ours}
    absent = AbsentRows(storage, saved_as, row_counts, history.seed, history.seed if chosen is None else layout.seed)
    if absent.refusal:
        raise ValueError(f"in {path}, {absent.refusal}")

    def chunks(progress: Progress) -> Iterator[Chunk]:
        yield from absent.chunks()
        for saved in shards:
            yield from counted(_chunks_for(layout, saved, chosen is None), progress)

    return Source(path, history, chosen, row_counts, sum(store.stats().bytes_held for store in stores), chunks)


@contextmanager
def open_stores(path: str, restore: bool, id: int | None) -> Iterator[tuple[list[Store], bytes | None]]:
    """The rows that the directory would open with; with `restore`, those of a checkpoint, and its `extra`."""
    with ExitStack() as stack:

        def opened(path: str, at_head: bool = False) -> Store:
            return stack.enter_context(Store(path, None, read_only=True, indexed=False, at_head=at_head))

        top = opened(path, at_head=not restore)
        stores, extras = [top], [top.restore(id) if restore else None]
        if "ranks" in top.schema:
            if not (pins := top.state.get("pins")):
                raise damage("the making of these sharded tables never finished", top.manifest_path)
            stores = [opened(shard_path(path, rank)) for rank in range(len(pins))]
            if not restore and ended_together([store.state.get("ended") for store in stores]):
                pins = [(UNNAMED, store.origin.fingerprint()) for store in stores]
            extras = [store.restore(pin[0], pin[1]) for store, pin in zip(stores, pins, strict=True)]
        yield stores, extras[0]


@contextmanager
def open_source(
    path: str, storage: Storage, tables: list[int] | None, restore: bool, id: int | None
) -> Iterator[tuple[Source, bytes | None]]:
    """Of all tables, or of some."""
    with open_stores(path, restore, id) as (stores, extra):
        yield _source(path, storage, stores, tables), extra
