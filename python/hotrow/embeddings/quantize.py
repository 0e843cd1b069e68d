"""Row-wise quantized copies of tables. The rows pass through float32, a chunk at a time, on the host."""

import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hotrow.arrays import LARGEST_FLOATS
from hotrow.backend import CPU
from hotrow.embeddings import copies, schema
from hotrow.embeddings.layout import Layout
from hotrow.embeddings.memory import MemoryPlacement
from hotrow.embeddings.records import Chunk, decode, encode
from hotrow.embeddings.table import QUANTIZED_DTYPES

if TYPE_CHECKING:
    from hotrow.embeddings.collection import Embeddings

# Larger values would be read back as infinite. With codes, it is a row's range that has to fit in a float32,
# with room for rounding.
_LARGEST = {dtype: LARGEST_FLOATS[dtype] for dtype in ("bfloat16", "float16")}
_LARGEST |= dict.fromkeys(QUANTIZED_DTYPES, LARGEST_FLOATS["float32"] * 0.4999)


def _converted(source: Layout, target: Layout, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    for table, ids, records in chunks:
        values = decode(source, table, records)
        name, dtype = target.tables[table].name, target.tables[table].dtype
        if not (fits := (np.abs(values) <= _LARGEST[dtype]).all(axis=1)).all():
            raise ValueError(
                f"row {ids[fits.argmin()]} of table {name!r} is not finite, or is past ±{_LARGEST[dtype]:g}, "
                f"so it cannot be quantized to {dtype}"
            )
        codes = encode(target, table, values)
        if source.tables[table].dtype != "float32":
            # A store leaves out the rows never written, and the copy makes those from unrounded first values.
            # Arrays have them rounded, and must give the same bits.
            size = source.weight_bytes[table]
            untouched = (records[:, :size] == CPU.initial_records(source, table, ids)[:, :size]).all(axis=1)
            codes[untouched] = CPU.initial_records(target, table, ids[untouched])
        yield table, ids, codes


def quantize(source: "Embeddings", dtype: str, path: str | os.PathLike[str] | None) -> "Embeddings":
    if not isinstance(dtype, str) or dtype not in _LARGEST:
        raise ValueError(f"dtype must be 'bfloat16', 'float16', 'int8' or 'int4', not {dtype!r}")
    tables = [dataclasses.replace(table, dtype=dtype) for table in source.tables]
    seed = source._layout.seed
    options: dict[str, Any] = {"bounds_check": source._resolver.bounds_check, "read_only": True}
    options["device"] = source._layout.device
    layout = Layout(tables, None, seed)
    with source._placement.writing():
        chunks = _converted(Layout(source.tables, source._layout.optimizer, seed), layout, source._chunks())
        if path is not None:
            size = copies.total_bytes(layout, source._row_counts())
            copies.write_copy(path, layout, schema.describe_state(layout, [0] * len(tables)), chunks, size)
            return type(source).open(path, **options)
        result = type(source)(tables, seed=seed, **options)
        assert isinstance(result._placement, MemoryPlacement)
        copies.fill_memory(layout, result._placement, chunks)
        return result
