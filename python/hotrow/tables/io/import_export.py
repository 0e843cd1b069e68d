"""Trades weights with plain arrays, `nn.EmbeddingBag` and safetensors files.

Everything goes a chunk of rows at a time, so neither side has to fit in memory.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from hotrow.arrays import Array, check_float, check_has_values, check_mapping, is_tensor
from hotrow.cpu.runtime.pool import require_room
from hotrow.devices import beside, to_host
from hotrow.progress import Progress
from hotrow.spec import QUANTIZED_DTYPES, Layout, Table
from hotrow.store import Chunk
from hotrow.tables.io import safetensors
from hotrow.tables.records import decode, encode, row_ranges
from hotrow.tables.storage.protocol import Storage

Between = Callable[[int, int], Array]  # gives what belongs to a range of a source's rows


def _check_writable(name: str, array: Array) -> None:
    strides = array.stride() if is_tensor(array) else array.strides
    if any(length > 1 and not stride for length, stride in zip(array.shape, strides, strict=True)):
        raise ValueError(f"{name} is broadcast, so it cannot hold different values")
    if not is_tensor(array) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")


def _checked_weights(name: str, table: Table, weights: Array) -> Array:
    check_float(name, weights)
    check_has_values(name, weights)
    if list(weights.shape) != (expected := [table.rows, table.dim]):
        raise ValueError(f"{name} must have the shape {expected} of table {table.name!r}, not {list(weights.shape)}")
    return weights.detach() if is_tensor(weights) else weights


def export_weights(storage: Storage, number: int, out: Array) -> Array:
    layout, table = storage.layout, storage.layout.tables[number]
    with storage.ranks.together(f"export_weights({number})"):
        if out is None:
            advice = "export_safetensors streams, and with written_only=True leaves out the rows never written"
            require_room(table.rows * table.dim * 4, f"table {table.name!r}", advice)
            out = np.empty((table.rows, table.dim), np.float32)
        _check_writable("out", target := _checked_weights("out", table, out))
    with Progress(f"exporting {table.name}", target.nbytes) as progress:
        read = storage.reader()
        for start, end in row_ranges(layout, number):
            target[start:end] = beside(decode(layout, number, read(number, np.arange(start, end))), target)
            progress.done += target[start:end].nbytes
    return out


def _import(storage: Storage, table: int, count: int, ids: Between, weights: Between, progress: Progress) -> None:
    def chunks() -> Iterator[Chunk]:
        for start, end in row_ranges(storage.layout, table, count):
            yield Chunk(table, ids(start, end), encode(storage.layout, table, rows := weights(start, end)))
            progress.done += 4 * rows.size

    storage.overwrite(table, chunks(), 0 if count == storage.layout.tables[table].rows else None)


def import_weights(storage: Storage, number: int, weights: Array) -> None:
    table = storage.layout.tables[number]
    with storage.ranks.together(f"import_weights({number})"):
        storage.require_writable()
        weights = _checked_weights("weights", table, weights)

    def between(start: int, end: int) -> Array:
        return to_host(weights[start:end].float()) if is_tensor(weights) else weights[start:end]

    with Progress(f"importing {table.name}", 4 * table.rows * table.dim) as progress:
        _import(storage, number, table.rows, np.arange, between, progress)


def _tensor_keys(layout: Layout, names: Mapping[str, str] | None) -> dict[int, str]:
    if names is None:
        names = {table.name: f"{table.name}.weight" for table in layout.tables}
    check_mapping("names", names, "tables to keys")
    if not all(isinstance(key, str) for key in names.values()):
        raise TypeError(f"the keys of tensors must be strings, not {list(names.values())}")
    if "__metadata__" in names.values():
        raise ValueError("safetensors keeps the key '__metadata__' for itself")
    if len({key + suffix for key in names.values() for suffix in ("", ".ids")}) != 2 * len(names):
        raise ValueError(f"each table needs a key of its own, but the keys are {list(names.values())}")
    return {layout.table_number(name): key for name, key in names.items()}


def _every_row(storage: Storage, tables: list[int]) -> Iterator[Chunk]:
    """Written or not. As with a scan, rank 0 gets them all."""
    read = storage.reader()
    for table in tables:
        for start, end in row_ranges(storage.layout, table):
            ids = np.arange(start, start if storage.ranks.rank else end)
            yield Chunk(table, ids, read(table, ids))


def export_safetensors(storage: Storage, file: str, names: Mapping[str, str] | None, written_only: bool) -> None:
    layout, tables = storage.layout, storage.layout.tables
    keys = _tensor_keys(layout, names)
    counts = storage.count_rows() if written_only else [table.rows for table in tables]
    chunks = storage.scan() if written_only else _every_row(storage, list(keys))
    if storage.ranks.rank:
        deque(chunks, 0)  # which sends this rank's rows
        return
    quantized = {number for number in keys if tables[number].dtype in QUANTIZED_DTYPES}
    dtypes = {number: "float32" if number in quantized else tables[number].dtype for number in keys}
    shapes = {key: (dtypes[number], [counts[number], tables[number].dim]) for number, key in keys.items()}
    if written_only:
        shapes |= {f"{key}.ids": ("int64", [counts[number]]) for number, key in keys.items()}
    with safetensors.writing(file, shapes) as writer, Progress(f"exporting to {file}", writer.size) as progress:
        for number, ids, records, _ in chunks:
            if number in keys:
                size, coded = tables[number].dim * safetensors.item_bytes(dtypes[number]), number in quantized
                weights = decode(layout, number, records) if coded else records[:, :size]
                progress.done += writer.append(keys[number], weights)
                progress.done += writer.append(f"{keys[number]}.ids", ids) if written_only else 0


def _checked_ids(layout: Layout, reader: safetensors.Reader, number: int, key: str) -> Between:
    """Refuses a tensor that does not fit the table."""
    table, ids_key = layout.tables[number], f"{key}.ids"
    reader.require(key, "float32", "bfloat16", "float16")
    expected = [table.rows, table.dim]
    if ids_key in reader:
        reader.require(ids_key, "int64")
        expected = [*reader.shape(ids_key), table.dim]
    if reader.shape(key) != expected or len(expected) != 2:
        raise ValueError(f"tensor {key!r} has the shape {reader.shape(key)}, but table {table.name!r} needs {expected}")
    if ids_key not in reader:
        return np.arange
    for start, end in row_ranges(layout, number, expected[0]):
        ids = reader.rows(ids_key, start, end)
        if ids.min() < 0 or ids.max() >= table.rows:
            raise IndexError(f"tensor {ids_key!r} has ids outside the {table.rows} rows of table {table.name!r}")
    return partial(reader.rows, ids_key)


def import_safetensors(storage: Storage, file: str, names: Mapping[str, str] | None) -> None:
    storage.require_writable()
    keys = _tensor_keys(storage.layout, names)
    with safetensors.reading(file) as reader:
        with storage.ranks.together("import_safetensors()"):
            ids = {number: _checked_ids(storage.layout, reader, number, key) for number, key in keys.items()}
        total = sum(math.prod(reader.shape(key)) * 4 for key in keys.values())
        with Progress(f"importing {file}", total) as progress:
            for number, key in keys.items():
                _import(storage, number, reader.shape(key)[0], ids[number], partial(reader.rows, key), progress)
