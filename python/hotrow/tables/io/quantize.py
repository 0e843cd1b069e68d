"""Row-wise quantized copies of tables. The rows pass through float32, a chunk at a time, on the host."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hotrow.arrays import LARGEST_FLOATS
from hotrow.backend import CPU
from hotrow.spec import QUANTIZED_DTYPES, Layout, Table
from hotrow.store import Chunk
from hotrow.tables.history import History
from hotrow.tables.io.copies import write_copy
from hotrow.tables.records import decode, encode
from hotrow.tables.storage.arrays import ArrayStorage
from hotrow.tables.storage.cached import CachedStorage
from hotrow.tables.storage.protocol import Storage

# Larger values would be read back as infinite. With codes, it is a row's range that has to fit in a float32,
# with room for rounding.
_LARGEST = {dtype: LARGEST_FLOATS[dtype] for dtype in ("bfloat16", "float16")}
_LARGEST |= dict.fromkeys(QUANTIZED_DTYPES, LARGEST_FLOATS["float32"] * 0.4999)


def converted(source: Layout, target: Layout, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for table, ids, records, _ in chunks:
        if source.tables[table].dtype == target.tables[table].dtype:
            yield Chunk(table, ids, records[:, : target.record_bytes[table]])
            continue
        values = decode(source, table, records)
        name, dtype = target.tables[table].name, target.tables[table].dtype
        if not (fits := (np.abs(values) <= _LARGEST[dtype]).all(axis=1)).all():
            raise ValueError(
                f"row {ids[fits.argmin()]} of table {name!r} is not finite, or is past ±{_LARGEST[dtype]:g}, "
                f"so it cannot be quantized to {dtype}"
            )
        codes = encode(target, table, values)
        if source.tables[table].dtype != "float32" and not source.tables[table].admit_after:
            # A store leaves out the rows never written, and the copy makes those from unrounded first values.
            # Arrays have them rounded, and must give the same bits.
            size = source.weight_bytes[table]
            untouched = (records[:, :size] == CPU.initial_records(source, table, ids)[:, :size]).all(axis=1)
            codes[untouched] = CPU.initial_records(target, table, ids[untouched])
        yield Chunk(table, ids, codes)


def as_served(table: Table, dtype: str | None) -> Table:
    """Its ids without a row read as they do in training."""
    options: dict[str, Any] = dict.fromkeys(("optimizer", "admit_after", "expire_after", "max_rows"))
    return dataclasses.replace(table, dtype=dtype or table.dtype, init_range=table.absent_range, **options)


def served_layout(source: Layout, dtype: str | None) -> Layout:
    """Without a `dtype`, each table keeps its own."""
    if dtype is not None and (not isinstance(dtype, str) or dtype not in _LARGEST):
        raise ValueError(f"dtype must be 'bfloat16', 'float16', 'int8' or 'int4', not {dtype!r}")
    return Layout([as_served(table, dtype) for table in source.tables], None, source.seed, source.device)


def quantize(source: Storage, dtype: str, path: str | None) -> Storage:
    layout = served_layout(source.layout, "None" if dtype is None else dtype)
    chunks = converted(source.layout, layout, source.scan(only_existing=path is not None))
    if path is not None:
        with source.ranks.together("quantize()"):
            write_copy(source, path, layout, History([0] * len(layout.tables), layout.seed), chunks)
        return CachedStorage.open(layout, path, None, read_only=True)
    if source.ranks.count > 1:
        raise ValueError("sharded tables need a path for their quantized copy")
    (arrays := ArrayStorage(layout, read_only=True)).fill(chunks)
    return arrays
