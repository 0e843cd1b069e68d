"""Records in bulk, on the host: in chunks, and to and from float32 weights."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from hotrow.arrays import Array
from hotrow.backend import CPU
from hotrow.progress import Progress
from hotrow.spec import UNPOOLED, Layout, Query, Rows
from hotrow.store import Chunk, Ids, Records

CHUNK_BYTES = 4 << 20
_ONE_BAG = np.array([[0, UNPOOLED, 0, 1]], np.int64)


def row_ranges(
    layout: Layout, table: int, rows: int | None = None, size: int | None = None
) -> Iterator[tuple[int, int]]:
    """Cuts all of a table's rows, or this many, into chunks, which are of `size` bytes if that is given."""
    rows = layout.tables[table].rows if rows is None else rows
    step = max((size or CHUNK_BYTES) // max(layout.record_bytes[table], 64), 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _as_table(layout: Layout, table: int, records: Records) -> tuple[Query, Rows]:
    """A query for each record in turn, which leaves the other tables out so that it costs nothing for them."""
    one_table: Any = SimpleNamespace(specs=layout.specs[table : table + 1])
    start, stride = records.ctypes.data, records.strides[0]
    query = Query(one_table, _ONE_BAG, np.arange(len(records)), np.array([0, len(records)]))
    return query, Rows(np.array([[start, stride, start + layout.weight_bytes[table], stride]]))


def decode(layout: Layout, table: int, records: Records) -> Array:
    query, rows = _as_table(layout, table, records)
    return CPU.lookup_rows(query, records, True, rows)


def encode(layout: Layout, table: int, weights: Array) -> Records:
    """With the optimizer's state of a new row."""
    records = np.zeros((len(weights), layout.record_bytes[table]), np.uint8)
    query, rows = _as_table(layout, table, records)
    CPU.write_rows(query, weights.astype(np.float32, copy=False), rows)
    return records


def absent_records(layout: Layout, table: int, ids: Ids) -> Records:
    """What ids without a row read as."""
    if layout.tables[table].admit_after:
        return np.zeros((len(ids), layout.record_bytes[table]), np.uint8)
    return CPU.initial_records(layout, table, ids)


def total_bytes(layout: Layout, row_counts: Iterable[int]) -> int:
    return sum(rows * size for rows, size in zip(row_counts, layout.record_bytes, strict=True))


def counted(chunks: Iterable[Chunk], progress: Progress) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        progress.done += chunk.records.nbytes
