"""Moving all rows between placements and saved copies, a chunk at a time. A saved copy is an ordinary store."""

import errno
import os
from collections.abc import Iterable, Iterator

import numpy as np

from hotrow.arrays import is_tensor
from hotrow.embeddings import schema
from hotrow.embeddings.kinds import beside, to_host
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.progress import Progress
from hotrow.embeddings.records import Chunk, row_ranges
from hotrow.store import Store
from hotrow.store.homes import MANIFEST, local_path
from hotrow.store.manifest import Json, damage
from hotrow.store.store import SMALLEST_SEGMENT

SEGMENTS_PER_COPY = 32


def total_bytes(layout: Layout, row_counts: Iterable[int]) -> int:
    return sum(rows * size for rows, size in zip(row_counts, layout.record_bytes, strict=True))


def counted(chunks: Iterable[Chunk], progress: Progress) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        progress.done += chunk[2].nbytes


def memory_chunks(layout: Layout, placement: MemoryPlacement) -> Iterator[Chunk]:
    for table, (weights, state) in enumerate(zip(placement.weights, placement.state, strict=True)):
        for start, end in row_ranges(layout, table):
            with placement.turn():
                records = np.concatenate([to_host(weights[start:end]), to_host(state[start:end])], axis=1)
            yield table, np.arange(start, end), records


def fill_memory(layout: Layout, placement: MemoryPlacement, chunks: Iterable[Chunk]) -> None:
    for table, ids, records in chunks:
        weights, state, size = placement.weights[table], placement.state[table], layout.weight_bytes[table]
        if is_tensor(weights):
            # A log has a row once for each time that it was written. NumPy keeps the last of them, and torch any.
            ids, from_end = np.unique(ids[::-1], return_index=True)
            records = records[::-1][from_end]
        with placement.turn():
            places, given = beside(ids, weights), beside(records, weights)
            weights[places], state[places] = given[:, :size], given[:, size:]


def stored_chunks(source: Store, layout: Layout) -> Iterator[Chunk]:
    """The source's rows as records of `layout`. Optimizer state that only one of them keeps is dropped, or zeros."""
    for table, ids, records in source.scan():
        if ids.max() >= layout.tables[table].rows:
            raise damage("the store has rows that its tables do not", os.path.join(source.path or "", MANIFEST))
        if records.shape[1] != layout.record_bytes[table]:
            weights = records[:, : layout.weight_bytes[table]]
            records = np.concatenate([weights, np.zeros((len(ids), layout.state_bytes[table]), np.uint8)], axis=1)
        yield table, ids, records


def new_copy(path: str | os.PathLike[str] | None, layout: Layout, state: Json, size: int) -> Store:
    """A store to be filled with about `size` bytes of distinct rows. It may replace an earlier copy, nothing else."""

    def check(store: Store) -> None:
        if "copy" not in store.state or store.checkpoints():
            raise FileExistsError(errno.EEXIST, "the directory holds tables that are not just a saved copy", store.path)
        schema.check_resumable(store.path, schema.interpret(store, allow_unfinished=True), layout)

    return Store(
        path,
        layout.record_bytes,
        schema.describe(layout),
        state=state | {"copy": "unfinished"},
        check=check,
        indexed=False,
        smallest_segment=max(size // SEGMENTS_PER_COPY, SMALLEST_SEGMENT),
    )


def write_copy(path: str | os.PathLike[str], layout: Layout, state: Json, chunks: Iterable[Chunk], size: int) -> None:
    """Saves distinct rows, of about `size` bytes in all, atomically and durably."""
    with new_copy(local_path(path), layout, state, size) as store, Progress(f"saving to {path}", size) as progress:
        store.refill(counted(chunks, progress))
        store.commit(state | {"copy": "finished"})
